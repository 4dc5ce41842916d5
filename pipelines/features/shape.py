"""PyRadiomics' shape classes, with the mesh measured in time linear in the mask's size."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from radiomics import cShape, shape, shape2D

from pipelines.features.base import ValuesOrReasons, to_finite_or_reason
from pipelines.features.kernels.spatial import find_max_squared_distance
from pipelines.imaging.volume import Volume

# The 256 cases of marching cubes. The bits of the index are the corners in C order.
CUBE_CASES = (np.arange(256)[:, None] >> np.arange(8) & 1).reshape(256, 2, 2, 2).astype(bool)


class _ShapeCalculator(shape.RadiomicsShape):
    """Replaces the constructor, which compares every pair of mesh vertices."""

    def __init__(self, mask: Volume) -> None:
        padded, self.pixelSpacing = np.pad(mask.array, 1), mask.grid.spacing
        self.labelledVoxelCoordinates = _list_nonzero_indices(padded)
        self.SurfaceArea, self.Volume = _measure_mesh(padded, self.pixelSpacing)
        self.diameters = _measure_diameters(padded, self.pixelSpacing)
        positions = self.labelledVoxelCoordinates * self.pixelSpacing[:, None]
        eigenvalues = np.linalg.eigvalsh(np.cov(positions, bias=True))
        # The least axis of a lesion one voxel thick is undefined, not zero.
        self.eigenValues = np.where(eigenvalues > 1e-9, eigenvalues, np.nan)


def compute_shape_features(
    feature_class: str, mask: Volume, names: Iterable[str], settings: dict[str, Any]
) -> ValuesOrReasons:
    """Compute `names` of the class shape or shape2D; `mask` is cropped to its bounding box."""
    calculator: Any
    if feature_class == "shape":
        calculator = _ShapeCalculator(mask)
    elif mask.array.shape[settings["force2Ddimension"]] > 1:
        return dict.fromkeys(names, "2D shape needs a lesion on one slice.")
    else:
        calculator = shape2D.RadiomicsShape2D(mask.to_sitk(), mask.to_sitk(), **settings)
    with np.errstate(all="ignore"):
        return {
            name: to_finite_or_reason(np.real(getattr(calculator, f"get{name}FeatureValue")()))
            for name in names
        }


@functools.cache
def _tabulate_volumes() -> NDArray[np.float64]:
    """Return each case's signed volume at the origin, and its increase per step along each axis.

    PyRadiomics' triangulation is measured on one cube, so that its tables are not repeated here.
    """

    def measure_volume(cubes: NDArray[np.bool_]) -> float:
        return cShape.calculate_coefficients(np.ascontiguousarray(cubes), np.ones(3))[1]

    table = np.zeros((len(CUBE_CASES), 4))
    for row, cube in zip(table, CUBE_CASES, strict=True):
        row[0] = measure_volume(cube)
        for axis in range(3):
            both_cubes, first_cube = cube.take([0, 0, 1], axis), cube.take([0, 0], axis)
            row[axis + 1] = measure_volume(both_cubes) - measure_volume(first_cube) - row[0]
    return table


def _measure_mesh(padded: NDArray[np.bool_], spacing: NDArray[np.float64]) -> tuple[float, float]:
    """Return the surface area and the volume of the marching cubes mesh."""
    cases = padded.view(np.uint8)
    cases = cases[:, :, :-1] + cases[:, :, 1:] * 2
    cases = cases[:, :-1] + cases[:, 1:] * 4
    cases = cases[:-1] + cases[1:] * 16
    positions = tuple(_list_nonzero_indices((cases != 0) & (cases != 255)))
    cases = cases[positions]
    counts = np.bincount(cases, minlength=len(CUBE_CASES))
    area = sum(
        counts[case] * cShape.calculate_coefficients(CUBE_CASES[case], spacing)[0]
        for case in counts.nonzero()[0]
    )
    position_sums = [np.bincount(cases, position, len(CUBE_CASES)) for position in positions]
    volume = (np.stack([counts, *position_sums], axis=1) * _tabulate_volumes()).sum()
    return area, volume * spacing.prod()


def _measure_diameters(padded: NDArray[np.bool_], spacing: NDArray[np.float64]) -> list[float]:
    """Return the mesh's largest diameter in planes normal to each axis, and then in 3D."""
    # In half voxels. A vertex lies midway between a voxel and a neighbor outside the mask.
    vertices = np.concatenate([_list_vertices(padded, axis) for axis in range(3)], axis=1)
    # A vertex between two others on a line cannot be the end of a diameter.
    is_extreme = np.array([_mark_line_extremes(vertices, axis) for axis in range(3)])
    diameters = []
    for axis in (0, 1, 2, None):
        is_in_plane = np.array([other != axis for other in range(3)])
        candidates = vertices[:, is_extreme[is_in_plane].all(axis=0)]
        groups = np.zeros(candidates.shape[1], dtype=int) if axis is None else candidates[axis]
        points = (candidates.T / 2 - np.subtract(padded.shape, 1) / 2) * spacing * is_in_plane
        radii = np.sqrt(np.einsum("ij,ij->i", points, points))
        order = np.lexsort((-radii, groups))
        squared = find_max_squared_distance(points[order], radii[order], groups[order])
        diameters.append(math.sqrt(squared))
    return diameters


def _list_vertices(padded: NDArray[np.bool_], axis: int) -> NDArray[np.int64]:
    vertices = 2 * _list_nonzero_indices(np.diff(padded, axis=axis))
    vertices[axis] += 1
    return vertices


def _list_nonzero_indices(array: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Equivalent to `np.nonzero`, which is several times slower on a 3D `array`."""
    return np.array(np.unravel_index(np.flatnonzero(array), array.shape))


def _mark_line_extremes(vertices: NDArray[np.int64], axis: int) -> NDArray[np.bool_]:
    positions, rows, columns = (vertices[(axis + step) % 3] for step in range(3))
    lines = rows * (columns.max() + 1) + columns
    minima, maxima = np.full(lines.max() + 1, positions.max()), np.zeros(lines.max() + 1, dtype=int)
    np.minimum.at(minima, lines, positions)
    np.maximum.at(maxima, lines, positions)
    return (positions == minima[lines]) | (positions == maxima[lines])
