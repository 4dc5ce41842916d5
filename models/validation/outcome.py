"""Binary and survival outcomes, and their logistic and Cox regressions by Newton's method.

Calibration and backward elimination fit thousands of regressions per run, so these avoid the setup
cost of statsmodels and lifelines. The tests compare the results with those libraries.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from models.bundle.formula import Link, score_to_probability

# Maps coefficients to the log-likelihood, its gradient and the information matrix.
LikelihoodFunction = Callable[[np.ndarray], tuple[float, np.ndarray, np.ndarray]]


class RegressionFit(NamedTuple):
    weights: np.ndarray
    standard_errors: np.ndarray
    intercept: float


def fit_logistic(rows: np.ndarray, events: np.ndarray, ridge: float = 1e-6) -> RegressionFit:
    design = np.column_stack([rows, np.ones(len(rows))])

    def compute_likelihood(weights: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        score = design @ weights
        probability = score_to_probability(score, "logit")
        information = (design.T * (probability * (1 - probability))) @ design
        log_likelihood = events @ score - np.logaddexp(0, score).sum()
        return log_likelihood, design.T @ (events - probability), information

    weights, standard_errors = _maximize_likelihood(
        compute_likelihood, np.append(np.full(rows.shape[1], ridge), 1e-9)
    )
    return RegressionFit(weights[:-1], standard_errors[:-1], float(weights[-1]))


def fit_cox(
    rows: np.ndarray, events: np.ndarray, years: np.ndarray, horizon: float, ridge: float = 1e-6
) -> RegressionFit:
    """Maximize Breslow's partial likelihood.

    The intercept is the log cumulative baseline hazard at `horizon`.
    """
    order = np.argsort(-years, kind="stable")
    column_means = rows.mean(axis=0)
    rows, years, events = rows[order] - column_means, years[order], events[order] > 0
    # Sorted by descending time, an event's risk set is the rows up to the last one with its time.
    risk_set_ends = np.searchsorted(-years, -years[events], side="right") - 1

    def compute_likelihood(weights: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        score = np.clip(rows @ weights, -200, 200)
        risk = np.exp(score)
        at_risk = np.cumsum(risk)[risk_set_ends]
        means = np.cumsum(rows * risk[:, None], axis=0)[risk_set_ends] / at_risk[:, None]
        expected = risk * np.cumsum(np.bincount(risk_set_ends, 1 / at_risk, len(risk))[::-1])[::-1]
        information = (rows.T * expected) @ rows - means.T @ means
        log_likelihood = score[events].sum() - np.log(at_risk).sum()
        return log_likelihood, rows.T @ (events - expected), information

    weights, standard_errors = _maximize_likelihood(
        compute_likelihood, np.full(rows.shape[1], ridge)
    )
    hazard = (1 / np.cumsum(np.exp(rows @ weights))[risk_set_ends])[years[events] <= horizon].sum()
    return RegressionFit(
        weights, standard_errors, float(np.log(max(hazard, 1e-9)) - column_means @ weights)
    )


def _maximize_likelihood(
    likelihood: LikelihoodFunction, ridge: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    weights = np.zeros(len(ridge))
    log_likelihood, gradient, information = likelihood(weights)
    for _ in range(50):
        step = np.linalg.solve(information + np.diag(ridge), gradient - ridge * weights)
        for _ in range(20):
            trial_weights = weights + step
            trial_log_likelihood, gradient, information = likelihood(trial_weights)
            trial_log_likelihood -= ridge @ trial_weights**2 / 2
            if trial_log_likelihood >= log_likelihood - 1e-9:
                break
            step /= 2
        improvement, log_likelihood, weights = (
            trial_log_likelihood - log_likelihood,
            trial_log_likelihood,
            trial_weights,
        )
        if improvement < 1e-9:
            break
    return weights, np.sqrt(np.diag(np.linalg.inv(information + np.diag(ridge))))


class PatientOutcomes(NamedTuple):
    """An event indicator per row and, for survival, the follow-up in years."""

    events: np.ndarray
    years: np.ndarray | None = None
    horizon: float = 5.0

    @classmethod
    def from_survival(
        cls, events: np.ndarray, years: np.ndarray, horizon: float
    ) -> PatientOutcomes:
        """Censor at `horizon`, because late events have different causes than early ones."""
        return cls(events * (years <= horizon), np.minimum(years, horizon), horizon)

    def select_rows(self, row_indices: np.ndarray) -> PatientOutcomes:
        years = None if self.years is None else self.years[row_indices]
        return PatientOutcomes(self.events[row_indices], years, self.horizon)

    @property
    def link(self) -> Link:
        return "logit" if self.years is None else "cloglog"

    @property
    def metric_name(self) -> Literal["AUC", "C-index"]:
        return "AUC" if self.years is None else "C-index"

    @property
    def labels(self) -> np.ndarray:
        """1 for an event by the horizon. 0 means event-free only where `weights` is positive."""
        if self.years is None:
            return self.events
        return self.events * (self.years <= self.horizon)

    @property
    def weights(self) -> np.ndarray:
        """Inverse probability of censoring weights, from the Kaplan–Meier estimate.

        Rows censored before the horizon have weight 0.
        """
        if self.years is None:
            return np.ones(len(self.events))
        years, is_censored = self.years, self.events == 0
        times, counts = np.unique(years[is_censored], return_counts=True)
        later_counts = len(years) - np.searchsorted(np.sort(years), times, side="right")
        censoring_survival = np.append(1, np.cumprod(later_counts / (later_counts + counts)))
        uncensored_probability = censoring_survival[
            np.searchsorted(times, np.minimum(years, self.horizon), side="left")
        ]
        return np.where(
            is_censored & (years < self.horizon), 0, 1 / np.maximum(uncensored_probability, 1e-9)
        )

    @property
    def prevalence(self) -> float:
        return float(np.average(self.labels, weights=self.weights))

    def fit_regression(self, rows: np.ndarray, ridge: float = 1e-6) -> RegressionFit:
        """Fit a logistic regression, or a Cox regression if `years` is set."""
        if self.years is None:
            return fit_logistic(rows, self.events, ridge)
        return fit_cox(rows, self.events, self.years, self.horizon, ridge)
