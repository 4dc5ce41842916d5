"""Settings of peers, listeners, TLS and input limits."""

import re
from ipaddress import ip_network
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, SecretStr, model_validator

from pipelines.options import Settings

ResultKind = Literal["sr", "seg", "summary", "subtraction", "kinetics", "pdf", "rejection"]

# A peer gets any other kind only if it names it.
DEFAULT_RESULT_KINDS: tuple[ResultKind, ...] = ("sr", "seg", "summary", "subtraction")
_OBJECTS_DESCRIPTION = (
    "The objects it gets. Add kinetics for a colour series, pdf for a printable report, and "
    "rejection to have it hide superseded results."
)
MEGABYTE = 1024 * 1024


def _validate_ae_title(value: str) -> str:
    ae_title = value.strip()
    if not re.fullmatch(r"[ -\[\]-~]{1,16}", ae_title):
        raise ValueError("an AE title must have 1 to 16 ASCII characters and no backslash")
    return ae_title


def _validate_host(value: str) -> str:
    host = value.strip()
    if not re.fullmatch(r"[\w-]{1,63}(\.[\w-]{1,63})*\.?|([\da-fA-F]*:){2,7}[\da-fA-F.]*", host):
        raise ValueError("expected an IP address or a host name, with no scheme or port")
    return host


def _validate_origin(value: str) -> str:
    return str(ip_network(value.strip(), strict=False)) if "/" in value else _validate_host(value)


def _validate_service_url(value: str) -> str:
    url = urlsplit(value.strip())
    if url.scheme not in ("http", "https") or not url.hostname:
        raise ValueError("expected a URL that starts with http:// or https://")
    if "@" in url.netloc or url.query or url.fragment:
        raise ValueError("expected a base URL without credentials, query or fragment")
    return url.geturl().rstrip("/")


def _validate_encoding(name: str) -> str:
    try:
        "MSH".encode(name)
    except LookupError:
        raise ValueError("expected a text encoding such as utf-8 or cp1252") from None
    return name


AeTitle = Annotated[str, AfterValidator(_validate_ae_title)]
Host = Annotated[str, AfterValidator(_validate_host)]
Origin = Annotated[str, AfterValidator(_validate_origin)]
Port = Annotated[int, Field(ge=1, le=65535)]


class PeerSettings(Settings):
    name: str = Field(min_length=1, description="A short name for logs and status.")
    ae_title: AeTitle = Field(description="The peer's AE title.")
    host: Host = Field(description="The peer's address or host name. It may connect from there.")
    port: Port = Field(default=104, description="The port the peer listens on.")
    also_from: tuple[Origin, ...] = Field(
        default=(),
        description="Other addresses, names or networks (10.1.2.0/28) it may connect from.",
    )
    send_results: bool = Field(default=False, description="Send results to this peer.")
    objects: tuple[ResultKind, ...] = Field(
        default=DEFAULT_RESULT_KINDS,
        description=_OBJECTS_DESCRIPTION,
    )
    issuer: str = Field(default="", description="Issuer of patient IDs that come with none.")
    fetch_priors: Literal["off", "get", "move"] = Field(
        default="off", description="Fetch missing baselines from this peer by C-GET or C-MOVE."
    )
    tls: bool = Field(default=False, description="Connect to this peer with TLS.")

    @property
    def origins(self) -> tuple[str, ...]:
        return (self.host, *self.also_from)


class DicomWebSettings(Settings):
    name: str = Field(min_length=1, description="A short name for logs and status.")
    url: Annotated[str, AfterValidator(_validate_service_url)] = Field(
        description="The root of the DICOMweb service."
    )
    send_results: bool = Field(default=False, description="Send results to this server.")
    objects: tuple[ResultKind, ...] = Field(
        default=DEFAULT_RESULT_KINDS,
        description=_OBJECTS_DESCRIPTION,
    )
    issuer: str = Field(default="", description="Issuer of patient IDs that come with none.")
    fetch_priors: bool = Field(default=False, description="Fetch missing baselines from here.")
    username: str = Field(default="", description="User name for basic authentication.")
    password: SecretStr | None = Field(
        default=None, description="That user's password.", examples=["change me"]
    )
    token: SecretStr | None = Field(
        default=None, description="A bearer token, instead of a user.", examples=["change-me"]
    )

    @model_validator(mode="after")
    def _validate_credentials(self) -> Self:
        if bool(self.username) != bool(self.password):
            raise ValueError("username and password must be set together")
        if self.token and self.username:
            raise ValueError("token and username are mutually exclusive")
        if self.token and not re.fullmatch(r"[!-~]+", self.token.get_secret_value()):
            raise ValueError("token must be ASCII without whitespace")
        return self


class RisSettings(Settings):
    name: str = Field(min_length=1, description="A short name for logs and status.")
    host: Host = Field(description="The address of its MLLP listener.")
    port: Port = Field(description="The port of its MLLP listener.")
    tls: bool = Field(default=False, description="Connect with TLS.")
    sending_facility: str = Field(default="", description="MSH-4 of the messages it gets.")
    receiving_application: str = Field(default="", description="MSH-5; if empty, its name.")
    receiving_facility: str = Field(default="", description="MSH-6.")
    processing_id: Literal["P", "T", "D"] = Field(
        default="P", description="MSH-11: production, training or debugging."
    )


class Hl7SenderSettings(Settings):
    host: Origin = Field(description="Its address, host name or network (10.1.2.0/28).")
    issuer: str = Field(default="", description="Issuer of patient IDs that come with none.")


class Hl7Settings(Settings):
    enabled: bool = Field(default=False, description="Listen for ORU messages over MLLP.")
    host: Host = Field(default="127.0.0.1", description="The address to listen on.")
    port: int = Field(default=2575, ge=0, le=65535, description="The port to listen on.")
    tls: bool = Field(default=False, description="Accept HL7 only over TLS.")
    encoding: Annotated[str, AfterValidator(_validate_encoding)] = Field(
        default="utf-8", description="The encoding of messages that name none in MSH-18."
    )
    senders: tuple[Hl7SenderSettings, ...] = Field(
        default=(),
        description="Systems that may send HL7. With none listed, only this machine may.",
        examples=[[{"host": "10.1.2.3", "issuer": "HOSPITAL"}]],
    )


class TlsSettings(Settings):
    dicom: bool = Field(default=False, description="Accept DICOM only over TLS.")
    certificate: Path | None = Field(
        default=None,
        description="The node's certificate chain (PEM), shown as server and as client.",
        examples=["tls/node.pem"],
    )
    key: Path | None = Field(
        default=None,
        description="Its private key (PEM, no passphrase), unless the certificate file holds it.",
        examples=["tls/node.key"],
    )
    trusted: Path | None = Field(
        default=None,
        description="The authorities (PEM) that sign peers' certificates. Without it, servers are "
        "checked against the system's authorities.",
        examples=["tls/authority.pem"],
    )
    require_client_certificate: bool = Field(
        default=True, description="DICOM and HL7 clients must show a trusted certificate."
    )


class LimitSettings(Settings):
    instance_mb: float = Field(
        default=2048, gt=0, description="Size of one DICOM object, as sent and as decoded."
    )
    study_mb: float = Field(default=20480, gt=0, description="Size of one study.")
    study_instances: int = Field(default=50_000, gt=0, description="Objects in one study.")
    sequence_depth: int = Field(
        default=32, gt=0, le=32, description="Sequences nested inside each other."
    )
    hl7_message_kb: int = Field(default=8192, gt=0, description="Size of one HL7 message.")
    associations: int = Field(
        default=64, gt=0, description="DICOM associations, and HL7 connections, open at once."
    )
    timeout_seconds: float = Field(
        default=30, gt=0, description="Wait this long to connect, or for a client's first request."
    )
    idle_seconds: float = Field(
        default=300, gt=0, description="Give up on a connected peer that is silent for this long."
    )

    @property
    def instance_bytes(self) -> int:
        return int(self.instance_mb * MEGABYTE)

    @property
    def study_bytes(self) -> int:
        return int(self.study_mb * MEGABYTE)


class ConsoleSettings(Settings):
    enabled: bool = Field(default=True, description="Serve the console, /health and /metrics.")
    host: str = Field(default="127.0.0.1", description="The address to listen on.")
    port: int = Field(default=8080, ge=0, le=65535, description="The port to listen on.")
    tls: bool = Field(default=False, description="Serve HTTPS with the certificate in [tls].")
    session_hours: float = Field(
        default=8, gt=0, le=24 * 30, description="A login lasts this many hours."
    )
