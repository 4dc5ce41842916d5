"""Stored clinical values. The table is append-only, so corrections preserve the history."""

import json
import time
from collections.abc import Iterable, Sequence
from datetime import date
from functools import lru_cache
from itertools import repeat
from typing import Any, NamedTuple

from node.clinical.values import ClinicalValue
from node.store.database import Store
from node.store.patients import IssuedId, MergeRule, PatientCorrection, list_merges

_COLUMNS = (
    "patient_id, issuer, name, number, text, unit, date, side, surgical, "
    "source, report, status, issued, birth_date"
)
# sqlite3 binds an empty string several times faster than None.
_INSERT_SQL = (
    f"INSERT INTO clinical_values ({_COLUMNS}, recorded_at) VALUES (?, ?, ?, NULLIF(?, ''), ?, ?, "
    "NULLIF(?, ''), NULLIF(?, ''), ?, ?, ?, ?, ?, NULLIF(?, ''), ?)"
)


class ClinicalInsertSummary(NamedTuple):
    new_count: int
    replaced_count: int
    # IDs of the patients whose values changed.
    patient_ids: set[str]


def add_clinical_values(store: Store, values: Sequence[ClinicalValue]) -> ClinicalInsertSummary:
    """Insert the `values` that are not yet stored, within the caller's transaction."""
    values = apply_merges(values, list_merges(store, {value.patient_id for value in values}))
    new_values, replaced_count = values, 0
    if stored_values := _select_values(store, {value.patient_id for value in values}):
        latest_by_key = {value.version_key: value for value in stored_values}
        # A resent HL7 message is a duplicate even after its correction, whereas a table can revert
        # a cell. A user may re-enter a value to override one that arrived in between.
        known_values = {value for value in stored_values if value.source == "hl7"}
        known_values.update(value for value in latest_by_key.values() if value.source == "table")
        new_values = [value for value in values if value not in known_values]
        replaced_count = sum(
            latest_by_key.get(value.version_key, value).value != value.value for value in new_values
        )
    store.conn.executemany(_INSERT_SQL, map(_to_row, new_values, repeat(time.time())))
    return ClinicalInsertSummary(
        len(new_values) - replaced_count, replaced_count, {value.patient_id for value in new_values}
    )


def compute_withdrawals(store: Store, values: Sequence[ClinicalValue]) -> list[ClinicalValue]:
    """Return a withdrawal for each value from a previous table that `values` omits.

    Only the patients in `values` are considered.
    """
    values = apply_merges(values, list_merges(store, {value.patient_id for value in values}))
    patient_keys = {(value.patient_id, value.issuer) for value in values}
    current_keys = {value.version_key for value in values}
    latest_by_key = {
        value.version_key: value
        for value in _select_values(store, {patient_key[0] for patient_key in patient_keys})
    }
    return [
        value._replace(value="", status="withdrawn")
        for version_key, value in latest_by_key.items()
        if value.source == "table" and value.status != "withdrawn"
        if (value.patient_id, value.issuer) in patient_keys and version_key not in current_keys
    ]


def apply_merges(
    values: Sequence[ClinicalValue], merges: dict[IssuedId, MergeRule]
) -> Sequence[ClinicalValue]:
    """Move the `values` of merged patient IDs to the surviving IDs."""
    if not merges:
        return values
    return [
        _move_value(value, merge.survivor)
        if (merge := merges.get((value.patient_id, value.issuer)))
        and merge.accepts_birth_date(value.birth_date)
        else value
        for value in values
    ]


def _move_value(value: ClinicalValue, patient: PatientCorrection) -> ClinicalValue:
    birth_date = value.birth_date and (_parse_date(patient.birth_date) or value.birth_date)
    return value._replace(
        patient_id=patient.patient_id, issuer=patient.issuer, birth_date=birth_date
    )


def get_clinical_values(store: Store, patient_id: str) -> list[ClinicalValue]:
    """Return the values of `patient_id` from every issuer, in insertion order."""
    return _select_values(store, [patient_id]) if patient_id else []


def _select_values(store: Store, patient_ids: Iterable[str]) -> list[ClinicalValue]:
    rows = store.execute(
        f"SELECT {_COLUMNS} FROM clinical_values "
        "WHERE patient_id IN (SELECT value FROM json_each(?)) ORDER BY patient_id, id",
        [json.dumps(list(patient_ids))],
    )
    return [_from_row(row) for row in rows]


def _to_row(value: ClinicalValue, now: float) -> tuple[object, ...]:
    is_text = isinstance(value.value, str)
    return (
        value.patient_id,
        value.issuer,
        value.name,
        "" if is_text else value.value,
        value.value if is_text else "",
        value.unit,
        _format_date(value.date),
        value.side or "",
        1 if value.surgical else 0,
        value.source,
        value.report,
        value.status,
        value.issued,
        _format_date(value.birth_date),
        now,
    )


def _from_row(row: Sequence[Any]) -> ClinicalValue:
    (
        patient_id,
        issuer,
        name,
        number,
        text,
        unit,
        sample_date,
        side,
        surgical,
        *provenance,
        birth_date,
    ) = row
    value = text if number is None else number
    sample_fields = (_parse_date(sample_date), side, bool(surgical))
    return ClinicalValue._make(
        (
            patient_id,
            issuer,
            name,
            value,
            unit,
            *sample_fields,
            *provenance,
            _parse_date(birth_date),
        )
    )


@lru_cache(maxsize=2**14)
def _format_date(value: date | None) -> str:
    return value.isoformat() if value else ""


@lru_cache(maxsize=2**14)
def _parse_date(text: str | None) -> date | None:
    return date.fromisoformat(text) if text else None
