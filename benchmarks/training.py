"""Training benchmarks.

`search` compares one outer fold of `shrinkage` with the same search as a Pipeline in GridSearchCV.
`growth` measures how each recipe and `predict` scale to ten times the patients.

python -m benchmarks.training [search] [growth]
"""

import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.feature_selection import f_classif
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.measure import measure_prognode, print_ratio, print_speedup, time_call
from benchmarks.training_accuracy import create_recipe, generate_sample
from models.bundle.card import TargetSpec
from models.dataset import TrainingRequest
from models.recipes import selection, shrinkage
from models.recipes.catalog import RECIPE_NAMES
from models.tables import write_table
from models.training import train_model
from models.validation.concordance import compute_concordance
from models.validation.folds import Split, create_patient_folds

SIGNAL_SHIFT = 0.7
GROWTH_PATIENTS, GROWTH_COLUMNS = (199, 1990), 400


def create_folds(events: np.ndarray, fold_count: int) -> list[Split]:
    return create_patient_folds(events, np.arange(len(events)), fold_count, seed=0)


class ReferenceFeatureSelector(TransformerMixin, BaseEstimator):
    """ANOVA, LASSO and correlation pruning, implemented with scikit-learn components."""

    def fit(self, X: np.ndarray, y: np.ndarray) -> Self:
        f_values, p_values = f_classif(X, y)
        selected_indices = np.argsort(-f_values)[: selection.MAX_SCREENED_FEATURES]
        selected_indices = selected_indices[p_values[selected_indices] < 0.05]
        # LogisticRegressionCV seeds each fit differently, which can change the selected penalty.
        lasso = GridSearchCV(
            selection.create_lasso_model(),
            {"C": selection.LASSO_C},
            cv=create_folds(y, shrinkage.LASSO_FOLDS),
            scoring="neg_log_loss",
        )
        selected_indices = selected_indices[
            lasso.fit(X[:, selected_indices], y).best_estimator_.coef_[0] != 0
        ]
        is_correlated = (
            abs(np.atleast_2d(np.corrcoef(X[:, selected_indices].T)))
            >= shrinkage.CORRELATION_THRESHOLD
        )
        uncorrelated_indices: list[int] = []
        for column in range(len(selected_indices)):
            if not is_correlated[column, uncorrelated_indices].any():
                uncorrelated_indices.append(column)
        self.selected_indices_ = selected_indices[uncorrelated_indices]
        return self

    def transform(self, X: np.ndarray) -> np.ndarray:
        return X[:, self.selected_indices_]


def fit_reference_search(rows: np.ndarray, events: np.ndarray) -> GridSearchCV:
    steps = [
        ("scale", StandardScaler()),
        ("select", ReferenceFeatureSelector()),
        ("model", LogisticRegression()),
    ]
    search = GridSearchCV(
        Pipeline(steps),
        {"model": list(shrinkage.create_classifier_grid(0).values())},
        scoring="roc_auc",
        cv=create_folds(events, shrinkage.INNER_FOLDS),
        refit=lambda results: int(results["mean_test_score"].round(9).argmax()),
        n_jobs=-1,
    )
    return search.fit(rows, events)


def benchmark_search() -> None:
    sample, recipe = generate_sample(0, SIGNAL_SHIFT), shrinkage.ShrinkageRecipe()
    train, test = map(sample.select_rows, sample.create_folds(recipe.outer_fold_count, 0)[0])
    recipe_seconds, fit_result = time_call(partial(recipe.fit_sample, train))
    with warnings.catch_warnings(action="ignore"):
        reference_seconds, search = time_call(
            partial(fit_reference_search, train.values, train.outcome.events)
        )
    np.testing.assert_allclose(
        compute_concordance(fit_result.predictor.predict_probability(test.matrix), test.outcome),
        search.score(test.values, test.outcome.events),
        atol=1e-9,
    )
    row_count, column_count = train.values.shape
    title = f"One fit of `shrinkage`, {row_count} × {column_count:,}"
    print_speedup(title, recipe_seconds, "`GridSearchCV`", reference_seconds)


def benchmark_growth() -> None:
    samples = [
        generate_sample(0, SIGNAL_SHIFT, patient_count, GROWTH_COLUMNS)
        for patient_count in GROWTH_PATIENTS
    ]
    for name in RECIPE_NAMES:
        recipe = create_recipe(name, samples[0])
        # Warm up: import time in the first fit would understate the scaling ratio.
        recipe.fit_sample(generate_sample(0, SIGNAL_SHIFT, 40, 12))
        _report_scaling(
            f"One fit of `{name}`", [partial(recipe.fit_sample, sample) for sample in samples]
        )
    with tempfile.TemporaryDirectory() as temporary_directory:
        tables = [Path(temporary_directory) / name for name in ("usual.csv", "large.csv")]
        for sample, path in zip(samples, tables, strict=True):
            frame = pd.DataFrame(sample.values, columns=list(sample.names))
            write_table(frame.assign(pcr=sample.outcome.events), path)
        bundle = Path(temporary_directory) / "bundle"
        train_model(
            TrainingRequest(tables[0], "auto", TargetSpec(column="pcr"), rounds=1)
        ).bundle.save(bundle)
        output_path = Path(temporary_directory) / "out.csv"
        runs = [
            partial(measure_prognode, "predict", bundle, table_path, "--out", output_path)
            for table_path in tables
        ]
        _report_scaling("`predict` with an `auto` model", runs)


def _report_scaling(label: str, runs: list[Any]) -> None:
    small_seconds, large_seconds = (time_call(run)[0] for run in runs)
    small_count, large_count = GROWTH_PATIENTS
    print_ratio(
        f"{label}, {large_count:,} × {GROWTH_COLUMNS:,}",
        large_seconds,
        f"{small_count} rows",
        small_seconds,
    )


def main(*names: str) -> None:
    for benchmark in (benchmark_search, benchmark_growth):
        if not names or benchmark.__name__.removeprefix("benchmark_") in names:
            benchmark()


if __name__ == "__main__":
    main(*sys.argv[1:])
