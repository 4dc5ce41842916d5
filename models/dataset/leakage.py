"""Detection, from its values, of a column that is an outcome or follows from one."""

import numpy as np

from models.validation.concordance import compute_concordance
from models.validation.outcome import PatientOutcomes

# The AUC from which a column that Prognode does not know counts as an outcome. Receptor status,
# the strongest known baseline predictor of response, reaches 0.74.
MIN_DISCRETE_LEAKAGE_AUC = 0.75
MIN_CONTINUOUS_LEAKAGE_AUC = 0.9
MIN_FEATURE_LEAKAGE_AUC = 0.995
MAX_DISCRETE_LEVELS = 12
# A level with only one outcome is implied by that outcome if chance explains it less often.
MAX_PURE_LEVEL_PROBABILITY = 1e-4


def follows_outcome(
    values: np.ndarray, is_present: np.ndarray, outcome: PatientOutcomes, is_feature: bool
) -> bool:
    """Return whether `values`, or their absence, agree with `outcome` too well for a predictor."""
    if not is_present.all() and _exceeds_auc(1.0 * is_present, outcome, MIN_DISCRETE_LEAKAGE_AUC):
        return True
    outcome = outcome.select_rows(is_present)
    values = values[is_present]
    _, indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    is_category = values.dtype == object
    if not is_category and len(counts) > MAX_DISCRETE_LEVELS:
        min_auc = MIN_FEATURE_LEAKAGE_AUC if is_feature else MIN_CONTINUOUS_LEAKAGE_AUC
        return _exceeds_auc(values, outcome, min_auc)
    event_rates, prevalence = np.bincount(indices, outcome.labels) / counts, outcome.labels.mean()
    probabilities = np.where(event_rates == 1, prevalence, 1 - prevalence) ** counts
    if (probabilities[event_rates % 1 == 0] < MAX_PURE_LEVEL_PROBABILITY).any():
        return True
    scores = event_rates[indices] if is_category else values
    return _exceeds_auc(scores, outcome, MIN_DISCRETE_LEAKAGE_AUC)


def _exceeds_auc(scores: np.ndarray, outcome: PatientOutcomes, min_auc: float) -> bool:
    # For survival outcomes, a column may duplicate either the event or its time.
    references = [PatientOutcomes(outcome.labels), *([] if outcome.years is None else [outcome])]
    return any(
        abs(compute_concordance(scores, reference) - 0.5) >= min_auc - 0.5
        for reference in references
    )
