"""Lesion masks in the acquired voxels, from a segmenter's tumor probabilities."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from pipelines.imaging.morphology import (
    FULL_CONNECTIVITY,
    Mask,
    cluster_components,
    crop_to_mask,
    dilate_mask,
    fill_holes,
    iter_connected_components,
    merge_masks,
)
from pipelines.imaging.resampling import get_bounding_slices, resample_image
from pipelines.imaging.size import compute_volume_ml
from pipelines.imaging.volume import Grid, Volume
from pipelines.segmentation.seg_lesions import LesionMask, generate_tracking_uid
from pipelines.segmentation.segmenter import SegmenterCard

MIN_LESION_ML = 0.05
# The resolution limit of a refined mask: fewer acquired voxels cannot be told from a vessel.
MIN_LESION_VOXELS = 8
# Regions farther apart than this are separate lesions.
LESION_GAP_MM = 5.0
MARGIN_MM = 7
# The edge lies this far from the surroundings' enhancement to the lesion's.
EDGE_FRACTION = 0.48
# Fractions of a lesion's peak probability. Refinement adds no voxel below the first or farther than
# MAX_GROWTH_MM from the second, which leaves feeding vessels out. It removes no voxel deep inside
# the second, which keeps necrotic cores.
OUTER_FRACTION = 0.2
CORE_FRACTION = 0.6
MAX_GROWTH_MM = 2.5
CORE_DEPTH_MM = 3.0


def detect_lesions(
    probability: Volume,
    acquired_grid: Grid,
    card: SegmenterCard,
    study_uid: str,
    compute_subtraction: Callable[[Grid], Volume] | None = None,
) -> list[LesionMask]:
    """Return disjoint masks on crops of `acquired_grid`, refined if `card` asks for it."""
    detected = _threshold_probability(probability, card.detection_threshold)
    lesions: list[LesionMask] = []
    for region in cluster_components(detected, LESION_GAP_MM):
        if compute_volume_ml(region) < MIN_LESION_ML:
            continue
        local = probability.crop(get_bounding_slices(region.grid, probability.grid, MARGIN_MM))
        region = region.resample(local.grid)
        confidence = _compute_confidence(local.array[region.array])
        local = Volume(local.array * dilate_mask(region, 0), local.grid)
        grid = acquired_grid.crop(get_bounding_slices(local.grid, acquired_grid))
        local = resample_image(local, grid)
        if card.refine and compute_subtraction:
            mask = _refine_mask(local, compute_subtraction(grid))
            if mask.sum() < MIN_LESION_VOXELS:
                continue
        else:
            mask = _threshold_probability(local, card.detection_threshold).array
        for lesion in lesions:
            mask &= ~lesion.mask.resample(grid).array
        if mask.any():
            cropped = crop_to_mask(Volume(mask, grid))
            lesions.append(
                LesionMask(
                    cropped,
                    generate_tracking_uid(study_uid, cropped),
                    "automatic",
                    confidence=confidence,
                    is_low_confidence=confidence < card.confidence_threshold,
                )
            )
    return lesions


def _threshold_probability(probability: Volume, threshold: float) -> Volume:
    """Return each region above `threshold`, down to half of its peak.

    A low `threshold` thus finds faint lesions without enlarging or joining the distinct ones.
    """
    detected = probability.array > threshold
    labels, label_count = ndimage.label(detected, FULL_CONNECTIVITY)
    labels, values = labels[detected], probability.array[detected]
    peaks = np.zeros(label_count + 1, values.dtype)
    np.maximum.at(peaks, labels, values)
    detected[detected.nonzero()] = values > peaks[labels] / 2
    return Volume(detected, probability.grid)


def _compute_confidence(probabilities: NDArray[np.float32]) -> float:
    """Return the mean of the upper half; the lower half is mostly partial volume at the edge."""
    upper_half = np.sort(probabilities)[len(probabilities) // 2 :]
    return round(float(upper_half.mean(dtype=np.float64)), 3)


def _refine_mask(probability: Volume, subtraction: Volume) -> Mask:
    """Draw the edge where `subtraction` is midway between the lesion and its surroundings."""
    grid, peak = probability.grid, probability.array.max()
    core = probability.array > CORE_FRACTION * peak
    parts = list(iter_connected_components(Volume(core, grid), MIN_LESION_ML))
    core = merge_masks(parts, grid).array if parts else core
    outer = dilate_mask(Volume(core, grid), MAX_GROWTH_MM)
    outer &= probability.array > OUTER_FRACTION * peak
    if not core.any() or outer.all():
        return core
    values = ndimage.gaussian_filter(subtraction.array, 0.5 / grid.spacing, mode="nearest")
    ring = dilate_mask(Volume(outer, grid), 3) & ~outer
    background, level = max(np.percentile(values[ring], 70), 0), np.percentile(values[core], 75)
    if level <= background:
        return core
    bright = outer & (values > background + EDGE_FRACTION * (level - background))
    interior = ~dilate_mask(Volume(~core, grid), CORE_DEPTH_MM)
    labels, _ = ndimage.label(bright | interior, FULL_CONNECTIVITY)
    return fill_holes(np.isin(labels, np.unique(labels[core])) & (labels > 0))
