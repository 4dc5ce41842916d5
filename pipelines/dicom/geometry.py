"""Assembly of frames into complete, regularly spaced volumes.

Errors state the patient position of the missing or irregular slice.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from pipelines.dicom.instances import Frame
from pipelines.dicom.pixels import Rescale, read_pixel_array
from pipelines.dicom.series import DicomSeries
from pipelines.errors import NotAssessedError
from pipelines.findings import ReferenceVolume, SourceFrame
from pipelines.imaging.volume import Float64Array, Grid, Volume, normalize_columns


@dataclass(frozen=True, eq=False)
class LazyVolume:
    """A complete, regularly spaced volume whose pixel data is loaded on demand."""

    grid: Grid
    reference: ReferenceVolume
    # Reads the pixel data on each call: ADC in 10⁻⁶ mm²/s, PET in SUVbw, MR rescaled. Integers with
    # an identity rescale keep their dtype to save memory; other data is float32. Raises
    # `NotAssessedError` if an instance cannot be decoded.
    load: Callable[[], Volume]
    # SOP Instance UIDs of the source instances.
    instance_uids: frozenset[str] = frozenset()


# Tolerances for decimal rounding in headers only.
DIRECTION_TOLERANCE = 1e-3
POSITION_TOLERANCE_MM = 0.05
LATTICE_TOLERANCE_VOXELS = np.array([0.1, 0.25, 0.25])


class ImagePlane(NamedTuple):
    """The frame shape and orientation common to a stack."""

    shape: tuple[int, int]
    # Columns: the unit normal, the row step and the column step.
    axes: Float64Array

    @property
    def normal(self) -> Float64Array:
        return self.axes[:, 0]

    def create_grid(self, origin: Float64Array, slice_count: int, slice_spacing_mm: float) -> Grid:
        affine = np.eye(4)
        affine[:3, :3] = self.axes * [slice_spacing_mm, 1, 1]
        affine[:3, 3] = origin
        return Grid((slice_count, *self.shape), affine)


@dataclass(frozen=True, eq=False)
class FrameStack:
    """One frame for each slice of a grid."""

    series: DicomSeries
    frames: tuple[Frame, ...]
    grid: Grid
    shares_series: bool = False

    def to_lazy_volume(self, rescales: Sequence[Rescale] | None = None) -> LazyVolume:
        return LazyVolume(
            self.grid,
            self.create_reference(),
            lambda: Volume(read_pixel_array(self.frames, rescales), self.grid),
            frozenset(frame.instance.uid for frame in self.frames),
        )

    def create_reference(self) -> ReferenceVolume:
        attributes: Any = self.frames[0].attributes
        shape: Any = self.grid.shape
        return ReferenceVolume(
            series_uid=self.series.uid,
            series_number=self.series.number,
            description=self.series.description,
            frame_of_reference_uid=attributes.get_string("FrameOfReferenceUID"),
            shape=shape,
            affine=self.grid.affine.tolist(),
            slice_thickness_mm=attributes.get_float("SliceThickness")
            or float(self.grid.spacing[0]),
            frames=tuple(map(_create_source_frame, self.frames)),
            shares_series=self.shares_series,
        )

    def sample_frames(self, frame_count: int) -> list[Frame]:
        """Return up to `frame_count` evenly spaced frames, avoiding both ends of the stack."""
        indices = np.linspace(0, len(self.frames) - 1, frame_count + 2)[1:-1]
        return [self.frames[index] for index in np.unique(np.rint(indices).astype(int))]


def build_frame_stack(series: DicomSeries, frames: Sequence[Frame]) -> FrameStack:
    """Build a single stack from `frames`, rejecting repeated positions."""
    return build_frame_stacks(series, frames, allow_repeats=False)[0]


def build_frame_stacks(
    series: DicomSeries, frames: Sequence[Frame], allow_repeats: bool = True
) -> list[FrameStack]:
    """Build stacks from `frames`; the nth frame at each position goes to the nth stack."""
    series.validate_instances()
    plane, positions = get_image_plane(series, frames), get_image_positions(series, frames)
    slice_locations = positions @ plane.normal
    order = np.argsort(slice_locations, kind="stable")
    split_indices = np.flatnonzero(np.diff(slice_locations[order]) > POSITION_TOLERANCE_MM) + 1
    slices = [np.sort(frame_indices) for frame_indices in np.split(order, split_indices)]
    counts = np.array([len(frame_indices) for frame_indices in slices])
    slice_positions = positions[[frame_indices[0] for frame_indices in slices]]
    modal_count = len(np.bincount(counts)) - 1 - int(np.bincount(counts)[::-1].argmax())
    if counts.max() > 1 and (not allow_repeats or modal_count == 1 or len(slices) == 1):
        raise NotAssessedError(
            f"Position {format_position(slice_positions[counts.argmax()])} is repeated "
            f"{counts.max()} times in {series.display_name}."
        )
    if counts.min() != counts.max():
        raise NotAssessedError(
            f"Slices are missing or repeated in {series.display_name}: it has {counts.min()} at "
            f"{format_position(slice_positions[counts.argmin()])} and {counts.max()} at "
            f"{format_position(slice_positions[counts.argmax()])}."
        )
    if len(slices) == 1:
        raise NotAssessedError(
            f"There is a single slice in {series.display_name}, at "
            f"{format_position(slice_positions[0])}."
        )
    grid = plane.create_grid(
        slice_positions[0],
        len(slices),
        _compute_slice_spacing(series, frames, slice_positions, plane),
    )
    index_table = np.array(slices)
    offsets = grid.to_index(positions[index_table.ravel()])
    offsets[:, 0] -= np.repeat(np.arange(len(slices)), modal_count)
    _check_on_lattice(series, offsets, positions[index_table.ravel()], grid)
    shares_series = index_table.shape[1] > 1 or len(frames) < len(series.frames)
    return [
        FrameStack(series, tuple(frames[index] for index in stack_indices), grid, shares_series)
        for stack_indices in index_table.T
    ]


def split_slabs(series: DicomSeries, frames: Sequence[Frame]) -> list[Sequence[Frame]]:
    """Split a sagittal series with one slab per breast; return any other as a single slab."""
    try:
        if abs(get_image_plane(series, frames[:1]).normal[0]) < 0.8:
            return [frames]
        x_positions = get_image_positions(series, frames)[:, 0]
    except NotAssessedError:
        return [frames]
    unique_positions = np.unique(x_positions.round(1))
    gaps = np.diff(unique_positions)
    if (
        len(unique_positions) < 8
        or gaps.max() < 3.5 * np.median(gaps)
        or _has_instance_number_gaps(series)
    ):
        return [frames]
    max_gap_index = int(gaps.argmax())
    gap_center = unique_positions[max_gap_index] + gaps[max_gap_index] / 2
    if abs(gap_center) > 40 or not 0.3 < (max_gap_index + 1) / len(unique_positions) < 0.7:
        return [frames]
    return [
        list(compress(frames, side_mask))
        for side_mask in (x_positions < gap_center, x_positions > gap_center)
    ]


def get_image_plane(series: DicomSeries, frames: Sequence[Frame]) -> ImagePlane:
    keywords = ("ImageOrientationPatient", "PixelSpacing", "Rows", "Columns")
    frames_by_plane = {
        tuple(map(frame.attributes.get_strings, keywords)): frame for frame in frames
    }
    planes = [(_read_image_plane(series, frame), frame) for frame in frames_by_plane.values()]
    if not planes:
        raise NotAssessedError(f"There are no images in {series.display_name}.")
    first_plane = planes[0][0]
    for plane, frame in planes[1:]:
        if not is_same_plane(plane, first_plane):
            is_rotated = not np.allclose(
                normalize_columns(plane.axes),
                normalize_columns(first_plane.axes),
                atol=DIRECTION_TOLERANCE,
            )
            raise NotAssessedError(
                f"There are mixed {'orientations' if is_rotated else 'image sizes'} in "
                f"{series.display_name}: the slice at "
                f"{format_position(get_image_positions(series, [frame])[0])} differs from the "
                "first."
            )
    return first_plane


def is_same_plane(first: ImagePlane, second: ImagePlane) -> bool:
    tolerance = DIRECTION_TOLERANCE * np.linalg.norm(first.axes, axis=0)
    return first.shape == second.shape and bool(
        (np.abs(first.axes - second.axes) <= tolerance).all()
    )


def get_image_positions(series: DicomSeries, frames: Sequence[Frame]) -> Float64Array:
    positions = [frame.attributes.get_floats("ImagePositionPatient") for frame in frames]
    if any(len(position) != 3 or max(map(abs, position)) > 1e5 for position in positions):
        raise NotAssessedError(
            f"An image of {series.display_name} has no valid Image Position (Patient)."
        )
    return np.array(positions)


def format_position(position: Float64Array) -> str:
    return "LPS ({:.1f}, {:.1f}, {:.1f})".format(*position)


def _read_image_plane(series: DicomSeries, frame: Frame) -> ImagePlane:
    cosines, spacing = map(frame.attributes.get_floats, ("ImageOrientationPatient", "PixelSpacing"))
    if len(spacing) != 2 or not 1e-3 < min(spacing) <= max(spacing) < 100:
        raise NotAssessedError(f"An image of {series.display_name} has no valid Pixel Spacing.")
    orientation = np.reshape(cosines, (2, 3)) if len(cosines) == 6 else np.zeros((2, 3))
    if not np.allclose(orientation @ orientation.T, np.eye(2), atol=5 * DIRECTION_TOLERANCE):
        raise NotAssessedError(
            f"An image of {series.display_name} has no valid Image Orientation (Patient)."
        )
    row_cosines, column_cosines = orientation
    axes = normalize_columns(
        np.stack([np.cross(row_cosines, column_cosines), column_cosines, row_cosines], axis=1)
    )
    shape = frame.attributes.get_int("Rows") or 0, frame.attributes.get_int("Columns") or 0
    return ImagePlane(shape, axes * [1, *spacing])


def _compute_slice_spacing(
    series: DicomSeries, frames: Sequence[Frame], positions: Float64Array, plane: ImagePlane
) -> float:
    gaps = np.diff(positions @ plane.normal)
    typical_spacing = float(np.quantile(gaps, 0.25, method="lower"))
    attributes = frames[0].attributes
    declared_spacing = max(
        abs(attributes.get_float(keyword) or 0)
        for keyword in ("SpacingBetweenSlices", "SliceThickness")
    )
    # If every second slice is missing, the gaps are uniform; only Instance Number reveals the loss.
    if 0 < declared_spacing < typical_spacing / 1.9 and _has_instance_number_gaps(series):
        typical_spacing = declared_spacing
    max_gap_index = int(gaps.argmax())
    if gaps[max_gap_index] > 1.5 * typical_spacing:
        missing_count = round(gaps[max_gap_index] / typical_spacing) - 1
        subject = "A slice is" if missing_count == 1 else f"{missing_count} slices are"
        raise NotAssessedError(
            f"{subject} missing from {series.display_name} between "
            f"{format_position(positions[max_gap_index])} and "
            f"{format_position(positions[max_gap_index + 1])}."
        )
    return float(gaps.mean())


def _check_on_lattice(
    series: DicomSeries, offsets: Float64Array, positions: Float64Array, grid: Grid
) -> None:
    relative_offsets = np.abs(offsets) / LATTICE_TOLERANCE_VOXELS
    worst_index, axis = np.unravel_index(relative_offsets.argmax(), relative_offsets.shape)
    if relative_offsets.max() > 1:
        description = "unevenly spaced" if axis == 0 else "tilted or shifted"
        distance = np.linalg.norm(offsets[worst_index] * grid.spacing)
        raise NotAssessedError(
            f"The slices of {series.display_name} are {description}: the one at "
            f"{format_position(positions[worst_index])} lies {distance:.1f} mm off a regular "
            "stack."
        )


def _has_instance_number_gaps(series: DicomSeries) -> bool:
    instance_numbers = {
        instance.attributes.get_int("InstanceNumber") or 0 for instance in series.instances
    }
    return max(instance_numbers) - min(instance_numbers) >= len(instance_numbers)


def _create_source_frame(frame: Frame) -> SourceFrame:
    attributes = frame.instance.attributes
    return SourceFrame(
        sop_class_uid=attributes.get_string("SOPClassUID"),
        sop_instance_uid=frame.instance.uid,
        instance_number=attributes.get_int("InstanceNumber"),
        frame_number=frame.index + 1 if "PerFrameFunctionalGroupsSequence" in attributes else None,
    )


def check_image_count(frame_stack: FrameStack) -> None:
    """Check Images in Acquisition, to detect slices missing from either end of a stack."""
    series = frame_stack.series
    declared_count, actual_count = (
        series.attributes.get_int("ImagesInAcquisition") or 0,
        len(series.frames),
    )
    # An exact multiple includes phases, echoes or Dixon images stored in other series.
    if actual_count < declared_count and declared_count % len(frame_stack.frames):
        raise NotAssessedError(
            f"Only {actual_count} of the {declared_count} images of {series.display_name} are here."
        )
