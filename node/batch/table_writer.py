"""Streaming output of tables that do not fit in memory."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import batched
from pathlib import Path

TableRow = Mapping[str, float | str | None]

MAX_CELLS_PER_CHUNK = 200_000


def write_rows(
    iter_rows: Callable[[], Iterator[TableRow]], path: Path, leading_columns: Iterable[str]
) -> None:
    """Write the rows to `path`, calling `iter_rows` twice: to infer columns, then to write.

    `leading_columns` are always present. The order of the others is independent of the row order.
    """
    import pandas as pd

    from models.tables import write_table_chunks

    value_types: dict[str, set[type]] = defaultdict(set)
    for row in iter_rows():
        for name, value in row.items():
            value_types[name].add(type(value))
    dtypes = {
        name: _infer_dtype(value_types[name])
        for name in (*leading_columns, *sorted(value_types, key=_get_column_sort_key))
    }

    def iter_frames() -> Iterator[pd.DataFrame]:
        for chunk in batched(iter_rows(), MAX_CELLS_PER_CHUNK // len(dtypes) + 1, strict=False):
            columns = {
                name: pd.Series([row.get(name) for row in chunk], dtype=dtype)
                for name, dtype in dtypes.items()
            }
            yield pd.DataFrame(columns)

    write_table_chunks(iter_frames(), path)


def _get_column_sort_key(name: str) -> tuple[bool, bool, bool, str]:
    """Sort measurements first, then features, baseline values and changes."""
    return "_change" in name, name.startswith("baseline_"), not name.islower(), name


def _infer_dtype(value_types: set[type]) -> str:
    if str in value_types:
        return "string"
    return "Int64" if int in value_types and float not in value_types else "float64"
