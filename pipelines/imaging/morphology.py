"""Morphological operations on masks, with distances in millimeters."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from pipelines.imaging.resampling import get_bounding_slices
from pipelines.imaging.volume import Grid, Volume

Mask = NDArray[np.bool_]
FULL_CONNECTIVITY = np.ones((3, 3, 3), dtype=bool)


def create_ball_footprint(grid: Grid, radius_mm: float) -> Mask:
    radius_voxels = (radius_mm / grid.spacing + 1e-6).astype(int)
    offsets = np.ix_(
        *(
            np.arange(-radius, radius + 1) * spacing_mm
            for radius, spacing_mm in zip(radius_voxels, grid.spacing, strict=True)
        )
    )
    return np.asarray(sum(offset**2 for offset in offsets) <= radius_mm**2 + 1e-6)


def get_ball_offsets(grid: Grid, radius_mm: float) -> NDArray[np.intp]:
    """Return the index offsets of all voxels within `radius_mm` of a voxel."""
    footprint = create_ball_footprint(grid, radius_mm)
    return np.argwhere(footprint) - np.array(footprint.shape) // 2


def iter_connected_components(mask: Volume, min_volume_ml: float = 0) -> Iterator[Volume]:
    """Yield each connected component of at least `min_volume_ml`, cropped."""
    labels, _ = ndimage.label(mask.array, FULL_CONNECTIVITY)
    volumes_ml = np.bincount(labels[mask.array]) * mask.grid.voxel_volume_ml
    for label, box in enumerate(ndimage.find_objects(labels), start=1):
        if volumes_ml[label] >= min_volume_ml:
            yield Volume(labels[box] == label, mask.grid.crop(box))


def crop_to_mask(mask: Volume) -> Volume:
    """Return a copy of `mask` cropped to its bounding box, so the rest can be freed."""
    cropped = mask.crop(mask.get_bounding_box())
    return Volume(cropped.array.copy(), cropped.grid)


def merge_masks(masks: Iterable[Volume], grid: Grid) -> Volume:
    """Return the union of `masks` on the full extent of `grid`."""
    merged = np.zeros(grid.shape, dtype=bool)
    for mask in masks:
        box = get_bounding_slices(mask.grid, grid)
        merged[box] |= mask.resample(grid.crop(box)).array
    return Volume(merged, grid)


def get_mask_points(mask: Volume) -> NDArray[np.float64]:
    return mask.grid.to_lps(np.argwhere(mask.array))


def get_nearest_values(volume: Volume, points: NDArray[np.float64]) -> NDArray[np.generic]:
    """Return the value of the voxel nearest to each LPS point."""
    indices = np.rint(volume.grid.to_index(points)).astype(int)
    return volume.array[tuple(np.clip(indices, 0, np.subtract(volume.grid.shape, 1)).T)]


def fill_holes(mask: Mask) -> Mask:
    """Fill enclosed holes, such as a biopsy clip's signal void or a necrotic center."""
    labels, _ = ndimage.label(np.pad(~mask, 1, constant_values=True))
    return np.asarray(labels[1:-1, 1:-1, 1:-1] != labels[0, 0, 0])


def dilate_mask(mask: Volume, radius_mm: float) -> Mask:
    """Dilate `mask` by `radius_mm`, and by at least one voxel along each axis."""
    radius_voxels = np.maximum(np.rint(radius_mm / mask.grid.spacing), 1).astype(int)
    return np.asarray(ndimage.maximum_filter(mask.array, 2 * radius_voxels + 1))


def cluster_components(mask: Volume, gap_mm: float) -> list[Volume]:
    """Group connected components within about `gap_mm` of each other, largest first."""
    if not mask.array.any():
        return []
    mask = mask.crop(mask.get_bounding_box())
    gap_voxels = np.maximum(np.rint(gap_mm / mask.grid.spacing), 1).astype(int)
    labels, _ = ndimage.label(ndimage.maximum_filter(mask.array, gap_voxels), FULL_CONNECTIVITY)
    labels *= mask.array
    clusters = [
        Volume(labels[box] == label, mask.grid.crop(box))
        for label, box in enumerate(ndimage.find_objects(labels), start=1)
    ]
    return sorted(clusters, key=lambda cluster: -np.count_nonzero(cluster.array))


def compute_coverage_fraction(mask: Volume, grid: Grid) -> float:
    """Return the fraction of `mask` inside the field of view of `grid`."""
    return float(grid.contains(get_mask_points(mask)).mean())


def compute_overlap_fraction(mask: Volume, other: Volume) -> float:
    """Return the fraction of `mask` inside `other`."""
    return float(other.resample(mask.grid).array[mask.array].mean())


def find_best_matching_mask(mask: Volume, candidates: Iterable[Volume]) -> Volume | None:
    """Return the candidate that overlaps `mask` most, or None if none overlaps it."""
    overlapping = (other for other in candidates if compute_overlap_fraction(mask, other))
    return max(overlapping, key=lambda other: compute_overlap_fraction(mask, other), default=None)


def resample_mask(mask: Volume, grid: Grid) -> Volume | None:
    """Return the voxels of `grid` at least half inside `mask`, cropped; None if empty."""
    target = grid.crop(get_bounding_slices(mask.grid, grid, mask.grid.spacing.max()))
    padded = np.pad(mask.array, 1).astype(np.float32)
    fractions = (
        Volume(padded, mask.grid.translate_to_index((-1, -1, -1), padded.shape))
        .resample(target)
        .array
    )
    # Break ties by nearest neighbor, or an offset of half a voxel would dilate the mask.
    inside = (fractions > 0.501) | ((fractions > 0.499) & mask.resample(target).array)
    return crop_to_mask(Volume(inside, target)) if inside.any() else None
