"""Original-mode acknowledgements: building one for a received message, and checking one."""

from collections.abc import Callable, Sequence

import hl7
import structlog
from hl7.ack import AckCode, AckError

from models.errors import PrognodeError
from node.config.loader import Config
from node.hl7.builder import ENCODING_CHARACTERS, format_current_time
from node.hl7.parser import Hl7Error, Hl7Message, decode_message, parse_header

log = structlog.get_logger()

# Takes the message text and the sender's patient ID issuer. Returns the warnings for the ACK.
MessageCallback = Callable[[str, str], Sequence[AckError] | None]

MAX_ACK_TEXT_LENGTH = 200
MAX_ACK_WARNINGS = 20
_FAILURE_DESCRIPTIONS = {"AE": "an error", "CE": "an error"} | dict.fromkeys(
    ("AR", "CR"), "a rejection"
)


def process_message(
    payload: bytes, issuer: str, on_message: MessageCallback, config: Config
) -> bytes:
    """Call `on_message`, and return the ACK.

    Its code is AA if the call returns, AE if it raises `PrognodeError`, and AR otherwise.
    """
    try:
        warnings = on_message(decode_message(payload, config.hl7.encoding), issuer) or ()
    except PrognodeError as error:
        return build_nack(payload, str(error), config, AckCode.AE)
    except Exception as error:
        return build_nack(payload, f"not stored ({type(error).__name__}); try again", config)
    summary = " ".join(warning.text or "" for warning in warnings)
    return _build_ack(payload, AckCode.AA, summary, config, warnings)


def build_nack(payload: bytes, reason: str, config: Config, code: AckCode = AckCode.AR) -> bytes:
    log.warning("message refused", code=str(code), reason=reason)
    return _build_ack(payload, code, reason, config)


def check_ack(response: bytes, payload: bytes) -> None:
    """Raise `Hl7Error` unless `response` accepts the message `payload`."""
    control_id = parse_header(payload).header.get_string(10)
    try:
        segments = Hl7Message(response.removeprefix(b"\xef\xbb\xbf").decode("latin-1"))
        code = next(
            msa.get_string(1)
            for msa in segments.get_segments("MSA")
            if msa.get_string(2) == control_id
        )
    except Hl7Error, StopIteration:
        code = ""
    if code in _FAILURE_DESCRIPTIONS:
        # MSA-3 is omitted, as it may identify the patient.
        raise Hl7Error(f"the acknowledgement is {code}, {_FAILURE_DESCRIPTIONS[code]}")
    if code not in (AckCode.AA, AckCode.CA):
        raise Hl7Error("the response is not an acknowledgement of this message")


def _build_ack(
    payload: bytes, code: AckCode, text: str, config: Config, warnings: Sequence[AckError] = ()
) -> bytes:
    try:
        header_line = parse_header(payload).header_line
    except Hl7Error:
        header_line = f"MSH|{ENCODING_CHARACTERS}|"
    ack = hl7.parse(header_line).create_ack(code, error=warnings[:MAX_ACK_WARNINGS])
    header = ack.segment("MSH")
    for number, default in ((3, ack.escape(config.node.ae_title)), (11, "P"), (12, "2.5.1")):
        header.assign_field(str(header(number)) or default, number)
    # The library writes UTC without an offset, which HL7 defines as local time.
    header.assign_field(format_current_time(), 7)
    if text:
        printable_text = "".join(c if " " <= c <= "~" else " " for c in text)
        ack.segment("MSA").assign_field(ack.escape(printable_text[:MAX_ACK_TEXT_LENGTH]), 3)
    return str(ack).encode("latin-1", "replace")
