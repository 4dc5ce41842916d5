"""The `fetch` job: retrieve a patient's prior studies from the PACS for comparison.

They are stored with origin `prior`, so they are neither reported nor on the worklist.
"""

import shutil
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from datetime import date, timedelta
from pathlib import Path

import structlog
from pydicom.filereader import read_file_meta_info

from node import files
from node.clinical.values import get_current_values
from node.config.loader import Config
from node.errors import OutOfSpaceError, RetrievalError, StorageFailureError
from node.network.clients import create_prior_clients
from node.network.dimse.scp import StorageScp
from node.network.query import StudyQuery, StudyRecord
from node.network.retrieval import QueryRetrieveClient
from node.network.sop_classes import ANALYZED_SOP_CLASSES
from node.store import instances, jobs
from node.store.audit import record_audit_event
from node.store.clinical import get_clinical_values
from node.store.database import Store
from node.store.restores import get_restore_state
from node.store.studies import StudyRow, find_study, is_linkable_patient_id
from node.workflow.admission import admit_files
from node.workflow.history import is_prior_candidate
from node.workflow.identity import read_file_identity
from node.workflow.outcome import JobOutcome
from node.workflow.reconciliation import find_unknown_reports
from pipelines.catalog import PIPELINES_BY_ORGAN, get_organ

log = structlog.get_logger()


def fetch_priors(
    listener: StorageScp | None, store: Store, config: Config, study: StudyRow, job: jobs.Job
) -> JobOutcome:
    """Fetch the priors of `study` from every configured source, and after a restore its SRs.

    A `RetrievalError` does not stop other sources or studies; it is raised at the end, for a retry.
    """
    errors: list[RetrievalError] = []
    if get_restore_state(store, study.study_uid) == "reported":
        with _collect_retrieval_errors(errors):
            find_unknown_reports(store, config, job)
    is_prior_needed = study.origin == "live" and study.assessed
    for client in create_prior_clients(config, listener) if is_prior_needed else ():
        with _collect_retrieval_errors(errors):
            for record in _select_priors(store, config, client, study):
                with _collect_retrieval_errors(errors):
                    _fetch_study(store, config, client, record, study)
    if errors:
        raise errors[0]
    return JobOutcome()


@contextmanager
def _collect_retrieval_errors(errors: list[RetrievalError]) -> Generator[None]:
    try:
        yield
    except RetrievalError as error:
        errors.append(error)


def _select_priors(
    store: Store, config: Config, client: QueryRetrieveClient, study: StudyRow
) -> list[StudyRecord]:
    """Select the most recent priors, and the last prior before each treatment start."""
    if not (study.study_date and is_linkable_patient_id(store, study.patient_id)):
        return []
    study_date = date.fromisoformat(study.study_date)
    query = StudyQuery(
        since=study_date - timedelta(days=min(config.node.prior_days, study_date.toordinal() - 1)),
        until=study_date,
        modality="MR",
        patient_ids=(study.patient_id,),
    )
    current = StudyRecord(study.study_uid, study.patient_id, study.issuer, study_date)
    pipelines = {*PIPELINES_BY_ORGAN[get_organ(study.pipeline) or "breast"]}
    candidates = [
        record
        for record in client.find_studies(query)
        if is_prior_candidate(record, current, pipelines, config.node.prior_days)
        and (str(record.study_date), record.study_time) < (study.study_date, study.study_time)
    ]
    selected = candidates[-config.node.prior_studies :]
    for value in get_current_values(get_clinical_values(store, study.patient_id)):
        if value.name == "treatment_start":
            selected += [
                candidate
                for candidate in candidates
                if str(candidate.study_date) <= str(value.value)
            ][-1:]
    return [record for record in candidates if record in selected]


def _fetch_study(
    store: Store, config: Config, client: QueryRetrieveClient, record: StudyRecord, study: StudyRow
) -> None:
    # The node may have only a rejection note or a report of the study.
    if instances.has_study_inputs(store, record.study_uid):
        return
    if files.get_free_space_mb(store.directory) < config.node.min_free_mb:
        raise OutOfSpaceError("the disk is nearly full")
    temp_directory = files.create_directory(
        files.generate_unique_path(store.directory / "fetching")
    )
    try:
        paths = client.retrieve_study(record.study_uid, temp_directory)
        files.secure_directory(temp_directory)
        _store_prior(store, client.name, record, admit_files(paths, config.limits).paths, study)
    except StorageFailureError as error:
        record_audit_event(store, client.name, "earlier study refused", study.study_uid, str(error))
    finally:
        shutil.rmtree(temp_directory)


def _store_prior(
    store: Store, peer_name: str, record: StudyRecord, paths: Sequence[Path], study: StudyRow
) -> None:
    prior_uid = record.study_uid
    headers = {path: read_file_meta_info(path) for path in paths}
    instance_uids = {
        path: str(header.MediaStorageSOPInstanceUID)
        for path, header in headers.items()
        if header.MediaStorageSOPClassUID in ANALYZED_SOP_CLASSES
        and not instances.is_known_instance(store, header.MediaStorageSOPInstanceUID)
    }
    if not instance_uids:
        return
    # The identity in the images takes precedence over that in the query response.
    identity = read_file_identity(next(iter(instance_uids)), record.issuer)
    if identity.patient_id != study.patient_id or not study.is_issuer_compatible(identity.issuer):
        return
    directory = store.get_study_directory("images", prior_uid)
    checksums = {path: files.compute_checksum(path.read_bytes()) for path in instance_uids}
    with store.atomic():
        # The study may have been received, or the patient erased, during the retrieval.
        if instances.has_study_inputs(store, prior_uid) or not find_study(store, study.study_uid):
            return
        if not (prior := find_study(store, prior_uid)):
            instances.add_study(store, prior_uid, "prior")
        elif prior.patient_id != identity.patient_id or prior.version:
            return
        instances.set_origin(store, prior_uid, "prior")
        instances.set_patient(store, prior_uid, identity.patient_id, identity.issuer)
        instances.set_study_identity(
            store, prior_uid, identity.model_copy(update={"urgent": study.urgent})
        )
        for path, sop_instance_uid in instance_uids.items():
            stored_path = path.rename(
                files.generate_unique_path(files.create_directory(directory), ".dcm")
            )
            instances.add_instance(
                store,
                prior_uid,
                sop_instance_uid,
                stored_path,
                stored_path.stat().st_size,
                True,
                checksums[path],
            )
        files.fsync_paths([directory])
        jobs.enqueue_job(store, prior_uid, "analyse")
        record_audit_event(store, peer_name, "fetched as an earlier study", prior_uid)
        record_audit_event(
            store, peer_name, "earlier study fetched", study.study_uid, str(record.study_date)
        )
    log.info("fetched", study=prior_uid, peer=peer_name, prior_of=study.study_uid)
