"""Identification and parsing of the columns of a clinical table."""

import contextlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from models.clinical.dates import DateOrder, infer_date_order, parse_date
from models.clinical.values import create_cell_parser
from models.clinical.variables import DATE_VARIABLES, VARIABLES, find_variable_name
from models.errors import ClinicalError
from models.tables import MISSING_TOKENS, RawTable, normalize_column_name
from models.tables.number_parser import NumberFormatError, parse_number_column
from node.clinical.row_errors import RowErrorCollector
from node.clinical.specimens import is_surgical_specimen, parse_lateralities
from pipelines.findings import Side

# Column name aliases, each tuple in order of preference.
_RECORD_NUMBER_COLUMNS = (
    "mrn",
    "medical_record_number",
    "hospital_number",
    "patient_number",
    "patient_no",
)
PATIENT_ID_COLUMNS = ("patient_id", *_RECORD_NUMBER_COLUMNS, "patient", "subject_id", "pid", "id")
ISSUER_COLUMNS = ("issuer", "issuer_of_patient_id", "assigning_authority")
BIOPSY_DATE_COLUMNS = ("biopsy_date", "date_of_biopsy")
_SAMPLE_DATE_COLUMNS = (
    "sample_date",
    "date_sampled",
    "collection_date",
    "date_collected",
    "specimen_date",
)
_REPORT_DATE_COLUMNS = ("pathology_date", "test_date", "result_date", "report_date")
DATE_COLUMNS = ("date", *_SAMPLE_DATE_COLUMNS, *BIOPSY_DATE_COLUMNS, *_REPORT_DATE_COLUMNS)
_LATERALITY_COLUMNS = ("laterality", "tumour_laterality", "tumor_laterality", "breast_laterality")
SIDE_COLUMNS = ("side", *_LATERALITY_COLUMNS, "tumour_side", "tumor_side", "breast_side", "breast")
SPECIMEN_COLUMNS = ("specimen", "specimen_type", "sample_type")
# Columns of the long format, which has one value per row.
VARIABLE_COLUMNS = ("variable", "test", "parameter", "name")
VALUE_COLUMNS = ("value", "result")
UNIT_COLUMNS = ("unit", "units")

HEADER_KEYWORDS = (*PATIENT_ID_COLUMNS[:2], "patientid", *VARIABLES)
MAX_PATIENT_ID_LENGTH = 64
_ROUNDED_ID_PATTERN = re.compile(r"\d[.,]\d+E\+\d+", re.IGNORECASE)
_SUMMARY_ROW_LABELS = ("total", "totals", "sum", "mean", "average", "median")


def find_column(table: RawTable, names: tuple[str, ...]) -> str | None:
    keys = {key.replace("_", ""): key for key in table.keys}
    return next(filter(None, (keys.get(name.replace("_", "")) for name in names)), None)


class ClinicalColumn(NamedTuple):
    """The cells of one column, or of one variable in the long format."""

    heading: str
    rows: Sequence[int]
    texts: Sequence[str]
    unit: str = ""


class SampleMetadata(NamedTuple):
    """The patient, date, laterality and specimen type of each row."""

    patient_ids: list[str]
    issuers: list[str]
    dates: list[Any]
    sides: list[Any]
    surgical: list[Any]
    # False if the rows' dates cannot be surgery dates.
    dates_apply_to_surgery: bool


class ClinicalTableParser:
    """Parse columns, each distinct string once, and collect errors in `row_errors`."""

    def __init__(self, raw_table: RawTable, date_order: DateOrder | None) -> None:
        if key := find_column(raw_table, PATIENT_ID_COLUMNS):
            patient_ids = raw_table.get_raw_column(key)
            raw_table = raw_table.select_rows(
                np.array([text.lower() not in _SUMMARY_ROW_LABELS for text in patient_ids], bool)
            )
        self.raw_table = raw_table
        self.date_order = date_order
        self.row_errors = RowErrorCollector(raw_table)
        self.remaining_keys = list(raw_table.keys)

    def pop_matching_column(self, names: tuple[str, ...]) -> ClinicalColumn | None:
        key = find_column(self.raw_table, names)
        return self.pop_column(key) if key else None

    def pop_column(self, key: str) -> ClinicalColumn:
        self.remaining_keys.remove(key)
        texts = self.raw_table.get_raw_column(key).tolist()
        return ClinicalColumn(self.raw_table.get_header(key), range(len(texts)), texts)

    def parse_samples(self, default_issuer: str) -> SampleMetadata:
        if not (patients := self.pop_matching_column(PATIENT_ID_COLUMNS)):
            raise ClinicalError(
                f"{self.raw_table.path} has no patient_id column. Add one to its header row, "
                "with the patient IDs of the DICOM files."
            )
        for row, text in enumerate(patients.texts):
            if "+" in text and _ROUNDED_ID_PATTERN.fullmatch(text):
                self.row_errors.add_error(
                    [row], "a spreadsheet has rounded the patient ID; format its column as text"
                )
        issuers, dates = (
            self.pop_matching_column(ISSUER_COLUMNS),
            self.pop_matching_column(DATE_COLUMNS),
        )
        empty = [None] * len(patients.texts)
        sides, specimens = (
            self.pop_matching_column(SIDE_COLUMNS),
            self.pop_matching_column(SPECIMEN_COLUMNS),
        )
        dates_apply_to_surgery = "surgery_date" not in map(
            find_variable_name, self.raw_table.header
        ) and not (dates and normalize_column_name(dates.heading) in BIOPSY_DATE_COLUMNS)
        return SampleMetadata(
            [text if len(text) <= MAX_PATIENT_ID_LENGTH else "" for text in patients.texts],
            [text or default_issuer for text in (issuers.texts if issuers else empty)],
            self.parse_dates(dates) if dates else empty,
            self.parse_column(sides, _parse_side_cell) if sides else empty,
            self.parse_column(specimens, _parse_specimen_cell) if specimens else empty,
            dates_apply_to_surgery,
        )

    def iter_value_columns(self) -> Iterator[ClinicalColumn]:
        if all(find_column(self.raw_table, names) for names in (VARIABLE_COLUMNS, VALUE_COLUMNS)):
            yield from self._iter_long_columns()
        for key in list(self.remaining_keys):
            yield self.pop_column(key)

    def _iter_long_columns(self) -> Iterator[ClinicalColumn]:
        names, values, units = map(
            self.pop_matching_column, (VARIABLE_COLUMNS, VALUE_COLUMNS, UNIT_COLUMNS)
        )
        assert names and values
        rows_by_variable = defaultdict(list)
        for row, name in enumerate(names.texts):
            rows_by_variable[name, units.texts[row] if units else ""].append(row)
        for (name, unit), rows in rows_by_variable.items():
            yield ClinicalColumn(
                name or values.heading, rows, [values.texts[row] for row in rows], unit
            )

    def parse_variable(self, name: str, column: ClinicalColumn) -> list[Any]:
        if name in DATE_VARIABLES:
            return [
                parsed_date and parsed_date.isoformat() for parsed_date in self.parse_dates(column)
            ]
        return self.parse_column(
            column,
            create_cell_parser(name, column.texts, column.unit, self.raw_table.decimal_comma),
        )

    def normalize_column(self, column: ClinicalColumn) -> ClinicalColumn:
        """Normalize the heading, missing values and decimal separators of `column`."""
        texts = ["" if text.lower() in MISSING_TOKENS else text for text in column.texts]
        if any("," in text for text in texts):
            with contextlib.suppress(NumberFormatError):
                cells = np.array(texts, dtype=object)
                numbers = parse_number_column(cells, MISSING_TOKENS, self.raw_table.decimal_comma)
                texts = ["" if np.isnan(number) else f"{number:.15g}" for number in numbers]
        return ClinicalColumn(normalize_column_name(column.heading), column.rows, texts)

    def parse_dates(self, column: ClinicalColumn) -> list[Any]:
        date_order = self.date_order or infer_date_order(set(column.texts))
        return self.parse_column(column, partial(_parse_date_cell, date_order=date_order))

    def parse_column(self, column: ClinicalColumn, parse_cell: Callable[[str], Any]) -> list[Any]:
        parsed_values: dict[str, Any] = dict.fromkeys(column.texts)
        error_messages = {}
        for text in parsed_values:
            try:
                parsed_values[text] = None if text.lower() in MISSING_TOKENS else parse_cell(text)
            except ClinicalError as error:
                error_messages[text] = f"{column.heading} is {text[:40]!r}: {error}"
        for row, text in zip(column.rows, column.texts, strict=True) if error_messages else ():
            if text in error_messages:
                self.row_errors.add_error([row], error_messages[text])
        return list(map(parsed_values.__getitem__, column.texts))


def _parse_date_cell(text: str, date_order: DateOrder | None) -> object:
    return None if text in ("-", "none") else parse_date(text, date_order)


def _parse_side_cell(text: str) -> Side | None:
    if len(sides := parse_lateralities(unicodedata.normalize("NFKC", text))) == 1:
        return sides.pop()
    if text == "-":
        return None
    raise ClinicalError("expected left or right; give each breast a row of its own")


def _parse_specimen_cell(text: str) -> bool:
    if (surgical := is_surgical_specimen(text)) is None:
        raise ClinicalError("expected biopsy or surgery")
    return surgical
