"""PyRadiomics-equivalent preprocessing, restricted to the voxels that affect the result."""

from typing import Any

import numpy as np
import pywt
from numpy.typing import NDArray

from pipelines.features.base import FeatureError
from pipelines.features.resampling import (
    SPLINE_SUPPORT_VOXELS,
    get_target_spacing,
    is_rounding_sensitive,
    resample_region,
)
from pipelines.imaging.volume import BoundingBox, RegionOfInterest, Volume

# The recursive Gaussian's tail is below single precision at this many sigmas.
GAUSSIAN_SUPPORT_SIGMAS = 14
# These filters scale by the maximum of the full image.
GLOBAL_FILTERS = {"Square", "SquareRoot", "Logarithm", "Exponential"}
# A 40 cm cube at 1 mm spacing.
MAX_RESAMPLED_VOXELS = 400**3


def preprocess_region(
    region: RegionOfInterest, settings: dict[str, Any], filters: dict[str, dict[str, Any]]
) -> tuple[Volume, Volume, BoundingBox]:
    """Return the normalized, resampled and cropped image, and the mask with its box in it.

    `filters` maps image types to their settings.
    """
    mask, box = region.locate_mask()
    image, needs_resampling, needs_itk = region.image, False, False
    margins: Any = [settings["padDistance"]] * 3
    if settings["resampledPixelSpacing"] and settings["interpolator"]:
        steps = _get_resampling_steps(image, box, settings)
        if needs_resampling := not np.allclose(steps, 1):
            needs_itk = is_rounding_sensitive(image, steps, settings)
            margins = np.ceil((settings["padDistance"] + 2) * steps) + SPLINE_SUPPORT_VOXELS
    elif not settings["preCrop"]:
        margins = _get_filter_margins(image, box, filters)
    context_box = _expand_box(box, margins, image)
    if image.array.dtype.kind == "f" and not np.isfinite(image.array[context_box]).all():
        raise FeatureError("The image has voxels near the lesion that are not numbers.")
    if needs_itk:
        # At twice the support, a voxel's weight is too small to change how a sum is rounded.
        context_box = _expand_box(box, margins + SPLINE_SUPPORT_VOXELS, image)
    voxels = image.crop(context_box)
    if settings["normalize"]:
        voxels = Volume(_normalize_intensities(voxels.array, image.array, settings), voxels.grid)
    if needs_resampling:
        voxels, mask = resample_region(
            voxels, context_box, mask, box, image.grid, settings, needs_itk
        )
        return voxels, *crop_mask(mask)
    inner_box = tuple(
        slice(inner.start - outer.start, inner.stop - outer.start)
        for inner, outer in zip(box, context_box, strict=True)
    )
    return voxels, mask, inner_box


def crop_mask(mask: Volume) -> tuple[Volume, BoundingBox]:
    """Return `mask` cropped to its bounding box, and that box, which is empty for an empty mask."""
    box = mask.get_bounding_box() if mask.array.any() else (slice(0, 0),) * 3
    return mask.crop(box), box


def _expand_box(box: BoundingBox, margins: Any, image: Volume) -> BoundingBox:
    return tuple(
        slice(max(axis_slice.start - int(margin), 0), min(axis_slice.stop + int(margin), size))
        for axis_slice, margin, size in zip(box, margins, image.grid.shape, strict=True)
    )


def _get_resampling_steps(
    image: Volume, box: BoundingBox, settings: dict[str, Any]
) -> NDArray[np.float64]:
    """Return the resampled spacing in input voxels."""
    spacing = image.grid.spacing
    sizes = np.array([axis_slice.stop - axis_slice.start for axis_slice in box])
    steps = get_target_spacing(spacing, box, settings) / spacing
    if np.prod(sizes / steps + 2 * settings["padDistance"]) > MAX_RESAMPLED_VOXELS:
        raise FeatureError(
            f"Resampled, the lesion's box would exceed {MAX_RESAMPLED_VOXELS:,} voxels."
        )
    return steps


def _get_filter_margins(
    image: Volume, box: BoundingBox, filters: dict[str, dict[str, Any]]
) -> NDArray[Any]:
    """Return how many voxels around `box` affect the `filters` inside it, along each axis."""
    shape = np.array(image.grid.shape)
    if GLOBAL_FILTERS & filters.keys():
        return shape
    margins = np.full(3, 4.0)
    if "LoG" in filters:
        margins += GAUSSIAN_SUPPORT_SIGMAS * max(filters["LoG"]["sigma"]) / image.grid.spacing
    if "LBP2D" in filters:
        margins += filters["LBP2D"].get("lbp2DRadius", 1)
    if wavelet := filters.get("Wavelet"):
        depth = wavelet.get("start_level", 0) + wavelet.get("level", 1)
        support = depth * pywt.Wavelet(wavelet.get("wavelet", "coif1")).dec_len
        # The transform is periodic, so a lesion at one edge depends on voxels at the opposite edge.
        edge_distances = [
            min(axis_slice.start, size - axis_slice.stop)
            for axis_slice, size in zip(box, shape, strict=True)
        ]
        margins = np.where(np.less(edge_distances, support), shape, margins + support)
    return margins


def _normalize_intensities(
    cropped: NDArray[Any], full_image: NDArray[Any], settings: Any
) -> NDArray[np.float64]:
    """Compute z-scores from the statistics of `full_image`, without a float64 copy.

    The arithmetic is ITK's, so that a voxel on a bin edge gets the same gray level.
    """
    sums, square_sums = [], []
    for plane in full_image:
        values = plane.astype(float).ravel()
        sums.append(values.sum())
        square_sums.append(values @ values)
    total, count = np.sum(sums), full_image.size
    with np.errstate(invalid="ignore"):
        variance = (np.sum(square_sums) - total * total / count) / (count - 1)
    if not variance > 0:
        raise FeatureError("The image is blank, or has voxels that are not numbers.")
    z_scores = np.subtract(cropped, total / count, dtype=float) * (1 / np.sqrt(variance))
    if limit := settings["removeOutliers"]:
        np.clip(z_scores, -limit, limit, out=z_scores)
    return z_scores * settings["normalizeScale"]
