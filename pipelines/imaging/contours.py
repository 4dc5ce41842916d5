"""Rasterization of closed planar contours."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from skimage.measure import grid_points_in_poly

from pipelines.errors import NotAssessedError
from pipelines.imaging.volume import Float64Array, Grid, Volume

# Covers the decimal rounding of contour coordinates.
PLANE_TOLERANCE_MM = 0.25
VERTEX_TOLERANCE_VOXELS = 0.03
# Planes that are farther apart belong to separate parts.
MAX_SLICE_SPACING_MM = 10
MAX_VOXEL_COUNT = 2**30
MIN_HOLE_OVERLAP_FRACTION = 0.95


def rasterize_contours(
    contours: Sequence[Float64Array], image_grid: Grid, name: str, is_xor: bool = False
) -> Volume:
    """Return the voxels whose centers are inside or on `contours`, given as LPS vertices.

    The result is on the voxels of `image_grid` if the contours lie on its slices. A contour inside
    another is a hole; contours that cross are joined, unless `is_xor`.
    """
    grid = _create_contour_grid(contours, image_grid, name)
    polygons = [_snap_vertices(grid.to_index(contour)) for contour in contours]
    vertices = np.concatenate(polygons)
    lower_bound = np.floor(vertices.min(axis=0))
    shape = np.ceil(vertices.max(axis=0)) - lower_bound + 1
    if shape.prod() > MAX_VOXEL_COUNT:
        raise NotAssessedError(f"The contours of {name} span over {MAX_VOXEL_COUNT:,} voxels.")
    array = np.zeros(shape.astype(int), bool)
    # A duplicate would otherwise be a hole that erases its original.
    unique_polygons = {
        np.unique(polygon.round(1) + 0, axis=0).tobytes(): polygon for polygon in polygons
    }
    for polygon in sorted(unique_polygons.values(), key=_compute_area, reverse=True):
        indices = polygon - lower_bound
        _draw_polygon(array[round(indices[:, 0].mean())], indices[:, 1:], is_xor)
    return Volume(array, grid.translate_to_index(lower_bound, array.shape))


def _create_contour_grid(contours: Sequence[Float64Array], image_grid: Grid, name: str) -> Grid:
    """Return an unbounded grid with a slice through each of `contours`."""
    for axis_order in ([0, 1, 2], [1, 0, 2], [2, 0, 1]):
        grid = Grid((1, 1, 1), image_grid.affine[:, [*axis_order, 3]])
        if _are_parallel(contours, grid):
            break
    else:
        largest = max(contours, key=_compute_area)
        axes = np.linalg.svd(largest - largest.mean(axis=0), full_matrices=False)[2][::-1].T
        affine = np.eye(4)
        affine[:3, : axes.shape[1]] = axes * image_grid.spacing.min() / 2
        affine[:3, 0] *= 2 * image_grid.spacing[0] / image_grid.spacing.min()
        if not np.linalg.det(affine) or not _are_parallel(
            contours, grid := Grid((1, 1, 1), affine)
        ):
            raise NotAssessedError(f"The contours of {name} do not lie in parallel planes.")
    locations = np.sort([grid.to_index(contour)[:, 0].mean() for contour in contours])
    tolerance = min(PLANE_TOLERANCE_MM / grid.spacing[0], 0.2)
    locations = locations[np.diff(locations, prepend=-np.inf) > tolerance]
    affine = grid.translate_to_index((locations[0], 0, 0), grid.shape).affine
    affine[:3, 0] *= _infer_slice_step(locations, grid.spacing[0], name)
    return Grid(grid.shape, affine)


def _infer_slice_step(locations: Float64Array, spacing_mm: float, name: str) -> float:
    """Return the thickness that a contour represents. `locations` and the result are in slices."""
    gaps = np.diff(locations)
    is_on_slices = np.allclose(locations, np.rint(locations), rtol=0, atol=0.15)
    if (
        not gaps.size
        or gaps.min() * spacing_mm > MAX_SLICE_SPACING_MM + PLANE_TOLERANCE_MM
        or (is_on_slices and (gaps.min() < 1.5 or gaps.size == 1))
    ):
        return 1
    step = float(np.ptp(locations) / np.rint(gaps / gaps.min()).sum())
    offsets = (locations - locations[0]) / step
    if not np.allclose(offsets, np.rint(offsets), rtol=0, atol=0.15):
        raise NotAssessedError(
            f"The contours of {name} are unevenly spaced. Interpolate them onto every slice."
        )
    return step


def _are_parallel(contours: Sequence[Float64Array], grid: Grid) -> bool:
    depth = max(np.ptp(grid.to_index(contour)[:, 0]) for contour in contours)
    return bool(depth * grid.spacing[0] <= PLANE_TOLERANCE_MM)


def _snap_vertices(indices: Float64Array) -> Float64Array:
    """Restore vertices to voxel centers, through which contours traced from a mask often run."""
    rounded = np.rint(indices)
    return np.where(np.abs(indices - rounded) < VERTEX_TOLERANCE_VOXELS, rounded, indices)


def _compute_area(vertices: Float64Array) -> float:
    return float(np.linalg.norm(np.cross(vertices, np.roll(vertices, 1, axis=0)).sum(axis=0))) / 2


def _draw_polygon(pixels: NDArray[np.bool_], vertices: Float64Array, is_xor: bool) -> None:
    start, stop = np.floor(vertices.min(axis=0)).astype(int), np.ceil(vertices.max(axis=0)) + 1
    region = pixels[start[0] : int(stop[0]), start[1] : int(stop[1])]
    # 0 is outside, 1 is inside, and higher values are on the boundary.
    codes = grid_points_in_poly(region.shape, vertices - start, binarize=False)
    interior = codes == 1
    is_hole = interior.any() and region[interior].mean() >= MIN_HOLE_OVERLAP_FRACTION
    region[interior] = ~region[interior] if is_xor else not is_hole
    region |= codes > 1
