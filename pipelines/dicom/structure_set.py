"""RT Structure Sets, read through the same interface as SEG objects."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from pipelines.dicom.attributes import DicomAttributes, get_dictionary_entry
from pipelines.dicom.instances import UNDEFINED_LENGTH
from pipelines.dicom.mask_instance import MaskInstance
from pipelines.dicom.mask_placement import (
    MaskPlane,
    check_source_positions,
    place_mask,
    select_containing_grid,
)
from pipelines.dicom.series import DicomSeries
from pipelines.errors import NotAssessedError
from pipelines.imaging.volume import Float64Array, Grid, Volume

MAX_COORDINATE_MM = 1e5
_XOR_CONTOUR_TYPE = "CLOSEDPLANAR_XOR"
_CLOSED_CONTOUR_TYPES = ("CLOSED_PLANAR", _XOR_CONTOUR_TYPE)
# Attributes of a segment description, and their counterparts in an ROI and its observation.
_ROI_KEYWORDS = {
    "SegmentLabel": ("ROIName", "ROIObservationLabel"),
    "SegmentDescription": ("ROIDescription",),
    "SegmentAlgorithmType": ("ROIGenerationAlgorithm",),
    "SegmentedPropertyTypeCodeSequence": ("RTROIIdentificationCodeSequence",),
}


class StructureSet(MaskInstance):
    """One RTSTRUCT object, whose segments are the ROIs that have a closed contour."""

    modality = "RTSTRUCT"

    @cached_property
    def segment_descriptions(self) -> dict[int, DicomAttributes]:
        """ROIs by number. An ROI without contours is an unused template, not an erased tumor."""
        attributes = self.instance.attributes
        observations = {
            item.get_int("ReferencedROINumber"): item
            for item in attributes.get_items("RTROIObservationsSequence")
        }
        descriptions = {}
        for roi in attributes.get_items("StructureSetROISequence"):
            number = roi.get_int("ROINumber") or 0
            if self._contours_by_roi.get(number) or self.is_truncated:
                merged = roi.merge_attributes([observations.get(number, roi)])
                descriptions[number] = _convert_to_segment(merged)
        return descriptions

    @cached_property
    def is_truncated(self) -> bool:
        tag = get_dictionary_entry("ROIContourSequence")[0]
        if (element := self.instance.attributes.elements.get(tag)) is None:
            return True
        if not isinstance(element.value, bytes) or not element.value:
            return False
        is_complete = element.length in (UNDEFINED_LENGTH, len(element.value))
        return not (is_complete and self._contours_by_roi)

    @cached_property
    def frame_of_reference_uid(self) -> str:
        return next(iter(self._frame_of_reference_uids), "")

    @property
    def source_series_uids(self) -> set[str]:
        return {item.get_string("SeriesInstanceUID") for item in self._referenced_series} - {""}

    @property
    def source_references(self) -> list[DicomAttributes]:
        """A sample of the items that reference source images."""
        items = [*self._referenced_series, *self._sample_contours]
        return [item.get_first_item("ContourImageSequence") for item in items]

    @property
    def sample_points(self) -> Float64Array:
        return np.array([self._read_points(item).mean(axis=0) for item in self._sample_contours])

    def validate(self, segment_numbers: Sequence[int], series: Sequence[DicomSeries]) -> None:
        """Raise if the object is corrupt, or a segment contradicts its images in `series`."""
        if self.is_truncated:
            raise NotAssessedError(f"The {self.display_name} is cut short in its contours.")
        if len(self._frame_of_reference_uids) > 1:
            raise NotAssessedError(f"The {self.display_name} has several frames of reference.")
        planes = [
            MaskPlane(self._read_points(item), item.get_items("ContourImageSequence"))
            for number in segment_numbers
            for item in self._contours_by_roi[number]
        ]
        check_source_positions(planes, series, f"the {self.display_name}")

    def is_aligned_with(self, grid: Grid) -> bool:
        """Return whether the contours lie on the slices of `grid`."""
        points = np.concatenate([self._read_points(item) for item in self._sample_contours])
        indices = grid.to_index(points)[:, 0]
        is_on_slices = np.allclose(indices, np.rint(indices), rtol=0, atol=0.1)
        return bool(is_on_slices and grid.contains(points).any())

    def load_mask(self, segment_number: int, grids: Sequence[Grid]) -> Volume:
        """Load an ROI on a crop of the grid in `grids` that best contains it."""
        # scikit-image is slow to import, and few studies have an RTSTRUCT.
        from pipelines.imaging.contours import rasterize_contours

        items = self._contours_by_roi[segment_number]
        contours = [self._read_points(item) for item in items]
        grid = select_containing_grid(grids, np.concatenate(contours))
        name = f"ROI {segment_number} of the {self.display_name}"
        is_xor = items[0].get_string("ContourGeometricType").upper() == _XOR_CONTOUR_TYPE
        mask = rasterize_contours(contours, grid, name, is_xor)
        if not mask.array.any():
            raise NotAssessedError(f"A voxel of the images is larger than {name}.")
        return place_mask(mask, [grid], name)

    @cached_property
    def _contours_by_roi(self) -> dict[int, list[DicomAttributes]]:
        contours: dict[int, list[DicomAttributes]] = {}
        for roi in self.instance.attributes.get_items("ROIContourSequence"):
            contours.setdefault(roi.get_int("ReferencedROINumber") or 0, []).extend(
                item
                for item in roi.get_items("ContourSequence")
                if item.get_string("ContourGeometricType").upper() in _CLOSED_CONTOUR_TYPES
            )
        return contours

    @property
    def _sample_contours(self) -> list[DicomAttributes]:
        """The first and the middle contour of each ROI."""
        contour_lists = filter(None, self._contours_by_roi.values())
        return [items[index] for items in contour_lists for index in (0, len(items) // 2)]

    @cached_property
    def _frame_of_reference_uids(self) -> list[str]:
        attributes = self.instance.attributes
        rois = attributes.get_items("StructureSetROISequence")
        frames = [*attributes.get_items("ReferencedFrameOfReferenceSequence"), attributes]
        roi_uids = {roi.get_string("ReferencedFrameOfReferenceUID") for roi in rois} - {""}
        fallback_uids = [uid for item in frames if (uid := item.get_string("FrameOfReferenceUID"))]
        return sorted(roi_uids) or fallback_uids[:1]

    @cached_property
    def _referenced_series(self) -> list[DicomAttributes]:
        frames = self.instance.attributes.get_items("ReferencedFrameOfReferenceSequence")
        return [
            series
            for frame in frames
            if len(frames) == 1
            or frame.get_string("FrameOfReferenceUID") == self.frame_of_reference_uid
            for study in frame.get_items("RTReferencedStudySequence")
            for series in study.get_items("RTReferencedSeriesSequence")
        ]

    def _read_points(self, contour: DicomAttributes) -> Float64Array:
        try:
            points = np.array(contour.get_strings("ContourData"), float).reshape(-1, 3)
        except ValueError:
            points = np.empty((0, 3))
        if (
            not len(points)
            # Some writers repeat the first vertex at the end without counting it.
            or abs((contour.get_int("NumberOfContourPoints") or len(points)) - len(points)) > 1
            or not (np.abs(points) < MAX_COORDINATE_MM).all()
        ):
            raise NotAssessedError(f"The {self.display_name} has invalid Contour Data.")
        return points


def _convert_to_segment(roi: DicomAttributes) -> DicomAttributes:
    elements = {}
    for segment_keyword, roi_keywords in _ROI_KEYWORDS.items():
        candidates = (roi.elements.get(get_dictionary_entry(name)[0]) for name in roi_keywords)
        if present := [element for element in candidates if element is not None and element.value]:
            elements[get_dictionary_entry(segment_keyword)[0]] = present[0]
    return roi.merge_attributes([DicomAttributes(elements)])
