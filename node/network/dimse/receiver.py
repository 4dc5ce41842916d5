"""Reassembly of C-STORE requests in a bounded buffer, and their responses."""

import struct
import time
from collections.abc import Callable
from typing import NamedTuple

import structlog

from node.config.network import LimitSettings, PeerSettings
from node.errors import ServiceUnavailableError, StorageFailureError
from node.network.instance import CStoreRequest, ReceivedInstance, create_size_error, parse_instance
from node.network.scanner import scan_dataset

log = structlog.get_logger()

MAX_COMMAND_BYTES = 64 * 1024

# Message control header bits (PS3.8 E.2), and command element tags (PS3.7 9.3.1).
_IS_COMMAND, _IS_LAST = 0x01, 0x02
_AFFECTED_SOP_CLASS_UID, _COMMAND_FIELD, _MESSAGE_ID, _RESPONDED_MESSAGE_ID, _PRIORITY = (
    0x2,
    0x100,
    0x110,
    0x120,
    0x700,
)
_DATA_SET_TYPE, _STATUS, _ERROR_COMMENT, _AFFECTED_SOP_INSTANCE_UID, _MOVE_ORIGINATOR = (
    0x800,
    0x900,
    0x902,
    0x1000,
    0x1030,
)
_C_STORE_RQ, _C_STORE_RSP, _NO_DATA_SET, _PRIORITY_HIGH = b"\1\0", b"\1\x80", b"\1\1", b"\1\0"


class FragmentResult(NamedTuple):
    # The response fragment to send.
    response: bytes = b""
    # A fragment of a DIMSE message other than C-STORE.
    passthrough: bytes = b""


class CStoreReceiver:
    """Pass each instance to `on_instance` before reading any more data.

    `on_instance` stores the instance or raises `StorageFailureError`.
    """

    def __init__(
        self,
        limits: LimitSettings,
        on_instance: Callable[[ReceivedInstance], None],
        on_failure: Callable[[StorageFailureError], None] = lambda failure: None,
        peer: PeerSettings | None = None,
    ) -> None:
        self.peer = peer
        self._limits, self._on_instance, self._on_failure = limits, on_instance, on_failure
        self._command_buffer = bytearray()
        self._dataset_buffer: _DatasetBuffer | None = None

    @property
    def is_receiving(self) -> bool:
        return self._dataset_buffer is not None

    def receive_fragment(self, fragment: memoryview, transfer_syntax: str) -> FragmentResult:
        """Process the next `fragment`. Any exception must abort the association."""
        if fragment[0] & _IS_COMMAND:
            return self._receive_command(fragment, transfer_syntax)
        if self._dataset_buffer is None:
            return FragmentResult(passthrough=bytes(fragment))
        self._dataset_buffer.append_fragment(fragment[1:])
        return (
            self._complete_request(self._dataset_buffer)
            if fragment[0] & _IS_LAST
            else FragmentResult()
        )

    def _receive_command(self, fragment: memoryview, transfer_syntax: str) -> FragmentResult:
        self._command_buffer += fragment[1:]
        if self._dataset_buffer or len(self._command_buffer) > MAX_COMMAND_BYTES:
            raise ValueError(f"the command is out of sequence or exceeds {MAX_COMMAND_BYTES} bytes")
        if not fragment[0] & _IS_LAST:
            return FragmentResult()
        encoded, self._command_buffer = bytes(self._command_buffer), bytearray()
        elements = scan_dataset(
            memoryview(encoded), range(0x10000), implicit=True, little_endian=True, max_depth=0
        )
        command = {tag: bytes(value) for tag, value in elements.items()}
        if command[_COMMAND_FIELD] != _C_STORE_RQ:
            return FragmentResult(passthrough=bytes([_IS_COMMAND | _IS_LAST]) + encoded)
        self._dataset_buffer = _DatasetBuffer(command, transfer_syntax, self._limits)
        return (
            self._complete_request(self._dataset_buffer)
            if command[_DATA_SET_TYPE] == _NO_DATA_SET
            else FragmentResult()
        )

    def _complete_request(self, dataset_buffer: _DatasetBuffer) -> FragmentResult:
        assert self.peer is not None
        self._dataset_buffer = None
        try:
            self._on_instance(dataset_buffer.to_instance(self.peer))
        except StorageFailureError as error:
            failure = error
        except Exception as error:
            # The exception message may contain patient data.
            failure = ServiceUnavailableError(
                f"cannot store now ({type(error).__name__}); try again"
            )
        else:
            return FragmentResult(response=_encode_store_response(dataset_buffer.command, 0x0000))
        log.warning("object refused", peer=self.peer.name, kind=failure.kind, reason=str(failure))
        self._on_failure(failure)
        return FragmentResult(
            response=_encode_store_response(dataset_buffer.command, failure.status, str(failure))
        )


class _DatasetBuffer:
    def __init__(
        self, command: dict[int, bytes], transfer_syntax: str, limits: LimitSettings
    ) -> None:
        self.command, self._limits = command, limits
        self._request = CStoreRequest(
            sop_class_uid=_decode_command_string(command[_AFFECTED_SOP_CLASS_UID]),
            sop_instance_uid=_decode_command_string(command[_AFFECTED_SOP_INSTANCE_UID]),
            transfer_syntax=str(transfer_syntax),
            urgent=command.get(_PRIORITY) == _PRIORITY_HIGH,
            move_originator=_decode_command_string(command.get(_MOVE_ORIGINATOR, b"")),
        )
        self._content = bytearray(self._request.encode_file_meta())
        self._remaining_bytes = limits.instance_bytes
        self._abort_deadline: float | None = None

    def append_fragment(self, data: memoryview) -> None:
        self._remaining_bytes -= len(data)
        if self._remaining_bytes >= 0:
            self._content += data
        elif self._abort_deadline is None:
            # Discard the remainder until the deadline: senders read the status only after sending.
            self._content = bytearray()
            self._abort_deadline = time.monotonic() + self._limits.timeout_seconds
        elif time.monotonic() > self._abort_deadline:
            log.warning("association aborted", reason=str(create_size_error(self._limits)))
            raise create_size_error(self._limits)

    def to_instance(self, peer: PeerSettings) -> ReceivedInstance:
        if self._remaining_bytes < 0:
            raise create_size_error(self._limits)
        return parse_instance(memoryview(self._content), self._request, peer, self._limits)


def _decode_command_string(value: bytes) -> str:
    return value[:128].decode("latin-1").strip(" \0")


def _encode_store_response(request: dict[int, bytes], status: int, comment: str = "") -> bytes:
    """Encode a C-STORE-RSP. pydicom would take as long as storing the instance."""
    text = comment.replace("\\", "/").encode("ascii", "replace")[:64]
    values = {
        _AFFECTED_SOP_CLASS_UID: request[_AFFECTED_SOP_CLASS_UID][:64],
        _COMMAND_FIELD: _C_STORE_RSP,
        _RESPONDED_MESSAGE_ID: request[_MESSAGE_ID],
        _DATA_SET_TYPE: _NO_DATA_SET,
        _STATUS: struct.pack("<H", status),
        _ERROR_COMMENT: text + b" " * (len(text) % 2),
        _AFFECTED_SOP_INSTANCE_UID: request[_AFFECTED_SOP_INSTANCE_UID][:64],
    }
    elements = b"".join(
        struct.pack("<HHL", 0, tag, len(value)) + value for tag, value in values.items() if value
    )
    return struct.pack("<BHHLL", _IS_COMMAND | _IS_LAST, 0, 0, 4, len(elements)) + elements
