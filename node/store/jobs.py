"""The job queue. A study has at most one job of each kind; completed jobs are deleted."""

import json
import secrets
import time
from collections.abc import Collection, Iterable
from typing import Literal, NamedTuple

from node.store import studies
from node.store.database import Store

JobKind = Literal["analyse", "fetch", "report"]


class Job(NamedTuple):
    study_uid: str
    kind: JobKind
    serial: int
    # Analyze even if the inputs are unchanged.
    forced: bool
    requested_at: float
    attempts: int
    # The claim token. Distinguishes this run from one after the study is erased and resent.
    running: int


def enqueue_job(
    store: Store,
    study_uid: str,
    kind: JobKind,
    *,
    delay_seconds: float = 0,
    forced: bool = False,
    background: bool = False,
) -> None:
    """Enqueue a job, or reset the existing one. A running job runs again after it ends."""
    store.execute(
        """
        INSERT INTO jobs (study_uid, kind, urgent, forced, requested_at, due)
        SELECT study_uid, :kind, iif(:background, -1, urgent), :forced, :now, :now + :delay
        FROM studies WHERE study_uid = :study_uid
        ON CONFLICT DO UPDATE SET
            state = 'queued', serial = serial + 1, attempts = 0, note = '',
            urgent = max(urgent, excluded.urgent), forced = forced OR excluded.forced,
            requested_at = excluded.requested_at, due = excluded.due
        """,
        {
            "study_uid": study_uid,
            "kind": kind,
            "forced": forced,
            "background": background,
            "now": time.time(),
            "delay": delay_seconds,
        },
    )


def enqueue_patient_reports(
    store: Store, patient_ids: Collection[str], excluded_uids: Collection[str] = ()
) -> list[str]:
    """Enqueue re-scoring of every assessed study of `patient_ids`, and return the study UIDs.

    Every change to an input of scoring calls this. A result that does not change is not sent.
    """
    rows = store.execute(
        "SELECT study_uid FROM studies WHERE assessed AND patient_id != '' "
        "AND patient_id IN (SELECT value FROM json_each(?)) ORDER BY study_date DESC",
        (json.dumps(list(patient_ids)),),
    )
    study_uids = [study_uid for (study_uid,) in rows if study_uid not in excluded_uids]
    for study_uid in study_uids:
        # A large change must not delay the reports of studies that arrive concurrently.
        enqueue_job(store, study_uid, "report", background=len(study_uids) > 10)
    return study_uids


def enqueue_dependent_reports(
    store: Store, study_uid: str, excluded_uids: Collection[str] = ()
) -> None:
    """Enqueue re-scoring of the other studies of the patient of `study_uid`."""
    if not (study := studies.find_study(store, study_uid)):
        return
    # The study that makes an ID a placeholder unlinks the others; further ones change nothing.
    max_count = studies.MAX_STUDIES_PER_PATIENT + 1
    if studies.count_mri_studies(store, study.patient_id, max_count + 1) <= max_count:
        # A later study would change these only by losing the inputs that the node lacks.
        rows = store.execute(
            "SELECT study_uid FROM studies WHERE patient_id = ? AND has_unstored_inputs "
            "AND study_date < coalesce(?, date('now'))",
            (study.patient_id, study.study_date),
        )
        skipped_uids = {study_uid, *excluded_uids, *(uid for (uid,) in rows)}
        enqueue_patient_reports(store, [study.patient_id], skipped_uids)


def find_pending_prior_uids(store: Store, study: studies.StudyRow) -> list[str]:
    """Return the priors of `study` that are being analyzed, and itself if it is fetching.

    A job that has failed, is being retried or waits for instances is not pending.
    """
    rows = store.execute(
        """
        SELECT study_uid FROM jobs
        WHERE study_uid = :uid AND kind = 'fetch' AND state != 'failed' AND NOT attempts
        UNION ALL SELECT prior.study_uid FROM studies AS study
        JOIN studies AS prior ON :is_linkable AND prior.patient_id = study.patient_id
        JOIN jobs ON jobs.study_uid = prior.study_uid AND kind = 'analyse'
        WHERE study.study_uid = :uid AND state = 'queued' AND NOT attempts
          AND (prior.issuer = study.issuer OR '' IN (prior.issuer, study.issuer))
          AND (prior.study_date, prior.study_time) < (study.study_date, study.study_time)
        """,
        {
            "uid": study.study_uid,
            "is_linkable": studies.is_linkable_patient_id(store, study.patient_id),
        },
    )
    return [uid for (uid,) in rows]


def mark_jobs_urgent(store: Store, study_uids: Iterable[str]) -> None:
    store.conn.executemany("UPDATE jobs SET urgent = 1 WHERE study_uid = ?", zip(study_uids))


def claim_job(store: Store, kind: JobKind) -> Job | None:
    """Claim the next due job of `kind`: urgent studies first, background jobs last."""
    # A study is never analyzed and reported concurrently, nor reported while analysis is pending.
    select_sql = f"""
        SELECT {", ".join(Job._fields)} FROM jobs AS job
        WHERE kind = :kind AND state != 'failed' AND NOT running AND urgent = :urgent
          AND due <= :now
          AND NOT EXISTS (
            SELECT 1 FROM jobs AS other WHERE other.study_uid = job.study_uid AND CASE job.kind
                WHEN 'analyse' THEN other.kind = 'report' AND other.running
                WHEN 'report' THEN other.kind = 'analyse' AND other.state != 'failed'
            END)
        ORDER BY due LIMIT 1
    """
    for urgent in (1, 0, -1):
        parameters = {"kind": kind, "urgent": urgent, "now": time.time()}
        # Query before the transaction, so that an idle poll does not acquire the write lock.
        if store.execute(select_sql, parameters).fetchone():
            with store.atomic():
                if row := store.execute(select_sql, parameters).fetchone():
                    job, claim_token = Job(*row), 1 + secrets.randbits(62)
                    _update_job(store, job, "running = ?", claim_token)
                    return job._replace(running=claim_token)
    return None


def has_job(store: Store, study_uid: str, kind: JobKind) -> bool:
    return _has_matching_job(store, study_uid, kind, "TRUE")


def is_job_queued(store: Store, study_uid: str, kind: JobKind) -> bool:
    return _has_matching_job(store, study_uid, kind, "state = 'queued'")


def is_job_claimed(store: Store, job: Job) -> bool:
    """Return whether `job` is still claimed: False once completed, or its study erased."""
    return _has_matching_job(store, job.study_uid, job.kind, f"running = {job.running}")


def is_latest_request(store: Store, job: Job) -> bool:
    """Return whether `job` has not been re-enqueued since it was claimed."""
    return _has_matching_job(
        store, job.study_uid, job.kind, f"running = {job.running} AND serial = {job.serial}"
    )


def complete_job(store: Store, job: Job) -> None:
    with store.atomic():
        if is_latest_request(store, job):
            store.execute("DELETE FROM jobs WHERE study_uid = ? AND kind = ?", job[:2])
        _update_job(store, job, "running = 0")


def defer_job(store: Store, job: Job, due_at: float, note: str) -> None:
    """Release `job` until `due_at`, because an input has not arrived."""
    _release_job(store, job, "state = 'waiting', due = ?, note = ?", due_at, note)


def retry_job(store: Store, job: Job, delay_seconds: float, note: str) -> None:
    set_clause = "state = 'queued', attempts = attempts + 1, due = ?, note = ?"
    _release_job(store, job, set_clause, time.time() + delay_seconds, note)


def mark_job_failed(store: Store, job: Job, note: str) -> None:
    """Stop retrying `job` until new data arrives or a user requests a rerun."""
    _release_job(store, job, "state = 'failed', note = ?", note)


def recover_jobs(store: Store, quiet_seconds: float) -> None:
    """Release all claims at startup, and exclude downtime from the quiet period."""
    with store.atomic():
        store.execute(
            "UPDATE jobs SET due = max(due, ?) WHERE kind = 'analyse' AND NOT running",
            (time.time() + quiet_seconds,),
        )
        store.execute("UPDATE jobs SET running = 0 WHERE running")


def _has_matching_job(store: Store, study_uid: str, kind: JobKind, condition: str) -> bool:
    sql = f"SELECT 1 FROM jobs WHERE study_uid = ? AND kind = ? AND {condition}"
    return store.execute(sql, (study_uid, kind)).fetchone() is not None


def _release_job(store: Store, job: Job, set_clause: str, *parameters: object) -> None:
    with store.atomic():
        if is_latest_request(store, job):
            _update_job(store, job, set_clause, *parameters)
        _update_job(store, job, "running = 0")


def _update_job(store: Store, job: Job, set_clause: str, *parameters: object) -> None:
    sql = f"UPDATE jobs SET {set_clause} WHERE study_uid = ? AND kind = ? AND running = ?"
    store.execute(sql, (*parameters, job.study_uid, job.kind, job.running))
