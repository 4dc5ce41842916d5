"""Durable storage of received instances, with duplicate and conflict detection.

`ingest_instance` returns only after three fsyncs: of the file, of its directory entry, and of the
index row. POSIX requires each of them, so concurrent senders share the last two.
"""

import errno
import sqlite3
import threading
from collections import deque
from concurrent.futures import Future
from pathlib import Path
from typing import Literal, NamedTuple

import structlog

from node import files
from node.config.loader import Config
from node.errors import (
    InstanceConflictError,
    LimitExceededError,
    OutOfSpaceError,
    ServiceUnavailableError,
    StorageFailureError,
)
from node.network.instance import ReceivedInstance
from node.store import instances, jobs
from node.store.audit import record_audit_event
from node.store.database import open_store
from node.store.instances import IndexedInstance
from node.store.patients import PatientCorrection, find_merge, get_patient_correction
from node.store.restores import get_restore_state
from node.store.studies import StudyRow, find_study
from node.worker import WorkerError
from node.workflow.admission import check_study_size, is_other_patient
from node.workflow.identity import apply_correction, has_new_demographics, read_file_identity
from node.workflow.patients import correct_patient, load_study_identity, record_conflict
from node.workflow.resend import CopyComparer
from node.workflow.retraction import REJECTION_NOTE_SOP_CLASS, read_rejected_instances
from pipelines.dicom.study_keys import PatientKey

log = structlog.get_logger()

IngestOutcome = Literal["stored", "duplicate", "own"]
# The instance already indexed under this SOP Instance UID, or the outcome.
_IndexResult = IndexedInstance | IngestOutcome


class PatientConflictError(InstanceConflictError):
    """The instance names another patient than its study."""


class _PendingInstance(NamedTuple):
    instance: ReceivedInstance
    path: Path
    checksum: int
    # What the instance rejects, if it is a rejection note.
    rejected: dict[str, str]
    future: Future[_IndexResult]


class InstanceIngestor:
    """Stores instances for all association threads, and group-commits their index rows."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._store = open_store(config.node.data_dir)
        self._lock = threading.Lock()
        self._pending: deque[_PendingInstance] = deque()
        self._comparer = CopyComparer(config.node)

    def close(self) -> None:
        self._comparer.close()
        with self._lock:
            self._store.close()

    def ingest_instance(self, instance: ReceivedInstance) -> IngestOutcome:
        if files.get_free_space_mb(self._store.directory) < (
            self._config.node.min_free_mb + len(instance.content) / 2**20
        ):
            raise OutOfSpaceError("the disk is nearly full")
        try:
            return self._store_instance(instance)
        except (OSError, sqlite3.OperationalError) as error:
            if _is_disk_full(error):
                raise OutOfSpaceError("the disk is full") from None
            raise
        except (InstanceConflictError, LimitExceededError) as rejection:
            with self._lock:
                record_audit_event(
                    self._store, instance.peer.name, "refused", instance.study_uid, str(rejection)
                )
            raise

    def _store_instance(self, instance: ReceivedInstance) -> IngestOutcome:
        directory = self._store.get_study_directory("images", instance.study_uid)
        path = files.write_new_file(directory, instance.content)
        try:
            is_note = instance.sop_class_uid == REJECTION_NOTE_SOP_CLASS
            rejected = read_rejected_instances(path) if is_note else {}
            entry = _PendingInstance(
                instance, path, files.compute_checksum(instance.content), rejected, Future()
            )
            result = self._commit_entry(entry)
            if isinstance(result, IndexedInstance):
                result = self._ingest_resent_instance(entry, result)
        except (StorageFailureError, WorkerError) as error:
            try:
                if isinstance(error, PatientConflictError):
                    self._record_conflict(instance, path)
            finally:
                path.unlink()
            raise
        if result != "stored":
            path.unlink()
        return result

    def _record_conflict(self, instance: ReceivedInstance, path: Path) -> None:
        patient = PatientCorrection.from_identity(read_file_identity(path, instance.issuer))
        patient = patient.model_copy(
            update={"patient_id": instance.patient_id, "issuer": instance.issuer}
        )
        with self._lock:
            if survivor := self._find_survivor(instance, path):
                patient = patient.model_copy(update=survivor.model_dump(exclude_none=True))
            record_conflict(self._store, instance.study_uid, patient, instance.peer.name)

    def _find_survivor(self, instance: ReceivedInstance, path: Path) -> PatientCorrection | None:
        """Return the patient that the patient of `instance` was merged into, if any."""
        merge = find_merge(self._store, instance.patient_id, instance.issuer)
        if merge and merge.accepts_birth_date(read_file_identity(path, instance.issuer).birth_date):
            return merge.survivor
        return None

    def _ingest_resent_instance(
        self, entry: _PendingInstance, indexed: IndexedInstance
    ) -> IngestOutcome:
        """Apply any corrected demographics, and replace a stored copy that is unusable."""
        store, instance, study_uid = self._store, entry.instance, indexed.study_uid
        state = self._comparer.compare_copies(indexed, entry.path, instance.content)
        with self._lock:
            if state == "identical" and not get_patient_correction(store, study_uid):
                return "duplicate"
            with store.atomic():
                # Another sender may have replaced the copy, or a user erased the study.
                study = find_study(store, study_uid)
                if (
                    not study
                    or instances.find_instance(store, instance.sop_instance_uid) != indexed
                ):
                    raise ServiceUnavailableError("the stored copy has changed; try again")
                if instance.modality in ("MR", "PT") and instance.patient_id == study.patient_id:
                    self._correct_demographics(
                        entry, study, indexed.path if state == "equivalent" else None
                    )
                if state in ("identical", "equivalent"):
                    return "duplicate"
                instances.restore_instance(
                    store, study_uid, instance.sop_instance_uid, entry.path, entry.checksum
                )
                if state == "damaged":
                    record_audit_event(store, instance.peer.name, "image replaced", study_uid)
                # The last analysis may have lacked the image, or read a damaged copy.
                is_stale = instance.is_analyzable and (state == "damaged" or not study.assessed)
                self._schedule_analysis(instance, forced=is_stale)
        # The damaged file is no longer indexed. Retention deletes it with the study's images.
        return "stored"

    def _correct_demographics(
        self, entry: _PendingInstance, study: StudyRow, stored_path: Path | None
    ) -> None:
        """Apply the demographics of `entry` if they differ from those that it had before."""
        store, study_uid = self._store, study.study_uid
        if stored_path:
            correction = get_patient_correction(store, study_uid)
            current = apply_correction(read_file_identity(stored_path, study.issuer), correction)
        else:
            current = load_study_identity(store, study_uid, study.issuer)
        received = read_file_identity(entry.path, study.issuer)
        if has_new_demographics(current, received):
            correction = PatientCorrection.from_identity(received).drop_empty_attributes()
            correct_patient(
                store,
                study_uid,
                correction.model_copy(
                    update={"patient_id": study.patient_id, "issuer": study.issuer}
                ),
                entry.instance.peer.name,
                "demographics corrected",
            )

    def _commit_entry(self, entry: _PendingInstance) -> _IndexResult:
        self._pending.append(entry)
        with self._lock:
            # The thread that acquires the lock commits every entry queued since the last commit.
            if not entry.future.done():
                self._commit_group([self._pending.popleft() for _ in range(len(self._pending))])
        return entry.future.result()

    def _commit_group(self, group: list[_PendingInstance]) -> None:
        results: list[_IndexResult | Exception]
        try:
            files.fsync_paths({entry.path.parent for entry in group})
            with self._store.atomic():
                results = [self._try_index_entry(entry) for entry in group]
        except Exception as error:
            results = [error] * len(group)
        for entry, result in zip(group, results, strict=True):
            if isinstance(result, Exception):
                entry.future.set_exception(result)
            else:
                entry.future.set_result(result)

    def _try_index_entry(self, entry: _PendingInstance) -> _IndexResult | StorageFailureError:
        try:
            return self._index_instance(entry)
        except StorageFailureError as rejection:
            return rejection

    def _index_instance(self, entry: _PendingInstance) -> _IndexResult:
        """Index `entry`. The transaction is shared, so a refusal rolls nothing back."""
        store, instance = self._store, entry.instance
        study_uid, sop_instance_uid = instance.study_uid, instance.sop_instance_uid
        if instances.is_issued_instance(store, sop_instance_uid):
            return "own"
        indexed = instances.find_instance(store, sop_instance_uid)
        if indexed and indexed.study_uid != study_uid:
            # An instance that one study has rejected may be filed under another.
            if not instances.is_rejected_instance(store, indexed.study_uid, sop_instance_uid):
                raise InstanceConflictError("this UID is already held in another study")
            indexed = None
        try:
            self._admit_instance(instance, entry.path, is_new=not indexed)
        finally:
            # A note identifies images by UID, so it applies even if it names another patient.
            if entry.rejected and find_study(store, study_uid):
                self._reject_instances(instance, entry.rejected)
        if indexed:
            return indexed
        instances.add_instance(
            store,
            study_uid,
            sop_instance_uid,
            entry.path,
            len(instance.content),
            instance.is_analyzable,
            entry.checksum,
        )
        self._schedule_analysis(instance)
        if instance.modality == "SR" and get_restore_state(store, study_uid) == "reported":
            # It may be an SR that the node sent after its backup, and must now supersede.
            jobs.enqueue_job(store, study_uid, "report")
        return "stored"

    def _reject_instances(self, note: ReceivedInstance, series_by_uid: dict[str, str]) -> None:
        store, study_uid = self._store, note.study_uid
        if rejected_count := instances.add_rejected_instances(store, study_uid, series_by_uid):
            detail = f"instances: {rejected_count}"
            record_audit_event(store, note.peer.name, "images rejected", study_uid, detail)
            self._schedule_analysis(note)

    def _admit_instance(self, instance: ReceivedInstance, path: Path, is_new: bool) -> None:
        """Validate `instance` against its study, and insert the study if it is new."""
        store, study_uid = self._store, instance.study_uid
        row = instances.find_study_admission(store, study_uid)
        study = row or instances.StudyAdmission()
        patient, survivor = PatientKey(instance.patient_id, instance.issuer), None
        if not row or is_other_patient(study, patient):
            if survivor := self._find_survivor(instance, path):
                patient = PatientKey(*survivor.issued_id)
            if row and is_other_patient(study, patient):
                raise PatientConflictError("this study is already held for another patient")
        if is_new:
            size_bytes = study.bytes + len(instance.content)
            check_study_size(study.instances + 1, size_bytes, self._config.limits)
        if not study.has_images:
            # The thread that created the study directory may not have synced its parents yet.
            files.fsync_paths(path.parents[1:3])
        if not row:
            instances.add_study(store, study_uid, "live")
            instances.set_study_identity(
                store, study_uid, read_file_identity(path, instance.issuer)
            )
        if not row or (patient.issuer and not study.issuer):
            instances.set_patient(
                store, study_uid, study.patient_id or patient.patient_id, patient.issuer
            )
        if survivor and not get_patient_correction(store, study_uid):
            correction = survivor.model_copy(update={"issuer": survivor.issuer or study.issuer})
            correct_patient(store, study_uid, correction, instance.peer.name, "patient merged")
        if instance.urgent and not study.urgent:
            instances.mark_study_urgent(store, study_uid)
            jobs.mark_jobs_urgent(store, [study_uid])
        if study.origin != "live" and instance.is_analyzable:
            # A fetched or replayed study that is later sent by C-STORE must be reported.
            instances.set_origin(store, study_uid, "live")
            jobs.enqueue_job(store, study_uid, "report")
            self._schedule_analysis(instance)

    def _schedule_analysis(self, instance: ReceivedInstance, forced: bool = False) -> None:
        store, study_uid = self._store, instance.study_uid
        if not jobs.is_job_queued(store, study_uid, "analyse"):
            record_audit_event(store, instance.peer.name, "received", study_uid)
            log.info("receiving", study=study_uid, peer=instance.peer.name)
        jobs.enqueue_job(
            store,
            study_uid,
            "analyse",
            delay_seconds=self._config.node.quiet_seconds,
            forced=forced,
        )


def _is_disk_full(error: Exception) -> bool:
    return getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or (
        getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
    )
