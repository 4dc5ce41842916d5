"""Loading of a training table: rows, outcome, inputs and input groups."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from models.bundle.card import ModelInput, TargetSpec, Timing, get_base_quantity_name
from models.bundle.scoring import encode_inputs
from models.clinical.variables import VARIABLES
from models.dataset.columns import is_outcome, is_surgical, select_inputs
from models.dataset.endpoints import ENDPOINTS, normalize_pathology_key
from models.dataset.groups import InputGroups, build_default_groups, load_groups
from models.dataset.inputs import InputReader, require_valid_values
from models.dataset.labels import require_column
from models.dataset.request import TrainingRequest
from models.dataset.rows import RowSelection, select_usable_rows
from models.dataset.source import TableSource
from models.dataset.strata import find_scanner_keys, read_levels, read_subgroups
from models.dataset.units import validate_units
from models.errors import ModelError
from models.formatting import format_truncated_list
from models.recipes.base import TrainingSample
from models.tables import RawTable, normalize_column_name
from models.validation.summary import count_events

MIN_TRAINING_CLASS_SIZE = 10
MIN_TEST_CLASS_SIZE = 3
MIN_SCANNER_PATIENTS = 5
LONG_TERM_OUTCOME_PATTERN = r"recur|relaps|progress|death|dead|surviv|(^|_)[dpre]fs"


@dataclass(frozen=True)
class TrainingDataset:
    rows: RowSelection
    timing: Timing
    inputs: tuple[ModelInput, ...]
    # Keyed by input name.
    values: dict[str, np.ndarray]
    groups: InputGroups
    sample: TrainingSample
    # Exclusions and assumptions, for the model card.
    notes: tuple[str, ...]
    # The columns that identify a scanner, if `sample` is to be harmonized.
    scanner_keys: tuple[str, ...]
    # Each row's subgroup, by column name.
    subgroups: dict[str, np.ndarray]


def read_labeled_table(
    source: TableSource, target: TargetSpec, column_names: Collection[str] = ()
) -> RawTable:
    """Read `source`, which is expected to have the columns of `target` and `column_names`."""
    required_names = (*filter(None, (target.column, target.time)), *column_names)
    required_keys = {normalize_column_name(name) for name in required_names}
    required_keys.update(
        c
        for endpoint in ENDPOINTS.values()
        for derivation in endpoint.derivations
        for c in derivation.columns
    )

    def is_unused(key: str) -> bool:
        return is_outcome(key) and not required_keys & {key, normalize_pathology_key(key)}

    return source.read_table(required_names, is_unused)


def load_dataset(request: TrainingRequest) -> TrainingDataset:
    table = read_labeled_table(
        request.source,
        request.target,
        [name for name in request.included_columns if "*" not in name],
    )
    rows = select_usable_rows(
        table, request.target, request.id_column, request.timing, request.per_lesion
    )
    scanner_keys = find_scanner_keys(rows.table, request.site_column) if request.harmonize else ()
    rows = _filter_by_site(rows, request.site_column, scanner_keys)
    require_events(rows, MIN_TRAINING_CLASS_SIZE, "Training")
    table, outcome = rows.table, rows.labels.outcome
    timing = rows.timing or _infer_timing(table, request)
    selection = select_inputs(rows, timing, request)
    notes = [*build_row_notes(rows), *selection.notes]
    if outcome.years is None and (time_columns := _find_follow_up_columns(table, request.target)):
        notes.append(
            f"Without --time, patients with short follow-up count as event-free; {time_columns[0]} "
            "may hold their follow-up."
        )
    if rows.timing is None:
        notes.append(f"The inputs are taken to be {timing}; --timing says otherwise.")
    for reason, names in selection.excluded_columns.items():
        notes.append(f"Columns left out as {reason}: {format_truncated_list(names, 12)}.")
    if selection.excluded_columns:
        notes.append("--include COLUMN makes a column that was left out an input.")

    groups = build_default_groups(request.recipe, selection.inputs)
    if request.groups:
        groups = load_groups(request.groups, selection.inputs, table)
    grouped_names = {
        model_input.name for group_inputs in groups.values() for model_input in group_inputs
    }
    inputs = tuple(
        model_input for model_input in selection.inputs if model_input.name in grouped_names
    )
    if not inputs:
        if table.sheet:
            notes.insert(0, f"Only the sheet {table.sheet} was read; --join SHEET adds another.")
        raise ModelError(" ".join((f"{table.path} has no column to learn from.", *notes)))
    columns = InputReader(table).read_inputs(inputs)
    values = require_valid_values(columns)
    notes += validate_units(table, inputs, columns)
    matrix = encode_inputs(inputs, values, len(table.line_numbers))
    sample = TrainingSample(
        np.ascontiguousarray(matrix.values),
        tuple(matrix.column_indices),
        outcome,
        rows.patients,
        _read_repeated_values(rows, inputs, matrix.values.shape),
    )
    if scanner_keys:
        harmonized_names = frozenset(i.name for i in inputs if _depends_on_scanner(i))
        if not harmonized_names:
            raise ModelError(f"--harmonize: no input of {table.path} depends on the scanner.")
        sample = sample._replace(
            scanners=read_levels(table, scanner_keys), harmonized_names=harmonized_names
        )
    subgroups = {name: read_subgroups(table, name) for name in request.subgroup_columns}
    return TrainingDataset(
        rows, timing, inputs, values, groups, sample, tuple(notes), scanner_keys, subgroups
    )


def _filter_by_site(
    rows: RowSelection, site_column: str | None, scanner_keys: Sequence[str]
) -> RowSelection:
    """Exclude the rows that cannot be assigned to a site's fold, or cannot be harmonized."""
    if site_column:
        sites = read_levels(rows.table, [require_column(rows.table, site_column)])
        rows = rows.filter_rows(sites != "", "their site is missing")
    if scanner_keys:
        scanners = read_levels(rows.table, scanner_keys)
        counts = Counter(name for name, _ in set(zip(scanners, rows.patients, strict=True)) if name)
        rows = rows.filter_rows(
            np.array([counts[name] >= MIN_SCANNER_PATIENTS for name in scanners], dtype=bool),
            f"their scanner is missing or has under {MIN_SCANNER_PATIENTS} patients",
        )
    return rows


def _depends_on_scanner(model_input: ModelInput) -> bool:
    """Return whether `model_input` is numeric, and neither a clinical variable nor a size."""
    return (
        model_input.kind == "number"
        and model_input.name.removesuffix("_as_given") not in VARIABLES
        and not get_base_quantity_name(model_input.name).endswith(("_mm", "_mm2", "_ml"))
    )


def _read_repeated_values(
    rows: RowSelection, inputs: Sequence[ModelInput], shape: tuple[int, ...]
) -> np.ndarray | None:
    readings = []
    for table, indices in rows.iter_repeats():
        values = require_valid_values(InputReader(table).read_inputs(inputs))
        readings.append(np.full(shape, np.nan))
        readings[-1][indices] = encode_inputs(inputs, values, len(indices)).values
    return np.array(readings) if readings else None


def require_events(rows: RowSelection, min_count: int, operation: str) -> None:
    outcome = rows.labels.outcome
    event_count, non_event_count = count_events(outcome, rows.patients)
    if min(event_count, non_event_count) < min_count:
        horizon_text = "" if outcome.years is None else f" by {outcome.horizon:g} years"
        message = (
            f"Too few events in {rows.table.path}: {event_count} patients had the "
            f"event{horizon_text} and {non_event_count} are known not to have. {operation} needs "
            f"at least {min_count} of each."
        )
        raise ModelError(" ".join((message, *build_row_notes(rows))))


def build_row_notes(rows: RowSelection) -> list[str]:
    notes = [*rows.table.notes] + [
        f"Rows left out as {reason}: {count}." for reason, count in rows.exclusion_counts.items()
    ]
    if rows.id_key is None:
        notes.append("No column names the patient, so each row counts as one; --id names it.")
    return notes


def _find_follow_up_columns(table: RawTable, target: TargetSpec) -> list[str]:
    """Return the follow-up time columns if `target` names an outcome that may be censored."""
    if not re.search(rf"{LONG_TERM_OUTCOME_PATTERN}|status|event", target.column.lower()):
        return []
    time_columns = (
        key for key in table.keys if re.search("time|days|weeks|months|years|yrs|follow", key)
    )
    return [
        table.get_header(key)
        for key in time_columns
        if is_outcome(key) and key != "days_since_start"
    ]


def _infer_timing(table: RawTable, request: TrainingRequest) -> Timing:
    """Infer the timing. Surgical pathology is a valid input only for post-surgical outcomes."""
    follows_surgery = request.target.time or re.search(
        LONG_TERM_OUTCOME_PATTERN, request.target.column.lower()
    )
    if follows_surgery and any(map(is_surgical, table.keys)):
        return "post-surgery"
    changed_quantities = (
        get_base_quantity_name(key)
        for key in table.keys
        if key.endswith(("_change", "_change_pct"))
    )
    if any(f"baseline_{name}" in table.keys for name in changed_quantities):
        return "on-treatment"
    return "pre-treatment"
