"""The table of training and test cohorts side by side, with their acquisition details."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from models.bundle.card import ModelInput
from models.bundle.scoring import is_missing
from models.clinical.variables import get_variable_label
from models.dataset.inputs import InputReader
from models.dataset.rows import RowSelection
from models.dataset.strata import PROTOCOL_KEYS, SCANNER_KEYS, SITE_KEYS, read_levels
from models.report.tabulation import MAX_ROWS, ModelReportTable, format_distribution, format_level
from models.validation.folds import get_first_row_mask
from models.validation.summary import count_events

MAX_LISTED_LEVELS = 8


def build_side_by_side_table(
    cohorts: Mapping[str, RowSelection], inputs: Sequence[ModelInput], site_column: str | None
) -> ModelReportTable:
    tables = [
        rows.table.select_rows(get_first_row_mask(rows.patients)) for rows in cohorts.values()
    ]
    event_counts = [count_events(r.labels.outcome, r.patients)[0] for r in cohorts.values()]
    rows: list[Sequence[str]] = [
        ["Patients", *(str(len(table.line_numbers)) for table in tables)],
        ["With the event", *map(str, event_counts)],
    ]
    for model_input in inputs[:MAX_ROWS]:
        optional_input = model_input.model_copy(update={"may_impute": True})
        columns = [
            InputReader(table).read_inputs([optional_input])[model_input.name].values
            for table in tables
        ]
        rows += _iter_input_rows(model_input, columns)
    site_key = tables[0].find_key(site_column or "site") or "site"
    for key in dict.fromkeys((site_key, *SITE_KEYS, *SCANNER_KEYS, *PROTOCOL_KEYS, "segmenter")):
        levels = [read_levels(table, [key]).tolist() for table in tables]
        if any(map(any, levels)):
            rows += _iter_level_rows(key, levels)
    caption = "Median (quartiles), or count. Each patient's first row."
    return ModelReportTable(["", *cohorts], rows, caption)


def _iter_input_rows(model_input: ModelInput, columns: list[np.ndarray]) -> Iterator[list[str]]:
    label = get_variable_label(model_input.name)
    present_values = [column[~is_missing(model_input, column)] for column in columns]
    if model_input.kind == "number" and len(np.unique(present_values[0])) > 5:
        cells = [format_distribution(v, is_normal=False) if len(v) else "" for v in present_values]
        yield [", ".join(filter(None, (label, model_input.unit))), *cells]
        missing_counts = [int(is_missing(model_input, column).sum()) for column in columns]
        if any(missing_counts):
            yield ["\u2003missing", *map(str, missing_counts)]
        return
    levels = [
        [format_level(model_input, value) for value in values] + [""] * (len(column) - len(values))
        for values, column in zip(present_values, columns, strict=True)
    ]
    yield from _iter_level_rows(label, levels)


def _iter_level_rows(label: str, levels_by_cohort: list[list[str]]) -> Iterator[list[str]]:
    totals = Counter(level for levels in levels_by_cohort for level in levels if level)
    listed = sorted(level for level, _ in totals.most_common(MAX_LISTED_LEVELS))
    names = {level: level for level in listed} | {"": "missing"}
    counters = [Counter(names.get(level, "others") for level in x) for x in levels_by_cohort]
    yield [label, *[""] * len(counters)]
    for name in dict.fromkeys((*listed, "others", "missing")):
        if any(counter[name] for counter in counters):
            yield [f"\u2003{name}", *(f"{c[name]} ({c[name] / c.total():.0%})" for c in counters)]
