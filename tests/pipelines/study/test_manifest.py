from datetime import date

import numpy as np
import pytest
import SimpleITK as sitk

from models.tables import TableError
from pipelines.imaging.volume import Grid, Volume
from pipelines.options import FeatureRequest
from pipelines.study.manifest import read_manifest
from pipelines.study.manifest_reader import read_manifest_study
from pipelines.study.volume_files import IDENTITY_AFFINE_NOTE
from tests.support.breast_studies import compute_findings, generate_breast_study
from tests.support.manifests import export_study, write_manifest, write_volume


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    directory = tmp_path_factory.mktemp("manifest")
    generated, study = generate_breast_study(
        directory / "dicom", plane="sagittal", breasts="left", t2=True, adc=True
    )
    row = export_study(generated, directory, "Quixote-7")
    paths = {name: directory / text for name, text in row.items() if name != "patient_id"}
    return study, row | paths


def parse_text(tmp_path, text, **options):
    (tmp_path / "m.csv").write_text(text)
    return read_manifest(tmp_path / "m.csv", **options)


def read_row(tmp_path, row):
    return read_manifest_study(read_manifest(write_manifest(tmp_path / "m.csv", [row]))[0])


def read_file(path):
    return Volume.from_sitk(sitk.ReadImage(path))


def test_spreadsheet_style_manifest(tmp_path):
    first, second = parse_text(
        tmp_path,
        "Our cases\n\nPatient ID;Study Date;DCE 0;DCE 10;DCE 1;T2;DCE seconds;Field strength (T)\n"
        "007;25.01.2024;a\\0.nii;a\\10.nii;a\\1.nii;NA;90,5 450;1,5\n"
        "007;01.02.2024;;;;b.nrrd;;\nTotal;;;;;;;1,5\n",
    )
    assert (first.patient_id, first.organ, second.organ) == ("007", "breast", "rectum")
    assert (first.study_date, second.study_date) == (date(2024, 1, 25), date(2024, 2, 1))
    assert list(first.paths.values()) == [tmp_path / f"a/{number}.nii" for number in (0, 1, 10)]
    assert (first.dce_seconds, first.scanner.field_strength_t) == ((0, 90.5, 450), 1.5)
    assert first.study_uid != second.study_uid


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("patient_id,age\n1,50\n", "not a manifest"),
        ("patient_id,t2\n", "no rows"),
        ("patient_id,t2\n1,a.nii\n1,b.nii\n", "lines 2 and 3"),
        ("patient_id,t2\n,a.nii\n", "line 2.*patient ID is empty"),
        ("patient_id,study_date,t2\n1,01/02/2024,a.nii\n", "either way round"),
        ("patient_id,t2,side\n1,a.nii,both\n", "left or right"),
        ("patient_id,t2,organ\n1,a.nii,liver\n", "breast or rectum"),
        ("patient_id,dce_0,dce_1,dce_2\n1,a.nii,,c.nii\n", "no dce_1"),
        ("patient_id,dce_0,dce_1,dce_2,dce_seconds\n1,a,b,c,90\n", "each of the 2"),
        ("patient_id,dce_0,dce_1,dce_2,dce_seconds\n1,a,b,c,0 90\n", "each of the 2"),
        ("patient_id,dce_0,dce_1,dce_2,dce_seconds\n1,a,b,c,450 90\n", "must increase"),
        ("patient_id,dce_0,dce_1,dce_2,dce_seconds\n1,a,b,c,1.5 7.5\n", "expected seconds"),
    ],
)
def test_invalid_manifest_names_cause(tmp_path, text, message):
    with pytest.raises(TableError, match=message):
        parse_text(tmp_path, text)


@pytest.mark.parametrize("seconds", ["30 110", "0 30 110", "-60, 30, 110"])
def test_phase_times_select_early_phase(tmp_path, exported, seconds):
    (dce,) = read_row(tmp_path, exported[1] | {"dce_seconds": seconds}).dce
    assert (dce.early_index, dce.late_index) == (2, None)


def test_row_without_mask_gives_result_of_dicom(tmp_path, exported):
    study, row = exported
    expected = compute_findings(study).index_lesion
    actual = compute_findings(read_row(tmp_path, row | {"mask": ""})).index_lesion
    assert (actual.source, actual.side, actual.outline) == ("automatic", "left", expected.outline)
    assert actual.measurements == pytest.approx(expected.measurements)


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd", ".mha"])
def test_reoriented_file_regains_acquired_plane(tmp_path, exported, suffix):
    study, row = exported
    path = tmp_path / f"t2{suffix}"
    sitk.WriteImage(sitk.DICOMOrient(sitk.ReadImage(row["t2"]), "RAS"), path)
    (t2,) = read_row(tmp_path, {"patient_id": "1", "t2": path}).t2
    assert t2.grid.spacing == pytest.approx(study.t2[0].grid.spacing)
    assert t2.load().resample(study.t2[0].grid).array == pytest.approx(study.t2[0].load().array)


def test_mask_needs_only_images_of_feature_set(tmp_path, exported):
    definition = {"roles": ["dce", "adc"], "featureClass": {"firstorder": ["Mean"]}}
    features = (FeatureRequest(feature_set="own", definition=definition),)
    _, row = exported
    complete, partial = (
        compute_findings(read_row(tmp_path, row | cells), features=features).index_lesion
        for cells in ({}, {"dce_0": "", "dce_2": "", "t2": "", "side": "L"})
    )
    assert (partial.volume_ml, partial.side) == (complete.volume_ml, "left")
    assert len(partial.features["own"].values) == 2
    assert partial.features["own"].values == pytest.approx(complete.features["own"].values)


def test_each_label_is_a_lesion(tmp_path, exported):
    _, row = exported
    mask = read_file(row["mask"])
    mask.array[mask.get_bounding_box()[0].start + 1] *= 5
    path = write_volume(tmp_path / "labels.nii", mask)
    study = read_row(tmp_path, {"patient_id": "1", "dce_1": row["dce_1"], "mask": path})
    assert len(compute_findings(study).lesions) == 2


def test_identity_affine_is_noted_for_mask_with_one_image(tmp_path, exported):
    row = {"patient_id": "1"}
    for column in ("dce_1", "mask"):
        array = read_file(exported[1][column]).array
        row[column] = tmp_path / f"{column}.nii"
        sitk.WriteImage(sitk.GetImageFromArray(array), row[column])
    assert IDENTITY_AFFINE_NOTE in compute_findings(read_row(tmp_path, row)).notes


def shift_grid(volume):
    return Volume(volume.array, Grid(volume.grid.shape, volume.grid.affine + np.eye(4, k=3) * 500))


@pytest.mark.parametrize(
    ("column", "transform", "message"),
    [
        ("mask", shift_grid, "outside the image"),
        ("mask", lambda mask: Volume(mask.array * np.float32(0.7), mask.grid), "probability map"),
        ("adc", lambda adc: Volume(adc.array * np.float32(1e-6), adc.grid), "not 10⁻⁶ mm²/s"),
        ("dce_0", lambda pre: Volume(pre.array - pre.array.mean(), pre.grid), "negative values"),
        ("dce_2", shift_grid, "lies elsewhere"),
    ],
)
def test_implausible_file_is_not_assessed(tmp_path, exported, column, transform, message):
    _, row = exported
    path = write_volume(tmp_path / "changed.nii", transform(read_file(row[column])))
    findings = compute_findings(read_row(tmp_path, row | {column: path}))
    assert findings.priority == "not-assessed"
    assert message in findings.reason


@pytest.mark.parametrize("name", ["Quixote.nii", "Quixote.nrrd", "Quixote.mha", "Quixote.png", ""])
def test_reason_names_column_and_not_path(tmp_path, exported, name):
    (tmp_path / "Panza").mkdir()
    if name:
        (tmp_path / "Panza" / name).write_bytes(b"not an image")
    study = read_row(tmp_path, exported[1] | {"dce_1": f"Panza/{name or 'Quixote.nii'}"})
    assert study.rejection_reason.startswith("The dce_1 file ")
    assert "Quixote" not in study.rejection_reason
    assert "Panza" not in study.rejection_reason
