"""A fitted model as data: preprocessing, learners and calibration.

Validation scores held-out patients with these same objects, so the stored model is the validated
model.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field

from models.bundle.card import BundleSchema
from models.bundle.learners import FloatArray, Learner, NearestNeighborsLearner, RbfKernelLearner


class FeatureMatrix(NamedTuple):
    """A 2D array with named columns. Missing values are NaN."""

    values: np.ndarray
    column_indices: Mapping[str, int]

    @classmethod
    def from_array(cls, values: np.ndarray, names: Sequence[str]) -> FeatureMatrix:
        return cls(values, {name: index for index, name in enumerate(names)})

    def select_columns(self, names: Sequence[str]) -> np.ndarray:
        return self.values[:, [self.column_indices[name] for name in names]]

    def select_rows(self, row_indices: np.ndarray | slice) -> FeatureMatrix:
        return FeatureMatrix(self.values[row_indices], self.column_indices)


class Preprocessor(BundleSchema):
    """Imputes, centers and scales columns. `soften` compresses the tails with arcsinh."""

    columns: tuple[str, ...]
    fill: FloatArray
    centre: FloatArray
    scale: FloatArray
    soften: bool = False

    def transform_matrix(self, matrix: FeatureMatrix) -> np.ndarray:
        values = matrix.select_columns(self.columns)
        scaled = (np.where(np.isnan(values), self.fill, values) - self.centre) / self.scale
        return np.arcsinh(scaled) if self.soften else scaled

    def select_columns(self, column_indices: np.ndarray) -> Preprocessor:
        return Preprocessor(
            columns=tuple(self.columns[index] for index in column_indices),
            fill=self.fill[column_indices],
            centre=self.centre[column_indices],
            scale=self.scale[column_indices],
            soften=self.soften,
        )


class Harmonizer(BundleSchema):
    """Each scanner's affine correction of `columns`. The arrays have one row per scanner."""

    columns: tuple[str, ...]
    scanners: tuple[str, ...]
    scale: FloatArray
    offset: FloatArray

    def transform_matrix(self, matrix: FeatureMatrix, scanners: Sequence[str]) -> FeatureMatrix:
        """Correct the rows of `matrix`. A row of an unknown scanner is unchanged."""
        values, row_scanners = matrix.values.copy(), np.asarray(scanners, dtype=object)
        column_indices = np.array([matrix.column_indices[name] for name in self.columns], dtype=int)
        for scanner, scale, offset in zip(self.scanners, self.scale, self.offset, strict=True):
            cells = np.ix_(row_scanners == scanner, column_indices)
            values[cells] = values[cells] * scale + offset
        return FeatureMatrix(values, matrix.column_indices)

    def select_columns(self, names: Collection[str]) -> Harmonizer:
        indices = [index for index, name in enumerate(self.columns) if name in names]
        return Harmonizer(
            columns=tuple(self.columns[index] for index in indices),
            scanners=self.scanners,
            scale=self.scale[:, indices],
            offset=self.offset[:, indices],
        )


class DirectFormula(BundleSchema):
    """A learner applied to preprocessed input columns."""

    kind: Literal["direct"] = "direct"
    preparation: Preprocessor
    learner: Learner

    def compute_scores(self, matrix: FeatureMatrix) -> np.ndarray:
        return self.learner.compute_scores(self.preparation.transform_matrix(matrix))

    def iter_leaves(self) -> Iterator[DirectFormula]:
        yield self


class StackedFormula(BundleSchema):
    """A learner applied to the scores of the formulas in `parts`."""

    kind: Literal["stack"] = "stack"
    parts: tuple[Formula, ...]
    learner: Learner

    def compute_scores(self, matrix: FeatureMatrix) -> np.ndarray:
        scores = np.array([part.compute_scores(matrix) for part in self.parts])
        return self.learner.compute_scores(scores.reshape(len(self.parts), len(matrix.values)).T)

    def iter_leaves(self) -> Iterator[DirectFormula]:
        for part in self.parts:
            yield from part.iter_leaves()


Formula = Annotated[DirectFormula | StackedFormula, Field(discriminator="kind")]
Link = Literal["logit", "cloglog"]


def score_to_probability(score: np.ndarray, link: Link) -> np.ndarray:
    """Apply the inverse `link` to log odds or to the log cumulative hazard at the horizon."""
    odds = np.exp(np.clip(score, -30, 30))
    return odds / (1 + odds) if link == "logit" else -np.expm1(-odds)


class Predictor(BundleSchema):
    formula: Formula
    link: Link = "logit"
    threshold: float = 0.5
    # If set, a positive prediction requires a positive vote from every part.
    votes: StackedFormula | None = None

    def predict_probability(self, matrix: FeatureMatrix) -> np.ndarray:
        return score_to_probability(self.formula.compute_scores(matrix), self.link)

    def predict_labels(self, matrix: FeatureMatrix) -> np.ndarray:
        if self.votes is not None:
            return self.votes.compute_scores(matrix) == len(self.votes.parts)
        return self.predict_probability(matrix) >= self.threshold

    @property
    def columns(self) -> tuple[str, ...]:
        leaves = (*self.formula.iter_leaves(), *(self.votes.iter_leaves() if self.votes else ()))
        return tuple(dict.fromkeys(name for leaf in leaves for name in leaf.preparation.columns))

    @property
    def holds_training_rows(self) -> bool:
        learners = (leaf.learner for leaf in self.formula.iter_leaves())
        return any(
            isinstance(learner, RbfKernelLearner | NearestNeighborsLearner) for learner in learners
        )
