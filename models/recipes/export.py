"""Conversion of fitted scikit-learn and XGBoost classifiers to bundle learners."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from sklearn.ensemble import AdaBoostClassifier, GradientBoostingClassifier
from sklearn.kernel_approximation import RBFSampler
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from models.bundle.learners import (
    FourierLearner,
    Learner,
    LinearLearner,
    MlpLearner,
    NaiveBayesLearner,
    NearestNeighborsLearner,
    RbfKernelLearner,
    TreeEnsembleLearner,
)

FOURIER_FEATURE_COUNT = 300
# One tree's left children, right children, feature indices, thresholds and leaf values.
TreeArrays = tuple[np.ndarray, ...]


def create_random_forest(seed: int) -> Any:
    """Return XGBoost's random forest, which fits small tables much faster than scikit-learn's."""
    from xgboost import XGBClassifier

    return XGBClassifier(
        n_estimators=1,
        num_parallel_tree=100,
        learning_rate=1,
        subsample=0.632,
        colsample_bynode=0.33,
        max_depth=6,
        min_child_weight=0.4,
        reg_lambda=0.01,
        max_bin=32,
        n_jobs=1,
        random_state=seed,
    )


def create_radial_svm(c: float, seed: int, allow_patient_rows: bool) -> Any:
    """Return an RBF SVM. The exact kernel stores training rows, so the default approximates it."""
    if allow_patient_rows:
        return SVC(C=c)
    sampler = RBFSampler(gamma="scale", n_components=FOURIER_FEATURE_COUNT, random_state=seed)
    return make_pipeline(sampler, SVC(C=c, kernel="linear"))


def fit_learner(model: Any, rows: np.ndarray, events: np.ndarray) -> Learner:
    """Fit `model` and return a learner that ranks rows identically."""
    if not rows.shape[1]:
        return LinearLearner(weights=np.zeros(0))
    if isinstance(model, KNeighborsClassifier):
        return NearestNeighborsLearner(
            rows=rows, events=events, count=min(model.n_neighbors, len(rows))
        )
    model.fit(rows, events.astype(int))
    if isinstance(model, Pipeline):
        sampler, svm = model[0], model[1]
        weights = svm.coef_[0] * np.sqrt(2 / sampler.n_components)
        return FourierLearner(
            frequencies=sampler.random_weights_,
            phases=sampler.random_offset_,
            output=LinearLearner(weights=weights, intercept=svm.intercept_[0]),
        )
    if isinstance(model, SVC) and model.kernel == "rbf":
        gamma = 1 / (rows.shape[1] * rows.var()) if model.gamma == "scale" else model.gamma
        support_vectors, weights = model.support_vectors_, model.dual_coef_[0]
        return RbfKernelLearner(
            rows=support_vectors, weights=weights, gamma=gamma, intercept=model.intercept_[0]
        )
    if isinstance(model, GaussianNB):
        return NaiveBayesLearner(means=model.theta_, variances=model.var_)
    if isinstance(model, MLPClassifier):
        return MlpLearner(
            hidden_weights=model.coefs_[0],
            hidden_intercepts=model.intercepts_[0],
            output=LinearLearner(weights=model.coefs_[1][:, 0], intercept=model.intercepts_[1][0]),
        )
    if hasattr(model, "get_booster"):
        return _concatenate_trees(_export_xgboost_trees(model))
    if hasattr(model, "coef_"):
        return LinearLearner(weights=model.coef_[0], intercept=model.intercept_[0])
    return _concatenate_trees(_export_sklearn_trees(model))


def _export_sklearn_trees(model: Any) -> list[TreeArrays]:
    def convert_trees(
        trees: Sequence[Any], weights: Any, get_leaf_values: Callable[..., Any]
    ) -> list[TreeArrays]:
        weighted_trees = zip(
            (t.tree_ for t in trees), np.broadcast_to(weights, len(trees)), strict=True
        )
        return [
            (
                t.children_left,
                t.children_right,
                t.feature,
                t.threshold,
                w * get_leaf_values(t.value[:, 0]),
            )
            for t, w in weighted_trees
        ]

    if isinstance(model, DecisionTreeClassifier):
        return convert_trees([model], 1.0, lambda class_fractions: class_fractions[:, 1])
    if isinstance(model, GradientBoostingClassifier):
        return convert_trees(
            model.estimators_[:, 0], model.learning_rate, lambda values: values[:, 0]
        )
    if isinstance(model, AdaBoostClassifier):
        weights = model.estimator_weights_[: len(model.estimators_)]
        return convert_trees(model.estimators_, weights / weights.sum(), lambda s: s.argmax(axis=1))
    raise TypeError(f"{type(model).__name__} cannot be converted to a bundle learner")


def _export_xgboost_trees(model: Any) -> list[TreeArrays]:
    booster = json.loads(model.get_booster().save_raw("json"))["learner"]["gradient_booster"]
    trees = []
    for tree in booster["model"]["trees"]:
        # One array has both thresholds and leaf values. XGBoost branches left on value < threshold.
        split_conditions = np.array(tree["split_conditions"], dtype=np.float32)
        index_arrays = (
            np.array(tree[key]) for key in ("left_children", "right_children", "split_indices")
        )
        trees.append(
            (*index_arrays, np.nextafter(split_conditions, np.float32(-np.inf)), split_conditions)
        )
    return trees


def _concatenate_trees(trees: list[TreeArrays]) -> TreeEnsembleLearner:
    sizes = [len(tree[0]) for tree in trees]
    roots = np.cumsum([0, *sizes[:-1]])
    left, right, column, threshold, value = map(np.concatenate, zip(*trees, strict=True))
    is_leaf, offset = left < 0, np.repeat(roots, sizes)
    return TreeEnsembleLearner(
        roots=roots,
        left=np.where(is_leaf, -1, left + offset),
        right=np.where(is_leaf, -1, right + offset),
        column=np.where(is_leaf, 0, column),
        cut=np.where(is_leaf, 0, threshold),
        value=np.where(is_leaf, value, 0),
    )
