"""Enhancement outside the lesions: whether contrast arrived, and how strong the background is."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from pipelines.errors import NotAssessedError
from pipelines.imaging.morphology import Mask
from pipelines.imaging.volume import Volume
from pipelines.registration.dce import threshold_enhancement
from pipelines.segmentation.anatomy import BreastAnatomy

FloatImage = NDArray[np.float32]

SMOOTHING_MM = 1.2
NOISE_FACTOR = 5
# Contrast has arrived when this many milliliters enhance by this fraction, for either pair.
CONTRAST_ARRIVAL_THRESHOLDS = ((1.0, 0.4), (0.1, 0.8))
# The median early enhancement of FGT from which it can hide lesions.
MARKED_BPE = 0.5
MIN_FGT_ML = 5


@dataclass(frozen=True, eq=False)
class EnhancementMaps:
    """Arrays on the bounding box of the breasts; all but `subtraction` are smoothed."""

    # Early minus pre-contrast, zero outside the breasts.
    subtraction: Volume
    breasts: Mask
    pre: FloatImage
    # The early subtraction, and the mean of the early and late subtractions.
    early: FloatImage
    mean: FloatImage
    noise_floor: float


def compute_enhancement_maps(
    pre: Volume, early: Volume, late: Volume, breasts: Volume
) -> EnhancementMaps:
    """Compute the maps from three phases on the grid of `breasts`."""
    box = breasts.get_bounding_box(3)
    breasts, baseline = breasts.crop(box), pre.array[box]

    def smooth_image(image: FloatImage) -> FloatImage:
        sigmas = SMOOTHING_MM / breasts.grid.spacing
        return ndimage.gaussian_filter(image, sigmas, mode="nearest", truncate=2.5)

    subtraction = early.array[box] - baseline
    smoothed = smooth_image(subtraction)
    return EnhancementMaps(
        Volume(subtraction * breasts.array, breasts.grid),
        breasts.array,
        smooth_image(baseline),
        smoothed,
        (smoothed + smooth_image(late.array[box] - baseline)) / 2,
        NOISE_FACTOR * _estimate_noise(smoothed[breasts.array]),
    )


def check_contrast_arrival(anatomy: BreastAnatomy, maps: EnhancementMaps) -> None:
    if not (_has_cardiac_enhancement(anatomy, maps) or _has_breast_enhancement(maps)):
        raise NotAssessedError(
            "No contrast is seen in the heart, the vessels or the breasts in the early phase. "
            "Check the injection, and that the post-contrast series were sent."
        )


def has_marked_bpe(anatomy: BreastAnatomy, maps: EnhancementMaps) -> bool:
    """Return whether background parenchymal enhancement (BPE) could hide a lesion."""
    grid = maps.subtraction.grid
    for side in anatomy.landmarks.nipples:
        fgt = anatomy.get_fgt_mask(side).resample(grid).array & (maps.pre > 0)
        is_measurable = fgt.sum() * grid.voxel_volume_ml >= MIN_FGT_ML
        if is_measurable and np.median(maps.early[fgt] / maps.pre[fgt]) >= MARKED_BPE:
            return True
    return False


def _estimate_noise(values: FloatImage) -> float:
    """Estimate the standard deviation from the lower tail, which does not enhance."""
    low, high = np.percentile(values[:: max(len(values) // 100_000, 1)], (7, 31))
    return float(high - low)


def _has_breast_enhancement(maps: EnhancementMaps) -> bool:
    """Noise and motion darken as many voxels as they brighten; contrast does not."""
    changed = maps.breasts & (np.abs(maps.early) > maps.noise_floor)
    before, after = maps.pre[changed], maps.pre[changed] + maps.early[changed]
    return any(
        threshold_enhancement(before, after, fraction).sum()
        - 2 * threshold_enhancement(after, before, fraction / 2).sum()
        >= min_volume_ml / maps.subtraction.grid.voxel_volume_ml
        for min_volume_ml, fraction in CONTRAST_ARRIVAL_THRESHOLDS
    )


def _has_cardiac_enhancement(anatomy: BreastAnatomy, maps: EnhancementMaps) -> bool:
    pre, early = anatomy.pre.array, anatomy.early.array
    breast_signal = np.median((maps.pre + maps.early)[maps.breasts])
    enhanced = anatomy.organs.array & (early > breast_signal / 2)
    enhanced &= threshold_enhancement(pre, early, 0.8)
    return bool(enhanced.sum() * anatomy.organs.grid.voxel_volume_ml >= 5)
