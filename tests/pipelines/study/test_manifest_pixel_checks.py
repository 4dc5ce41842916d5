import numpy as np
import pytest

from pipelines.imaging.volume import Grid, Volume
from pipelines.options import AnalysisSettings
from pipelines.study.manifest import read_manifest
from pipelines.study.manifest_reader import read_manifest_study
from tests.support.breast_studies import compute_findings, generate_breast_study
from tests.support.manifests import write_manifest, write_volume
from tests.support.scanner_datasets import SAGITTAL_GRID


def brighten_pre_contrast(index, volume):
    return Volume(volume.array * (1 if index else 1.3), volume.grid)


def rotate_to_supine(index, volume):
    affine = np.diag([-1, -1, 1, 1]) @ volume.grid.affine
    return Volume(volume.array, Grid(volume.grid.shape, affine))


def crop_slices(index, volume):
    return volume.crop(np.s_[:4, :, :])


@pytest.mark.parametrize(
    ("modify_phase", "expected_message"),
    [
        (brighten_pre_contrast, "The gain of the pre-contrast phase is about 1.3"),
        (rotate_to_supine, "patient position"),
        (crop_slices, "lacks coverage"),
    ],
)
def test_pixel_checks_apply_to_nifti_files(tmp_path, modify_phase, expected_message):
    _, dicom_study = generate_breast_study(tmp_path / "dicom", **SAGITTAL_GRID)
    row = {"patient_id": "1"}
    for index, phase in enumerate(dicom_study.dce[0].phases):
        volume = modify_phase(index, phase.volume.load())
        row[f"dce_{index}"] = write_volume(tmp_path / f"{index}.nii", volume)
    study = read_manifest_study(read_manifest(write_manifest(tmp_path / "cases.csv", [row]))[0])
    findings = compute_findings(study, settings=AnalysisSettings(correct_motion=False))
    assert expected_message in " ".join([findings.reason, *findings.notes])
