"""Discretized images in the flat, padded layout that the texture kernels read."""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from radiomics import imageoperations

from pipelines.features.kernels import connectivity, matrices

# One (slice, row, column) step in each row.
Directions = NDArray[np.int64]


class MaskLayout:
    """The positions and neighborhoods of a mask's voxels, shared by all filtered images."""

    def __init__(self, mask: NDArray[np.bool_], max_distance: int = 1) -> None:
        self.mask = mask
        # In a flat array, the padding after one row also precedes the next.
        shape = [size + max_distance for size in mask.shape]
        self.strides = np.array([shape[1] * shape[2], shape[2], 1])
        margin, size = max_distance * int(self.strides.sum()), math.prod(shape)
        self.size = size + 2 * margin + connectivity.WINDOW_SIZE
        self._flat_mask = np.zeros(self.size, dtype=bool)
        self._flat_mask[margin : margin + size].reshape(shape)[tuple(map(slice, mask.shape))] = mask
        self.indices = self._flat_mask.nonzero()[0].astype(np.uint32)
        self.windows = connectivity.list_windows(self.indices)

    def list_directions(self, distances: Any = (1,), fixed_axis: int | None = None) -> Directions:
        """List one of each opposite pair of steps at the Chebyshev `distances`, within the box."""
        limits = [min(size - 1, max(distances)) for size in self.mask.shape]
        if fixed_axis is not None:
            limits[fixed_axis] = 0
        return _list_directions(tuple(limits), tuple(distances))

    def select_pair_directions(self, directions: Directions) -> Directions:
        """Drop the directions in which no voxel of the mask has a neighbor."""
        return directions[self._mark_pair_directions(directions)]

    def select_run_directions(self, directions: Directions) -> Directions:
        """Drop the unit `directions` in which no line has two voxels, as PyRadiomics does."""
        has_run = self._mark_pair_directions(directions)
        for index in (~has_run).nonzero()[0]:
            lines = np.cross(np.argwhere(self.mask), directions[index])
            has_run[index] = len(np.unique(lines, axis=0)) < len(lines)
        return directions[has_run]

    def _mark_pair_directions(self, directions: Directions) -> NDArray[np.bool_]:
        return matrices.mark_pair_offsets(self._flat_mask, self.indices, directions @ self.strides)


@functools.cache
def _list_directions(limits: tuple[int, ...], distances: tuple[int, ...]) -> Directions:
    steps = itertools.product(*(range(-limit, limit + 1) for limit in limits))
    selected = [step for step in steps if step > (0, 0, 0) and max(map(abs, step)) in distances]
    return np.array(selected, dtype=np.int64).reshape(-1, 3)


def discretize_values(
    values: NDArray[Any], extremes: NDArray[Any], settings: dict[str, Any]
) -> NDArray[np.uint16]:
    """Return gray levels from 1, by the PyRadiomics setting `binWidth` or `binCount`.

    The bin edges depend only on `extremes`, the minimum and the maximum of `values`.
    """
    if extremes.dtype.kind != "f":
        # The top edge could overflow the pixel type.
        extremes = extremes.astype(float)
    edges = np.asarray(imageoperations.getBinEdges(extremes, **settings), dtype=float)
    levels = np.empty(len(values), dtype=np.uint16)
    matrices.digitize_values(values.astype(float, copy=False), edges, levels)
    return levels


@dataclass(frozen=True, eq=False)
class GrayLevels:
    layout: MaskLayout
    # Gray levels from 1 at `layout.indices`, and 0 elsewhere.
    flat: NDArray[np.uint16]
    present: NDArray[np.int64]
    # The index in `present` of each level.
    rows: NDArray[np.uint16]
    # The voxel count of each level in `present`.
    histogram: NDArray[np.float64]

    @classmethod
    def from_levels(cls, levels: NDArray[Any], layout: MaskLayout) -> Self:
        """Create from `levels`, which has one value for each voxel of the mask."""
        voxel_levels = levels.astype(np.uint16, copy=False)
        return cls(layout, *matrices.scatter_levels(voxel_levels, layout.indices, layout.size))

    @classmethod
    def from_range(
        cls, values: NDArray[Any], layout: MaskLayout, low: float, high: float, bin_count: int
    ) -> Self:
        """Discretize into `bin_count` equal bins from `low` to `high`, clipping outliers."""
        bins = np.floor((values.astype(float) - low) / (high - low) * bin_count)
        return cls.from_levels(np.clip(bins, 0, bin_count - 1) + 1, layout)

    def to_array(self) -> NDArray[np.int64]:
        """Return the levels in the shape of the mask, with 0 outside it."""
        array = np.zeros(self.layout.mask.shape, dtype=np.int64)
        array[self.layout.mask] = self.flat[self.layout.indices]
        return array
