import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pydicom
import pytest
from pydicom import uid

from node import files
from node.errors import InstanceConflictError, LimitExceededError, OutOfSpaceError
from node.store.audit import list_audit_events
from node.store.database import open_store
from node.store.instances import find_instance
from node.store.results import record_issued_instances
from node.workflow.commands import rerun_study
from tests.support.harness import read_with_overrides, write_small_study


def test_instance_is_stored_and_indexed(harness, study):
    assert harness.receive_instances(study.paths[0]) == ["stored"]
    with open_store(harness.store.directory) as other_store:
        ((file,),) = other_store.execute("SELECT file FROM instances")
    assert pydicom.dcmread(harness.store.directory / file) == pydicom.dcmread(study.paths[0])
    assert harness.get_study_row(study).patient_name == "Phantom^One"


def test_file_and_directories_synced_before_commit(harness, study, monkeypatch):
    # Simulate a directory that another sender or a killed node created but did not sync.
    directory = harness.store.get_study_directory("images", study.study_uid)
    directory.mkdir(parents=True)
    row_count_by_inode = {}

    def record_fsync(descriptor):
        row_count_by_inode[os.fstat(descriptor).st_ino] = harness.store.table("instances").count

    monkeypatch.setattr(os, "fsync", record_fsync)
    harness.receive_instances(study.paths[0])
    expected_paths = (*harness.list_files(), directory, directory.parent, harness.store.directory)
    assert row_count_by_inode == {path.stat().st_ino: 0 for path in expected_paths}


def test_duplicate_instance_is_ignored(harness, study):
    harness.receive_instances(study.paths[0])
    initial_state = list(harness.store.iterdump()), harness.list_files()
    assert harness.receive_instances(study.paths[0]) == ["duplicate"]
    assert (list(harness.store.iterdump()), harness.list_files()) == initial_state


@pytest.mark.parametrize("transfer_syntax", [uid.ImplicitVRLittleEndian, uid.RLELossless])
def test_transcoded_instance_is_duplicate(harness, study, transfer_syntax):
    transcoded = read_with_overrides(study.paths[0], StationName="PACS")
    if transfer_syntax.is_compressed:
        transcoded.compress(transfer_syntax, generate_instance_uid=False)
    else:
        transcoded.file_meta.TransferSyntaxUID = transfer_syntax
    assert harness.receive_instances(study.paths[0], transcoded) == ["stored", "duplicate"]


@pytest.mark.parametrize(
    "get_overrides",
    [
        lambda original: {"PixelData": original.PixelData[::-1]},
        lambda original: {"ImagePositionPatient": [1, 2, 3]},
        lambda original: {"PatientID": "SOMEONE-ELSE"},
        lambda original: {"StudyInstanceUID": "1.2.3"},
        lambda original: {"PatientID": "SOMEONE-ELSE", "SOPInstanceUID": "1.2.3"},
        lambda original: {"IssuerOfPatientID": "SOUTH", "SOPInstanceUID": "1.2.3"},
    ],
)
def test_conflicting_instance_is_rejected(harness, study, get_overrides):
    first_dataset = read_with_overrides(study.paths[0], IssuerOfPatientID="NORTH")
    harness.receive_instances(first_dataset)
    with pytest.raises(InstanceConflictError):
        harness.receive_instances(
            read_with_overrides(
                study.paths[0], **{"IssuerOfPatientID": "NORTH"} | get_overrides(first_dataset)
            )
        )
    assert [pydicom.dcmread(path) for path in harness.list_files()] == [first_dataset]
    assert list_audit_events(harness.store)[0].action == "refused"


def test_different_pixels_in_another_encoding_are_rejected(harness, study):
    altered = pydicom.dcmread(study.paths[0])
    altered.compress(uid.RLELossless, altered.pixel_array + 1, generate_instance_uid=False)
    harness.receive_instances(study.paths[0])
    with pytest.raises(InstanceConflictError, match="different image"):
        harness.receive_instances(altered)


def flip_last_byte(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 0xFF]))


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-500])


@pytest.mark.parametrize(
    ("damage", "has_checksum"), [(os.unlink, True), (flip_last_byte, True), (truncate_file, False)]
)
def test_resend_repairs_stored_image(harness, study, damage, has_checksum):
    harness.receive_instances(*study.paths)
    sop_instance_uid = pydicom.dcmread(study.series["dce-1"][3]).SOPInstanceUID
    damage(find_instance(harness.store, sop_instance_uid).path)
    if not has_checksum:
        harness.store.execute("UPDATE instances SET checksum = NULL")
    harness.advance_time(601)
    harness.run_until_idle()
    assert harness.receive_instances(*study.paths).count("stored") == 1
    assert harness.get_study_row(study).state != "done", "the repaired study is analyzed again"
    harness.run_until_idle()
    assert harness.get_study_row(study).priority == "high"
    stored_path = find_instance(harness.store, sop_instance_uid).path
    assert pydicom.dcmread(stored_path) == pydicom.dcmread(study.series["dce-1"][3])


def test_rerun_with_lost_image_preserves_result(harness, study):
    harness.receive_and_process(*study.paths)
    harness.list_files()[0].unlink()
    rerun_study(harness.store, study.study_uid, "tester")
    harness.run_until_idle()
    row = harness.get_study_row(study)
    assert (row.state, row.priority, row.version) == ("failed", "high", 1)
    harness.receive_and_process(*study.paths)
    assert harness.get_study_row(study).state == "done"


def test_own_result_instance_is_ignored(harness, study):
    record_issued_instances(harness.store, [pydicom.dcmread(study.paths[0]).SOPInstanceUID])
    assert harness.receive_instances(study.paths[0]) == ["own"]
    assert harness.get_study_row(study) is None
    assert harness.list_files() == []


def test_concurrent_senders_store_instance_once(harness, study):
    instances = [harness.build_instance(path) for path in study.paths for _ in range(2)]
    with ThreadPoolExecutor(8) as executor:
        outcomes = list(executor.map(harness.ingestor.ingest_instance, instances))
    assert outcomes.count("stored") == len(harness.list_files()) == len(study.paths)
    assert [event.action for event in list_audit_events(harness.store)] == ["received"]


def test_instance_limit_applies_per_study(harness_factory, study, tmp_path):
    harness = harness_factory(limits={"study_instances": 2})
    with pytest.raises(LimitExceededError, match="2 objects"):
        harness.receive_instances(*study.paths[:3])
    other_study = write_small_study(tmp_path / "other", patient_id="OTHER")
    assert harness.receive_instances(study.paths[0], other_study.paths[0]) == [
        "duplicate",
        "stored",
    ]
    assert len(harness.list_files()) == 3


def test_low_disk_space_rejects_instance(harness_factory, study, monkeypatch):
    harness = harness_factory(node={"min_free_mb": 100})
    monkeypatch.setattr(files, "get_free_space_mb", lambda directory: 99)
    with pytest.raises(OutOfSpaceError) as exc_info:
        harness.receive_instances(study.paths[0])
    assert exc_info.value.status == 0xA700
    monkeypatch.setattr(files, "get_free_space_mb", lambda directory: 200)
    assert harness.receive_instances(study.paths[0]) == ["stored"]


def test_failed_write_leaves_no_file(harness, study, monkeypatch):
    harness.receive_instances(study.paths[0])

    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OutOfSpaceError):
        patch.setattr(os, "fsync", raise_disk_full)
        harness.receive_instances(study.paths[1])
    assert len(harness.list_files()) == 1
    assert harness.receive_instances(study.paths[1]) == ["stored"]


def test_storage_paths_are_safe_and_private(harness, study):
    assert (
        harness.store.get_study_directory("images", "../../x").parent
        == harness.store.directory / "images"
    )
    harness.receive_instances(study.paths[0])
    for path in (harness.store.directory, *harness.store.directory.rglob("*")):
        assert path.stat().st_mode & 0o077 == 0, path
