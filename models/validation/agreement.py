"""Agreement between repeated readings of the same lesions."""

import numpy as np

MIN_DOUBLE_READINGS = 5


def compute_icc(first_readings: np.ndarray, second_readings: np.ndarray) -> np.ndarray:
    """Return ICC(2,1), absolute agreement, per column; NaN if there are too few paired readings."""
    is_paired = ~np.isnan(first_readings + second_readings)
    pair_count = is_paired.sum(axis=0)

    def compute_moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean = np.where(is_paired, values, 0).sum(axis=0) / pair_count
        return mean, np.where(is_paired, (values - mean) ** 2, 0).sum(axis=0) / (pair_count - 1)

    with np.errstate(divide="ignore", invalid="ignore"):
        subject_mean_square = compute_moments(first_readings + second_readings)[1] / 2
        bias, difference_variance = compute_moments(first_readings - second_readings)
        error_mean_square, rater_mean_square = difference_variance / 2, pair_count * bias**2 / 2
        icc = (subject_mean_square - error_mean_square) / (
            subject_mean_square
            + error_mean_square
            + 2 * (rater_mean_square - error_mean_square) / pair_count
        )
    return np.where(pair_count >= MIN_DOUBLE_READINGS, icc, np.nan)
