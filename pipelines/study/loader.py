"""Loading of a single image or mask from DICOM files, without study routing."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

from pipelines.dicom.geometry import build_frame_stack
from pipelines.dicom.segmentation import MaskObject, get_mask_objects
from pipelines.dicom.series import MASK_MODALITIES, DicomSeries, format_series_names, read_series
from pipelines.dicom.structure_set import StructureSet
from pipelines.errors import NotAssessedError
from pipelines.findings import Role
from pipelines.imaging.volume import Grid, Volume
from pipelines.study.classification import classify_series
from pipelines.study.diffusion import build_dwi_volumes, create_scanner_adc, fit_adc
from pipelines.study.mask_files import MaskSegment
from pipelines.study.segment_classification import is_tumor_segment
from pipelines.study.series_selection import create_suv_volume
from pipelines.study.tumor_segmentations import get_source_series_uids


def load_image(paths: Iterable[Path]) -> tuple[Volume, Role]:
    """Load the single volume in `paths` and its role. PET is SUVbw; DWI gives a fitted ADC."""
    series = _get_single_series(
        [
            dicom_series
            for dicom_series in _read_valid_series(paths)
            if dicom_series.modality != "SEG" and dicom_series.images
        ],
        "image",
    )
    subseries = max(
        classify_series(series, ()), key=lambda subseries: subseries.classification.role != "other"
    )
    role = subseries.classification.role
    if role == "dwi":
        return fit_adc(build_dwi_volumes(subseries)).load(), "adc"
    if (series.attributes.get_int("SamplesPerPixel") or 1) > 1:
        raise NotAssessedError(f"The images of {series.display_name} are colour pictures.")
    frame_stack = build_frame_stack(series, subseries.frames or series.frames)
    if series.modality == "PT":
        return create_suv_volume(frame_stack).load(), "pet"
    return (
        create_scanner_adc(frame_stack) if role == "adc" else frame_stack.to_lazy_volume()
    ).load(), role


def open_segmentation(path: Path) -> MaskObject:
    """Open the SEG or RTSTRUCT at `path`, giving access to all segments, tumor or not."""
    mask_series = [item for item in _read_valid_series([path]) if item.modality in MASK_MODALITIES]
    segmentations = get_mask_objects(_get_single_series(mask_series, "SEG or RTSTRUCT"))
    if len(segmentations) != 1:
        raise NotAssessedError(f"There are {len(segmentations)} mask objects here; name one file.")
    return segmentations[0]


def read_dicom_segments(
    path: Path, grid: Grid, image_paths: Sequence[Path] = ()
) -> list[MaskSegment]:
    """Return the segments at `path`, to be loaded on `grid`, which is from `image_paths`."""
    segmentation, image_series = open_segmentation(path), read_series(image_paths)[0]
    if segmentation.is_truncated:
        raise NotAssessedError(segmentation.truncation_message)

    def load_segment(number: int) -> Volume:
        segmentation.validate([number], image_series)
        _check_frame_of_reference(segmentation, image_series, grid)
        return segmentation.load_mask(number, [grid])

    return [
        MaskSegment(
            number,
            item.get_string("SegmentLabel"),
            is_tumor_segment(item, segmentation.series.description),
            partial(load_segment, number),
        )
        for number, item in segmentation.segment_descriptions.items()
        if number or isinstance(segmentation, StructureSet)
    ]


def _check_frame_of_reference(
    segmentation: MaskObject, series: Sequence[DicomSeries], grid: Grid
) -> None:
    """Refuse a mask of other images. One that fits `grid` may have been anonymized separately."""
    images = [item for item in series if item.modality not in MASK_MODALITIES]
    frame_uids = {item.attributes.get_string("FrameOfReferenceUID") for item in images} - {""}
    if (
        frame_uids
        and segmentation.frame_of_reference_uid not in {"", *frame_uids}
        and not get_source_series_uids(segmentation, images) & {item.uid for item in images}
        and not segmentation.is_aligned_with(grid)
    ):
        raise NotAssessedError(
            f"The {segmentation.display_name} was drawn on other images: its frame of reference "
            "is not the image's."
        )


def _read_valid_series(paths: Iterable[Path]) -> list[DicomSeries]:
    series, read_errors = read_series(paths)
    if read_errors:
        raise NotAssessedError(f"A DICOM file cannot be used because {read_errors[0]}.")
    return series


def _get_single_series(series: Sequence[DicomSeries], object_type: str) -> DicomSeries:
    if not series:
        raise NotAssessedError(f"No DICOM {object_type} was found.")
    if len(series) > 1:
        raise NotAssessedError(
            f"One {object_type} series is needed, but there are {format_series_names(series)}."
        )
    return series[0]
