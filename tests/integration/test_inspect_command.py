import json

import numpy as np
import pytest
import SimpleITK as sitk
from typer.testing import CliRunner

from models.errors import PrognodeError
from node.cli import app
from pipelines.imaging.volume import Volume
from tests.support.dicom_datasets import (
    AXIAL_AFFINE,
    T2_ATTRIBUTES,
    create_dce_series,
    create_pet_series,
    create_phase_array,
    create_series,
    create_tissue_array,
    save_instances,
)


@pytest.fixture
def run_inspect(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "1000")
    runner = CliRunner()
    return lambda *options: runner.invoke(app, ["inspect", *options], catch_exceptions=False).stdout


def test_inspect_json_and_export_without_pipeline(tmp_path, run_inspect):
    adc = create_series(7, create_tissue_array() * 5, SeriesDescription="ADC")
    images = (
        create_dce_series()
        + create_series(3, create_tissue_array(), **T2_ATTRIBUTES)
        + adc
        + create_pet_series(DecayCorrection="ADMIN")
    )
    for image in images:
        image.BodyPartExamined = "LIVER"
    save_instances(tmp_path / "in", images)
    [study] = json.loads(run_inspect("in", "--json", "--export", "out"))["studies"]
    assert (study["study_uid"], study["pipeline"]) == ("1.2.3", None)
    assert {"number": 7, "description": "ADC", "role": "adc"}.items() < study["series"][1].items()
    expected = {f"dce-{index}": create_phase_array(index) for index in range(3)} | {
        "t2": create_tissue_array(),
        "adc": create_tissue_array() * 5,
    }
    for name, array in (expected | {"pet": 1}).items():
        volume = Volume.from_sitk(sitk.ReadImage(tmp_path / "out" / "1.2.3" / f"{name}.nii.gz"))
        assert np.allclose(volume.array, array)
        assert np.allclose(volume.grid.affine, AXIAL_AFFINE)
    exported_paths = [tmp_path / "out", *(tmp_path / "out").rglob("*")]
    assert {path.stat().st_mode & 0o777 for path in exported_paths} == {0o600, 0o700}


def test_inspect_reports_missing_inputs_and_applies_config(tmp_path, run_inspect):
    save_instances(tmp_path / "in", create_dce_series(SeriesDescription="dyn\x07")[:-1])
    output = run_inspect("in")
    assert "Pipeline: breast-mri (not assessed)" in output
    assert "Missing: Slices are missing from series 12" in output
    assert "\x07" not in output
    (tmp_path / "site.toml").write_text('[[analysis.roles]]\ndescription = "*"\nrole = "other"')
    assert "pinned by the rule" in run_inspect("in", "--config", "site.toml")


def test_export_prevents_path_traversal(tmp_path, run_inspect):
    save_instances(
        tmp_path / "in",
        create_series(3, create_tissue_array(), StudyInstanceUID="../up", **T2_ATTRIBUTES),
    )
    run_inspect("in", "--export", "out")
    assert [path.parent.parent.name for path in tmp_path.rglob("*.nii.gz")] == ["out"]


def test_inspect_empty_directory_raises(run_inspect):
    with pytest.raises(PrognodeError, match="No DICOM study was found"):
        run_inspect(".")


def test_inspect_reports_missing_ct_slice(tmp_path, run_inspect):
    images = create_series(3, create_tissue_array(), Modality="CT")
    save_instances(tmp_path / "in", images[:2] + images[3:])
    assert "A slice is missing from series 3 between" in run_inspect("in")
