"""DICOM instances, parsed once up to the pixel data, and their frames."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

from pydicom.encaps import parse_fragments
from pydicom.uid import UID, DeflatedExplicitVRLittleEndian

from pipelines.dicom.attributes import PARSE_ERRORS, DicomAttributes, get_dictionary_entry
from pipelines.dicom.parser import MAX_DECODED_BYTES, open_dataset, parse_header
from pipelines.errors import NotAssessedError

MAX_FRAMES = 100_000
UNDEFINED_LENGTH = 0xFFFFFFFF

_PIXEL_TAGS = (0x7FE00008, 0x7FE00009, 0x7FE00010)
_FUNCTIONAL_GROUP_MACROS = (
    "UnassignedSharedConvertedAttributesSequence",
    "UnassignedPerFrameConvertedAttributesSequence",
    "PixelMeasuresSequence",
    "PlaneOrientationSequence",
    "PlanePositionSequence",
    "PixelValueTransformationSequence",
    "FrameContentSequence",
    "FrameAnatomySequence",
    "TemporalPositionSequence",
    "MRImageFrameTypeSequence",
    "MRTimingAndRelatedParametersSequence",
    "MREchoSequence",
    "MRModifierSequence",
    "MRImagingModifierSequence",
    "MRReceiveCoilSequence",
    "MRDiffusionSequence",
    "PETFrameTypeSequence",
    "ParametricMapFrameTypeSequence",
    "SegmentIdentificationSequence",
)


@dataclass(frozen=True, slots=True, eq=False)
class DicomInstance:
    path: Path
    uid: str
    attributes: DicomAttributes
    transfer_syntax: UID
    # Byte offset of the Pixel Data value; relative to the inflated data set if deflated.
    pixel_offset: int | None
    pixel_length: int
    has_float_pixels: bool

    @property
    def frame_count(self) -> int:
        return max(self.attributes.get_int("NumberOfFrames") or 1, 1)


@dataclass(frozen=True, slots=True, eq=False)
class Frame:
    """One frame. Its functional groups override the attributes of its instance."""

    instance: DicomInstance
    index: int
    attributes: DicomAttributes


def read_instance(path: Path) -> DicomInstance | None:
    """Read the header of `path`; return None if the file is not DICOM.

    Raises `NotAssessedError` if the header is unreadable.
    """
    try:
        with path.open("rb") as file:
            header = parse_header(file, _PIXEL_TAGS[0])
    except OSError as error:
        raise NotAssessedError(f"it cannot be opened ({error.strerror})") from None
    if header is None:
        return None
    attributes = DicomAttributes.from_dataset(header.elements)
    if not (uid := attributes.get_string("SOPInstanceUID")):
        return None
    transfer_syntax, stop_element = _get_cached_uid(header.transfer_syntax), header.stop_element
    if stop_element is None or stop_element.tag not in _PIXEL_TAGS:
        return DicomInstance(path, uid, attributes, transfer_syntax, None, 0, False)
    return DicomInstance(
        path,
        uid,
        attributes,
        transfer_syntax,
        stop_element.offset,
        stop_element.length,
        stop_element.tag != _PIXEL_TAGS[-1],
    )


def get_frames(instance: DicomInstance) -> list[Frame]:
    attributes = instance.attributes
    if "PerFrameFunctionalGroupsSequence" not in attributes:
        return [Frame(instance, 0, attributes)]
    shared_attributes = _apply_functional_groups(
        attributes, attributes.get_first_item("SharedFunctionalGroupsSequence")
    )
    per_frame_groups = attributes.get_items("PerFrameFunctionalGroupsSequence")[
        : instance.frame_count
    ]
    return [
        Frame(instance, index, _apply_functional_groups(shared_attributes, group))
        for index, group in enumerate(per_frame_groups)
    ]


def get_pixel_data_error(instance: DicomInstance) -> str | None:
    """Return any pixel data error of `instance` that is detectable without decoding."""
    attributes = instance.attributes
    rows, columns, bits_allocated = (
        attributes.get_int(keyword) or 0 for keyword in ("Rows", "Columns", "BitsAllocated")
    )
    if instance.pixel_offset is None:
        return "has no pixel data; the file is cut short, malformed or a header only"
    if min(rows, columns) < 1 or bits_allocated not in (1, 8, 16, 32, 64):
        return f"declares {rows} × {columns} pixels of {bits_allocated} bits"
    expected_bytes = -(-instance.frame_count * rows * columns * bits_allocated // 8)
    if expected_bytes > MAX_DECODED_BYTES or instance.frame_count > MAX_FRAMES:
        return f"is over the limit of {MAX_DECODED_BYTES >> 30} GiB or {MAX_FRAMES:,} frames"
    if not instance.transfer_syntax.is_transfer_syntax:
        return "has an unknown transfer syntax"
    if instance.transfer_syntax.is_compressed != (instance.pixel_length == UNDEFINED_LENGTH):
        return f"is labelled {instance.transfer_syntax.name}, but its pixels are stored otherwise"
    if instance.transfer_syntax.is_compressed:
        return None if _has_last_fragment(instance) else "is cut short in its pixel data"
    actual_bytes = instance.pixel_length
    if instance.transfer_syntax != DeflatedExplicitVRLittleEndian:
        actual_bytes = min(actual_bytes, instance.path.stat().st_size - instance.pixel_offset)
    if actual_bytes < expected_bytes:
        return f"is cut short: it holds {actual_bytes:,} of {expected_bytes:,} bytes of pixels"
    if actual_bytes > expected_bytes + 8:
        return (
            f"holds {actual_bytes:,} bytes of pixels where its header describes {expected_bytes:,}"
        )
    return None


@contextmanager
def open_pixel_data(instance: DicomInstance) -> Iterator[BinaryIO]:
    """Yield a stream positioned at the Pixel Data value of `instance`."""
    with instance.path.open("rb") as file:
        is_deflated = instance.transfer_syntax == DeflatedExplicitVRLittleEndian
        stream = open_dataset(file)[0] if is_deflated else file
        stream.seek(instance.pixel_offset or 0)
        yield stream


@lru_cache(maxsize=64)
def _get_cached_uid(uid: str) -> UID:
    return UID(uid)


def _has_last_fragment(instance: DicomInstance) -> bool:
    with open_pixel_data(instance) as file:
        try:
            _, offsets = parse_fragments(file)
            file.seek(offsets[-1] + 4)
        except PARSE_ERRORS:
            return False
        file.seek(int.from_bytes(file.read(4), "little"), io.SEEK_CUR)
        return file.read(4) == b"\xfe\xff\xdd\xe0"


def _apply_functional_groups(
    base: DicomAttributes, functional_groups: DicomAttributes
) -> DicomAttributes:
    macro_keywords = [
        keyword
        for keyword in _FUNCTIONAL_GROUP_MACROS
        if get_dictionary_entry(keyword)[0] in functional_groups.elements
    ]
    return base.merge_attributes(
        [
            functional_groups,
            # This item also repeats standard attributes, whose macros take precedence.
            functional_groups.get_first_item("PhilipsFrameSequence").select_private_attributes(),
            *(functional_groups.get_first_item(keyword) for keyword in macro_keywords),
        ]
    )
