"""The sampling variance of a fitted model's scores, from which intervals are computed."""

import numpy as np
from sklearn.base import clone
from threadpoolctl import threadpool_limits

from models.bundle.card import ScoreUncertainty
from models.recipes.base import Recipe, TrainingSample
from models.validation.outcome import PatientOutcomes
from models.validation.summary import count_events, probability_to_score

HALF_SAMPLE_ROUNDS = 3


def estimate_refit_variance(recipe: Recipe, sample: TrainingSample) -> float:
    """Return the mean variance of a score between training sets of the size of `sample`.

    Models fitted on disjoint halves are independent, and each has twice the required variance.
    """
    squared_differences = []
    with threadpool_limits(1):
        for round_index in range(HALF_SAMPLE_ROUNDS):
            first, second = (
                clone(recipe)
                .fit_sample(sample.select_rows(indices))
                .predictor.formula.compute_scores(sample.matrix)
                for indices, _ in sample.create_folds(2, recipe.random_state + round_index)
            )
            squared_differences.append((first - second) ** 2)
    return float(np.mean(squared_differences)) / 4


def estimate_uncertainty(
    probability: np.ndarray, outcome: PatientOutcomes, patients: np.ndarray, refit_variance: float
) -> ScoreUncertainty:
    """Add the variance of a calibration intercept and slope, which stratified halves conceal."""
    event_count, non_event_count = count_events(outcome, patients)
    intercept_variance = 1 / event_count + (1 / non_event_count if outcome.years is None else 0)
    scores = probability_to_score(probability, outcome.link)
    return ScoreUncertainty(
        variance=round(refit_variance + intercept_variance, 6),
        slope_variance=round(intercept_variance / max(float(scores.var()), 1e-6), 6),
        center=round(float(scores.mean()), 6),
    )
