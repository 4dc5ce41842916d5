"""The checks of `prognode check`: read-only, with no patient data or secrets."""

import errno
import os
import socket
import sqlite3
import stat
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from cryptography import x509

from models.errors import PrognodeError
from models.registry import ModelRegistry
from node.config.loader import Config
from node.config.network import DicomWebSettings, PeerSettings, RisSettings
from node.files import get_free_space_mb
from node.network.clients import create_instance_destinations
from node.network.dicomweb import QidoWadoClient
from node.network.dimse.query_retrieve import QueryRetrieveScu
from node.network.dimse.scu import StorageScu, verify_peer
from node.network.mllp import MllpSender
from node.network.tcp import (
    create_client_context,
    create_server_context,
    format_socket_error,
    get_address_family,
    is_loopback_host,
    resolve_host,
)

EXPIRY_WARNING_PERIOD = timedelta(days=30)
# The first SQLite release with the WAL-reset fix, and its backports to older branches.
WAL_RESET_FIX_VERSION = (3, 51, 3)
WAL_RESET_BACKPORT_VERSIONS = {(3, 44): (3, 44, 6), (3, 50): (3, 50, 7)}

CheckLevel = Literal["ok", "warning", "failed"]
CheckMessages = Iterator[tuple[CheckLevel, str]]


class CheckResult(NamedTuple):
    level: CheckLevel
    subject: str
    message: str


def run_checks(config: Config, config_path: Path) -> Iterator[CheckResult]:
    checks: list[tuple[str, Callable[[], CheckMessages]]] = [
        ("config", partial(_check_config, config, config_path)),
        ("ports", partial(_check_ports, config)),
        ("certificates", partial(_check_certificates, config)),
        ("disk", partial(_check_disk, config)),
        ("sqlite", _check_sqlite),
        ("models", partial(_check_models, config)),
        ("segmenters", partial(_check_segmenters, config)),
        *((f"peer {peer.name}", partial(_check_peer, peer, config)) for peer in config.peers),
        *(
            (f"dicomweb {server.name}", partial(_check_dicomweb, server, config))
            for server in config.dicomweb
        ),
        *((f"ris {ris.name}", partial(_check_ris, ris, config)) for ris in config.ris),
    ]
    # Run concurrently, so that all unreachable peers together cost one timeout.
    with ThreadPoolExecutor(16) as executor:
        for results in executor.map(lambda check: _run_check(*check), checks):
            yield from results


def _run_check(subject: str, check: Callable[[], CheckMessages]) -> list[CheckResult]:
    results = []
    try:
        for level, message in check():
            results.append(CheckResult(level, subject, message))
    except (PrognodeError, OSError) as error:
        results.append(CheckResult("failed", subject, str(error)))
    return results


def _check_config(config: Config, path: Path) -> CheckMessages:
    yield "ok", f"{path} is valid"
    if not config.peers:
        yield "warning", "there are no [[peers]], so nothing can send images"
    elif not create_instance_destinations(config):
        yield "warning", "no peer has send_results = true, so results reach no PACS"
    if any(server.password or server.token for server in config.dicomweb) and _is_world_readable(
        path
    ):
        yield "warning", f"{path} holds a secret and every user can read it"


def _check_ports(config: Config) -> CheckMessages:
    listeners = [("DICOM", config.node.host, config.node.port, config.tls.dicom)]
    for name, section in (("HL7", config.hl7), ("console", config.console)):
        if section.enabled:
            listeners.append((name, section.host, section.port, section.tls))
    addresses = [(host, port) for _, host, port, _ in listeners]
    for name, host, port, tls in listeners:
        endpoint = f"{name} on {host}:{port}"
        if port and addresses.count((host, port)) > 1:
            yield "failed", f"{endpoint}: another listener in the config has this port"
        elif (error := _get_bind_error(host, port)) is None:
            yield "ok", f"{endpoint} is free"
        elif error.errno == errno.EADDRINUSE:
            yield "warning", f"{endpoint} is in use, which is right only if the node is running"
        else:
            yield "failed", f"{endpoint}: {format_socket_error(error)}"
        if not (tls or is_loopback_host(host)):
            yield "warning", f"{endpoint} is open to the network without TLS"


def _get_bind_error(host: str, port: int) -> OSError | None:
    try:
        with socket.socket(get_address_family(host)) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
    except OSError as error:
        return error
    return None


def _check_certificates(config: Config) -> CheckMessages:
    tls = config.tls
    create_client_context(tls)
    if tls.dicom or (config.hl7.enabled and config.hl7.tls):
        create_server_context(tls)
    if config.console.enabled and config.console.tls and not tls.certificate:
        yield "failed", "console.tls needs tls.certificate"
    elif not (tls.certificate or tls.trusted):
        yield "ok", "none are configured"
    if tls.certificate:
        yield _check_validity_period("tls.certificate", _read_certificates(tls.certificate)[0])
        if _is_world_readable(key := tls.key or tls.certificate):
            yield "warning", f"every user can read the private key in {key}"
    if tls.trusted:
        ca_certificates = _read_certificates(tls.trusted)
        yield _check_validity_period(
            "tls.trusted",
            max(ca_certificates, key=lambda certificate: certificate.not_valid_after_utc),
        )


def _read_certificates(path: Path) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(path.read_bytes())
    except ValueError:
        raise PrognodeError(f"{path} contains an invalid PEM certificate") from None


def _check_validity_period(name: str, certificate: x509.Certificate) -> tuple[CheckLevel, str]:
    now = datetime.now(UTC)
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    if now < start:
        return "failed", f"{name} is not valid before {start:%Y-%m-%d %H:%M} UTC"
    if end < now:
        return "failed", f"{name} expired on {end:%Y-%m-%d}"
    return (
        "warning" if end - now < EXPIRY_WARNING_PERIOD else "ok",
        f"{name} expires on {end:%Y-%m-%d}",
    )


def _check_disk(config: Config) -> CheckMessages:
    directory, min_free_mb = config.node.data_dir.absolute(), config.node.min_free_mb
    existing_ancestor = next(path for path in (directory, *directory.parents) if path.exists())
    if not (existing_ancestor.is_dir() and os.access(existing_ancestor, os.W_OK | os.X_OK)):
        raise PrognodeError(f"{existing_ancestor} is not a writable directory")
    available_mb = get_free_space_mb(existing_ancestor)
    message = f"{directory} has {available_mb / 1024:.1f} GB free"
    if available_mb < min_free_mb:
        yield "failed", f"{message}; below node.min_free_mb, images are refused"
    else:
        yield "warning" if available_mb < 2 * min_free_mb else "ok", message
    if directory.exists() and _is_world_readable(directory):
        yield "warning", f"every user can read {directory}"


def _check_sqlite() -> CheckMessages:
    version = sqlite3.sqlite_version_info
    name = f"SQLite {'.'.join(map(str, version))}"
    if version >= WAL_RESET_BACKPORT_VERSIONS.get(version[:2], WAL_RESET_FIX_VERSION):
        yield "ok", f"{name} has the WAL-reset fix"
    else:
        # A distribution can backport the fix without changing the version, so this is no failure.
        yield (
            "warning",
            f"{name} lacks the WAL-reset fix, so concurrent writes can corrupt the database. "
            "Install Prognode on a Python with SQLite 3.51.3 or later (uv's --managed-python)",
        )


def _check_models(config: Config) -> CheckMessages:
    registry = ModelRegistry(config.node.data_dir / "models")
    names = [entry.card.name + " (shadow)" * entry.shadow for entry in registry.list_entries()]
    errors = registry.list_errors()
    for error_message in errors:
        yield "failed", error_message
    if not errors:
        yield ("ok", ", ".join(names)) if names else ("warning", "there are none")
    active_models = {entry.card.name for entry in registry.list_entries() if not entry.shadow}
    for model in sorted({rule.model for rule in config.triage.rules} - active_models - {""}):
        yield "failed", f"a triage rule names {model}, which is not installed or is in shadow"


def _check_segmenters(config: Config) -> CheckMessages:
    from pipelines.segmentation.registry import list_selected_identities

    yield "ok", ", ".join(map(str, list_selected_identities(config.analysis))) or "the shipped one"


def _check_peer(peer: PeerSettings, config: Config) -> CheckMessages:
    if not resolve_host(peer.host):
        raise PrognodeError(f"the host name {peer.host} cannot be resolved")
    if is_loopback_host(config.node.host) and not is_loopback_host(peer.host):
        yield "warning", f"it cannot reach the node, which listens only on {config.node.host}"
    try:
        verify_peer(peer, config)
    except PrognodeError as error:
        if peer.send_results or peer.fetch_priors != "off":
            raise
        yield "warning", f"{error}. A peer that only sends need not answer"
        return
    yield "ok", f"{peer.ae_title} at {peer.host}:{peer.port} answers C-ECHO"
    if peer.send_results and (rejected_kinds := StorageScu(peer, config).find_rejected_kinds()):
        yield (
            "failed",
            f"it does not accept {', '.join(rejected_kinds)}: leave that out of its objects",
        )
    if peer.fetch_priors != "off":
        QueryRetrieveScu(peer, config, peer.fetch_priors).check_connection()
        yield "ok", f"it offers C-FIND and C-{peer.fetch_priors.upper()}"


def _check_dicomweb(server: DicomWebSettings, config: Config) -> CheckMessages:
    QidoWadoClient(server, config).check_connection()
    yield "ok", f"{server.url} answers a search"


def _check_ris(ris: RisSettings, config: Config) -> CheckMessages:
    MllpSender(ris, config).check_connection()
    yield "ok", f"{ris.host}:{ris.port} takes a connection"


def _is_world_readable(path: Path) -> bool:
    return bool(path.stat().st_mode & stat.S_IROTH)
