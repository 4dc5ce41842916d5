"""Left join of two tables on the patient identifier."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from models.clinical.variables import find_variable_name
from models.dataset.labels import require_column
from models.dataset.rows import find_patient_id_key
from models.errors import ModelError
from models.tables import RawTable

# Where a patient has several rows in the joined table, these columns identify them.
ROW_KEYS = ("study_id", "visit", "lesion", "side", "reader")


def join_tables(
    table: RawTable, other: RawTable, id_column: str | None, required_keys: Collection[str]
) -> RawTable:
    """Add the columns of `other` to `table`, by patient ID and, if both have it, by issuer.

    A shared column that differs is an error if it is in `required_keys` or is a clinical variable.
    """
    id_key, other_id_key = _find_id_key(table, id_column), _find_id_key(other, id_column)
    rows = _match_rows(table, id_key, other, other_id_key)
    notes = [*table.notes]
    if unmatched_count := int((rows < 0).sum()):
        notes.append(f"Rows with no match in {other.path.name}: {unmatched_count}.")
    # Index -1 selects this empty row.
    aligned = np.vstack([other.grid, np.full(len(other.keys), "", dtype=object)])[rows]
    columns = {
        key: (table.get_header(key), table.get_raw_column(key), table.get_origin(key))
        for key in table.keys
    }
    for index, key in enumerate(other.keys):
        header, cells = other.header[index], aligned[:, index]
        if key == other_id_key:
            continue
        origin = other.get_origin(key)
        origin = origin._replace(line_numbers=np.append(origin.line_numbers, 0)[rows])
        if key not in columns or not any(table.get_strings(key)):
            columns[key] = header, cells, origin
        elif (
            (np.append(other.get_strings(key), "")[rows] != "") & (cells != columns[key][1])
        ).any():
            message = f"{table.path.name} and {other.path.name} both have a column {header}"
            if key in required_keys or find_variable_name(header):
                raise ModelError(f"{message}, with different values. Keep one.")
            notes.append(f"{message}; the first is used.")
    return replace(table.replace_columns(columns), notes=tuple(notes))


def _find_id_key(table: RawTable, id_column: str | None) -> str:
    key = (id_column and table.find_key(id_column)) or find_patient_id_key(table)
    return key or require_column(table, id_column or "patient_id")


def _match_rows(table: RawTable, id_key: str, other: RawTable, other_id_key: str) -> np.ndarray:
    """Return, for each row of `table`, the index of its row in `other`, or -1."""
    shared_keys = ["issuer"] if "issuer" in table.keys and "issuer" in other.keys else []
    if "issuer" in table.keys and not shared_keys:
        qualified_ids = {pair for pair in _get_row_keys(table, id_key, ["issuer"]) if pair[1]}
        if len({pair[0] for pair in qualified_ids}) < len(qualified_ids):
            raise ModelError(
                f"{table.path} has the same patient ID from two issuers. "
                f"Add an issuer column to {other.path}."
            )
    other_keys = [key for key in _get_row_keys(other, other_id_key, shared_keys) if key[0]]
    if len(set(other_keys)) < len(other_keys):
        shared_keys += [key for key in ROW_KEYS if key in table.keys and key in other.keys]
    data_indices = [index for index, key in enumerate(other.keys) if key != other_id_key]
    row_by_key: dict[tuple[str, ...], int] = {}
    for row, row_key in enumerate(_get_row_keys(other, other_id_key, shared_keys)):
        first_row = row_by_key.setdefault(row_key, row) if row_key[0] else row
        if (other.grid[first_row, data_indices] != other.grid[row, data_indices]).any():
            raise other.build_cell_error(
                other_id_key, row, "this patient has another row; keep one for each"
            )
    row_keys = _get_row_keys(table, id_key, shared_keys)
    # A spreadsheet strips leading zeros, but 007 and 7 can also be two patients.
    unpadded_ids = {key[0].lstrip("0") for key in row_by_key.keys() - set(row_keys)} - {""}
    other_ids = {key[0] for key in row_by_key}
    for row, (patient_id, *_) in enumerate(row_keys):
        if patient_id not in other_ids and patient_id.lstrip("0") in unpadded_ids:
            cause = f"{other.path} has this identifier with other leading zeros; make them equal"
            raise table.build_cell_error(id_key, row, cause)
    rows = np.array([row_by_key.get(row_key, -1) for row_key in row_keys], dtype=int)
    if (rows < 0).all():
        raise ModelError(
            f"No {table.get_header(id_key)} of {table.path} is a {other.get_header(other_id_key)} "
            f"of {other.path}. Name the identifier with --id, or --map it to patient_id."
        )
    if "side" in table.keys and "side" in other.keys:
        # A patient's only row in `other` does not describe her contralateral lesion.
        side_pairs = zip(table.get_strings("side"), other.get_strings("side")[rows], strict=True)
        rows[[{side[:1].lower() for side in pair} == {"l", "r"} for pair in side_pairs]] = -1
    return rows


def _get_row_keys(table: RawTable, id_key: str, other_keys: list[str]) -> list[tuple[str, ...]]:
    columns = (table.get_raw_column(id_key), *map(table.get_strings, other_keys))
    return [tuple(map(str.casefold, cells)) for cells in zip(*columns, strict=True)]
