"""The default recipe: ridge regression with penalties adapted to univariate correlation.

Inner folds rank a small hyperparameter grid, and the best fits are averaged into one linear score.
The regression is logistic, or Cox for survival.
"""

import numpy as np

from models.bundle.formula import DirectFormula, Formula
from models.recipes.base import (
    FitResult,
    Recipe,
    TrainingSample,
    calibrate_formula,
    compute_held_out_scores,
    create_linear_formula,
)
from models.recipes.export import create_random_forest, fit_learner
from models.recipes.selection import compute_correlations, scale_robustly
from models.validation.concordance import compute_concordance
from models.validation.outcome import PatientOutcomes

INNER_FOLDS = 5
# A feature's prior variance is its absolute correlation with the outcome to one of these powers.
PRIOR_EXPONENTS = (0, 2, 4)
RIDGE_PENALTIES = (0.02, 0.08, 0.3, 1.2)
ENSEMBLE_SIZE = 4
# These bound the fitting time and the number of features that a node must extract.
MAX_COLUMNS = 500
MAX_COMPONENTS = 100
# On tables with few columns, a random forest replaces the linear model if its AUC is higher.
MAX_FOREST_COLUMNS = 50
MIN_FOREST_AUC_GAIN = 0.05


class AutoRecipe(Recipe):
    supports_survival = True

    def fit_predictor(self, sample: TrainingSample) -> FitResult:
        outcome, folds = sample.outcome, sample.create_folds(INNER_FOLDS, self.random_state)
        scores = compute_held_out_scores(sample, folds, _fit_ridge_formulas)
        best_keys = sorted(scores, key=lambda key: -compute_concordance(scores[key], outcome))[
            :ENSEMBLE_SIZE
        ]
        held_out_scores = np.mean([scores[key] for key in best_keys], axis=0)
        preprocessor, rows = scale_robustly(sample)
        weights = _fit_ridge_weights(rows, outcome)
        mean_weights = np.mean([weights[key] for key in best_keys], axis=0)
        formula: Formula = create_linear_formula(
            preprocessor, mean_weights, -rows.mean(axis=0) @ mean_weights
        )
        model_name = "Ridge regression" if outcome.years is None else "Ridge Cox regression"
        if outcome.years is None and len(rows) >= 100 and rows.shape[1] <= MAX_FOREST_COLUMNS:
            forest_scores = compute_held_out_scores(sample, folds, self._fit_forest)["forest"]
            if (
                compute_concordance(forest_scores, outcome)
                > max(compute_concordance(held_out_scores, outcome), 0.6) + MIN_FOREST_AUC_GAIN
            ):
                formula, held_out_scores = self._fit_forest(sample)["forest"], forest_scores
                model_name = "Random forest"
        return FitResult(
            calibrate_formula(formula, held_out_scores, sample), choices={"Model": model_name}
        )

    def _fit_forest(self, sample: TrainingSample) -> dict[str, Formula]:
        preprocessor, rows = scale_robustly(sample)
        trees = fit_learner(create_random_forest(self.random_state), rows, sample.outcome.events)
        return {"forest": DirectFormula(preparation=preprocessor, learner=trees)}


def _fit_ridge_formulas(sample: TrainingSample) -> dict[tuple[int, float], Formula]:
    preprocessor, rows = scale_robustly(sample)
    means = rows.mean(axis=0)
    return {
        key: create_linear_formula(preprocessor, weights, -means @ weights)
        for key, weights in _fit_ridge_weights(rows, sample.outcome).items()
    }


def _fit_ridge_weights(
    rows: np.ndarray, outcome: PatientOutcomes
) -> dict[tuple[int, float], np.ndarray]:
    abs_correlations = abs(compute_correlations(rows, _compute_residuals(outcome)))
    selected_indices = np.argsort(-abs_correlations, kind="stable")[:MAX_COLUMNS]
    selected_indices = selected_indices[abs_correlations[selected_indices] > 1e-9]
    centered, weights_by_setting = (
        rows[:, selected_indices] - rows[:, selected_indices].mean(axis=0),
        {},
    )
    for exponent in PRIOR_EXPONENTS:
        prior = abs_correlations[selected_indices] ** exponent
        scale = np.sqrt(prior / prior.sum()) / centered.std(axis=0)
        basis = _compute_principal_components(centered * scale) * scale[:, None]
        coordinates = centered @ basis
        for ridge in RIDGE_PENALTIES:
            weights_by_setting[exponent, ridge] = np.zeros(rows.shape[1])
            weights_by_setting[exponent, ridge][selected_indices] = (
                basis @ outcome.fit_regression(coordinates, ridge).weights
            )
    return weights_by_setting


def _compute_residuals(outcome: PatientOutcomes) -> np.ndarray:
    """Return the events or, for survival, the martingale residuals of the null model."""
    if outcome.years is None:
        return outcome.events
    _, index, counts = np.unique(outcome.years, return_inverse=True, return_counts=True)
    hazard = np.cumsum(np.bincount(index, outcome.events) / np.cumsum(counts[::-1])[::-1])
    return outcome.events - hazard[index]


def _compute_principal_components(rows: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis of the top components; ridge would shrink the rest to zero."""
    if rows.shape[1] <= min(MAX_COMPONENTS, len(rows)):
        return np.eye(rows.shape[1])
    if rows.shape[1] <= len(rows):
        return np.linalg.eigh(rows.T @ rows)[1][:, -MAX_COMPONENTS:]
    variances, eigenvectors = (
        part[..., -MAX_COMPONENTS:] for part in np.linalg.eigh(rows @ rows.T)
    )
    is_nonzero = variances > 1e-9 * variances[-1]
    return rows.T @ (eigenvectors[:, is_nonzero] / np.sqrt(variances[is_nonzero]))
