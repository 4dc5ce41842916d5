"""What a report shows of earlier visits: the size trend, and the baseline's key image."""

from collections.abc import Sequence

from node.scoring.matching import LesionTrack
from node.scoring.tracking import build_followup_tracks, compute_sizes, is_target_lesion
from pipelines.findings import Findings, Lesion, View, VisitSize


def build_size_trend(
    baseline: Findings,
    interim_studies: Sequence[Findings],
    findings: Findings,
    tracks: Sequence[LesionTrack],
) -> tuple[VisitSize, ...]:
    """Sum the sizes of the baseline's suspicious lesions at each visit that verifies them all."""
    targets = list(filter(is_target_lesion, tracks))
    if not targets or any(track.unverified_reason for track in targets):
        return ()
    target_numbers = {track.baseline_lesions[0].number for track in targets}
    trend = [_sum_sizes(baseline, [track.baseline_lesions for track in targets])]
    for study in interim_studies:
        tumors = [
            track.current_lesions
            for track in filter(is_target_lesion, build_followup_tracks(baseline, study))
            if track.baseline_lesions[0].number in target_numbers and not track.unverified_reason
        ]
        if len(tumors) == len(targets):
            trend.append(_sum_sizes(study, tumors))
    return (*trend, _sum_sizes(findings, [track.current_lesions for track in targets]))


def _sum_sizes(study: Findings, tumors: Sequence[Sequence[Lesion]]) -> VisitSize:
    sizes = [compute_sizes(fragments) for fragments in tumors]
    return VisitSize(
        study_date=study.identity.study_date,
        diameter_mm=sum(size["diameter_mm"] for size in sizes),
        volume_ml=sum(size["volume_ml"] for size in sizes),
    )


def build_baseline_views(baseline: Findings, tracks: Sequence[LesionTrack]) -> tuple[View, ...]:
    """Return the key image of `baseline`, numbered as the lesion that its key lesion became."""
    if not baseline.views or not baseline.key_lesion:
        return ()
    for track in tracks:
        if any(lesion.number == baseline.key_lesion.number for lesion in track.baseline_lesions):
            view, study_date = baseline.views[0], baseline.identity.study_date or "unknown date"
            update = {
                "kind": "baseline",
                "caption": f"Baseline of {study_date}: {view.caption.rpartition(': ')[2]}",
                "lesion": track.current_lesions[0].number if track.current_lesions else None,
            }
            return (view.model_copy(update=update),)
    return ()
