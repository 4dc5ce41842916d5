"""TCP and TLS: client connections, address matching and the threaded server."""

import abc
import contextlib
import socket
import socketserver
import ssl
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from pathlib import Path
from typing import Any, Self

import structlog

from node.config.loader import Config
from node.config.network import LimitSettings, TlsSettings
from node.errors import NetworkError


def open_connection(host: str, port: int, config: Config, *, tls: bool) -> socket.socket:
    context = create_client_context(config.tls) if tls else None
    try:
        connection = socket.create_connection((host, port), config.limits.timeout_seconds)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return context.wrap_socket(connection, server_hostname=host) if context else connection
    except OSError as error:
        raise NetworkError(
            f"cannot connect to {host}:{port}: {format_socket_error(error)}"
        ) from None


def format_socket_error(error: OSError) -> str:
    match error:
        case ssl.SSLCertVerificationError():
            return f"the peer's certificate is not trusted ({error.verify_message})"
        case ssl.SSLError():
            return f"TLS failed ({str(error.reason or 'closed').lower().replace('_', ' ')})"
        case TimeoutError():
            return "timed out"
        case ConnectionRefusedError():
            return "connection refused"
        case socket.gaierror():
            return "the host name cannot be resolved"
    return (error.strerror or "the connection was closed").lower()


def matches_origin(address: str, origins: Iterable[str]) -> bool:
    """Return whether `address` matches an address, network or host in `origins`."""
    client_address = _parse_ip_address(address)
    host_names = []
    for origin in origins:
        try:
            if client_address in ip_network(origin):
                return True
        except ValueError:
            host_names.append(origin)
    return any(client_address in resolve_host(host_name) for host_name in host_names)


def is_loopback_host(host: str) -> bool:
    return all(address.is_loopback for address in resolve_host(host))


def get_address_family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def resolve_host(host: str) -> set[IPv4Address | IPv6Address]:
    """Resolve `host` without caching, as a container's address changes on restart."""
    try:
        return {
            _parse_ip_address(str(address_info[4][0]))
            for address_info in socket.getaddrinfo(host, None)
        }
    except OSError:
        return set()


def _parse_ip_address(text: str) -> IPv4Address | IPv6Address:
    address = ip_address(text)
    return getattr(address, "ipv4_mapped", None) or address


def create_server_context(settings: TlsSettings) -> ssl.SSLContext:
    if settings.certificate is None:
        raise NetworkError("a TLS server requires tls.certificate")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    if settings.require_client_certificate:
        # The system CA store would authenticate any client with a public certificate.
        if settings.trusted is None:
            raise NetworkError("client certificate verification requires tls.trusted")
        context.verify_mode = ssl.CERT_REQUIRED
    return _load_certificates(context, settings)


def create_client_context(settings: TlsSettings) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if settings.trusted is None:
        context.load_default_certs()
    return _load_certificates(context, settings)


def _load_certificates(context: ssl.SSLContext, settings: TlsSettings) -> ssl.SSLContext:
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    if settings.trusted:
        with _translate_certificate_errors(
            settings.trusted, "tls.trusted contains no PEM certificate"
        ):
            context.load_verify_locations(settings.trusted)
    if settings.certificate:
        error_message = (
            "tls.certificate and tls.key are not a matching PEM pair without a passphrase"
        )
        with _translate_certificate_errors(settings.key or settings.certificate, error_message):
            settings.certificate.open().close()
            # An empty password stops OpenSSL from prompting for one.
            context.load_cert_chain(settings.certificate, settings.key, password="")
    return context


@contextmanager
def _translate_certificate_errors(path: Path, error_message: str) -> Iterator[None]:
    try:
        yield
    except ssl.SSLError:
        raise NetworkError(error_message) from None
    except OSError as error:
        raise NetworkError(f"{error.filename or path} cannot be read: {error.strerror}") from None


log = structlog.get_logger()

# Limit on connections that have sent no request. Exceeding it closes the oldest, so that idle
# clients cannot block other clients or exhaust threads.
MAX_PENDING_CONNECTIONS = 128


class ClientConnection:
    """A connection from an allowed address. It counts once it acquires a slot."""

    def __init__(self, client_socket: socket.socket, address: str) -> None:
        self.socket = client_socket
        self.address = address
        self.has_slot = False
        # TLS wrapping detaches the original socket; the duplicate can still shut it down.
        self._duplicate_socket = client_socket.dup()

    def shutdown_socket(self, how: int = socket.SHUT_RDWR) -> None:
        with contextlib.suppress(OSError):
            self._duplicate_socket.shutdown(how)

    def close(self) -> None:
        self._duplicate_socket.close()
        self.socket.close()


class TcpServer(socketserver.ThreadingTCPServer):
    """Run `handler` in a new thread for each connection from one of `origins`."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = MAX_PENDING_CONNECTIONS

    def __init__(
        self,
        protocol: str,
        address: tuple[str, int],
        handler: Callable[[ClientConnection], None],
        *,
        origins: Sequence[str],
        tls: ssl.SSLContext | None,
        limits: LimitSettings,
    ) -> None:
        self._protocol, self._handler = protocol, handler
        self._origins, self._ssl_context, self._limits = origins, tls, limits
        self._connections: list[ClientConnection] = []
        self._condition = threading.Condition()
        self._is_closing = False
        self.address_family = get_address_family(address[0])
        try:
            super().__init__(address, socketserver.BaseRequestHandler)
        except OSError as error:
            endpoint = f"{address[0]}:{address[1]}"
            raise NetworkError(
                f"cannot listen for {protocol} on {endpoint}: {format_socket_error(error)}"
            ) from None
        self.port: int = self.server_address[1]

    def start_thread(self) -> None:
        threading.Thread(target=self.serve_forever, args=(0.1,), daemon=True).start()

    def acquire_slot(self, connection: ClientConnection) -> bool:
        """Assign `connection` one of the `limits.associations` slots, if one is free."""
        with self._condition:
            active_count = sum(other.has_slot for other in self._connections)
            connection.has_slot = active_count < self._limits.associations
            return connection.has_slot

    def close(self) -> None:
        """Stop reading, and wait for the responses to requests already received."""
        self.shutdown()
        self.server_close()
        with self._condition:
            self._is_closing = True
            for connection in self._connections:
                connection.shutdown_socket(socket.SHUT_RD)
            self._condition.wait_for(lambda: not self._connections, self._limits.timeout_seconds)
            for connection in self._connections:
                connection.shutdown_socket()

    def finish_request(self, request: Any, client_address: Any) -> None:
        address = client_address[0]
        if not matches_origin(address, self._origins):
            self.log_rejection(address, "no configured peer has this address")
            return
        with self._track_connection(ClientConnection(request, address)) as connection:
            request.settimeout(self._limits.timeout_seconds)
            request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            request.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            try:
                # Drop port probes and clients that send no data.
                if self._is_closing or not request.recv(1, socket.MSG_PEEK):
                    return
                if self._ssl_context:
                    connection.socket = self._ssl_context.wrap_socket(request, server_side=True)
                self._handler(connection)
            except OSError as error:
                self.log_rejection(address, format_socket_error(error))

    def handle_error(self, request: Any, client_address: Any) -> None:
        # The default prints a traceback, which may contain received data.
        self.log_rejection(client_address[0], "internal error")

    def log_rejection(self, address: str, reason: str) -> None:
        log.warning("connection ended", protocol=self._protocol, address=address, reason=reason)

    @contextlib.contextmanager
    def _track_connection(self, connection: ClientConnection) -> Iterator[ClientConnection]:
        with self._condition:
            self._connections.append(connection)
            pending_connections = [other for other in self._connections if not other.has_slot]
            for oldest in pending_connections[:-MAX_PENDING_CONNECTIONS]:
                oldest.shutdown_socket()
        try:
            yield connection
        finally:
            with self._condition:
                self._connections.remove(connection)
                connection.close()
                self._condition.notify_all()


class BaseListener(abc.ABC):
    _tcp_server: TcpServer

    @abc.abstractmethod
    def _create_server(self) -> TcpServer: ...

    def start(self) -> None:
        self._tcp_server = self._create_server()
        self._tcp_server.start_thread()

    def stop(self) -> None:
        """Respond to fully received requests, then close every connection."""
        if hasattr(self, "_tcp_server"):
            self._tcp_server.close()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def port(self) -> int:
        return self._tcp_server.port
