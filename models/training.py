"""Training of a validated model bundle from a table."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from models.bundle.acquisition import find_dependent_inputs
from models.bundle.card import FeatureSetRef, Interval, ModelCard, ModelInput, validate_model_name
from models.bundle.scoring import encode_inputs
from models.clinical.variables import VARIABLES
from models.dataset import TrainingRequest
from models.dataset.groups import build_comparison_groups, get_group_columns
from models.dataset.independence import validate_test_table
from models.dataset.inputs import InputReader
from models.dataset.loader import TrainingDataset, build_row_notes, load_dataset
from models.dataset.rows import (
    get_boolean_column,
    get_pipeline_names,
    get_treatment_days,
    read_feature_set_ref,
)
from models.dataset.source import TableSource
from models.dataset.strata import (
    SCANNER_KEYS,
    find_common_levels,
    find_site_keys,
    read_levels,
    read_subgroups,
)
from models.errors import ModelError
from models.evaluation import evaluate_model, summarize_predictions
from models.recipes.auto import AutoRecipe
from models.recipes.base import Recipe
from models.recipes.bundling import assign_version, create_bundle, fit_domain, get_used_inputs
from models.recipes.catalog import RECIPE_NAMES, get_recipe_class
from models.recipes.cross_validation import ProgressCallback, RecipeComparison, cross_validate
from models.recipes.uncertainty import estimate_refit_variance, estimate_uncertainty
from models.report.results import CLINICAL_BASELINE_LABEL, TrainingResult
from models.validation.summary import HeldOutPredictions

# Tolerance between scans that are scheduled for the same point in treatment.
SCHEDULING_TOLERANCE_DAYS = 7
ORGAN_BY_RECIPE = dict.fromkeys(("shrinkage", "cad-pcr", "nodes", "prognosis"), "breast") | {
    "rectal": "rectum"
}
INPUT_PATTERN_BY_ORGAN = {
    "breast": r"(baseline_)?(er|pr|hr|her2|subtype|menopause|extent_mm|ftv_ml|DCE)(_.*)?",
    "rectum": r"anal_verge_cm|cea|occult_blood|length_mm|largest_area_mm2",
}


def train_model(
    request: TrainingRequest, on_progress: ProgressCallback = lambda done, total: None
) -> TrainingResult:
    validate_model_name(request.name)
    recipe_class = get_recipe_class(request.recipe)
    if request.target.time and not recipe_class.supports_survival:
        raise ModelError(f"{request.recipe} takes no follow-up times; prognosis and auto do.")
    dataset = load_dataset(request)
    feature_set, pipelines = (
        read_feature_set_ref(dataset.rows.table),
        _resolve_pipelines(request, dataset),
    )
    notes = [*dataset.notes, *(validate_test_table(request, dataset) if request.test else ())]
    recipe = recipe_class(
        blocks=get_group_columns(dataset.groups),
        random_state=request.seed,
        allow_patient_rows=request.allow_patient_rows,
        icc_threshold=request.icc_threshold,
    )
    table, rounds = dataset.rows.table, request.rounds or recipe_class.default_rounds
    site_keys = find_site_keys(table, request.site_column, dataset.values)
    cross_validation = cross_validate(
        recipe,
        dataset.sample,
        rounds,
        _build_comparisons(request, recipe, dataset.inputs),
        request.jobs,
        on_progress,
        read_levels(table, site_keys[:1]) if request.site_column else None,
    )

    predictor, sample = cross_validation.final_fit.predictor, cross_validation.final_sample
    inputs = get_used_inputs(dataset.inputs, predictor)
    if not any(model_input.source == "feature" for model_input in inputs):
        feature_set = None
    harmonizer = cross_validation.harmonizer
    harmonizer = harmonizer and harmonizer.select_columns(set(predictor.columns))
    if harmonizer and not harmonizer.columns:
        harmonizer = None
    notes += _iter_deployment_warnings(inputs, pipelines, feature_set)
    notes += _iter_harmonization_notes(request, dataset) if harmonizer else ()
    internal_evaluation = replace(
        summarize_predictions(
            dataset.rows,
            cross_validation.predictions,
            cross_validation.method,
            fit_domain(inputs, sample)[1],
            site_keys,
            always_stratify=bool(request.site_column),
        ),
        subgroups=dataset.subgroups,
        clinical_predictions=cross_validation.comparisons.get(CLINICAL_BASELINE_LABEL),
    )
    card = ModelCard(
        name=request.name,
        version="",
        recipe=request.recipe,
        endpoint=dataset.rows.labels.endpoint,
        definition=dataset.rows.labels.definition,
        target=request.target,
        pipelines=pipelines,
        timing=dataset.timing,
        days_since_start=_get_treatment_day_range(dataset),
        per_lesion=request.per_lesion,
        synthetic=bool(get_boolean_column(table, "synthetic").any()),
        feature_set=feature_set,
        inputs=inputs,
        scanner_columns=dataset.scanner_keys if harmonizer else (),
        scanners=harmonizer.scanners if harmonizer else (),
        validation=internal_evaluation.validation,
        uncertainty=estimate_uncertainty(
            predictor.predict_probability(sample.matrix),
            sample.outcome,
            sample.patients,
            estimate_refit_variance(recipe, sample),
        ),
        notes=tuple(notes),
    )
    acquisition = {
        column: levels
        for column in find_dependent_inputs(card)
        if (levels := find_common_levels(table, column))
    }
    card = card.model_copy(update={"acquisition": acquisition})
    bundle = assign_version(create_bundle(card, predictor, sample, harmonizer))
    result = TrainingResult(request, bundle, dataset, cross_validation, internal_evaluation, None)
    return _add_external_test(result, request.test_source) if request.test_source else result


def _add_external_test(result: TrainingResult, source: TableSource) -> TrainingResult:
    """Score the test table once, with the model and with a model of the clinical inputs alone."""
    request, bundle, dataset = result.request, result.bundle, result.dataset
    evaluation = evaluate_model(bundle, source, request.target)
    subgroups = {
        name: read_subgroups(evaluation.rows.table, name, dataset.rows.table)
        for name in request.subgroup_columns
    }
    evaluation = replace(evaluation, subgroups=subgroups)
    if result.internal_evaluation.clinical_predictions:
        inputs, table = build_comparison_groups(dataset.inputs)["Clinical"], evaluation.rows.table
        columns = InputReader(table).read_inputs(inputs)
        values = {name: column.values for name, column in columns.items()}
        matrix = encode_inputs(inputs, values, len(table.line_numbers))
        if harmonizer := result.cross_validation.harmonizer:
            scanners = read_levels(table, dataset.scanner_keys).tolist()
            matrix = harmonizer.select_columns(values).transform_matrix(matrix, scanners)
        sample = result.cross_validation.final_sample.select_columns(list(matrix.column_indices))
        predictor = AutoRecipe(random_state=request.seed).fit_sample(sample).predictor
        predictions = HeldOutPredictions.from_single_round(
            predictor.predict_probability(matrix), predictor.predict_labels(matrix)
        )
        evaluation = replace(evaluation, clinical_predictions=predictions)
    card_updates = {
        "validation": evaluation.validation,
        "other_validations": (bundle.card.validation,),
        "notes": (
            *bundle.card.notes,
            *(f"External test: {note}" for note in build_row_notes(evaluation.rows)),
        ),
    }
    bundle = replace(bundle, card=bundle.card.model_copy(update=card_updates))
    return replace(result, bundle=bundle, test_evaluation=evaluation)


def _iter_harmonization_notes(request: TrainingRequest, dataset: TrainingDataset) -> Iterator[str]:
    if not set(dataset.scanner_keys) <= set(SCANNER_KEYS):
        yield (
            f"A node cannot supply {dataset.scanner_keys[0]}, so it withholds this model. It knows "
            f"a scanner by {', '.join(SCANNER_KEYS)}."
        )
    if request.site_column:
        yield (
            "In validation, a scanner of the held-out site alone was harmonised by its own inputs, "
            "without its outcomes. In use, a scanner that the model has not seen is withheld."
        )


def _iter_deployment_warnings(
    inputs: tuple[ModelInput, ...], pipelines: tuple[str, ...], feature_set: FeatureSetRef | None
) -> Iterator[str]:
    """Yield a note for each condition that prevents a node from using the model."""
    if not inputs:
        yield "No input was selected, so the model gives everyone the prevalence."
    if not pipelines:
        yield "No pipeline is named, so the model scores tables only; --pipeline names one."
    if feature_set is None and any(model_input.source == "feature" for model_input in inputs):
        yield "The table names no feature set, so a node cannot extract these features."
    # The built-in feature sets are named after the recipes.
    if feature_set and not feature_set.definition and feature_set.name not in RECIPE_NAMES:
        yield "No .feature-set.json lay beside the table, so a node cannot extract these features."
    known_names = {*VARIABLES, "subtype"}
    if unsupported_names := [
        i.name for i in inputs if i.source == "clinical" and i.name not in known_names
    ]:
        yield f"A node cannot supply {', '.join(unsupported_names)}."


def _build_comparisons(
    request: TrainingRequest, recipe: Recipe, inputs: tuple[ModelInput, ...]
) -> dict[str, RecipeComparison]:
    comparisons: dict[str, RecipeComparison] = {}
    groups = build_comparison_groups(inputs)
    columns = get_group_columns(groups)
    if "Clinical" in groups and "Radiomics" in groups:
        comparisons[CLINICAL_BASELINE_LABEL] = (
            AutoRecipe(random_state=request.seed),
            columns["Clinical"],
        )
    if request.input_groups:
        # The group of all inputs is the model itself.
        subset_names = (
            name for name, group_inputs in groups.items() if len(group_inputs) < len(inputs)
        )
        comparisons |= {name: (recipe, columns[name]) for name in subset_names}
    return comparisons


def _resolve_pipelines(request: TrainingRequest, dataset: TrainingDataset) -> tuple[str, ...]:
    known_names = [name for names in request.pipelines_by_organ.values() for name in names]
    if unknown_names := set(request.pipelines) - set(known_names):
        raise ModelError(
            f"There is no pipeline {min(unknown_names)}. They are {', '.join(known_names)}."
        )
    if explicit_pipelines := request.pipelines or get_pipeline_names(dataset.rows.table):
        return explicit_pipelines
    organs = {
        organ
        for organ, names in INPUT_PATTERN_BY_ORGAN.items()
        if any(re.fullmatch(names, model_input.name) for model_input in dataset.inputs)
    }
    inferred_organ = organs.pop() if len(organs) == 1 else None
    organ = dataset.rows.labels.organ or inferred_organ or ORGAN_BY_RECIPE.get(request.recipe)
    return request.pipelines_by_organ.get(organ or "", ())


def _get_treatment_day_range(dataset: TrainingDataset) -> Interval | None:
    """Return the range of treatment days of an on-treatment `dataset`, or None if unknown."""
    if dataset.timing != "on-treatment":
        return None
    days = get_treatment_days(dataset.rows.table)
    if np.isnan(days).mean() > 0.5:
        return None
    first_day, last_day = float(np.nanmin(days)), float(np.nanmax(days))
    return max(1.0, first_day - SCHEDULING_TOLERANCE_DAYS), last_day + SCHEDULING_TOLERANCE_DAYS
