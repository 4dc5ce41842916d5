"""Overrides of pynetdicom internals, which is why its version is pinned.

pynetdicom negotiates, runs the state machine and implements the services. By default it also
buffers PDUs and messages of any length, polls every millisecond, performs the TLS handshake in its
accept loop, and discards socket errors. It is therefore given connected sockets, and C-STORE data
goes to a `CStoreReceiver` on the reading thread.
"""

import contextlib
import queue
import select
import socket
import ssl
import struct
import time
from collections.abc import Callable, Iterator
from typing import Any

from pynetdicom import AE, Association, _config, evt
from pynetdicom.dimse import DIMSEServiceProvider
from pynetdicom.pdu_primitives import P_DATA
from pynetdicom.transport import T_CONNECT, AddressInformation, AssociationSocket

from node.config.network import MEGABYTE, LimitSettings
from node.network.dimse.receiver import CStoreReceiver
from node.network.instance import IMPLEMENTATION_CLASS_UID, IMPLEMENTATION_VERSION_NAME

MAX_PDU_LENGTH = MEGABYTE
# Some peers exceed the negotiated maximum PDU length.
MAX_TOLERATED_PDU_LENGTH = 16 * MEGABYTE
# Applies to every message but C-STORE. The longest in practice is a Failed SOP Instance UID List.
MAX_MESSAGE_BYTES = 16 * MEGABYTE

# States and events of the upper layer (PS3.8 9.2).
_STATE_ESTABLISHED, _STATE_CLOSING, _EVENT_CONNECTED, _EVENT_INVALID_PDU = (
    "Sta6",
    "Sta13",
    "Evt2",
    "Evt19",
)
_P_DATA_TF_TYPE, _PDU_HEADER_LENGTH = 4, 6
_POLL_TIMEOUT_SECONDS = 0.02


class ConnectedAE(AE):
    """An application entity for one association over a connected socket."""

    def __init__(
        self,
        ae_title: str,
        connection: socket.socket,
        limits: LimitSettings,
        receiver: CStoreReceiver,
    ) -> None:
        # pynetdicom would otherwise format every PDU for a suppressed logger.
        _config.LOG_HANDLER_LEVEL = "none"
        super().__init__(ae_title)
        self.implementation_class_uid = IMPLEMENTATION_CLASS_UID
        self.implementation_version_name = IMPLEMENTATION_VERSION_NAME
        self.acse_timeout = limits.timeout_seconds
        self.dimse_timeout = self.network_timeout = limits.idle_seconds
        self.connection, self.store_receiver = connection, receiver
        self.get_progress_time: Callable[[], float] = lambda: 0.0
        # The error that ended the connection, if any.
        self.socket_error: OSError | None = None
        connection.settimeout(limits.timeout_seconds)

    def accept_association(self, on_request: Callable[[evt.Event], None]) -> None:
        """Run the acceptor on the current thread until the association ends."""
        association = Association(self, "acceptor")
        association.set_socket(
            _BoundedAssociationSocket(association, client_socket=self.connection)
        )
        self._configure_association(association)
        acceptor, requestor = association.acceptor, association.requestor
        acceptor.ae_title, acceptor.maximum_length = self.ae_title, MAX_PDU_LENGTH
        acceptor.implementation_version_name = IMPLEMENTATION_VERSION_NAME
        acceptor.address_info = AddressInformation.from_tuple(self.connection.getsockname())
        requestor.address_info = AddressInformation.from_tuple(self.connection.getpeername())
        association.bind(evt.EVT_REQUESTED, on_request)
        association.bind(evt.EVT_CONN_CLOSE, _cancel_request_wait)
        association.run_reactor()
        association.kill()

    def _create_socket(self, assoc: Association, address: Any, tls_args: Any) -> AssociationSocket:
        self._configure_association(assoc)
        return _BoundedAssociationSocket(assoc, address=address)

    def _configure_association(self, association: Association) -> None:
        association.dimse = _StreamingDimseProvider(association, self)
        association.dul.daemon = True
        association.bind(evt.EVT_ACCEPTED, self._set_idle_timeout)

    def _set_idle_timeout(self, _: evt.Event) -> None:
        with contextlib.suppress(OSError):
            self.connection.settimeout(self.network_timeout)


def _cancel_request_wait(event: evt.Event) -> None:
    if event.assoc.requestor.primitive is None:
        event.assoc.dul.to_user_queue.put(None)  # type: ignore[arg-type]


class _BoundedAssociationSocket(AssociationSocket):
    """Use the AE's connected socket, block instead of polling, and bound each read."""

    _buffer = _unread = memoryview(bytearray())

    @property
    def entity(self) -> ConnectedAE:
        assert isinstance(self.assoc.ae, ConnectedAE)
        return self.assoc.ae

    def _create_socket(self, address: AddressInformation) -> socket.socket:
        return self.entity.connection

    def connect(self, primitive: T_CONNECT) -> None:
        self._is_connected = True
        primitive.result = _EVENT_CONNECTED
        self.provider_queue.put(primitive)
        self._ready.set()

    @property
    def ready(self) -> bool:
        state = self.assoc.dul.state_machine.current_state
        if self.socket is None or not self._is_connected or state == _STATE_CLOSING:
            return False
        if self._unread or self.socket.fileno() < 0:
            return True
        if isinstance(self.socket, ssl.SSLSocket) and self.socket.pending():
            return True
        # An acceptor only sends responses, so it can block until data arrives.
        should_block = self.assoc.is_acceptor and state == _STATE_ESTABLISHED
        poller = select.poll()
        poller.register(self.socket, select.POLLIN)
        return bool(poller.poll(_POLL_TIMEOUT_SECONDS * 1000 if should_block else 0))

    def recv(self, nr_bytes: int) -> bytearray:
        return bytearray(self.read_bytes(nr_bytes))

    def read_bytes(self, byte_count: int) -> memoryview:
        """Consume `byte_count` bytes, or fewer at EOF. The next read overwrites them."""
        data = self.peek_bytes(byte_count)
        self._unread = self._unread[byte_count:]
        return data

    def peek_bytes(self, byte_count: int) -> memoryview:
        if len(self._unread) < byte_count:
            try:
                self._fill_buffer(byte_count)
            except OSError as error:
                self.entity.socket_error = error
                raise
        return self._unread[:byte_count]

    def _fill_buffer(self, byte_count: int) -> None:
        """Read ahead, since each system call also passes the GIL to another association."""
        if byte_count > MAX_TOLERATED_PDU_LENGTH:
            raise OSError(0, f"PDU length {byte_count} exceeds {MAX_TOLERATED_PDU_LENGTH} bytes")
        if len(self._buffer) < byte_count:
            self._buffer = memoryview(bytearray(max(byte_count, MAX_PDU_LENGTH)))
        connection, length = self.entity.connection, len(self._unread)
        self._buffer[:length] = self._unread
        # A sender using Nagle's algorithm would otherwise stall 40 ms per instance.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        while length < byte_count and (received := connection.recv_into(self._buffer[length:])):
            length += received
        self._unread = self._buffer[:length]


class _StreamingDimseProvider(DIMSEServiceProvider):
    """Route C-STORE requests to the receiver, and other messages to pynetdicom."""

    def __init__(self, association: Association, entity: ConnectedAE) -> None:
        super().__init__(association)
        self._store_receiver = entity.store_receiver
        self._get_progress_time = entity.get_progress_time
        self._message_bytes = 0
        self._last_received_at = time.monotonic()

    def receive_primitive(self, primitive: P_DATA) -> None:
        try:
            for context_id, fragment in primitive.presentation_data_value_list:
                self._receive_fragment(context_id, memoryview(fragment))
            # P-DATA changes no state. Bypassing the state machine, which copies each PDU several
            # times, halves the CPU time. Only further fragments may follow a C-STORE's first.
            while self._store_receiver.is_receiving or self._is_p_data_next():
                for context_id, view in self._read_fragments():
                    self._receive_fragment(context_id, view)
        except Exception:
            self.dul.event_queue.put(_EVENT_INVALID_PDU)

    @property
    def _socket(self) -> _BoundedAssociationSocket:
        assert isinstance(self.dul.socket, _BoundedAssociationSocket)
        return self.dul.socket

    def _is_p_data_next(self) -> bool:
        """Return whether a P-DATA-TF has arrived, and the state machine has no other work."""
        return (
            self.dul.to_provider_queue.empty()
            and self.dul.event_queue.empty()
            and self._socket.ready
            and self._socket.peek_bytes(1) == bytes([_P_DATA_TF_TYPE])
        )

    def _read_fragments(self) -> Iterator[tuple[int, memoryview]]:
        """Yield the PDV items of the next PDU, which must be a P-DATA-TF (PS3.8 9.3.5)."""
        pdu_type, pdu_length = struct.unpack(">BxL", self._socket.read_bytes(_PDU_HEADER_LENGTH))
        payload = self._socket.read_bytes(pdu_length)
        if pdu_type != _P_DATA_TF_TYPE or len(payload) < pdu_length:
            raise ValueError(
                f"expected {pdu_length} bytes of P-DATA-TF, received PDU type {pdu_type}"
            )
        self.dul._idle_timer.restart()
        while payload:
            item_length, context_id = struct.unpack_from(">LB", payload)
            if not 2 <= item_length <= len(payload) - 4:
                raise ValueError(f"PDV item length {item_length} is invalid for its PDU")
            yield context_id, payload[5 : 4 + item_length]
            payload = payload[4 + item_length :]

    def _receive_fragment(self, context_id: int, fragment: memoryview) -> None:
        self._last_received_at = time.monotonic()
        syntax = self.assoc._accepted_cx[context_id].transfer_syntax[0]
        result = self._store_receiver.receive_fragment(fragment, syntax)
        if result.response:
            # Bypass the queue, where the response could follow an abort from another thread.
            self._socket.send(_encode_p_data(context_id, result.response))
        if result.passthrough:
            self._message_bytes = len(result.passthrough) + (
                self._message_bytes if self.message else 0
            )
            is_queue_full = self.assoc.is_acceptor and self.msg_queue.qsize() > 1
            if is_queue_full or self._message_bytes > MAX_MESSAGE_BYTES:
                raise ValueError("the DIMSE message queue or message size exceeds its limit")
            super().receive_primitive(_create_p_data(context_id, result.passthrough))

    def get_msg(self, block: bool = False) -> Any:
        if block:
            return self._wait_for_response()
        # Only the reactor calls without blocking. A requestor's reactor would discard a response.
        if self.assoc.is_requestor:
            return None, None
        # An acceptor's reactor next checks for a release or abort, so it may block until one
        # arrives.
        user_queue = self.dul.to_user_queue
        with user_queue.not_empty:
            user_queue.not_empty.wait_for(lambda: user_queue.queue, _POLL_TIMEOUT_SECONDS)
        return super().get_msg()

    def _wait_for_response(self) -> Any:
        """Wait while instances arrive: Pending responses to C-GET and C-MOVE are optional."""
        self._last_received_at = time.monotonic()
        timeout_seconds = self.dimse_timeout or 0
        while (
            time.monotonic() - max(self._last_received_at, self._get_progress_time())
            < timeout_seconds
        ):
            is_dul_alive = self.dul.is_alive()
            with contextlib.suppress(queue.Empty):
                return self.msg_queue.get(timeout=0.1)
            if not is_dul_alive:
                break
        return None, None


def _create_p_data(context_id: int, fragment: bytes) -> P_DATA:
    primitive = P_DATA()
    primitive.presentation_data_value_list.append((context_id, fragment))
    return primitive


def _encode_p_data(context_id: int, fragment: bytes) -> bytes:
    item_length = len(fragment) + 1
    header = struct.pack(">BxLLB", _P_DATA_TF_TYPE, item_length + 4, item_length, context_id)
    return header + fragment
