"""Held-out predictions and the validation metrics of a model card."""

from typing import NamedTuple

import numpy as np

from models.bundle.card import ValidationMetrics
from models.bundle.formula import Link
from models.validation.concordance import PairCounts, count_pairs_within_folds
from models.validation.outcome import PatientOutcomes
from models.validation.statistics import ConfusionMatrix


class HeldOutPredictions(NamedTuple):
    """Predictions as arrays of shape (validation rounds, table rows)."""

    probability: np.ndarray
    positive: np.ndarray
    # Rows are compared only within a group: the rows scored by the same fitted model.
    groups: np.ndarray
    # One integer per row. If set, rows are also compared only within a stratum.
    strata: np.ndarray | None = None

    @classmethod
    def from_single_round(cls, probability: np.ndarray, positive: np.ndarray) -> HeldOutPredictions:
        return cls(probability[None], positive[None], np.zeros((1, len(positive)), dtype=int))

    def select_rows(self, row_indices: np.ndarray) -> HeldOutPredictions:
        strata = None if self.strata is None else self.strata[row_indices]
        probability, positive, groups = (array[:, row_indices] for array in self[:3])
        return HeldOutPredictions(probability, positive, groups, strata)

    def pool_folds(self) -> HeldOutPredictions:
        return self._replace(groups=np.zeros_like(self.groups))

    def count_pairs(self, outcome: PatientOutcomes) -> PairCounts:
        groups = self.groups
        if self.strata is not None:
            groups = groups * (self.strata.max() + 1) + self.strata
        return count_pairs_within_folds(self.probability, outcome, groups)

    def compute_confusion_matrix(
        self, outcome: PatientOutcomes, patients: np.ndarray | None = None
    ) -> ConfusionMatrix:
        return ConfusionMatrix.from_predictions(self.positive.mean(axis=0), outcome, patients)


def probability_to_score(probability: np.ndarray, link: Link) -> np.ndarray:
    """Apply `link`; the inverse of `score_to_probability`."""
    clipped = np.clip(probability, 1e-12, 1 - 1e-12)
    return np.log(clipped / (1 - clipped)) if link == "logit" else np.log(-np.log1p(-clipped))


def count_events(outcome: PatientOutcomes, patients: np.ndarray) -> tuple[int, int]:
    """Count the patients with an event by the horizon, and those known to be event-free."""
    event_patients = set(patients[outcome.labels > 0])
    return len(event_patients), len(set(patients[outcome.weights > 0]) - event_patients)


def compute_validation_metrics(
    predictions: HeldOutPredictions,
    outcome: PatientOutcomes,
    patients: np.ndarray,
    method: str,
    withheld_fraction: float | None,
) -> ValidationMetrics:
    pairs, rates = (
        predictions.count_pairs(outcome),
        predictions.compute_confusion_matrix(outcome).compute_rates(),
    )
    mean_probability = predictions.probability.mean(axis=0)
    squared_errors = ((predictions.probability - outcome.labels) ** 2).mean(axis=0)
    score = probability_to_score(mean_probability, outcome.link)
    metric_name = "auc" if outcome.years is None else "c_index"
    metrics = {
        metric_name: pairs.concordance,
        "brier": np.average(squared_errors, weights=outcome.weights),
        "mean_predicted": mean_probability.mean(),
        "observed": outcome.prevalence,
        "withheld": withheld_fraction,
    } | {name: rate[0] for name in ("sensitivity", "specificity") if (rate := rates[name])}
    if score.std() > 0.05:
        metrics["calibration_slope"] = outcome.fit_regression(score[:, None], ridge=0.01).weights[0]
    return ValidationMetrics.model_validate(
        {name: round(float(value), 4) for name, value in metrics.items() if value is not None}
        | {
            f"{metric_name}_interval": [
                round(bound, 4) for bound in pairs.compute_confidence_interval(patients)
            ]
        }
        | {"method": method, "patients": len(set(patients))}
        | {"events": len(set(patients[outcome.events > 0]))}
    )
