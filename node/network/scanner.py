"""Single-pass validation of an encoded data set, and extraction of raw elements.

pydicom accepts truncated files, recurses without limit, and takes a millisecond per header. This
scanner decodes no values, and skips a malformed sequence.
"""

import re
import struct
from collections.abc import Container
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from pydicom.datadict import DicomDictionary
from pydicom.valuerep import EXPLICIT_VR_LENGTH_16, EXPLICIT_VR_LENGTH_32

from node.errors import LimitExceededError, MalformedDataError

MAX_ELEMENTS = 10_000_000
PIXEL_TAGS = frozenset({0x7FE00008, 0x7FE00009, 0x7FE00010})

_ITEM_TAG, _ITEM_DELIMITER_TAG, _SEQUENCE_DELIMITER_TAG = 0xFFFEE000, 0xFFFEE00D, 0xFFFEE0DD
_UNDEFINED_LENGTH = 0xFFFFFFFF
_SHORT_VRS = frozenset(vr.encode() for vr in EXPLICIT_VR_LENGTH_16)
_LONG_VRS = frozenset(vr.encode() for vr in EXPLICIT_VR_LENGTH_32)
_SEQUENCE_TAGS = frozenset(tag for tag, entry in DicomDictionary.items() if entry[0] == "SQ")
_MAX_RECOVERY_ATTEMPTS = 1000

RawElements = dict[int, memoryview]


class _ElementEncoding(NamedTuple):
    implicit: bool
    # Tag and length, as in implicit VR and in every item.
    header: struct.Struct
    # Tag, VR and short length.
    explicit_header: struct.Struct


def _create_encoding(implicit: bool, byte_order: str) -> _ElementEncoding:
    return _ElementEncoding(
        implicit, struct.Struct(byte_order + "HHL"), struct.Struct(byte_order + "HH2sH")
    )


# A sequence of unknown VR is always implicit little endian (PS3.5 6.2.2).
_UN_SEQUENCE_ENCODING = _create_encoding(True, "<")


class _InvalidElementError(Exception):
    """The bytes at the current offset are not a valid data element."""


class _TruncatedElementError(_InvalidElementError):
    """A data element extends beyond the end of its container."""


def scan_dataset(
    data: memoryview,
    requested_tags: Container[int],
    *,
    implicit: bool,
    little_endian: bool,
    max_depth: int,
) -> RawElements:
    """Return the raw values of `requested_tags`, the pixel data and the last element.

    Only top-level elements are returned.
    """
    encoding = _create_encoding(implicit, "<" if little_endian else ">")
    scanner = _ElementScanner(data, requested_tags, max_depth)
    elements: RawElements = {}
    try:
        scanner.read_elements(0, len(data), encoding, 0, elements)
    except _InvalidElementError as error:
        is_truncated = isinstance(error, _TruncatedElementError)
        if (
            recovered_elements := scanner.recover_after_sequence(
                encoding, require_pixels=is_truncated
            )
        ) is None:
            reason = "truncated" if is_truncated else "not encoded in its transfer syntax"
            raise MalformedDataError(f"the data set is {reason}") from None
        return recovered_elements | elements
    return elements


class _ElementScanner:
    """Each read method scans from `offset` up to `end`, and returns the new offset."""

    def __init__(self, data: memoryview, requested_tags: Container[int], max_depth: int) -> None:
        self.data, self.requested_tags, self.max_depth = data, requested_tags, max_depth
        self.remaining_elements = MAX_ELEMENTS
        # Start offset of the current top-level sequence of undefined length.
        self.open_sequence_offset: int | None = None

    def read_elements(
        self,
        offset: int,
        end: int,
        encoding: _ElementEncoding,
        depth: int,
        elements: RawElements | None = None,
    ) -> int:
        data, requested_tags = self.data, self.requested_tags
        implicit, header, explicit_header = encoding
        while offset < end:
            self._count_header(offset, end)
            group, element, vr, length = explicit_header.unpack_from(data, offset)
            tag, start = group << 16 | element, offset + 8
            if group == 0xFFFE:
                if depth and tag == _ITEM_DELIMITER_TAG:
                    return start
                raise _InvalidElementError
            if implicit or not (vr in _SHORT_VRS or vr in _LONG_VRS):
                # Some writers switch to implicit VR inside a sequence.
                if not (implicit or depth):
                    raise _InvalidElementError
                vr, length = b"", header.unpack_from(data, offset)[2]
            elif vr in _LONG_VRS:
                if (start := offset + 12) > end:
                    raise _TruncatedElementError
                length = header.unpack_from(data, offset + 4)[2]
            nested_encoding = _UN_SEQUENCE_ENCODING if vr == b"UN" else encoding
            if length == _UNDEFINED_LENGTH:
                offset = self._read_undefined_length(tag, start, end, nested_encoding, depth)
            elif (offset := start + length) > end:
                raise _TruncatedElementError
            elif vr == b"SQ" or (vr in (b"", b"UN") and _is_sequence(tag, data, start, offset)):
                # Scanned only to enforce the limits: `length` gives the next element's offset.
                with suppress(_InvalidElementError):
                    self._read_items(start, offset, nested_encoding, depth + 1, delimited=False)
            if elements is not None and (
                tag in requested_tags or tag in PIXEL_TAGS or offset == end
            ):
                elements.setdefault(tag, data[start:offset])
        return offset

    def recover_after_sequence(
        self, encoding: _ElementEncoding, *, require_pixels: bool
    ) -> RawElements | None:
        """Resume at the first offset from which the remainder is a valid data set."""
        if self.open_sequence_offset is None:
            return None
        sequence_delimiter = encoding.header.pack(0xFFFE, 0xE0DD, 0)
        pixel_data_tag = encoding.header.pack(0x7FE0, 0x0010, 0)[:4]
        boundary_pattern = re.compile(
            re.escape(sequence_delimiter) + b"|(?=" + re.escape(pixel_data_tag) + b")"
        )
        for boundary in islice(
            boundary_pattern.finditer(self.data, self.open_sequence_offset), _MAX_RECOVERY_ATTEMPTS
        ):
            recovered_elements: RawElements = {}
            with suppress(_InvalidElementError):
                self.read_elements(boundary.end(), len(self.data), encoding, 0, recovered_elements)
                if not require_pixels or PIXEL_TAGS & recovered_elements.keys():
                    return recovered_elements
        return None

    def _read_undefined_length(
        self, tag: int, offset: int, end: int, encoding: _ElementEncoding, depth: int
    ) -> int:
        if tag in PIXEL_TAGS:
            return self._read_items(offset, end, encoding, depth, fragments=True)
        if depth:
            return self._read_items(offset, end, encoding, depth + 1)
        self.open_sequence_offset = offset
        offset = self._read_items(offset, end, encoding, 1)
        self.open_sequence_offset = None
        return offset

    def _read_items(
        self,
        offset: int,
        end: int,
        encoding: _ElementEncoding,
        depth: int,
        *,
        delimited: bool = True,
        fragments: bool = False,
    ) -> int:
        if depth > self.max_depth:
            raise LimitExceededError(f"sequences are nested more than {self.max_depth} deep")
        while delimited or offset < end:
            self._count_header(offset, end)
            group, element, length = encoding.header.unpack_from(self.data, offset)
            tag, start = group << 16 | element, offset + 8
            if tag == _SEQUENCE_DELIMITER_TAG:
                return start
            if tag != _ITEM_TAG:
                raise _InvalidElementError
            if length == _UNDEFINED_LENGTH and not fragments:
                offset = self.read_elements(start, end, encoding, depth)
            elif (offset := start + length) > end:
                raise _TruncatedElementError
            elif not fragments:
                self.read_elements(start, offset, encoding, depth)
        return offset

    def _count_header(self, offset: int, end: int) -> None:
        if offset + 8 > end:
            raise _TruncatedElementError
        self.remaining_elements -= 1
        if self.remaining_elements < 0:
            raise LimitExceededError(f"the data set has more than {MAX_ELEMENTS:,} elements")


def _is_sequence(tag: int, data: memoryview, start: int, end: int) -> bool:
    """Detect a sequence of unknown VR. A private one must start with an item tag."""
    if tag & 0x10000:
        return end - start >= 8 and data[start : start + 4] == b"\xfe\xff\x00\xe0"
    return tag in _SEQUENCE_TAGS
