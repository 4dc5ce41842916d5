"""Rejection notes from the hospital, and the withdrawal of the node's superseded results."""

import json
import shutil

import pydicom
import pytest

from node.errors import InstanceConflictError
from node.store import instances
from node.store.backup import create_backup, restore_backup
from node.store.retention import prune_expired_images
from node.workflow.retraction import read_rejected_instances
from tests.support.batch import read_findings_json, run_in_process
from tests.support.corrections import (
    build_rejection_note,
    record_values,
    reject_lesions,
    relabel_study,
)
from tests.support.dicom_validators import get_dciodvfy_errors
from tests.support.harness import PACS_SETTINGS, RIS_SETTINGS, read_with_overrides
from tests.support.orthanc import filter_current_reports, find_current_reports

pytestmark = pytest.mark.usefixtures("cached_pipeline")


def prune_all_images(harness):
    harness.mark_all_delivered()
    while prune_expired_images(harness.store, 0):
        pass


@pytest.mark.parametrize(("code", "is_pruned"), [("113037", True), ("113038", False)])
def test_retracted_study_is_no_baseline(harness, visits, tmp_path, code, is_pruned):
    harness.receive_and_process(*(path for visit in visits for path in visit.paths))
    if is_pruned:
        prune_all_images(harness)
    note = build_rejection_note(visits[0].paths, code)
    harness.receive_and_process(note)
    row = harness.get_study_row(visits[0])
    assert (row.state, row.priority, row.version) == ("done", "not-assessed", 2)
    assert "withdrawn" in row.reason
    assert (
        harness.get_result(visits[2]).findings.comparison.baseline_study_uid == visits[1].study_uid
    )

    note.save_as(tmp_path / "note.dcm")
    sources = [visit.paths[0].parents[1] for visit in visits]
    run_in_process("replay", *sources, tmp_path / "note.dcm", "--out", tmp_path / "out")
    for visit in visits:
        live_json = harness.get_result(visit).findings.to_summary_json()
        assert read_findings_json(tmp_path / "out", visit) == json.loads(live_json)


def test_retraction_voids_ris_message(harness_factory, study):
    harness = harness_factory(ris=[RIS_SETTINGS])
    harness.receive_and_process(*study.paths)
    harness.receive_and_process(build_rejection_note(study.paths))
    _, retraction = (row.payload for row in harness.list_deliveries(study, "hl7"))
    observations = [line.split("|") for line in retraction.split("\r") if line.startswith("OBX")]
    assert {fields[11] for fields in observations} == {"W"}
    # The node itself must not analyze these images if it later receives them.
    assert len(instances.get_rejected_instances(harness.store, study.study_uid)) == len(study.paths)


def test_note_before_images_sends_nothing(harness, study):
    harness.receive_and_process(build_rejection_note(study.paths))
    harness.receive_and_process(*study.paths)
    assert "withdrawn" in harness.get_study_row(study).reason
    assert harness.list_deliveries(study) == []


@pytest.mark.parametrize(("code", "expected_count"), [("113001", 2), ("113039", 0), ("113000", 0)])
def test_only_rejection_titles_reject_instances(study, tmp_path, code, expected_count):
    build_rejection_note(study.paths[:2], code).save_as(tmp_path / "note.dcm")
    assert len(read_rejected_instances(tmp_path / "note.dcm")) == expected_count


def test_rejected_images_refiled_under_another_study_stay_rejected(harness, study):
    harness.receive_and_process(*study.paths)
    refiled_images = relabel_study(study, StudyInstanceUID="1.2.9", PatientID="B")
    harness.receive_instances(build_rejection_note(study.paths, "113038"), *refiled_images)
    harness.run_until_idle()
    assert "withdrawn" in harness.get_study_row(study).reason


def test_note_under_another_patient_id_still_rejects(harness, study):
    harness.receive_and_process(*study.paths)
    with pytest.raises(InstanceConflictError):
        harness.receive_instances(build_rejection_note(relabel_study(study, PatientID="B")))
    harness.run_until_idle()
    assert "withdrawn" in harness.get_study_row(study).reason


def test_replaced_series_is_analyzed(harness, study):
    harness.receive_and_process(*study.paths)
    series_uid = pydicom.uid.generate_uid()
    replacements = [
        read_with_overrides(
            path, SeriesInstanceUID=series_uid, SOPInstanceUID=pydicom.uid.generate_uid()
        )
        for path in study.series["dce-1"]
    ]
    harness.receive_and_process(
        build_rejection_note(study.series["dce-1"], "113001"), *replacements
    )
    findings = harness.get_result(study).findings
    assert (findings.priority, findings.references[0].series_uid) == ("high", series_uid)


def test_partial_rejection_after_pruning_withdraws_result(harness, study):
    harness.receive_and_process(*study.paths)
    prune_all_images(harness)
    harness.receive_and_process(build_rejection_note(study.series["dce-1"]))
    row = harness.get_study_row(study)
    assert (row.priority, row.version) == ("not-assessed", 2)
    assert "rejected images that the result used" in row.reason


@pytest.mark.parametrize(
    ("get_overrides", "expected_reason"),
    [
        (lambda original: {"PatientID": "B"}, "conflicting patient IDs"),
        (lambda original: {"PatientName": "Other^Olga"}, "conflict in PatientName"),
        (lambda original: {"PixelData": original.PixelData[::-1]}, "conflicting images"),
    ],
)
def test_replay_reports_conflicting_copies(study, tmp_path, get_overrides, expected_reason):
    shutil.copytree(study.paths[0].parents[1], tmp_path / "archive")
    overrides = get_overrides(pydicom.dcmread(study.paths[0]))
    read_with_overrides(study.paths[0], **overrides).save_as(tmp_path / "archive/copy.dcm")
    run_in_process("replay", tmp_path / "archive", "--out", tmp_path / "out", expected_status=1)
    _, row = (tmp_path / "out/studies.csv").read_text().splitlines()
    assert ",failed," in row
    assert expected_reason in row


def test_superseded_objects_are_rejected_on_request(harness_factory, study):
    kinds = ["sr", "seg", "summary", "rejection"]
    viewer = PACS_SETTINGS | {"name": "viewer", "ae_title": "VIEWER"}
    harness = harness_factory(peers=[PACS_SETTINGS | {"objects": kinds}, viewer])
    harness.receive_and_process(*study.paths)
    seg, *first_objects = harness.get_result(study).objects
    record_values(harness.store, er="negative", pr="negative", her2="3+")
    harness.run_until_idle()
    _, *second_objects = harness.get_result(study).objects
    reject_lesions(harness, study)
    *_, note, report = harness.get_result(study).objects

    def get_rejected_uids(note):
        (evidence,) = pydicom.dcmread(note.path).CurrentRequestedProcedureEvidenceSequence
        return {
            item.ReferencedSOPInstanceUID
            for series in evidence.ReferencedSeriesSequence
            for item in series.ReferencedSOPSequence
        }

    summary, second_note, second_report = second_objects
    assert get_rejected_uids(second_note) == {item.sop_instance_uid for item in first_objects}
    assert get_rejected_uids(note) == {
        item.sop_instance_uid for item in (seg, summary, second_report)
    }
    assert pydicom.dcmread(note.path).ConceptNameCodeSequence[0].CodeValue == "113001"
    for name in ("9101 (segmentation v1)", "9201 (summary v1)", "9302 (report v2)"):
        assert name.encode() in report.path.read_bytes()
    deliveries = [(row.destination, row.kind) for row in harness.list_deliveries(study)]
    assert deliveries[-1] == ("pacs", "rejection")
    assert ("viewer", "rejection") not in deliveries
    assert harness.receive_instances(note.path) == ["own"]
    assert not get_dciodvfy_errors([note])


def restore_before_report(harness, harness_factory, study, tmp_path, **options):
    """Return the first SR, and a node restored from a backup in which `study` is unfinished."""
    harness.receive_instances(*study.paths)
    create_backup(harness.store, tmp_path / "backup.tar", "tester")
    harness.run_until_idle()
    restore_backup(tmp_path / "backup.tar", tmp_path / "restored", "tester")
    restored = harness_factory(directory=tmp_path / "restored", **options)
    return harness.get_result(study).objects[-1].path, restored


@pytest.mark.parametrize("is_pacs_down", [False, True])
def test_restored_node_supersedes_srs_in_pacs(
    harness, harness_factory, study, tmp_path, orthanc, is_pacs_down
):
    peer = PACS_SETTINGS | {"ae_title": orthanc.ae_title, "port": orthanc.port}
    first_path, restored = restore_before_report(
        harness, harness_factory, study, tmp_path, peers=[peer]
    )
    orthanc.add_modality("prognode", restored.config.node.ae_title, restored.config.node.port)
    orthanc.upload_files([first_path])
    if is_pacs_down:
        orthanc.stop()
        restored.run_until_idle()
        restored.advance_time(5)
        restored.run_until_idle()
        assert restored.get_study_row(study).version == 1
        orthanc.start()
    for _ in range(2):
        restored.run_until_idle()
        restored.advance_time(300)
    current = restored.get_result(study).objects[-1]
    orthanc.upload_files([current.path])
    (report,) = find_current_reports(orthanc, study.study_uid)
    assert (report.SOPInstanceUID, report.SeriesNumber) == (current.sop_instance_uid, 9302)


def test_restored_node_supersedes_sr_that_arrives_late(harness, harness_factory, study, tmp_path):
    first_path, restored = restore_before_report(harness, harness_factory, study, tmp_path)
    restored.run_deferred_jobs()
    paths = [first_path, restored.get_result(study).objects[-1].path]
    restored.receive_and_process(first_path)
    paths.append(restored.get_result(study).objects[-1].path)
    reports = [pydicom.dcmread(path) for path in paths]
    assert filter_current_reports(reports) == reports[-1:]
    assert restored.get_study_row(study).version == 2


def test_rejection_of_unused_series_after_pruning_preserves_result(harness, study):
    localizer = read_with_overrides(
        study.paths[0],
        SOPInstanceUID=pydicom.uid.generate_uid(),
        SeriesInstanceUID=pydicom.uid.generate_uid(),
        SeriesDescription="localizer",
    )
    harness.receive_and_process(*study.paths, localizer)
    prune_all_images(harness)
    harness.receive_and_process(build_rejection_note([localizer], "113001"))
    row = harness.get_study_row(study)
    assert (row.state, row.priority, row.version) == ("done", "high", 1)


def test_sent_replay_of_retracted_study_voids_ris_message(harness, study, tmp_path, monkeypatch):
    monkeypatch.setattr("node.workflow.delivery.drain_outbox", lambda *_: [])
    (tmp_path / "config.toml").write_text('[[ris]]\nname = "ris"\nhost = "127.0.0.1"\nport = 2576')
    build_rejection_note(study.paths).save_as(tmp_path / "note.dcm")
    options = ("--config", tmp_path / "config.toml", "--send", "--out", tmp_path / "out")
    for note_paths in ([], [tmp_path / "note.dcm"]):
        run_in_process("replay", study.paths[0].parents[1], *note_paths, *options)
    _, retraction = (row.payload for row in harness.list_deliveries(study, "hl7"))
    observations = [line.split("|") for line in retraction.split("\r") if line.startswith("OBX")]
    assert {fields[11] for fields in observations} == {"W"}
