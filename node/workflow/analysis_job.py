"""The `analyse` job: check that a stored study is complete and has changed, and analyze it."""

import importlib
import time
from functools import partial
from pathlib import Path

import structlog

from models.registry import ModelRegistry
from node.config.loader import Config
from node.scoring.inputs import get_required_features
from node.store import instances, jobs
from node.store.audit import NODE_ACTOR, record_audit_event
from node.store.database import Store
from node.store.patients import get_patient_correction
from node.store.results import StudyAnalysis, get_corrections, load_analysis
from node.store.studies import StudyRow
from node.workflow.analysis import build_retracted_study, read_routed_study, run_analysis
from node.workflow.history import build_failed_findings
from node.workflow.outcome import JobOutcome
from node.workflow.patients import load_study_identity, save_study_analysis
from pipelines.options import AnalysisRequest

log = structlog.get_logger()

IMAGES_DELETED_NOTE = (
    "New data came, but the node no longer has the rest of this study, so the result does not "
    "include it. Send the whole study again."
)
IMAGES_REJECTED_NOTE = (
    "The hospital has rejected images that the result used, and the node no longer has the rest "
    "of this study. Send the whole study again."
)


def preload_feature_kernels(models_directory: Path) -> None:
    """Load or compile the kernels before the first study, if an installed model needs them."""
    if get_required_features(ModelRegistry(models_directory)):
        importlib.import_module("pipelines.features.extraction")


def analyze_stored_study(
    store: Store, config: Config, study: StudyRow, job: jobs.Job
) -> JobOutcome:
    study_uid = study.study_uid
    files = instances.get_study_files(store, study_uid)
    if files.processed_revision == files.revision and not job.forced:
        return JobOutcome()
    request = AnalysisRequest(
        settings=config.analysis,
        features=get_required_features(ModelRegistry(store.models_directory)),
        corrections=get_corrections(store, study_uid),
        default_issuer=study.issuer,
        with_kinetic_overlays="kinetics" in config.requested_result_kinds,
    )
    previous = load_analysis(store, study_uid)
    rejected = instances.get_rejected_instances(store, study_uid)
    # A replayed study has a result, but the node has not received its images.
    is_replayed = previous is not None and files.processed_revision is None
    is_retracted = bool(rejected) and not files.input_count
    if previous and is_replayed and is_retracted:
        frames = (frame for volume in previous.findings.references for frame in volume.frames)
        is_retracted = all(frame.sop_instance_uid in rejected for frame in frames)
    skip = JobOutcome(partial(instances.mark_inputs_processed, store, study_uid, files))
    if is_retracted:
        identity = load_study_identity(store, study_uid, study.issuer)
        routed = build_retracted_study(study_uid, identity)
    elif files.is_incomplete or (study.assessed and not all(map(Path.exists, files.paths))):
        # An input that arrived after retention would have a file, so only rejections are new.
        has_only_rejections = rejected and not files.has_input_files and not job.forced
        if previous and has_only_rejections and not _uses_rejected_series(previous, rejected):
            return skip
        return _fail_for_deleted_images(store, study_uid, previous, rejected)
    else:
        patient = get_patient_correction(store, study_uid)
        routed = read_routed_study(files.paths, request, files.input_count > 0, patient)
    routing = routed.routing
    if previous and previous.input_digest == routing.input_digest and not job.forced:
        return skip
    if previous and is_replayed and not is_retracted:
        if not files.input_count and not _uses_rejected_series(previous, rejected):
            return skip
        if study.assessed and (routing.missing or not routing.pipeline):
            return _fail_for_deleted_images(store, study_uid, previous, rejected)
    # Saved before pixel data is read, so that the routing survives a worker crash.
    with store.atomic():
        if not jobs.is_job_claimed(store, job):
            return JobOutcome()
        instances.set_study_identity(store, study_uid, routed.study.identity)
        instances.set_pipeline(store, study_uid, routing.pipeline, routed.reportable)
        instances.set_retracted(store, study_uid, is_retracted)
    deadline = study.stored_at + config.node.incomplete_timeout_seconds
    if routing.missing and study.origin == "live" and time.time() < deadline:
        log.info("waiting for more", study=study_uid)
        save = partial(record_audit_event, store, NODE_ACTOR, "waiting", study_uid, routing.reason)
        return JobOutcome(save, "waiting", routing.reason, deadline)
    log.info("analysing", study=study_uid, pipeline=routing.pipeline)
    analysis = run_analysis(routed, request, store.get_study_directory("images", study_uid))
    return JobOutcome(
        partial(_save_analysis, store, config, study, files, analysis),
        new_directory=analysis.subtractions_directory,
    )


def _uses_rejected_series(analysis: StudyAnalysis, rejected: dict[str, str]) -> bool:
    used_uids = {series.series_uid for series in analysis.findings.series if series.role != "other"}
    return not used_uids.isdisjoint(rejected.values())


def _fail_for_deleted_images(
    store: Store, study_uid: str, previous: StudyAnalysis | None, rejected: dict[str, str]
) -> JobOutcome:
    """Fail the job. The result stands, unless it rests on images that were since rejected."""
    log.warning("data came for a study whose images are gone", study=study_uid)
    rejected_findings = None
    if previous and _uses_rejected_series(previous, rejected):
        findings = previous.findings
        rejected_findings = build_failed_findings(
            study_uid, findings.identity, findings.pipeline, IMAGES_REJECTED_NOTE
        )
    note = IMAGES_REJECTED_NOTE if rejected_findings else IMAGES_DELETED_NOTE

    def save() -> None:
        record_audit_event(store, NODE_ACTOR, "not analysed again", study_uid, note)
        if rejected_findings:
            save_study_analysis(store, StudyAnalysis(rejected_findings, input_digest=""))

    return JobOutcome(save, "failed", note)


def _save_analysis(
    store: Store,
    config: Config,
    study: StudyRow,
    files: instances.StudyFiles,
    analysis: StudyAnalysis,
) -> None:
    findings, study_uid = analysis.findings, study.study_uid
    instances.mark_inputs_processed(store, study_uid, files)
    save_study_analysis(store, analysis)
    if findings.priority == "not-assessed":
        record_audit_event(store, NODE_ACTOR, "not assessed", study_uid, findings.reason)
        return
    detail = f"{findings.pipeline}, lesions: {len(findings.lesions)}"
    record_audit_event(store, NODE_ACTOR, "analysed", study_uid, detail)
    is_fetch_enabled = any(peer.fetch_priors != "off" for peer in config.peers) or any(
        server.fetch_priors for server in config.dicomweb
    )
    if is_fetch_enabled and study.origin == "live" and not study.assessed:
        jobs.enqueue_job(store, study_uid, "fetch")
