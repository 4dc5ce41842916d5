"""Detection of a column whose values are in another unit than its name declares."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from models.bundle.card import ModelInput, get_base_quantity_name
from models.dataset.inputs import InputReader, ParsedColumn
from models.dataset.rows import is_cohort_export
from models.errors import ModelError
from models.tables import RawTable

# Fewer values can be those of unusual patients.
MIN_VALUE_COUNT = 3
# By column key: the plausible range of the median magnitude, the declared and the likely unit.
_UNIT_RULES = {
    r".*_change_pct": (1.01, np.inf, "%", "fraction"),
    r".*(extent|diameter|size|length)_mm": (7, np.inf, "mm", "cm"),
    r".*(ftv|volume|mtv)_ml": (0, 500, "ml", "mm3"),
    r"(baseline_)?adc_(mean|darkest|parenchyma)": (100, np.inf, "1e-6mm2/s", "1e-3mm2/s"),
}


def validate_units(
    table: RawTable, inputs: Sequence[ModelInput], columns: Mapping[str, ParsedColumn]
) -> list[str]:
    """Reject a column of `inputs` in an implausible unit. With few values, return warnings."""
    if is_cohort_export(table):
        return []
    values_by_name = {i.name: columns[i.name].values for i in inputs if i.kind == "number"}
    # A change that is derived from two columns is wrong if they differ in unit.
    for name in [name for name in values_by_name if name.endswith(("_change", "_change_pct"))]:
        quantity = get_base_quantity_name(name)
        if not table.find_key(name) and (key := table.find_key(quantity)):
            values_by_name[quantity] = InputReader(table).read_numbers(key).values
    warnings = []
    for name, values in values_by_name.items():
        rule = next((rule for key, rule in _UNIT_RULES.items() if re.fullmatch(key, name)), None)
        magnitudes = abs(values[np.nan_to_num(values) != 0])
        if not rule or not len(magnitudes) or table.has_declared_unit(name):
            continue
        low, high, unit, likely_unit = rule
        if not low <= (median := np.median(magnitudes)) <= high:
            source = table.get_origin(key).header if (key := table.find_key(name)) else name
            message = (
                f"{table.path}: {source} has a median of {median:.3g}, which suggests "
                f'{likely_unit}, not {unit}. State its unit with --map "{source}:{likely_unit}='
                f'{name}" or --map "{source}:{unit}={name}".'
            )
            if len(magnitudes) >= MIN_VALUE_COUNT:
                raise ModelError(message)
            warnings.append(message)
    return warnings
