"""Axillary node status: filters, SMOTE and information gain, then an RBF SVM."""

from collections.abc import Iterable

import numpy as np
from imblearn.over_sampling import SMOTE
from scipy import special

from models.bundle.formula import DirectFormula, Formula, Predictor, Preprocessor
from models.bundle.learners import LinearLearner
from models.recipes.base import (
    FitResult,
    Recipe,
    TrainingSample,
    calibrate_formula,
    compute_held_out_scores,
    create_constant_formula,
)
from models.recipes.export import create_radial_svm, fit_learner
from models.recipes.selection import impute_means, scale_values, select_uncorrelated
from models.validation.concordance import compute_concordance

MIN_VARIANCE = 0.01
CORRELATION_THRESHOLD = 0.8
MIN_GAIN_BITS = 0.15
# The paper's value is first, so it is selected on a tie.
SVM_C = (10.0, 1.0)
INNER_FOLDS = 5


class NodesRecipe(Recipe):
    outer_fold_count = 10

    def fit_predictor(self, sample: TrainingSample) -> FitResult:
        # These filters are unsupervised, so the inner folds share them.
        values, means = impute_means(sample)
        preprocessor, rows = scale_values(
            sample, values, means, values.min(axis=0), np.ptp(values, axis=0)
        )
        selected_indices = select_uncorrelated(
            rows, np.flatnonzero(rows.var(axis=0) > MIN_VARIANCE), CORRELATION_THRESHOLD
        )
        preprocessor = preprocessor.select_columns(selected_indices)
        sample = sample.select_columns(preprocessor.columns)
        folds = sample.create_folds(INNER_FOLDS, self.random_state)
        scores = compute_held_out_scores(
            sample, folds, lambda fold_sample: self._fit_formulas(fold_sample, preprocessor, SVM_C)
        )
        c = max(SVM_C, key=lambda c: compute_concordance(scores[c], sample.outcome))
        predictor = calibrate_formula(
            self._fit_formulas(sample, preprocessor, [c])[c], scores[c], sample
        )
        alternatives = {
            "0R: the commoner outcome": calibrate_formula(
                create_constant_formula(), scores[c], sample
            ),
            "1R: the best single cut-off": _fit_one_rule(
                preprocessor, rows[:, selected_indices], sample.outcome.events
            ),
        }
        return FitResult(predictor, alternatives, {"SVM": f"C = {c:g}"})

    def _fit_formulas(
        self, sample: TrainingSample, preprocessor: Preprocessor, penalties: Iterable[float]
    ) -> dict[float, Formula]:
        rows, events = (
            preprocessor.transform_matrix(sample.matrix),
            sample.outcome.events.astype(int),
        )
        neighbor_count = min(5, np.bincount(events).min() - 1)
        if rows.shape[1] and neighbor_count:
            smote = SMOTE(k_neighbors=neighbor_count, random_state=self.random_state)
            rows, events = smote.fit_resample(rows, events)
        selected_indices = np.flatnonzero(compute_information_gain(rows, events) >= MIN_GAIN_BITS)
        return {
            c: DirectFormula(
                preparation=preprocessor.select_columns(selected_indices),
                learner=fit_learner(
                    create_radial_svm(c, self.random_state, self.allow_patient_rows),
                    rows[:, selected_indices],
                    events,
                ),
            )
            for c in penalties
        }


def _enumerate_splits(
    rows: np.ndarray, events: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the sorted values, cumulative event counts and valid split positions per column."""
    columns = np.ascontiguousarray(rows.T)
    order = np.argsort(columns, axis=1)
    sorted_values = np.take_along_axis(columns, order, axis=1)
    return (
        sorted_values,
        np.cumsum(events.astype(np.int32)[order], axis=1)[:, :-1],
        np.diff(sorted_values) > 0,
    )


def compute_information_gain(rows: np.ndarray, events: np.ndarray) -> np.ndarray:
    """Return each column's best information gain in bits; 0 if it fails the Fayyad–Irani test."""
    row_count, event_count = len(rows), int(events.sum())
    _, cumulative_events, is_valid_split = _enumerate_splits(rows, events)
    left_sizes = np.arange(1, row_count)
    # n rows with k events have f(n) − f(k) − f(n − k) bits of entropy, where f(x) = x log₂ x.
    xlogx = special.xlogy(np.arange(row_count + 1), np.arange(row_count + 1)) / np.log(2)

    def compute_entropy_bits(size: np.ndarray | int, k: np.ndarray | int) -> np.ndarray:
        return xlogx[size] - xlogx[k] - xlogx[size - k]

    conditional_entropy = np.where(
        is_valid_split,
        compute_entropy_bits(left_sizes, cumulative_events)
        + compute_entropy_bits(row_count - left_sizes, event_count - cumulative_events),
        np.inf,
    )
    best_splits = conditional_entropy.argmin(axis=1)
    size, k = left_sizes[best_splits], cumulative_events[np.arange(len(best_splits)), best_splits]
    entropy = compute_entropy_bits(row_count, event_count) / row_count
    gain = entropy - conditional_entropy.min(axis=1) / row_count
    child_entropy = compute_entropy_bits(size, k) / size + compute_entropy_bits(
        row_count - size, event_count - k
    ) / (row_count - size)
    mdl_threshold = (
        np.log2(row_count - 1) + np.log2(7) - 2 * entropy + 2 * child_entropy
    ) / row_count
    return np.where(gain > mdl_threshold, gain, 0)


def _fit_one_rule(preprocessor: Preprocessor, rows: np.ndarray, events: np.ndarray) -> Predictor:
    """Fit the 1R classifier: the single feature and threshold with the fewest errors."""
    if not rows.shape[1]:
        return Predictor(formula=create_constant_formula(events.mean() - 0.5))
    sorted_values, cumulative_events, is_valid_split = _enumerate_splits(rows, events)
    # The error count if rows above the split are predicted positive, minus half the row count.
    excess_errors = (
        2 * cumulative_events - np.arange(1, len(rows)) + (events == 0).sum() - len(rows) / 2
    )
    column, split_index = np.unravel_index(
        np.where(is_valid_split, abs(excess_errors), -1).argmax(), excess_errors.shape
    )
    sign = -1.0 if excess_errors[column, split_index] > 0 else 1.0
    learner = LinearLearner(
        weights=np.array([sign]),
        intercept=-sign * sorted_values[column, split_index : split_index + 2].mean(),
    )
    return Predictor(
        formula=DirectFormula(
            preparation=preprocessor.select_columns(np.array([column])), learner=learner
        )
    )
