"""Parsing of HL7 v2 messages. An absent field is an empty string."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import hl7

from models.errors import PrognodeError

# HL7 table 0211, and the aliases that interface engines send.
HL7_ENCODINGS = {
    "ASCII": "ascii",
    **{f"8859/{part}": f"iso8859-{part}" for part in (1, 2, 3, 4, 5, 6, 7, 8, 9, 15)},
    "UNICODE": "utf-8",
    "UNICODE UTF-8": "utf-8",
    "ISO IR87": "iso2022_jp",
    "GB 18030-2000": "gb18030",
    "KS X 1001": "euc_kr",
    "BIG-5": "big5",
}
# The hl7 library allocates an object for each separator.
MAX_SEPARATORS = 100_000
MAX_HEADER_BYTES = 4096
_MSH_PATTERN = re.compile(r"MSH([^\w\s])([^\w\s]{4})#?(?:\1|$)")
_SEGMENT_TERMINATOR_PATTERN = re.compile(r"[\r\n]+")
# The HL7 null value, which clears a field.
_NULL_VALUE = '""'
# The components of a coded field that name a coding system.
_CODING_SYSTEM_COMPONENTS = (3, 6)


class Hl7Error(PrognodeError):
    """A message is malformed, or is of a kind that the node does not accept."""


@dataclass(frozen=True)
class Hl7Segment:
    name: str
    _fields: Any = ()
    _unescape: Callable[[str], str] = str

    def count_repetitions(self, field: int) -> int:
        return len(self._fields[field]) if field < len(self._fields) else 0

    def get_string(
        self, field: int, component: int = 1, repetition: int = 1, subcomponent: int = 1
    ) -> str:
        node = self._fields
        for index in (field, repetition - 1, component - 1, subcomponent - 1):
            children = [node] if isinstance(node, str) else node
            node = children[index] if index < len(children) else ""
        return self._decode_value(node)

    def get_components(self, field: int) -> list[str]:
        """Return the non-empty components of `field`, except the local coding system L."""
        leaves = _iter_leaves(self._fields[field]) if field < len(self._fields) else ()
        return [text for leaf in leaves if (text := self._decode_value(leaf))]

    def _decode_value(self, text: str) -> str:
        return "" if text == _NULL_VALUE else self._unescape(text).strip()


class Hl7Message:
    """A message whose segments are parsed on request, so that unused ones cost nothing.

    `default_encoding` applies if MSH-18 is empty.
    """

    def __init__(self, text: str, default_encoding: str = "utf-8") -> None:
        self.header_line, *self._lines = _SEGMENT_TERMINATOR_PATTERN.split(
            text.lstrip("\ufeff").strip()
        )
        header_match = _MSH_PATTERN.match(self.header_line)
        self._separators = header_match[1] + header_match[2] if header_match else ""
        if len(set(self._separators)) < 5:
            raise Hl7Error("The message does not begin with an MSH segment and its separators.")
        if any(line.startswith("MSH") for line in self._lines):
            raise Hl7Error("There is a second MSH segment; send one message per frame.")
        self.encoding = default_encoding
        escape = re.escape(self._separators[3])
        self._escape_pattern = re.compile(
            rf"{escape}([FSRETHN]|\.[a-z]{{2}}[+-]?\d{{0,9}}){escape}"
            # The bytes of one character may be split over consecutive sequences.
            rf"|((?:{escape}X(?:[0-9A-Fa-f]{{2}})+{escape})+)"
        )
        (self.header,) = self._parse_lines([])
        charset = self.header.get_string(18, 1, max(self.header.count_repetitions(18), 1)).upper()
        self.encoding = HL7_ENCODINGS.get(charset, charset or default_encoding)

    def get_segments(self, *names: str) -> list[Hl7Segment]:
        """Return the segments called one of `names`, in message order."""
        prefixes = tuple(name + self._separators[0] for name in names)
        return self._parse_lines([line for line in self._lines if line.startswith(prefixes)])[1:]

    def _parse_lines(self, lines: list[str]) -> list[Hl7Segment]:
        text = "\r".join((self.header_line, *lines))
        if sum(map(text.count, self._separators)) > MAX_SEPARATORS:
            raise Hl7Error(f"The message has more than {MAX_SEPARATORS} fields and components.")
        return [Hl7Segment(str(fields[0]), fields, self._unescape) for fields in hl7.parse(text)]

    def _unescape(self, text: str) -> str:
        # `hl7.Message.unescape` deletes unknown sequences, which would alter an identifier, and
        # decodes hexadecimal ones as Latin-1 in any character set.
        return self._escape_pattern.sub(self._decode_escape_sequence, text)

    def _decode_escape_sequence(self, match: re.Match[str]) -> str:
        if match[1]:
            return dict(zip("FSRET", self._separators, strict=True)).get(match[1], " ")
        data = bytes.fromhex(match[2].replace(self._separators[3], "").replace("X", ""))
        try:
            return data.decode(self.encoding)
        except ValueError, LookupError:
            return data.decode("latin-1")


def parse_header(payload: bytes) -> Hl7Message:
    """Parse only the MSH segment of `payload`, as Latin-1, which preserves every byte."""
    text = payload[:MAX_HEADER_BYTES].removeprefix(b"\xef\xbb\xbf").lstrip().decode("latin-1")
    return Hl7Message(_SEGMENT_TERMINATOR_PATTERN.split(text)[0], default_encoding="")


def decode_message(payload: bytes, default_encoding: str) -> str:
    """Decode `payload` in the character set of its MSH-18, else in `default_encoding`."""
    encoding = parse_header(payload).encoding or default_encoding
    try:
        return payload.decode(encoding).removeprefix("\ufeff")
    except LookupError:
        raise Hl7Error("the character set in MSH-18 is not supported") from None
    except ValueError:
        raise Hl7Error(
            f"the message is not {encoding}: set its character set in MSH-18 or hl7.encoding"
        ) from None


def _iter_leaves(node: Any) -> Iterator[str]:
    if isinstance(node, str):
        yield node
    else:
        for index, child in enumerate(node, start=1):
            leaves = list(_iter_leaves(child))
            if leaves != ["L"] or index not in _CODING_SYSTEM_COMPONENTS:
                yield from leaves
