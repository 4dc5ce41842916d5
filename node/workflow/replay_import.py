"""Imports the results of `replay --send` into the worklist and the outbox.

Live and replayed results of a study thus form one SR predecessor chain.
"""

import shutil
from collections.abc import Collection, Sequence
from pathlib import Path

from node import files
from node.clinical.values import ClinicalValue
from node.config.loader import Config
from node.results.objects import ResultObject
from node.store import instances, jobs, results
from node.store.audit import get_shell_actor, record_audit_event
from node.store.clinical import add_clinical_values
from node.store.database import Store, open_store
from node.store.results import PublishedVersion, StoredResult, StudyAnalysis
from node.store.studies import StudyOrigin, find_study
from node.workflow.distribution import enqueue_oru_messages, enqueue_result_objects
from node.workflow.retraction import RETRACTED_REASON


def find_sent_version(config: Config, study_uid: str) -> PublishedVersion | None:
    """Return the version that the next replay of `study_uid` must reference as predecessor."""
    with open_store(config.node.data_dir) as store:
        study, sent = find_study(store, study_uid), results.get_published_version(store, study_uid)
    return sent if sent.version and not (study and study.origin == "live") else None


def import_replay_results(
    config: Config,
    studies: Sequence[tuple[StudyAnalysis, StoredResult]],
    baselines: Sequence[StudyAnalysis] = (),
    values: Sequence[ClinicalValue] = (),
) -> dict[str, str]:
    """Store one patient's replayed results, and enqueue their delivery.

    The `baselines` and table `values` that they were scored with are stored too, so that the node
    scores them alike. Returns the reason for each study UID that is rejected.
    """
    # Replay has scored these with each other, so only the node's other studies can be stale.
    scored_uids = {analysis.findings.study_uid for analysis, _ in studies}
    with open_store(config.node.data_dir) as store:
        with store.atomic():
            table_values = [value for value in values if value.source == "table"]
            # The last version of each: earlier ones are the node's own, and would be added again.
            latest_values = [*{value.version_key: value for value in table_values}.values()]
            patient_ids = add_clinical_values(store, latest_values).patient_ids
            jobs.enqueue_patient_reports(store, patient_ids, scored_uids)
            for baseline in baselines:
                if baseline.reportable and not find_study(store, baseline.findings.study_uid):
                    # Its volumes were temporary, so it is analyzed again if it is ever received.
                    analysis = baseline._replace(input_digest="", subtractions_directory=None)
                    _save_analysis(store, analysis, "prior", scored_uids)
        return {
            analysis.findings.study_uid: reason
            for analysis, result in studies
            if (reason := _import_result(store, config, analysis, result, scored_uids))
        }


def _import_result(
    store: Store,
    config: Config,
    analysis: StudyAnalysis,
    result: StoredResult,
    scored_uids: Collection[str],
) -> str | None:
    study_uid = analysis.findings.study_uid
    previous_result = results.get_current_result(store, study_uid)
    if previous_result and _get_instance_uids(previous_result) == _get_instance_uids(result):
        return None
    directory = files.generate_unique_path(store.get_study_directory("results", study_uid))
    result = result._replace(objects=_copy_result_objects(result, previous_result, directory))
    with store.atomic():
        if reason := _get_rejection_reason(store, result):
            shutil.rmtree(directory)
            return reason
        _save_analysis(store, analysis, "replay", scored_uids)
        results.save_result(store, result)
        enqueue_result_objects(store, config, result)
        enqueue_oru_messages(store, config, result)
        detail = f"version {result.version}"
        record_audit_event(store, get_shell_actor(), "replayed", study_uid, detail)
    return None


def _get_instance_uids(result: StoredResult) -> list[str]:
    return [result_object.sop_instance_uid for result_object in result.objects]


def _copy_result_objects(
    result: StoredResult, previous_result: StoredResult | None, directory: Path
) -> list[ResultObject]:
    existing_objects = {
        result_object.sop_instance_uid: result_object
        for result_object in (previous_result.objects if previous_result else ())
    }
    files.create_directory(directory)
    objects = [
        existing_objects.get(result_object.sop_instance_uid)
        or result_object.model_copy(
            update={"path": Path(shutil.copy(result_object.path, directory))}
        )
        for result_object in result.objects
    ]
    files.secure_directory(directory)
    return objects


def _get_rejection_reason(store: Store, result: StoredResult) -> str | None:
    study = find_study(store, result.findings.study_uid)
    if study and (study.origin == "live" or jobs.has_job(store, study.study_uid, "analyse")):
        return "The node has this study itself, and sends its own result."
    version, erased_reports = results.get_erased_report(store, result.findings.study_uid)
    is_erased_report = any(
        report.sop_instance_uid in _get_instance_uids(result) for report in erased_reports
    )
    if (study and study.version >= result.version) or (
        version >= result.version and not is_erased_report
    ):
        return "The node has sent another result for this study meanwhile. Replay it again."
    return None


def _save_analysis(
    store: Store, analysis: StudyAnalysis, origin: StudyOrigin, scored_uids: Collection[str]
) -> None:
    study_uid, identity = analysis.findings.study_uid, analysis.findings.identity
    if not find_study(store, study_uid):
        instances.add_study(store, study_uid, origin)
    instances.set_origin(store, study_uid, origin)
    instances.set_patient(store, study_uid, identity.patient_id, identity.issuer)
    instances.set_study_identity(store, study_uid, identity)
    instances.set_pipeline(store, study_uid, analysis.findings.pipeline, reportable=True)
    instances.add_rejected_instances(store, study_uid, dict(analysis.rejected_instances))
    instances.set_retracted(store, study_uid, analysis.findings.reason == RETRACTED_REASON)
    results.save_analysis(store, analysis)
    jobs.enqueue_dependent_reports(store, study_uid, scored_uids)
