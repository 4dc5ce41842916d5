"""Factories for the configured result destinations and Query/Retrieve clients."""

from typing import Literal
from urllib.parse import unquote, urlsplit

from pydantic import ValidationError

from node.config.loader import Config
from node.config.network import DicomWebSettings, PeerSettings
from node.errors import NetworkError
from node.network.dicomweb import QidoWadoClient, StowClient
from node.network.dimse.query_retrieve import QueryRetrieveScu
from node.network.dimse.scp import StorageScp
from node.network.dimse.scu import StorageScu
from node.network.mllp import MllpSender
from node.network.retrieval import QueryRetrieveClient

InstanceDestination = StorageScu | StowClient
Destination = InstanceDestination | MllpSender


def create_instance_destinations(config: Config) -> dict[str, InstanceDestination]:
    destinations: list[InstanceDestination] = [
        *(StorageScu(peer, config) for peer in config.peers if peer.send_results),
        *(StowClient(server, config) for server in config.dicomweb if server.send_results),
    ]
    return {destination.name: destination for destination in destinations}


def create_destinations(config: Config) -> list[Destination]:
    hl7_destinations = (MllpSender(ris, config) for ris in config.ris)
    return [*create_instance_destinations(config).values(), *hl7_destinations]


RetrieveMethod = Literal["get", "move"]


def create_archive_client(
    source: str, config: Config, method: RetrieveMethod | None = None
) -> QueryRetrieveClient:
    """Create a client for `source`.

    `source` is a name in the config, a DICOMweb URL, or dicom://AE_TITLE@HOST:PORT.
    """
    for peer in config.peers:
        if source == peer.name:
            return QueryRetrieveScu(peer, config, method or _get_retrieve_method(peer))
    for server in config.dicomweb:
        if source.rstrip("/") in (server.name, server.url):
            return QidoWadoClient(server, config)
    try:
        url = urlsplit(source)
        if url.scheme in ("http", "https"):
            return QidoWadoClient(DicomWebSettings(name=url.hostname or "", url=source), config)
        if url.scheme == "dicom" and url.username and url.hostname:
            ae_title = unquote(url.username)
            peer = PeerSettings(
                name=ae_title, ae_title=ae_title, host=url.hostname, port=url.port or 104
            )
            return QueryRetrieveScu(peer, config, method or "get")
    except ValueError as error:
        # pydantic's message would contain the URL, including any password.
        cause = (
            error.errors()[0]["msg"] if isinstance(error, ValidationError) else "bad port or host"
        )
        raise NetworkError(
            f"invalid archive address: {cause.removeprefix('Value error, ')}"
        ) from None
    names = [peer.name for peer in config.peers] + [server.name for server in config.dicomweb]
    raise NetworkError(
        "an archive must be a DICOMweb URL, dicom://AE_TITLE@HOST:PORT, or a name in the config"
        + (f" ({', '.join(names)})" if names else "")
    )


def create_prior_clients(
    config: Config, listener: StorageScp | None = None
) -> list[QueryRetrieveClient]:
    """Create a client for each archive that has `fetch_priors` enabled."""
    peers = [peer for peer in config.peers if peer.fetch_priors != "off"]
    return [
        *(QueryRetrieveScu(peer, config, _get_retrieve_method(peer), listener) for peer in peers),
        *(QidoWadoClient(server, config) for server in config.dicomweb if server.fetch_priors),
    ]


def _get_retrieve_method(peer: PeerSettings) -> RetrieveMethod:
    return "move" if peer.fetch_priors == "move" else "get"
