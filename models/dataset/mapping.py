"""Renaming of a table's columns, with unit conversion, as `--map THEIRS:UNIT=OURS` specifies."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from models.clinical.receptors import RECEPTORS
from models.clinical.variables import VARIABLES
from models.dataset.inputs import InputReader, require_valid_values
from models.errors import ModelError
from models.tables import RawTable, is_identifier, normalize_column_name

# The positivity threshold of biochemical receptor assays, in fmol per mg of protein.
MIN_POSITIVE_FMOL = 10
_LENGTH_FACTORS = {"mm": 1.0, "cm": 10.0, "m": 1000.0}
_DAY_FACTORS = {"days": 1.0, "weeks": 7.0, "months": 365.25 / 12, "years": 365.25}
# The factor from each accepted unit, by the pattern of the target column's key.
_FACTORS_BY_TARGET = {
    r".*_pct": {"%": 1.0, "fraction": 100.0},
    r".*_mm": _LENGTH_FACTORS,
    r".*_cm": {unit: factor / 10 for unit, factor in _LENGTH_FACTORS.items()},
    r".*_mm2": {"mm2": 1.0, "cm2": 100.0},
    r".*_ml": {"ml": 1.0, "cc": 1.0, "cm3": 1.0, "mm3": 0.001, "l": 1000.0},
    r"(baseline_)?adc_[a-z]+": {"1e-6mm2/s": 1.0, "1e-3mm2/s": 1e3, "mm2/s": 1e6},
} | {
    pattern: {unit: factor / _DAY_FACTORS[target_unit] for unit, factor in _DAY_FACTORS.items()}
    for target_unit, pattern in {
        "years": r"age|(.*_)?years",
        "months": r"(.*_)?months",
        "days": r"(.*_)?days(_since_start)?",
    }.items()
}


class ColumnMapping(NamedTuple):
    # A column name, which may end in ":UNIT".
    source: str
    target: str

    @classmethod
    def parse(cls, text: str) -> ColumnMapping:
        source, _, target = (part.strip() for part in text.rpartition("="))
        if not source or not normalize_column_name(target):
            raise ModelError(f"Invalid --map {text!r}: expected THEIRS=OURS or THEIRS:UNIT=OURS.")
        return cls(source, target)

    @property
    def column_names(self) -> tuple[str, ...]:
        """The possible names of the source column, because a name may contain a colon."""
        return tuple(filter(None, (self.source.rpartition(":")[0].strip(), self.source)))

    def was_applied(self, table: RawTable) -> bool:
        if (key := table.find_key(self.target)) is None:
            return False
        source_key = normalize_column_name(table.get_origin(key).header)
        # A join retains only the first table's identifier column.
        return is_identifier(key) or source_key in map(normalize_column_name, self.column_names)

    def find_source(self, table: RawTable) -> tuple[str, str] | None:
        """Return the key of the source column in `table` and the stated unit, or None."""
        name, _, unit = self.source.rpartition(":")
        if self.source not in table.header and name and (key := table.find_key(name.strip())):
            return key, unit.strip()
        return (key, "") if (key := table.find_key(self.source)) else None


def apply_mappings(table: RawTable, mappings: Sequence[ColumnMapping]) -> RawTable:
    """Apply the `mappings` whose source is in `table`. A target replaces a column of its name."""
    sources = {mapping: source for mapping in mappings if (source := mapping.find_source(table))}
    if not sources:
        return table
    source_keys = {key for key, _ in sources.values()}
    columns = {
        key: (header, table.get_raw_column(key), table.get_origin(key))
        for key, header in zip(table.keys, table.header, strict=True)
        if key not in source_keys
    }
    source_by_target: dict[str, str] = {}
    for mapping, (key, unit) in sources.items():
        target_key = normalize_column_name(mapping.target)
        if source_by_target.setdefault(target_key, key) != key:
            raise ModelError(f"--map names two columns of {table.path} as {mapping.target}.")
        header, cells, origin = mapping.target, table.get_raw_column(key), table.get_origin(key)
        stated_unit = unit or _find_header_unit(origin.header, target_key)
        if stated_unit and (numbers := _convert_unit(table, key, stated_unit, target_key)):
            cells = np.array(["" if np.isnan(x) else f"{x:.12g}" for x in numbers], dtype=object)
            origin = origin._replace(decimal_comma=False)
        elif stated_unit:
            # A clinical variable's parser converts the unit in its header.
            header = f"{header} ({stated_unit})"
        columns[target_key] = header, cells, origin._replace(has_declared_unit=bool(stated_unit))
    return table.replace_columns(columns)


def _get_factors(target_key: str) -> dict[str, float]:
    matches = (v for pattern, v in _FACTORS_BY_TARGET.items() if re.fullmatch(pattern, target_key))
    return next(matches, {})


def _normalize_unit(unit: str) -> str:
    return normalize_column_name(unit).replace("_", "") or unit


def _find_header_unit(header: str, target_key: str) -> str:
    """Return the unit in a `header` such as "Size (cm)" or size_cm, or ""."""
    last_token = normalize_column_name(header).rpartition("_")[2]
    if last_token in _get_factors(target_key) and len(last_token) > 1:
        return last_token
    match = re.search(r"[(\[](.+)[)\]]$", header)
    is_convertible = target_key in VARIABLES and VARIABLES[target_key].convertible
    return match[1] if match and is_convertible and not _get_factors(target_key) else ""


def _convert_unit(table: RawTable, key: str, unit: str, target_key: str) -> list[float] | None:
    """Return column `key` in the unit of `target_key`, or None if its parser converts `unit`."""
    if target_key in RECEPTORS and unit.lower().startswith("fmol"):
        amounts = table.get_floats(key)
        return np.where(np.isnan(amounts), np.nan, amounts >= MIN_POSITIVE_FMOL).tolist()
    factors = _get_factors(target_key)
    for name, factor in factors.items():
        if _normalize_unit(name) == _normalize_unit(unit):
            column = InputReader(table).read_numbers(key, name)
            return (factor * require_valid_values({key: column})[key]).tolist()
    if not factors and target_key in VARIABLES and (VARIABLES[target_key].unit or unit == "%"):
        return None
    advice = f"Its units are {', '.join(factors)}." if factors else "It has no unit."
    raise ModelError(f"--map cannot convert {unit} to {target_key}. {advice}")
