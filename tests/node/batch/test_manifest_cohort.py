import os
from datetime import date

import pandas as pd
import pydicom
import pytest
import SimpleITK as sitk

from node.demo.seg_writer import write_seg
from pipelines.imaging.volume import Volume
from pipelines.study.manifest import NotManifestError
from pipelines.study.reader import read_study
from tests.support.batch import run_in_process, write_small_breast_study, write_small_rectal_study
from tests.support.manifests import export_study, write_manifest


def build_cohort(*arguments, expected_status=0):
    result = run_in_process("cohort", *arguments, expected_status=expected_status)
    return pd.read_csv("cohort.csv"), result


def export_rectal_studies(directory, count):
    studies = (write_small_rectal_study(directory / f"dicom/{i}", seed=i) for i in range(count))
    return [export_study(study, directory, f"Ames-{i}", ".nrrd") for i, study in enumerate(studies)]


def test_visits_and_other_columns_are_joined(tmp_path):
    rows = []
    for name, study_date, radius in (("a", date(2026, 3, 2), 14), ("b", date(2026, 6, 1), 10)):
        study = write_small_breast_study(tmp_path / "dicom" / name, radius=radius)
        cells = {"patient_id": "Ames", "study_date": study_date, "dce_seconds": "120 450"}
        cells |= {"ER": "90%", "pcr": "yes", "site": "north", "chart": 4711, "manufacturer": "GE"}
        rows.append(export_study(study, tmp_path, f"Ames-{name}") | cells)
    rows[1]["mask"] = ""
    (tmp_path / "sheet.csv").write_text("patient_id,treatment_start\nAmes,2026-03-10\n")
    manifest = write_manifest(tmp_path / "m.csv", rows)
    table, _ = build_cohort(manifest, "--features", "cad-pcr", "--clinical", "sheet.csv")
    assert table[["visit", "source"]].to_numpy().tolist() == [[1, "seg"], [2, "automatic"]]
    assert table.diameter_mm_change_pct[1] == pytest.approx(-28, abs=8)
    first = table.iloc[0]
    assert (first.er, first.pcr, first.site, first.manufacturer) == (1, "yes", "north", "GE")
    assert (first.voxel_size_mm, first.plane) == ("2x2x4", "sagittal")
    assert first.phase_seconds == "120 450"
    assert "chart" not in table
    assert "Ames" not in (tmp_path / "cohort.csv").read_text()


def test_only_changed_rows_are_analysed_again(tmp_path):
    rows = export_rectal_studies(tmp_path, 3)
    arguments = write_manifest(tmp_path / "m.csv", rows), "--features", "rectal"
    (tmp_path / rows[0]["t2"]).rename("moved")
    table, result = build_cohort(*arguments, expected_status=1)
    assert sorted(table.status) == ["failed", "ok", "ok"]
    assert "Ames-0/t2.nrrd cannot be read" in result.stderr
    assert "Ames" not in (tmp_path / "cohort.csv").read_text()
    (tmp_path / "moved").rename(rows[0]["t2"])
    os.utime(rows[1]["mask"], (0, 0))
    table, result = build_cohort(*arguments)
    assert "2 analysed, 1 unchanged" in result.stdout
    assert table.T2_histogram_Mean.nunique() == 3


def test_dask_gives_same_table(tmp_path):
    from distributed import LocalCluster

    manifest = write_manifest(tmp_path / "m.csv", export_rectal_studies(tmp_path, 2))
    expected, _ = build_cohort(manifest, "--features", "rectal")
    network = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    with LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **network) as cluster:
        options = "--features", "rectal", "--scheduler", cluster.scheduler_address
        run_in_process("cohort", manifest, *options, "--out", "d.csv")
    pd.testing.assert_frame_equal(pd.read_csv("d.csv"), expected)


def test_perturbed_masks_are_further_readers(tmp_path):
    study = write_small_rectal_study(tmp_path / "archive")
    write_seg(tmp_path / "archive/second.dcm", study.reference, study.masks)
    table, _ = build_cohort("archive", "--features", "rectal", "--perturb", 2)
    assert list(table.reader) == [1, 2, 3, 4]
    assert list(table.source) == ["seg", "seg", "perturbed", "perturbed"]
    assert table.T2_histogram_Mean.nunique() == 3
    assert table.volume_ml.count() == 1


def test_table_that_is_no_manifest(tmp_path):
    write_small_rectal_study(tmp_path / "archive")
    (tmp_path / "sheet.csv").write_text("patient_id,age\n1,50\n")
    with pytest.raises(NotManifestError, match="not a manifest"):
        build_cohort("sheet.csv", "--features", "rectal")
    # A shell's wildcard can include the clinical table.
    assert len(build_cohort("archive", "sheet.csv", "--features", "rectal")[0]) == 1


def test_default_output_overwrites_no_other_table(tmp_path):
    write_small_rectal_study(tmp_path / "archive")
    (tmp_path / "cohort.csv").write_text("mine\n1\n")
    table, _ = build_cohort("archive", "--features", "rectal", expected_status=2)
    assert list(table) == ["mine"]


def test_real_nifti_gives_features_of_its_dicom(tmp_path, realdata):
    cases, dicom_directory = realdata("breast-cases"), realdata("breast-sagittal")
    paths = list(dicom_directory.rglob("*.dcm"))
    early = read_study(paths).dce[0].early_volume
    paths_by_uid = {
        pydicom.dcmread(path, specific_tags=["SOPInstanceUID"]).SOPInstanceUID: path
        for path in paths
    }
    sources = [paths_by_uid[frame.sop_instance_uid] for frame in early.reference.frames]
    labels = Volume.from_sitk(sitk.ReadImage(cases / "nact_06/mask.nii"))
    mask = Volume(labels.array > 0, labels.grid).resample(early.grid)
    seg = write_seg(tmp_path / "seg.dcm", sources, [mask])
    options = "--features", "cad-pcr", "--real-ids"
    expected, _ = build_cohort(dicom_directory, seg, *options)
    actual, _ = build_cohort(cases / "cases.csv", "--patient", "nact_06", *options)
    columns = ["volume_ml", "ftv_ml", "diameter_mm", *actual.filter(regex="^DCE_")]
    assert actual[columns].iloc[0].count() == 30
    pd.testing.assert_frame_equal(actual[columns], expected[columns], rtol=1e-3)
    assert (expected.manufacturer[0], expected.field_strength_t[0]) == ("GE MEDICAL SYSTEMS", 1.5)
