"""Erasure of a patient or a study on request."""

import json
import sqlite3
import time
from collections.abc import Collection, Sequence
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path

from node.store import jobs, outbox, patients
from node.store.audit import record_audit_event
from node.store.database import (
    DATABASE_NAME,
    STUDY_SUBDIRECTORIES,
    TEMP_DIRECTORY_NAME,
    Store,
    StoreError,
)
from node.store.patients import PatientCorrection
from node.store.results import save_erased_report
from node.store.retention import delete_path, find_unindexed_directories
from node.store.studies import StudyRow, find_studies_by_patient_id, find_study
from pipelines.findings import StudyIdentity

CHECKPOINT_TIMEOUT_SECONDS = 60
# More than one, because a crash may have truncated a file.
_MAX_HEADERS_PER_STUDY = 3


def erase_patient(store: Store, patient_id: str, issuer: str | None, actor: str) -> tuple[int, int]:
    """Erase a patient's studies and clinical values, and return the count of each."""
    studies = find_studies_by_patient_id(store, patient_id)
    sql = "SELECT issuer FROM clinical_values WHERE patient_id = ?"
    value_issuers = [issuer_name for (issuer_name,) in store.execute(sql, (patient_id,))]
    issuers = {study.issuer for study in studies} | set(value_issuers)
    named_issuers = issuers | patients.list_conflict_issuers(store, patient_id)
    if issuer is None and len(named_issuers) > 1:
        issuer_list = ", ".join(f'"{issuer_name}"' for issuer_name in sorted(named_issuers))
        raise StoreError(
            f"This ID is on file under the issuers {issuer_list}. Name one with --issuer."
        )
    selected_issuers = issuers if issuer is None else issuers & {issuer}
    for (_, old_issuer), (survivor, _) in patients.list_merges(store, [patient_id]).items():
        is_retired = not selected_issuers and issuer in (None, old_issuer)
        if is_retired and patients.get_known_issuers(store, survivor.patient_id):
            raise StoreError(
                f"This ID was merged into {survivor.patient_id}. Erase that ID instead."
            )
    study_uids = [study.study_uid for study in studies if study.issuer in selected_issuers]
    patient_ids = {patient_id, *patients.list_retired_ids(store, patient_id, issuer)}
    conflicts = patients.list_patient_conflicts(store, patient_id, issuer)
    for study_uid, is_open in conflicts.items():
        if is_open and study_uid not in study_uids:
            raise StoreError(
                f"Study {study_uid} came under this patient ID and another. Name the right one "
                "with `prognode resolve` first."
            )
    for study_uid in conflicts.keys() - study_uids:
        _erase_from_moved_study(store, study_uid, patient_ids, issuer, actor)
    with store.atomic():
        patients.delete_patient_references(store, patient_id, issuer)
    unindexed_directories = [
        directory
        for directory in find_unindexed_directories(store)
        if any(
            _is_patient_file(identity, patient_ids, issuer)
            for path in islice(directory.rglob("*.dcm"), _MAX_HEADERS_PER_STUDY)
            if (identity := _read_file_patient(path))
        )
    ]
    for directory in unindexed_directories:
        delete_path(directory)
    if not (selected_issuers or unindexed_directories or conflicts):
        _truncate_write_ahead_log(store)
        raise StoreError("The node holds nothing under this patient ID and issuer.")
    _erase_records(store, study_uids, actor, patient_id, sorted(selected_issuers))
    study_count = len(study_uids) + len({path.name for path in unindexed_directories})
    return study_count, sum(issuer_name in selected_issuers for issuer_name in value_issuers)


def erase_study(store: Store, study_uid: str, actor: str) -> int:
    directories = [store.get_study_directory(name, study_uid) for name in STUDY_SUBDIRECTORIES]
    if not find_study(store, study_uid) and not any(path.exists() for path in directories):
        _truncate_write_ahead_log(store)
        raise StoreError("The node holds no study with this Study Instance UID.")
    _erase_records(store, [study_uid], actor)
    return 1


def _erase_from_moved_study(
    store: Store, study_uid: str, patient_ids: Collection[str], issuer: str | None, actor: str
) -> None:
    """Delete the files and messages that name `patient_ids` from another patient's study.

    Its current result names that other patient, and stays, as after retention.
    """
    with store.get_files_lock():
        if not (study := find_study(store, study_uid)):
            return
        former_ids = set(patient_ids) - {study.patient_id}
        # The erased patient, if only the issuer distinguishes her from the current one.
        same_id_patients = [
            patient
            for patient in patients.list_conflicting_patients(store, study_uid)
            if study.patient_id in patient_ids
            and patient.issued_id == (study.patient_id, issuer)
            and not study.is_issuer_compatible(patient.issuer)
        ]
        paths = [
            path
            for name in STUDY_SUBDIRECTORIES
            for path in store.get_study_directory(name, study_uid).rglob("*.dcm")
            if (identity := _read_file_patient(path))
            and (
                _is_patient_file(identity, former_ids, None)
                or any(_is_other_issuer_file(identity, other, study) for other in same_id_patients)
            )
        ]
        with store.atomic():
            messages = [
                row
                for row in outbox.list_deliveries(store, study_uid)
                if row.kind == "hl7"
                and _is_patient_message(row.payload, former_ids, same_id_patients)
            ]
            if any(row.state == "pending" for row in messages) or (
                paths and study.state not in ("done", "failed")
            ):
                raise StoreError(
                    f"Study {study_uid} was moved from this patient, and its correction is not yet "
                    "reported and delivered. Run this command again once it is."
                )
            sql = "DELETE FROM outbox WHERE id = ?"
            store.conn.executemany(sql, [(row.id,) for row in messages])
            store.execute(
                "UPDATE instances SET file = NULL WHERE study_uid = ? "
                "AND file IN (SELECT value FROM json_each(?))",
                (study_uid, json.dumps([store.to_relative_path(path) for path in paths])),
            )
            if paths:
                store.execute(
                    "UPDATE studies SET has_images = EXISTS (SELECT 1 FROM instances "
                    "WHERE study_uid = :uid AND file IS NOT NULL) WHERE study_uid = :uid",
                    {"uid": study_uid},
                )
                detail = f"files that named another patient: {len(paths)}"
                record_audit_event(store, actor, "images deleted", study_uid, detail)
        for path in paths:
            delete_path(path)


def _read_file_patient(path: Path) -> StudyIdentity | None:
    """Return the patient that the file at `path` names, or None if it is unreadable."""
    import pydicom

    from pipelines.dicom.identity import read_identity

    with suppress(Exception):
        return read_identity(pydicom.dcmread(path, stop_before_pixels=True))
    return None


def _is_patient_file(
    identity: StudyIdentity, patient_ids: Collection[str], issuer: str | None
) -> bool:
    return identity.patient_id in patient_ids and issuer in (None, identity.issuer or issuer)


def _is_other_issuer_file(
    identity: StudyIdentity, patient: PatientCorrection, study: StudyRow
) -> bool:
    """Return whether `identity` names `patient`, who has the ID of `study` under another issuer.

    A file without an issuer does so if it has the name of `patient`, and `study` has another.
    """
    if identity.issuer:
        return (identity.patient_id, identity.issuer) == patient.issued_id
    return identity.patient_name == patient.patient_name != study.patient_name


def _is_patient_message(
    message: str, patient_ids: Collection[str], same_id_patients: Sequence[PatientCorrection]
) -> bool:
    from node.hl7.parser import Hl7Message

    issued_ids = {patient.issued_id for patient in same_id_patients}
    return any(
        pid.get_string(3) in patient_ids or (pid.get_string(3), pid.get_string(3, 4)) in issued_ids
        for pid in Hl7Message(message).get_segments("PID")
    )


def _erase_records(
    store: Store,
    study_uids: list[str],
    actor: str,
    patient_id: str = "",
    issuers: Sequence[str] = (),
) -> None:
    directories = [
        store.get_study_directory(subdirectory, study_uid)
        for study_uid in study_uids
        for subdirectory in STUDY_SUBDIRECTORIES
    ] + [store.directory / TEMP_DIRECTORY_NAME]
    with store.get_files_lock():
        # Delete files first, so that after a crash the rows still reference any that remain.
        for directory in directories:
            delete_path(directory)
        with store.atomic():
            for study_uid in study_uids:
                jobs.enqueue_dependent_reports(store, study_uid)
                save_erased_report(store, study_uid)
                store.execute("DELETE FROM studies WHERE study_uid = ?", (study_uid,))
                # The audit trail retains actor, action and time, but no reference to the patient.
                sql = "UPDATE audit SET study_uid = NULL, detail = '' WHERE study_uid = ?"
                store.execute(sql, (study_uid,))
            store.execute(
                "DELETE FROM clinical_values WHERE patient_id = ? "
                "AND issuer IN (SELECT value FROM json_each(?))",
                (patient_id, json.dumps(issuers)),
            )
            record_audit_event(store, actor, "erased", detail=f"studies: {len(study_uids)}")
        for directory in directories:
            delete_path(directory)
    _truncate_write_ahead_log(store)


def _truncate_write_ahead_log(store: Store) -> None:
    """Checkpoint and truncate the log. Until then, the database files contain the deleted rows."""
    deadline = time.monotonic() + CHECKPOINT_TIMEOUT_SECONDS
    # A waiting checkpoint blocks all writers, so each attempt has a short timeout.
    with closing(sqlite3.connect(store.directory / DATABASE_NAME, timeout=0.2)) as connection:
        while connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
            if time.monotonic() > deadline:
                raise StoreError(
                    "Another program is reading the database, so its files still contain the "
                    "erased rows. Close that program, and run this command again."
                )
            time.sleep(0.2)
