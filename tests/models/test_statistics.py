import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from lifelines import CoxPHFitter, KaplanMeierFitter
from lifelines.statistics import logrank_test
from lifelines.utils import concordance_index
from sklearn.metrics import roc_auc_score

from models.bundle.formula import score_to_probability
from models.recipes.nodes import compute_information_gain
from models.validation import statistics
from models.validation.agreement import compute_icc
from models.validation.concordance import compute_wilson_interval, count_pairs
from models.validation.outcome import PatientOutcomes
from models.validation.statistics import ConfusionMatrix


@pytest.fixture(scope="module")
def survival_data():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(300, 2))
    event_times, censoring_times = rng.exponential(6 * np.exp(-rows[:, 0])), rng.uniform(0, 12, 300)
    return rows, PatientOutcomes(
        (event_times < censoring_times).astype(float), np.minimum(event_times, censoring_times), 5
    )


@pytest.mark.parametrize(
    ("counts", "p_value"),
    [([[54, 63], [51, 31]], 0.026), ([[45, 56], [60, 38]], 0.019), ([[58, 41], [47, 53]], 0.102)],
    ids=["ER", "PR", "HER2"],
)
def test_chi_squared_matches_shrinkage_paper(counts, p_value):
    actual_p_value, test_name = statistics.compare_counts(np.array(counts))
    assert (round(actual_p_value, 3), test_name) == (p_value, "Pearson's χ²")


def test_sparse_counts_use_fisher_test():
    actual_p_value, test_name = statistics.compare_counts(np.array([[103, 88], [2, 6]]))
    assert (round(actual_p_value, 3), test_name) == (0.152, "Fisher's exact")


@pytest.mark.parametrize(
    ("counts", "expected_percentages"),
    [
        ((40, 6, 17, 51), [70.2, 89.5, 87.0, 75.0, 79.8]),
        ((19, 0, 9, 14), [67.9, 100, 100, 60.9, 78.6]),
    ],
    ids=["Table 3", "Table 4"],
)
def test_rates_match_nodes_paper(counts, expected_percentages):
    predicted, actual = np.repeat([1, 1, 0, 0], counts), np.repeat([1.0, 0, 1, 0], counts)
    rates = ConfusionMatrix.from_predictions(predicted, PatientOutcomes(actual)).compute_rates()
    assert [round(100 * rate, 1) for rate, _ in rates.values()] == expected_percentages


def test_likelihood_ratios_match_prognosis_paper():
    # Sensitivity 67.1% of 76 and specificity 88.4% of 242, in the first row of its Table 1.
    ratios = ConfusionMatrix(51, 28, 25, 214).compute_likelihood_ratios()
    assert [round(value, 2) for value, _ in ratios.values()] == [5.80, 0.37]


def test_wilson_interval():
    assert compute_wilson_interval(19 / 28, 28) == pytest.approx(
        sm.stats.proportion_confint(19, 28, method="wilson")
    )


def test_auc_standard_error_matches_delong(survival_data):
    rows, outcome = survival_data
    scores, events = rows[:, 0].round(1), outcome.events
    pairs = count_pairs(scores, PatientOutcomes(events))
    pair_scores = (np.sign(scores[events == 1, None] - scores[events == 0]) + 1) / 2
    variance = sum(pair_scores.mean(axis=a).var() / pair_scores.shape[1 - a] for a in (0, 1))
    assert pairs.concordance == pytest.approx(roc_auc_score(events, scores))
    assert pairs.compute_standard_error(np.arange(300)) == pytest.approx(np.sqrt(variance))


def test_interval_is_clustered_by_patient(survival_data):
    rows, outcome = survival_data
    expected_interval = count_pairs(
        rows[:, 0], PatientOutcomes(outcome.events)
    ).compute_confidence_interval(np.arange(300))
    repeated_indices = np.tile(np.arange(300), 3)
    assert count_pairs(
        rows[repeated_indices, 0], PatientOutcomes(outcome.events[repeated_indices])
    ).compute_confidence_interval(repeated_indices) == pytest.approx(expected_interval)


def test_c_index_matches_lifelines(survival_data):
    rows, outcome = survival_data
    scores, years = rows[:, 0].round(1), outcome.years.round(1)
    expected = concordance_index(years, -scores, outcome.events)
    assert count_pairs(scores, PatientOutcomes(outcome.events, years)).concordance == pytest.approx(
        expected
    )


def test_regressions_match_reference_libraries(survival_data):
    rows, outcome = survival_data
    logit = sm.Logit(outcome.events, sm.add_constant(rows)).fit(disp=False)
    fit = PatientOutcomes(outcome.events).fit_regression(rows)
    assert [fit.intercept, *fit.weights] == pytest.approx(logit.params, abs=1e-5)
    assert fit.standard_errors == pytest.approx(logit.bse[1:], abs=1e-5)

    frame = pd.DataFrame(rows, columns=["a", "b"]).assign(years=outcome.years, event=outcome.events)
    cox, fit = CoxPHFitter().fit(frame, "years", "event"), outcome.fit_regression(rows)
    assert fit.weights == pytest.approx(cox.params_.to_numpy(), abs=1e-4)
    assert fit.standard_errors == pytest.approx(cox.standard_errors_.to_numpy(), abs=1e-4)
    risks = score_to_probability(rows @ fit.weights + fit.intercept, "cloglog")
    last_time = outcome.years[outcome.years <= 5].max()
    assert risks == pytest.approx(
        1 - cox.predict_survival_function(frame, [last_time]).to_numpy()[0], abs=1e-3
    )


def test_prevalence_matches_kaplan_meier(survival_data):
    _, full_outcome = survival_data
    outcome = PatientOutcomes.from_survival(full_outcome.events, full_outcome.years, 5)
    assert not outcome.weights[(full_outcome.events == 0) & (full_outcome.years < 5)].any()
    expected = 1 - KaplanMeierFitter().fit(full_outcome.years, full_outcome.events).predict(5)
    assert outcome.prevalence == pytest.approx(expected)


def test_corrected_t_test_p_value():
    differences = np.array([0.1, 0.0, 0.2, 0.1, 0.1])
    # t = 0.1 / sqrt((1/5 + 1/4) × 0.005) = 2.108 on 4 degrees of freedom; uncorrected, p = 0.034.
    assert statistics.run_corrected_t_test(differences, 1 / 4) == pytest.approx(0.1027, abs=1e-3)


def test_youden_threshold_and_net_benefit():
    scores, outcome = (
        np.array([0.1, 0.2, 0.4, 0.6, 0.9]),
        PatientOutcomes(np.array([0.0, 0, 1, 0, 1])),
    )
    assert statistics.find_youden_threshold(scores, outcome) == pytest.approx(0.3)
    assert statistics.compute_net_benefit(scores, outcome, np.array([0.25])) == pytest.approx(
        2 / 5 - 1 / 15
    )


def test_icc_matches_two_way_anova():
    readings = np.array([[9.0, 2], [6, 1], [8, 4], [7, 1], [10, 5], [6, 2]])
    subject_mean_square, rater_mean_square = (
        2 * readings.mean(axis=1).var(ddof=1),
        6 * readings.mean(axis=0).var(ddof=1),
    )
    error_mean_square = (12 * readings.var() - 5 * subject_mean_square - rater_mean_square) / 5
    expected = (subject_mean_square - error_mean_square) / (
        subject_mean_square + error_mean_square + 2 * (rater_mean_square - error_mean_square) / 6
    )
    assert compute_icc(readings[:, :1], readings[:, 1:]) == pytest.approx([expected])


def test_information_gain_in_bits():
    events = np.repeat([0, 1], 20)
    three_quarters = np.where(np.arange(40) < 30, 0.0, 1.0)
    columns = np.column_stack([events, three_quarters, np.arange(40) % 2, np.zeros(40)])
    assert compute_information_gain(columns, events) == pytest.approx([1, 0.3113, 0, 0], abs=1e-4)


@pytest.mark.parametrize("event_rate", [0, 0.5, 1])
def test_kaplan_meier_and_logrank_match_lifelines(event_rate):
    rng = np.random.default_rng(0)
    first, second = (
        PatientOutcomes(1.0 * (rng.random(30) < event_rate), rng.integers(1, limit, 30) / 2)
        for limit in (9, 14)
    )
    expected = logrank_test(first.years, second.years, first.events, second.events).p_value
    assert statistics.compute_logrank_p_value(first, second) == pytest.approx(expected)
    fitter = KaplanMeierFitter().fit(first.years, first.events)
    curves = np.hstack([fitter.survival_function_, fitter.confidence_interval_]).T
    assert statistics.estimate_survival(first, fitter.timeline) == pytest.approx(curves, abs=1e-9)
