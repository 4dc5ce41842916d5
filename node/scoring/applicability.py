"""Applicability of a model to a study and to its tumors."""

from models.bundle.acquisition import (
    find_dependent_inputs,
    get_acquisition_exclusion_reason,
    get_scanner_name,
)
from models.bundle.card import ModelCard, get_base_quantity_name
from node.scoring.context import StudyContext
from node.scoring.inputs import build_acquisition_columns, get_lesion_track
from node.scoring.matching import LesionTrack
from node.scoring.tracking import is_target_lesion
from pipelines.findings import Side

_TIMING_DESCRIPTIONS = {
    "pre-treatment": "before treatment",
    "on-treatment": "during treatment",
    "pre-surgery": "at the end of treatment, before surgery",
}


def is_model_relevant(card: ModelCard, context: StudyContext) -> bool:
    """Return whether to report `card` at all, even as a withheld prediction."""
    if context.findings.pipeline not in card.pipelines:
        return False
    if card.omitted_outside_days and not _is_within_treatment_days(card, context):
        return False
    if card.timing == "post-surgery":
        return context.timing == "post-surgery" or any(
            value.surgical for value in context.patient.values
        )
    if context.timing == "post-surgery" or not (
        context.findings.confident_lesions or context.baseline_tumors
    ):
        return False
    return card.timing == "pre-treatment" or context.timing not in ("pre-treatment", None)


def get_exclusion_reason(card: ModelCard, context: StudyContext) -> str | None:
    """Return why `card` does not apply to the study regardless of inputs, or None."""
    timeline = context.timeline
    if card.synthetic and not context.findings.identity.synthetic:
        return "This model was trained on generated studies and never scores a real patient."
    if card.needs_untreated and (treatment_note := _describe_neoadjuvant_treatment(context)):
        return f"This model applies only with no treatment before surgery. {treatment_note}"
    if card.timing == "post-surgery":
        return None
    if card.timing != "pre-treatment" and context.response.uncertainty_reason:
        return f"The change since baseline is uncertain, as {context.response.uncertainty_reason}."
    if card.timing != "pre-treatment" and card.days_since_start:
        first_day, last_day = card.days_since_start
        if not _is_within_treatment_days(card, context):
            return (
                f"This model applies from day {first_day:g} to {last_day:g} of treatment. "
                f"{timeline.explanation}"
            )
        # The card's `days_since_start` takes precedence over the site's heuristic for the end of
        # treatment.
        if timeline.timing in ("on-treatment", "pre-surgery") and not timeline.is_end_known:
            return None
    if card.timing != timeline.timing:
        return f"This model applies {_TIMING_DESCRIPTIONS[card.timing]}. {timeline.explanation}"
    return None


def get_baseline_exclusion_reason(
    card: ModelCard, context: StudyContext, track: LesionTrack
) -> str | None:
    """Return why the baseline's acquisition does not suit the inputs that `card` takes from it."""
    baseline = context.timeline.baseline
    if not baseline or not track.baseline_lesions:
        return None
    baseline_inputs = {name for name in card.column_names if get_base_quantity_name(name) != name}
    acquisition = build_acquisition_columns(baseline, track.baseline_lesions[0].outline.reference)
    current_scanner = get_scanner_name(card, build_acquisition_columns(context.findings, 0))
    if baseline_inputs and get_scanner_name(card, acquisition) != current_scanner:
        return "The model is harmonised by scanner, and the baseline is from another scanner."
    if any(map(baseline_inputs.intersection, find_dependent_inputs(card).values())) and (
        reason := get_acquisition_exclusion_reason(card, acquisition)
    ):
        return f"For the baseline study, {reason}."
    return None


def _is_within_treatment_days(card: ModelCard, context: StudyContext) -> bool:
    start_date, study_date = context.timeline.treatment_start, context.findings.identity.study_date
    if not (card.days_since_start and start_date and study_date):
        return False
    return card.days_since_start[0] <= (study_date - start_date).days <= card.days_since_start[1]


def select_tumors_to_score(
    card: ModelCard, context: StudyContext
) -> list[tuple[Side | None, LesionTrack]]:
    """Return the primary tumor of each breast with known cancer.

    For a per-lesion model, return all tumors of those breasts.
    """
    is_surgical = card.timing == "post-surgery"
    selected: list[tuple[Side | None, LesionTrack]] = []
    for side, tracks in get_candidate_tracks(context).items():
        manual_tracks = [
            candidate
            for candidate in tracks
            if any(
                part.source == "seg"
                for part in (*candidate.baseline_lesions, *candidate.current_lesions)
            )
        ]
        confirmed_tracks = (
            tracks
            if context.select_clinical_values(side, is_surgical).has_cancer
            else manual_tracks
        )
        selected += [
            (side, track)
            for track in (confirmed_tracks if card.per_lesion else confirmed_tracks[:1])
        ]
    if is_surgical:
        # The tumor has been resected, so its breast may show no lesion.
        sides = {value.side for value in context.patient.values if value.surgical}
        unmatched_sides = (sides if not selected else sides - {None}) - {
            side for side, _ in selected
        }
        selected += [
            (side, LesionTrack((), ()))
            for side in sorted(unmatched_sides, key=str)
            if context.select_clinical_values(side, is_surgical).has_cancer
        ]
    return selected


def get_candidate_tracks(context: StudyContext) -> dict[Side | None, list[LesionTrack]]:
    """Group tracks by side: tracked from baseline first, then index, then by size."""
    tracks = [get_lesion_track(context, lesion) for lesion in context.findings.confident_lesions]
    tracks += [
        track for track in context.tracks if is_target_lesion(track) and not track.current_lesions
    ]
    tracks_by_side: dict[Side | None, list[LesionTrack]] = {}
    for track in sorted(tracks, key=_get_track_sort_key):
        lesion = (track.current_lesions or track.baseline_lesions)[0]
        if lesion.suspicious or track.baseline_lesions or lesion.side not in tracks_by_side:
            tracks_by_side.setdefault(lesion.side, []).append(track)
    return tracks_by_side


def _get_track_sort_key(track: LesionTrack) -> tuple[bool, ...]:
    has_index_lesion = any(
        lesion.is_index for lesion in track.baseline_lesions or track.current_lesions
    )
    return (
        not track.baseline_lesions,
        not has_index_lesion,
        not any(lesion.suspicious for lesion in track.current_lesions),
    )


def _describe_neoadjuvant_treatment(context: StudyContext) -> str:
    """Describe any known or possible treatment before surgery, or return ""."""
    timeline = context.timeline
    recorded_values = {
        value.value for value in context.patient.values if value.name == "neoadjuvant"
    }
    if 1 in recorded_values:
        return "Such treatment is on file."
    if timeline.treatment_start and timeline.surgery_date:
        return (
            f"Treatment started on {timeline.treatment_start}."
            if timeline.treatment_start < timeline.surgery_date
            else ""
        )
    if recorded_values:
        return ""
    if timeline.treatment_start:
        return (
            f"Treatment started on {timeline.treatment_start}, and no earlier surgery date is on "
            "file."
        )
    return "" if timeline.timing in ("pre-treatment", "post-surgery") else timeline.explanation
