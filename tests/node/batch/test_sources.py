import json
import os
import shutil
from datetime import date

import pandas as pd
import pydicom
import pytest
from pydicom.fileset import FileSet

from node.batch.discovery import iter_file_batches
from node.batch.errors import BatchError
from node.batch.indexing import index_file_batch, prepare_local_files
from node.batch.patient_data import PatientDataLoader
from node.batch.runner import BatchRunner
from node.batch.selection import build_study_query
from node.batch.sources import StudySources
from node.config.loader import Config
from node.config.network import LimitSettings
from node.errors import LimitExceededError
from tests.support.batch import (
    read_findings_json,
    run_in_process,
    write_small_breast_study,
    write_small_rectal_study,
    write_zip_file,
)
from tests.support.node_process import start_node


def list_selected_patient_ids(*sources, **selection):
    study_sources = StudySources(
        [str(source) for source in sources], Config(), build_study_query(**selection)
    )
    return [
        entry.record.patient_id
        for entry in BatchRunner(
            Config(), study_sources, PatientDataLoader(None)
        ).iter_planned_studies()
    ]


def test_all_source_types_match_live_findings(tmp_path, orthanc):
    study = write_small_breast_study(tmp_path / "folder")
    clinical_path = tmp_path / "clinical.csv"
    clinical_path.write_text("patient_id,hr,her2\nP-1,negative,positive\n")
    with start_node(tmp_path / "node", orthanc, pacs={"send_results": False}) as node:
        run_in_process("clinical", "import", clinical_path, "--config", node.config_path)
        orthanc.send_resources("prognode", orthanc.upload_files(study.paths))
        node.wait_until_idle()
        live_findings = json.loads(node.get_result(study.study_uid).findings.to_summary_json())
    assert any("probability" in prediction for prediction in live_findings["predictions"])

    sources = {
        "folder": [tmp_path / "folder", "--clinical", clinical_path],
        "zip": [write_zip_file(study.paths, tmp_path / "export.zip"), "--clinical", clinical_path],
        "web": [f"{orthanc.url}/dicom-web", "--clinical", clinical_path],
        "get": ["pacs", "--config", node.config_path],
        "move": ["pacs", "--config", node.config_path, "--retrieve", "move"],
    }
    for name, arguments in sources.items():
        run_in_process("replay", *arguments, "--out", tmp_path / f"from-{name}")
        assert read_findings_json(tmp_path / f"from-{name}", study) == live_findings, name
        assert not list((tmp_path / f"from-{name}" / ".work").rglob("*.dcm"))
    assert not orthanc.find_datasets(Modality="SR")
    assert not (tmp_path.parent / "export").exists()


def test_local_seg_merges_with_remote_images(tmp_path, orthanc):
    study = write_small_rectal_study(tmp_path / "study")
    orthanc.upload_files(study.series["t2"])
    run_in_process("replay", f"{orthanc.url}/dicom-web", *study.series["seg"], "--out", "out")
    assert read_findings_json(tmp_path / "out", study)["lesions"][0]["source"] == "seg"


def test_dicomdir_source_is_discovered(tmp_path):
    study = write_small_rectal_study(tmp_path / "study")
    file_set = FileSet()
    for path in study.series["t2"]:
        file_set.add(pydicom.dcmread(path))
    file_set.write(tmp_path / "disc")
    assert list_selected_patient_ids(tmp_path / "disc" / "DICOMDIR") == ["R-1"]


@pytest.fixture(scope="module")
def mixed_archive(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mixed")
    write_small_rectal_study(directory / "a", "007", date(2024, 1, 5), accession_number="A1")
    write_small_rectal_study(directory / "b", "008", date(2025, 6, 1), accession_number="A2")
    write_small_breast_study(directory / "c", "009", date(2026, 2, 1), accession_number="A3")
    (directory / "notes.txt").write_text("not DICOM")
    return directory


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ({}, ["007", "008", "009"]),
        ({"since": "2025-06-01"}, ["008", "009"]),
        ({"since": "20240106", "until": "2025-12-31"}, ["008"]),
        ({"modality": "seg"}, ["007", "008"]),
        ({"modality": "PET"}, []),
        ({"description": "breast"}, ["009"]),
        ({"patients": ["007", "9"]}, ["007"]),
        ({"accessions": ["A2"]}, ["008"]),
    ],
)
def test_selection_filters_studies(mixed_archive, selection, expected):
    assert list_selected_patient_ids(mixed_archive, **selection) == expected


@pytest.mark.parametrize(
    "text", ["007\n009\n", "\ufeffPatient ID\r\n007\r\n\r\n009\r\n", "age;MRN\n50;007\n61;009\n"]
)
def test_patient_list_accepts_lines_or_table(mixed_archive, tmp_path, text):
    (tmp_path / "list.txt").write_text(text)
    assert list_selected_patient_ids(mixed_archive, patient_list=tmp_path / "list.txt") == [
        "007",
        "009",
    ]


def test_empty_list_and_ambiguous_date_are_rejected(tmp_path):
    (tmp_path / "list.txt").write_text("patient_id\n")
    with pytest.raises(BatchError, match="contains no identifiers"):
        build_study_query(patient_list=tmp_path / "list.txt")
    with pytest.raises(BatchError, match="2024-01-31"):
        build_study_query(since="01/02/2024")


def test_dry_run_lists_studies_without_writing(mixed_archive, tmp_path):
    stdout = run_in_process(
        "replay", mixed_archive, "--dry-run", "--since", "2026-01-01", "--out", "out"
    ).stdout
    assert "MRI BREAST" in stdout
    assert "1 study would run" in stdout
    assert not list(tmp_path.iterdir())


def test_unknown_source_is_rejected():
    with pytest.raises(BatchError, match="nowhere is not a file"):
        StudySources(["nowhere"], Config())


def test_oversized_zip_is_not_extracted(tmp_path):
    archive = write_zip_file(
        write_small_rectal_study(tmp_path / "study").paths, tmp_path / "study.zip"
    )
    parts = [
        part
        for batch in iter_file_batches([archive], None, [])
        for part in index_file_batch(batch).parts
    ]
    (tmp_path / "scratch").mkdir()
    with pytest.raises(LimitExceededError, match=r"limits\.study_mb"):
        prepare_local_files(parts, tmp_path / "scratch", LimitSettings(study_mb=0.1))
    assert not list((tmp_path / "scratch").iterdir())


def test_invalid_studies_do_not_abort_run(tmp_path):
    archive = tmp_path / "archive"
    write_small_rectal_study(archive / "good", "good")
    incomplete_study = write_small_rectal_study(archive / "gapped", "gapped")
    incomplete_study.series["t2"][5].unlink()
    corrupt_zip_path = write_zip_file(
        write_small_rectal_study(tmp_path / "loose", "damaged").paths, archive / "damaged.zip"
    )
    content = bytearray(corrupt_zip_path.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 40] = bytes(40)
    corrupt_zip_path.write_bytes(content)
    shutil.copy(__file__, archive / "no-zip.zip")

    result = run_in_process("replay", archive, "--out", "out", expected_status=1)
    table = pd.read_csv("out/studies.csv", index_col="patient_id")
    assert table.status.to_dict() == {"damaged": "failed", "gapped": "not-assessed", "good": "ok"}
    assert "damaged" in table.reason["damaged"]
    assert "series 3" in table.reason["gapped"].lower()
    assert "no-zip.zip cannot be read" in result.stderr


def test_unreadable_inputs_are_reported(tmp_path, monkeypatch):
    study = write_small_rectal_study(tmp_path / "archive/study")
    (seg_path,) = study.series["seg"]
    seg_path.write_bytes(seg_path.read_bytes()[:500])
    (tmp_path / "archive/more.tar.gz").touch()
    (tmp_path / "archive/link").symlink_to("nowhere")
    (tmp_path / "archive/._0.dcm").touch()
    (tmp_path / "archive/locked").mkdir()
    scandir = os.scandir

    def scandir_with_error(path):
        # File permissions do not apply to root, so simulate the error.
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", scandir_with_error)
    for _ in range(2):
        stderr = run_in_process("replay", "archive", "--out", "out", expected_status=1).stderr
        for text in ("seg.dcm cannot", "more.tar.gz is not opened", "link cannot", "locked cannot"):
            assert text in stderr
        assert "._0" not in stderr


def test_overlapping_sources_yield_complete_study(tmp_path):
    study = write_small_rectal_study(tmp_path / "archive")
    run_in_process("replay", "archive", min(study.series["t2"]), "--out", "out")
    assert len(read_findings_json(tmp_path / "out", study)["lesions"]) == 1


def test_added_study_does_not_invalidate_others(tmp_path, monkeypatch):
    monkeypatch.setattr("node.batch.discovery.MAX_FILES_PER_BATCH", 7)
    (tmp_path / "flat").mkdir()
    for patient_id, expected in (("b", "1 analysed"), ("a", "1 analysed, 1 unchanged")):
        for index, path in enumerate(
            write_small_rectal_study(tmp_path / patient_id, patient_id).paths
        ):
            path.rename(tmp_path / f"flat/{index}{patient_id}")
        assert expected in run_in_process("replay", "flat", "--out", "out").stdout


def test_unmatched_patient_ids_are_counted(mixed_archive):
    stderr = run_in_process(
        "replay", mixed_archive, "--dry-run", "--patient", "007", "--patient", "8"
    ).stderr
    assert "No study matches for 1 of the patients" in stderr
