"""Validation metrics within subgroups of patients."""

import numpy as np

from models.bundle.card import SubgroupMetrics
from models.validation.concordance import compute_wilson_interval
from models.validation.outcome import PatientOutcomes
from models.validation.summary import HeldOutPredictions, count_events

MIN_SUBGROUP_CLASS_SIZE = 3


def compute_subgroup_metrics(
    predictions: HeldOutPredictions,
    outcome: PatientOutcomes,
    patients: np.ndarray,
    subgroups: np.ndarray,
) -> tuple[SubgroupMetrics, ...]:
    """Return the metrics of each name in `subgroups`, which is "" for a row in none."""
    # A fold has too few rows of one subgroup for within-fold comparison, so pool the folds.
    pooled = predictions.pool_folds()
    results = []
    for name in sorted(set(subgroups) - {""}):
        rows = subgroups == name
        subgroup_outcome, subgroup_patients = outcome.select_rows(rows), patients[rows]
        class_sizes = count_events(subgroup_outcome, subgroup_patients)
        if not sum(class_sizes):
            continue
        base_rate = subgroup_outcome.prevalence
        fields = {
            "base_rate": base_rate,
            "base_rate_interval": compute_wilson_interval(base_rate, sum(class_sizes)),
        }
        pairs = pooled.select_rows(rows).count_pairs(subgroup_outcome)
        if min(class_sizes) >= MIN_SUBGROUP_CLASS_SIZE and pairs.comparable.any():
            fields["concordance"] = pairs.concordance
            fields["concordance_interval"] = pairs.compute_confidence_interval(subgroup_patients)
        results.append(
            SubgroupMetrics(
                name=name,
                patients=len(set(subgroup_patients)),
                events=class_sizes[0],
                metric_name=outcome.metric_name,
                **{key: np.round(np.array(value), 4).tolist() for key, value in fields.items()},
            )
        )
    return tuple(results)
