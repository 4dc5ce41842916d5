"""Predictions of one model for a study, or the reasons for withholding them."""

from collections.abc import Sequence
from typing import NamedTuple

from models.bundle.acquisition import build_acquisition_warnings
from models.bundle.card import FeatureSetRef, ModelCard, get_base_quantity_name
from models.errors import ModelError, PrognodeError
from models.formatting import format_truncated_list
from models.registry import RegistryEntry, load_bundle
from node.clinical.selection import ClinicalValueSelection
from node.scoring.applicability import (
    get_baseline_exclusion_reason,
    get_candidate_tracks,
    get_exclusion_reason,
    select_tumors_to_score,
)
from node.scoring.context import StudyContext
from node.scoring.inputs import (
    build_acquisition_columns,
    build_feature_requests,
    build_track_input_row,
)
from node.scoring.matching import LesionTrack
from node.text import format_input_label, format_sentence
from pipelines.features.sets import resolve_feature_set
from pipelines.findings import (
    Lesion,
    LesionPrediction,
    PredictionContribution,
    Scanner,
    Side,
    SubtypeEvidence,
)
from pipelines.options import AnalysisSettings

MAX_LISTED_INPUTS = 4
# Distinguishes the titles of models with the same endpoint and different timing.
_ENDPOINT_SUFFIXES = {
    "on-treatment": ", predicted during treatment",
    "pre-surgery": ", predicted before surgery",
}
OUTDATED_FEATURES_MESSAGE = (
    "This model was trained on features computed another way; train it again."
)
# The report names all inputs of a model with at most this many.
MAX_SOLE_INPUTS = 3


class PredictionResult(NamedTuple):
    prediction: LesionPrediction
    assumptions: tuple[str, ...] = ()
    # True if re-analysis of the images would supply the missing features.
    needs_features: bool = False


def predict_study(
    entry: RegistryEntry, context: StudyContext, analysis_settings: AnalysisSettings
) -> list[PredictionResult]:
    card = entry.card
    if reason := get_exclusion_reason(card, context):
        return [_create_withheld_result(card, reason)]
    if tumors := select_tumors_to_score(card, context):
        return [
            _predict_tumor(entry, context, side, track, analysis_settings) for side, track in tumors
        ]
    return [_create_withheld_result(card, _format_no_cancer_reason(card, context))]


def _predict_tumor(
    entry: RegistryEntry,
    context: StudyContext,
    side: Side | None,
    track: LesionTrack,
    analysis_settings: AnalysisSettings,
) -> PredictionResult:
    card = entry.card
    lesion_number = track.current_lesions[0].number if track.current_lesions else None
    if withheld_result := _check_features(card, track, lesion_number, analysis_settings):
        return withheld_result
    selection = context.select_clinical_values(side, is_surgical=card.timing == "post-surgery")
    row = build_track_input_row(
        context, track, selection, card.feature_set.name if card.feature_set else None
    )
    names = [item.name for item in card.inputs]
    # Imputation would hide a conflict that a user must resolve.
    if conflicts := [name for name in names if name in selection.conflicts]:
        return _create_withheld_result(
            card, _format_missing_inputs(conflicts, context, selection, track), lesion_number
        )
    if card.acquisition or card.scanners:
        if reason := get_baseline_exclusion_reason(card, context, track):
            return _create_withheld_result(card, reason, lesion_number)
        reference_index = track.current_lesions[0].outline.reference if track.current_lesions else 0
        row |= build_acquisition_columns(context.findings, reference_index)
    try:
        bundle = load_bundle(entry.path)
        score = bundle.score_patient(row)
    except ModelError:
        return _create_withheld_result(
            card, "The model's files are damaged; `prognode check` says how.", lesion_number
        )
    if score.missing:
        reason = _format_missing_inputs(score.missing, context, selection, track)
        return _create_withheld_result(card, reason, lesion_number)
    # Also stored for a case outside the training data, since that is the strongest drift.
    prediction = _create_prediction(card, lesion_number).model_copy(
        update={"inputs": bundle.select_leading_inputs(row)}
    )
    if score.probability is None:
        withheld_reason = format_sentence(score.withheld or "")
        return PredictionResult(prediction.model_copy(update={"withheld": withheld_reason}))
    prediction = prediction.model_copy(
        update={
            "probability": score.probability,
            "interval": score.interval,
            "base_rate": card.validation.observed,
            "subtype": _build_subtype_evidence(card, row.get("subtype")),
            "sole_inputs": tuple(names) if len(names) <= MAX_SOLE_INPUTS else (),
            "imputed": score.imputed,
            "contributions": tuple(
                PredictionContribution(**contribution._asdict())
                for contribution in score.contributions
            ),
        }
    )
    return PredictionResult(prediction, _collect_assumptions(card, context, selection))


def _build_subtype_evidence(card: ModelCard, subtype: object) -> SubtypeEvidence | None:
    if not (metrics := card.get_subtype_metrics(subtype)):
        return None
    return SubtypeEvidence(
        name=metrics.name,
        patient_count=metrics.patients,
        event_count=metrics.events,
        base_rate=metrics.base_rate,
        performance=f"{metrics.summary}, {metrics.method}",
        has_shown_skill=metrics.has_shown_skill,
    )


def _collect_assumptions(
    card: ModelCard, context: StudyContext, selection: ClinicalValueSelection
) -> tuple[str, ...]:
    timeline = context.timeline
    is_timing_uncertain = timeline.is_assumed or card.timing != timeline.timing
    sentences = (
        [timeline.explanation] if is_timing_uncertain and card.timing != "post-surgery" else []
    )
    if (
        card.needs_untreated
        and not timeline.treatment_start
        and "neoadjuvant" not in selection.values
    ):
        sentences.append("No treatment before surgery is on file, so none is assumed.")
    if card.timing == "on-treatment" and not card.days_since_start:
        sentences.append(f"{card.name} names no days of treatment, so it is applied on any.")
    # A new sentence would resend each result of 0.1.0, which recorded no scanner.
    may_be_stored_result = card.format == 1 and context.findings.scanner == Scanner()
    for column in () if may_be_stored_result else build_acquisition_warnings(card):
        sentences.append(f"{card.name} is assumed to have been trained with this {column}.")
    for item in card.inputs:
        for name in ("hr", "her2") if item.name == "subtype" else (item.name,):
            sentences += selection.assumptions.get(name, ())
    return tuple(sentences)


def _check_features(
    card: ModelCard,
    track: LesionTrack,
    lesion_number: int | None,
    analysis_settings: AnalysisSettings,
) -> PredictionResult | None:
    if not card.feature_set or not card.feature_names:
        return None
    if not track.current_lesions:
        return _create_withheld_result(card, "There is no lesion to take image features from.")
    feature_set = card.feature_set
    names = [item.name for item in card.inputs if item.source == "feature"]
    baseline_feature_names = [
        get_base_quantity_name(name) for name in names if get_base_quantity_name(name) != name
    ]
    requirements = [(track.current_lesions[0], card.feature_names)]
    requirements += [
        (lesion, tuple(baseline_feature_names))
        for lesion in track.baseline_lesions[:1]
        if baseline_feature_names
    ]
    if all(_has_features(lesion, feature_set, features) for lesion, features in requirements):
        return None
    if _compute_current_fingerprint(card, analysis_settings) != feature_set.fingerprint:
        return _create_withheld_result(card, OUTDATED_FEATURES_MESSAGE, lesion_number)
    reason = "The image features that this model needs have not been extracted."
    return _create_withheld_result(card, reason, lesion_number)._replace(needs_features=True)


def _has_features(lesion: Lesion, feature_set: FeatureSetRef, names: Sequence[str]) -> bool:
    stored_features = lesion.features.get(feature_set.name)
    if stored_features is None or stored_features.fingerprint != feature_set.fingerprint:
        return False
    return all(name in stored_features.values or name in stored_features.missing for name in names)


def _compute_current_fingerprint(
    card: ModelCard, analysis_settings: AnalysisSettings
) -> str | None:
    try:
        return resolve_feature_set(build_feature_requests([card])[0], analysis_settings).fingerprint
    except PrognodeError:
        return None


def _format_no_cancer_reason(card: ModelCard, context: StudyContext) -> str:
    side = next(iter(get_candidate_tracks(context)), None)
    selection = context.select_clinical_values(side, is_surgical=card.timing == "post-surgery")
    clinical_inputs = [item.name for item in card.inputs if item.source == "clinical"]
    missing_inputs = [name for name in clinical_inputs if name not in selection.values]
    side_text = f" for the {side} breast" if side else ""
    reason = f"No cancer is on file{side_text} at this time, and no reader has outlined a tumour."
    if missing_inputs:
        return (
            f"{reason} "
            f"{_format_missing_inputs(missing_inputs, context, selection, LesionTrack((), ()))}"
        )
    cause = next(iter(selection.exclusion_reasons.values()), context.patient.ambiguity_reason)
    return f"{reason} {format_sentence(cause)}" if cause else reason


def _format_missing_inputs(
    names: Sequence[str],
    context: StudyContext,
    selection: ClinicalValueSelection,
    track: LesionTrack,
) -> str:
    """List the missing inputs in `names`, with their causes where known."""
    labels = format_truncated_list(list(map(format_input_label, names)), MAX_LISTED_INPUTS)
    causes = dict.fromkeys(
        _get_missing_input_reason(name, context, selection, track)
        for name in names[:MAX_LISTED_INPUTS]
    )
    return " ".join(map(format_sentence, filter(None, (f"Missing {labels}", *causes))))


def _get_missing_input_reason(
    name: str, context: StudyContext, selection: ClinicalValueSelection, track: LesionTrack
) -> str:
    if name in selection.exclusion_reasons:
        return selection.exclusion_reasons[name]
    if get_base_quantity_name(name) != name and not track.baseline_lesions:
        return "no baseline study shows this tumour"
    for lesion in track.current_lesions[:1]:
        for reasons in (lesion.withheld, *(values.missing for values in lesion.features.values())):
            if name in reasons:
                return reasons[name]
    return context.patient.ambiguity_reason


def _create_prediction(card: ModelCard, lesion_number: int | None) -> LesionPrediction:
    return LesionPrediction(
        model=card.name,
        version=card.version,
        endpoint=card.endpoint + _ENDPOINT_SUFFIXES.get(card.timing, ""),
        performance=card.performance,
        lesion=lesion_number,
    )


def _create_withheld_result(
    card: ModelCard, reason: str, lesion_number: int | None = None
) -> PredictionResult:
    return PredictionResult(
        _create_prediction(card, lesion_number).model_copy(
            update={"withheld": format_sentence(reason)}
        )
    )
