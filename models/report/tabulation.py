"""The report's tables, as rows of formatted strings."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from models.bundle.card import Z_95, Interval, ModelInput, SubgroupMetrics
from models.bundle.scoring import is_missing
from models.clinical.receptors import RECEPTORS
from models.clinical.variables import get_variable_label
from models.recipes.base import TrainingSample
from models.recipes.cross_validation import CrossValidationResult
from models.recipes.selection import impute_means
from models.report.coefficients import Coefficient
from models.report.results import EvaluationResult
from models.validation import statistics
from models.validation.concordance import count_pairs
from models.validation.folds import get_first_row_mask
from models.validation.outcome import PatientOutcomes
from models.validation.summary import HeldOutPredictions

MAX_ROWS = 30


class ModelReportTable(NamedTuple):
    header: Sequence[str]
    rows: list[Sequence[str]]
    caption: str = ""
    # True for cells of long text.
    wraps: bool = False


def format_estimate(value: float, interval: Interval, format_spec: str = ".2f") -> str:
    return f"{value:{format_spec}} ({interval[0]:{format_spec}} to {interval[1]:{format_spec}})"


def format_p_value(p_value: float) -> str:
    return "< 0.001" if p_value < 0.001 else f"{p_value:.3f}"


def format_discrimination(
    predictions: HeldOutPredictions, outcome: PatientOutcomes, patients: np.ndarray
) -> str:
    pairs = predictions.count_pairs(outcome)
    if not pairs.comparable.any():
        return "too few patients"
    return format_estimate(pairs.concordance, pairs.compute_confidence_interval(patients))


def build_cohort_table(
    inputs: Sequence[ModelInput],
    values: Mapping[str, np.ndarray],
    outcome: PatientOutcomes,
    patients: np.ndarray,
) -> ModelReportTable:
    """Tabulate `inputs` by outcome. The tests assume independence, so use one row per patient."""
    is_first_row = get_first_row_mask(patients) & (outcome.weights > 0)
    groups = is_first_row & (outcome.labels == 1), is_first_row & (outcome.labels == 0)
    rows: list[Sequence[str]] = []
    for model_input in inputs[:MAX_ROWS]:
        column = values[model_input.name]
        is_present = ~is_missing(model_input, column)
        event_values, non_event_values = (column[group & is_present] for group in groups)
        levels = np.unique(np.concatenate([event_values, non_event_values]))
        if not len(event_values) or not len(non_event_values) or len(levels) < 2:
            continue
        name, missing = (
            get_variable_label(model_input.name),
            str((is_first_row & ~is_present).sum()),
        )
        if model_input.kind == "number" and len(levels) > 5:
            p_value, test_name = statistics.compare_numbers(event_values, non_event_values)
            cells = [
                format_distribution(group, test_name == "t-test")
                for group in (event_values, non_event_values)
            ]
            rows.append(
                [
                    f"{name}, {model_input.unit}" if model_input.unit else name,
                    *cells,
                    missing,
                    format_p_value(p_value),
                    test_name,
                ]
            )
            continue
        counts = np.array(
            [
                [(group == level).sum() for group in (event_values, non_event_values)]
                for level in levels
            ]
        )
        p_value, test_name = statistics.compare_counts(counts)
        rows.append([name, "", "", missing, format_p_value(p_value), test_name])
        for level, (event_count, non_event_count) in zip(levels, counts, strict=True):
            percentages = (
                f"{event_count} ({event_count / len(event_values):.0%})",
                f"{non_event_count} ({non_event_count / len(non_event_values):.0%})",
            )
            rows.append([f"\u2003{format_level(model_input, level)}", *percentages, "", "", ""])
    group_headers = [
        f"{name} ({group.sum()})" for name, group in zip(("Event", "No event"), groups, strict=True)
    ]
    caption = "Mean ± SD, median (quartiles), or count. Each patient's first row."
    if outcome.years is not None:
        caption += f" Patients censored before {outcome.horizon:g} years are not in this table."
    return ModelReportTable(["Variable", *group_headers, "Missing", "p", "Test"], rows, caption)


def format_level(model_input: ModelInput, level: float | str) -> str:
    if model_input.kind != "binary":
        return level if isinstance(level, str) else f"{level:g}"
    if model_input.name == "menopause":
        return "post" if level else "pre"
    if model_input.name in RECEPTORS:
        return "positive" if level else "negative"
    return "yes" if level else "no"


def format_distribution(values: np.ndarray, is_normal: bool) -> str:
    if is_normal:
        return f"{values.mean():.3g} ± {values.std(ddof=1):.3g}"
    low, median, high = np.percentile(values, [25, 50, 75])
    return f"{median:.4g} ({low:.4g} to {high:.4g})"


def build_performance_table(
    predictions: HeldOutPredictions, outcome: PatientOutcomes, patients: np.ndarray
) -> ModelReportTable:
    confusion = predictions.compute_confusion_matrix(outcome, patients)
    metric_name = outcome.metric_name + (" within sites" if predictions.strata is not None else "")
    rows: list[Sequence[str]] = [
        [metric_name, format_discrimination(predictions, outcome, patients)]
    ]
    for metrics, format_spec in (
        (confusion.compute_rates(), ".1%"),
        (confusion.compute_likelihood_ratios(), ".2f"),
    ):
        for name, metric in metrics.items():
            rows.append(
                [
                    name.capitalize(),
                    format_estimate(*metric, format_spec) if metric else "not defined",
                ]
            )
    caption = "Calls of positive follow the rule that was fixed in training."
    if predictions.strata is not None:
        caption += " Rates and curves pool the sites, so they include any effect of the site."
    if outcome.years is not None:
        caption += f" Rates are at {outcome.horizon:g} years, weighted for censoring."
    return ModelReportTable(["Measure", "Value (95% CI)"], rows, caption)


def build_risk_group_rows(high_risk: np.ndarray, outcome: PatientOutcomes) -> list[Sequence[str]]:
    events = outcome.events
    p_value = statistics.compute_logrank_p_value(
        outcome.select_rows(high_risk), outcome.select_rows(~high_risk)
    )
    hazard_ratio_text = "not defined"
    if events[high_risk].any() and events[~high_risk].any():
        fit = outcome.fit_regression(high_risk[:, None].astype(float))
        ratio_and_bounds = np.exp(
            np.clip(fit.weights[0] + np.array([0, -Z_95, Z_95]) * fit.standard_errors[0], -9, 9)
        )
        hazard_ratio_text = format_estimate(
            ratio_and_bounds[0], (ratio_and_bounds[1], ratio_and_bounds[2])
        )
    return [
        ["Hazard ratio, high to low risk", hazard_ratio_text],
        ["Log-rank p", format_p_value(p_value)],
    ]


def build_comparison_table(
    evaluation: EvaluationResult,
    other_predictions: Mapping[str, HeldOutPredictions],
    caption: str,
) -> ModelReportTable:
    outcome, patients = evaluation.rows.labels.outcome, evaluation.rows.patients
    model_predictions = evaluation.predictions
    other_predictions = {
        name: predictions._replace(strata=model_predictions.strata)
        for name, predictions in other_predictions.items()
    }
    pairs = model_predictions.count_pairs(outcome)
    rows: list[Sequence[str]] = []
    for name, predictions in {"This model": model_predictions, **other_predictions}.items():
        rates = predictions.compute_confusion_matrix(outcome).compute_rates()
        percentages = [
            f"{rate[0]:.0%}" if (rate := rates[key]) else ""
            for key in ("accuracy", "sensitivity", "specificity")
        ]
        auc_difference, interval, p_value = statistics.compare_concordance(
            pairs, predictions.count_pairs(outcome), patients
        )
        difference = (
            ["", ""]
            if predictions is model_predictions
            else [format_estimate(auc_difference, interval, "+z.2f"), format_p_value(p_value)]
        )
        rows.append(
            [name, format_discrimination(predictions, outcome, patients), *percentages, *difference]
        )
    header = [
        "Model",
        f"{outcome.metric_name} (95% CI)",
        "Accuracy",
        "Sensitivity",
        "Specificity",
    ]
    return ModelReportTable([*header, "This model's gain", "p"], rows, caption)


def build_baseline_table(
    cross_validation: CrossValidationResult, outcome: PatientOutcomes
) -> ModelReportTable:
    def compute_accuracies(predictions: HeldOutPredictions) -> np.ndarray:
        is_correct = predictions.positive == outcome.labels
        return np.array(
            [
                is_correct[round_index, test_indices].mean()
                for round_index, test_indices in cross_validation.folds
            ]
        )

    test_fraction = np.mean(
        [len(test_indices) for _, test_indices in cross_validation.folds]
    ) / len(outcome.events)
    model_accuracies, rows = compute_accuracies(cross_validation.predictions), []
    for name, predictions in cross_validation.alternatives.items():
        baseline_accuracies = compute_accuracies(predictions)
        p_value = statistics.run_corrected_t_test(
            model_accuracies - baseline_accuracies, float(test_fraction / (1 - test_fraction))
        )
        rows.append(
            [
                name,
                f"{baseline_accuracies.mean():.1%}",
                f"{model_accuracies.mean():.1%}",
                format_p_value(p_value),
            ]
        )
    header = ["Baseline", "Its accuracy", "This model's", "p"]
    return ModelReportTable(
        header, list(rows), f"Corrected paired t-test over {len(model_accuracies)} folds."
    )


def build_subgroup_table(title: str, subgroups: Sequence[SubgroupMetrics]) -> ModelReportTable:
    rows: list[Sequence[str]] = [
        [
            metrics.name,
            str(metrics.patients),
            str(metrics.events),
            format_estimate(metrics.base_rate, metrics.base_rate_interval, ".0%"),
            format_estimate(metrics.concordance, metrics.concordance_interval)
            if metrics.concordance is not None and metrics.concordance_interval
            else "too few patients",
            "yes" if metrics.has_shown_skill else "no",
        ]
        for metrics in subgroups
    ]
    metric_name = subgroups[0].metric_name if subgroups else ""
    header = [title, "Patients", "Events", "Base rate", f"{metric_name} (95% CI)", "Skill shown"]
    return ModelReportTable(header, rows, "The one model's held-out predictions in each group.")


def build_univariate_table(sample: TrainingSample) -> ModelReportTable:
    """Tabulate the features with the highest univariate AUC and their Youden thresholds."""
    values, outcome = impute_means(sample)[0], sample.outcome
    ranks = stats.rankdata(values, axis=0)
    rank_differences = ranks[outcome.events == 1].mean(axis=0) - ranks[outcome.events == 0].mean(
        axis=0
    )
    rows: list[Sequence[str]] = []
    for index in np.argsort(-abs(rank_differences), kind="stable")[:15]:
        sign = 1 if rank_differences[index] >= 0 else -1
        scores = sign * values[:, index]
        pairs, threshold = (
            count_pairs(scores, outcome),
            statistics.find_youden_threshold(scores, outcome),
        )
        rates = statistics.ConfusionMatrix.from_predictions(
            scores >= threshold, outcome
        ).compute_rates()
        percentages = [
            f"{rate[0]:.0%}" if (rate := rates[key]) else ""
            for key in ("sensitivity", "specificity")
        ]
        p_value = stats.mannwhitneyu(
            scores[outcome.events == 1], scores[outcome.events == 0]
        ).pvalue
        auc = format_estimate(pairs.concordance, pairs.compute_confidence_interval(sample.patients))
        rule = f"{'≥' if sign > 0 else '≤'} {sign * threshold:.4g}"
        rows.append([sample.names[index], auc, format_p_value(p_value), rule, *percentages])
    caption = (
        f"The best of {len(sample.names)}, chosen and measured on all patients. These figures are "
        "optimistic and describe the cohort; they are not validated."
    )
    return ModelReportTable(
        ["Feature", "AUC (95% CI)", "p", "Cut-off", "Sensitivity", "Specificity"], rows, caption
    )


def build_coefficient_table(coefficients: Sequence[Coefficient]) -> ModelReportTable:
    rows: list[Sequence[str]] = [
        [
            term.input,
            *(f"{x:.4g}" for x in (term.coefficient, term.center, term.scale)),
            term.transform,
        ]
        for term in coefficients[:MAX_ROWS]
    ]
    caption = (
        "The score is the intercept plus each coefficient × transform((value − centre) / scale), "
        f"after any harmonisation. coefficients.csv has all {len(coefficients)} rows."
    )
    return ModelReportTable(["Input", "Coefficient", "Centre", "Scale", "Transform"], rows, caption)


def build_choices_table(cross_validation: CrossValidationResult) -> ModelReportTable:
    rows: list[Sequence[str]] = [
        [
            parameter,
            value,
            f"{cross_validation.choice_counts[parameter, value]} of {len(cross_validation.folds)}",
        ]
        for parameter, value in cross_validation.final_fit.choices.items()
    ]
    return ModelReportTable(["Choice", "In the final model", "Folds that chose the same"], rows)


def build_group_weights_table(weights: Mapping[str, Mapping[str, float]]) -> ModelReportTable:
    groups = next(iter(weights.values()), {})
    rows: list[Sequence[str]] = [
        [group, *(f"{predictor_weights[group]:.2f}" for predictor_weights in weights.values())]
        for group in groups
    ]
    return ModelReportTable(
        ["Group of variables", *weights], rows, "Each kernel's share of the summed weights."
    )


def build_stability_table(
    cross_validation: CrossValidationResult, columns: Sequence[str]
) -> ModelReportTable:
    rows: list[Sequence[str]] = [
        [name, f"{cross_validation.selection_counts[name] / len(cross_validation.folds):.0%}"]
        for name in columns[:MAX_ROWS]
    ]
    caption = f"The model uses {len(columns)} columns; those that move it most come first."
    return ModelReportTable(["Input", "Folds that also used it"], rows, caption)
