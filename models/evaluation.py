"""External validation of a trained model on a labeled table, and recalibration."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from models.bundle.card import BUNDLE_FORMAT_VERSION, TargetSpec, validate_model_name
from models.bundle.formula import FeatureMatrix, StackedFormula, score_to_probability
from models.bundle.learners import LinearLearner
from models.bundle.scoring import ModelBundle
from models.dataset.loader import (
    MIN_TEST_CLASS_SIZE,
    MIN_TRAINING_CLASS_SIZE,
    build_row_notes,
    read_labeled_table,
    require_events,
)
from models.dataset.rows import RowSelection, get_boolean_column, select_usable_rows
from models.dataset.source import TableSource
from models.dataset.strata import find_site_keys, read_levels, read_subgroups, read_subtypes
from models.errors import ModelError
from models.prediction import score_table
from models.recipes.bundling import assign_version
from models.recipes.uncertainty import estimate_uncertainty
from models.report.results import EvaluationResult
from models.tables import RawTable
from models.validation.folds import create_patient_folds
from models.validation.outcome import PatientOutcomes
from models.validation.sites import analyze_sites
from models.validation.subgroups import compute_subgroup_metrics
from models.validation.summary import (
    HeldOutPredictions,
    compute_validation_metrics,
    probability_to_score,
)

RECALIBRATION_FOLDS = 5


def evaluate_model(
    bundle: ModelBundle,
    source: TableSource,
    target: TargetSpec,
    method: str = "external test",
    subgroup_columns: Sequence[str] = (),
) -> EvaluationResult:
    """Validate `bundle` on a table of model inputs or of probabilities stored by a node."""
    card = bundle.card
    raw_table = read_labeled_table(source, target, card.column_names)
    has_stored_scores = {"model", "probability"} <= set(raw_table.keys)
    if has_stored_scores:
        raw_table = _select_model_rows(raw_table, bundle)
    timing = None if card.timing == "post-surgery" else card.timing
    rows = select_usable_rows(raw_table, target, source.id_column, timing, card.per_lesion)
    notes = build_row_notes(rows)
    if has_stored_scores:
        probability, reasons = rows.table.get_floats("probability"), ["the node withheld it"]
        if (is_out_of_range := (probability < 0) | (probability > 1)).any():
            raise rows.table.build_cell_error(
                "probability", int(is_out_of_range.argmax()), "expected 0 to 1"
            )
        positive = probability >= card.threshold
    else:
        scores, warnings = score_table(bundle, rows.table, explain=False)
        notes += warnings
        probability = np.array([score.probability for score in scores], dtype=float)
        positive = np.array([bool(score.positive) for score in scores])
        reasons = [score.withheld for score in scores if score.withheld]
    is_scored = ~np.isnan(probability)
    if not is_scored.all():
        notes.append(
            f"Predictions withheld: {(~is_scored).sum()}. The first: {reasons[0].rstrip('.')}."
        )
    if not is_scored.any():
        raise ModelError(f"No row of {source.path} could be scored. {notes[-1]}")
    rows = rows.filter_rows(is_scored, "their prediction was withheld")
    require_events(rows, MIN_TEST_CLASS_SIZE, "Validation")
    predictions = HeldOutPredictions.from_single_round(probability[is_scored], positive[is_scored])
    site_keys = find_site_keys(rows.table, None, card.column_names)
    result = summarize_predictions(rows, predictions, method, 1 - is_scored.mean(), site_keys)
    subgroups = {name: read_subgroups(rows.table, name) for name in subgroup_columns}
    return replace(result, notes=tuple(notes), subgroups=subgroups)


def summarize_predictions(
    rows: RowSelection,
    predictions: HeldOutPredictions,
    method: str,
    withheld_fraction: float | None,
    site_keys: Sequence[str],
    always_stratify: bool = False,
) -> EvaluationResult:
    """Compute the validation metrics of `predictions`: overall, by site and by subtype."""
    outcome, patients = rows.labels.outcome, rows.patients
    updates: dict[str, object] = {}
    if site_keys:
        sites = read_levels(rows.table, site_keys)
        site_metrics, predictions = analyze_sites(
            predictions, outcome, patients, sites, site_keys, always_stratify
        )
        updates["by_site"] = site_metrics
        if site_metrics.is_confounded:
            # These pool the sites, so the confounding inflates them.
            updates |= {"sensitivity": None, "specificity": None}
    subtypes = read_subtypes(rows.table)
    updates["subtypes"] = compute_subgroup_metrics(predictions, outcome, patients, subtypes)
    metrics = compute_validation_metrics(predictions, outcome, patients, method, withheld_fraction)
    return EvaluationResult(rows, predictions, metrics.model_copy(update=updates))


def recalibrate_model(bundle: ModelBundle, evaluation: EvaluationResult, name: str) -> ModelBundle:
    """Return a copy of `bundle` calibrated to `evaluation`, with the same ranking."""
    validate_model_name(name)
    rows, predictor = evaluation.rows, bundle.fitted.predictor
    require_events(rows, MIN_TRAINING_CLASS_SIZE, "Recalibration")
    outcome = rows.labels.outcome
    if outcome.link != predictor.link:
        raise ModelError(
            "Recalibration needs follow-up times exactly when the model was trained with them."
        )
    score = probability_to_score(evaluation.predictions.probability[0], predictor.link)
    calibration = _fit_calibration(score, outcome)
    if calibration.weights[0] <= 0:
        raise ModelError("The model cannot be recalibrated: its calibration slope is not positive.")
    # The new card's calibration metrics are cross-validated.
    held_out_scores, groups = np.zeros(len(score)), np.zeros(len(score), dtype=int)
    folds = create_patient_folds(outcome.labels, rows.patients, RECALIBRATION_FOLDS, seed=0)
    for train_indices, test_indices in folds:
        held_out_scores[test_indices] = _fit_calibration(
            score[train_indices], outcome.select_rows(train_indices)
        ).compute_scores(score[test_indices, None])
    predictions = HeldOutPredictions(
        score_to_probability(held_out_scores, predictor.link)[None],
        evaluation.predictions.positive,
        groups[None],
    )
    method = "local test, recalibrated"
    validation = compute_validation_metrics(
        predictions, outcome, rows.patients, method, evaluation.validation.withheld
    )
    ranking_fields = {"auc", "auc_interval", "c_index", "c_index_interval"}
    ranking_fields |= {"sensitivity", "specificity", "subtypes", "by_site"}
    validation = validation.model_copy(
        update={name: getattr(evaluation.validation, name) for name in ranking_fields}
    )

    cutoff = calibration.compute_scores(
        probability_to_score(np.array([[predictor.threshold]]), predictor.link)
    )
    threshold = float(score_to_probability(cutoff, predictor.link)[0])
    formula = StackedFormula(parts=(predictor.formula,), learner=calibration)
    predictor = predictor.model_copy(update={"formula": formula, "threshold": threshold})
    check_probabilities = predictor.predict_probability(
        FeatureMatrix.from_array(bundle.fitted.check_rows, bundle.columns)
    )
    original_card = bundle.card
    uncertainty = original_card.uncertainty and estimate_uncertainty(
        predictions.probability[0],
        outcome,
        rows.patients,
        original_card.uncertainty.variance * float(calibration.weights[0]) ** 2,
    )
    note = (
        f"Recalibrated from {original_card.name} {original_card.version} on {validation.patients} "
        "local patients."
    )
    card = original_card.model_validate(
        original_card.model_dump()
        | {"name": name, "threshold": threshold, "validation": validation}
        | {"format": BUNDLE_FORMAT_VERSION, "uncertainty": uncertainty}
        | {
            "other_validations": (original_card.validation, *original_card.other_validations),
            "notes": (note, *original_card.notes),
        }
        | {
            "synthetic": original_card.synthetic
            or bool(get_boolean_column(rows.table, "synthetic").any())
        }
    )
    fitted = bundle.fitted.model_copy(
        update={"predictor": predictor, "check_probabilities": check_probabilities}
    )
    return assign_version(ModelBundle(card, fitted))


def _fit_calibration(score: np.ndarray, outcome: PatientOutcomes) -> LinearLearner:
    fit = outcome.fit_regression(score[:, None], ridge=0.1)
    return LinearLearner(weights=fit.weights, intercept=fit.intercept)


def _select_model_rows(raw_table: RawTable, bundle: ModelBundle) -> RawTable:
    """Return the rows of stored scores that match the name and version of `bundle`."""
    is_model_row = raw_table.get_strings("model") == bundle.card.name
    if "version" in raw_table.keys:
        is_model_row &= raw_table.get_strings("version") == bundle.card.version
    if not is_model_row.any():
        card = bundle.card
        raise ModelError(f"{raw_table.path} holds no score of {card.name}, version {card.version}.")
    return raw_table.select_rows(is_model_row)
