"""The columns that partition patients for validation: subtype, subgroup, site and scanner."""

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from models.bundle.acquisition import format_acquisition_level
from models.clinical.receptors import RECEPTORS, derive_subtype
from models.dataset.inputs import InputReader
from models.dataset.labels import require_column
from models.errors import ModelError
from models.tables import RawTable

SITE_KEYS = ("site", "scanner")
SCANNER_KEYS = ("manufacturer", "scanner_model", "field_strength_t")
PROTOCOL_KEYS = ("plane", "voxel_size_mm", "phase_seconds", "tracer")
# A protocol column with fewer rows per value varies by patient, not by site.
MIN_ROWS_PER_PROTOCOL = 20
# A model has seen an acquisition value if this many rows, or a tenth of them, have it.
MIN_ACQUISITION_ROW_COUNT = 10
# A numeric subgroup column with more values is split at its median.
MAX_NUMERIC_LEVELS = 6
MAX_SUBGROUPS = 30
_SUBTYPE_NAMES = {
    name.lower(): name for hr in (0, 1) for her2 in (0, 1) if (name := derive_subtype(hr, her2))
}


def read_levels(table: RawTable, keys: Sequence[str]) -> np.ndarray:
    """Return each row's values of those `keys` that `table` has, as one label."""
    columns = [table.get_strings(key) for key in keys if key in table.keys]
    rows = zip(*columns, strict=True) if columns else [()] * len(table.line_numbers)
    return np.array(list(map(format_acquisition_level, rows)), dtype=object)


def read_subtypes(table: RawTable) -> np.ndarray:
    """Return each row's breast cancer subtype, "" if unknown."""
    try:
        column = InputReader(table).read_subtype()
    except ModelError:
        column = None
    levels = column.values if column else read_levels(table, ["subtype"])
    return np.array([_SUBTYPE_NAMES.get(level, "") for level in levels], dtype=object)


def read_subgroups(
    table: RawTable, name: str, training_table: RawTable | None = None
) -> np.ndarray:
    """Return each row's subgroup by column `name`, "" if missing.

    A number is split at its median in `training_table`, by default `table`.
    """
    if name.lower() == "subtype" and not table.find_key(name):
        return read_subtypes(table)
    reader = InputReader(table)
    if name.lower() in RECEPTORS and (column := reader.read_variable(name.lower())):
        statuses = {0: "negative", 1: "positive"}
        return np.array([statuses.get(value, "") for value in column.values], dtype=object)
    key = require_column(table, name)
    levels, (numbers, errors) = read_levels(table, [key]), reader.read_numbers(key)
    reference = training_table or table
    reference_numbers = InputReader(reference).read_numbers(require_column(reference, name)).values
    if not errors and len(np.unique(reference_numbers)) > MAX_NUMERIC_LEVELS:
        median = np.nanmedian(reference_numbers)
        halves = [f"up to {median:g}", f"over {median:g}"]
        return np.select([numbers <= median, numbers > median], halves, "").astype(object)
    if len(set(levels)) > MAX_SUBGROUPS:
        raise ModelError(f"--subgroup {name} has more than {MAX_SUBGROUPS} values.")
    return levels


def find_common_levels(table: RawTable, key: str) -> tuple[str, ...]:
    counts = Counter(filter(None, read_levels(table, [key])))
    min_count = min(MIN_ACQUISITION_ROW_COUNT, counts.total() / 10)
    return tuple(sorted(level for level, count in counts.items() if count >= min_count))


def find_site_keys(
    table: RawTable, site_column: str | None, input_names: Collection[str]
) -> list[str]:
    """Return the site, scanner and protocol columns that vary and are not in `input_names`."""
    max_protocol_count = max(2, len(table.line_numbers) // MIN_ROWS_PER_PROTOCOL)
    keys = [require_column(table, site_column)] if site_column else []
    for key in (*SITE_KEYS, *SCANNER_KEYS, *PROTOCOL_KEYS):
        level_count = _count_levels(table, [key])
        is_per_patient = key in PROTOCOL_KEYS and level_count > max_protocol_count
        if level_count > 1 and not is_per_patient and key not in (*keys, *input_names):
            keys.append(key)
    return keys


def find_scanner_keys(table: RawTable, site_column: str | None) -> tuple[str, ...]:
    """Return the columns to harmonize by. Those that a node can supply are preferred."""
    site_key = require_column(table, site_column) if site_column else "site"
    for keys in (SCANNER_KEYS, ("scanner",), (site_key,)):
        if _count_levels(table, keys) > 1:
            return tuple(key for key in keys if any(read_levels(table, [key])))
    raise ModelError(
        f"--harmonize needs two or more scanners in {table.path}: in the columns "
        f"{', '.join(SCANNER_KEYS)}, in one named scanner or site, or in that of --site."
    )


def _count_levels(table: RawTable, keys: Sequence[str]) -> int:
    return len(set(read_levels(table, keys)) - {""})
