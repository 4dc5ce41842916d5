"""Classification metrics, curves and hypothesis tests."""

import math
import warnings
from typing import NamedTuple

import numpy as np
from scipy import stats

from models.bundle.card import Z_95, Interval
from models.validation.concordance import PairCounts, compute_wilson_interval
from models.validation.outcome import PatientOutcomes

# The indices of each rate's numerator and denominator among TP, FP, FN and TN.
_CELLS_BY_RATE = {
    "sensitivity": ([0], [0, 2]),
    "specificity": ([3], [1, 3]),
    "positive predictive value": ([0], [0, 1]),
    "negative predictive value": ([3], [2, 3]),
    "accuracy": ([0, 3], [0, 1, 2, 3]),
}


class ConfusionMatrix(NamedTuple):
    true_positive: float
    false_positive: float
    false_negative: float
    true_negative: float
    # If set, each row's share of the four cells and its patient index, to cluster the intervals.
    row_cells: np.ndarray | None = None
    patient_indices: np.ndarray | None = None

    @classmethod
    def from_predictions(
        cls, positive: np.ndarray, outcome: PatientOutcomes, patients: np.ndarray | None = None
    ) -> ConfusionMatrix:
        """Build the matrix. `positive` may be the fraction of rounds with a positive prediction."""
        weights, labels = outcome.weights, outcome.labels
        # Normalize to the number of rows with a known outcome, the sample size of the intervals.
        weights = weights * np.count_nonzero(weights) / weights.sum()
        predictions = np.asarray(positive, dtype=float)
        cells = np.array(
            [
                weights * prediction * actual
                for prediction in (predictions, 1 - predictions)
                for actual in (labels, 1 - labels)
            ]
        )
        tp, fp, fn, tn = cells.sum(axis=1).tolist()
        if patients is None:
            return cls(tp, fp, fn, tn)
        return cls(tp, fp, fn, tn, cells, np.unique(patients, return_inverse=True)[1])

    def compute_rates(self) -> dict[str, tuple[float, Interval] | None]:
        """Return each rate with its Wilson interval, or None if its denominator is zero."""
        return {
            name: (estimate[0], compute_wilson_interval(*estimate))
            if (estimate := self._estimate_rate(name))
            else None
            for name in _CELLS_BY_RATE
        }

    def compute_likelihood_ratios(self) -> dict[str, tuple[float, Interval] | None]:
        sensitivity, event_count = self._estimate_rate("sensitivity") or (np.nan, 1)
        specificity, non_event_count = self._estimate_rate("specificity") or (np.nan, 1)

        def compute_ratio(
            event_rate: float, non_event_rate: float
        ) -> tuple[float, Interval] | None:
            if not (event_rate > 1e-9 and non_event_rate > 1e-9):
                return None
            variance = (1 / event_rate - 1) / event_count + (
                1 / non_event_rate - 1
            ) / non_event_count
            value, factor = (
                event_rate / non_event_rate,
                math.exp(Z_95 * math.sqrt(max(variance, 0))),
            )
            return value, (value / factor, value * factor)

        return {
            "positive likelihood ratio": compute_ratio(sensitivity, 1 - specificity),
            "negative likelihood ratio": compute_ratio(1 - sensitivity, specificity),
        }

    def _estimate_rate(self, name: str) -> tuple[float, float] | None:
        """Return rate `name` and its effective sample size: rows over the design effect."""
        correct_cells, counted_cells = _CELLS_BY_RATE[name]
        counts = np.array(self[:4])
        if (total := float(counts[counted_cells].sum())) <= 1e-9:
            return None
        rate = float(counts[correct_cells].sum()) / total
        if self.row_cells is None or self.patient_indices is None:
            return rate, total
        row_totals = self.row_cells[counted_cells].sum(axis=0)
        residuals = self.row_cells[correct_cells].sum(axis=0) - rate * row_totals
        if residuals @ residuals < 1e-12:
            # A rate of 0 or 1 has no variance, so assume that a patient's rows agree.
            residuals = row_totals
        clustered = np.bincount(self.patient_indices, residuals)
        return rate, total / max(1.0, float(clustered @ clustered / (residuals @ residuals)))


def compute_roc_curve(
    scores: np.ndarray, outcome: PatientOutcomes
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the false and true positive rates at each distinct score, and those scores."""
    thresholds, index = np.unique(np.round(scores, 9), return_inverse=True)
    weights, labels = outcome.weights, outcome.labels
    false_positive_rate, true_positive_rate = (
        np.cumsum(np.bincount(index, weights * y)[::-1]) for y in (1 - labels, labels)
    )
    return (
        false_positive_rate / max(false_positive_rate[-1], 1e-12),
        true_positive_rate / max(true_positive_rate[-1], 1e-12),
        thresholds[::-1],
    )


def find_youden_threshold(scores: np.ndarray, outcome: PatientOutcomes) -> float:
    """Return the threshold that maximizes Youden's index, midway between two `scores`."""
    false_positive_rate, true_positive_rate, thresholds = compute_roc_curve(scores, outcome)
    best_index = int(np.argmax(true_positive_rate - false_positive_rate))
    return float(thresholds[best_index : best_index + 2].mean())


def compute_net_benefit(
    probability: np.ndarray, outcome: PatientOutcomes, thresholds: np.ndarray
) -> np.ndarray:
    weights, labels = outcome.weights / outcome.weights.sum(), outcome.labels
    is_positive = probability >= thresholds[:, None]
    threshold_odds = thresholds / (1 - thresholds)
    return is_positive @ (weights * labels) - threshold_odds * (
        is_positive @ (weights * (1 - labels))
    )


def compare_counts(table: np.ndarray) -> tuple[float, str]:
    """Return the p-value and test name for a contingency `table` of level by outcome."""
    expected = stats.contingency.expected_freq(table)
    if table.shape == (2, 2) and expected.min() < 5:
        return float(stats.fisher_exact(table).pvalue), "Fisher's exact"
    if (expected < 5).mean() > 0.2:
        method = stats.MonteCarloMethod(n_resamples=9999, rng=np.random.default_rng(0))
        return float(stats.fisher_exact(table, method=method).pvalue), "Fisher's exact, simulated"
    return float(stats.chi2_contingency(table, correction=False).pvalue), "Pearson's χ²"


def compare_numbers(a: np.ndarray, b: np.ndarray) -> tuple[float, str]:
    """Apply Welch's t-test if both samples pass Shapiro–Wilk, otherwise Mann–Whitney."""
    if all(len(x) >= 8 and np.ptp(x) > 0 and stats.shapiro(x[:5000]).pvalue > 0.05 for x in (a, b)):
        return float(stats.ttest_ind(a, b, equal_var=False).pvalue), "t-test"
    return float(stats.mannwhitneyu(a, b).pvalue), "Mann–Whitney"


def run_corrected_t_test(differences: np.ndarray, held_out_ratio: float) -> float:
    """Return Nadeau and Bengio's p-value for paired `differences` from overlapping folds."""
    variance = (1 / len(differences) + held_out_ratio) * differences.var(ddof=1)
    if variance < 1e-18:
        return float(abs(differences.mean()) < 1e-12)
    return float(2 * stats.t.sf(abs(differences.mean()) / np.sqrt(variance), len(differences) - 1))


def compare_concordance(
    a: PairCounts, b: PairCounts, patients: np.ndarray
) -> tuple[float, Interval, float]:
    """Return the difference of two paired AUCs, its confidence interval and its p-value."""
    difference = a.concordance - b.concordance
    standard_error = float(
        np.linalg.norm(a.compute_influence(patients) - b.compute_influence(patients))
    )
    p_value = (
        float(2 * stats.norm.sf(abs(difference) / standard_error))
        if standard_error > 1e-12
        else 1.0
    )
    return (
        difference,
        (difference - Z_95 * standard_error, difference + Z_95 * standard_error),
        p_value,
    )


def estimate_survival(outcome: PatientOutcomes, times: np.ndarray) -> np.ndarray:
    """Return three rows: the Kaplan–Meier estimate at `times`, and its 95% log-log bounds."""
    curve = stats.ecdf(_to_censored_data(outcome)).sf
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        interval = curve.confidence_interval(method="log-log")
    values = np.array([part.evaluate(times) for part in (curve, interval.low, interval.high)])
    # The bounds are undefined where the estimate is 0 or 1.
    return np.where(np.isnan(values), values[0], values)


def compute_logrank_p_value(first: PatientOutcomes, second: PatientOutcomes) -> float:
    """Return the two-sided p value, or 1 when the statistic has no variance."""
    with np.errstate(invalid="ignore"):
        result = stats.logrank(_to_censored_data(first), _to_censored_data(second))
    return float(np.nan_to_num(result.pvalue, nan=1))


def _to_censored_data(outcome: PatientOutcomes) -> stats.CensoredData:
    return stats.CensoredData.right_censored(outcome.years, outcome.events == 0)
