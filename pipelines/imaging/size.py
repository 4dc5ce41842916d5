"""Volume, centroid, diameter, length and cross-sectional area of masks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial import ConvexHull
from scipy.spatial.distance import cdist

from pipelines.findings import Point
from pipelines.imaging.volume import Grid, Volume

DISTANCE_CHUNK_ROWS = 512


def compute_volume_ml(mask: Volume) -> float:
    return int(np.count_nonzero(mask.array)) * mask.grid.voxel_volume_ml


def compute_centroid_lps_mm(mask: Volume) -> Point:
    x, y, z = mask.grid.to_lps(np.argwhere(mask.array).mean(axis=0)).tolist()
    return x, y, z


def compute_diameter_mm(*masks: Volume) -> float:
    """Return the maximum 3D diameter of the union of `masks`.

    It is the distance between the two farthest voxel centers plus one pixel, half for each end, so
    a row of ten 1 mm pixels measures 10 mm.
    """
    points = np.concatenate([_get_boundary_points(mask) for mask in masks])
    return _compute_max_distance(points) + _get_pixel_spacing_mm(masks[0])


def compute_in_plane_diameter_mm(mask: Volume) -> float:
    """Return the maximum diameter within a single acquired slice."""
    slices = (mask.crop(np.s_[index : index + 1, :, :]) for index in range(mask.grid.shape[0]))
    return max(compute_diameter_mm(slice_mask) for slice_mask in slices if slice_mask.array.any())


def _get_pixel_spacing_mm(mask: Volume) -> float:
    return float(mask.grid.spacing[1:].min())


def _get_boundary_points(mask: Volume) -> NDArray[np.float64]:
    """Return the in-plane boundary voxels, the only possible endpoints of a diameter."""
    footprint = ndimage.generate_binary_structure(2, 1)[None]
    return mask.grid.to_lps(
        np.argwhere(mask.array & ~ndimage.binary_erosion(mask.array, footprint))
    )


def _compute_max_distance(points: NDArray[np.float64]) -> float:
    if len(points) > DISTANCE_CHUNK_ROWS:
        # Joggling (QJ) lets Qhull accept coplanar points.
        points = points[ConvexHull(points, qhull_options="QJ").vertices]
    return max(
        float(cdist(points[start : start + DISTANCE_CHUNK_ROWS], points).max())
        for start in range(0, len(points), DISTANCE_CHUNK_ROWS)
    )


# Unless the largest spacing exceeds the second by this ratio, spacing does not identify the slice
# axis.
THICK_SLICE_RATIO = 1.2


def _get_slice_axis(grid: Grid) -> int:
    """Return the through-plane axis, which can be any axis in NIfTI and NRRD files."""
    _, median_spacing, max_spacing = np.sort(grid.spacing)
    if max_spacing > THICK_SLICE_RATIO * median_spacing:
        return int(np.argmax(grid.spacing))
    return int(np.argmax(np.abs(grid.direction_cosines[2])))


def is_sagittal(grid: Grid) -> bool:
    """Return whether the slices are sagittal.

    Any other plane may be axial to the rectum, whose lower part is almost anteroposterior.
    """
    return bool(abs(grid.direction_cosines[0, _get_slice_axis(grid)]) >= 0.7)


def _reorient_to_axial(volume: Volume) -> tuple[NDArray[Any], NDArray[np.float64]]:
    """Return voxels and spacing as [slice, row, column] in radiological orientation."""
    left, posterior, superior = volume.grid.direction_cosines
    slice_axis = _get_slice_axis(volume.grid)
    row_axis, column_axis = sorted({0, 1, 2} - {slice_axis}, key=lambda axis: abs(left[axis]))
    axis_signs = (
        superior[slice_axis] + posterior[slice_axis],
        posterior[row_axis] - superior[row_axis],
        left[column_axis],
    )
    order, flipped_axes = (
        [slice_axis, row_axis, column_axis],
        np.flatnonzero(np.less(axis_signs, 0)),
    )
    return np.flip(volume.array.transpose(order), tuple(flipped_axes)), volume.grid.spacing[order]


def compute_length_mm(mask: Volume) -> float:
    """Return the extent from the first to the last nonempty slice, inclusive."""
    voxels, spacing = _reorient_to_axial(mask)
    occupied_slices = np.flatnonzero(voxels.any(axis=(1, 2)))
    return float((occupied_slices[-1] - occupied_slices[0] + 1) * spacing[0])


def compute_largest_area_mm2(mask: Volume) -> float:
    voxels, spacing = _reorient_to_axial(mask)
    return float(voxels.sum(axis=(1, 2)).max() * spacing[1] * spacing[2])


def get_largest_axial_slice(image: Volume, mask: Volume) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """Return the slices of `image` and `mask` with the largest mask area.

    Both must share a grid. Ties resolve to the middle slice.
    """
    voxels, mask_array = _reorient_to_axial(image)[0], _reorient_to_axial(mask)[0]
    areas = mask_array.sum(axis=(1, 2))
    largest_indices = np.flatnonzero(areas == areas.max())
    index = largest_indices[len(largest_indices) // 2]
    return voxels[index], mask_array[index]
