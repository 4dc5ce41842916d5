"""Header detection, and access to the columns of a table as strings or floats."""

import re
import unicodedata
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from models.tables.formats import (
    SAMPLE_ROW_COUNT,
    RowIterator,
    TableError,
    check_cell_count,
    iter_sheets,
)
from models.tables.number_parser import NumberFormatError, parse_number_column, uses_decimal_commas
from models.tables.writer import FORMULA_PATTERN

if TYPE_CHECKING:
    import pandas as pd

MISSING_TOKENS = frozenset(
    {"", "na", "n/a", "n.a.", "n.a", "nan", "null", "nd", "n.d.", "?", ".", "--", "<na>", "nat"}
    | {"unknown", "unk", "missing", "not available", "not known", "not done", "not applicable"}
    | {"#n/a", "#na", "#null!", "#div/0!", "#value!", "#num!", "#ref!", "#name?", "\\n"}
    | {"[not available]", "[not applicable]", "[unknown]"}
)
_IDENTIFIER_PATTERN = re.compile(
    r"(^|_)(id|pid|uid|mrn|accession|identifier|pseudonym|fingerprint|issuer)(_|$)"
    r"|^(patient|subject|case|sample|study|record|hospital)_?(id|no|nr|num|number|code|name)?$"
    r"|^(pat|pt|u?subj|participant|person)_?(id|no|nr|num|number)$|^participant$"
)


def normalize_column_name(header: str) -> str:
    """Normalize the case, whitespace and punctuation of `header`: "Patient ID" gives patient_id."""
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", header).lower()).strip("_")


def is_identifier(key: str) -> bool:
    """Return whether `key` names an identifier column. GLCM's inverse difference (Id) does not."""
    return bool(_IDENTIFIER_PATTERN.search(key)) and "glcm" not in key


class ColumnOrigin(NamedTuple):
    """The location and notation of a column before it was joined or mapped."""

    path: Path
    header: str
    line_numbers: np.ndarray
    decimal_comma: bool
    # True if the user stated the unit of the values.
    has_declared_unit: bool = False


@dataclass(frozen=True, eq=False)
class RawTable:
    """A table of strings, with the source line number of each row."""

    path: Path
    # The original column names, and their `normalize_column_name` forms.
    header: tuple[str, ...]
    keys: tuple[str, ...]
    line_numbers: np.ndarray
    grid: np.ndarray
    # "" unless the file is a workbook.
    sheet: str = ""
    # By key. Empty unless columns were joined or mapped.
    origins: Mapping[str, ColumnOrigin] = field(default_factory=dict)
    # Warnings from joining.
    notes: tuple[str, ...] = ()

    @cached_property
    def decimal_comma(self) -> bool:
        return uses_decimal_commas(self.grid.ravel())

    @cached_property
    def _column_indices(self) -> dict[str, int]:
        return {
            name: index for names in (self.keys, self.header) for index, name in enumerate(names)
        }

    def find_key(self, name: str) -> str | None:
        """Return the key of the column that matches `name`, or None."""
        index = self._column_indices.get(
            name, self._column_indices.get(normalize_column_name(name))
        )
        return None if index is None else self.keys[index]

    def get_header(self, key: str) -> str:
        return self.header[self._column_indices[key]]

    def select_rows(self, row_indices: np.ndarray) -> RawTable:
        origins = {
            key: origin._replace(line_numbers=origin.line_numbers[row_indices])
            for key, origin in self.origins.items()
        }
        return replace(
            self,
            line_numbers=self.line_numbers[row_indices],
            grid=self.grid[row_indices],
            origins=origins,
        )

    def replace_columns(
        self, columns: Mapping[str, tuple[str, np.ndarray, ColumnOrigin]]
    ) -> RawTable:
        """Return the same rows with `columns`: the header, cells and origin of each key."""
        headers, cells, origins = zip(*columns.values(), strict=True)
        return replace(
            self,
            header=headers,
            keys=tuple(columns),
            grid=np.column_stack(cells),
            origins=dict(zip(columns, origins, strict=True)),
        )

    def get_origin(self, key: str) -> ColumnOrigin:
        return self.origins.get(key) or ColumnOrigin(
            self.path, self.get_header(key), self.line_numbers, self.decimal_comma
        )

    def has_declared_unit(self, name: str) -> bool:
        origin = self.origins.get(self.find_key(name) or "")
        return origin is not None and origin.has_declared_unit

    def get_raw_column(self, key: str) -> np.ndarray:
        """Return the unmodified strings of column `key`."""
        return self.grid[:, self._column_indices[key]]

    def get_strings(self, key: str) -> np.ndarray:
        """Return the strings of column `key`, with missing-value tokens made empty."""
        strings = [
            "" if cell.lower() in MISSING_TOKENS else cell for cell in self.get_raw_column(key)
        ]
        return np.array(strings, dtype=object)

    def get_floats(self, key: str) -> np.ndarray:
        """Return column `key` as floats, NaN if missing. Reject non-numeric cells."""
        try:
            return parse_number_column(
                self.get_raw_column(key), MISSING_TOKENS, self.get_origin(key).decimal_comma
            )
        except NumberFormatError as error:
            raise self.build_cell_error(key, error.row, str(error)) from None

    def build_cell_error(self, key: str, row: int, cause: str) -> TableError:
        """Return an error that names the line, the column and, unless an identifier, the value."""
        cell = self.get_raw_column(key)[row]
        value = "" if is_identifier(key) else f" {cell[:40]!r}:"
        origin = self.get_origin(key)
        location = f"{origin.path}, line {origin.line_numbers[row]}, column {origin.header}"
        return TableError(f"{location}:{value} {cause.rstrip('.')}.")

    def to_dataframe(self) -> pd.DataFrame:
        """Convert numeric columns to numbers. Identifier and ambiguous columns remain strings."""
        import pandas as pd

        columns = {self.get_header(key): self._convert_column(key) for key in self.keys}
        return pd.DataFrame(columns)

    def _convert_column(self, key: str) -> np.ndarray:
        column = self.get_raw_column(key)
        if not is_identifier(key) and not _LOSSY_NUMBER_PATTERN.search("\n".join(column)):
            try:
                numbers = self.get_floats(key)
            except TableError:
                pass
            else:
                if not np.isnan(numbers).all() or not any(column):
                    is_integer = (numbers % 1 == 0).all() and (abs(numbers) < 2**53).all()
                    return numbers.astype(int) if is_integer else numbers
        strings = column if is_identifier(key) else self.get_strings(key)
        return np.array([text or None for text in strings], dtype=object)


# Numeric conversion would lose leading zeros, digits beyond float precision, and a % sign.
_LOSSY_NUMBER_PATTERN = re.compile(r"^0\d|^\d{16,}$|%$", re.MULTILINE)


class _SheetCandidate(NamedTuple):
    sheet: str
    header: list[str]
    # The number of expected column names in the header.
    match_count: int
    rows: RowIterator


def read_raw_table(
    path: Path | str,
    expected: Collection[str] = (),
    sheet: str | None = None,
    is_unused: Callable[[str], bool] = lambda key: False,
    excluded_sheets: Collection[str] = (),
) -> RawTable:
    """Read a table as strings. The `expected` column names identify the header row and sheet.

    Duplicate column names with different values are allowed only for keys that satisfy `is_unused`.
    """
    path = Path(path)
    expected_keys = {normalize_column_name(name) for name in expected}
    candidates = []
    for name, rows in iter_sheets(path):
        if (sheet is None or sheet.casefold() == name.casefold()) and name not in excluded_sheets:
            nonempty_rows = _iter_nonempty_rows(path, rows)
            if sample := list(islice(nonempty_rows, SAMPLE_ROW_COUNT)):
                index, match_count = _find_header_row([row for _, row in sample], expected_keys)
                candidates.append(
                    _SheetCandidate(
                        name,
                        sample[index][1],
                        match_count,
                        chain(sample[index + 1 :], nonempty_rows),
                    )
                )
    if not candidates:
        raise TableError(f"{path} is empty." if sheet is None else f"{path} has no sheet {sheet}.")
    # Ties go to the widest header, which is rarely that of a notes or code-list sheet.
    best_rank = max((table.match_count, len(table.header)) for table in candidates)
    candidates = [
        table for table in candidates if (table.match_count, len(table.header)) == best_rank
    ]
    if len(candidates) > 1:
        names = ", ".join(table.sheet for table in candidates)
        raise TableError(f"{path} has a table on each of the sheets {names}. Save one by itself.")
    table = _build_raw_table(path, candidates[0].header, candidates[0].rows, is_unused)
    return replace(table, sheet=candidates[0].sheet)


def read_table(path: Path | str, expected: Collection[str] = ()) -> pd.DataFrame:
    """Read a table as a DataFrame with its original column names and inferred numeric types."""
    return read_raw_table(path, expected).to_dataframe()


def _iter_nonempty_rows(path: Path, rows: RowIterator) -> RowIterator:
    """Yield the nonempty `rows`, with cells stripped and trailing empty cells removed."""
    cell_count = 0
    for line_number, row in rows:
        cell_count += len(row)
        check_cell_count(path, cell_count)
        row = [cell.strip() for cell in row]
        while row and not row[-1]:
            row.pop()
        if row:
            yield line_number, row


def _find_header_row(sample: list[list[str]], expected_keys: set[str]) -> tuple[int, int]:
    """Return the index of the header row in `sample` and its count of `expected_keys`."""
    cell_counts = [sum(map(bool, row)) for row in sample]
    match_counts = [
        len(expected_keys.intersection(map(normalize_column_name, row))) if expected_keys else 0
        for row in sample
    ]
    typical_width = float(np.percentile(cell_counts, 75, method="higher"))
    best_match_index = max(
        range(len(sample)), key=lambda index: (match_counts[index], cell_counts[index])
    )
    if match_counts[best_match_index] and cell_counts[best_match_index] >= min(typical_width, 2):
        return best_match_index, match_counts[best_match_index]
    first_full_index = next(
        index for index, count in enumerate(cell_counts) if count >= 0.75 * typical_width
    )
    # A mostly numeric row is a data row with too many cells; the header precedes it.
    numeric_count = sum(
        cell.lstrip("-").replace(".", "").isdigit() for cell in sample[first_full_index]
    )
    return (
        first_full_index - 1
        if first_full_index and 2 * numeric_count > cell_counts[first_full_index]
        else first_full_index
    ), 0


def _build_raw_table(
    path: Path, header: list[str], rows: RowIterator, is_unused: Callable[[str], bool]
) -> RawTable:
    width = len(header)
    line_numbers, body = [], []
    for line_number, row in rows:
        if row == header or (row[0].startswith("#") and len(row) == 1 < width):
            continue
        if len(row) > width:
            raise TableError(
                f"{path}, line {line_number} has {len(row)} cells under {width} column names. "
                "Name every column, and put quotation marks round values that hold the separator."
            )
        line_numbers.append(line_number)
        body.append(row + [""] * (width - len(row)))
        check_cell_count(path, len(body) * width)
    grid = np.array(body, dtype=object).reshape(len(body), width)
    for index, row in enumerate(body):
        if "'" in "".join(row):
            grid[index] = [
                c[1:] if c[:1] == "'" and FORMULA_PATTERN.match(c, 1) else c for c in row
            ]
    columns: dict[str, int] = {}
    for index, name in enumerate(header):
        # An unnamed column is padding or a row index.
        if not name:
            continue
        key = normalize_column_name(name) or name
        duplicate_index = columns.get(key)
        if duplicate_index is not None and _strip_header_spacing(
            header[duplicate_index]
        ) != _strip_header_spacing(name):
            key, duplicate_index = f"{key}:{name}", columns.get(f"{key}:{name}")
        if duplicate_index is None:
            columns[key] = index
        elif (grid[:, duplicate_index] != grid[:, index]).any() and not is_unused(key):
            raise TableError(f"{path} has two different columns named {name}. Rename one.")
    column_indices = list(columns.values())
    names = tuple(" ".join(header[index].split()) for index in column_indices)
    return RawTable(
        path, names, tuple(columns), np.array(line_numbers, dtype=int), grid[:, column_indices]
    )


def _strip_header_spacing(name: str) -> str:
    return re.sub(r"[\s_]+", "", name.lower())
