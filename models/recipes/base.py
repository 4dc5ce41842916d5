"""The recipe base class, inner cross-validation and calibration."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
import sklearn
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from models.bundle.formula import (
    DirectFormula,
    FeatureMatrix,
    Formula,
    Predictor,
    Preprocessor,
    StackedFormula,
    score_to_probability,
)
from models.bundle.learners import LinearLearner
from models.errors import ModelError
from models.validation.agreement import compute_icc
from models.validation.folds import Split, create_patient_folds
from models.validation.outcome import PatientOutcomes
from models.validation.statistics import find_youden_threshold

# Column names by group name.
ColumnGroups = Mapping[str, Sequence[str]]


class TrainingSample(NamedTuple):
    """The feature values, outcomes and patient IDs that a recipe is fitted on."""

    values: np.ndarray
    names: tuple[str, ...]
    outcome: PatientOutcomes
    patients: np.ndarray
    # Shape (later readers, rows, columns); NaN where a reader has no value.
    repeated_values: np.ndarray | None = None
    # Each row's scanner, if the columns in `harmonized_names` are yet to be harmonized.
    scanners: np.ndarray | None = None
    harmonized_names: frozenset[str] = frozenset()

    @property
    def matrix(self) -> FeatureMatrix:
        return FeatureMatrix.from_array(self.values, self.names)

    def select_rows(self, row_indices: np.ndarray) -> TrainingSample:
        repeats = self.repeated_values
        return self._replace(
            values=self.values[row_indices],
            outcome=self.outcome.select_rows(row_indices),
            patients=self.patients[row_indices],
            repeated_values=None if repeats is None else repeats[:, row_indices],
            scanners=None if self.scanners is None else self.scanners[row_indices],
        )

    def select_columns(self, names: Sequence[str]) -> TrainingSample:
        column_indices_by_name, repeats = self.matrix.column_indices, self.repeated_values
        column_indices = [column_indices_by_name[name] for name in names]
        return self._replace(
            values=self.values[:, column_indices],
            names=tuple(names),
            repeated_values=None if repeats is None else repeats[:, :, column_indices],
        )

    def create_folds(self, fold_count: int, seed: int) -> list[Split]:
        return create_patient_folds(self.outcome.labels, self.patients, fold_count, seed)


@dataclass(frozen=True)
class FitResult:
    predictor: Predictor
    # The alternative models that the recipe is compared with, by name.
    alternatives: dict[str, Predictor] = field(default_factory=dict)
    # Descriptions of the model selection decisions.
    choices: dict[str, str] = field(default_factory=dict)
    # For each voting predictor, the normalized weight of each variable group.
    group_weights: dict[str, dict[str, float]] = field(default_factory=dict)


class Recipe(ClassifierMixin, BaseEstimator):
    """A complete training method, from imputation to calibration and threshold selection.

    `y` is 0 or 1, or for survival two columns: the event and the follow-up in years.
    """

    outer_fold_count: ClassVar[int] = 5
    default_rounds: ClassVar[int] = 3
    uses_leave_one_out: ClassVar[bool] = False
    supports_survival: ClassVar[bool] = False

    def __init__(
        self,
        blocks: ColumnGroups | None = None,
        horizon: float = 5.0,
        random_state: int = 0,
        allow_patient_rows: bool = False,
        icc_threshold: float = 0.75,
    ) -> None:
        self.blocks = blocks
        self.horizon = horizon
        self.random_state = random_state
        self.allow_patient_rows = allow_patient_rows
        self.icc_threshold = icc_threshold

    def fit_predictor(self, sample: TrainingSample) -> FitResult:
        raise NotImplementedError

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fit the recipe. `groups` has the patient IDs that inner folds are grouped by."""
        frame, y = pd.DataFrame(X), np.asarray(y, dtype=float)
        outcome = (
            PatientOutcomes(y)
            if y.ndim == 1
            else PatientOutcomes.from_survival(y[:, 0], y[:, 1], self.horizon)
        )
        if len(y) != len(frame) or set(outcome.events) - {0, 1} or np.ptp(outcome.labels) == 0:
            raise ModelError(
                "y must have one label (0 or 1) per row of X and contain both classes."
            )
        if y.ndim == 2 and not self.supports_survival:
            raise ModelError(f"{type(self).__name__} does not take follow-up times.")
        self.classes_ = np.array([0, 1])
        self.columns_ = tuple(map(str, frame.columns))
        patients = np.arange(len(y)) if groups is None else np.asarray(groups)
        self.fit_result_ = self.fit_sample(
            TrainingSample(frame.to_numpy(float), self.columns_, outcome, patients)
        )
        return self

    def fit_sample(self, sample: TrainingSample) -> FitResult:
        """Exclude the columns that any repeated reading disagrees on, and fit the others."""
        choices = {}
        if (repeats := sample.repeated_values) is not None:
            iccs = np.array([compute_icc(sample.values, values) for values in repeats])
            is_unreliable = (iccs <= self.icc_threshold).any(axis=0)
            choices[f"Left out for ICC ≤ {self.icc_threshold:g}"] = (
                f"{is_unreliable.sum()} of {len(sample.names)} columns"
            )
            reliable_names = list(compress(sample.names, ~is_unreliable))
            sample = sample._replace(repeated_values=None).select_columns(reliable_names)
        if not sample.names:
            scores = np.zeros(len(sample.values))
            predictor = calibrate_formula(create_constant_formula(), scores, sample)
            return FitResult(predictor, choices=choices)
        # On small tables, repeated parameter validation takes longer than fitting.
        with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
            result = self.fit_predictor(sample)
        return replace(result, choices=choices | result.choices)

    def predict_proba(self, X: Any) -> np.ndarray:
        matrix = self._to_matrix(X)
        probability = self.fit_result_.predictor.predict_probability(matrix)
        return np.column_stack([1 - probability, probability])

    def predict(self, X: Any) -> np.ndarray:
        matrix = self._to_matrix(X)
        return self.fit_result_.predictor.predict_labels(matrix).astype(int)

    def get_column_groups(self, sample: TrainingSample) -> dict[str, list[str]]:
        """Return the `blocks` columns in `sample`, or one group if `blocks` is unset."""
        available_names = set(sample.names)
        configured_groups = self.blocks or {"all": sample.names}
        groups = {
            group: [name for name in names if name in available_names]
            for group, names in configured_groups.items()
        }
        return {group: names for group, names in groups.items() if names}

    def _to_matrix(self, X: Any) -> FeatureMatrix:
        check_is_fitted(self)
        if isinstance(X, pd.DataFrame):
            X = X.rename(columns=str)[list(self.columns_)]
        return FeatureMatrix.from_array(np.asarray(X, dtype=float), self.columns_)


def create_constant_formula(score: float = 0.0) -> StackedFormula:
    return StackedFormula(parts=(), learner=LinearLearner(weights=np.zeros(0), intercept=score))


def create_linear_formula(
    preprocessor: Preprocessor, weights: np.ndarray, intercept: float = 0.0
) -> DirectFormula:
    """Return a linear formula that references only the columns with nonzero `weights`."""
    nonzero_indices = np.flatnonzero(weights)
    learner = LinearLearner(weights=weights[nonzero_indices], intercept=intercept)
    return DirectFormula(preparation=preprocessor.select_columns(nonzero_indices), learner=learner)


def compute_held_out_scores(
    sample: TrainingSample,
    folds: Sequence[Split],
    build_formulas: Callable[[TrainingSample], Mapping[Any, Formula]],
) -> dict[Any, np.ndarray]:
    """Return the out-of-fold scores of each formula that `build_formulas` returns."""
    scores: dict[Any, np.ndarray] = {}
    matrix = sample.matrix
    for train_indices, test_indices in folds:
        rows = matrix.select_rows(test_indices)
        for name, formula in build_formulas(sample.select_rows(train_indices)).items():
            scores.setdefault(name, np.zeros(len(sample.values)))[test_indices] = (
                formula.compute_scores(rows)
            )
    return scores


def calibrate_formula(
    formula: Formula, held_out_scores: np.ndarray, sample: TrainingSample
) -> Predictor:
    """Fit the calibration and threshold of `formula` on `held_out_scores`.

    A formula with no inputs predicts the prevalence. One whose held-out scores are inversely
    related to the outcome keeps its ranking, with probabilities close to the prevalence.
    """
    outcome = sample.outcome
    intercept = outcome.fit_regression(np.empty((len(held_out_scores), 0))).intercept
    prevalence = float(score_to_probability(np.array(intercept), outcome.link))
    score_std, score_mean = held_out_scores.std(), held_out_scores.mean()
    if score_std < 1e-9 or not any(leaf.preparation.columns for leaf in formula.iter_leaves()):
        # Every prediction is then the majority class.
        return Predictor(formula=create_constant_formula(intercept), link=outcome.link)
    # If the held-out scores vary much less than the final ones, a steep slope would extrapolate.
    score_std = max(score_std, formula.compute_scores(sample.matrix).std())
    standardized = (held_out_scores - score_mean) / score_std
    # The ridge penalty prevents probabilities of 0 and 1 on a small, separable sample.
    fit = outcome.fit_regression(standardized[:, None], ridge=0.5)
    slope, threshold = 0.01, prevalence
    if fit.weights[0] > slope:
        slope, intercept = float(fit.weights[0]), fit.intercept
        threshold = find_youden_threshold(
            score_to_probability(slope * standardized + intercept, outcome.link), outcome
        )
    calibration = LinearLearner(
        weights=np.array([slope / score_std]), intercept=intercept - slope * score_mean / score_std
    )
    stack = StackedFormula(parts=(formula,), learner=calibration)
    return Predictor(formula=stack, link=outcome.link, threshold=threshold)
