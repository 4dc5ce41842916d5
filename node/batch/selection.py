"""Builds a study query from the command line's selection options."""

from collections.abc import Sequence
from datetime import date
from pathlib import Path

from models.clinical.dates import parse_date
from models.errors import ClinicalError
from node.batch.errors import BatchError
from node.network.query import StudyQuery

ACCESSION_HEADERS = ("accession_number", "accession", "accession_no")
MODALITY_ALIASES = {"MRI": "MR", "PET": "PT"}


def build_study_query(
    since: str | None = None,
    until: str | None = None,
    modality: str = "",
    description: str = "",
    patients: Sequence[str] = (),
    patient_list: Path | None = None,
    accessions: Sequence[str] = (),
    accession_list: Path | None = None,
) -> StudyQuery:
    start_date, end_date = (
        _parse_date_option("--since", since),
        _parse_date_option("--until", until),
    )
    if start_date and end_date and start_date > end_date:
        raise BatchError(f"--since {start_date} is after --until {end_date}.")
    if patient_list:
        from node.clinical.columns import PATIENT_ID_COLUMNS

        patients = (*patients, *_read_identifier_list(patient_list, PATIENT_ID_COLUMNS))
    if accession_list:
        accessions = (*accessions, *_read_identifier_list(accession_list, ACCESSION_HEADERS))
    has_wildcard = "*" in description or "?" in description
    return StudyQuery(
        since=start_date,
        until=end_date,
        modality=MODALITY_ALIASES.get(modality.upper(), modality),
        description=description if has_wildcard else f"*{description}*",
        patient_ids=tuple(patients),
        accession_numbers=tuple(accessions),
    )


def _parse_date_option(option: str, text: str | None) -> date | None:
    try:
        return None if text is None else parse_date(text)
    except ClinicalError:
        raise BatchError(f"{option} {text!r} is invalid or ambiguous. Use 2024-01-31.") from None


def _read_identifier_list(path: Path, headers: tuple[str, ...]) -> list[str]:
    """Read the column named by `headers` from a table, or the lines of a plain list."""
    from models.tables import read_raw_table
    from node.clinical.columns import find_column

    table = read_raw_table(path, headers)
    if column_key := find_column(table, headers):
        values = list(table.get_raw_column(column_key))
    elif len(table.keys) == 1:
        values = [*table.header, *table.grid[:, 0]]
    else:
        raise BatchError(f"{path} has several columns. Name one of them {headers[0]}.")
    # An empty list would select every study.
    if not any(values):
        raise BatchError(f"{path} contains no identifiers.")
    return [value for value in values if value]
