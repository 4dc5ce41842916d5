"""DICOM SEG objects: segment masks, located by frame position."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pipelines.dicom.attributes import DicomAttributes
from pipelines.dicom.geometry import (
    POSITION_TOLERANCE_MM,
    ImagePlane,
    get_image_plane,
    get_image_positions,
)
from pipelines.dicom.instances import Frame
from pipelines.dicom.mask_instance import MaskInstance
from pipelines.dicom.mask_placement import MaskPlane, check_source_positions, place_mask
from pipelines.dicom.parser import MAX_DECODED_BYTES
from pipelines.dicom.pixels import iter_stored_frames
from pipelines.dicom.series import DicomSeries
from pipelines.dicom.structure_set import StructureSet
from pipelines.errors import NotAssessedError
from pipelines.imaging.volume import Float64Array, Grid, Volume, get_slice_normal


class DicomSegmentation(MaskInstance):
    """One SEG object."""

    modality = "SEG"

    @cached_property
    def segment_descriptions(self) -> dict[int, DicomAttributes]:
        """The items of the Segment Sequence, by segment number."""
        items = self.instance.attributes.get_items("SegmentSequence")
        return {item.get_int("SegmentNumber") or 0: item for item in items}

    @cached_property
    def plane(self) -> ImagePlane:
        return get_image_plane(self.series, self.series.frames)

    @cached_property
    def positions(self) -> Float64Array:
        return get_image_positions(self.series, self.series.frames)

    @property
    def is_truncated(self) -> bool:
        return not self.segment_descriptions

    @property
    def frame_of_reference_uid(self) -> str:
        return self.instance.attributes.get_string("FrameOfReferenceUID")

    @property
    def source_series_uids(self) -> set[str]:
        items = self.instance.attributes.get_items("ReferencedSeriesSequence")
        return {item.get_string("SeriesInstanceUID") for item in items} - {""}

    @property
    def source_references(self) -> list[DicomAttributes]:
        """A sample of the items that reference source images."""
        return [
            self.instance.attributes.get_first_item("SourceImageSequence"),
            *(item for frame in self.series.frames[:1] for item in _get_source_references(frame)),
        ]

    @property
    def sample_points(self) -> Float64Array:
        return self.positions + self.plane.axes[:, 1:] @ self.plane.shape / 2

    def validate(self, segment_numbers: Sequence[int], series: Sequence[DicomSeries]) -> None:
        """Raise if the object is corrupt, or a segment contradicts its images in `series`."""
        self.series.validate_instances()
        corner_indices = np.indices((2, 2)).reshape(2, -1).T * np.subtract(self.plane.shape, 1)
        corner_offsets = corner_indices @ self.plane.axes[:, 1:].T
        thickness_mm = self.series.frames[0].attributes.get_float("SliceThickness") or 0
        planes = [
            MaskPlane(position + corner_offsets, _get_source_references(frame), True, thickness_mm)
            for frame, position in zip(self.series.frames, self.positions, strict=True)
            if frame.attributes.get_int("ReferencedSegmentNumber") in (None, *segment_numbers)
        ]
        check_source_positions(planes, series, f"the {self.display_name}")

    def is_aligned_with(self, grid: Grid) -> bool:
        """Return whether the SEG pixels coincide with voxels of `grid`, in any axis order."""
        first_position = self.positions[0]
        steps = grid.to_index(first_position + self.plane.axes.T[1:]) - grid.to_index(
            first_position
        )
        indices = grid.to_index(self.positions)
        return bool(
            np.allclose(np.sort(np.abs(steps)), [0, 0, 1], atol=0.01)
            and np.allclose(indices, np.rint(indices), atol=0.3)
            and grid.contains(self.positions).any()
        )

    def load_mask(self, segment_number: int, grids: Sequence[Grid] = ()) -> Volume:
        """Load a segment on a crop of the grid in `grids` that best contains it.

        If `grids` is empty, use the native grid of the SEG.
        """
        self.series.validate_instances()
        native_mask = self._load_native_mask(
            segment_number, self._infer_slice_spacing(grids[0] if grids else None)
        )
        name = f"segment {segment_number} of the {self.display_name}"
        return place_mask(native_mask, grids, name) if grids else native_mask

    def _load_native_mask(self, segment_number: int, slice_spacing: float) -> Volume:
        frame_crops = self._read_frame_crops(segment_number)
        if not frame_crops:
            lattice = self.plane.create_grid(self.positions[0], 1, slice_spacing).crop(
                (slice(1),) * 3
            )
            return Volume(np.zeros((1, 1, 1), bool), lattice)
        lattice = self.plane.create_grid(self.positions[frame_crops[0][0]], 1, slice_spacing)
        offsets = lattice.to_index(
            self.positions[[frame_index for frame_index, _, _ in frame_crops]]
        )
        if not np.allclose(offsets, np.rint(offsets), atol=0.3):
            raise NotAssessedError(f"The frames of the {self.display_name} are irregular.")
        start_indices = np.rint(offsets).astype(int) + [
            (0, *corner) for _, corner, _ in frame_crops
        ]
        lower_bound = start_indices.min(axis=0)
        shape = (start_indices + [(1, *pixels.shape) for _, _, pixels in frame_crops]).max(
            axis=0
        ) - lower_bound
        if shape.prod(dtype=float) > MAX_DECODED_BYTES:
            raise NotAssessedError(f"The frames of the {self.display_name} lie too far apart.")
        array = np.zeros(shape, bool)
        for (index, row, column), (_, _, pixels) in zip(
            start_indices - lower_bound, frame_crops, strict=True
        ):
            array[index, row : row + pixels.shape[0], column : column + pixels.shape[1]] |= pixels
        return Volume(array, lattice.translate_to_index(lower_bound, array.shape))

    def _read_frame_crops(
        self, segment_number: int
    ) -> list[tuple[int, tuple[int, int], NDArray[np.bool_]]]:
        """Return (frame index, crop origin, cropped mask) for each frame of the segment."""
        frame_indices = self._frame_indices_by_segment.get(segment_number, [])
        frames = [self.series.frames[frame_index] for frame_index in frame_indices]
        is_label_map = self._segmentation_type == "LABELMAP"
        threshold = (
            self._get_fractional_threshold(frames) if self._segmentation_type == "FRACTIONAL" else 1
        )
        frame_crops = []
        for index, stored_values in iter_stored_frames(frames):
            pixels = stored_values == segment_number if is_label_map else stored_values >= threshold
            if (rows := np.flatnonzero(pixels.any(axis=1))).size:
                pixels = pixels[rows[0] : rows[-1] + 1]
                columns = np.flatnonzero(pixels.any(axis=0))
                cropped = pixels[:, columns[0] : columns[-1] + 1].copy()
                frame_crops.append((frame_indices[index], (int(rows[0]), int(columns[0])), cropped))
        return frame_crops

    @property
    def _segmentation_type(self) -> str:
        return self.instance.attributes.get_string("SegmentationType").upper()

    def _get_fractional_threshold(self, frames: Sequence[Frame]) -> float:
        # Some tools declare a maximum of 255 and then store 0 and 1.
        if all(stored_values.max() <= 1 for _, stored_values in iter_stored_frames(frames)):
            return 1
        return (self.instance.attributes.get_float("MaximumFractionalValue") or 255) / 2

    @cached_property
    def _frame_indices_by_segment(self) -> dict[int, list[int]]:
        """Frame indices by segment number."""
        frame_indices: dict[int, list[int]] = {}
        if self._segmentation_type == "LABELMAP":
            for frame_index, stored_values in iter_stored_frames(self.series.frames):
                for segment_number in np.unique(stored_values[stored_values != 0]).tolist():
                    frame_indices.setdefault(segment_number, []).append(frame_index)
            return frame_indices
        default_segment_number = (
            next(iter(self.segment_descriptions)) if len(self.segment_descriptions) == 1 else None
        )
        for frame_index, frame in enumerate(self.series.frames):
            if (
                segment_number := frame.attributes.get_int("ReferencedSegmentNumber")
                or default_segment_number
            ) is None:
                raise NotAssessedError(f"A frame of the {self.display_name} has no segment.")
            frame_indices.setdefault(segment_number, []).append(frame_index)
        return frame_indices

    def _infer_slice_spacing(self, target_grid: Grid | None) -> float:
        """Infer the slice spacing; empty frames may be omitted and the declared value wrong."""
        slice_locations = np.sort(self.positions @ self.plane.normal)
        gaps = np.diff(slice_locations)
        gaps = gaps[gaps > POSITION_TOLERANCE_MM]

        def is_valid_spacing(candidate_spacing: float) -> bool:
            slice_offsets = (
                (slice_locations - slice_locations[0]) / candidate_spacing
                if candidate_spacing > POSITION_TOLERANCE_MM
                else np.array([0.5])
            )
            return bool(np.abs(slice_offsets - np.rint(slice_offsets)).max() < 0.15)

        attributes = self.series.frames[0].attributes
        declared_spacing = abs(attributes.get_float("SpacingBetweenSlices") or 0)
        candidate_spacings = [declared_spacing, attributes.get_float("SliceThickness") or 0]
        if (
            target_grid is not None
            and abs(get_slice_normal(target_grid) @ self.plane.normal) > 0.9999
        ):
            candidate_spacing, pixel_spacing = (
                float(target_grid.spacing[0]),
                np.linalg.norm(self.plane.axes[:, 1:], axis=0),
            )
            has_same_pixel_spacing = np.allclose(
                np.sort(pixel_spacing), np.sort(target_grid.spacing[1:]), rtol=0.01
            )
            is_coarser = declared_spacing > 1.5 * candidate_spacing and is_valid_spacing(
                declared_spacing
            )
            candidate_spacings.insert(
                0 if has_same_pixel_spacing and not is_coarser else 2, candidate_spacing
            )
        if gaps.size:
            candidate_spacings.append(
                float(np.ptp(slice_locations) / np.rint(gaps / gaps.min()).sum())
            )
        for candidate_spacing in candidate_spacings:
            if is_valid_spacing(candidate_spacing):
                return candidate_spacing
        raise NotAssessedError(f"The frames of the {self.display_name} are unevenly spaced.")


type MaskObject = DicomSegmentation | StructureSet


def get_mask_objects(series: DicomSeries) -> list[MaskObject]:
    if series.modality == "RTSTRUCT":
        return [StructureSet(DicomSeries(series.uid, (item,))) for item in series.instances]
    return [DicomSegmentation(DicomSeries(series.uid, (instance,))) for instance in series.images]


def _get_source_references(frame: Frame) -> list[DicomAttributes]:
    derivations = frame.attributes.get_items("DerivationImageSequence")
    return [
        item for derivation in derivations for item in derivation.get_items("SourceImageSequence")
    ]
