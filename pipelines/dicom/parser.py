"""Single-pass parser for the top-level data elements of a DICOM file.

It calls pydicom's element generator directly: building a `Dataset` would double the parse time.
"""

import io
import zlib
from collections.abc import Iterable
from typing import Any, BinaryIO, NamedTuple

from pydicom.dataelem import DataElement
from pydicom.filereader import data_element_generator
from pydicom.uid import DeflatedExplicitVRLittleEndian, ExplicitVRBigEndian, ImplicitVRLittleEndian
from pydicom.valuerep import EXPLICIT_VR_LENGTH_32, STANDARD_VR

from pipelines.dicom.attributes import PARSE_ERRORS, DicomAttributes, get_dictionary_entry
from pipelines.errors import NotAssessedError

MAX_SEQUENCE_DEPTH = 32
MAX_DECODED_BYTES = 2 * 1024**3
# Most headers fit in this buffer; parsing from memory avoids one system call per element.
_HEADER_BUFFER_BYTES = 32_768


class ElementLocation(NamedTuple):
    """Tag, value offset and value length of the element at which parsing stopped."""

    tag: int
    # Byte offset of the value; relative to the inflated data set if the file is deflated.
    offset: int
    length: int


class ParsedHeader(NamedTuple):
    elements: dict[int, Any]
    transfer_syntax: str
    stop_element: ElementLocation | None


def parse_header(file: BinaryIO, stop_tag: int) -> ParsedHeader | None:
    """Parse the elements before `stop_tag`; return None if `file` is not DICOM."""
    buffer = file.read(_HEADER_BUFFER_BYTES)
    # Some archives omit the preamble; the data set then starts in group 0002 or 0008.
    if buffer[128:132] != b"DICM" and buffer[:2] not in (b"\x02\x00", b"\x08\x00"):
        return None
    if len(buffer) < _HEADER_BUFFER_BYTES:
        return _parse_elements(io.BytesIO(buffer), stop_tag)
    try:
        if (header := _parse_elements(io.BytesIO(buffer), stop_tag)).stop_element:
            return header
    except NotAssessedError:
        pass
    return _parse_elements(file, stop_tag)


def open_dataset(file: BinaryIO) -> tuple[BinaryIO, str]:
    """Return a stream at the start of the (inflated) data set, and the transfer syntax."""
    file.seek(128)
    if file.read(4) != b"DICM":
        file.seek(0)
    file_meta = data_element_generator(
        file, not _is_explicit_vr(file), True, lambda tag, *_: tag >> 16 != 2
    )
    transfer_syntax = DicomAttributes(
        {int(element.tag): element for element in file_meta}
    ).get_string("TransferSyntaxUID")
    if transfer_syntax != DeflatedExplicitVRLittleEndian:
        return file, transfer_syntax or ImplicitVRLittleEndian
    start_offset = file.tell()
    # Measure the inflated size before buffering, so that a decompression bomb allocates no memory.
    decompressor, inflated_size = zlib.decompressobj(-zlib.MAX_WBITS), 0
    while not decompressor.eof and (chunk := file.read(16_384)):
        inflated_size += len(decompressor.decompress(chunk))
        if inflated_size > MAX_DECODED_BYTES:
            raise NotAssessedError(f"it inflates to more than {MAX_DECODED_BYTES >> 30} GiB")
    file.seek(start_offset)
    return io.BytesIO(zlib.decompress(file.read(), -zlib.MAX_WBITS)), transfer_syntax


def _parse_elements(file: BinaryIO, stop_tag: int) -> ParsedHeader:
    stop_elements: list[tuple[int, str | None, int]] = []

    def is_stop_element(tag: int, vr: str | None, length: int) -> bool:
        # pydicom's `BaseTag` compares in Python; `int` compares in C.
        if int(tag) < stop_tag:
            return False
        stop_elements.append((int(tag), vr, length))
        return True

    elements: dict[int, Any] = {}
    try:
        stream, transfer_syntax = open_dataset(file)
        is_little_endian = transfer_syntax != ExplicitVRBigEndian
        element_generator = data_element_generator(
            stream, not _is_explicit_vr(stream), is_little_endian, is_stop_element
        )
        for element in element_generator:
            elements[int(element.tag)] = element
    except (*PARSE_ERRORS, zlib.error, MemoryError, RecursionError) as error:
        if RecursionError in (type(error), type(error.__context__)):
            raise _create_nesting_error() from None
        # If Series Instance UID was parsed, treat the file as an instance without pixel data.
        if get_dictionary_entry("SeriesInstanceUID")[0] not in elements:
            raise NotAssessedError("its header is cut short or malformed") from None
    _check_nesting(elements.values(), 1)
    if not stop_elements:
        return ParsedHeader(elements, transfer_syntax, None)
    tag, vr, length = stop_elements[-1]
    offset = stream.tell() + (12 if vr in EXPLICIT_VR_LENGTH_32 else 8)
    return ParsedHeader(elements, transfer_syntax, ElementLocation(tag, offset, length))


def _is_explicit_vr(stream: BinaryIO) -> bool:
    """Detect explicit VR from the first element, since the transfer syntax is often wrong."""
    prefix = stream.read(6)
    stream.seek(-len(prefix), io.SEEK_CUR)
    return prefix[4:].decode("latin-1") in STANDARD_VR


def _check_nesting(elements: Iterable[Any], depth: int) -> None:
    """Check the depth of parsed sequences. Raw sequences cost nothing until accessed."""
    for element in elements:
        if type(element) is DataElement and element.VR == "SQ":
            if depth > MAX_SEQUENCE_DEPTH:
                raise _create_nesting_error()
            for item in element.value:
                _check_nesting(item.values(), depth + 1)


def _create_nesting_error() -> NotAssessedError:
    return NotAssessedError(f"its sequences are nested more than {MAX_SEQUENCE_DEPTH} deep")
