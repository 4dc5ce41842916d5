"""Loading of clinical values from a table in wide or long format."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from models.clinical.dates import DateOrder
from models.clinical.values import EQUIVOCAL
from models.clinical.variables import VARIABLES, is_tumor_variable, parse_variable_header
from models.tables import RawTable, read_raw_table
from node.clinical import columns
from node.clinical.columns import (
    MAX_PATIENT_ID_LENGTH,
    ClinicalColumn,
    ClinicalTableParser,
    SampleMetadata,
)
from node.clinical.row_errors import RowErrorCollector
from node.clinical.values import ClinicalValue
from pipelines.findings import Side


@dataclass(frozen=True)
class ClinicalTable:
    values: list[ClinicalValue]
    # Original headings of the columns that match no clinical variable.
    ignored: tuple[str, ...]
    _samples: SampleMetadata
    _extra_columns: list[ClinicalColumn]

    @property
    def extra_column_names(self) -> tuple[str, ...]:
        """The keys of `get_extra_values`: ignored columns and surgical pathology."""
        return tuple(dict.fromkeys(column.heading for column in self._extra_columns))

    def get_extra_cells(self) -> dict[str, list[str]]:
        """Return the non-empty cells of each extra column."""
        cells: dict[str, list[str]] = {name: [] for name in self.extra_column_names}
        for column in self._extra_columns:
            cells[column.heading] += filter(None, column.texts)
        return cells

    def get_extra_values(
        self, patient_id: str, issuer: str, side: Side | None, issuers: Collection[str] = ()
    ) -> dict[str, str]:
        """Return a patient's extra cells, for joining outcomes, omitting conflicts.

        `issuers` are all issuers with which `patient_id` occurs in the images.
        """
        entries = self._extra_cells_by_patient.get(patient_id, ())
        samples = self._samples
        known_issuers = {issuer, *issuers, *(samples.issuers[row] for row, _, _ in entries)} - {""}
        texts_by_column = defaultdict(set)
        for row, name, text in entries:
            if (samples.issuers[row] == issuer or len(known_issuers) <= 1) and samples.sides[
                row
            ] in (
                None,
                side,
            ):
                texts_by_column[name].add(text)
        return {name: texts.pop() for name, texts in texts_by_column.items() if len(texts) == 1}

    @cached_property
    def _extra_cells_by_patient(self) -> dict[str, list[tuple[int, str, str]]]:
        entries = defaultdict(list)
        for column in self._extra_columns:
            for row, text in zip(column.rows, column.texts, strict=True):
                if (patient_id := self._samples.patient_ids[row]) and text:
                    entries[patient_id].append((row, column.heading, text))
        return entries


def load_clinical_table(
    path: Path | str, default_issuer: str = "", date_order: DateOrder | None = None
) -> ClinicalTable:
    """Load the table at `path`, or raise `ClinicalError` listing each error's line."""
    raw_table = read_raw_table(path, columns.HEADER_KEYWORDS)
    return parse_clinical_table(raw_table, default_issuer, date_order)


def parse_clinical_table(
    raw_table: RawTable, default_issuer: str, date_order: DateOrder | None
) -> ClinicalTable:
    parser = ClinicalTableParser(raw_table, date_order)
    samples = parser.parse_samples(default_issuer)
    parsed_by_variable: dict[str, list[tuple[int, Any]]] = defaultdict(list)
    ignored, extra_columns = [], []
    for column in parser.iter_value_columns():
        name, unit = parse_variable_header(column.heading)
        if name is None:
            ignored.append(column.heading)
            extra_columns.append(parser.normalize_column(column))
            continue
        parsed_values = parser.parse_variable(name, column._replace(unit=column.unit or unit))
        parsed_by_variable[name] += [
            pair for pair in zip(column.rows, parsed_values, strict=True) if pair[1] is not None
        ]
        if VARIABLES[name].scope == "surgical":
            extra_columns.append(
                ClinicalColumn(
                    name,
                    column.rows,
                    ["" if value is None else f"{value:g}" for value in parsed_values],
                )
            )
    _resolve_equivocal_her2(parsed_by_variable, samples, parser.row_errors)
    values = []
    for name in list(parsed_by_variable):
        values += _build_values(name, parsed_by_variable.pop(name), samples, parser.row_errors)
    parser.row_errors.raise_if_errors()
    return ClinicalTable(values, tuple(dict.fromkeys(ignored)), samples, extra_columns)


def _resolve_equivocal_her2(
    parsed_by_variable: dict[str, list[tuple[int, Any]]],
    samples: SampleMetadata,
    row_errors: RowErrorCollector,
) -> None:
    """Replace each equivocal HER2 2+ with the FISH result of the same tumor."""

    def get_tumor_key(row: int) -> tuple[object, ...]:
        return samples.patient_ids[row], samples.issuers[row], samples.sides[row]

    results = defaultdict(set)
    for row, value in parsed_by_variable.get("her2_ish", ()):
        results[get_tumor_key(row)].add(value)
    pairs = parsed_by_variable.get("her2", [])
    for index, (row, value) in enumerate(pairs):
        if value == EQUIVOCAL:
            if len(fish_results := results[get_tumor_key(row)]) == 1:
                pairs[index] = (row, min(fish_results))
            else:
                row_errors.add_error(
                    [row], "HER2 2+ is equivocal: give its one FISH result in her2_fish"
                )


def _build_values(
    name: str, pairs: list[tuple[int, Any]], samples: SampleMetadata, row_errors: RowErrorCollector
) -> list[ClinicalValue]:
    variable, is_tumor_specific = VARIABLES[name], is_tumor_variable(name)
    is_surgical_variable = variable.scope == "surgical"
    patient_ids, issuers, dates, sides, specimens, dates_apply_to_surgery = samples
    first_by_sample: dict[tuple[object, ...], tuple[int, Any]] = {}
    # Most tables have one row per patient, and need no duplicate check.
    has_repeated_patients = len({patient_ids[row] for row, _ in pairs}) < len(pairs)
    values = []
    for pair in pairs:
        row, value = pair
        if not (patient_id := patient_ids[row]):
            row_errors.add_error(
                [row], f"the patient ID is empty, or longer than {MAX_PATIENT_ID_LENGTH} characters"
            )
            continue
        issuer, sample_date, side = (
            issuers[row],
            dates[row],
            sides[row] if is_tumor_specific else None,
        )
        surgical = is_tumor_specific and specimens[row] is True
        is_node_biopsy = name == "positive_nodes" and specimens[row] is False
        if is_surgical_variable and not (surgical or is_node_biopsy):
            surgical = True
            # The date of a biopsy is not the date of surgery.
            sample_date = sample_date if dates_apply_to_surgery and specimens[row] is None else None
        sample_key = (patient_id, issuer, sample_date, side, surgical)
        first_pair = first_by_sample.setdefault(sample_key, pair) if has_repeated_patients else pair
        if first_pair is pair:
            values.append(
                ClinicalValue(
                    patient_id, issuer, name, value, variable.unit, sample_date, side, surgical
                )
            )
        elif first_pair[1] != value:
            row_errors.add_error(
                [first_pair[0], row],
                f"one patient has two different values for {name}, with the same date and side",
            )
    return values
