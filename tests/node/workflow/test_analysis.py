"""Study completeness, re-analysis and job failures."""

from dataclasses import replace

import pydicom
import pytest

from node import files
from node.demo.seg_writer import write_seg
from node.store import jobs
from node.store.audit import list_audit_events
from node.store.status import is_store_idle
from node.store.studies import list_worklist_studies
from node.worker import WorkerError
from node.workflow import analysis, publication, report_job
from node.workflow.commands import rerun_study, set_corrections
from pipelines.analysis import analyze_study
from pipelines.options import Corrections
from tests.support.harness import (
    PACS_SETTINGS,
    RIS_SETTINGS,
    SMALL_STUDY_SPEC,
    create_secondary_capture,
    read_with_overrides,
    write_small_study,
)


@pytest.fixture(scope="module")
def seg_path(study, tmp_path_factory):
    path = tmp_path_factory.mktemp("seg") / "seg.dcm"
    write_seg(path, study.reference, study.masks)
    return path


def count_analyses(harness, study):
    return sum(
        event.action == "analysed" for event in list_audit_events(harness.store, study.study_uid)
    )


def read_sr(result):
    return pydicom.dcmread(result.objects[-1].path)


def test_incomplete_study_waits_after_quiet_period(harness, study):
    harness.receive_and_process(*study.series["dce-0"], *study.series["dce-1"][:5])
    assert harness.get_study_row(study).state == "waiting"
    assert harness.get_study_row(study).note
    assert harness.list_deliveries(study) == []
    harness.receive_and_process(*study.paths)
    assert (harness.get_study_row(study).state, harness.get_study_row(study).priority) == (
        "done",
        "high",
    )
    assert [row.kind for row in harness.list_deliveries(study)] == ["seg", "summary", "sr"]


def test_incomplete_study_times_out_and_reopens(harness, study):
    harness.receive_and_process(*study.series["dce-0"])
    harness.advance_time(601)
    harness.run_until_idle()
    first_result = harness.get_result(study)
    assert (first_result.findings.priority, first_result.version) == ("not-assessed", 1)
    assert "contrast" in harness.get_study_row(study).reason
    harness.advance_time(5 * 86400)
    harness.receive_and_process(*study.paths)
    second_result = harness.get_result(study)
    assert (second_result.findings.priority, second_result.version) == ("high", 2)
    (referenced_series,) = (
        read_sr(second_result).PredecessorDocumentsSequence[0].ReferencedSeriesSequence
    )
    assert (
        referenced_series.ReferencedSOPSequence[0].ReferencedSOPInstanceUID
        == read_sr(first_result).SOPInstanceUID
    )


def test_late_instances_reanalyzed_only_if_inputs_change(harness, study, seg_path):
    harness.receive_and_process(*study.paths)
    deliveries = harness.list_deliveries(study)
    localizer = read_with_overrides(
        study.paths[0],
        SOPInstanceUID="1.2.3.1",
        SeriesInstanceUID="1.2.3.2",
        SeriesDescription="LOCALIZER",
        SeriesNumber=99,
    )
    own_result_paths = [item.path for item in harness.get_result(study).objects]
    harness.receive_and_process(
        *study.paths, create_secondary_capture(study.paths[0]), localizer, *own_result_paths
    )
    assert (
        count_analyses(harness, study),
        harness.list_deliveries(study),
        harness.get_study_row(study).state,
    ) == (1, deliveries, "done")
    harness.receive_and_process(seg_path)
    assert harness.get_result(study).version == 2
    assert harness.get_result(study).findings.lesions[0].source == "seg"


def test_seg_received_during_analysis_yields_one_report(harness, study, seg_path, monkeypatch):
    original_analyze = analyze_study

    def analyze_with_late_seg(*arguments):
        harness.receive_instances(seg_path)
        return original_analyze(*arguments)

    monkeypatch.setattr(analysis, "analyze_study", analyze_with_late_seg)
    harness.receive_and_process(*study.paths)
    result = harness.get_result(study)
    assert (result.version, result.findings.lesions[0].source) == (1, "seg")


def test_unsupported_organ_is_listed_but_not_sent(harness_factory, study):
    harness = harness_factory(ris=[RIS_SETTINGS])
    brain_attributes = {
        "StudyDescription": "MRI BRAIN",
        "BodyPartExamined": "BRAIN",
        "ProtocolName": "HEAD",
    }
    harness.receive_and_process(
        *(read_with_overrides(path, **brain_attributes) for path in study.series["dce-0"])
    )
    harness.advance_time(601)
    harness.run_until_idle()
    (row,) = list_worklist_studies(harness.store)
    assert (row.priority, row.state, row.version) == ("not-assessed", "done", 0)
    assert row.reason
    assert harness.list_deliveries(study) == harness.list_files("results") == []


def test_secondary_capture_only_study_is_not_sent(harness, study):
    harness.receive_and_process(create_secondary_capture(study.paths[0]))
    harness.advance_time(601)
    harness.run_until_idle()
    assert (harness.get_study_row(study).priority, harness.list_deliveries(study)) == (
        "not-assessed",
        [],
    )
    harness.receive_and_process(*study.paths)
    assert (harness.get_study_row(study).priority, harness.get_study_row(study).version) == (
        "high",
        1,
    )


def test_peers_receive_configured_object_kinds(harness_factory, tmp_path):
    viewer = PACS_SETTINGS | {
        "name": "viewer",
        "ae_title": "VIEWER",
        "objects": ["summary", "kinetics", "pdf"],
    }
    scanner = PACS_SETTINGS | {"name": "scanner", "ae_title": "MR", "send_results": False}
    harness = harness_factory(peers=[PACS_SETTINGS, viewer, scanner])
    study = write_small_study(
        tmp_path / "study", base_spec=replace(SMALL_STUDY_SPEC, phases_share_series=True)
    )
    harness.receive_and_process(*study.paths)
    assert {(row.destination, row.kind) for row in harness.list_deliveries(study)} == {
        *(("pacs", kind) for kind in ("subtraction", "seg", "summary", "sr")),
        *(("viewer", kind) for kind in ("summary", "kinetics", "pdf")),
    }


def test_crash_during_publication_yields_one_sr(harness, study, monkeypatch):
    harness.receive_instances(*study.paths)
    harness.run_jobs("analyse")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(report_job, "enqueue_oru_messages", lambda *_: exit())
        harness.run_jobs("report")
    assert (harness.get_result(study), harness.list_deliveries(study)) == (None, [])
    jobs.recover_jobs(harness.store, 0)
    harness.run_until_idle()
    assert [row.version for row in harness.list_deliveries(study, "sr")] == [1]


def raise_worker_error(*_):
    raise WorkerError("the worker crashed (signal 11)")


def exhaust_attempts(harness):
    for _ in range(harness.config.node.attempts):
        harness.run_until_idle()
        harness.advance_time(300)


def test_repeated_crash_marks_study_failed(harness, study, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(analysis, "analyze_study", raise_worker_error)
        harness.receive_instances(*study.paths)
        exhaust_attempts(harness)
    row = harness.get_study_row(study)
    assert (row.state, row.priority, row.version) == ("failed", "not-assessed", 1)
    assert "failed 3 times: the worker crashed" in harness.get_result(study).findings.reason
    assert read_sr(harness.get_result(study)).PatientID == row.patient_id
    harness.mark_all_delivered()
    assert is_store_idle(harness.store)
    rerun_study(harness.store, study.study_uid, "tester")
    harness.run_until_idle()
    row = harness.get_study_row(study)
    assert (row.state, row.priority, row.version) == ("done", "high", 2)


def test_failed_reanalysis_preserves_result(harness, study, seg_path, monkeypatch):
    harness.receive_and_process(*study.paths)
    monkeypatch.setattr(analysis, "analyze_study", raise_worker_error)
    harness.receive_instances(seg_path)
    exhaust_attempts(harness)
    row = harness.get_study_row(study)
    assert (row.state, row.priority, row.version) == ("failed", "high", 1)
    assert "crashed" in row.note


def test_full_disk_defers_job(harness, study, monkeypatch):
    harness.receive_instances(*study.paths)
    with monkeypatch.context() as patch:
        patch.setattr(publication, "write_results", raise_worker_error)
        patch.setattr(files, "get_free_space_mb", lambda directory: 1)
        exhaust_attempts(harness)
    assert (harness.get_study_row(study).state, harness.get_study_row(study).note) == (
        "waiting",
        "The disk is full.",
    )
    harness.run_until_idle()
    assert harness.get_study_row(study).version == 1


def test_rerun_sends_only_changed_result(harness, study):
    harness.receive_and_process(*study.paths)
    rerun_study(harness.store, study.study_uid, "tester")
    harness.run_until_idle()
    assert (count_analyses(harness, study), harness.get_result(study).version) == (2, 1)
    rejected = Corrections(rejected=(harness.get_result(study).findings.lesions[0].centre_lps_mm,))
    set_corrections(harness.store, study.study_uid, rejected, "tester")
    harness.run_until_idle()
    assert (harness.get_result(study).findings.lesions, harness.get_result(study).version) == (
        (),
        2,
    )
