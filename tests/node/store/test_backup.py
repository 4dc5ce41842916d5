"""Backup and restore."""

import tarfile

import pytest

from node.demo.seg_writer import write_seg
from node.store.backup import create_backup, restore_backup
from node.store.database import StoreError
from tests.support.corrections import read_current_sr, reject_lesions
from tests.support.harness import (
    read_with_overrides,
    write_small_study,
)
from tests.support.orthanc import filter_current_reports


@pytest.mark.parametrize("is_in_backup", [False, True])
def test_restored_node_supersedes_received_srs(
    harness, harness_factory, study, tmp_path, is_in_backup
):
    create_backup(harness.store, tmp_path / "False.tar", "tester")
    harness.receive_and_process(*study.paths)
    create_backup(harness.store, tmp_path / "True.tar", "tester")
    pacs_reports = [read_current_sr(harness, study)]
    reject_lesions(harness, study)
    pacs_reports.append(read_current_sr(harness, study))
    radiologist_report = read_with_overrides(
        harness.get_result(study).objects[-1].path, SOPInstanceUID="1.2.9", DeviceSerialNumber="7"
    )
    seg_path = write_seg(tmp_path / "seg.dcm", study.reference, study.masks)

    restore_backup(tmp_path / f"{is_in_backup}.tar", tmp_path / "restored", "tester")
    restored_harness = harness_factory(directory=tmp_path / "restored")
    restored_harness.receive_and_process(*study.paths, seg_path, *pacs_reports, radiologist_report)
    restored_harness.run_deferred_jobs()
    third_report = read_current_sr(restored_harness, study)
    assert restored_harness.get_study_row(study).version == 3
    assert filter_current_reports([*pacs_reports, radiologist_report, third_report]) == [
        radiologist_report,
        third_report,
    ]


def test_backup_tolerates_missing_image(harness, harness_factory, study, tmp_path):
    harness.receive_instances(*study.paths)
    harness.list_files()[0].unlink()
    assert create_backup(harness.store, tmp_path / "backup.tar", "tester") == 1
    restore_backup(tmp_path / "backup.tar", tmp_path / "restored", "tester")
    restored_harness = harness_factory(directory=tmp_path / "restored")
    assert restored_harness.receive_instances(*study.paths).count("stored") == 1


def test_restored_node_resumes_pending_work(harness, harness_factory, study, tmp_path):
    unfinished_study = write_small_study(tmp_path / "unfinished", patient_id="OTHER")
    harness.receive_and_process(*study.paths)
    harness.receive_instances(*unfinished_study.paths)
    backup_path = tmp_path / "backup.tar"
    create_backup(harness.store, backup_path, "tester")
    assert backup_path.stat().st_mode & 0o077 == 0
    with pytest.raises(StoreError, match="already exists"):
        create_backup(harness.store, backup_path, "tester")
    with pytest.raises(StoreError, match="not empty"):
        restore_backup(backup_path, harness.store.directory, "tester")

    restore_backup(backup_path, tmp_path / "restored", "tester")
    restored_harness = harness_factory(directory=tmp_path / "restored")
    assert restored_harness.list_deliveries(study) == harness.list_deliveries(study)
    restored_harness.run_deferred_jobs()
    assert restored_harness.get_study_row(unfinished_study).version == 1
    for restored_object, original_object in zip(
        restored_harness.get_result(study).objects, harness.get_result(study).objects, strict=True
    ):
        assert restored_object.path.is_relative_to(tmp_path / "restored")
        assert restored_object.path.read_bytes() == original_object.path.read_bytes()


def test_invalid_backup_restores_nothing(harness, study, tmp_path):
    harness.receive_instances(*study.paths)
    complete_path, truncated_path, foreign_path = (
        tmp_path / name for name in ("complete.tar", "truncated.tar", "foreign.tar")
    )
    create_backup(harness.store, complete_path, "tester")
    truncated_path.write_bytes(complete_path.read_bytes()[: complete_path.stat().st_size // 2])
    with tarfile.open(foreign_path, "w") as archive:
        archive.add(study.paths[0], "../escaped.dcm")
    for backup_path in (truncated_path, foreign_path, study.paths[0]):
        with pytest.raises(StoreError, match="not a complete backup"):
            restore_backup(backup_path, tmp_path / "target", "tester")
        assert list((tmp_path / "target").iterdir()) == []
    assert not list(tmp_path.rglob("escaped.dcm"))
