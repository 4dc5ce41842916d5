"""Detection of confounding by site or scanner, and discrimination within sites."""

from collections.abc import Sequence

import numpy as np

from models.bundle.card import SiteMetrics
from models.validation.folds import get_first_row_mask
from models.validation.outcome import PatientOutcomes
from models.validation.statistics import compare_concordance, compare_counts
from models.validation.subgroups import compute_subgroup_metrics
from models.validation.summary import HeldOutPredictions

SIGNIFICANCE_LEVEL = 0.05


def analyze_sites(
    predictions: HeldOutPredictions,
    outcome: PatientOutcomes,
    patients: np.ndarray,
    sites: np.ndarray,
    columns: Sequence[str],
    always_stratify: bool,
) -> tuple[SiteMetrics, HeldOutPredictions]:
    """Return the metrics by site, and `predictions`, stratified by site if they are confounded.

    They are if the site predicts the outcome, or if pooling the sites raises the concordance.
    """
    sites = np.where(sites == "", "unknown", sites)
    names, strata = np.unique(sites, return_inverse=True)
    is_counted = get_first_row_mask(patients) & (outcome.weights > 0)
    counts = np.zeros((len(names), 2), dtype=int)
    np.add.at(counts, (strata[is_counted], outcome.labels[is_counted].astype(int)), 1)
    counts = counts[np.ix_(counts.any(axis=1), counts.any(axis=0))]
    p_value = compare_counts(counts)[0] if min(counts.shape) > 1 else 1.0
    stratified = predictions._replace(strata=strata)
    pooled_pairs, within_pairs = predictions.count_pairs(outcome), stratified.count_pairs(outcome)
    gain, _, gain_p_value = compare_concordance(pooled_pairs, within_pairs, patients)
    is_confounded = p_value < SIGNIFICANCE_LEVEL or (
        gain > 0 and gain_p_value < SIGNIFICANCE_LEVEL and bool(within_pairs.comparable.any())
    )
    estimates = {
        "pooled": pooled_pairs.concordance,
        "pooled_interval": pooled_pairs.compute_confidence_interval(patients),
        "within": within_pairs.concordance,
        "within_interval": within_pairs.compute_confidence_interval(patients),
    }
    metrics = SiteMetrics(
        columns=tuple(columns),
        p_value=float(f"{p_value:.3g}"),
        is_confounded=is_confounded,
        is_headline=is_confounded or always_stratify,
        sites=compute_subgroup_metrics(predictions, outcome, patients, sites),
        **{key: np.round(np.array(value), 4).tolist() for key, value in estimates.items()},
    )
    return metrics, stratified if metrics.is_headline else predictions
