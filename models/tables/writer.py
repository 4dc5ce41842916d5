"""Atomic table output, with spreadsheet formulas escaped."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from models.files import write_atomically
from models.tables.formats import TableError

if TYPE_CHECKING:
    import pandas as pd

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".parquet")
# Text that a spreadsheet evaluates as a formula. A lone sign or a signed number is excluded.
FORMULA_PATTERN = re.compile(r"[=@\t\r]|[+-](?![+-]*$|[\d.,]+([eE][+-]?\d+)?%?$)")


def validate_table_path(path: Path) -> None:
    """Raise `TableError` if `write_table` does not support `path`. Call it before long work."""
    if path.suffix.lower() not in TABLE_SUFFIXES or path.is_dir():
        raise TableError(f"{path} must be a file that ends in {', '.join(TABLE_SUFFIXES)}.")


def write_table(frame: pd.DataFrame, path: Path | str) -> None:
    """Write `frame` atomically, in the format given by the suffix of `path`. Escape formulas."""
    write_table_chunks([frame], path)


def write_table_chunks(frames: Iterable[pd.DataFrame], path: Path | str) -> None:
    """Write `frames` with equal columns and types as one table. Only Excel buffers all chunks."""
    path = Path(path)
    validate_table_path(path)
    suffix = path.suffix.lower()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path:
            if suffix == ".parquet":
                _write_parquet(frames, temporary_path)
            elif suffix == ".xlsx":
                _write_workbook(frames, temporary_path)
            else:
                _write_delimited(frames, temporary_path, "," if suffix == ".csv" else "\t")
    except OSError as error:
        raise TableError(f"{path} cannot be written: {error.strerror}.") from None


def _write_delimited(frames: Iterable[pd.DataFrame], path: Path, delimiter: str) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        for index, frame in enumerate(frames):
            _escape_formulas(frame).to_csv(file, sep=delimiter, index=False, header=index == 0)


def _write_parquet(frames: Iterable[pd.DataFrame], path: Path) -> None:
    import pandas as pd
    import pyarrow
    import pyarrow.parquet

    chunks = iter(frames)
    first_chunk = pyarrow.Table.from_pandas(next(chunks, pd.DataFrame()), preserve_index=False)
    # A column that is null in the first chunk may contain strings in a later one.
    fields = [f.with_type(pyarrow.string()) if f.type == "null" else f for f in first_chunk.schema]
    schema = pyarrow.schema(fields)
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        writer.write_table(first_chunk.cast(schema))
        for frame in chunks:
            writer.write_table(pyarrow.Table.from_pandas(frame, schema, preserve_index=False))


def _write_workbook(frames: Iterable[pd.DataFrame], path: Path) -> None:
    import pandas as pd
    from openpyxl.utils.exceptions import IllegalCharacterError

    try:
        with path.open("wb") as file:
            _escape_formulas(pd.concat(frames)).to_excel(file, index=False, engine="openpyxl")
    except ValueError, IllegalCharacterError:
        raise TableError(
            "Excel cannot hold this table: it is too large or has control characters. Use .csv."
        ) from None


def _escape_formulas(frame: pd.DataFrame) -> pd.DataFrame:
    def escape_cell(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and FORMULA_PATTERN.match(cell) else cell

    frame = frame.copy()
    for name in frame.select_dtypes(exclude=["number", "bool"]):
        frame[name] = frame[name].map(escape_cell)
    return frame.rename(columns=escape_cell)
