import json
from datetime import date

import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk

from node.demo.seg_writer import write_seg
from pipelines.imaging.volume import Volume
from tests.support.batch import run_in_process, write_small_breast_study, write_small_rectal_study
from tests.support.manifests import export_study, write_manifest, write_volume


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A generated study, its manifest row with absolute paths, and its mask."""
    directory = tmp_path_factory.mktemp("evaluate")
    generated = write_small_breast_study(directory / "dicom")
    row = export_study(generated, directory, "right")
    row |= {name: directory / text for name, text in row.items() if name != "patient_id"}
    return generated, row, Volume.from_sitk(sitk.ReadImage(row["mask"]))


def run_evaluation(*arguments, expected_status=0):
    run_in_process("evaluate", *arguments, "--out", "out", expected_status=expected_status)
    return pd.read_csv("out/cases.csv").set_index("patient_id")


def test_manifest_cases_are_scored_and_shown_worst_first(tmp_path, exported):
    _, row, mask = exported
    shifted = write_volume(tmp_path / "a.nii", Volume(np.roll(mask.array, -16, 1), mask.grid))
    empty = write_volume(tmp_path / "b.nii", Volume(mask.array * 0, mask.grid))
    rows = [
        row,
        row | {"patient_id": "<b>wrong", "mask": shifted},
        row | {"patient_id": "healthy", "mask": empty},
        row | {"patient_id": "unknown", "mask": ""},
        row | {"patient_id": "lost", "dce_0": "absent.nii"},
    ]
    cases = run_evaluation(write_manifest(tmp_path / "m.csv", rows), expected_status=1)

    right, wrong, healthy = (cases.loc[name] for name in ("right", "<b>wrong", "healthy"))
    assert right.dice > 0.8
    assert (right.index_detected, right.false_positive_count) == (1, 0)
    assert right.reference_diameter_mm == pytest.approx(24, abs=3)
    assert right.diameter_error_mm == pytest.approx(
        right.diameter_mm - right.reference_diameter_mm, abs=1e-3
    )
    assert (wrong.dice, wrong.index_detected, wrong.false_positive_count) == (0, 0, 1)
    assert (np.isnan(healthy.dice), healthy.false_positive_count) == (True, 1)
    assert list(cases.status[["unknown", "lost"]]) == ["no-reference", "failed"]
    assert cases.loc["unknown", ["dice", "false_positive_count"]].isna().all()
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert summary["distributions"]["dice"]["mean"] == pytest.approx(right.dice / 2, abs=1e-3)
    assert summary["distributions"]["false_positive_count"]["mean"] == pytest.approx(2 / 3)
    report = (tmp_path / "out/report.html").read_text()
    titles = ["lost", "&lt;b&gt;wrong", "healthy", "right", "unknown"]
    assert sorted(titles, key=lambda title: report.index(f"<h3>{title}")) == titles
    assert "right: Reference, slice" in report


def test_partial_reference_is_scored_on_its_slices(tmp_path, exported):
    _, row, mask = exported
    areas = mask.array.sum(axis=(1, 2))
    one_slice = mask.array * (np.arange(len(areas)) == areas.argmax())[:, None, None]
    path = write_volume(tmp_path / "slice.nii", Volume(one_slice, mask.grid))
    manifest = write_manifest(tmp_path / "m.csv", [row | {"mask": path}])
    whole = run_evaluation(manifest).loc["right"]
    assert whole.dice < 0.5
    assert "--partial" in whole.reason
    partial = run_evaluation(manifest, "--partial").loc["right"]
    assert partial.dice > 0.8
    assert partial.index_detected == 1
    assert partial[["false_positive_count", "diameter_error_mm"]].isna().all()
    result = run_in_process("evaluate", manifest, "--partial", "--out", "out")
    assert "1 unchanged" in result.stdout


def test_dicom_seg_is_reference_and_is_hidden_from_segmenter(tmp_path, exported):
    generated, _, _ = exported
    (mask,) = generated.masks
    half = mask.array & (np.arange(mask.grid.shape[2]) < np.argwhere(mask.array)[:, 2].mean())
    seg = write_seg(tmp_path / "seg.dcm", generated.reference, [Volume(half, mask.grid)])
    write_small_rectal_study(tmp_path / "rectal", "R-1", date(2026, 1, 5))
    cases = run_evaluation(*{path.parent for path in generated.paths}, seg, "rectal")
    assert cases.dice["P-1"] == pytest.approx(2 / 3, abs=0.1)
    assert cases.volume_error_ml["P-1"] > 2
    # Nothing segments the rectum, which counts as a miss.
    assert (cases.status["R-1"], cases.dice["R-1"]) == ("not-assessed", 0)


def test_output_never_overwrites_manifest(tmp_path, exported):
    text = write_manifest(tmp_path / "cases.csv", [exported[1]]).read_text()
    result = run_in_process("evaluate", "cases.csv", "--out", ".", expected_status=2)
    assert "would overwrite" in result.output
    assert (tmp_path / "cases.csv").read_text() == text
