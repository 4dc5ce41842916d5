"""Voxel arrays and their geometry in the patient coordinate system."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import SimpleITK as sitk
from numpy.typing import ArrayLike, NDArray

Float64Array = NDArray[np.float64]
BoundingBox = tuple[slice, ...]


@dataclass(frozen=True, eq=False)
class Grid:
    """A regular lattice. `affine` maps (slice, row, column, 1) to LPS millimetres."""

    shape: tuple[int, ...]
    affine: Float64Array

    @property
    def spacing(self) -> Float64Array:
        """Millimetres between slices, rows and columns."""
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def direction_cosines(self) -> Float64Array:
        """One column of direction cosines per array axis."""
        return normalize_columns(self.affine[:3, :3])

    @property
    def voxel_volume_ml(self) -> float:
        return abs(float(np.linalg.det(self.affine[:3, :3]))) / 1000

    def to_lps(self, indices: ArrayLike) -> Float64Array:
        return np.asarray(indices, dtype=float) @ self.affine[:3, :3].T + self.affine[:3, 3]

    def to_index(self, points: ArrayLike) -> Float64Array:
        inverse = np.linalg.inv(self.affine)
        return np.asarray(points, dtype=float) @ inverse[:3, :3].T + inverse[:3, 3]

    def contains(self, points: ArrayLike) -> NDArray[np.bool_]:
        indices = self.to_index(points)
        return np.asarray(((indices >= -0.5) & (indices <= np.subtract(self.shape, 0.5))).all(-1))

    def translate_to_index(self, index: ArrayLike, shape: tuple[int, ...]) -> Grid:
        """Return a grid with the same axes and its origin at `index`, possibly out of bounds."""
        affine = self.affine.copy()
        affine[:3, 3] = self.to_lps(index)
        return Grid(shape, affine)

    def matches(self, other: Grid) -> bool:
        is_close = abs(self.affine - other.affine) <= 1e-3 + 1e-5 * abs(other.affine)
        return self.shape == other.shape and bool(is_close.all())

    def crop(self, box: BoundingBox) -> Grid:
        ranges = [range(size)[axis_slice] for size, axis_slice in zip(self.shape, box, strict=True)]
        affine = self.affine.copy()
        affine[:3, 3] = self.to_lps([axis_range.start for axis_range in ranges])
        if (steps := [axis_range.step for axis_range in ranges]) != [1, 1, 1]:
            affine[:3, :3] *= steps
        return Grid(tuple(len(axis_range) for axis_range in ranges), affine)

    def get_itk_geometry(self) -> tuple[list[float], list[float], list[float]]:
        """Return origin, spacing and direction in ITK axis order, the reverse of NumPy's."""
        direction = self.direction_cosines[:, ::-1]
        return self.affine[:3, 3].tolist(), self.spacing[::-1].tolist(), direction.ravel().tolist()


@dataclass(frozen=True, eq=False)
class Volume:
    """An image or a boolean mask, indexed [slice, row, column]."""

    array: NDArray[Any]
    grid: Grid

    @classmethod
    def from_sitk(cls, image: sitk.Image) -> Self:
        affine = np.eye(4)
        affine[:3, :3] = (np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing())[:, ::-1]
        affine[:3, 3] = image.GetOrigin()
        array = sitk.GetArrayFromImage(image)
        return cls(array, Grid(array.shape, affine))

    def to_sitk(self) -> sitk.Image:
        is_mask = self.array.dtype == bool
        image = sitk.GetImageFromArray(self.array.view(np.uint8) if is_mask else self.array)
        origin, spacing, direction = self.grid.get_itk_geometry()
        image.SetOrigin(origin)
        image.SetSpacing(spacing)
        image.SetDirection(direction)
        return image

    def crop(self, box: BoundingBox) -> Volume:
        return Volume(self.array[box], self.grid.crop(box))

    def get_bounding_box(self, margin_mm: float = 0) -> BoundingBox:
        """Return the bounding box of the non-zero voxels, padded by `margin_mm`.

        At least one voxel must be non-zero.
        """
        margins = np.ceil(margin_mm / self.grid.spacing).astype(int) if margin_mm else (0, 0, 0)
        box = []
        plane = self.array.any(axis=0)
        projections = self.array.any(axis=(1, 2)), plane.any(axis=1), plane.any(axis=0)
        for projection, size, margin in zip(projections, self.grid.shape, margins, strict=True):
            nonzero_indices = projection.nonzero()[0]
            box.append(
                slice(
                    int(max(nonzero_indices[0] - margin, 0)),
                    int(min(nonzero_indices[-1] + 1 + margin, size)),
                )
            )
        return tuple(box)

    def resample(
        self, grid: Grid, transform: sitk.Transform | None = None, *, extrapolate: bool = False
    ) -> Volume:
        """Resample onto `grid`: nearest neighbor for masks, linear for images.

        `transform` maps points of `grid` to points of this volume, as in ITK. Voxels outside this
        volume are zero, or the nearest edge value if `extrapolate`.
        """
        if transform is None and grid.matches(self.grid):
            return self
        is_mask = self.array.dtype == bool
        origin, spacing, direction = grid.get_itk_geometry()
        resampled = sitk.Resample(
            self.to_sitk(),
            [int(size) for size in grid.shape[::-1]],
            sitk.Transform() if transform is None else transform,
            sitk.sitkNearestNeighbor if is_mask else sitk.sitkLinear,
            origin,
            spacing,
            direction,
            0,
            sitk.sitkUInt8 if is_mask else sitk.sitkFloat32,
            extrapolate,
        )
        array = sitk.GetArrayFromImage(resampled)
        return Volume(array.view(bool) if is_mask else array, grid)


@dataclass(frozen=True, eq=False)
class RegionOfInterest:
    """An image, and a mask on its grid or on a crop of that grid."""

    image: Volume
    mask: Volume

    def locate_mask(self) -> tuple[Volume, BoundingBox]:
        """Return the mask cropped to its bounding box, and that box in the image."""
        box = self.mask.get_bounding_box()
        mask = self.mask.crop(box)
        if self.mask.grid is self.image.grid:
            return mask, box
        offset = np.rint(self.image.grid.to_index(mask.grid.affine[:3, 3])).astype(int).tolist()
        sizes = mask.array.shape
        box = tuple(slice(start, start + size) for start, size in zip(offset, sizes, strict=True))
        if min(offset) < 0 or not self.image.grid.crop(box).matches(mask.grid):
            raise ValueError("`mask.grid` must equal `image.grid` or a crop of it.")
        return mask, box

    def crop_to_mask(self, margin_mm: float = 0) -> RegionOfInterest:
        """Crop both volumes to the mask's bounding box plus `margin_mm`, within the image."""
        mask, box = self.locate_mask()
        margins = np.ceil(margin_mm / self.image.grid.spacing).astype(int).tolist()
        padded_box = tuple(
            slice(max(axis_slice.start - margin, 0), min(axis_slice.stop + margin, size))
            for axis_slice, margin, size in zip(box, margins, self.image.grid.shape, strict=True)
        )
        image = self.image.crop(padded_box)
        padding = [
            (inner.start - outer.start, outer.stop - inner.stop)
            for inner, outer in zip(box, padded_box, strict=True)
        ]
        return RegionOfInterest(image, Volume(np.pad(mask.array, padding), image.grid))


def get_outer_corners(grid: Grid) -> Float64Array:
    """Return the eight LPS corners of `grid`, half a voxel beyond the outermost centers."""
    return grid.to_lps(np.indices((2, 2, 2)).reshape(3, -1).T * grid.shape - 0.5)


def compute_max_displacement_mm(first: Grid, second: Grid) -> float:
    """Return the maximum distance between corresponding voxels of two grids."""
    if first.shape != second.shape:
        return float("inf")
    return float(np.linalg.norm(get_outer_corners(first) - get_outer_corners(second), axis=1).max())


def is_same_grid(first: Grid, second: Grid) -> bool:
    return compute_max_displacement_mm(first, second) <= 0.25 * float(first.spacing.min())


def get_grid_center(grid: Grid) -> Float64Array:
    return grid.to_lps((np.array(grid.shape) - 1) / 2)


def are_grids_disjoint(first: Grid, second: Grid) -> bool:
    """Return whether neither grid contains the other's center, as with one per breast."""
    return not (first.contains(get_grid_center(second)) or second.contains(get_grid_center(first)))


def get_slice_normal(grid: Grid) -> Float64Array:
    return grid.direction_cosines[:, 0]


def normalize_columns(axes: Float64Array) -> Float64Array:
    return axes / np.linalg.norm(axes, axis=0)
