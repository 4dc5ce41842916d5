"""Response classification by RECIST 1.1 thresholds, and per-lesion growth checks."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from node.scoring.growth import (
    MIN_CHANGE_MM,
    MIN_UNTREATED_GROWTH_MM,
    PARTIAL_RESPONSE_PCT,
    LesionGrowth,
    has_grown,
    has_shrunk,
    iter_growing_lesions,
)
from node.scoring.matching import LesionTrack, get_imaged_sides, match_lesions
from node.scoring.priors import get_study_date
from node.scoring.timeline import TreatmentTimeline
from node.scoring.tracking import compute_change, compute_sizes, is_new_disease, is_target_lesion
from node.text import format_response_scope, format_site
from pipelines.findings import Findings, Lesion

ResponseCategory = Literal["complete-response", "partial-response", "stable", "progression"]
ResponseStatus = Literal["no-baseline", "negative-baseline", "unevaluable", "categorized"]

# One cycle of chemotherapy.
MIN_RESPONSE_DAYS = 21
_NO_CATEGORY_PREFIX = "No size category"
_NEGATIVE_BASELINE_MESSAGE = "The baseline showed no suspicious lesion here"


class ResponseAssessment(NamedTuple):
    status: ResponseStatus = "no-baseline"
    category: ResponseCategory | None = None
    # The report's sentence on `status` and `category`, and the method by which they were assigned.
    conclusion: str = ""
    method: str = ""
    # Why the size comparison is unreliable.
    uncertainty_reason: str = ""
    # Tumors that have grown, regardless of the sum of diameters.
    growing_lesions: tuple[LesionGrowth, ...] = ()

    @property
    def summary(self) -> str:
        return f"{self.conclusion} {self.method}".strip()


def assess_response(
    findings: Findings,
    baseline: Findings,
    timeline: TreatmentTimeline,
    tracks: Sequence[LesionTrack],
) -> ResponseAssessment:
    visits = [(study, match_lesions(baseline, study)) for study in timeline.interim_studies]
    interim_tracks = [
        track
        for study, visit_tracks in visits
        for track in visit_tracks
        if track.baseline_lesions
        and track.baseline_lesions[0].side in get_imaged_sides(study) | {None}
    ]
    growing_lesions = tuple(
        iter_growing_lesions(tracks, interim_tracks, get_min_growth_mm(timeline))
    )
    uncertainty_reason = next(_iter_uncertainty_reasons(findings, baseline, timeline, tracks), "")
    targets = list(filter(is_target_lesion, tracks))
    sides = {track.baseline_lesions[0].side for track in targets}
    unimaged_sides = (
        {lesion.side for lesion in baseline.lesions if lesion.suspicious} - sides - {None}
    )
    unevaluable_reason = uncertainty_reason
    for side in unimaged_sides:
        unevaluable_reason = f"the {side} breast, which had a suspicious lesion, is not shown again"
    if not targets:
        suffix = "; a suspicious lesion has appeared" if any(map(is_new_disease, tracks)) else ""
        prefix = (
            f"{_NO_CATEGORY_PREFIX}, as {unevaluable_reason}"
            if unimaged_sides
            else _NEGATIVE_BASELINE_MESSAGE
        )
        status: ResponseStatus = "unevaluable" if unimaged_sides else "negative-baseline"
        return ResponseAssessment(
            status, None, f"{prefix}{suffix}.", growing_lesions=growing_lesions
        )
    interim_sums = [
        _sum_current_diameters(
            [
                track
                for track in visit_tracks
                if is_target_lesion(track) and track.baseline_lesions[0].side in sides
            ]
        )
        for study, visit_tracks in visits
        if sides <= get_imaged_sides(study) | {None}
    ]
    has_new_lesion = any(_is_progression(track, baseline) for track in tracks)
    category, description = _classify_response(
        targets, interim_sums, has_new_lesion, unevaluable_reason
    )
    if category is None:
        return ResponseAssessment(
            "unevaluable", None, f"{description}.", "", uncertainty_reason, growing_lesions
        )
    method = f"Size category by RECIST 1.1 thresholds, {format_response_scope(findings)}."
    return ResponseAssessment(
        "categorized", category, f"{description}.", method, uncertainty_reason, growing_lesions
    )


def find_unresolved_tumors(
    findings: Findings,
    baseline: Findings,
    timeline: TreatmentTimeline,
    tracks: Sequence[LesionTrack],
) -> tuple[LesionTrack, ...]:
    """Return the baseline's tumors that have neither a treatment on file nor a real response."""
    targets = () if timeline.is_treated else filter(is_target_lesion, tracks)
    return tuple(track for track in targets if not _has_responded(track, findings, baseline))


def get_min_growth_mm(timeline: TreatmentTimeline) -> float:
    return MIN_CHANGE_MM if timeline.is_treated else MIN_UNTREATED_GROWTH_MM


def _classify_response(
    targets: Sequence[LesionTrack],
    interim_sums: Sequence[float],
    has_new_lesion: bool,
    unevaluable_reason: str,
) -> tuple[ResponseCategory | None, str]:
    baseline_sum, current_sum = (
        sum(_compute_diameter_mm(track.baseline_lesions) for track in targets),
        _sum_current_diameters(targets),
    )
    nadir = min([baseline_sum, *interim_sums])
    # Rounded so that a change of exactly a threshold reaches it.
    percent = round(compute_change(baseline_sum, current_sum).percent or 0, 6)
    size_text = (
        f"the sum of diameters went from {baseline_sum:.1f} to {current_sum:.1f} mm "
        f"({percent:+.0f}%)"
    )
    if has_new_lesion:
        return "progression", f"Progression: there is a new suspicious lesion, and {size_text}"
    if nadir == 0 < current_sum:
        return "progression", f"Progression: a lesion has reappeared, and {size_text}"
    if has_grown(nadir, current_sum, MIN_CHANGE_MM):
        nadir_text = f", up from {nadir:.1f} mm at its smallest" if nadir < baseline_sum else ""
        return "progression", f"Progression: {size_text}{nadir_text}"
    if any(track.unverified_reason for track in targets):
        return None, f"{_NO_CATEGORY_PREFIX}, as {unevaluable_reason}"
    if unevaluable_reason:
        observation = size_text if current_sum else "no residual enhancement detected"
        return None, f"{_NO_CATEGORY_PREFIX}, as {unevaluable_reason}; {observation}"
    if current_sum == 0:
        return "complete-response", "No residual enhancement detected"
    if percent <= PARTIAL_RESPONSE_PCT:
        return "partial-response", f"Partial response: {size_text}"
    return "stable", f"Stable: {size_text}"


def _iter_uncertainty_reasons(
    findings: Findings,
    baseline: Findings,
    timeline: TreatmentTimeline,
    tracks: Sequence[LesionTrack],
) -> Iterator[str]:
    """Yield clauses that complete the sentence "No size category, as ..."."""
    if has_other_segmenter(baseline, findings):
        yield "the baseline was outlined by another segmenter"
    targets = list(filter(is_target_lesion, tracks))
    undetected_tracks = [track for track in targets if not track.current_lesions]
    for track in undetected_tracks:
        if track.unverified_reason:
            site = format_site(findings, track.baseline_lesions[0].side)
            yield f"a tumour in the {site} was not found again, but {track.unverified_reason}"
    for track in tracks:
        for lesion in track.possibly_new_lesions if is_target_lesion(track) else ():
            yield f"lesion {lesion.number} lies apart from the baseline's and may be new"
        if is_new_disease(track) and not _is_progression(track, baseline):
            yield (
                f"lesion {track.current_lesions[0].number} is suspicious and may have been there "
                "before"
            )
    if undetected_tracks and _has_manual_segmentation(baseline) != _has_manual_segmentation(
        findings
    ):
        yield "a reader outlined only one of the studies and a tumour may have been missed"
    if undetected_tracks and undetected_tracks == targets:
        study_date = findings.identity.study_date
        if not (study_date and timeline.treatment_start and timeline.is_treated):
            yield "no treatment start is on file and the tumour may have been missed"
        elif (study_date - timeline.treatment_start).days < MIN_RESPONSE_DAYS:
            yield "it is too soon for a tumour to have gone and it may have been missed"


def has_other_segmenter(prior: Findings, findings: Findings) -> bool:
    """Return whether both are segmented automatically, but differently. None is 0.1.0's rules."""
    is_manual = _has_manual_segmentation(prior) or _has_manual_segmentation(findings)
    return prior.segmenter != findings.segmenter and not is_manual


def _is_progression(track: LesionTrack, baseline: Findings) -> bool:
    """Return whether `track` is new disease that counts as progression.

    It does not if it only crossed the suspicion threshold, or if a manual baseline may have omitted
    it.
    """
    if not is_new_disease(track):
        return False
    if track.baseline_lesions:
        return has_grown(
            _compute_diameter_mm(track.baseline_lesions),
            _compute_diameter_mm(track.current_lesions),
            MIN_CHANGE_MM,
        )
    return track.current_lesions[0].source == "seg" or not _has_manual_segmentation(baseline)


def _has_responded(track: LesionTrack, findings: Findings, baseline: Findings) -> bool:
    """Return whether the tumor of `track` has shrunk by more than measurement can explain."""
    interval_days = (get_study_date(findings) - get_study_date(baseline)).days
    if interval_days < MIN_RESPONSE_DAYS or track.unverified_reason:
        return False
    if not track.current_lesions:
        return _has_manual_segmentation(baseline) == _has_manual_segmentation(findings)
    return track.baseline_lesions[0].source == track.current_lesions[0].source and has_shrunk(
        _compute_diameter_mm(track.baseline_lesions), _compute_diameter_mm(track.current_lesions)
    )


def _has_manual_segmentation(study: Findings) -> bool:
    return any(lesion.source == "seg" for lesion in study.lesions)


def _compute_diameter_mm(fragments: Sequence[Lesion]) -> float:
    return compute_sizes(fragments)["diameter_mm"]


def _sum_current_diameters(tracks: Sequence[LesionTrack]) -> float:
    return sum(_compute_diameter_mm(track.current_lesions) for track in tracks)
