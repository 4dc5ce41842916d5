"""The segments of a label map or 3D Slicer segmentation, and their alignment with an image."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipelines.errors import NotAssessedError
from pipelines.imaging.morphology import compute_coverage_fraction, crop_to_mask, resample_mask
from pipelines.imaging.volume import Grid, Volume
from pipelines.study.segment_classification import is_generic_label, is_tumor_label
from pipelines.study.volume_files import (
    VolumeFile,
    are_grids_equivalent,
    has_default_position,
    has_identity_affine,
)

MIN_COVERAGE_FRACTION = 0.99
# A file with more distinct values is an image or a probability map.
MAX_LABEL_COUNT = 200
# Covers the quantization error of a NIfTI file's scale factor.
LABEL_TOLERANCE = 0.01


@dataclass(frozen=True, eq=False)
class MaskSegment:
    """A selectable part of a mask: a label, a segment of a SEG, or an ROI of an RTSTRUCT."""

    number: int
    # Empty in a plain label map.
    name: str
    is_tumor: bool
    # Loads the mask on a crop of the image's grid.
    load: Callable[[], Volume]
    layer: int = 0


def read_mask_segments(file: VolumeFile, image_grid: Grid) -> list[MaskSegment]:
    """Return the nonempty segments of `file`, to be loaded on `image_grid`."""
    grid = file.select_grid((image_grid,))
    _check_geometry_is_known(file.name, grid, image_grid)
    names = _read_slicer_names(file)
    segments = []
    for layer_index, layer in enumerate(file.layers):
        for number in _find_labels(file.name, layer):
            name = names.get((layer_index, number), "")
            load = partial(_load_label, Volume(layer, grid), number, image_grid)
            segments.append(MaskSegment(number, name, is_tumor_label(name), load, layer_index))
    return segments


def select_tumor_segments(segments: Sequence[MaskSegment]) -> list[MaskSegment]:
    """Return the segments marked as tumor; failing that, the only one or the unnamed ones."""
    return [segment for segment in segments if segment.is_tumor] or [
        segment for segment in segments if len(segments) == 1 or is_generic_label(segment.name)
    ]


def format_segments(segments: Sequence[MaskSegment]) -> str:
    has_layers = any(segment.layer for segment in segments)
    texts = [
        f"{segment.number}"
        + f" in layer {segment.layer}" * has_layers
        + f" ({segment.name})" * bool(segment.name)
        for segment in segments[:30]
    ]
    return ", ".join(texts) + ", …" * (len(segments) > len(texts))


def _check_geometry_is_known(name: str, grid: Grid, image_grid: Grid) -> None:
    """Refuse a bare array on either side: its axis order and directions cannot be inferred."""
    if are_grids_equivalent(grid, image_grid):
        return
    has_same_size = sorted(grid.shape) == sorted(image_grid.shape)
    has_same_axes = np.allclose(grid.affine[:3, :3], image_grid.affine[:3, :3])
    has_same_extent = image_grid.contains(
        grid.to_lps(np.array([(1, 1, 1), grid.shape]) - 1)
    ).all() and np.isclose(grid.voxel_volume_ml, image_grid.voxel_volume_ml)
    # A reoriented copy of a grid has its size and extent; a crop has its axes.
    if has_same_extent if has_same_size else has_same_axes:
        return
    is_bare = has_default_position if has_same_size else has_identity_affine
    if is_bare(grid):
        raise NotAssessedError(
            f"{name} has no geometry: its origin and axes are defaults, not the image's. Save it "
            "with the image's affine."
        )
    if is_bare(image_grid):
        raise NotAssessedError(
            f"{name} cannot be placed, as the image has no geometry: its origin and axes are "
            "defaults."
        )


def _find_labels(name: str, layer: NDArray[Any]) -> list[int]:
    """Return the labels in `layer`. NaN is background."""
    values = np.unique(layer[layer > LABEL_TOLERANCE]).astype(float)
    numbers = np.rint(values)
    if (
        len(values) > MAX_LABEL_COUNT
        or not (np.abs(values - numbers) <= LABEL_TOLERANCE).all()
        or (layer < -LABEL_TOLERANCE).any()
    ):
        raise NotAssessedError(
            f"{name} must hold at most {MAX_LABEL_COUNT} integer labels, with 0 as the "
            "background. Threshold a probability map first."
        )
    return sorted(set(map(int, numbers)))


def _read_slicer_names(file: VolumeFile) -> dict[tuple[int, int], str]:
    """Return segment names by (layer, label). Before Slicer 4.11, each segment has a layer."""
    names = {}
    for key, name in file.metadata.items():
        if match := re.fullmatch(r"Segment(\d+)_Name", key):
            layer = file.metadata.get(f"Segment{match[1]}_Layer", match[1])
            label = file.metadata.get(f"Segment{match[1]}_LabelValue", "1")
            if layer.isdecimal() and label.isdecimal():
                names[int(layer), int(label)] = name.encode(errors="replace").decode()
    return names


def _load_label(labels: Volume, number: int, grid: Grid) -> Volume:
    array = labels.array if labels.array.dtype.kind in "iu" else np.rint(labels.array)
    if are_grids_equivalent(labels.grid, grid):
        return crop_to_mask(Volume(array == number, grid))
    mask = crop_to_mask(Volume(array == number, labels.grid))
    if (coverage := compute_coverage_fraction(mask, grid)) < MIN_COVERAGE_FRACTION:
        raise NotAssessedError(f"{1 - coverage:.0%} of the mask lies outside the image.")
    if (resampled := resample_mask(mask, grid)) is None:
        raise NotAssessedError("The mask is smaller than the image's voxels.")
    return resampled
