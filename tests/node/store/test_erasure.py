"""Erasure of a patient or a study."""

from dataclasses import replace
from datetime import date, timedelta

import pytest

from node.clinical.values import parse_manual_entry
from node.scheduler.handlers import handle_worker_job
from node.store import jobs
from node.store.audit import list_audit_events
from node.store.database import StoreError
from node.store.erasure import erase_patient, erase_study
from node.store.results import load_analysis
from node.workflow import analysis
from node.workflow.commands import (
    abandon_deliveries,
    record_clinical_values,
)
from pipelines.analysis import analyze_study
from pipelines.findings import StudyIdentity
from tests.support.corrections import read_current_sr, reject_lesions
from tests.support.harness import (
    SMALL_STUDY_SPEC,
    read_with_overrides,
    write_small_study,
)
from tests.support.orthanc import filter_current_reports


def test_erase_patient_removes_only_selected_issuer(harness, tmp_path):
    erased_study = write_small_study(
        tmp_path / "erased", issuer="NORTH", patient_name="Zebedee^Quill"
    )
    retained_study = write_small_study(tmp_path / "retained", issuer="SOUTH")
    harness.receive_and_process(*erased_study.paths)
    harness.receive_instances(*retained_study.paths)
    for issuer in ("NORTH", "SOUTH"):
        values = parse_manual_entry(
            StudyIdentity(patient_id="PHANTOM-1", issuer=issuer), "grade", "2"
        )
        record_clinical_values(harness.store, values, "tester")
    with pytest.raises(StoreError, match='"NORTH", "SOUTH"'):
        erase_patient(harness.store, "PHANTOM-1", None, "tester")
    assert erase_patient(harness.store, "PHANTOM-1", "NORTH", "tester") == (1, 1)
    for path in filter(lambda path: path.is_file(), harness.store.directory.rglob("*")):
        content = path.read_bytes()
        assert not any(
            identifier.encode() in content for identifier in ("Zebedee", erased_study.study_uid)
        ), path
    assert len(harness.list_files()) == len(retained_study.paths)
    assert harness.store.table("clinical_values").count == 1
    assert list_audit_events(harness.store)[0][1:3] == ("tester", "erased")


def test_resent_erased_study_supersedes_previous_sr(harness, study):
    harness.receive_and_process(*study.paths)
    previous_report = harness.get_result(study).objects[-1]
    erase_study(harness.store, study.study_uid, "tester")
    harness.receive_and_process(
        *(read_with_overrides(path, PatientID="CORRECTED") for path in study.paths)
    )
    assert (harness.get_study_row(study).patient_id, harness.get_study_row(study).version) == (
        "CORRECTED",
        2,
    )
    assert (
        previous_report.sop_instance_uid.encode()
        in harness.get_result(study).objects[-1].path.read_bytes()
    )


def test_undelivered_version_preserves_sr_chain(harness, study):
    harness.receive_and_process(*study.paths)
    first_report = read_current_sr(harness, study)
    harness.mark_all_delivered()
    reject_lesions(harness, study)
    abandon_deliveries(harness.store, "pacs", "tester")
    erase_study(harness.store, study.study_uid, "tester")
    harness.receive_and_process(*study.paths)
    third_report = read_current_sr(harness, study)
    assert harness.get_study_row(study).version == 3
    assert filter_current_reports([first_report, third_report]) == [third_report]


def test_erase_during_analysis_discards_output(harness, tmp_path, monkeypatch):
    study = write_small_study(
        tmp_path / "study", base_spec=replace(SMALL_STUDY_SPEC, phases_share_series=True)
    )
    original_analyze, second_jobs = analyze_study, []

    def analyze_then_erase(*arguments):
        study_analysis = original_analyze(*arguments)
        erase_study(harness.store, study.study_uid, "tester")
        harness.receive_instances(
            *(read_with_overrides(path, PatientID="CORRECTED") for path in study.paths)
        )
        second_jobs.append(jobs.claim_job(harness.store, "analyse"))
        return study_analysis

    harness.receive_instances(*study.paths)
    monkeypatch.setattr(analysis, "analyze_study", analyze_then_erase)
    handle_worker_job(harness.config, jobs.claim_job(harness.store, "analyse"))
    assert load_analysis(harness.store, study.study_uid) is None
    assert not list(harness.store.directory.rglob("*.npz"))
    monkeypatch.undo()
    handle_worker_job(harness.config, *second_jobs)
    harness.run_until_idle()
    assert harness.get_result(study).findings.identity.patient_id == "CORRECTED"


def test_erasing_baseline_removes_comparison(harness, study, tmp_path):
    misfiled_study = write_small_study(
        tmp_path / "old", 22, study_date=date.today() - timedelta(days=150)
    )
    harness.receive_and_process(*misfiled_study.paths, *study.paths)
    assert harness.get_result(study).findings.comparison
    erase_study(harness.store, misfiled_study.study_uid, "tester")
    harness.run_until_idle()
    assert (harness.get_result(study).version, harness.get_result(study).findings.comparison) == (
        2,
        None,
    )
