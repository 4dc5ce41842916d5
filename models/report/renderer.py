"""Rendering of the validation report as a self-contained HTML file."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from scipy import stats

from models.bundle.card import ValidationMetrics
from models.bundle.description import build_card_fields, format_metrics, format_sites
from models.bundle.scoring import ModelBundle, get_encoded_column_names
from models.dataset.inputs import InputReader
from models.dataset.rows import RowSelection
from models.errors import ModelError
from models.recipes.selection import standardize_sample
from models.report import tabulation
from models.report.coefficients import extract_coefficients
from models.report.cohorts import build_side_by_side_table
from models.report.explanations import MAX_EXPLAINED_PATIENTS, compute_shap_values
from models.report.plots import (
    plot_calibration,
    plot_correlations,
    plot_decision_curves,
    plot_kaplan_meier,
    plot_patient_flow,
    plot_roc_curves,
    plot_shap_values,
)
from models.report.results import CLINICAL_BASELINE_LABEL, EvaluationResult, TrainingResult
from models.report.tabulation import ModelReportTable
from models.validation.folds import get_first_row_mask
from models.validation.subgroups import compute_subgroup_metrics
from models.validation.summary import count_events

ALTERNATIVES_CAPTIONS = {
    "shrinkage": "Each classifier at its best setting in the inner folds.",
    "cad-pcr": "The inner folds choose between these, and the number of features.",
    "rectal": "The last of these is the model.",
}


@dataclass(frozen=True)
class ModelReportSection:
    title: str
    text: str = ""
    tables: list[ModelReportTable] = field(default_factory=list)
    # Image data URIs by caption.
    charts: dict[str, str] = field(default_factory=dict)
    wide_charts: bool = False


def build_training_sections(result: TrainingResult) -> list[ModelReportSection]:
    dataset, cross_validation = result.dataset, result.cross_validation
    sample, card = cross_validation.final_sample, result.bundle.card
    cohort_inputs = [
        model_input for model_input in dataset.inputs if model_input.source != "feature"
    ]
    cohort_inputs.sort(key=lambda model_input: model_input.source != "clinical")
    cohorts = {"Training": dataset.rows}
    if result.test_evaluation:
        cohorts["External test"] = result.test_evaluation.rows
    cohort_tables = [
        build_side_by_side_table(cohorts, cohort_inputs, result.request.site_column),
        tabulation.build_cohort_table(
            cohort_inputs, dataset.values, sample.outcome, sample.patients
        ),
    ]
    sections = [ModelReportSection("Cohort", "", cohort_tables, _plot_flows(cohorts))]
    sections += [_build_performance_section(*item) for item in result.evaluations.items()]
    input_group_predictions = dict(cross_validation.comparisons)
    input_group_predictions.pop(CLINICAL_BASELINE_LABEL, None)
    comparison_tables = [
        tabulation.build_comparison_table(result.internal_evaluation, models, caption)
        for models, caption in (
            (input_group_predictions, "Other inputs, on the same folds. DeLong's test."),
            (
                cross_validation.alternatives,
                ALTERNATIVES_CAPTIONS.get(
                    card.recipe, "The recipe's other models, on the same folds."
                ),
            ),
        )
        if models
    ]
    if card.recipe == "nodes":
        comparison_tables.append(tabulation.build_baseline_table(cross_validation, sample.outcome))
    sections.append(ModelReportSection("Compared with other models", tables=comparison_tables))
    if card.recipe == "cad-pcr":
        sections.append(
            ModelReportSection(
                "Single features", tables=[tabulation.build_univariate_table(sample)]
            )
        )
    return [*sections, *_build_input_sections(result)]


def write_validation_report(bundle: ModelBundle, evaluation: EvaluationResult, path: Path) -> None:
    rows, reader = evaluation.rows, InputReader(evaluation.rows.table)
    columns = {
        model_input: reader.read_input(model_input)
        for model_input in bundle.card.inputs
        if model_input.source != "feature"
    }
    values = {model_input.name: column.values for model_input, column in columns.items() if column}
    available_inputs = [model_input for model_input in columns if model_input.name in values]
    cohorts = {"Local test": rows}
    cohort_tables = [
        build_side_by_side_table(cohorts, available_inputs, None),
        tabulation.build_cohort_table(available_inputs, values, rows.labels.outcome, rows.patients),
    ]
    sections = [
        ModelReportSection(
            "Cohort", " ".join(evaluation.notes), cohort_tables, _plot_flows(cohorts)
        ),
        _build_performance_section("Local test", evaluation),
    ]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(render_page(bundle, evaluation.validation, sections), encoding="utf-8")
    except OSError as error:
        raise ModelError(f"{path} cannot be written: {error.strerror}.") from None


def _plot_flows(cohorts: Mapping[str, RowSelection]) -> dict[str, str]:
    return {
        f"{name}: patient flow": plot_patient_flow(
            rows.steps, count_events(rows.labels.outcome, rows.patients)[0]
        )
        for name, rows in cohorts.items()
    }


def _build_performance_section(title: str, evaluation: EvaluationResult) -> ModelReportSection:
    validation, predictions = evaluation.validation, evaluation.predictions
    outcome, patients = evaluation.rows.labels.outcome, evaluation.rows.patients
    tables = [tabulation.build_performance_table(predictions, outcome, patients)]
    curves = {"This model": predictions.probability}
    if clinical_predictions := evaluation.clinical_predictions:
        curves[CLINICAL_BASELINE_LABEL] = clinical_predictions.probability
        baseline = {CLINICAL_BASELINE_LABEL: clinical_predictions}
        caption = "The gain over clinical variables, on the same patients. DeLong's test."
        tables.append(tabulation.build_comparison_table(evaluation, baseline, caption))
    # Pool the rounds: averaging their predictions would evaluate an ensemble, not this model.
    repeated_outcome = outcome.select_rows(
        np.tile(np.arange(len(patients)), len(predictions.probability))
    )
    pooled_probabilities = {name: probability.ravel() for name, probability in curves.items()}
    charts = {
        "ROC curve": plot_roc_curves(pooled_probabilities, repeated_outcome),
        "Calibration": plot_calibration(predictions.probability[0], outcome, patients),
        "Decision curve": plot_decision_curves(pooled_probabilities, repeated_outcome),
    }
    is_first_row = get_first_row_mask(patients)
    high_risk, risk_outcome = (
        predictions.positive[0, is_first_row],
        outcome.select_rows(is_first_row),
    )
    if outcome.years is not None and 0 < high_risk.sum() < len(high_risk):
        tables[0].rows.extend(tabulation.build_risk_group_rows(high_risk, risk_outcome))
        charts["Kaplan–Meier curves by predicted risk"] = plot_kaplan_meier(high_risk, risk_outcome)
    text = f"{validation.summary}; {format_metrics(validation)}."
    if sites := validation.by_site:
        text += f" {format_sites(sites)}"
        tables.append(tabulation.build_subgroup_table("Site or scanner", sites.sites))
    tables.append(tabulation.build_subgroup_table("Subtype", validation.subtypes))
    for name, subgroups in evaluation.subgroups.items():
        metrics = compute_subgroup_metrics(predictions, outcome, patients, subgroups)
        tables.append(tabulation.build_subgroup_table(name, metrics))
    return ModelReportSection(title, text, tables, charts)


def _build_input_sections(result: TrainingResult) -> list[ModelReportSection]:
    bundle, cross_validation = result.bundle, result.cross_validation
    selection_tables = [
        tabulation.build_choices_table(cross_validation),
        tabulation.build_group_weights_table(cross_validation.final_fit.group_weights),
    ]
    if not bundle.card.inputs:
        return [ModelReportSection("Inputs", "No input was selected.", selection_tables)]
    sample = cross_validation.final_sample.select_columns(bundle.columns)
    inputs = {model_input.name: model_input for model_input in bundle.card.inputs}
    top_inputs = bundle.fitted.leading
    top_columns = [
        column for name in top_inputs for column in get_encoded_column_names(inputs[name])
    ]
    used_columns = set(cross_validation.final_fit.predictor.columns)
    ordered_columns = [
        column
        for column in dict.fromkeys((*top_columns, *bundle.columns))
        if column in used_columns
    ]
    coefficients = extract_coefficients(bundle.fitted.predictor.formula)
    charts = {}
    if len(plotted_columns := ordered_columns[:20]) > 1:
        rows = standardize_sample(sample.select_columns(plotted_columns))[1]
        charts["Correlations"] = plot_correlations(plotted_columns, rows.T @ rows / len(rows))

    subsample = sample.select_rows(
        np.random.default_rng(0).permutation(len(sample.values))[:MAX_EXPLAINED_PATIENTS]
    )
    effects = compute_shap_values(bundle, subsample.matrix)
    values = standardize_sample(
        subsample.select_columns([get_encoded_column_names(inputs[name])[0] for name in top_inputs])
    )[1]
    ranks = (stats.rankdata(values, axis=0) - 0.5) / len(values)
    ranks[:, [inputs[name].kind == "category" for name in top_inputs]] = 0.5
    order = np.argsort(-abs(effects).mean(axis=0), kind="stable")
    names = [top_inputs[index] for index in order]
    shap_plot = plot_shap_values(names, effects[:, order], ranks[:, order])
    scale = "log odds" if sample.outcome.years is None else "log hazard"
    text = (
        f"How far each input moves the {scale} of {len(values)} patients from a typical patient's."
    )
    return [
        ModelReportSection(
            "Inputs",
            "" if coefficients else "The model has no coefficients; model.json has its parameters.",
            [
                *selection_tables,
                tabulation.build_stability_table(cross_validation, ordered_columns),
                tabulation.build_coefficient_table(coefficients),
            ],
            charts,
            True,
        ),
        ModelReportSection(
            "Explanations", text, charts={"SHAP values": shap_plot}, wide_charts=True
        ),
    ]


def render_page(
    bundle: ModelBundle, headline: ValidationMetrics, sections: list[ModelReportSection]
) -> str:
    loader = PackageLoader("models.report", ".")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    sites = headline.by_site
    nonempty_sections = [
        s for s in sections if s.text or s.charts or any(table.rows for table in s.tables)
    ]
    return environment.get_template("report.html").render(
        card=bundle.card,
        headline=headline,
        site_warning=sites and sites.is_confounded and format_sites(sites),
        card_fields=build_card_fields(bundle.card),
        sections=nonempty_sections,
    )
