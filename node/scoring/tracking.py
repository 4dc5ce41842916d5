"""Lesion tracking: tracking UIDs and size changes since the baseline."""

import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from node.scoring.matching import (
    LesionTrack,
    compute_span_mm,
    get_imaged_sides,
    get_unverified_reason,
    match_lesions,
)
from pipelines.findings import Findings, Lesion, LesionChange, MeasurementChange

COMPARED_MEASUREMENTS = ("diameter_mm", "extent_mm", "volume_ml", "ftv_ml")
# A lesion that is absent from the baseline is searched for in this many later studies.
MAX_TRACKING_SOURCES = 4


def link_studies(studies: Sequence[Findings], baseline: Findings | None) -> list[Findings]:
    """Return the sorted `studies` with inherited tracking UIDs, in time linear in their number.

    Studies after `baseline` inherit from it first, and others from the preceding study. The UIDs
    depend on no earlier result, so they are the same in any order of arrival.
    """
    linked_studies: list[Findings] = []
    baseline_index = None
    for index, study in enumerate(studies):
        if baseline_index is None:
            sources = linked_studies[-1:]
        else:
            start = max(baseline_index + 1, index - MAX_TRACKING_SOURCES)
            sources = [linked_studies[baseline_index], *reversed(linked_studies[start:])]
        linked_studies.append(_inherit_tracking_uids(study, sources))
        if study is baseline:
            baseline_index = index
    return linked_studies


def _inherit_tracking_uids(findings: Findings, priors: Sequence[Findings]) -> Findings:
    """Give each lesion its tracking UID from the first study in `priors` that has it."""
    inherited_uids: dict[int, str] = {}
    for study in priors:
        if len(inherited_uids) == len(findings.lesions):
            break
        for track in match_lesions(study, findings):
            if (
                track.baseline_lesions
                and track.current_lesions
                and track.baseline_lesions[0].tracking_uid not in inherited_uids.values()
            ):
                inherited_uids.setdefault(
                    track.current_lesions[0].number, track.baseline_lesions[0].tracking_uid
                )
    lesions = []
    for lesion in findings.lesions:
        uid = inherited_uids.get(lesion.number, lesion.tracking_uid)
        if lesion.number not in inherited_uids and uid in inherited_uids.values():
            seed = f"{findings.study_uid}.{lesion.number}"
            uid = f"2.25.{uuid.uuid5(uuid.NAMESPACE_OID, seed).int}"
        lesions.append(lesion.model_copy(update={"tracking_uid": uid}))
    return findings.model_copy(update={"lesions": tuple(lesions)})


def build_followup_tracks(baseline: Findings, findings: Findings) -> list[LesionTrack]:
    """Return the tracks on the sides that both studies image.

    A lesion on another side is neither new nor resolved.
    """
    common_sides = get_imaged_sides(baseline) & get_imaged_sides(findings) | {None}
    tracks = []
    for track in match_lesions(baseline, findings):
        if (track.current_lesions or track.baseline_lesions)[0].side not in common_sides:
            continue
        if is_target_lesion(track) and not track.current_lesions:
            track = replace(
                track,
                unverified_reason=get_unverified_reason(
                    track.baseline_lesions[0], baseline, findings
                ),
            )
        tracks.append(track)
    return tracks


def is_target_lesion(track: LesionTrack) -> bool:
    return any(lesion.suspicious for lesion in track.baseline_lesions)


def is_new_disease(track: LesionTrack) -> bool:
    return not is_target_lesion(track) and any(
        lesion.suspicious for lesion in track.current_lesions
    )


def compute_sizes(fragments: Sequence[Lesion]) -> dict[str, float]:
    """Return a tumor's sizes, summing `fragments` as in RECIST, up to their span."""
    measurements = {
        "diameter_mm": min(
            sum(fragment.diameter_mm for fragment in fragments), compute_span_mm(fragments)
        ),
        "volume_ml": sum(fragment.volume_ml for fragment in fragments),
    }
    if all("ftv_ml" in fragment.measurements for fragment in fragments):
        measurements["ftv_ml"] = sum(fragment.measurements["ftv_ml"] for fragment in fragments)
    if fragments and "extent_mm" in fragments[0].measurements:
        measurements["extent_mm"] = fragments[0].measurements["extent_mm"]
    return measurements


def compute_change(baseline: float, current: float) -> MeasurementChange:
    percent = 100 * (current - baseline) / baseline if baseline > 0 else None
    return MeasurementChange(baseline=baseline, current=current, percent=percent)


def build_lesion_changes(tracks: Sequence[LesionTrack]) -> tuple[LesionChange, ...]:
    return tuple(entry for track in tracks for entry in _build_track_changes(track, tracks))


def compute_current_sizes(track: LesionTrack, tracks: Sequence[LesionTrack]) -> dict[str, float]:
    """Return the current sizes of `track`, counting weakly enhancing residual tumor."""
    measurements = compute_sizes(track.current_lesions)
    if "extent_mm" in track.baseline_lesions[0].measurements and "extent_mm" not in measurements:
        residual_lesions = [
            lesion
            for other in tracks
            for lesion in other.current_lesions
            if lesion.side == track.baseline_lesions[0].side
            and (lesion.suspicious or is_target_lesion(other))
        ]
        measurements["extent_mm"] = compute_sizes(residual_lesions).get(
            "extent_mm", compute_span_mm(residual_lesions)
        )
    return measurements


def _build_track_changes(track: LesionTrack, tracks: Sequence[LesionTrack]) -> list[LesionChange]:
    if track.unverified_reason or not (track.current_lesions or is_target_lesion(track)):
        return []
    changes = {}
    if track.baseline_lesions:
        baseline_sizes, current_sizes = (
            compute_sizes(track.baseline_lesions),
            compute_current_sizes(track, tracks),
        )
        common_names = [
            name
            for name in COMPARED_MEASUREMENTS
            if name in baseline_sizes and name in current_sizes
        ]
        changes = {
            name: compute_change(baseline_sizes[name], current_sizes[name]) for name in common_names
        }
    status: Literal["matched", "new", "vanished"] = (
        "new" if not track.baseline_lesions else "matched" if track.current_lesions else "vanished"
    )
    return [
        LesionChange(
            tracking_uid=lesion.tracking_uid,
            number=lesion.number if track.current_lesions else None,
            side=lesion.side,
            status=status,
            changes={} if position else changes,
        )
        for position, lesion in enumerate(track.current_lesions or track.baseline_lesions)
    ]
