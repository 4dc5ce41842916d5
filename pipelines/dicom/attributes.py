"""Typed, error-tolerant access to DICOM attributes.

pydicom parses the files. Values are decoded here from the raw bytes, because pydicom's conversion
is slower than its parsing, and because a malformed value must read as absent.
"""

import math
import re
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from functools import cache, lru_cache
from typing import Any, Self

from pydicom import Dataset
from pydicom.charset import convert_encodings, decode_bytes
from pydicom.datadict import dictionary_VR, tag_for_keyword
from pydicom.dataelem import RawDataElement
from pydicom.values import convert_SQ

# Keyword: (tag in the vendor's usual block, VR, prefix of the private creator).
PRIVATE_ATTRIBUTES = {
    "GeBValue": (0x00431039, "IS", "GEMS_PARM"),
    "GeComplexComponent": (0x0043102F, "SS", "GEMS_PARM"),
    "GeGradientX": (0x001910BB, "DS", "GEMS_ACQU"),
    "GeGradientY": (0x001910BC, "DS", "GEMS_ACQU"),
    "GeGradientZ": (0x001910BD, "DS", "GEMS_ACQU"),
    "GeScanDateTime": (0x0009100D, "DT", "GEMS_PETD"),
    "PhilipsActivityFactor": (0x70531009, "DS", "PHILIPS PET"),
    "PhilipsBValue": (0x20011003, "FL", "PHILIPS IMAGING DD 001"),
    "PhilipsFrameSequence": (0x2005140F, "SQ", "PHILIPS MR IMAGING DD 005"),
    "PhilipsRescaleIntercept": (0x20051409, "DS", "PHILIPS MR IMAGING DD 005"),
    "PhilipsRescaleSlope": (0x2005140A, "DS", "PHILIPS MR IMAGING DD 005"),
    "PhilipsRescaleType": (0x2005140B, "LO", "PHILIPS MR IMAGING DD 005"),
    "PhilipsScaleSlope": (0x2005100E, "FL", "PHILIPS MR IMAGING DD 001"),
    "PhilipsSuvFactor": (0x70531000, "DS", "PHILIPS PET"),
    "SiemensBValue": (0x0019100C, "IS", "SIEMENS MR HEADER"),
}
# Exceptions that pydicom raises on malformed input.
PARSE_ERRORS = (
    ValueError,
    LookupError,
    OSError,
    EOFError,
    TypeError,
    AttributeError,
    NotImplementedError,
    struct.error,
)
SECONDS_PER_DAY = 86_400

_STRUCT_FORMATS = {"US": "H", "SS": "h", "UL": "L", "SL": "l", "FL": "f", "FD": "d"}
_TIME_PATTERN = re.compile(r"([01]\d|2[0-3]):?([0-5]\d)?:?((?:[0-5]\d|60)(?:\.\d+)?)?")
_UTC_OFFSET_PATTERN = re.compile(r"([+-])(0\d|1[0-4]):?([0-5]\d)$")
_CHARACTER_SET_TAG = 0x00080005


@cache
def get_dictionary_entry(keyword: str) -> tuple[int, str, str]:
    """Return the tag, VR and private creator of a standard or private `keyword`."""
    if keyword in PRIVATE_ATTRIBUTES:
        return PRIVATE_ATTRIBUTES[keyword]
    tag = tag_for_keyword(keyword)
    if tag is None:
        raise KeyError(f"{keyword} is not a DICOM keyword")
    return tag, dictionary_VR(tag), ""


@dataclass(frozen=True, slots=True, eq=False)
class DicomAttributes:
    """The attributes of a data set, a sequence item or a frame.

    `elements` holds the standard elements, and those of `PRIVATE_ATTRIBUTES` under its tags. Other
    private elements make up most of a header's bytes and are discarded.
    """

    elements: Mapping[int, Any]
    encodings: tuple[str, ...] = ("iso8859",)

    @classmethod
    def from_dataset(
        cls, dataset: Dataset | dict[int, Any], encodings: tuple[str, ...] = ("iso8859",)
    ) -> Self:
        elements: dict[int, Any] = {}
        private_elements: dict[int, Any] = {}
        for key, element in dataset.items():
            tag = int(key)
            (private_elements if tag & 0x10000 else elements)[tag] = element
        if private_elements:
            elements |= cls(private_elements)._resolve_private_elements()
        if _CHARACTER_SET_TAG in elements:
            encodings = _get_python_encodings(cls(elements).get_strings("SpecificCharacterSet"))
        return cls(elements, encodings)

    def __contains__(self, keyword: str) -> bool:
        return get_dictionary_entry(keyword)[0] in self.elements

    def merge_attributes(self, overrides: Sequence[DicomAttributes]) -> DicomAttributes:
        elements = dict(self.elements)
        for override in overrides:
            elements.update(override.elements)
        return DicomAttributes(elements, self.encodings)

    def select_private_attributes(self) -> DicomAttributes:
        return DicomAttributes(
            {tag: element for tag, element in self.elements.items() if tag & 0x10000},
            self.encodings,
        )

    def get_strings(self, keyword: str) -> tuple[str, ...]:
        tag, vr, _ = get_dictionary_entry(keyword)
        element = self.elements.get(tag)
        return () if element is None else self._decode_element(element, vr)

    def get_string(self, keyword: str) -> str:
        return "\\".join(self.get_strings(keyword))

    def get_floats(self, keyword: str) -> tuple[float, ...]:
        strings = self.get_strings(keyword)
        return _parse_floats(strings) if 0 < len(strings) < 64 else ()

    def get_float(self, *keywords: str) -> float | None:
        """Return the first value of the first non-empty attribute in `keywords`."""
        for keyword in keywords:
            if values := self.get_floats(keyword):
                return values[0]
        return None

    def get_int(self, keyword: str) -> int | None:
        value = self.get_float(keyword)
        return None if value is None else int(value)

    def get_date(self, keyword: str) -> date | None:
        """Return the date in the DA or DT attribute `keyword`."""
        try:
            return date.fromisoformat(re.sub("[-./]", "", self.get_string(keyword)[:10])[:8])
        except ValueError:
            return None

    def get_time_seconds(self, *keywords: str) -> float | None:
        """Return seconds since midnight from the first valid TM or DT attribute in `keywords`."""
        for keyword in keywords:
            start = 8 if get_dictionary_entry(keyword)[1] == "DT" else 0
            if match := _TIME_PATTERN.match(self.get_string(keyword), start):
                return int(match[1]) * 3600 + int(match[2] or 0) * 60 + float(match[3] or 0)
        return None

    def get_utc_offset_seconds(self, *keywords: str) -> int | None:
        """Return the first UTC offset, written as ±HHMM, that ends a value of `keywords`."""
        for keyword in keywords:
            if match := _UTC_OFFSET_PATTERN.search(self.get_string(keyword)):
                return int(f"{match[1]}1") * (int(match[2]) * 3600 + int(match[3]) * 60)
        return None

    def get_datetime(self, date_keyword: str, time_keyword: str) -> datetime | None:
        if (date_value := self.get_date(date_keyword)) is None:
            return None
        seconds = min(self.get_time_seconds(time_keyword) or 0, SECONDS_PER_DAY - 1e-3)
        return datetime(date_value.year, date_value.month, date_value.day) + timedelta(
            seconds=seconds
        )

    def get_items(self, keyword: str) -> list[DicomAttributes]:
        """Return the items of sequence `keyword`; empty if it is absent or malformed."""
        element = self.elements.get(get_dictionary_entry(keyword)[0])
        if element is None or not element.value:
            return []
        try:
            items = element.value
            if isinstance(element, RawDataElement):
                is_implicit_vr = element.is_implicit_VR or element.VR == "UN"
                items = convert_SQ(
                    items, is_implicit_vr, element.is_little_endian, [*self.encodings]
                )
            return [DicomAttributes.from_dataset(item, self.encodings) for item in items]
        except (*PARSE_ERRORS, RecursionError):
            return []

    def get_first_item(self, keyword: str) -> DicomAttributes:
        """Return the first item of sequence `keyword`, or an empty item."""
        return next(iter(self.get_items(keyword)), DicomAttributes({}))

    def get_code_meanings(self, keyword: str) -> list[str]:
        """Return the Code Meaning of each item of code sequence `keyword`."""
        return [item.get_string("CodeMeaning") for item in self.get_items(keyword)]

    def _resolve_private_elements(self) -> dict[int, Any]:
        """Return the elements of `PRIVATE_ATTRIBUTES`, in whichever block their creator has."""
        creators = tuple(
            (tag, self._decode_element(element, "LO"))
            for tag, element in self.elements.items()
            if 0x10 <= tag & 0xFFFF <= 0xFF
        )
        return {
            usual_tag: self.elements[actual_tag]
            for actual_tag, usual_tag in _map_private_tags(creators)
            if actual_tag in self.elements
        }

    def _decode_element(self, element: Any, default_vr: str) -> tuple[str, ...]:
        value = element.value
        if isinstance(value, bytes):
            vr = default_vr if element.VR in (None, "UN", "OB") else element.VR
            decode = _decode_value_cached if len(value) < 256 else _decode_value
            return decode(value, vr, getattr(element, "is_little_endian", True), self.encodings)
        if value is None or value == "":
            return ()
        is_multivalued = isinstance(value, Sequence) and not isinstance(value, str)
        return tuple(str(part).strip() for part in (value if is_multivalued else [value]))


@lru_cache(maxsize=64)
def _map_private_tags(creators: tuple[tuple[int, tuple[str, ...]], ...]) -> list[tuple[int, int]]:
    """Return (actual tag, usual tag) pairs for the (tag, value) pairs in `creators`.

    De-identification often removes a creator, so the usual block applies unless it is reserved.
    """
    names = {tag: "".join(values).upper() for tag, values in creators}
    tag_pairs = []
    for usual_tag, _, creator in PRIVATE_ATTRIBUTES.values():
        group = usual_tag & 0xFFFF0000
        blocks = [
            tag & 0xFF
            for tag, name in names.items()
            if tag & 0xFFFF0000 == group and name.startswith(creator)
        ]
        usual_block = usual_tag >> 8 & 0xFF
        if not blocks and not names.get(group | usual_block):
            blocks = [usual_block]
        tag_pairs += [(group | block << 8 | usual_tag & 0xFF, usual_tag) for block in blocks]
    return tag_pairs


@lru_cache(maxsize=64)
def _get_python_encodings(character_sets: tuple[str, ...]) -> tuple[str, ...]:
    try:
        return tuple(convert_encodings(list(character_sets)))
    except LookupError, ValueError:
        return ("iso8859",)


def _decode_value(
    raw_value: bytes, vr: str, is_little_endian: bool, encodings: Sequence[str]
) -> tuple[str, ...]:
    if format_code := _STRUCT_FORMATS.get(vr):
        struct_format = ("<" if is_little_endian else ">") + format_code
        if len(raw_value) % struct.calcsize(struct_format):
            return ()
        return tuple([repr(value) for (value,) in struct.iter_unpack(struct_format, raw_value)])
    text = decode_bytes(raw_value, encodings, set(b"^=" if vr == "PN" else b"\r\n\t\f")).strip(
        " \0"
    )
    return tuple([part.strip() for part in text.split("\\")]) if text else ()


# Most values are identical across the instances of a series.
_decode_value_cached = lru_cache(maxsize=1024)(_decode_value)


@lru_cache(maxsize=1024)
def _parse_floats(strings: tuple[str, ...]) -> tuple[float, ...]:
    try:
        values = tuple(map(float, strings))
    except ValueError:
        return ()
    return values if all(map(math.isfinite, values)) else ()
