"""Cross-validation. A recipe receives only a fold's training rows, which prevents leakage."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from joblib import Parallel, delayed
from sklearn.base import clone
from threadpoolctl import threadpool_limits

from models.bundle.formula import Harmonizer
from models.recipes.base import FitResult, Recipe, TrainingSample
from models.recipes.harmonization import harmonize_sample
from models.validation.folds import Split, create_leave_one_out_folds, create_site_folds
from models.validation.summary import HeldOutPredictions

MAX_LEAVE_ONE_OUT_PATIENTS = 300
# Shorter workloads finish before worker processes would have started.
MIN_PARALLEL_SECONDS = 8

# Called with the completed and total fit counts.
ProgressCallback = Callable[[int, int], None]
# A recipe and a column subset, evaluated on the same folds.
RecipeComparison = tuple[Recipe, Sequence[str]]


@dataclass(frozen=True)
class CrossValidationResult:
    method: str
    # Fitted on all rows, which `final_sample` has after `harmonizer`.
    final_fit: FitResult
    final_sample: TrainingSample
    harmonizer: Harmonizer | None
    predictions: HeldOutPredictions
    alternatives: dict[str, HeldOutPredictions]
    comparisons: dict[str, HeldOutPredictions]
    # Each fold's round index and held-out row indices.
    folds: list[tuple[int, np.ndarray]]
    # The number of folds that used each column, and that made each model selection decision.
    selection_counts: Counter[str] = field(default_factory=Counter)
    choice_counts: Counter[tuple[str, str]] = field(default_factory=Counter)


class _FoldResult(NamedTuple):
    # Probabilities and predicted labels, by model kind and name.
    predictions: dict[tuple[str, str], tuple[np.ndarray, np.ndarray]]
    columns: tuple[str, ...]
    choices: dict[str, str]


def cross_validate(
    recipe: Recipe,
    sample: TrainingSample,
    rounds: int = 1,
    comparisons: Mapping[str, RecipeComparison] | None = None,
    jobs: int = -1,
    on_progress: ProgressCallback = lambda done, total: None,
    sites: np.ndarray | None = None,
) -> CrossValidationResult:
    """Cross-validate `recipe`. The result depends on its seed and is independent of `jobs`.

    With `sites`, there is one round, in which each fold is one site.
    """
    patient_count = len(np.unique(sample.patients))
    use_leave_one_out = recipe.uses_leave_one_out and patient_count <= MAX_LEAVE_ONE_OUT_PATIENTS
    if sites is None:
        splits = [
            (round_index, split)
            for round_index in range(rounds)
            for split in _create_splits(
                recipe, sample, use_leave_one_out, recipe.random_state + round_index
            )
        ]
        method = "leave-one-out" if use_leave_one_out else f"{len(splits) // rounds}-fold"
    else:
        site_folds = create_site_folds(sample.outcome.labels, sample.patients, sites)
        splits, rounds, method = [(0, split) for split in site_folds], 1, "leave-one-site-out"
    final_sample, harmonizer = harmonize_sample(sample)
    on_progress(0, len(splits) + 1)
    start_time = time.process_time()
    with threadpool_limits(1):
        final_fit = recipe.fit_sample(final_sample)
    if (time.process_time() - start_time) * len(splits) < MIN_PARALLEL_SECONDS:
        jobs = 1
    on_progress(1, len(splits) + 1)

    shape = (rounds, len(sample.values))
    # Pairs are compared within a fold, unless a fold is one patient or one site.
    groups = np.zeros(shape, dtype=int)
    predictions: dict[tuple[str, str], HeldOutPredictions] = defaultdict(
        lambda: HeldOutPredictions(np.zeros(shape), np.zeros(shape, dtype=bool), groups)
    )
    selection_counts: Counter[str] = Counter()
    choice_counts: Counter[tuple[str, str]] = Counter()
    fold_counts: Counter[tuple[str, str]] = Counter()
    tasks = (
        delayed(_evaluate_fold)(recipe, sample, split, comparisons or {}) for _, split in splits
    )
    for fold_index, result in enumerate(Parallel(jobs, return_as="generator")(tasks)):
        round_index, (_, test_indices) = splits[fold_index]
        groups[round_index, test_indices] = (
            0 if use_leave_one_out or sites is not None else fold_index
        )
        for key, (probability, positive) in result.predictions.items():
            predictions[key].probability[round_index, test_indices] = probability
            predictions[key].positive[round_index, test_indices] = positive
        fold_counts.update(result.predictions.keys())
        selection_counts.update(result.columns)
        choice_counts.update(result.choices.items())
        on_progress(fold_index + 2, len(splits) + 1)

    method += " cross-validation"
    # The ICC filter can leave a fold without the columns of an alternative.
    complete_predictions = {
        key: value for key, value in predictions.items() if fold_counts[key] == len(splits)
    }
    return CrossValidationResult(
        method=method if rounds == 1 else f"{rounds} × {method}",
        final_fit=final_fit,
        final_sample=final_sample,
        harmonizer=harmonizer,
        predictions=predictions["model", ""],
        alternatives={
            name: value
            for (kind, name), value in complete_predictions.items()
            if kind == "alternative"
        },
        comparisons={
            name: value for (kind, name), value in predictions.items() if kind == "comparison"
        },
        folds=[(round_index, test_indices) for round_index, (_, test_indices) in splits],
        selection_counts=selection_counts,
        choice_counts=choice_counts,
    )


def _create_splits(
    recipe: Recipe, sample: TrainingSample, use_leave_one_out: bool, seed: int
) -> list[Split]:
    if use_leave_one_out:
        return create_leave_one_out_folds(sample.outcome.labels, sample.patients, seed)
    return sample.create_folds(recipe.outer_fold_count, seed)


def _evaluate_fold(
    recipe: Recipe,
    sample: TrainingSample,
    split: Split,
    comparisons: Mapping[str, RecipeComparison],
) -> _FoldResult:
    sample = harmonize_sample(sample, split[0])[0]
    train_sample, test_matrix = sample.select_rows(split[0]), sample.matrix.select_rows(split[1])
    with threadpool_limits(1):
        fit_result = clone(recipe).fit_sample(train_sample)
        predictors = {("model", ""): fit_result.predictor}
        predictors |= {
            ("alternative", name): alternative
            for name, alternative in fit_result.alternatives.items()
        }
        for name, (comparison_recipe, columns) in comparisons.items():
            predictors["comparison", name] = (
                clone(comparison_recipe).fit_sample(train_sample.select_columns(columns)).predictor
            )
    predictions = {
        key: (p.predict_probability(test_matrix), p.predict_labels(test_matrix))
        for key, p in predictors.items()
    }
    return _FoldResult(predictions, fit_result.predictor.columns, fit_result.choices)
