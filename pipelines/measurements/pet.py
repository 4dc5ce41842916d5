"""PET uptake measurements of a lesion, in SUVbw."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from pipelines.imaging.morphology import (
    FULL_CONNECTIVITY,
    Mask,
    compute_overlap_fraction,
    create_ball_footprint,
    crop_to_mask,
)
from pipelines.imaging.resampling import get_corner_points
from pipelines.imaging.size import compute_volume_ml
from pipelines.imaging.volume import RegionOfInterest, Volume

UPTAKE_MEASUREMENTS = ("suv_max", "suv_mean", "suv_min", "suv_peak", "mtv_ml", "tlg_g")
TLG_WITHHELD_REASON = (
    "Lesion glycolysis is defined for FDG only, and the tracer is not named as FDG."
)

HOT_SPOT_FRACTION = 0.9
MTV_THRESHOLD_FRACTION = 0.4
# The approximate spatial resolution of PET.
BLUR_MM = 6
# The local background is sampled between these distances from the mask.
BACKGROUND_RANGE_MM = (10, 20)
# If a larger fraction of the background exceeds the 40% threshold, region growing would leak.
MAX_BACKGROUND_FRACTION = 0.1
# The radius of a sphere of 1 ml.
PEAK_RADIUS_MM = (3000 / (4 * np.pi)) ** (1 / 3)


@dataclass(frozen=True, eq=False)
class PetUptake:
    measurements: dict[str, float]
    # The metabolic tumor volume, on which PET texture is computed.
    region: Volume
    # True when the 40% threshold does not separate the lesion from its background.
    is_faint: bool


def measure_uptake(
    lesion: RegionOfInterest,
    *,
    is_drawn: bool = False,
    other_masks: Sequence[Volume] = (),
    tissue_mask: Volume | None = None,
) -> PetUptake:
    """Measure the SUV statistics and the metabolic volume of `lesion`.

    If `is_drawn`, the mask was drawn on the PET and is not expanded. `other_masks` are the other
    lesions, and `tissue_mask` restricts the background sample.
    """
    cropped = lesion.crop_to_mask(BACKGROUND_RANGE_MM[1] + PEAK_RADIUS_MM)
    suv, lesion_mask, grid = (
        cropped.image.array.astype(float),
        cropped.mask.array,
        cropped.image.grid,
    )
    distance, neighbor_distance = _compute_distance_map(cropped.mask), np.full(grid.shape, np.inf)
    if other_masks:
        neighbor_mask = np.logical_or.reduce([other.resample(grid).array for other in other_masks])
        neighbor_distance = _compute_distance_map(Volume(neighbor_mask & ~lesion_mask, grid))
    search_mask = (
        lesion_mask if is_drawn else (distance <= BLUR_MM) & (distance < neighbor_distance)
    )

    background_mask = (np.minimum(distance, neighbor_distance) >= BACKGROUND_RANGE_MM[0]) & (
        distance <= BACKGROUND_RANGE_MM[1]
    )
    if (
        tissue_mask is not None
        and (tissue_background := background_mask & tissue_mask.resample(grid).array).any()
    ):
        background_mask = tissue_background
    suv_max = _compute_suv_max(suv, lesion_mask, search_mask)
    background_values = suv[background_mask] if background_mask.any() else np.zeros(1)
    background = min(float(np.median(background_values)), suv_max)
    # Voxels above the lesion's maximum belong to a neighboring structure.
    search_mask = search_mask & (suv <= suv_max)

    hot_spot = _threshold_connected(
        suv, background + HOT_SPOT_FRACTION * (suv_max - background), lesion_mask, search_mask
    )
    threshold = MTV_THRESHOLD_FRACTION * suv_max
    is_faint = not is_drawn and bool(
        np.mean(background_values >= threshold) > MAX_BACKGROUND_FRACTION
    )
    growth_mask = lesion_mask if is_faint else search_mask
    metabolic_mask = (
        lesion_mask if is_drawn else _threshold_connected(suv, threshold, lesion_mask, growth_mask)
    )
    volume = compute_volume_ml(Volume(metabolic_mask, grid))
    measurements = {
        "suv_max": suv_max,
        "suv_mean": float(suv[hot_spot].mean()),
        "suv_min": float(suv[hot_spot].min()),
        "suv_peak": compute_suv_peak(RegionOfInterest(cropped.image, Volume(metabolic_mask, grid))),
        "mtv_ml": volume,
        "tlg_g": volume * float(suv[metabolic_mask].mean()),
    }
    return PetUptake(measurements, crop_to_mask(Volume(metabolic_mask, grid)), is_faint)


def is_adjacent_lesion(mask: Volume, other: Volume) -> bool:
    """Return whether two masks are disjoint but close enough to affect each other's SUV."""
    corners, other_corners = get_corner_points(mask.grid), get_corner_points(other.grid)
    gap = np.maximum(
        corners.min(0) - other_corners.max(0), other_corners.min(0) - corners.max(0)
    ).max()
    return bool(gap <= sum(BACKGROUND_RANGE_MM)) and not compute_overlap_fraction(other, mask)


def compute_suv_peak(region: RegionOfInterest) -> float:
    """Return the highest mean of a 1 ml sphere centered in `region` (IBSI global peak)."""
    cropped = region.crop_to_mask(PEAK_RADIUS_MM)
    sphere = create_ball_footprint(cropped.image.grid, PEAK_RADIUS_MM).astype(float)
    values = cropped.image.array.astype(float)
    sums, counts = (
        ndimage.correlate(array, sphere, mode="constant")
        for array in (values, np.ones_like(values))
    )
    return float((sums / counts)[cropped.mask.array].max())


def _compute_distance_map(mask: Volume) -> NDArray[np.float64]:
    if not mask.array.any():
        return np.full(mask.grid.shape, np.inf)
    return ndimage.distance_transform_edt(~mask.array, mask.grid.spacing)


def _compute_suv_max(suv: NDArray[np.float64], lesion_mask: Mask, search_mask: Mask) -> float:
    """Return the maximum in `lesion_mask`, or a higher local maximum in `search_mask`.

    Requiring a local maximum excludes spill-in from the heart or a lymph node.
    """
    local_maxima = search_mask & (suv == ndimage.maximum_filter(suv, 3, mode="nearest"))
    return float(suv[lesion_mask | local_maxima].max())


def _threshold_connected(
    suv: NDArray[np.float64], threshold: float, lesion_mask: Mask, search_mask: Mask
) -> Mask:
    """Return the components above `threshold` that touch the mask or the maximum."""
    is_maximum = search_mask & (suv == suv[search_mask].max())
    labels, _ = ndimage.label(is_maximum | (search_mask & (suv >= threshold)), FULL_CONNECTIVITY)
    return np.isin(labels, labels[(lesion_mask | is_maximum) & (labels > 0)])
