"""Building of HL7 v2 segments and fields, with the standard separators."""

import re
from datetime import date, datetime

from node.hl7.parser import Hl7Error, parse_header

ENCODING_CHARACTERS = "^~\\&"
_ESCAPE_TABLE = str.maketrans(
    {"\\": "\\E\\", "|": "\\F\\", "^": "\\S\\", "&": "\\T\\", "~": "\\R\\"}
)
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f\x85\u2028\u2029]")


def build_segment(name: str, fields: dict[int, str]) -> str:
    """Join the already escaped `fields`, which are keyed by field number."""
    # MSH-1 is the field separator itself.
    numbers = range(2 if name == "MSH" else 1, max(fields) + 1)
    return "|".join((name, *(fields.get(number, "") for number in numbers)))


def escape_text(text: str) -> str:
    # `hl7.Message.escape` writes accented letters as Latin-1 bytes, which is wrong in UTF-8.
    return _CONTROL_CHARACTERS.sub(" ", text).translate(_ESCAPE_TABLE)


def format_hl7_date(value: date | None) -> str:
    return value.strftime("%Y%m%d") if value else ""


def format_current_time() -> str:
    return datetime.now().astimezone().strftime("%Y%m%d%H%M%S%z")


def encode_message(text: str) -> bytes:
    """Encode `text` in the character set of its MSH-18, else in UTF-8."""
    try:
        return text.encode(parse_header(text.encode()).encoding or "utf-8")
    except UnicodeError, LookupError:
        raise Hl7Error("the message cannot be encoded in the charset of MSH-18") from None
