"""Conversion of the segments of a tumor SEG to lesion masks.

Segments are never merged. Distant components of one segment are separate lesions, and the largest
retains the segment's tracking UID. The allowed gap is wider than in automatic segmentation, so an
automatic lesion remains one lesion after it is partly erased in a viewer.
"""

import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import ndimage
from skimage.filters import threshold_otsu

from pipelines.imaging.morphology import (
    cluster_components,
    compute_coverage_fraction,
    compute_overlap_fraction,
    crop_to_mask,
    fill_holes,
    iter_connected_components,
    resample_mask,
)
from pipelines.imaging.resampling import get_bounding_slices, resample_image
from pipelines.imaging.size import compute_centroid_lps_mm, compute_volume_ml
from pipelines.imaging.volume import Grid, Volume
from pipelines.study.model import TumorSegment, TumorSegmentation

MAX_SEGMENT_GAP_MM = 10
# A smaller isolated component of a segment is discarded as a drawing error.
MIN_COMPONENT_ML = 0.01
SEED_MARGIN_MM = 50
# A rough segment with a larger foreground fraction is a seed; a box has at most about 0.5.
MIN_SEED_FRACTION = 0.8


@dataclass(frozen=True, eq=False)
class LesionMask:
    # Defined on a crop of the image's grid.
    mask: Volume
    tracking_uid: str
    source: Literal["automatic", "seg"]
    # True if derived from a rough box or seed.
    is_refined: bool = False
    # Set only for a segmenter's mask.
    confidence: float | None = None
    is_low_confidence: bool = False
    # The segment that the mask is from, and whether its SEG is a person's.
    segment: TumorSegment | None = None
    is_reviewed: bool = False
    # The lesion number to retain from an earlier result.
    number: int | None = None


def generate_tracking_uid(study_uid: str, mask: Volume, label: str = "") -> str:
    """Derive a deterministic UID from `study_uid`, the mask's centroid and `label`."""
    centroid = [round(value) for value in compute_centroid_lps_mm(mask)]
    return f"2.25.{uuid.uuid5(uuid.NAMESPACE_OID, f'{study_uid} {centroid} {label}').int}"


def extract_lesion_masks(
    seg: TumorSegmentation,
    image: Volume,
    study_uid: str,
    get_signal: Callable[[Grid], Volume] | None = None,
) -> list[LesionMask]:
    """Return the lesions of `seg` that lie in `image`, largest first.

    Rough segments are refined on `get_signal(grid)`, by default on `image`.
    """
    source: Literal["automatic", "seg"] = "seg" if seg.is_manual else "automatic"
    masks_by_uid: dict[str, LesionMask] = {}
    for segment_index, segment in enumerate(seg.segments):
        for rank, component in enumerate(cluster_components(segment.load(), MAX_SEGMENT_GAP_MM)):
            is_rough = segment.kind == "rough"
            is_stray = rank and not is_rough and compute_volume_ml(component) < MIN_COMPONENT_ML
            if is_stray or compute_coverage_fraction(component, image.grid) < 0.5:
                continue
            mask = resample_mask(component, image.grid)
            if mask is not None and is_rough:
                mask = refine_rough_mask(
                    mask, image.grid, get_signal or (lambda grid: resample_image(image, grid))
                )
            if mask is None:
                continue
            uid = segment.tracking_uid
            if uid is None or uid in masks_by_uid:
                uid = generate_tracking_uid(study_uid, mask, f"{segment_index} {rank}")
            masks_by_uid[uid] = LesionMask(
                mask,
                uid,
                source,
                is_rough,
                segment=segment,
                is_reviewed=seg.is_manual,
                number=None if rank else segment.lesion_number,
            )
    return sorted(
        masks_by_uid.values(), key=lambda lesion_mask: -compute_volume_ml(lesion_mask.mask)
    )


def refine_rough_mask(
    rough_mask: Volume, image_grid: Grid, get_signal: Callable[[Grid], Volume]
) -> Volume:
    """Threshold inside a box, or grow a region from a seed, and fill holes."""
    grid = image_grid.crop(get_bounding_slices(rough_mask.grid, image_grid, SEED_MARGIN_MM))
    values = ndimage.gaussian_filter(get_signal(grid).array, 0.5 / grid.spacing, mode="nearest")
    rough_array = rough_mask.resample(grid).array
    foreground = values > (np.median(values) + np.percentile(values[rough_array], 90)) / 2
    if foreground[rough_array].mean() < MIN_SEED_FRACTION:
        foreground = rough_array & (values > threshold_otsu(values[rough_array]))
    overlapping = [
        component
        for component in iter_connected_components(Volume(foreground, grid))
        if compute_overlap_fraction(component, rough_mask)
    ]
    if not overlapping:
        return rough_mask
    largest = max(overlapping, key=compute_volume_ml)
    return crop_to_mask(Volume(fill_holes(largest.array), largest.grid))
