"""Study queries for the worklist, the console and the workflow."""

import time
from collections import Counter
from typing import Any, Literal, NamedTuple

from node.store.database import Store

# Received by C-STORE, fetched as a prior, or imported by `replay --send`.
StudyOrigin = Literal["live", "prior", "replay"]
StudyState = Literal["receiving", "waiting", "queued", "analysing", "failed", "conflict", "done"]

WORKLIST_DAYS = 14
# A patient ID with more MRI studies than this is treated as an anonymizer's placeholder.
MAX_STUDIES_PER_PATIENT = 100
CONFLICT_NOTE = (
    "Images of this study came under another patient ID, and were refused. Name the right one on "
    "its page in the console, or with `prognode resolve STUDY_UID PATIENT_ID`."
)
OPEN_CONFLICTS_SQL = "SELECT study_uid FROM patient_conflicts WHERE is_open"
# Selects the studies that form a patient's history.
IS_MRI_STUDY_SQL = "(inputs_seen > 0 OR reportable)"
# The priority for each value of the `place` column. The last is for studies of other organs.
_PRIORITY_BY_RANK = ("high", "not-assessed", None, "routine", "not-assessed")


class StudyRow(NamedTuple):
    study_uid: str
    origin: StudyOrigin
    patient_id: str
    issuer: str
    patient_name: str
    # ISO format.
    study_date: str | None
    study_time: str
    accession_number: str
    description: str
    urgent: bool
    received_at: float
    changed_at: float
    stored_at: float
    has_images: bool
    pipeline: str | None
    reportable: bool
    assessed: bool
    # Priority of the current result; None until there is one.
    priority: str | None
    reason: str
    # Version of the current SR; 0 if there is none.
    version: int
    state: StudyState
    # The missing input of a waiting study, or the error of a failed one.
    note: str
    # The other patient ID of a study in conflict.
    conflicting_patient_id: str | None = None

    def is_issuer_compatible(self, issuer: str) -> bool:
        return len({self.issuer, issuer} - {""}) <= 1


# The state is derived from the study's jobs, so the two are always consistent.
_SELECT_SQL = f"""
    SELECT {", ".join(f"studies.{name}" for name in StudyRow._fields[:-3])},
        CASE
            WHEN conflict.study_uid IS NOT NULL THEN 'conflict'
            WHEN job.kind IS NULL THEN 'done'
            WHEN job.running THEN 'analysing'
            WHEN job.state != 'queued' THEN job.state
            WHEN job.kind = 'analyse' AND job.due > :now AND NOT job.attempts THEN 'receiving'
            ELSE 'queued'
        END,
        iif(conflict.study_uid IS NULL, coalesce(job.note, ''), '{CONFLICT_NOTE}'),
        conflict.patient_id
    FROM studies LEFT JOIN jobs AS job ON job.study_uid = studies.study_uid AND job.kind = (
        SELECT kind FROM jobs WHERE study_uid = studies.study_uid AND kind != 'fetch'
        ORDER BY state = 'failed', kind LIMIT 1)
    LEFT JOIN patient_conflicts AS conflict ON conflict.rowid = (
        SELECT max(rowid) FROM patient_conflicts WHERE study_uid = studies.study_uid AND is_open)
"""


def select_studies(store: Store, clause: str, **parameters: Any) -> list[StudyRow]:
    rows = store.execute(f"{_SELECT_SQL} {clause}", parameters | {"now": time.time()})
    return [StudyRow(*row) for row in rows]


def find_study(store: Store, study_uid: str) -> StudyRow | None:
    rows = select_studies(store, "WHERE studies.study_uid = :uid", uid=study_uid)
    return rows[0] if rows else None


def find_studies_by_patient_id(store: Store, patient_id: str) -> list[StudyRow]:
    """Return the studies of `patient_id` from every issuer, oldest first; none if empty."""
    clause = "WHERE studies.patient_id = :id ORDER BY study_date, study_time, received_at"
    return select_studies(store, clause, id=patient_id) if patient_id else []


def find_related_studies(store: Store, study: StudyRow) -> list[StudyRow]:
    """Return the other studies with the patient ID and issuer of `study`, oldest first."""
    return [
        other
        for other in find_studies_by_patient_id(store, study.patient_id)
        if other.issuer == study.issuer and other.study_uid != study.study_uid
    ]


def list_worklist_studies(
    store: Store,
    limit: int = 100,
    offset: int = 0,
    priority: str | None = None,
    patient_id: str | None = None,
    days: float = WORKLIST_DAYS,
) -> list[StudyRow]:
    """Return the studies changed in the last `days`, or all studies of `patient_id`.

    A study in conflict is listed at any age. Rows are sorted by priority, then newest first.
    """
    ranks = ", ".join(
        str(rank) for rank, name in enumerate(_PRIORITY_BY_RANK) if priority in (None, name)
    )
    # The unary + makes SQLite use the patient index instead of scanning the worklist.
    condition = f"+place IN ({ranks}) AND patient_id = :id" if patient_id else f"place IN ({ranks})"
    order = "ORDER BY place, changed_at DESC"
    recent_sql = (
        f"SELECT study_uid FROM studies WHERE origin != 'prior' AND {condition} "
        f"AND changed_at >= :since {order} LIMIT :limit + :offset"
    )
    return select_studies(
        store,
        f"WHERE studies.study_uid IN (SELECT * FROM ({recent_sql}) UNION {OPEN_CONFLICTS_SQL}) "
        f"AND +place IN ({ranks}) AND (:id IS NULL OR +studies.patient_id = :id) "
        f"{order} LIMIT :limit OFFSET :offset",
        id=patient_id or None,
        since=0 if patient_id else time.time() - days * 86400,
        limit=limit,
        offset=offset,
    )


def count_worklist_studies(store: Store, days: float = WORKLIST_DAYS) -> Counter[str | None]:
    """Count worklist studies by priority. The key None counts studies without a result."""
    sql = "SELECT count(*) FROM studies WHERE origin != 'prior' AND place = ? AND changed_at >= ?"
    counts: Counter[str | None] = Counter()
    for rank, priority in enumerate(_PRIORITY_BY_RANK):
        counts[priority] += store.execute(sql, (rank, time.time() - days * 86400)).fetchone()[0]
    return counts


def count_mri_studies(store: Store, patient_id: str, limit: int) -> int:
    """Count the MRI studies of `patient_id`, up to `limit`."""
    sql = f"SELECT 1 FROM studies WHERE patient_id = ? AND {IS_MRI_STUDY_SQL} LIMIT ?"
    return store.execute(f"SELECT count(*) FROM ({sql})", (patient_id, limit)).fetchone()[0]


def is_linkable_patient_id(store: Store, patient_id: str) -> bool:
    """Return False if `patient_id` is empty or a placeholder, and so links no other data."""
    study_count = count_mri_studies(store, patient_id, MAX_STUDIES_PER_PATIENT + 1)
    return bool(patient_id) and study_count <= MAX_STUDIES_PER_PATIENT


def get_patient_issuers(store: Store, patient_id: str) -> frozenset[str]:
    sql = "SELECT DISTINCT issuer FROM studies WHERE patient_id = ?"
    return frozenset(issuer for (issuer,) in store.execute(sql, (patient_id,)))


def find_conflicting_study_uids(store: Store) -> set[str]:
    return {study_uid for (study_uid,) in store.execute(OPEN_CONFLICTS_SQL)}


def mark_study_failed(store: Store, study_uid: str, reason: str) -> None:
    """Show the study on the worklist as not assessed, unless it has a result."""
    store.execute(
        "UPDATE studies SET changed_at = ?, reason = iif(priority IS NULL, ?, reason), "
        "priority = coalesce(priority, 'not-assessed') WHERE study_uid = ?",
        (time.time(), reason, study_uid),
    )


def find_failed_study_uids(store: Store) -> list[str]:
    sql = "SELECT DISTINCT study_uid FROM jobs JOIN studies USING (study_uid) WHERE "
    return [uid for (uid,) in store.execute(sql + "state = 'failed' AND has_images")]
