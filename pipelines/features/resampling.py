"""Resampling onto PyRadiomics' grid, with its values."""

import math
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from pipelines.imaging.volume import BoundingBox, Grid, Volume

# A voxel's weight in a cubic B-spline decays by this factor per voxel, to 1e-12 over the support.
SPLINE_POLE = math.sqrt(3) - 2
SPLINE_SUPPORT_VOXELS = 21
# Slices are interpolated in groups of about this many voxels, which fit in the L2 cache.
SLAB_VOXELS = 32_768


def get_target_spacing(
    spacing: NDArray[np.float64], box: BoundingBox, settings: dict[str, Any]
) -> NDArray[np.float64]:
    """PyRadiomics does not resample an axis on which the lesion is one voxel thick."""
    requested = np.array(settings["resampledPixelSpacing"][::-1], dtype=float)
    is_thin = [axis_slice.stop - axis_slice.start == 1 for axis_slice in box]
    return np.where((requested == 0) | is_thin, spacing, requested)


def _get_interpolator(settings: dict[str, Any]) -> int:
    interpolator = settings["interpolator"]
    return getattr(sitk, interpolator) if isinstance(interpolator, str) else interpolator


def _supports_itk_spline(grid: Grid) -> bool:
    """ITK's B-spline reads outside its buffer when it mirrors an axis of two voxels."""
    return 2 not in grid.shape


def is_rounding_sensitive(
    image: Volume, steps: NDArray[np.float64], settings: dict[str, Any]
) -> bool:
    """Return whether only ITK itself, from the image's origin, reproduces PyRadiomics' values.

    Rounding error decides ties between nearest neighbors, and whether an exact integer is
    truncated to the one below. A B-spline gives exact integers only on input voxel centers.
    """
    if _get_interpolator(settings) != sitk.sitkBSpline:
        return True
    if (
        image.array.dtype.kind == "f"
        or settings["normalize"]
        or not _supports_itk_spline(image.grid)
    ):
        return False
    for step, size in zip(steps, image.grid.shape, strict=True):
        positions = np.arange((step - 1) / 2, size, step)
        if not (np.abs(positions - np.rint(positions)) < 1e-9).any():
            return False
    return True


def resample_region(
    voxels: Volume,
    context_box: BoundingBox,
    mask: Volume,
    box: BoundingBox,
    image_grid: Grid,
    settings: dict[str, Any],
    needs_itk: bool,
) -> tuple[Volume, Volume]:
    """Resample `voxels` and `mask`, which fill `context_box` and `box` of `image_grid`."""
    spacing = image_grid.spacing
    target_spacing = get_target_spacing(spacing, box, settings)
    ratios, padding = spacing / target_spacing, settings["padDistance"]
    starts, stops = np.array([(axis_slice.start, axis_slice.stop) for axis_slice in box]).T
    lower = np.maximum(np.floor((starts - 0.5) * ratios - padding), 0)
    upper = np.minimum(
        np.ceil((stops - 0.5) * ratios + padding), np.ceil(image_grid.shape * ratios) - 1
    )
    shape = (upper - lower + 1).astype(int)
    first_index = 0.5 * (target_spacing - spacing) / spacing + lower / ratios

    mask_image = _extend_to_origin(mask.to_sitk(), box, image_grid)
    resampler = sitk.ResampleImageFilter()
    resampler.SetSize(shape[::-1].tolist())
    resampler.SetOutputSpacing(target_spacing[::-1].tolist())
    resampler.SetOutputDirection(mask_image.GetDirection())
    resampler.SetOutputOrigin(
        mask_image.TransformContinuousIndexToPhysicalPoint(first_index[::-1].tolist())
    )
    resampler.SetInterpolator(sitk.sitkNearestNeighbor)
    resampled_mask = Volume.from_sitk(resampler.Execute(mask_image))
    grid = resampled_mask.grid

    positions = [
        first_index[axis] - context_box[axis].start + np.arange(shape[axis]) / ratios[axis]
        for axis in range(3)
    ]
    # Rounding also decides whether a voxel center on the image's boundary is inside.
    is_on_boundary = any(
        abs(axis_positions[-1] + 0.5 - size) < 1e-6
        for axis_positions, size in zip(positions, voxels.grid.shape, strict=True)
    )
    if needs_itk or (is_on_boundary and _supports_itk_spline(image_grid)):
        image, interpolator = voxels.to_sitk(), _get_interpolator(settings)
        resampler.SetOutputPixelType(image.GetPixelID())
        if needs_itk:
            if interpolator == sitk.sitkBSpline:
                # The same arithmetic, with coefficients for `context_box` only.
                image = sitk.BSplineDecomposition(sitk.Cast(image, sitk.sitkFloat64))
                interpolator = sitk.sitkBSplineResampler
            image = _extend_to_origin(image, context_box, image_grid)
        resampler.SetInterpolator(interpolator)
        array = sitk.GetArrayFromImage(resampler.Execute(image))
    else:
        array = _interpolate_spline(voxels.array, positions)
    return Volume(array, grid), Volume(resampled_mask.array.view(bool), grid)


def _extend_to_origin(crop: sitk.Image, box: BoundingBox, image_grid: Grid) -> sitk.Image:
    """Pad `crop`, which fills `box`, to the image's origin, which decides how positions round."""
    sizes = zip(box, image_grid.shape, strict=True)
    size = [min(axis_slice.stop + 1, int(limit)) for axis_slice, limit in sizes]
    image = sitk.Image(size[::-1], crop.GetPixelID())
    image[box[::-1]] = crop
    origin, spacing, direction = image_grid.get_itk_geometry()
    image.SetOrigin(origin)
    image.SetSpacing(spacing)
    image.SetDirection(direction)
    return image


def _interpolate_spline(array: NDArray[Any], positions: list[NDArray[Any]]) -> NDArray[Any]:
    """Evaluate the cubic B-spline of `array` on the grid of `positions`, keeping its type."""
    slice_operator, row_operator, column_operator = map(
        _build_spline_operator, positions, array.shape, strict=True
    )
    planes = np.empty((len(array), len(row_operator), len(column_operator)))
    slab_size = max(SLAB_VOXELS // array[0].size, 1)
    for start in range(0, len(array), slab_size):
        slab = row_operator @ array[start : start + slab_size].astype(float, order="C")
        np.matmul(slab, column_operator.T, out=planes[start : start + slab_size])
    result = (slice_operator @ planes.reshape(len(planes), -1)).reshape(-1, *planes.shape[1:])
    if array.dtype.kind in "iu":
        result.clip(np.iinfo(array.dtype).min, np.iinfo(array.dtype).max, out=result)
    return result.astype(array.dtype, copy=False)


def _build_spline_operator(positions: NDArray[Any], size: int) -> NDArray[Any]:
    """Combine the prefilter and the interpolation, with mirrored edges and zero outside."""
    floors, knots = np.floor(positions).astype(int)[:, None], np.arange(-1, 3)
    distances = np.abs(positions[:, None] - floors - knots)
    basis = (np.maximum(2 - distances, 0) ** 3 - 4 * np.maximum(1 - distances, 0) ** 3) / 6
    offsets = np.arange(-SPLINE_SUPPORT_VOXELS - 8, SPLINE_SUPPORT_VOXELS + 9)
    weights = basis @ (math.sqrt(3) * SPLINE_POLE ** np.abs(offsets - knots[:, None]))
    weights[positions >= size - 0.5] = 0
    period = max(2 * size - 2, 1)
    columns = (floors + offsets) % period
    cells = np.minimum(columns, period - columns) + size * np.arange(len(positions))[:, None]
    return np.bincount(cells.ravel(), weights.ravel(), len(positions) * size).reshape(-1, size)
