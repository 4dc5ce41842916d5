"""Parametric ComBat (Johnson, Li and Rabinovic 2007), as one affine correction per scanner.

It reads no outcome, so a recipe's inner folds can share it.
"""

import numpy as np

from models.bundle.formula import FeatureMatrix, Harmonizer
from models.recipes.base import TrainingSample

MAX_ITERATIONS = 100
CONVERGENCE_TOLERANCE = 1e-8


def harmonize_sample(
    sample: TrainingSample, train_indices: np.ndarray | slice = slice(None)
) -> tuple[TrainingSample, Harmonizer | None]:
    """Fit ComBat on `train_indices` and apply it to all rows, if `sample` has scanners.

    A scanner with no training row is aligned to the others by its own rows.
    """
    if (scanners := sample.scanners) is None:
        return sample, None
    names = tuple(name for name in sample.names if name in sample.harmonized_names)
    values = sample.matrix.select_columns(names)
    training_values, training_scanners = values[train_indices], scanners[train_indices]
    batches = {name: training_values[training_scanners == name] for name in sorted(set(scanners))}
    grand_mean = _compute_mean(training_values)
    residuals = np.vstack([batch - _compute_mean(batch) for batch in batches.values()])
    pooled_std = np.sqrt(_compute_mean(residuals**2))
    is_varying = pooled_std > 1e-10 * abs(grand_mean)
    scales, offsets = np.ones((2, len(batches), len(names)))
    for index, (name, batch) in enumerate(batches.items()):
        batch = batch if len(batch) else values[scanners == name]
        # A column that is constant within each scanner only loses the scanner's mean.
        location = _compute_mean(batch - grand_mean)
        shift, variance = _estimate_batch_effect(
            (batch - grand_mean)[:, is_varying] / pooled_std[is_varying]
        )
        location[is_varying] = shift * pooled_std[is_varying]
        scales[index, is_varying] = 1 / np.sqrt(variance)
        offsets[index] = grand_mean - (grand_mean + location) * scales[index]
    harmonizer = Harmonizer(columns=names, scanners=tuple(batches), scale=scales, offset=offsets)

    def transform_values(rows: np.ndarray) -> np.ndarray:
        matrix = FeatureMatrix.from_array(rows, sample.names)
        return harmonizer.transform_matrix(matrix, scanners.tolist()).values

    repeats = sample.repeated_values
    return sample._replace(
        values=transform_values(sample.values),
        repeated_values=None if repeats is None else np.array(list(map(transform_values, repeats))),
        scanners=None,
    ), harmonizer


def _compute_mean(values: np.ndarray) -> np.ndarray:
    """Return the column means without NaN; 0 for a column with no value."""
    return np.nansum(values, axis=0) / np.maximum((~np.isnan(values)).sum(axis=0), 1)


def _estimate_batch_effect(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the empirical Bayes mean and variance of each column of one standardized batch."""
    counts, means = (~np.isnan(rows)).sum(axis=0), _compute_mean(rows)
    squares = np.nansum((rows - means) ** 2, axis=0)
    variances = np.where(squares > 1e-12, squares / np.maximum(counts - 1, 1), 1.0)
    # The priors are estimated across columns.
    if len(means) < 2 or min(means.var(), variances.var()) < 1e-12:
        return means, variances
    prior_mean, prior_variance = means.mean(), means.var(ddof=1)
    shape = 2 + variances.mean() ** 2 / variances.var(ddof=1)
    rate = variances.mean() * (shape - 1)
    for _ in range(MAX_ITERATIONS):
        weights = counts * prior_variance
        shifts = (weights * means + variances * prior_mean) / (weights + variances)
        previous = variances
        variances = ((squares + counts * (means - shifts) ** 2) / 2 + rate) / (
            counts / 2 + shape - 1
        )
        if abs(variances / previous - 1).max() < CONVERGENCE_TOLERANCE:
            break
    return shifts, variances
