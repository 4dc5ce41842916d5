"""Validation of a received SOP instance, and its identifying attributes."""

import math
import re
import struct
import zlib
from dataclasses import dataclass, field
from typing import NamedTuple

from pydicom import uid
from pydicom.datadict import keyword_dict
from pydicom.uid import RTStructureSetStorage

from node import __version__
from node.config.network import LimitSettings, PeerSettings
from node.errors import DatasetMismatchError, LimitExceededError, MalformedDataError
from node.network.scanner import PIXEL_TAGS, RawElements, scan_dataset
from node.network.sop_classes import ANALYZED_SOP_CLASSES, is_supported_syntax
from pipelines.dicom.attributes import DicomAttributes
from pipelines.dicom.study_keys import PRIORITY_KEYWORDS, is_urgent, read_patient_key

IMPLEMENTATION_CLASS_UID = "2.25.183402711953620781451197640235519270843"
IMPLEMENTATION_VERSION_NAME = f"PROGNODE_{__version__}"[:16]

# Anonymizers put letters in UIDs, so require only that a UID is safe in a path or URL.
SAFE_UID_PATTERN = re.compile(r"[0-9A-Za-z][0-9A-Za-z._-]{0,63}")

_KEYWORDS = (
    "SpecificCharacterSet",
    "SOPClassUID",
    "SOPInstanceUID",
    "Modality",
    "PatientID",
    "IssuerOfPatientID",
    "StudyInstanceUID",
    "SeriesInstanceUID",
    "NumberOfFrames",
    "Rows",
    "Columns",
    "BitsAllocated",
    *PRIORITY_KEYWORDS,
)
_REQUESTED_TAGS = frozenset(keyword_dict[keyword] for keyword in _KEYWORDS)
_NATIVE_SYNTAXES = frozenset(uid.UncompressedTransferSyntaxes)
_IMAGE_PIXEL_GROUP_END = 0x00290000
_MAX_VALUE_BYTES = 1024


@dataclass(frozen=True)
class ReceivedInstance:
    peer: PeerSettings
    sop_class_uid: str
    sop_instance_uid: str
    study_uid: str
    series_uid: str
    modality: str
    patient_id: str = field(repr=False)
    issuer: str
    urgent: bool
    # Move Originator AE Title of the C-STORE request, or empty.
    move_originator: str
    # A complete DICOM file, with the data set exactly as received.
    content: memoryview = field(repr=False)

    @property
    def is_analyzable(self) -> bool:
        return self.sop_class_uid in ANALYZED_SOP_CLASSES


@dataclass(frozen=True)
class CStoreRequest:
    """The command fields and transfer syntax of a C-STORE request."""

    sop_class_uid: str
    sop_instance_uid: str
    transfer_syntax: str
    urgent: bool = False
    move_originator: str = ""

    def encode_file_meta(self) -> bytes:
        """Encode the preamble and file meta information (PS3.10 7.1)."""
        elements = struct.pack("<HH2s2xL2s", 2, 0x0001, b"OB", 2, b"\0\1")
        for element, vr, text in (
            (0x0002, b"UI", self.sop_class_uid),
            (0x0003, b"UI", self.sop_instance_uid),
            (0x0010, b"UI", self.transfer_syntax),
            (0x0012, b"UI", IMPLEMENTATION_CLASS_UID),
            (0x0013, b"SH", IMPLEMENTATION_VERSION_NAME),
        ):
            value = text.encode("ascii", "replace")
            value += (b"\0" if vr == b"UI" else b" ") * (len(value) % 2)
            elements += struct.pack("<HH2sH", 2, element, vr, len(value)) + value
        return struct.pack("<128x4sHH2sHL", b"DICM", 2, 0, b"UL", 4, len(elements)) + elements


def parse_instance(
    content: memoryview, request: CStoreRequest, peer: PeerSettings, limits: LimitSettings
) -> ReceivedInstance:
    """Validate the file `content` against `request`, or raise `StorageFailureError`."""
    syntax = request.transfer_syntax
    if not is_supported_syntax(request.sop_class_uid, syntax):
        raise DatasetMismatchError("MR, PET and SEG require a lossless transfer syntax")
    # The first file meta element, the group length, gives the offset of the data set.
    offset = 144 + int.from_bytes(content[140:144], "little")
    attributes, elements = _scan_attributes(content[offset:], syntax, limits)
    if _get_uid(attributes, "SOPClassUID") != request.sop_class_uid:
        raise DatasetMismatchError("the data set's SOP class does not match the request")
    if _get_uid(attributes, "SOPInstanceUID") != request.sop_instance_uid:
        raise DatasetMismatchError("the data set's SOP Instance UID does not match the request")
    has_pixels = request.sop_class_uid != RTStructureSetStorage
    if has_pixels and request.sop_class_uid in ANALYZED_SOP_CLASSES:
        _validate_pixel_data(attributes, elements, syntax, limits)
    patient_id, issuer = read_patient_key(attributes, peer.issuer)
    return ReceivedInstance(
        peer=peer,
        sop_class_uid=request.sop_class_uid,
        sop_instance_uid=request.sop_instance_uid,
        study_uid=_get_uid(attributes, "StudyInstanceUID"),
        series_uid=_get_uid(attributes, "SeriesInstanceUID"),
        modality=attributes.get_string("Modality"),
        patient_id=patient_id,
        issuer=issuer,
        urgent=request.urgent or is_urgent(attributes),
        move_originator=request.move_originator,
        content=content,
    )


def parse_dataset(
    data: memoryview, syntax: str, peer: PeerSettings, limits: LimitSettings
) -> ReceivedInstance:
    """Parse a data set without its file meta, where anonymizers leave stale UIDs."""
    attributes, _ = _scan_attributes(data, syntax, limits)
    request = CStoreRequest(
        _get_uid(attributes, "SOPClassUID"), _get_uid(attributes, "SOPInstanceUID"), syntax
    )
    return parse_instance(memoryview(request.encode_file_meta() + data), request, peer, limits)


def create_size_error(limits: LimitSettings) -> LimitExceededError:
    return LimitExceededError(f"the instance exceeds the limit of {limits.instance_mb:g} MB")


def _scan_attributes(
    data: memoryview, syntax: str, limits: LimitSettings
) -> tuple[DicomAttributes, RawElements]:
    """Validate the encoding of `data`. Return its `_KEYWORDS` and the scanner's raw elements."""
    if syntax == uid.DeflatedExplicitVRLittleEndian:
        data = _inflate_dataset(data, limits)
    little_endian = syntax != uid.ExplicitVRBigEndian
    elements = scan_dataset(
        data,
        _REQUESTED_TAGS,
        implicit=syntax == uid.ImplicitVRLittleEndian,
        little_endian=little_endian,
        max_depth=limits.sequence_depth,
    )
    requested_elements = {
        tag: _UndecodedElement(bytes(value[:_MAX_VALUE_BYTES]), little_endian)
        for tag, value in elements.items()
        if tag in _REQUESTED_TAGS
    }
    return DicomAttributes.from_dataset(requested_elements), elements


class _UndecodedElement(NamedTuple):
    """The fields of pydicom's `RawDataElement` that `DicomAttributes` reads."""

    value: bytes
    is_little_endian: bool
    VR: None = None


def _get_uid(attributes: DicomAttributes, keyword: str) -> str:
    if not SAFE_UID_PATTERN.fullmatch(value := attributes.get_string(keyword)):
        raise MalformedDataError(f"{keyword} is {'not a UID' if value else 'missing'}")
    return value


def _validate_pixel_data(
    attributes: DicomAttributes, elements: RawElements, syntax: str, limits: LimitSettings
) -> None:
    frame_count = attributes.get_string("NumberOfFrames")
    bits_per_frame = math.prod(
        attributes.get_int(keyword) or 0 for keyword in ("Rows", "Columns", "BitsAllocated")
    )
    expected_length = bits_per_frame * (int(frame_count) if frame_count.isdecimal() else 1) // 8
    if expected_length > limits.instance_bytes:
        raise LimitExceededError(
            f"the decoded pixels exceed the limit of {limits.instance_mb:g} MB"
        )
    pixel_data_length = sum(len(elements.get(tag, b"")) for tag in PIXEL_TAGS)
    # Some scanners store private non-image objects under an image SOP class. Those have elements
    # after group 0028, unlike a data set truncated at an earlier element boundary.
    is_truncated = max(elements) < _IMAGE_PIXEL_GROUP_END
    if is_truncated or (
        pixel_data_length < expected_length
        and (syntax in _NATIVE_SYNTAXES or not pixel_data_length)
    ):
        raise MalformedDataError("the data set is truncated: pixel data is missing")


def _inflate_dataset(data: memoryview, limits: LimitSettings) -> memoryview:
    decompressor = zlib.decompressobj(-zlib.MAX_WBITS)
    try:
        inflated = decompressor.decompress(data, limits.instance_bytes + 1)
    except zlib.error:
        raise MalformedDataError("the data set cannot be inflated") from None
    if len(inflated) > limits.instance_bytes:
        raise create_size_error(limits)
    if not decompressor.eof:
        raise MalformedDataError("the data set is truncated")
    return memoryview(inflated)
