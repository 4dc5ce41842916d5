"""SEG creation: binary, uncompressed and on the source grid, as viewers require."""

from collections.abc import Sequence

import highdicom as hd
import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.sr.coding import Code
from pydicom.uid import MRImageStorage

from node import __version__
from node.results import codes
from node.results.header import (
    ReferencedSeries,
    build_contributing_equipment,
    build_frame_reference,
    build_instance_references,
    build_series_kwargs,
    build_source_stub,
    compute_image_position,
    set_image_plane_attributes,
)
from node.text import format_lesion_name
from pipelines.dicom.provenance import MANUFACTURER_NAME, compute_seg_checksum
from pipelines.dicom.segment_description import describe_automatic_segment
from pipelines.findings import Findings, Lesion, ReferenceVolume
from pipelines.imaging.packing import get_packed_mask_slices, unpack_mask
from pipelines.views import CONTOUR_COLOR

SEG_SERIES_NUMBER_BASE = 9101
SEGMENT_COLORS = (CONTOUR_COLOR, (255, 150, 50), (220, 110, 255), (150, 230, 70), (255, 110, 160))
# Rows and Columns of the stub images from which highdicom derives the frame layout.
STUB_IMAGE_SIZE = 8


def build_seg(
    findings: Findings, lesions: Sequence[Lesion], source_series: ReferencedSeries, version: int
) -> Dataset:
    """Build a SEG with one segment per lesion; `lesions` must share one reference."""
    reference_index = lesions[0].outline.reference
    reference = findings.references[reference_index]
    masks = [unpack_mask(lesion.outline, findings.references).array for lesion in lesions]
    segment_presence = np.zeros((reference.shape[0], len(lesions)), np.uint8)
    for lesion_index, (lesion, mask) in enumerate(zip(lesions, masks, strict=True)):
        segment_presence[get_packed_mask_slices(lesion.outline)[0], lesion_index] = mask.any(
            axis=(1, 2)
        )
    slice_indices = np.flatnonzero(segment_presence.any(axis=1)).tolist()

    # highdicom requires one dense array of all segments, which is 2 GB for 50 lesions. It therefore
    # derives the frame layout from stub images; pixel data and source references are replaced
    # afterwards.
    seg = hd.seg.Segmentation(
        source_images=[
            _build_stub_image(findings, reference, source_series, index) for index in slice_indices
        ],
        pixel_array=np.tile(
            segment_presence[slice_indices, None, None], (1, STUB_IMAGE_SIZE, STUB_IMAGE_SIZE, 1)
        ),
        segmentation_type=hd.seg.SegmentationTypeValues.BINARY,
        segment_descriptions=[
            _build_segment_description(findings, *pair) for pair in enumerate(lesions, 1)
        ],
        content_label="PROGNODE",
        content_description="For research use only",
        contributing_equipment=[build_contributing_equipment()],
        **build_series_kwargs(
            SEG_SERIES_NUMBER_BASE + reference_index, f"Outlines v{version} - Prognode (research)"
        ),
    )
    seg.Rows, seg.Columns = reference.shape[1:]
    seg.SegmentsOverlap = "NO" if _are_masks_disjoint(lesions, masks) else "YES"
    seg.ReferencedSeriesSequence[0].ReferencedInstanceSequence = build_instance_references(
        source_series
    )
    seg.pop("SourceImageSequence", None)
    frames = []
    for group in seg.PerFrameFunctionalGroupsSequence:
        segment_index = group.FrameContentSequence[0].DimensionIndexValues[0] - 1
        index = _replace_stub_reference(group.DerivationImageSequence[0], source_series)
        frames.append((lesions[segment_index], masks[segment_index], index))
    seg.add_new("PixelData", "OB", _pack_frames(frames, reference))
    seg["SoftwareVersions"].value = [__version__, compute_seg_checksum(seg)]
    return seg


def _build_stub_image(
    findings: Findings, reference: ReferenceVolume, source_series: ReferencedSeries, index: int
) -> Dataset:
    image = build_source_stub(
        findings.study_uid, source_series.series_uid, MRImageStorage, f"1.{index}"
    )
    image.Modality = "MR"
    image.Rows = image.Columns = STUB_IMAGE_SIZE
    set_image_plane_attributes(image, reference)
    image.ImagePositionPatient = compute_image_position(reference, index)
    return image


def _replace_stub_reference(derivation: Dataset, source_series: ReferencedSeries) -> int:
    """Replace the stub reference in `derivation`, and return its slice index."""
    stub_reference = derivation.SourceImageSequence[0]
    index = int(stub_reference.ReferencedSOPInstanceUID.removeprefix("1."))
    source = build_frame_reference(source_series.frames[index])
    source.PurposeOfReferenceCodeSequence = stub_reference.PurposeOfReferenceCodeSequence
    source.SpatialLocationsPreserved = "YES"
    derivation.SourceImageSequence = [source]
    return index


def _pack_frames(
    frames: list[tuple[Lesion, NDArray[np.bool_], int]], reference: ReferenceVolume
) -> bytes:
    """Bit-pack `frames` in batches of eight, which always end on a byte boundary."""
    packed_batches = []
    for start in range(0, len(frames), 8):
        batch = frames[start : start + 8]
        planes = np.zeros((len(batch), *reference.shape[1:]), bool)
        for plane, (lesion, mask, index) in zip(planes, batch, strict=True):
            plane[get_packed_mask_slices(lesion.outline)[1:]] = mask[
                index - lesion.outline.offset[0]
            ]
        packed_batches.append(np.packbits(planes, bitorder="little").tobytes())
    return b"".join([*packed_batches, bytes(sum(map(len, packed_batches)) % 2)])


def _are_masks_disjoint(lesions: Sequence[Lesion], masks: list[NDArray[np.bool_]]) -> bool:
    if len(lesions) == 1:
        return True
    ends = np.array([np.add(item.outline.offset, item.outline.shape) for item in lesions])
    occupied = np.zeros(ends.max(axis=0).tolist(), np.bool_)
    for lesion, mask in zip(lesions, masks, strict=True):
        occupied_region = occupied[get_packed_mask_slices(lesion.outline)]
        if (occupied_region & mask).any():
            return False
        occupied_region |= mask
    return True


def _build_segment_description(
    findings: Findings, segment_number: int, lesion: Lesion
) -> hd.seg.SegmentDescription:
    is_automatic = lesion.source == "automatic"
    segmenter = findings.get_segmenter(lesion)
    algorithm = hd.AlgorithmIdentificationSequence(
        segmenter.name if segmenter else MANUFACTURER_NAME,
        Code("123110", "DCM", "Artificial Intelligence"),
        segmenter.version if segmenter else __version__,
    )
    segment = hd.seg.SegmentDescription(
        segment_number=segment_number,
        segment_label=format_lesion_name(findings, lesion),
        segmented_property_category=codes.ABNORMAL_STRUCTURE,
        segmented_property_type=codes.get_finding_code(lesion),
        algorithm_type="AUTOMATIC" if is_automatic else "MANUAL",
        algorithm_identification=algorithm if is_automatic else None,
        tracking_uid=lesion.tracking_uid,
        tracking_id=format_lesion_name(findings, lesion),
        anatomic_regions=[codes.get_organ_code(findings)],
        display_color=hd.color.CIELabColor.from_rgb(
            *SEGMENT_COLORS[(lesion.number - 1) % len(SEGMENT_COLORS)]
        ),
    )
    if is_automatic:
        segment.SegmentDescription = describe_automatic_segment(lesion)
    if segmenter:
        # The node recognizes its own segments by this prefix when a viewer sends them back.
        segment.SegmentAlgorithmName = f"{MANUFACTURER_NAME} {segmenter.name}"[:64]
    if lesion.side:
        side = hd.sr.CodedConcept.from_code(codes.LATERALITY_CODES[lesion.side])
        segment.AnatomicRegionSequence[0].AnatomicRegionModifierSequence = [side]
    return segment
