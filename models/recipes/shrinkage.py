"""Tumor shrinkage pattern: ANOVA, LASSO and pruning, then the best of twelve classifiers."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import AdaBoostClassifier, GradientBoostingClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from models.bundle.formula import DirectFormula, Formula
from models.recipes.base import (
    FitResult,
    Recipe,
    TrainingSample,
    calibrate_formula,
    compute_held_out_scores,
)
from models.recipes.export import create_radial_svm, create_random_forest, fit_learner
from models.recipes.selection import (
    fit_lasso_cv,
    select_by_anova,
    select_uncorrelated,
    standardize_sample,
)
from models.validation.concordance import compute_concordance

INNER_FOLDS = 5
LASSO_FOLDS = 10
CORRELATION_THRESHOLD = 0.85

# A classifier name and a description of its hyperparameters.
ClassifierKey = tuple[str, str]


def create_classifier_grid(seed: int, allow_patient_rows: bool = False) -> dict[ClassifierKey, Any]:
    """Return the candidate classifiers, simplest first, because the first is selected on a tie."""
    from xgboost import XGBClassifier

    grid: dict[ClassifierKey, Any] = {}
    for c in (0.01, 0.1, 1, 10):
        grid["Logistic regression", f"C = {c}"] = LogisticRegression(C=c, solver="newton-cholesky")
    for shrinkage in (0.1, 0.5):
        model = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=shrinkage)
        grid["Linear discriminant analysis", f"shrinkage = {shrinkage}"] = model
    for c in (0.01, 0.1, 1):
        grid["SVM, linear kernel", f"C = {c}"] = SVC(kernel="linear", C=c)
    grid["Gaussian naive Bayes", ""] = GaussianNB(var_smoothing=1e-3)
    for c in (0.3, 1, 10):
        grid["SVM, radial kernel", f"C = {c}"] = create_radial_svm(c, seed, allow_patient_rows)
    grid["MLP neural network", "16 units"] = MLPClassifier(
        (16,), solver="lbfgs", alpha=1.0, max_iter=50, random_state=seed
    )
    grid["Random forest", "100 trees"] = create_random_forest(seed)
    grid["Gradient boosting", "40 trees"] = GradientBoostingClassifier(
        n_estimators=40, max_depth=2, max_features="sqrt", learning_rate=0.15, random_state=seed
    )
    grid["XGBoost", "40 trees"] = XGBClassifier(
        n_estimators=40, max_depth=2, learning_rate=0.15, max_bin=32, n_jobs=1, random_state=seed
    )
    grid["AdaBoost", "25 stumps"] = AdaBoostClassifier(n_estimators=25, random_state=seed)
    for neighbor_count in (5, 9, 15) if allow_patient_rows else ():
        grid["K neighbours", f"k = {neighbor_count}"] = KNeighborsClassifier(neighbor_count)
    for depth in (2, 4):
        grid["Decision tree", f"depth {depth}"] = DecisionTreeClassifier(
            max_depth=depth, min_samples_leaf=3, random_state=seed
        )
    return grid


class ShrinkageRecipe(Recipe):
    outer_fold_count = 6

    def fit_predictor(self, sample: TrainingSample) -> FitResult:
        grid = create_classifier_grid(self.random_state, self.allow_patient_rows)
        folds = sample.create_folds(INNER_FOLDS, self.random_state)
        scores = compute_held_out_scores(
            sample, folds, lambda rows: self._fit_formulas(rows, grid, grid)
        )
        mean_aucs = {
            candidate: round(
                np.mean(
                    [
                        compute_concordance(
                            held_out_scores[test_indices], sample.outcome.select_rows(test_indices)
                        )
                        for _, test_indices in folds
                    ]
                ),
                9,
            )
            for candidate, held_out_scores in scores.items()
        }
        ranked = sorted(mean_aucs, key=lambda candidate: -mean_aucs[candidate])
        best_by_classifier = {candidate[0]: candidate for candidate in reversed(ranked)}
        formulas = self._fit_formulas(sample, grid, best_by_classifier.values())
        alternatives = {
            name: calibrate_formula(
                formulas[best_by_classifier[name]], scores[best_by_classifier[name]], sample
            )
            for name, _ in grid
        }
        name, setting = ranked[0]
        return FitResult(
            alternatives[name],
            alternatives,
            {"Classifier": f"{name} ({setting})".removesuffix(" ()")},
        )

    def _fit_formulas(
        self,
        sample: TrainingSample,
        grid: dict[ClassifierKey, Any],
        candidates: Iterable[ClassifierKey],
    ) -> dict[ClassifierKey, Formula]:
        """Select features once, and fit each of `candidates` on them."""
        events = sample.outcome.events
        preprocessor, rows = standardize_sample(sample)
        selected_indices = select_by_anova(rows, events)
        selected_indices = selected_indices[
            fit_lasso_cv(rows[:, selected_indices], sample, LASSO_FOLDS, self.random_state)[0] != 0
        ]
        selected_indices = select_uncorrelated(rows, selected_indices, CORRELATION_THRESHOLD)
        preprocessor, rows = (
            preprocessor.select_columns(selected_indices),
            rows[:, selected_indices],
        )
        with warnings.catch_warnings():
            # The MLP's low `max_iter` is intentional.
            warnings.simplefilter("ignore", ConvergenceWarning)
            return {
                candidate: DirectFormula(
                    preparation=preprocessor, learner=fit_learner(grid[candidate], rows, events)
                )
                for candidate in candidates
            }
