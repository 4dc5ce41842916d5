"""AUC and Harrell's C-index, with confidence intervals clustered by patient."""

from typing import NamedTuple

import numpy as np

from models.bundle.card import Z_95, Interval
from models.validation.outcome import PatientOutcomes

MAX_BATCH_PAIRS = 4_000_000


class PairCounts(NamedTuple):
    """The number of concordant and comparable pairs that each row is in."""

    concordant: np.ndarray
    comparable: np.ndarray

    @property
    def concordance(self) -> float:
        total = self.comparable.sum()
        return float(self.concordant.sum() / total) if total else 0.5

    def compute_influence(self, patients: np.ndarray) -> np.ndarray:
        """Return each patient's influence value. The sum of squares is DeLong's variance."""
        # Each pair is counted once for each of its two rows.
        row_influence = (
            2
            * (self.concordant - self.concordance * self.comparable)
            / max(self.comparable.sum(), 1)
        )
        return np.bincount(np.unique(patients, return_inverse=True)[1], row_influence)

    def compute_standard_error(self, patients: np.ndarray) -> float:
        return float(np.linalg.norm(self.compute_influence(patients)))

    def compute_confidence_interval(self, patients: np.ndarray) -> Interval:
        proportion = self.concordance
        if not self.comparable.any():
            return 0.0, 1.0
        if not 0 < proportion < 1:
            # The variance is zero, so use a Wilson interval on the size of the smaller class.
            sample_size = self.comparable.sum() / 2 / self.comparable.max()
            return compute_wilson_interval(
                proportion, sample_size * len(set(patients)) / len(patients)
            )
        odds_factor = np.exp(
            Z_95 * self.compute_standard_error(patients) / (proportion * (1 - proportion))
        )
        low, high = (
            proportion / (1 - proportion) * factor for factor in (1 / odds_factor, odds_factor)
        )
        return float(low / (1 + low)), float(high / (1 + high))


def compute_wilson_interval(proportion: float, sample_size: float) -> Interval:
    midpoint = proportion + Z_95**2 / (2 * sample_size)
    half_width = Z_95 * np.sqrt(
        proportion * (1 - proportion) / sample_size + (Z_95 / (2 * sample_size)) ** 2
    )
    scale = 1 + Z_95**2 / sample_size
    return max(0.0, float((midpoint - half_width) / scale)), min(
        1.0, float((midpoint + half_width) / scale)
    )


def count_pairs(scores: np.ndarray, outcome: PatientOutcomes) -> PairCounts:
    """Count the pairs in which one row is known to have had the event first."""
    # Round, so that predictions that differ only by floating-point error are tied.
    scores = np.round(scores, 9)
    concordant, comparable = np.zeros(len(scores)), np.zeros(len(scores))
    events = outcome.events > 0
    if outcome.years is None:
        for class_mask, sign in ((events, 1), (~events, -1)):
            other_scores, class_scores = (
                np.sort(sign * scores[~class_mask]),
                sign * scores[class_mask],
            )
            concordant[class_mask] = (
                other_scores.searchsorted(class_scores)
                + other_scores.searchsorted(class_scores, "right")
            ) / 2
            comparable[class_mask] = len(other_scores)
        return PairCounts(concordant, comparable)
    years, event_indices = outcome.years, np.flatnonzero(events)
    for batch in np.array_split(
        event_indices, 1 + len(event_indices) * len(scores) // MAX_BATCH_PAIRS
    ):
        time, score = years[batch, None], scores[batch, None]
        is_later = (years > time) | ((years == time) & ~events)
        for totals, pairs, weight in (
            (comparable, is_later, 1),
            (concordant, is_later & (score > scores), 1),
            (concordant, is_later & (score == scores), 0.5),
        ):
            totals[batch] += weight * np.count_nonzero(pairs, axis=1)
            totals += weight * np.count_nonzero(pairs, axis=0)
    return PairCounts(concordant, comparable)


def compute_concordance(scores: np.ndarray, outcome: PatientOutcomes) -> float:
    return count_pairs(scores, outcome).concordance


def count_pairs_within_folds(
    scores: np.ndarray, outcome: PatientOutcomes, folds: np.ndarray
) -> PairCounts:
    """Count pairs within each of `folds`, summed over rounds (the first axis)."""
    concordant, comparable = np.zeros(scores.shape[1]), np.zeros(scores.shape[1])
    for round_scores, round_folds in zip(scores, folds, strict=True):
        for fold in np.unique(round_folds[round_folds >= 0]):
            rows = np.flatnonzero(round_folds == fold)
            pairs = count_pairs(round_scores[rows], outcome.select_rows(rows))
            concordant[rows] += pairs.concordant
            comparable[rows] += pairs.comparable
    return PairCounts(concordant, comparable)
