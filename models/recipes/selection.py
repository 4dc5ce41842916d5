"""Vectorized imputation, scaling and feature selection."""

import numpy as np
from scipy import special
from sklearn.linear_model import LogisticRegression

from models.bundle.formula import Preprocessor
from models.recipes.base import TrainingSample

# The LASSO's inverse penalties, from strongest to weakest.
LASSO_C = (0.05, 0.1, 0.2, 0.4, 0.8)
# The maximum number of LASSO input columns; its cost increases with their number.
MAX_SCREENED_FEATURES = 300


def impute_means(sample: TrainingSample) -> tuple[np.ndarray, np.ndarray]:
    """Return the values with NaN replaced by the column mean, and the column means."""
    is_missing = np.isnan(sample.values)
    if not is_missing.any():
        return sample.values, sample.values.mean(axis=0)
    means = np.where(is_missing, 0, sample.values).sum(axis=0) / np.maximum(
        (~is_missing).sum(axis=0), 1
    )
    return np.where(is_missing, means, sample.values), means


def scale_values(
    sample: TrainingSample,
    values: np.ndarray,
    fill_values: np.ndarray,
    center: np.ndarray,
    scale: np.ndarray,
) -> tuple[Preprocessor, np.ndarray]:
    """Return the preprocessor and the transformed `values`. A constant column becomes zeros."""
    is_constant = scale <= 1e-10 * abs(center)
    scale = np.where(is_constant, 1.0, scale)
    rows = (values - center) / scale
    rows[:, is_constant] = 0
    return Preprocessor(columns=sample.names, fill=fill_values, centre=center, scale=scale), rows


def standardize_sample(sample: TrainingSample) -> tuple[Preprocessor, np.ndarray]:
    values, means = impute_means(sample)
    return scale_values(sample, values, means, means, values.std(axis=0))


def scale_robustly(sample: TrainingSample) -> tuple[Preprocessor, np.ndarray]:
    """Center on the median, scale by the interquartile range, and apply arcsinh."""
    values, means = impute_means(sample)
    sorted_values = np.sort(values, axis=0)
    lower_quartile, median, upper_quartile = (
        sorted_values[round(quantile * (len(values) - 1))] for quantile in (0.25, 0.5, 0.75)
    )
    standard_deviation = values.std(axis=0)
    robust_scale = np.where(
        upper_quartile - lower_quartile > 1e-6 * standard_deviation,
        (upper_quartile - lower_quartile) / 1.349,
        standard_deviation,
    )
    preprocessor, rows = scale_values(sample, values, means, median, robust_scale)
    return preprocessor.model_copy(update={"soften": True}), np.arcsinh(rows)


def compute_correlations(rows: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return Pearson's r of each column with `target`; 0 for a constant column."""
    target = target - target.mean()
    norms = rows.std(axis=0) * np.sqrt(len(rows)) * np.linalg.norm(target)
    return np.divide(target @ rows, norms, out=np.zeros(rows.shape[1]), where=norms > 1e-9)


def select_by_anova(rows: np.ndarray, events: np.ndarray) -> np.ndarray:
    """Return the indices of the columns with p < 0.05, by ascending p-value."""
    r_squared = np.minimum(compute_correlations(rows, events) ** 2, 1)
    order = np.argsort(-r_squared, kind="stable")[:MAX_SCREENED_FEATURES]
    return order[special.betainc((len(rows) - 2) / 2, 0.5, 1 - r_squared[order]) < 0.05]


def select_uncorrelated(rows: np.ndarray, order: np.ndarray, threshold: float) -> np.ndarray:
    """Greedily select columns in `order` with |r| below `threshold` to all selected so far."""
    unit_vectors = rows[:, order] - rows[:, order].mean(axis=0)
    unit_vectors = (
        unit_vectors / np.maximum(np.linalg.norm(unit_vectors, axis=0), 1e-12)
    ).T.astype(np.float32)
    keep_mask = np.ones(len(order), dtype=bool)
    # Process in blocks, so that memory is not quadratic in the number of columns.
    for start in range(0, len(order), 512):
        block, block_mask = unit_vectors[start : start + 512], keep_mask[start : start + 512]
        if start:
            block_mask &= (
                abs(block @ unit_vectors[:start][keep_mask[:start]].T).max(axis=1) < threshold
            )
        is_correlated = np.triu(abs(block @ block.T) >= threshold, 1)
        for index in np.flatnonzero(is_correlated.any(axis=1)):
            if block_mask[index]:
                block_mask[is_correlated[index]] = False
    return order[keep_mask]


def fit_lasso_cv(
    rows: np.ndarray, sample: TrainingSample, fold_count: int, seed: int
) -> tuple[np.ndarray, float]:
    """Return L1 logistic regression weights and intercept at the cross-validated penalty."""
    events = sample.outcome.events
    if not rows.shape[1]:
        return np.zeros(0), 0.0
    losses = np.zeros(len(LASSO_C))
    for train_indices, test_indices in sample.create_folds(fold_count, seed):
        train_rows, signs = rows[train_indices], 1 - 2 * events[test_indices]
        for index, inverse_penalty in enumerate(LASSO_C):
            weights, intercept = _fit_lasso(train_rows, events[train_indices], inverse_penalty)
            losses[index] += np.logaddexp(
                0, signs * (rows[test_indices] @ weights + intercept)
            ).mean()
    return _fit_lasso(rows, events, LASSO_C[int(losses.argmin())])


def _fit_lasso(
    rows: np.ndarray, events: np.ndarray, inverse_penalty: float
) -> tuple[np.ndarray, float]:
    model = create_lasso_model(inverse_penalty).fit(rows, events)
    return model.coef_[0], float(model.intercept_[0])


def create_lasso_model(inverse_penalty: float = 1.0) -> LogisticRegression:
    return LogisticRegression(
        C=inverse_penalty, l1_ratio=1, solver="liblinear", tol=1e-3, random_state=0
    )
