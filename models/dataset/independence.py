"""Detection of patient overlap between a test table and the training table."""

import numpy as np
from scipy import stats

from models.dataset.inputs import InputReader
from models.dataset.loader import (
    MIN_TEST_CLASS_SIZE,
    TrainingDataset,
    read_labeled_table,
    require_events,
)
from models.dataset.mapping import ColumnMapping
from models.dataset.request import TrainingRequest
from models.dataset.rows import (
    RowSelection,
    is_cohort_export,
    read_feature_set_ref,
    select_usable_rows,
    validate_feature_set,
)
from models.dataset.strata import read_subgroups
from models.dataset.units import validate_units
from models.errors import ModelError

MAX_COINCIDENCE_PROBABILITY = 0.001
MIN_IDENTIFYING_COLUMNS = 5


def validate_test_table(request: TrainingRequest, dataset: TrainingDataset) -> list[str]:
    """Reject an unreadable or overlapping `request.test` before training. Return warnings."""
    assert request.test_source is not None
    input_names = [model_input.column or model_input.name for model_input in dataset.inputs]
    table = read_labeled_table(request.test_source, request.target, input_names)
    for mapping in map(ColumnMapping.parse, request.mappings):
        if not mapping.was_applied(table) and not mapping.was_applied(dataset.rows.table):
            raise ModelError(f"--map {mapping.source}: no training or test table has this column.")
    timing = dataset.rows.timing
    test_rows = select_usable_rows(
        table, request.target, request.id_column, timing, request.per_lesion
    )
    require_events(test_rows, MIN_TEST_CLASS_SIZE, "Testing")
    validate_feature_set(read_feature_set_ref(dataset.rows.table), test_rows.table)
    columns = InputReader(test_rows.table).read_inputs(dataset.inputs)
    validate_units(test_rows.table, dataset.inputs, columns)
    for name in request.subgroup_columns:
        read_subgroups(test_rows.table, name)
    has_identifiers = bool(test_rows.id_key and dataset.rows.id_key)
    shared_ids = set(test_rows.patients) & set(dataset.rows.patients) if has_identifiers else set()
    are_same_patients = is_cohort_export(table) or _have_matching_outcomes(
        shared_ids, dataset.rows, test_rows
    )
    values = {name: column.values for name, column in columns.items()}
    if overlap_count := (are_same_patients and len(shared_ids)) or _count_duplicate_patients(
        dataset, test_rows, values, has_identifiers
    ):
        raise ModelError(
            f"{overlap_count} patients of {request.test} are also in the training table. Remove "
            "them or, if other patients have the same identifiers, add a prefix to one table's."
        )
    warning = (
        f"{len(shared_ids)} identifiers are in both tables with other values, and count as other "
        "patients."
    )
    return [warning] if shared_ids else []


def _have_matching_outcomes(
    shared_ids: set[str], training_rows: RowSelection, test_rows: RowSelection
) -> bool:
    """Return whether the outcomes of `shared_ids` agree more than chance explains.

    Two hospitals may use the same IDs for different patients, whereas another lesion or visit of
    one patient has different inputs and the same outcome.
    """
    training_event_ids, test_event_ids = (
        set(r.patients[r.labels.outcome.labels > 0]) for r in (training_rows, test_rows)
    )
    event_rate = len(test_event_ids) / len(set(test_rows.patients))
    event_count = len(training_event_ids & shared_ids)
    # The distribution of the number of equal outcomes, if the test patients are other people.
    probabilities = np.convolve(
        *(
            stats.binom.pmf(np.arange(count + 1), count, rate)
            for count, rate in (
                (event_count, event_rate),
                (len(shared_ids) - event_count, 1 - event_rate),
            )
        )
    )
    agreement_count = len(shared_ids - (training_event_ids ^ test_event_ids))
    return bool(probabilities[agreement_count:].sum() < MAX_COINCIDENCE_PROBABILITY)


def _count_duplicate_patients(
    dataset: TrainingDataset,
    test_rows: RowSelection,
    values: dict[str, np.ndarray],
    has_identifiers: bool,
) -> int:
    """Count the test patients whose values duplicate a training row beyond chance."""
    compared_names = [model_input.name for model_input in dataset.inputs[:30]]
    # Enough high-cardinality columns identify a patient regardless of the ID.
    high_cardinality_count = sum(
        2 * len(set(dataset.values[n].astype(str))) > len(dataset.rows.patients)
        for n in compared_names
    )
    is_identifying = high_cardinality_count >= MIN_IDENTIFYING_COLUMNS

    def build_row_keys(rows: RowSelection, columns: dict[str, np.ndarray]) -> list[tuple[str, ...]]:
        parts = [columns[name].astype(str) for name in compared_names]
        return list(
            zip(
                *([rows.patients] if has_identifiers and not is_identifying else []),
                *parts,
                strict=True,
            )
        )

    # Rows with only missing values are equal without being duplicates.
    training_keys = {
        row for row in build_row_keys(dataset.rows, dataset.values) if set(row) - {"nan", ""}
    }
    is_duplicate = np.array([row in training_keys for row in build_row_keys(test_rows, values)])
    if has_identifiers or is_identifying or 2 * is_duplicate.sum() > len(is_duplicate) > 50:
        return len(set(test_rows.patients[is_duplicate]))
    return 0
