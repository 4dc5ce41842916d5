"""Anatomic coverage of studies, and lesion matching between two visits.

Visits share no frame of reference, and breast positioning differs. For each breast, the translation
that best aligns its lesions is estimated, and lesions are paired by residual distance.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product
from math import dist, hypot, inf, sqrt

from pipelines.catalog import get_organ
from pipelines.findings import Findings, Lesion, Point, ReferenceVolume, Side

# Both tolerances are added to the larger lesion's radius, since a tumor may shrink eccentrically.
MAX_BREAST_SHIFT_MM = 30
MAX_DEFORMATION_MM = 15
# The span of the fragments may exceed the diameter of the original tumor by this margin.
FRAGMENT_MARGIN_MM = 10
# Candidate shifts are derived from this many of each visit's largest lesions.
MAX_LANDMARK_LESIONS = 5
# Up to this fraction of the baseline's diameter, a lesion is a remnant, as in a partial response.
MAX_REMNANT_FRACTION = 0.7
# From this fraction of the baseline's diameter, a tumor is too large to have left fragments.
MIN_INTACT_FRACTION = 0.9

LesionPair = tuple[Lesion, Lesion]


@dataclass(frozen=True)
class LesionTrack:
    """The fragments of one tumor at two visits, largest first; either may be empty."""

    baseline_lesions: tuple[Lesion, ...]
    current_lesions: tuple[Lesion, ...]
    # The current fragments that may be new lesions instead of parts of the baseline's tumor.
    possibly_new_lesions: tuple[Lesion, ...] = ()
    # For a tumor that is no longer detected: why its absence cannot be verified.
    unverified_reason: str = ""


def match_lesions(baseline: Findings, current: Findings) -> list[LesionTrack]:
    has_laterality = all(lesion.side for lesion in (*baseline.lesions, *current.lesions))
    is_breast = get_organ(current.pipeline) == "breast"
    # A rectal study has one segmented tumor, which matches at any table position.
    max_shift_mm = MAX_BREAST_SHIFT_MM if is_breast else inf
    tracks = []
    for side in ("left", "right") if has_laterality else (None,):
        baseline_lesions = [lesion for lesion in baseline.lesions if side in (None, lesion.side)]
        current_lesions = [
            lesion for lesion in current.confident_lesions if side in (None, lesion.side)
        ]
        fov_shift = _estimate_fov_shift(baseline, baseline_lesions, current, current_lesions)
        pairs = _find_best_pairs(baseline_lesions, current_lesions, fov_shift, max_shift_mm)
        side_tracks = _build_tracks(pairs, baseline_lesions, current_lesions)
        tracks += _mark_possibly_new_lesions(side_tracks, fov_shift) if is_breast else side_tracks
    # A low-confidence finding of the baseline is tracked only if it has become a lesion.
    return [
        track
        for track in tracks
        if track.current_lesions or not track.baseline_lesions[0].low_confidence
    ]


def get_unverified_reason(tumor: Lesion, baseline: Findings, current: Findings) -> str:
    """Return why the absence of `tumor` in `current` cannot be verified, or ""."""
    if get_organ(current.pipeline) != "breast":
        return "" if current.lesions else "nothing is outlined on this study"
    for current_reference, search in zip(current.references, current.searches, strict=False):
        if tumor.side not in search.sides:
            continue
        baseline_reference, radius = (
            baseline.references[tumor.outline.reference],
            tumor.diameter_mm / 2,
        )
        if not is_region_covered(
            baseline_reference, current_reference, tumor.centre_lps_mm, radius
        ):
            return "the images may not cover its place"
        if search.is_masked:
            return "the gland enhances strongly enough to hide it"
        fov_shift = compute_fov_shift(baseline_reference, current_reference)
        traces = (*search.traces, *(item.centre_lps_mm for item in current.low_confidence_lesions))
        shifts = (_subtract_points(tumor.centre_lps_mm, trace) for trace in traces)
        if any(
            _compute_residual_mm(shift, fov_shift) <= MAX_BREAST_SHIFT_MM + radius
            for shift in shifts
        ):
            return "there is faint enhancement near its place"
        return ""
    return "its place was not searched"


def compute_span_mm(fragments: Sequence[Lesion]) -> float:
    """Return the maximum extent of `fragments` taken together."""
    pairwise_spans = (
        dist(first.centre_lps_mm, second.centre_lps_mm)
        + (first.diameter_mm + second.diameter_mm) / 2
        for first, second in combinations(fragments, 2)
    )
    return max((0.0, *pairwise_spans, *(fragment.diameter_mm for fragment in fragments)))


def _estimate_fov_shift(
    baseline: Findings,
    baseline_lesions: Sequence[Lesion],
    current: Findings,
    current_lesions: Sequence[Lesion],
) -> Point:
    if not (baseline_lesions and current_lesions and baseline.references and current.references):
        return (0.0, 0.0, 0.0)
    return compute_fov_shift(
        baseline.references[baseline_lesions[0].outline.reference],
        current.references[current_lesions[0].outline.reference],
    )


def _mark_possibly_new_lesions(
    tracks: Sequence[LesionTrack], fov_shift: Point
) -> list[LesionTrack]:
    """Set `possibly_new_lesions` in the `tracks` of one breast."""
    shifts = {
        index: _subtract_points(
            _compute_center(track.baseline_lesions), _compute_center(track.current_lesions)
        )
        for index, track in enumerate(tracks)
        if track.baseline_lesions and track.current_lesions
    }
    marked_tracks = list(tracks)
    for index in shifts:
        landmark_shifts = [shift for other_index, shift in shifts.items() if other_index != index]
        lesions = _find_possibly_new_lesions(tracks[index], fov_shift, landmark_shifts)
        marked_tracks[index] = replace(tracks[index], possibly_new_lesions=lesions)
    return marked_tracks


def _find_possibly_new_lesions(
    track: LesionTrack, fov_shift: Point, landmark_shifts: Sequence[Point]
) -> tuple[Lesion, ...]:
    """Return the current fragments of `track` that its tumor does not account for.

    A lesion cannot confirm its own shift: only `fov_shift` and `landmark_shifts`, which are those
    of the breast's other lesions, explain a displacement.
    """
    baseline_center = _compute_center(track.baseline_lesions)
    baseline_mm, fragments = compute_span_mm(track.baseline_lesions), track.current_lesions

    def compute_displacement_mm(point: Point) -> float:
        shift = _subtract_points(baseline_center, point)
        landmark_residuals = (dist(shift, landmark) for landmark in landmark_shifts)
        return min([_compute_residual_mm(shift, fov_shift), *landmark_residuals])

    main_lesion = fragments[0]
    tolerance_mm = MAX_DEFORMATION_MM + max(baseline_mm, main_lesion.diameter_mm) / 2
    displacement_mm = compute_displacement_mm(_compute_center(fragments))
    if sum(fragment.diameter_mm for fragment in fragments) <= MAX_REMNANT_FRACTION * baseline_mm:
        # A response is claimed, so the remnant must be centered in the tumor bed.
        is_displaced = displacement_mm > max(MAX_DEFORMATION_MM, baseline_mm / 2)
    else:
        quadrant = main_lesion.quadrant
        is_same_quadrant = quadrant is not None and quadrant == track.baseline_lesions[0].quadrant
        is_displaced = displacement_mm > tolerance_mm and not is_same_quadrant
    if is_displaced:
        return (max(fragments, key=lambda item: compute_displacement_mm(item.centre_lps_mm)),)
    if main_lesion.diameter_mm >= MIN_INTACT_FRACTION * baseline_mm:
        return tuple(
            fragment for fragment in fragments[len(track.baseline_lesions) :] if fragment.suspicious
        )
    return tuple(
        fragment
        for fragment in fragments
        if len(fragments) > 1
        and fragment.suspicious
        and compute_displacement_mm(fragment.centre_lps_mm) > tolerance_mm
    )


def _compute_center(fragments: Sequence[Lesion]) -> Point:
    """Return the center of the bounding box of the centers of `fragments`."""
    axes = zip(*(fragment.centre_lps_mm for fragment in fragments), strict=True)
    x, y, z = ((min(axis) + max(axis)) / 2 for axis in axes)
    return x, y, z


def _find_best_pairs(
    baseline_lesions: Sequence[Lesion],
    current_lesions: Sequence[Lesion],
    fov_shift: Point,
    max_shift_mm: float,
) -> list[LesionPair]:
    hypotheses: list[tuple[float, list[LesionPair]]] = []
    shifts = [
        shift
        for pair in product(
            baseline_lesions[:MAX_LANDMARK_LESIONS], current_lesions[:MAX_LANDMARK_LESIONS]
        )
        if _compute_residual_mm(shift := _compute_pair_shift(pair), fov_shift)
        <= max_shift_mm + _get_max_radius_mm(pair)
    ]
    for shift in (*shifts, fov_shift, (0.0, 0.0, 0.0)):
        score, pairs = _pair_lesions(baseline_lesions, current_lesions, shift)
        hypotheses.append(
            (
                score / (1 + _compute_residual_mm(shift, fov_shift) / (2 * MAX_BREAST_SHIFT_MM)),
                pairs,
            )
        )
    return max(hypotheses, key=lambda hypothesis: hypothesis[0])[1]


def _pair_lesions(
    baseline_lesions: Sequence[Lesion], current_lesions: Sequence[Lesion], shift: Point
) -> tuple[float, list[LesionPair]]:
    """Pair lesions greedily, preferring large ones that are close after `shift`."""
    candidates = []
    for pair in product(baseline_lesions, current_lesions):
        normalized_distance = dist(_compute_pair_shift(pair), shift) / (
            MAX_DEFORMATION_MM + _get_max_radius_mm(pair)
        )
        if normalized_distance <= 1:
            size_weight = sqrt(min(lesion.diameter_mm for lesion in pair) + 1)
            candidates.append((size_weight * (1 - normalized_distance / 2), pair))
    total_score = 0.0
    pairs: list[LesionPair] = []
    for score, (baseline_lesion, current_lesion) in sorted(
        candidates, key=lambda candidate: -candidate[0]
    ):
        if not any(
            baseline_lesion is existing_pair[0] or current_lesion is existing_pair[1]
            for existing_pair in pairs
        ):
            total_score += score
            pairs.append((baseline_lesion, current_lesion))
    return total_score, pairs


def _build_tracks(
    pairs: list[LesionPair],
    baseline_lesions: list[Lesion],
    current_lesions: list[Lesion],
) -> list[LesionTrack]:
    unmatched_baseline = [
        baseline_lesion
        for baseline_lesion in baseline_lesions
        if not any(baseline_lesion is pair[0] for pair in pairs)
    ]
    unmatched_current = [
        current_lesion
        for current_lesion in current_lesions
        if not any(current_lesion is pair[1] for pair in pairs)
    ]
    tracks = [
        LesionTrack(
            _collect_fragments(baseline_lesion, unmatched_baseline, current_lesion.diameter_mm),
            _collect_fragments(
                current_lesion, unmatched_current, baseline_lesion.diameter_mm + FRAGMENT_MARGIN_MM
            ),
        )
        for baseline_lesion, current_lesion in sorted(pairs, key=lambda pair: -pair[0].diameter_mm)
    ]
    return (
        tracks
        + [LesionTrack((baseline_lesion,), ()) for baseline_lesion in unmatched_baseline]
        + [LesionTrack((), (current_lesion,)) for current_lesion in unmatched_current]
    )


def _collect_fragments(
    main_lesion: Lesion, unmatched: list[Lesion], max_span_mm: float
) -> tuple[Lesion, ...]:
    """Remove from `unmatched` the lesions that fit in `max_span_mm` with `main_lesion`.

    Return them with `main_lesion`, largest first.
    """
    fragments = [main_lesion]
    for lesion in sorted(
        unmatched, key=lambda fragment: dist(fragment.centre_lps_mm, main_lesion.centre_lps_mm)
    ):
        if compute_span_mm([*fragments, lesion]) <= max_span_mm:
            fragments.append(lesion)
            unmatched.remove(lesion)
    return tuple(sorted(fragments, key=lambda fragment: -fragment.volume_ml))


def _compute_pair_shift(pair: LesionPair) -> Point:
    return _subtract_points(pair[0].centre_lps_mm, pair[1].centre_lps_mm)


def _subtract_points(start: Point, end: Point) -> Point:
    return end[0] - start[0], end[1] - start[1], end[2] - start[2]


def _compute_residual_mm(shift: Point, fov_shift: Point) -> float:
    """Return the norm of the part of `shift` that positioning does not explain.

    On each axis, the patient may have been stationary or have moved by `fov_shift`.
    """
    return hypot(
        *(
            min(abs(component), abs(component - fov_component))
            for component, fov_component in zip(shift, fov_shift, strict=True)
        )
    )


def _get_max_radius_mm(pair: LesionPair) -> float:
    return max(lesion.diameter_mm for lesion in pair) / 2


def has_common_anatomy(first: Findings, second: Findings) -> bool:
    return get_organ(first.pipeline) == get_organ(second.pipeline) and bool(
        get_imaged_sides(first) & get_imaged_sides(second)
    )


def get_imaged_sides(findings: Findings) -> set[Side | None]:
    if not findings.searches:
        return {"left", "right", None}
    return {side for search in findings.searches for side in search.sides}


def compute_fov_shift(
    baseline_reference: ReferenceVolume, current_reference: ReferenceVolume
) -> Point:
    """Return the displacement between the centers of two fields of view.

    It equals the patient's displacement if both acquisitions were planned identically.
    """
    (low, high), (current_low, current_high) = (
        _compute_bounds(baseline_reference),
        _compute_bounds(current_reference),
    )
    x, y, z = ((current_low[i] + current_high[i] - low[i] - high[i]) / 2 for i in range(3))
    # Unilateral and bilateral acquisitions are not centered on the same point.
    has_similar_width = (
        0.75 <= (current_high[0] - current_low[0] + 1) / (high[0] - low[0] + 1) <= 1.33
    )
    return (x if has_similar_width else 0.0, y, z)


def is_region_covered(
    baseline_reference: ReferenceVolume,
    current_reference: ReferenceVolume,
    center: Point,
    radius_mm: float,
) -> bool:
    """Return whether `current_reference` contains the sphere at `center`.

    The sphere must be inside both with and without the field-of-view shift.
    """
    axes = zip(
        center,
        compute_fov_shift(baseline_reference, current_reference),
        *_compute_bounds(current_reference),
        strict=True,
    )
    return all(
        low <= position - radius_mm and position + radius_mm <= high
        for start, shift, low, high in axes
        # A shift larger than the field of view implies that the patient moved with it.
        for position in (start + shift, start if abs(shift) < high - low else start + shift)
    )


def _compute_bounds(reference: ReferenceVolume) -> tuple[list[float], list[float]]:
    low, high = [], []
    for *steps, origin in reference.affine[:3]:
        extents = [step * (size - 1) for step, size in zip(steps, reference.shape, strict=True)]
        low.append(origin + sum(extent for extent in extents if extent < 0))
        high.append(origin + sum(extent for extent in extents if extent > 0))
    return low, high
