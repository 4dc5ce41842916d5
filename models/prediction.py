"""Predictions of a bundle for the rows of a table."""

import numpy as np
import pandas as pd

from models.bundle.acquisition import build_acquisition_warnings
from models.bundle.scoring import BundlePrediction, ModelBundle
from models.dataset.inputs import InputReader
from models.dataset.rows import (
    get_boolean_column,
    get_treatment_days,
    is_cohort_export,
    validate_feature_set,
)
from models.dataset.source import TableSource
from models.dataset.units import validate_units
from models.errors import ModelError
from models.tables import RawTable, normalize_column_name


def score_table(
    bundle: ModelBundle, table: RawTable, explain: bool = True
) -> tuple[list[BundlePrediction], list[str]]:
    """Return each row's prediction, and warnings. A row with an unparsable cell is withheld."""
    card = bundle.card
    validate_feature_set(card.feature_set, table)
    columns = InputReader(table).read_inputs([*card.inputs, *bundle.acquisition_inputs])
    warnings = [
        *validate_units(table, card.inputs, columns),
        *build_acquisition_warnings(card).values(),
    ]
    values = {name: column.values for name, column in columns.items()}
    scores = bundle.score_rows(values, len(table.line_numbers), explain)
    for column in columns.values():
        for row, error in column.errors.items():
            scores[row] = BundlePrediction(withheld=str(error).removeprefix(f"{table.path}, "))
    if card.days_since_start:
        (first_day, last_day), days = card.days_since_start, get_treatment_days(table)
        for row in np.flatnonzero((days < first_day) | (days > last_day)).tolist():
            scores[row] = BundlePrediction(
                withheld=f"the model is for day {first_day:g} to {last_day:g} of treatment"
            )
    if is_cohort_export(table):
        timings, statuses = table.get_strings("timing"), table.get_strings("status")
        # Post-surgery inputs have no study of their own, so they are valid in any visit's row.
        has_wrong_timing = (timings != card.timing) & (card.timing != "post-surgery")
        for row in np.flatnonzero(has_wrong_timing).tolist():
            scores[row] = BundlePrediction(withheld=f"the model is for {card.timing} studies")
        for row in np.flatnonzero(statuses != "ok").tolist():
            scores[row] = BundlePrediction(withheld="the study gave no result")
    if card.synthetic:
        for row in np.flatnonzero(~get_boolean_column(table, "synthetic")).tolist():
            scores[row] = BundlePrediction(
                withheld="a model trained on generated studies scores only rows marked synthetic"
            )
    return scores, warnings


def predict_table(bundle: ModelBundle, source: TableSource) -> tuple[pd.DataFrame, list[str]]:
    """Return the table of `source` with each row's probability or withheld reason, and warnings."""
    raw_table = source.read_table(bundle.card.column_names)
    if not len(raw_table.line_numbers):
        raise ModelError(f"{source.path} has no data rows.")
    scores, warnings = score_table(bundle, raw_table)
    low, high = np.array([score.interval or (np.nan, np.nan) for score in scores]).round(6).T
    prediction_columns = {
        "probability": np.array([score.probability for score in scores], dtype=float).round(6),
        "prediction": pd.array([score.positive for score in scores], dtype="Int64"),
        "votes": pd.array([score.votes for score in scores], dtype="Int64"),
        "withheld": [score.withheld or "" for score in scores],
        "imputed": ["; ".join(score.imputed) for score in scores],
        "main_inputs": [
            "; ".join(
                f"{contribution.input} ({contribution.effect:+.2f})"
                for contribution in score.contributions
            )
            for score in scores
        ],
        "probability_low": low,
        "probability_high": high,
    }
    if bundle.fitted.predictor.votes is None:
        del prediction_columns["votes"]
    # Columns from a previous prediction are kept under prefixed names.
    table = raw_table.to_dataframe()
    if conflicting_names := [
        name for name in table if normalize_column_name(name) in prediction_columns
    ]:
        prefix = "earlier_"
        while any(prefix + name in table for name in conflicting_names):
            prefix += "earlier_"
        table = table.rename(columns={name: prefix + name for name in conflicting_names})
    return pd.concat([table, pd.DataFrame(prediction_columns)], axis=1), [
        *raw_table.notes,
        *warnings,
    ]
