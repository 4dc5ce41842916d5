"""Fitted learners as numeric arrays, so that a library upgrade cannot change a bundle.

Each maps rows of inputs to a score that increases with the probability of the outcome. The fields
and their semantics are the storage format: add new kinds, and never change existing ones.
"""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, PlainSerializer, PlainValidator

from models.bundle.card import BundleSchema


def _to_finite_array(values: Any) -> np.ndarray:
    array = np.asarray(values, dtype=float)
    if not np.isfinite(array).all():
        raise ValueError("array contains a non-finite value")
    return array


_LIST_SERIALIZER = PlainSerializer(lambda array: array.tolist())
FloatArray = Annotated[np.ndarray, PlainValidator(_to_finite_array), _LIST_SERIALIZER]
IndexArray = Annotated[
    np.ndarray, PlainValidator(lambda v: np.asarray(v, dtype=np.intp)), _LIST_SERIALIZER
]
MAX_TREE_DEPTH = 500


def compute_squared_distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.maximum((a * a).sum(axis=1)[:, None] + (b * b).sum(axis=1) - 2 * a @ b.T, 0)


class LinearLearner(BundleSchema):
    kind: Literal["linear"] = "linear"
    weights: FloatArray
    intercept: float = 0.0

    def compute_scores(self, rows: np.ndarray) -> np.ndarray:
        return rows @ self.weights + self.intercept


class VotingLearner(BundleSchema):
    """Scores a row as its count of positive inputs."""

    kind: Literal["votes"] = "votes"

    def compute_scores(self, rows: np.ndarray) -> np.ndarray:
        return (rows > 0).sum(axis=1).astype(float)


class RbfKernelLearner(BundleSchema):
    kind: Literal["radial-kernel"] = "radial-kernel"
    rows: FloatArray
    weights: FloatArray
    gamma: float
    intercept: float

    def compute_scores(self, rows: np.ndarray) -> np.ndarray:
        kernel = np.exp(-self.gamma * compute_squared_distances(rows, self.rows))
        return kernel @ self.weights + self.intercept


class FourierLearner(BundleSchema):
    """An RBF kernel machine on random Fourier features, which stores no training row."""

    kind: Literal["fourier"] = "fourier"
    frequencies: FloatArray
    phases: FloatArray
    output: LinearLearner

    def compute_scores(self, rows: np.ndarray) -> np.ndarray:
        return self.output.compute_scores(np.cos(rows @ self.frequencies + self.phases))


class NearestNeighborsLearner(BundleSchema):
    """Scores a row as the event fraction among its `count` nearest training rows."""

    kind: Literal["neighbours"] = "neighbours"
    rows: FloatArray
    events: FloatArray
    count: int

    def compute_scores(self, rows: np.ndarray) -> np.ndarray:
        order = np.argsort(
            compute_squared_distances(rows, self.rows).round(9), axis=1, kind="stable"
        )
        return self.events[order[:, : self.count]].mean(axis=1)


class NaiveBayesLearner(BundleSchema):
    """The log-likelihood ratio of two Gaussians: row 0 without the event, row 1 with it."""

    kind: Literal["naive-bayes"] = "naive-bayes"
    means: FloatArray
    variances: FloatArray

    def compute_log_likelihood_ratios(self, rows: np.ndarray) -> np.ndarray:
        negative_deviance, positive_deviance = (
            (rows - mean) ** 2 / variance + np.log(variance)
            for mean, variance in zip(self.means, self.variances, strict=True)
        )
        return (negative_deviance - positive_deviance) / 2

    def compute_scores(self, rows: np.ndarray) -> np.ndarray:
        # Without arcsinh, a single outlier would dominate the calibration.
        return np.arcsinh(self.compute_log_likelihood_ratios(rows).sum(axis=1))


class MlpLearner(BundleSchema):
    """A multilayer perceptron with one hidden ReLU layer."""

    kind: Literal["network"] = "network"
    hidden_weights: FloatArray
    hidden_intercepts: FloatArray
    output: LinearLearner

    def compute_scores(self, rows: np.ndarray) -> np.ndarray:
        return self.output.compute_scores(
            np.maximum(rows @ self.hidden_weights + self.hidden_intercepts, 0)
        )


class TreeEnsembleLearner(BundleSchema):
    """Sums the leaf values. A value <= `cut` selects `left`, which is -1 for a leaf."""

    kind: Literal["trees"] = "trees"
    roots: IndexArray
    left: IndexArray
    right: IndexArray
    column: IndexArray
    cut: FloatArray
    value: FloatArray
    intercept: float = 0.0

    def compute_scores(self, rows: np.ndarray) -> np.ndarray:
        # Trees are fitted on float32 values.
        rows = rows.astype(np.float32)
        nodes = np.tile(self.roots, len(rows))
        active_indices = np.arange(len(nodes))
        for _ in range(MAX_TREE_DEPTH):
            active_indices = active_indices[self.left[nodes[active_indices]] >= 0]
            if not len(active_indices):
                break
            current_nodes = nodes[active_indices]
            goes_left = (
                rows[active_indices // len(self.roots), self.column[current_nodes]]
                <= self.cut[current_nodes]
            )
            nodes[active_indices] = np.where(
                goes_left, self.left[current_nodes], self.right[current_nodes]
            )
        return self.value[nodes].reshape(len(rows), len(self.roots)).sum(axis=1) + self.intercept


Learner = Annotated[
    LinearLearner
    | VotingLearner
    | RbfKernelLearner
    | FourierLearner
    | NearestNeighborsLearner
    | NaiveBayesLearner
    | MlpLearner
    | TreeEnsembleLearner,
    Field(discriminator="kind"),
]
