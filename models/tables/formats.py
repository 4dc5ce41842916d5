"""Parsers that yield rows of strings from CSV, Excel and Parquet files, with size limits."""

import csv
import gzip
import io
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from datetime import date, datetime, time
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from ftfy import guess_bytes

from models.errors import PrognodeError

# Applies to both the file size and the decompressed size.
MAX_TABLE_BYTES = 2**30
MAX_CELLS = 50_000_000
SAMPLE_ROW_COUNT = 50
DELIMITERS = "\t;,|"

# Yields (starting line number, cells).
RowIterator = Iterator[tuple[int, list[str]]]


class TableError(PrognodeError):
    """A table cannot be read or written."""


def iter_sheets(path: Path) -> Iterator[tuple[str, RowIterator]]:
    """Yield each sheet's name and rows. A file that is not a workbook has one unnamed sheet."""
    try:
        _check_file_size(path, path.stat().st_size)
        with path.open("rb") as file:
            is_gzip = file.peek(2).startswith(b"\x1f\x8b")
            content = (gzip.GzipFile(fileobj=file) if is_gzip else file).read(MAX_TABLE_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or "it is damaged"
        raise TableError(f"{path} cannot be read: {cause}.") from None
    _check_file_size(path, len(content))
    if content.startswith(b"PK\x03\x04"):
        yield from _iter_workbook_sheets(path, content)
    elif content.startswith(b"PAR1"):
        yield "", _read_parquet_rows(path, content)
    elif content.startswith(b"\xd0\xcf\x11\xe0"):
        raise TableError(f"{path} is an old or encrypted Excel file. Save it as .xlsx or CSV.")
    else:
        yield "", _read_delimited_rows(path, content)


def check_cell_count(path: Path, count: int) -> None:
    if count > MAX_CELLS:
        raise TableError(f"{path} has more than {MAX_CELLS:,} cells. Split it.")


def _check_file_size(path: Path, size: int) -> None:
    if size > MAX_TABLE_BYTES:
        raise TableError(f"{path} holds more than {MAX_TABLE_BYTES // 2**20} MB. Split it.")


def _read_delimited_rows(path: Path, content: bytes) -> RowIterator:
    text = guess_bytes(content)[0].removeprefix("\ufeff")
    if "\0" in text:
        raise TableError(f"{path} is not a text table. Save it as CSV UTF-8, .xlsx or Parquet.")
    lines = io.StringIO(text.rstrip("\x1a"), newline="").readlines()
    sample = list(islice((line for line in lines if line.strip()), SAMPLE_ROW_COUNT))
    # csv.Sniffer fails on title rows and detects decimal commas as delimiters.
    delimiter = max(DELIMITERS, key=lambda candidate: _score_delimiter(sample, candidate))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            # An unclosed quote consumes the following rows, which only strict parsing detects.
            if reader.line_num > line:
                list(csv.reader(lines[line - 1 : reader.line_num], reader.dialect, strict=True))
            yield line, row
            line = reader.line_num + 1
    except csv.Error:
        raise TableError(
            f"{path}, line {line}: a quotation mark is never closed, or a cell is too long."
        ) from None


def _score_delimiter(sample: list[str], delimiter: str) -> tuple[int, int]:
    """Return how consistently `delimiter` splits the lines of `sample`, and the column count."""
    try:
        rows = csv.reader(sample, delimiter=delimiter, skipinitialspace=True)
        widths = Counter(len(row) for row in rows if len(row) > 1)
    except csv.Error:
        return 0, 0
    # Decimal commas split every line except the header, so the total of split lines also counts.
    return max(((count + widths.total(), width) for width, count in widths.items()), default=(0, 0))


def _iter_workbook_sheets(path: Path, content: bytes) -> Iterator[tuple[str, RowIterator]]:
    import openpyxl

    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            _check_file_size(path, sum(member.file_size for member in archive.infolist()))
        workbook = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
    except zipfile.BadZipFile, zlib.error, KeyError, ValueError, OSError, ParseError:
        raise TableError(f"{path} is not a valid .xlsx workbook. Save it again.") from None
    for sheet in workbook.worksheets:
        if sheet.sheet_state == "visible":
            yield sheet.title, _read_sheet_rows(path, sheet)


def _read_sheet_rows(path: Path, sheet: Any) -> RowIterator:
    # Some writers store incorrect dimensions, which would truncate the table.
    sheet.reset_dimensions()
    rows, cell_count = [], 0
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")
        try:
            for row in sheet.iter_rows():
                cell_count += len(row) + 1
                check_cell_count(path, cell_count)
                rows.append([_format_excel_cell(cell) for cell in row])
        except zipfile.BadZipFile, zlib.error, ParseError, ValueError:
            raise TableError(f"{path} is damaged. Save it again.") from None
    yield from enumerate(rows, start=1)


def _format_excel_cell(cell: Any) -> str:
    """Format `cell`, applying percentage and zero-padding number formats as Excel does."""
    value = cell.value
    if type(value) in (int, float):
        number_format = cell.number_format or ""
        if number_format.endswith("%") and not number_format.endswith("\\%"):
            return f"{value * 100:.12g}%"
        if len(number_format) > 1 and not number_format.strip("0") and value == int(value):
            return str(int(value)).zfill(len(number_format))
    return _format_value(value)


def _read_parquet_rows(path: Path, content: bytes) -> RowIterator:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(content))
        metadata = file.metadata
        check_cell_count(path, metadata.num_rows * metadata.num_columns)
        row_groups = map(metadata.row_group, range(metadata.num_row_groups))
        _check_file_size(path, sum(group.total_byte_size for group in row_groups))
        table = file.read()
    except pyarrow.ArrowException, OSError:
        raise TableError(f"{path} is not a valid Parquet file.") from None
    table = table.drop_columns([n for n in table.column_names if n.startswith("__index_level_")])
    yield 1, table.column_names
    columns = [list(map(_format_value, column.to_pylist())) for column in table.columns]
    yield from enumerate(map(list, zip(*columns, strict=True)), start=2)


def _format_value(value: object) -> str:
    if isinstance(value, float):
        return "" if value != value else repr(value).removesuffix(".0")
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    if isinstance(value, date):
        return value.isoformat()
    return "" if value is None else str(value)
