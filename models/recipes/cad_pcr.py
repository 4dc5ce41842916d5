"""pCR from texture features: backward logistic regression or a naive Bayes classifier."""

from typing import NamedTuple

import numpy as np
from scipy import special, stats

from models.bundle.formula import DirectFormula
from models.bundle.learners import LinearLearner, NaiveBayesLearner
from models.recipes.base import FitResult, Recipe, TrainingSample, calibrate_formula
from models.recipes.selection import select_uncorrelated, standardize_sample
from models.validation.concordance import compute_concordance
from models.validation.outcome import fit_logistic

MAX_RETAINED_P_VALUE = 0.20
# The initial regression has one feature per this many minority-class patients.
PATIENTS_PER_FEATURE = 4
MAX_FEATURES = 10
INNER_FOLDS = 5
LOGISTIC_LABEL = "Logistic regression"
BAYES_F_SCORE_LABEL = "Bayesian, ranked by F-score"
BAYES_AUC_LABEL = "Bayesian, ranked by AUC"


class PrecomputedColumns(NamedTuple):
    """The standardized values, with the squares and ranks that all folds reuse."""

    rows: np.ndarray
    squares: np.ndarray
    ranks: np.ndarray


class CadPcrRecipe(Recipe):
    default_rounds = 1
    uses_leave_one_out = True
    # Applies above `MAX_LEAVE_ONE_OUT_PATIENTS`, where leave-one-out is too slow.
    outer_fold_count = 10

    def fit_predictor(self, sample: TrainingSample) -> FitResult:
        # Scaling and ranking are unsupervised, so the inner folds share them.
        preprocessor, rows = standardize_sample(sample)
        columns, events = (
            PrecomputedColumns(rows, rows**2, _compute_ranks(rows)),
            sample.outcome.events,
        )
        scores: dict[tuple[str, int], np.ndarray] = {}
        for train_indices, test_indices in sample.create_folds(INNER_FOLDS, self.random_state):
            train_mask = np.zeros(len(rows), dtype=bool)
            train_mask[train_indices] = True
            for key, (selected_indices, learner) in _fit_candidates(
                columns, events, train_mask
            ).items():
                scores.setdefault(key, np.zeros(len(rows)))[test_indices] = learner.compute_scores(
                    rows[np.ix_(test_indices, selected_indices)]
                )
        fitted = _fit_candidates(columns, events, np.ones(len(rows), dtype=bool))
        ranked = sorted(fitted, key=lambda key: -compute_concordance(scores[key], sample.outcome))
        best_by_classifier = {key[0]: key for key in reversed(ranked)}
        alternatives = {}
        for name in (LOGISTIC_LABEL, BAYES_F_SCORE_LABEL, BAYES_AUC_LABEL):
            selected_indices, learner = fitted[best_by_classifier[name]]
            formula = DirectFormula(
                preparation=preprocessor.select_columns(selected_indices), learner=learner
            )
            alternatives[name] = calibrate_formula(
                formula, scores[best_by_classifier[name]], sample
            )
        return FitResult(alternatives[ranked[0][0]], alternatives, {"Classifier": ranked[0][0]})


def _compute_ranks(rows: np.ndarray) -> np.ndarray:
    """Return column-wise ranks. Ties are averaged only in the columns that have them."""
    columns = np.ascontiguousarray(rows.T, dtype=np.float32)
    ranks = np.empty(columns.shape)
    np.put_along_axis(ranks, np.argsort(columns), np.arange(1.0, len(rows) + 1), axis=1)
    has_ties = (np.diff(np.sort(columns)) == 0).any(axis=1)
    ranks[has_ties] = stats.rankdata(columns[has_ties], axis=1)
    return ranks.T


def _fit_candidates(
    columns: PrecomputedColumns, events: np.ndarray, train_mask: np.ndarray
) -> dict[tuple[str, int], tuple[np.ndarray, LinearLearner | NaiveBayesLearner]]:
    """Fit on `train_mask`. Return (column indices, learner) by (classifier, feature count)."""
    rows, squares, ranks = columns
    class_masks = np.array([train_mask & (events == 0), train_mask & (events == 1)], dtype=float)
    class_weights = class_masks / class_masks.sum(axis=1, keepdims=True)
    means = class_weights @ rows
    variances = np.maximum(class_weights @ squares - means**2, 0)
    is_nonconstant = variances.sum(axis=0) + (means[1] - means[0]) ** 2 > 1e-12
    # The variance floor stops a feature that is constant in one class from dominating.
    variances += 0.01
    feature_scores = {
        BAYES_F_SCORE_LABEL: (means[1] - means[0]) ** 2 / variances.sum(axis=0),
        # The difference of the classes' mean ranks orders features as their AUC does.
        BAYES_AUC_LABEL: abs((class_weights[1] - class_weights[0]) @ ranks),
    }
    orders = {
        name: np.argsort(-feature_score, kind="stable")
        for name, feature_score in feature_scores.items()
    }
    orders = {name: order[is_nonconstant[order]] for name, order in orders.items()}
    feature_count = int(
        np.clip(class_masks.sum(axis=1).min() // PATIENTS_PER_FEATURE, 2, MAX_FEATURES)
    )
    top_indices = orders[BAYES_AUC_LABEL][: 10 * feature_count]
    # Collinear features would inflate each other's p-values.
    initial_indices = top_indices[
        select_uncorrelated(rows[np.ix_(train_mask, top_indices)], np.arange(len(top_indices)), 0.9)
    ]
    candidates: dict[tuple[str, int], tuple[np.ndarray, LinearLearner | NaiveBayesLearner]] = {}
    candidates[LOGISTIC_LABEL, 0] = _eliminate_backward(
        rows, events, train_mask, initial_indices[:feature_count]
    )
    for size in range(1, MAX_FEATURES + 1):
        for name, order in orders.items():
            selected_indices = order[:size]
            candidates[name, size] = (
                selected_indices,
                NaiveBayesLearner(
                    means=means[:, selected_indices], variances=variances[:, selected_indices]
                ),
            )
    return candidates


def _eliminate_backward(
    rows: np.ndarray, events: np.ndarray, train_mask: np.ndarray, selected_indices: np.ndarray
) -> tuple[np.ndarray, LinearLearner]:
    """Remove the feature with the largest Wald p-value until none exceeds the limit."""
    while True:
        # Without some penalty, a feature that separates the classes has a p-value near 1.
        fit = fit_logistic(
            rows[np.ix_(train_mask, selected_indices)], events[train_mask], ridge=0.1
        )
        p_values = 2 * special.ndtr(-abs(fit.weights / fit.standard_errors))
        if not len(selected_indices) or p_values.max() <= MAX_RETAINED_P_VALUE:
            return selected_indices, LinearLearner(weights=fit.weights, intercept=fit.intercept)
        selected_indices = np.delete(selected_indices, p_values.argmax())
