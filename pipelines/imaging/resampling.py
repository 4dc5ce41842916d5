"""Grid construction, bounding slices and resampling restricted to the required voxels."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import ArrayLike, NDArray

from pipelines.imaging.volume import BoundingBox, Grid, Volume

# The intermediate arrays of a slab of this size fit in the processor's cache.
SLAB_VOXEL_COUNT = 2**18


def get_corner_points(grid: Grid) -> NDArray[np.float64]:
    """Return the centers of the eight corner voxels, in LPS millimeters."""
    return grid.to_lps(list(itertools.product(*((0, size - 1) for size in grid.shape))))


def create_aligned_grid(points: NDArray[np.float64], spacing_mm: float) -> Grid:
    """Create an isotropic, patient-aligned grid centered on `points`.

    The axes are [inferior to superior, anterior to posterior, right to left].
    """
    lower, upper = points.min(axis=0), points.max(axis=0)
    step_counts = np.floor((upper - lower) / spacing_mm + 1e-6)
    affine = np.eye(4)
    affine[:3, :3] = spacing_mm * np.eye(3)[::-1]
    affine[:3, 3] = (lower + upper - step_counts * spacing_mm) / 2
    return Grid(tuple(int(count) + 1 for count in step_counts[::-1]), affine)


def get_slices_around_points(grid: Grid, points: ArrayLike, margin_mm: float) -> BoundingBox:
    """Return the slices of `grid` that contain `points` plus `margin_mm`.

    The result always includes at least the nearest voxel.
    """
    indices = grid.to_index(points).reshape(-1, 3)
    margin, max_index = margin_mm / grid.spacing, np.subtract(grid.shape, 1)
    lower = np.clip(np.floor(indices.min(axis=0) - margin + 1e-3), 0, max_index)
    upper = np.clip(np.ceil(indices.max(axis=0) + margin - 1e-3), 0, max_index)
    return tuple(slice(int(start), int(end) + 1) for start, end in zip(lower, upper, strict=True))


def downsample_image(volume: Volume, spacing_mm: float) -> Volume:
    """Downsample to about `spacing_mm` by block averaging, as float32."""
    array, affine = volume.array, volume.grid.affine.copy()
    factors = np.clip((spacing_mm / volume.grid.spacing + 0.3).astype(int), 1, array.shape).tolist()
    if max(factors) == 1:
        return Volume(array.astype(np.float32, copy=False), Grid(array.shape, affine))
    for axis, factor in enumerate(factors):
        block_count, remainder = divmod(array.shape[axis], factor)
        offset = remainder // 2
        array = array[(slice(None),) * axis + (slice(offset, offset + block_count * factor),)]
        affine[:3, 3] += affine[:3, axis] * (offset + (factor - 1) / 2)
        affine[:3, axis] *= factor
    means = np.empty(np.floor_divide(array.shape, factors), np.float32)
    step = max(SLAB_VOXEL_COUNT // array[0].size, 1)
    for start in range(0, len(means), step):
        slab = array[start * factors[0] : (start + step) * factors[0]]
        means[start : start + step] = _average_blocks(slab, factors)
    return Volume(means, Grid(means.shape, affine))


def _average_blocks(array: NDArray[Any], factors: Sequence[int]) -> NDArray[Any]:
    for axis, factor in enumerate(factors):
        if factor > 1:
            first, *others = (
                array[(slice(None),) * axis + (slice(start, None, factor),)]
                for start in range(factor)
            )
            array = first.astype(np.float32)
            for view in others:
                array += view
            array /= factor
    return array


def resample_image(
    volume: Volume,
    grid: Grid,
    transform: sitk.Transform | None = None,
    max_displacement_mm: float = 0,
) -> Volume:
    """Resample `volume` onto `grid`, with block averaging where `grid` is coarser.

    `max_displacement_mm` bounds the displacement of `transform`. Voxels outside `volume` are
    extrapolated from the nearest edge, because zero padding would appear as enhancement.
    """
    if transform is None:
        cropped = volume.crop(get_bounding_slices(grid, volume.grid))
        if cropped.grid.matches(grid):
            return Volume(cropped.array.astype(np.float32), grid)
    cropped = volume.crop(
        get_bounding_slices(grid, volume.grid, max_displacement_mm + grid.spacing.max())
    )
    downsampled = downsample_image(cropped, grid.spacing.min())
    return Volume(downsampled.resample(grid, transform, extrapolate=True).array, grid)


def get_bounding_slices(subgrid: Grid, parent_grid: Grid, margin_mm: float = 0) -> BoundingBox:
    """Return the slices of `parent_grid` that contain `subgrid` plus `margin_mm`."""
    return get_slices_around_points(parent_grid, get_corner_points(subgrid), margin_mm)
