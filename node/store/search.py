"""The console's searches for studies and audit events."""

from datetime import date, datetime, time
from typing import Literal

from pydantic import BaseModel, Field, field_validator

from node.store.audit import AuditEvent
from node.store.database import Store
from node.store.studies import StudyRow, select_studies


def search_studies(store: Store, query: str, limit: int) -> list[StudyRow]:
    """Return the studies whose patient ID or accession number is `query`, latest date first.

    Letter case is ignored, and fetched priors are included.
    """
    clause = (
        "WHERE studies.patient_id = :query COLLATE NOCASE "
        "OR accession_number = :query COLLATE NOCASE "
        "ORDER BY study_date DESC, study_time DESC, received_at DESC LIMIT :limit"
    )
    return select_studies(store, clause, query=query, limit=limit) if query else []


class AuditFilter(BaseModel):
    """Conditions on audit events. None matches every event."""

    actor: str | None = None
    action: str | None = None
    study: str | None = None
    # Inclusive, in local time.
    first_date: date | None = Field(default=None, gt=date(1970, 1, 1), lt=date(9999, 1, 1))
    last_date: date | None = Field(default=None, gt=date(1970, 1, 1), lt=date(9999, 1, 1))
    # Paging by event ID, so that new events do not shift the pages.
    before: int | None = Field(default=None, ge=0, lt=2**63)
    after: int | None = Field(default=None, ge=0, lt=2**63)

    @field_validator("*", mode="before")
    @classmethod
    def _convert_empty_to_none(cls, value: object) -> object:
        return None if value == "" else value


def search_audit_events(store: Store, criteria: AuditFilter, limit: int) -> dict[int, AuditEvent]:
    """Return by ID, newest first, the `limit` events nearest to `criteria.before` or `.after`."""
    first_date, last_date = criteria.first_date, criteria.last_date
    conditions = {
        "actor = ?": criteria.actor,
        "action = ?": criteria.action,
        "study_uid = ?": criteria.study,
        "time >= ?": first_date and datetime.combine(first_date, time.min).timestamp(),
        "time <= ?": last_date and datetime.combine(last_date, time.max).timestamp(),
        "id < ?": criteria.before,
        "id > ?": criteria.after,
    }
    conditions = {sql: value for sql, value in conditions.items() if value is not None}
    rows = store.execute(
        f"SELECT id, {', '.join(AuditEvent._fields)} FROM audit "
        f"WHERE {' AND '.join(conditions) or 'TRUE'} "
        f"ORDER BY id {'DESC' if criteria.after is None else 'ASC'} LIMIT ?",
        (*conditions.values(), limit),
    )
    return {row[0]: AuditEvent(*row[1:]) for row in sorted(rows, reverse=True)}


def list_audit_values(store: Store, column: Literal["actor", "action"]) -> list[str]:
    """Return the sorted distinct values of `column`, with one index lookup for each."""
    rows = store.execute(
        f"""
        WITH RECURSIVE found(value) AS (
            SELECT min({column}) FROM audit
            UNION ALL SELECT (SELECT min({column}) FROM audit WHERE {column} > value)
            FROM found WHERE value IS NOT NULL)
        SELECT value FROM found WHERE value IS NOT NULL
        """
    )
    return [value for (value,) in rows]
