"""Import of a validated clinical table into the database."""

import time
from collections.abc import Iterator
from itertools import groupby, islice
from operator import attrgetter
from pathlib import Path

from models.clinical.dates import DateOrder
from models.errors import ClinicalError
from node.clinical.table import ClinicalTable, load_clinical_table
from node.clinical.values import ClinicalValue
from node.config.loader import Config, get_default_issuer
from node.store.clinical import compute_withdrawals
from node.store.database import is_node_running, open_store
from node.workflow.commands import record_clinical_values
from pipelines.formatting import replace_control_characters

# Ingestion waits for the write lock, so it is released after this many patients.
PATIENT_BATCH_SIZE = 2000
BATCH_DELAY_SECONDS = 0.025


def load_import_table(
    path: Path, config: Config | None, issuer: str | None, date_order: DateOrder | None
) -> ClinicalTable:
    table = load_clinical_table(
        path, get_default_issuer(config) if issuer is None else issuer, date_order
    )
    if not table.values:
        ignored_hint = (
            f" Unrecognized columns: {', '.join(table.ignored[:20])}." if table.ignored else ""
        )
        raise ClinicalError(
            f"{path} contains no clinical values. Use columns such as er, pr, hr and "
            f"her2.{ignored_hint}"
        )
    return table


def import_clinical_table(
    table: ClinicalTable, config: Config, actor: str, *, replace: bool = False
) -> str:
    """Store `table`, atomically per patient, and return a summary of the changes."""
    new_count = corrected_count = withdrawn_count = patient_count = 0
    with open_store(config.node.data_dir) as store:
        for values in _iter_patient_batches(table.values):
            with store.atomic():
                withdrawn_values = compute_withdrawals(store, values) if replace else []
                result = record_clinical_values(store, [*withdrawn_values, *values], actor)
            new_count += result.new_count
            corrected_count += result.replaced_count - len(withdrawn_values)
            withdrawn_count += len(withdrawn_values)
            patient_count += len(set(map(attrgetter("patient_id", "issuer"), values)))
            if len(values) >= PATIENT_BATCH_SIZE and is_node_running(store.directory):
                time.sleep(BATCH_DELAY_SECONDS)
    counts = {
        "new": new_count,
        "corrected": corrected_count,
        "already on file": len(table.values) - new_count - corrected_count,
        "withdrawn": withdrawn_count,
    }
    changes = ", ".join(f"{count} {label}" for label, count in counts.items() if count)
    return (
        f"Read {_format_count(len(table.values), 'value')} for "
        f"{_format_count(patient_count, 'patient')}: {changes}."
    )


def _iter_patient_batches(values: list[ClinicalValue]) -> Iterator[list[ClinicalValue]]:
    # Inserting in index order touches each index page once.
    get_patient_id = attrgetter("patient_id")
    patients = groupby(sorted(values, key=get_patient_id), get_patient_id)
    while batch := [
        value
        for _, patient_values in islice(patients, PATIENT_BATCH_SIZE)
        for value in patient_values
    ]:
        yield batch


def format_clinical_table(table: ClinicalTable) -> str:
    return "\n".join(
        sorted(replace_control_characters(_format_value(value)) for value in table.values)
    )


def _format_value(value: ClinicalValue) -> str:
    value_text = (
        value.value if isinstance(value.value, str) else f"{value.value:g} {value.unit}".strip()
    )
    details = (value.issuer, value.date, value.side, "surgery" if value.surgical else "")
    details_text = ", ".join(str(detail) for detail in details if detail)
    return f"{value.patient_id}  {value.name} = {value_text}" + (
        f"  ({details_text})" if details_text else ""
    )


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
