"""Overlap and surface distance between sets of masks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial import KDTree

from pipelines.imaging.morphology import compute_overlap_fraction, crop_to_mask, merge_masks
from pipelines.imaging.size import compute_volume_ml
from pipelines.imaging.volume import Grid, Volume, get_outer_corners

MIN_OVERLAP_FRACTION = 0.1
# Separates slices, so that in-plane distances never match points of different slices.
_SLICE_SEPARATION_MM = 1e4


class SurfaceDistance(NamedTuple):
    # Both are over the distances from each surface to the other, pooled.
    mean_mm: float
    percentile_95_mm: float


def merge_by_grid(masks: Sequence[Sequence[Volume]], grids: Sequence[Grid]) -> list[Volume]:
    """Return the nonempty unions of `masks[i]` on `grids[i]`, cropped."""
    unions = (merge_masks(group, grid) for group, grid in zip(masks, grids, strict=True) if group)
    return [crop_to_mask(union) for union in unions if union.array.any()]


def compute_intersection_ml(mask: Volume, others: Sequence[Volume]) -> float:
    """Return the volume of the nonempty `mask` inside the mutually disjoint `others`."""
    fraction = sum(compute_overlap_fraction(mask, other) for other in others)
    return min(fraction, 1) * compute_volume_ml(mask)


def compute_dice(predicted: Sequence[Volume], reference: Sequence[Volume]) -> float:
    """Return the Dice coefficient of two sets of disjoint masks, at least one of them nonempty."""
    intersection_ml = sum(compute_intersection_ml(mask, reference) for mask in predicted)
    return 2 * intersection_ml / sum(map(compute_volume_ml, (*predicted, *reference)))


def is_hit(mask: Volume, references: Sequence[Volume]) -> bool:
    """Return whether `mask` lies on `references`, which are crops of the same grid.

    It must overlap them by `MIN_OVERLAP_FRACTION`, and have its centroid in their bounding box.
    """
    if compute_intersection_ml(mask, references) < MIN_OVERLAP_FRACTION * compute_volume_ml(mask):
        return False
    corners = mask.grid.to_index(np.concatenate([get_outer_corners(r.grid) for r in references]))
    centroid = np.argwhere(mask.array).mean(axis=0)
    return bool(((corners.min(axis=0) <= centroid) & (centroid <= corners.max(axis=0))).all())


def restrict_to_slices(mask: Volume, reference: Volume) -> Volume:
    """Clear `mask` on the slices where `reference`, a crop of the same grid, is empty."""
    first_index = round(reference.grid.to_index(mask.grid.affine[:3, 3])[0])
    indices = first_index + np.arange(mask.grid.shape[0])
    is_labeled = np.isin(indices, np.flatnonzero(reference.array.any(axis=(1, 2))))
    return Volume(mask.array & is_labeled[:, None, None], mask.grid)


def compute_surface_distance(
    predicted: Sequence[Volume], reference: Sequence[Volume], in_plane: bool = False
) -> SurfaceDistance | None:
    """Return the distances between boundary voxel centers, or None if there are none.

    With `in_plane`, only contours on the same slice are compared.
    """
    if not (predicted and reference):
        return None
    first, second = (
        np.concatenate([_get_surface_points(mask, reference[0].grid, in_plane) for mask in masks])
        for masks in (predicted, reference)
    )
    distances = np.concatenate([KDTree(second).query(first)[0], KDTree(first).query(second)[0]])
    distances = distances[distances < _SLICE_SEPARATION_MM / 2]
    if not distances.size:
        return None
    return SurfaceDistance(float(distances.mean()), float(np.percentile(distances, 95)))


def _get_surface_points(mask: Volume, slice_grid: Grid, in_plane: bool) -> NDArray[np.float64]:
    footprint = ndimage.generate_binary_structure(3, 1)
    interior = ndimage.binary_erosion(mask.array, footprint[1:2] if in_plane else footprint)
    points = mask.grid.to_lps(np.argwhere(mask.array & ~interior))
    if not in_plane:
        return points
    slice_indices = np.rint(slice_grid.to_index(points)[:, 0])
    return np.column_stack([points, slice_indices * _SLICE_SEPARATION_MM])
