"""Scoring of a study: baseline comparison, prediction and triage."""

from typing import NamedTuple

from models.registry import ModelRegistry
from node.config.loader import Config
from node.scoring.applicability import is_model_relevant
from node.scoring.context import build_study_context
from node.scoring.inputs import build_feature_requests
from node.scoring.patient import PatientRecord
from node.scoring.predictions import predict_study
from node.scoring.triage import assign_priority
from pipelines.findings import Findings, LesionPrediction
from pipelines.options import FeatureRequest


class ScoringResult(NamedTuple):
    findings: Findings
    # Predictions of shadow models, which are stored but never reported.
    shadow_predictions: tuple[LesionPrediction, ...] = ()
    # Features that a model requires and that re-analysis of the images would supply.
    missing_features: tuple[FeatureRequest, ...] = ()


def score_study(
    findings: Findings, patient: PatientRecord, registry: ModelRegistry, config: Config
) -> ScoringResult:
    """Compare `findings` with the baseline, predict and triage. Idempotent."""
    if findings.priority == "not-assessed":
        return ScoringResult(findings)
    context = build_study_context(findings, patient, config.clinical)
    results = [
        (entry, model_result)
        for entry in registry.list_entries()
        if is_model_relevant(entry.card, context)
        for model_result in predict_study(entry, context, config.analysis)
    ]
    active_results = [
        (entry.card, model_result) for entry, model_result in results if not entry.shadow
    ]
    predicted_endpoints = {
        card.endpoint
        for card, model_result in active_results
        if not model_result.prediction.withheld
    }
    # Omit a withheld prediction for another treatment phase if its endpoint has a prediction.
    reported_results = [
        model_result
        for card, model_result in active_results
        if not (
            model_result.prediction.withheld
            and card.timing != context.timing
            and card.endpoint in predicted_endpoints
        )
    ]
    predictions = tuple(model_result.prediction for model_result in reported_results)
    assumptions = [
        *context.assumptions,
        *(
            assumption
            for model_result in reported_results
            for assumption in model_result.assumptions
        ),
    ]
    priority, reason = assign_priority(context, predictions, config.triage)
    updates = {
        "priority": priority,
        "reason": reason,
        "predictions": predictions,
        "assumptions": tuple(dict.fromkeys(assumptions)),
    }
    return ScoringResult(
        context.findings.model_copy(update=updates),
        tuple(model_result.prediction for entry, model_result in results if entry.shadow),
        build_feature_requests(
            entry.card for entry, model_result in results if model_result.needs_features
        ),
    )
