"""Progression: a multiple-kernel SVM with one kernel per variable group, and two voters."""

from typing import NamedTuple

import numpy as np
from sklearn.svm import LinearSVC

from models.bundle.formula import DirectFormula, Predictor, StackedFormula
from models.bundle.learners import LinearLearner, VotingLearner
from models.recipes.base import (
    FitResult,
    Recipe,
    TrainingSample,
    calibrate_formula,
    compute_held_out_scores,
    create_linear_formula,
)
from models.recipes.selection import scale_robustly
from models.validation.concordance import compute_concordance
from models.validation.outcome import PatientOutcomes

INNER_FOLDS = 3
SEARCH_RESTARTS = 10
SEARCH_STEPS = 10
# This many patients suffice to estimate the few kernel weights.
SEARCH_SAMPLE_SIZE = 1000
SVM_C = 0.1


class GroupKernels(NamedTuple):
    """Each group's linear kernel as coordinates, so a weighted sum of kernels is a scaling."""

    coordinates: np.ndarray
    # The group index of each coordinate, and each group's projection from columns to coordinates.
    group_indices: np.ndarray
    bases: list[np.ndarray]

    @classmethod
    def from_groups(cls, groups: list[np.ndarray]) -> GroupKernels:
        bases = []
        for rows in groups:
            # A group with more columns than rows has the same kernel in fewer coordinates.
            is_wide = rows.shape[1] > len(rows)
            basis = np.linalg.qr(rows.T)[0] if is_wide else np.eye(rows.shape[1])
            bases.append(basis / np.sqrt(rows.shape[1]))
        coordinates = np.hstack([rows @ basis for rows, basis in zip(groups, bases, strict=True)])
        group_indices = np.repeat(np.arange(len(bases)), [basis.shape[1] for basis in bases])
        return cls(coordinates, group_indices, bases)

    def scale_coordinates(self, weights: np.ndarray) -> np.ndarray:
        return self.coordinates * np.sqrt(weights)[self.group_indices]


class PrognosisRecipe(Recipe):
    supports_survival = True

    def fit_predictor(self, sample: TrainingSample) -> FitResult:
        column_groups = self.get_column_groups(sample)
        sample = sample.select_columns([name for names in column_groups.values() for name in names])
        group_boundaries = np.cumsum([len(names) for names in column_groups.values()])[:-1]
        kernel_weights = dict(
            zip(
                ("First predictor", "Second predictor"),
                self._search_kernel_weights(sample, group_boundaries),
                strict=True,
            )
        )

        def build_formulas(subsample: TrainingSample) -> dict[str, DirectFormula]:
            preprocessor, rows = scale_robustly(subsample)
            kernels, formulas = GroupKernels.from_groups(np.hsplit(rows, group_boundaries)), {}
            for name, weights in kernel_weights.items():
                coefficients, intercept = _fit_svm(
                    kernels.scale_coordinates(weights), *_build_weighted_labels(subsample.outcome)
                )
                coefficients = coefficients * np.sqrt(weights)[kernels.group_indices]
                columns = [
                    basis @ coefficients[kernels.group_indices == index]
                    for index, basis in enumerate(kernels.bases)
                ]
                formulas[name] = create_linear_formula(
                    preprocessor, np.concatenate(columns), intercept
                )
            return formulas

        scores = compute_held_out_scores(
            sample, sample.create_folds(INNER_FOLDS, self.random_state + 1), build_formulas
        )
        formulas = build_formulas(sample)
        parts = tuple(formulas.values())
        summed_formula = StackedFormula(parts=parts, learner=LinearLearner(weights=np.ones(2)))
        predictor = calibrate_formula(summed_formula, np.sum(list(scores.values()), axis=0), sample)
        alternatives = {
            name: calibrate_formula(formula, scores[name], sample).model_copy(
                update={"votes": StackedFormula(parts=(formula,), learner=VotingLearner())}
            )
            for name, formula in formulas.items()
        }
        votes = StackedFormula(parts=parts, learner=VotingLearner())
        alternatives["Votes: 0, 1 or 2"] = Predictor(formula=votes, votes=votes)
        group_weights = {
            name: dict(zip(column_groups, (weights / weights.sum()).tolist(), strict=True))
            for name, weights in kernel_weights.items()
        }
        return FitResult(
            predictor.model_copy(update={"votes": votes}), alternatives, group_weights=group_weights
        )

    def _search_kernel_weights(
        self, sample: TrainingSample, group_boundaries: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the best weights of a random search, and the most dissimilar of the next four."""
        rng = np.random.default_rng(self.random_state)
        if len(sample.values) > 2 * SEARCH_SAMPLE_SIZE:
            subsample_indices = sample.create_folds(
                len(sample.values) // SEARCH_SAMPLE_SIZE, self.random_state
            )[0][1]
            sample = sample.select_rows(subsample_indices)
        kernels = GroupKernels.from_groups(np.hsplit(scale_robustly(sample)[1], group_boundaries))
        folds = [
            (
                train_indices,
                test_indices,
                _build_weighted_labels(sample.outcome.select_rows(train_indices)),
            )
            for train_indices, test_indices in sample.create_folds(INNER_FOLDS, self.random_state)
        ]
        uncensored_outcome = PatientOutcomes(sample.outcome.labels).select_rows(
            is_uncensored := sample.outcome.weights > 0
        )

        def evaluate_weights(weights: np.ndarray) -> float:
            rows, scores = kernels.scale_coordinates(weights), np.zeros(len(sample.values))
            for train_indices, test_indices, targets in folds:
                coefficients, intercept = _fit_svm(rows[train_indices], *targets)
                scores[test_indices] = rows[test_indices] @ coefficients + intercept
            return compute_concordance(scores[is_uncensored], uncensored_outcome)

        runs = []
        for _ in range(SEARCH_RESTARTS):
            weights = rng.uniform(0.1, 1, len(group_boundaries) + 1)
            best_auc = evaluate_weights(weights)
            for _ in range(SEARCH_STEPS):
                trial_weights = weights * np.exp(rng.normal(0, 0.7, len(weights)))
                if (trial_auc := evaluate_weights(trial_weights)) > best_auc:
                    best_auc, weights = trial_auc, trial_weights
            runs.append((best_auc, weights))
        best_weights, *other_weights = [
            weights for _, weights in sorted(runs, key=lambda run: -run[0])[:5]
        ]
        return best_weights, max(
            other_weights, key=lambda w: abs(w / w.sum() - best_weights / best_weights.sum()).sum()
        )


def _build_weighted_labels(outcome: PatientOutcomes) -> tuple[np.ndarray, np.ndarray]:
    """Return the labels and class-balanced sample weights. Censored rows have weight 0."""
    labels, weights = outcome.labels.astype(int), outcome.weights
    totals = np.maximum(np.bincount(labels, weights, 2), 1e-9)
    return labels, weights * np.count_nonzero(weights) / (2 * totals[labels])


def _fit_svm(rows: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, float]:
    is_uncensored = weights > 0
    if np.ptp(labels[is_uncensored]) == 0:
        return np.zeros(rows.shape[1]), 0.0
    model = LinearSVC(C=SVM_C, dual=False, tol=1e-3)
    model.fit(rows[is_uncensored], labels[is_uncensored], sample_weight=weights[is_uncensored])
    return model.coef_[0], float(model.intercept_[0])
