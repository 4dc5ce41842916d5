"""Derived images: the subtraction series, the kinetic color series and the summary."""

import io
from collections.abc import Iterator

import highdicom as hd
import numpy as np
from pydicom import Dataset, dcmread
from pydicom.uid import MRImageStorage, SecondaryCaptureImageStorage

from node.results.header import (
    build_contributing_equipment,
    build_frame_reference,
    build_series_kwargs,
    compute_image_position,
    create_uid,
    set_anatomy_attributes,
    set_image_plane_attributes,
)
from node.results.sr import format_series_description
from node.results.summary import iter_summary_pages
from pipelines.findings import Findings, ReferenceVolume
from pipelines.imaging.volume import Volume
from pipelines.kinetic_overlay import build_overlay_palette

SUBTRACTION_SERIES_NUMBER_BASE = 9001
KINETICS_SERIES_NUMBER_BASE = 9051
SUMMARY_SERIES_NUMBER_BASE = 9200
KINETICS_LEGEND = "Early enhancement of 50% or more: blue persistent, yellow plateau, red washout"
MAX_PIXEL_VALUE = np.iinfo(np.int16).max
# Volumes with a lower peak are rescaled, because rounding would discard fractional intensities.
MIN_UNSCALED_PEAK = 100


def iter_subtraction_images(
    findings: Findings, reference_index: int, volume: Volume, header: Dataset
) -> Iterator[Dataset]:
    """Yield one MR image per slice of `volume`, as a single-phase source for the SEG.

    The same dataset is mutated and yielded each time, so save it before advancing the iterator.
    """
    reference = findings.references[reference_index]
    peak_intensity = max(float(volume.array.max()), -float(volume.array.min()))
    scale = (
        MAX_PIXEL_VALUE / peak_intensity
        if peak_intensity > MAX_PIXEL_VALUE or 0 < peak_intensity < MIN_UNSCALED_PEAK
        else 1
    )
    window_max = max(float(np.percentile(volume.array[::2, ::4, ::4], 99.9)) * scale, 2)

    image = _build_subtraction_template(findings, reference_index, header)
    image.WindowCenter, image.WindowWidth = round(window_max / 2), round(window_max)
    for instance, pixels in zip(_iter_slice_headers(image, reference), volume.array, strict=True):
        if scale != 1 or pixels.dtype.kind == "f":
            pixels = np.rint(pixels * scale)
        instance.add_new("PixelData", "OW", pixels.astype("<i2").tobytes())
        yield instance


def iter_kinetic_images(
    findings: Findings, reference_index: int, overlay: Volume, header: Dataset
) -> Iterator[Dataset]:
    """Yield one RGB image per slice of `overlay`, in the manner of `iter_subtraction_images`."""
    reference, palette = findings.references[reference_index], build_overlay_palette()
    source_label = f" of series {reference.series_number}" if reference.series_number else ""
    image = _build_color_capture(
        findings,
        KINETICS_SERIES_NUMBER_BASE + reference_index,
        f"Kinetics{source_label} - Prognode (research)",
        None,
    )
    image.update(header)
    set_image_plane_attributes(image, reference)
    image.BurnedInAnnotation = "NO"
    image.DerivationDescription = image.ImageComments = KINETICS_LEGEND
    image.Rows, image.Columns = reference.shape[1:]
    for instance, indices in zip(_iter_slice_headers(image, reference), overlay.array, strict=True):
        instance.add_new("PixelData", "OB", palette.take(indices, axis=0).tobytes())
        yield instance


def _iter_slice_headers(template: Dataset, reference: ReferenceVolume) -> Iterator[Dataset]:
    """Yield one copy of `template` repeatedly, set to each slice of `reference` in turn."""
    # pydicom writes unmodified raw elements many times faster than elements that were assigned.
    buffer = io.BytesIO()
    template.save_as(buffer)
    buffer.seek(0)
    image = dcmread(buffer)
    # Reuse the source Instance Numbers, so that "image 82" in the report is valid for both series.
    instance_numbers = {frame.instance_number for frame in reference.frames} - {None}
    has_unique_instance_numbers = len(instance_numbers) == len(reference.frames)
    for index, frame in enumerate(reference.frames):
        image.SourceImageSequence = [build_frame_reference(frame)]
        image.SOPInstanceUID = image.file_meta.MediaStorageSOPInstanceUID = create_uid()
        image.InstanceNumber = frame.instance_number if has_unique_instance_numbers else index + 1
        image.ImagePositionPatient = compute_image_position(reference, index)
        yield image


def _build_subtraction_template(
    findings: Findings, reference_index: int, header: Dataset
) -> Dataset:
    reference = findings.references[reference_index]
    source_label = f" of series {reference.series_number}" if reference.series_number else ""
    image = hd.SOPClass(
        study_instance_uid=findings.study_uid,
        sop_class_uid=MRImageStorage,
        modality="MR",
        **build_series_kwargs(
            SUBTRACTION_SERIES_NUMBER_BASE + reference_index,
            f"Subtraction{source_label} - Prognode (research)",
        ),
    )
    image.update(header)
    set_image_plane_attributes(image, reference)
    set_anatomy_attributes(image, findings, None)
    image.ContributingEquipmentSequence = [build_contributing_equipment()]
    image.ImageType = ["DERIVED", "SECONDARY", "SUBTRACTION"]
    image.DerivationDescription = "Early post-contrast minus pre-contrast, in arbitrary units"
    image.DerivationCodeSequence = [
        hd.sr.CodedConcept("113062", "DCM", "Pixel by pixel subtraction")
    ]
    image.ScanningSequence, image.SequenceVariant = "RM", "NONE"
    for keyword in (
        *("ScanOptions", "MRAcquisitionType", "PatientPosition"),
        *("RepetitionTime", "EchoTime", "EchoTrainLength"),
    ):
        setattr(image, keyword, None)
    image.Rows, image.Columns = reference.shape[1:]
    image.SamplesPerPixel, image.PhotometricInterpretation = 1, "MONOCHROME2"
    image.BitsAllocated, image.BitsStored, image.HighBit, image.PixelRepresentation = 16, 16, 15, 1
    return image


def iter_summary_images(findings: Findings, version: int) -> Iterator[Dataset]:
    """Yield the summary's pages, in the manner of `iter_subtraction_images`."""
    sides = {lesion.side for lesion in findings.confident_lesions}
    image = _build_color_capture(
        findings,
        SUMMARY_SERIES_NUMBER_BASE + version,
        format_series_description("summary", findings, version),
        sides.pop() if len(sides) == 1 else None,
    )
    # The pixels contain no patient identifier, but the rendered text may contain dates.
    image.BurnedInAnnotation = "YES"
    for page_number, page in enumerate(iter_summary_pages(findings, version), 1):
        image.SOPInstanceUID = image.file_meta.MediaStorageSOPInstanceUID = create_uid()
        image.InstanceNumber = page_number
        image.Columns, image.Rows = page.size
        image.add_new("PixelData", "OB", page.tobytes())
        yield image


def _build_color_capture(
    findings: Findings, series_number: int, description: str, side: str | None
) -> Dataset:
    """Build the header of an RGB Secondary Capture, which every viewer supports."""
    image = hd.SOPClass(
        study_instance_uid=findings.study_uid,
        sop_class_uid=SecondaryCaptureImageStorage,
        modality="OT",
        **build_series_kwargs(series_number, description),
    )
    set_anatomy_attributes(image, findings, side)
    image.ContributingEquipmentSequence = [build_contributing_equipment()]
    image.ImageType = ["DERIVED", "SECONDARY"]
    image.ConversionType = "WSD"
    image.PatientOrientation = None
    image.SamplesPerPixel, image.PhotometricInterpretation, image.PlanarConfiguration = 3, "RGB", 0
    image.BitsAllocated, image.BitsStored, image.HighBit, image.PixelRepresentation = 8, 8, 7, 0
    return image
