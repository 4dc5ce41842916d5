"""Rectal response: LASSO, random forest and SVM per column group, stacked by a final SVM."""

from collections.abc import Sequence

import numpy as np
from sklearn.svm import SVC

from models.bundle.formula import DirectFormula, Formula, StackedFormula
from models.bundle.learners import LinearLearner
from models.errors import ModelError
from models.recipes.base import (
    FitResult,
    Recipe,
    TrainingSample,
    calibrate_formula,
    compute_held_out_scores,
    create_linear_formula,
)
from models.recipes.export import create_random_forest, fit_learner
from models.recipes.selection import (
    MAX_SCREENED_FEATURES,
    compute_correlations,
    fit_lasso_cv,
    standardize_sample,
)
from models.validation.folds import Split

INNER_FOLDS = 5


class RectalRecipe(Recipe):
    def fit_predictor(self, sample: TrainingSample) -> FitResult:
        column_groups = self.get_column_groups(sample)
        if len(column_groups) > 2:
            raise ModelError(
                f"The rectal recipe joins two groups of columns, not {len(column_groups)}."
            )
        folds = sample.create_folds(INNER_FOLDS, self.random_state)
        models: dict[str, tuple[Formula, np.ndarray]] = {}
        for group_name, names in column_groups.items():
            group_sample = sample.select_columns(names)
            scores = compute_held_out_scores(group_sample, folds, self._fit_formulas)
            base_models = {
                f"{group_name}: {name}": (formula, scores[name])
                for name, formula in self._fit_formulas(group_sample).items()
            }
            models |= base_models | {
                f"{group_name}: SVM": _fit_stacked_svm(list(base_models.values()), sample, folds)
            }
        if len(column_groups) == 2:
            models["Both: SVM"] = _fit_stacked_svm(
                [models[f"{group_name}: SVM"] for group_name in column_groups], sample, folds
            )
        alternatives = {name: calibrate_formula(*model, sample) for name, model in models.items()}
        return FitResult(list(alternatives.values())[-1], alternatives)

    def _fit_formulas(self, sample: TrainingSample) -> dict[str, Formula]:
        events = sample.outcome.events
        preprocessor, rows = standardize_sample(sample)
        selected_indices = np.argsort(-abs(compute_correlations(rows, events)), kind="stable")[
            :MAX_SCREENED_FEATURES
        ]
        weights, intercept = fit_lasso_cv(
            rows[:, selected_indices], sample, INNER_FOLDS, self.random_state
        )
        score = create_linear_formula(
            preprocessor.select_columns(selected_indices), weights, intercept
        )
        trees = fit_learner(
            create_random_forest(self.random_state), rows[:, selected_indices[weights != 0]], events
        )
        return {
            "LASSO score": score,
            "random forest": DirectFormula(preparation=score.preparation, learner=trees),
        }


def _fit_stacked_svm(
    parts: Sequence[tuple[Formula, np.ndarray]], sample: TrainingSample, folds: Sequence[Split]
) -> tuple[Formula, np.ndarray]:
    """Fit an SVM on the held-out scores of `parts`. Return it with its own held-out scores."""
    scores, events = (
        np.column_stack([held_out_scores for _, held_out_scores in parts]),
        sample.outcome.events,
    )
    held_out_scores = np.zeros(len(scores))
    for train_indices, test_indices in folds:
        held_out_scores[test_indices] = _fit_svm(
            scores[train_indices], events[train_indices]
        ).compute_scores(scores[test_indices])
    learner = _fit_svm(scores, events)
    # A part with zero weight would only add inputs that a node must supply.
    used = np.flatnonzero(learner.weights).tolist()
    pruned_learner = LinearLearner(weights=learner.weights[used], intercept=learner.intercept)
    return StackedFormula(
        parts=tuple(parts[index][0] for index in used), learner=pruned_learner
    ), held_out_scores


def _fit_svm(scores: np.ndarray, events: np.ndarray) -> LinearLearner:
    """Fit a linear SVM on the `scores` that correlate positively with `events`."""
    weights, intercept = np.zeros(scores.shape[1]), 0.0
    used = compute_correlations(scores, events) > 0
    if used.any():
        score_means, score_stds = scores[:, used].mean(axis=0), scores[:, used].std(axis=0)
        model = SVC(kernel="linear", C=0.1, class_weight="balanced")
        model.fit((scores[:, used] - score_means) / score_stds, events)
        weights[used] = model.coef_[0] / score_stds
        intercept = model.intercept_[0] - weights[used] @ score_means
    return LinearLearner(weights=weights, intercept=intercept)
