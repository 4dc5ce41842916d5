"""MLLP framing, server and client for HL7 v2 messages."""

import contextlib
import socket
import time
from collections.abc import Iterator

from models.errors import PrognodeError
from node.config.loader import Config
from node.config.network import Hl7SenderSettings, RisSettings
from node.errors import DeliveryError, LimitExceededError, NetworkError
from node.hl7.acknowledgement import MessageCallback, build_nack, check_ack, process_message
from node.hl7.builder import encode_message
from node.network.tcp import (
    BaseListener,
    ClientConnection,
    TcpServer,
    create_server_context,
    format_socket_error,
    matches_origin,
    open_connection,
)

START_BLOCK, END_BLOCK = b"\x0b", b"\x1c"


class FrameTooLargeError(LimitExceededError):
    def __init__(self, payload_prefix: bytes, limit_kb: int) -> None:
        super().__init__(f"the message exceeds the limit of {limit_kb} kB")
        self.payload_prefix = payload_prefix


def encode_frame(payload: bytes) -> bytes:
    if START_BLOCK in payload or END_BLOCK in payload:
        raise NetworkError("the message contains an MLLP framing character")
    return START_BLOCK + payload + END_BLOCK + b"\r"


def read_frames(
    connection: socket.socket, limit_kb: int, timeout_seconds: float
) -> Iterator[bytes]:
    """Yield frames until EOF. Each must end within `timeout_seconds` of its start."""
    buffer, search_offset, deadline = bytearray(), 0, None
    while chunk := connection.recv(65536):
        buffer += chunk
        while 0 <= (end := buffer.find(END_BLOCK, search_offset)) <= limit_kb * 1024:
            # A second start block means that the sender abandoned the previous frame.
            if (start := buffer.rfind(START_BLOCK, 0, end)) >= 0:
                yield bytes(buffer[start + 1 : end])
            del buffer[: end + 1]
            search_offset, deadline = 0, None
        search_offset = len(buffer)
        if search_offset > limit_kb * 1024:
            raise FrameTooLargeError(bytes(buffer[:4096]).rpartition(START_BLOCK)[2], limit_kb)
        if deadline and time.monotonic() > deadline:
            raise TimeoutError
        if not deadline and search_offset > 2:
            deadline = time.monotonic() + timeout_seconds


LOOPBACK_SENDERS = (Hl7SenderSettings(host="127.0.0.1"), Hl7SenderSettings(host="::1"))


class MllpServer(BaseListener):
    """Pass each received message to `on_message`, and send its acknowledgement."""

    def __init__(self, config: Config, on_message: MessageCallback) -> None:
        self._config, self._on_message = config, on_message
        self._senders = config.hl7.senders or LOOPBACK_SENDERS

    def _create_server(self) -> TcpServer:
        config = self._config
        return TcpServer(
            "HL7",
            (config.hl7.host, config.hl7.port),
            self._handle_connection,
            origins=[sender.host for sender in self._senders],
            tls=create_server_context(config.tls) if config.hl7.tls else None,
            limits=config.limits,
        )

    def _handle_connection(self, connection: ClientConnection) -> None:
        config, limits, client_socket = self._config, self._config.limits, connection.socket
        sender = next(
            candidate
            for candidate in self._senders
            if matches_origin(connection.address, [candidate.host])
        )
        try:
            for payload in read_frames(client_socket, limits.hl7_message_kb, limits.idle_seconds):
                if not (connection.has_slot or self._tcp_server.acquire_slot(connection)):
                    nack = build_nack(payload, "too many connections; try again", config)
                    client_socket.sendall(encode_frame(nack))
                    return
                ack = process_message(payload, sender.issuer, self._on_message, config)
                client_socket.sendall(encode_frame(ack))
                client_socket.settimeout(limits.idle_seconds)
        except FrameTooLargeError as error:
            client_socket.sendall(
                encode_frame(build_nack(error.payload_prefix, str(error), config))
            )
            _drain_socket(client_socket)
        except TimeoutError:
            # Interface engines keep idle connections open, and reconnect after a timeout.
            if not connection.has_slot:
                raise


def _drain_socket(client_socket: socket.socket, timeout_seconds: float = 2) -> None:
    """Discard unread data, which on close would reset the connection before the ACK."""
    client_socket.settimeout(timeout_seconds)
    deadline = time.monotonic() + timeout_seconds
    with contextlib.suppress(OSError):
        while client_socket.recv(1 << 20) and time.monotonic() < deadline:
            pass


class MllpSender:
    def __init__(self, ris: RisSettings, config: Config) -> None:
        self.name = ris.name
        self._ris, self._config = ris, config

    def send(self, message: str) -> None:
        try:
            payload = encode_message(message)
            check_ack(self._exchange_frames(payload), payload)
        except OSError as error:
            raise DeliveryError(f"no acknowledgement: {format_socket_error(error)}") from None
        except PrognodeError as error:
            raise DeliveryError(str(error)) from None

    def check_connection(self) -> None:
        """Test only the TCP connection: HL7 has no message that every receiver ignores."""
        open_connection(self._ris.host, self._ris.port, self._config, tls=self._ris.tls).close()

    def _exchange_frames(self, payload: bytes) -> bytes:
        limits = self._config.limits
        with open_connection(
            self._ris.host, self._ris.port, self._config, tls=self._ris.tls
        ) as connection:
            connection.sendall(encode_frame(payload))
            frames = read_frames(connection, limits.hl7_message_kb, limits.timeout_seconds)
            if (response := next(frames, None)) is None:
                raise DeliveryError("the connection closed with no acknowledgement")
        return response
