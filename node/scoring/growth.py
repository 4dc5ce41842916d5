"""Size checks of single lesions, which the sum of diameters can hide."""

from collections.abc import Iterator, Sequence
from math import cbrt, pi
from typing import Literal, NamedTuple

from node.scoring.matching import LesionTrack
from node.scoring.tracking import compute_sizes, is_target_lesion
from pipelines.findings import Findings, Lesion

PARTIAL_RESPONSE_PCT = -30
PROGRESSION_PCT = 20
# A smaller change in a tumor's diameter is within the measurement error.
MIN_CHANGE_MM = 5
# RECIST's 5 mm applies to treated tumors, and would let a small screening finding triple in volume.
MIN_UNTREATED_GROWTH_MM = 3


class LesionGrowth(NamedTuple):
    lesion: Lesion
    nadir: float
    current: float
    measurement: Literal["diameter_mm", "volume_ml"] = "diameter_mm"


def iter_growing_lesions(
    tracks: Sequence[LesionTrack], interim_tracks: Sequence[LesionTrack], min_growth_mm: float
) -> Iterator[LesionGrowth]:
    """Yield each lesion in `tracks` that has grown from its smallest size since the baseline."""
    for track in tracks:
        if not (track.baseline_lesions and track.current_lesions):
            continue
        # A target lesion that was absent at an interim study has a nadir of zero.
        earlier_sizes = [compute_sizes(track.baseline_lesions)] + [
            compute_sizes(other.current_lesions)
            for other in interim_tracks
            if other.baseline_lesions == track.baseline_lesions
            and (other.current_lesions or is_target_lesion(track))
        ]
        lesion, sizes = track.current_lesions[0], compute_sizes(track.current_lesions)
        nadir_mm = min(earlier["diameter_mm"] for earlier in earlier_sizes)
        nadir_ml = min(earlier["volume_ml"] for earlier in earlier_sizes)
        if has_grown(nadir_mm, sizes["diameter_mm"], min_growth_mm):
            yield LesionGrowth(lesion, nadir_mm, sizes["diameter_mm"])
        # An elongated tumor can thicken without becoming longer.
        elif has_grown(
            _compute_sphere_diameter_mm(nadir_ml),
            _compute_sphere_diameter_mm(sizes["volume_ml"]),
            MIN_CHANGE_MM,
        ):
            yield LesionGrowth(lesion, nadir_ml, sizes["volume_ml"], "volume_ml")


def iter_slowly_growing_lesions(
    lesions: Sequence[Lesion], linked_studies: Sequence[Findings], min_growth_mm: float
) -> Iterator[LesionGrowth]:
    """Yield the `lesions` that have grown from their smallest size in any of `linked_studies`.

    This needs no baseline, so it covers surveillance over years and after surgery.
    """
    for lesion in lesions:
        earlier_diameters = (
            earlier.diameter_mm
            for study in linked_studies
            for earlier in study.confident_lesions
            if earlier.tracking_uid == lesion.tracking_uid
        )
        nadir_mm = min(earlier_diameters, default=lesion.diameter_mm)
        if has_grown(nadir_mm, lesion.diameter_mm, min_growth_mm):
            yield LesionGrowth(lesion, nadir_mm, lesion.diameter_mm)


def has_grown(reference_mm: float, current_mm: float, min_growth_mm: float) -> bool:
    threshold_mm = max(min_growth_mm, round(reference_mm * PROGRESSION_PCT / 100, 6))
    return round(current_mm - reference_mm, 6) >= threshold_mm


def has_shrunk(reference_mm: float, current_mm: float) -> bool:
    threshold_mm = max(MIN_CHANGE_MM, round(reference_mm * -PARTIAL_RESPONSE_PCT / 100, 6))
    return round(reference_mm - current_mm, 6) >= threshold_mm


def _compute_sphere_diameter_mm(volume_ml: float) -> float:
    return cbrt(6000 * volume_ml / pi)
