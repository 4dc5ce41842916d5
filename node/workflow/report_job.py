"""The `report` job: score a stored study, and enqueue delivery of its result if it changed."""

import shutil
import time
from functools import partial
from pathlib import Path
from typing import cast

import structlog

from models.registry import ModelRegistry
from node import files
from node.config.loader import Config
from node.results.objects import ResultObject
from node.results.sr import iter_received_reports
from node.scoring.inputs import get_required_features
from node.scoring.patient import PatientRecord
from node.scoring.score import ScoringResult, score_study
from node.store import instances, jobs, restores, results
from node.store.audit import NODE_ACTOR, record_audit_event
from node.store.database import Store
from node.store.results import PublishedVersion, StoredResult, StudyAnalysis
from node.store.studies import StudyRow
from node.text import format_sentence
from node.workflow.distribution import enqueue_oru_messages, enqueue_result_objects
from node.workflow.history import build_failed_findings, load_patient_record
from node.workflow.outcome import JobOutcome
from node.workflow.patients import load_study_identity, save_study_analysis
from node.workflow.publication import has_result_changed, write_next_version
from pipelines.catalog import PipelineName
from pipelines.findings import Findings

log = structlog.get_logger()

CONFLICT_SENTENCE = (
    "Check the patient: this study also came under another patient ID, so no other study or "
    "clinical value is used."
)
_PRIOR_POLL_INTERVAL_SECONDS = 0.5
# Two restored nodes that receive each other's SRs would otherwise supersede them without end.
_MAX_RECONCILED_VERSION = 50


def report_stored_study(store: Store, config: Config, study: StudyRow, job: jobs.Job) -> JobOutcome:
    study_uid = study.study_uid
    # A report made while a prior is in progress would soon be replaced.
    if (
        study.assessed
        and time.time() < job.requested_at + config.node.prior_wait_seconds
        and (pending_uids := jobs.find_pending_prior_uids(store, study))
    ):
        return JobOutcome(
            partial(jobs.mark_jobs_urgent, store, pending_uids if study.urgent else []),
            "waiting",
            "Waiting for earlier studies.",
            time.time() + _PRIOR_POLL_INTERVAL_SECONDS,
        )
    if not (analysis := results.load_analysis(store, study_uid)):
        return JobOutcome(partial(_save_failed_analysis, store, study))
    registry = ModelRegistry(store.models_directory)
    scoring = _score_stored_study(store, config, study, analysis.findings, registry)
    if stale_uids := _find_studies_missing_features(store, scoring, registry):
        save = partial(_enqueue_feature_extraction, store, stale_uids)
        return JobOutcome(save, "waiting", "Waiting for features.", time.time())
    if study.origin == "prior":
        analysis = analysis._replace(reportable=False)
    previous = results.get_published_version(store, study_uid)
    restore_state = restores.get_restore_state(store, study_uid)
    if (
        analysis.reportable
        and restore_state == "unchanged"
        and has_result_changed(scoring.findings, previous)
    ):
        save = partial(_enqueue_reconciliation, store, study_uid)
        return JobOutcome(save, "waiting", "Asking the PACS for earlier SRs.", time.time())
    directory = files.generate_unique_path(store.get_study_directory("results", study_uid))
    result = _write_result(store, config, analysis, scoring.findings, previous, directory)
    save = partial(_save_result, store, config, study, result, scoring)
    return JobOutcome(save, new_directory=directory)


def _score_stored_study(
    store: Store, config: Config, study: StudyRow, findings: Findings, registry: ModelRegistry
) -> ScoringResult:
    if not (study.state == "conflict" and study.assessed):
        return score_study(findings, load_patient_record(store, study.patient_id), registry, config)
    # The patient is in doubt, so no other data is linked. A doubt never lowers a priority.
    scoring = score_study(findings, PatientRecord(), registry, config)
    updates = {"reason": f"{format_sentence(scoring.findings.reason)} {CONFLICT_SENTENCE}"}
    if study.priority == "high":
        updates["priority"] = "high"
    return scoring._replace(findings=scoring.findings.model_copy(update=updates))


def _save_failed_analysis(store: Store, study: StudyRow) -> None:
    """Save a placeholder for a study whose analysis job failed, and report that."""
    identity = load_study_identity(store, study.study_uid, study.issuer)
    pipeline = cast(PipelineName | None, study.pipeline)
    findings = build_failed_findings(study.study_uid, identity, pipeline, study.reason)
    save_study_analysis(store, StudyAnalysis(findings, input_digest=""))


def _find_studies_missing_features(
    store: Store, scoring: ScoringResult, registry: ModelRegistry
) -> list[str]:
    """Return the UIDs of the study and baseline if re-analysis would add required features."""
    if not scoring.missing_features:
        return []
    findings = scoring.findings
    features_json = results.serialize_feature_requests(get_required_features(registry))
    baseline_uids = [findings.comparison.baseline_study_uid] if findings.comparison else []
    return [
        study_uid
        for study_uid in (findings.study_uid, *baseline_uids)
        if (analysis := results.load_analysis(store, study_uid))
        and analysis.features != features_json
        and (study_files := instances.get_study_files(store, study_uid)).input_count
        and not study_files.is_incomplete
        and not jobs.has_job(store, study_uid, "analyse")
    ]


def _enqueue_feature_extraction(store: Store, study_uids: list[str]) -> None:
    for study_uid in study_uids:
        jobs.enqueue_job(store, study_uid, "analyse", forced=True)
        record_audit_event(store, NODE_ACTOR, "re-run for a model's features", study_uid)


def _enqueue_reconciliation(store: Store, study_uid: str) -> None:
    restores.mark_reported_since_restore(store, study_uid)
    jobs.enqueue_job(store, study_uid, "fetch")


def _write_result(
    store: Store,
    config: Config,
    analysis: StudyAnalysis,
    findings: Findings,
    previous: PublishedVersion,
    directory: Path,
) -> StoredResult:
    if not analysis.reportable:
        return write_next_version(findings, analysis, PublishedVersion(), directory)
    unknown_reports = _list_unknown_reports(store, findings.study_uid, previous)
    # The PACS then has two current SRs, so a new version is needed even for the same findings.
    if (
        unknown_reports
        and previous.version < _MAX_RECONCILED_VERSION
        and restores.get_restore_state(store, findings.study_uid) == "reported"
    ):
        previous = previous._replace(digest="")
    try:
        files.create_directory(directory.parent)
        result = write_next_version(
            findings, analysis, previous, directory, config.requested_result_kinds, unknown_reports
        )
        if directory.exists():
            files.secure_directory(directory)
            files.fsync_paths([directory.parent])
    except Exception:
        shutil.rmtree(directory, ignore_errors=True)
        raise
    return result


def _list_unknown_reports(
    store: Store, study_uid: str, previous: PublishedVersion
) -> list[tuple[int, ResultObject]]:
    """Return the SRs of Prognode that were received or listed, and that none supersedes."""
    superseded_uids = {
        predecessor.sop_instance_uid for item in previous.objects for predecessor in item.replaces
    }
    reports = {
        report.sop_instance_uid: (version, report)
        for version, report in (
            *restores.list_unknown_reports(store, study_uid),
            *iter_received_reports(instances.list_non_analyzable_files(store, study_uid)),
        )
    }
    return [reports[uid] for uid in reports if uid not in superseded_uids]


def _save_result(
    store: Store, config: Config, study: StudyRow, result: StoredResult, scoring: ScoringResult
) -> None:
    study_uid, priority = study.study_uid, result.findings.priority
    results.save_result(store, result)
    results.save_shadow_scores(store, study_uid, scoring.shadow_predictions)
    if result.version > study.version:
        enqueue_result_objects(store, config, result)
        enqueue_oru_messages(store, config, result)
        detail = f"version {result.version}, {priority}"
        record_audit_event(store, NODE_ACTOR, "reported", study_uid, detail)
    log.info("scored", study=study_uid, priority=priority, version=result.version)
