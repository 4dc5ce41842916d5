"""DICOMweb clients: QIDO-RS, WADO-RS and STOW-RS.

dicomweb-client is not used: it decodes each instance before its size can be checked, re-encodes
each file, and escapes query keys in a way that Orthanc does not decode.
"""

import contextlib
import functools
import io
import json
import math
import re
import ssl
import uuid
from collections.abc import Callable, Iterator, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import quote

import requests
from pydicom import Dataset
from pydicom.datadict import keyword_dict
from pydicom.filereader import read_dataset, read_preamble
from python_multipart.exceptions import MultipartParseError
from python_multipart.multipart import MultipartParser, parse_options_header
from requests.adapters import HTTPAdapter
from urllib3.exceptions import HTTPError as TransportError
from urllib3.util import Retry

from node.config.loader import Config
from node.config.network import MEGABYTE, DicomWebSettings, LimitSettings, PeerSettings
from node.errors import MalformedDataError, NetworkError, StorageFailureError
from node.network.delivery import ALREADY_STORED_CODES, OutgoingInstance, track_delivery
from node.network.instance import SAFE_UID_PATTERN, create_size_error, parse_dataset
from node.network.query import QueryKeys, extract_response_keys
from node.network.retrieval import (
    QueryFunction,
    QueryLevel,
    QueryRetrieveClient,
    StudyDownload,
    TransferStatus,
    validate_match_count,
)
from node.network.tcp import create_client_context, format_socket_error

MAX_RETRY_AFTER_ATTEMPTS = 5


class _DicomWebAdapter(HTTPAdapter):
    def __init__(self, tls: ssl.SSLContext | None, limits: LimitSettings) -> None:
        self._ssl_context, self._timeout = tls, (limits.timeout_seconds, limits.idle_seconds)
        # Repeats only a request that was answered with 413, 429 or 503 and a Retry-After header.
        retry_policy = Retry(
            total=MAX_RETRY_AFTER_ATTEMPTS,
            connect=0,
            read=False,
            other=0,
            allowed_methods=None,
            raise_on_status=False,
            retry_after_max=math.ceil(limits.idle_seconds),
        )
        super().__init__(max_retries=retry_policy)

    def init_poolmanager(self, *args: Any, **kwargs: Any) -> None:
        super().init_poolmanager(*args, **kwargs, ssl_context=self._ssl_context)

    def cert_verify(self, *_: Any, **__: Any) -> None:
        """Do nothing: the default would add the public CAs to the SSL context."""

    def send(self, request: Any, *args: Any, **kwargs: Any) -> requests.Response:
        kwargs["timeout"] = self._timeout
        response = super().send(request, *args, **kwargs)
        if response.is_redirect:
            # Patient data and credentials are sent only to the configured URL.
            response.close()
            raise NetworkError("the server redirects elsewhere: set url to its final address")
        return response


@contextlib.contextmanager
def open_http_session(server: DicomWebSettings, config: Config) -> Iterator[requests.Session]:
    """Open a session to `server` that converts HTTP errors to `NetworkError`.

    The messages omit the URL, which may contain a patient ID.
    """
    tls = create_client_context(config.tls) if server.url.startswith("https") else None
    with requests.Session() as session:
        # Ignore proxies and credentials in the environment.
        session.trust_env = False
        adapter = _DicomWebAdapter(tls, config.limits)
        session.mount("http://", adapter)
        session.mount("https://", adapter)
        if server.password:
            credentials = server.username.encode(), server.password.get_secret_value().encode()
            session.auth = requests.auth.HTTPBasicAuth(*credentials)
        if server.token:
            session.headers["Authorization"] = f"Bearer {server.token.get_secret_value()}"
        try:
            yield session
        except (requests.RequestException, TransportError) as error:
            raise NetworkError(_format_request_error(error)) from None


def format_http_status(status_code: int) -> str:
    phrase = (
        HTTPStatus(status_code).phrase.lower() if status_code in list(HTTPStatus) else "unknown"
    )
    return f"HTTP {status_code} ({phrase})"


def _format_request_error(error: BaseException) -> str:
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return f"the server returned {format_http_status(error.response.status_code)}"
    while cause := error.__cause__ or error.__context__:
        error = cause
    reason = (
        format_socket_error(error) if isinstance(error, OSError) else "the response is truncated"
    )
    return f"the request failed: {reason}"


# Without a transfer-syntax parameter, a server transcodes to Explicit VR Little Endian.
ACCEPT_DEFAULT_SYNTAX = 'multipart/related; type="application/dicom"'
ACCEPT_STORED_SYNTAX = f"{ACCEPT_DEFAULT_SYNTAX}; transfer-syntax=*"
# The statuses with which servers refuse a parameter that they do not implement.
UNSUPPORTED_REQUEST_STATUSES = (400, 406, 415, 501)
MAX_PAGE_BYTES = 256 * MEGABYTE
QIDO_RESOURCES: dict[QueryLevel, tuple[str, tuple[str, ...]]] = {
    "STUDY": ("/studies", ()),
    "SERIES": ("/studies/{}/series", ("StudyInstanceUID",)),
    "IMAGE": ("/studies/{}/series/{}/instances", ("StudyInstanceUID", "SeriesInstanceUID")),
}


class QidoWadoClient(QueryRetrieveClient):
    def __init__(self, server: DicomWebSettings, config: Config) -> None:
        super().__init__(server.name, server.issuer, config)
        self._server = server

    def check_connection(self) -> None:
        with self._open_query_session() as send_query:
            send_query("STUDY", {"StudyInstanceUID": "2.25.0"})

    @contextlib.contextmanager
    def _open_query_session(self) -> Iterator[QueryFunction]:
        with open_http_session(self._server, self._config) as session:
            yield functools.partial(_send_qido_query, session, self._server.url)

    def _transfer_instances(
        self, download: StudyDownload, instance_keys: QueryKeys | None = None
    ) -> TransferStatus:
        """Request the stored transfer syntaxes, then the default one if either side refuses."""
        with open_http_session(self._server, self._config) as session:
            with _suppress_unsupported_request():
                self._request_study(session, download, ACCEPT_STORED_SYNTAX)
                if not download.storage_error:
                    return TransferStatus()
            try:
                self._request_study(session, download, ACCEPT_DEFAULT_SYNTAX)
            except requests.RequestException, NetworkError:
                # The instance that could not be stored may be one that the study does not need.
                if not download.paths:
                    raise
        return TransferStatus()

    def _request_study(
        self, session: requests.Session, download: StudyDownload, accept_header: str
    ) -> None:
        url = f"{self._server.url}/studies/{download.study_uid}"
        with session.get(url, headers={"Accept": accept_header}, stream=True) as response:
            response.raise_for_status()
            _, options = parse_options_header(response.headers.get("Content-Type"))
            if b"boundary" not in options:
                raise NetworkError("the response is not a multipart message")
            store_part = functools.partial(self._store_part, download)
            parser = _create_multipart_parser(options[b"boundary"], self._config.limits, store_part)
            try:
                for chunk in response.iter_content(MEGABYTE):
                    parser.write(chunk)
            except MultipartParseError:
                raise NetworkError("the multipart response is malformed") from None

    def _store_part(self, download: StudyDownload, file: io.BytesIO) -> None:
        source = PeerSettings(
            name=self.name, ae_title="DICOMWEB", host="localhost", issuer=self._issuer
        )
        try:
            syntax = _read_transfer_syntax(file)
            data = memoryview(file.getvalue())[file.tell() :]
            download.store_instance(parse_dataset(data, syntax, source, self._config.limits))
        except StorageFailureError as error:
            download.record_error(error)
            if download.has_fatal_error:
                raise


@contextlib.contextmanager
def _suppress_unsupported_request() -> Iterator[None]:
    try:
        yield
    except requests.HTTPError as error:
        if error.response is None or error.response.status_code not in UNSUPPORTED_REQUEST_STATUSES:
            raise


def _create_multipart_parser(
    boundary: bytes, limits: LimitSettings, on_file: Callable[[io.BytesIO], None]
) -> MultipartParser:
    file = io.BytesIO()

    def on_part_data(data: bytes, start: int, end: int) -> None:
        file.write(memoryview(data)[start:end])
        if file.tell() > limits.instance_bytes:
            raise create_size_error(limits)

    def on_part_end() -> None:
        nonlocal file
        completed_part, file = file, io.BytesIO()
        completed_part.seek(0)
        on_file(completed_part)

    return MultipartParser(boundary, {"on_part_data": on_part_data, "on_part_end": on_part_end})


def _read_transfer_syntax(file: io.BytesIO) -> str:
    """Read the file meta information, leaving `file` at the start of the data set."""
    try:
        read_preamble(file, force=False)
        file_meta = read_dataset(file, False, True, stop_when=lambda tag, *_: tag.group != 2)
        return str(file_meta.TransferSyntaxUID)[:64]
    except Exception:
        raise MalformedDataError("a part of the response is not a DICOM file") from None


def _send_qido_query(
    session: requests.Session, base_url: str, level: QueryLevel, keys: QueryKeys
) -> tuple[list[QueryKeys], bool]:
    resource, path_keywords = QIDO_RESOURCES[level]
    if not all(SAFE_UID_PATTERN.fullmatch(keys[keyword]) for keyword in path_keywords):
        raise NetworkError("a query response has a missing or invalid series UID")
    url = base_url + resource.format(*(keys[keyword] for keyword in path_keywords))
    matching_keys = {key: text for key, text in keys.items() if text and key not in path_keywords}
    encoded_keys = {key: quote(text, safe="*?") for key, text in matching_keys.items()}
    responses = _fetch_matches(session, url, keys, encoded_keys)
    if not responses and encoded_keys != matching_keys:
        # Orthanc 1.10 does not decode percent-encoding. `StudyQuery.matches` rechecks each match.
        wildcard_keys = {key: _replace_with_wildcards(text) for key, text in matching_keys.items()}
        with _suppress_unsupported_request():
            responses = _fetch_matches(session, url, keys, wildcard_keys)
    return responses, False


def _fetch_matches(
    session: requests.Session, url: str, keys: QueryKeys, encoded_keys: QueryKeys
) -> list[QueryKeys]:
    """Return `keys` of every match of `encoded_keys`, from all pages."""
    parameters = [f"includefield={keyword}" for keyword in keys]
    parameters += [f"{key}={text}" for key, text in encoded_keys.items()]
    unique_responses: dict[tuple[str, ...], QueryKeys] = {}
    offset = 0
    # Page sizes vary and some servers ignore `offset`: stop at a page with no new match.
    while True:
        query = "&".join([*parameters, f"offset={offset}"] if offset else parameters)
        page = _fetch_page(session, f"{url}?{query}")
        responses = [extract_response_keys(_parse_json_dataset(item, keys), keys) for item in page]
        previous_count, offset = len(unique_responses), offset + len(page)
        unique_responses |= {tuple(response.values()): response for response in responses}
        validate_match_count(len(unique_responses))
        if len(unique_responses) == previous_count:
            return list(unique_responses.values())


def _fetch_page(session: requests.Session, url: str) -> list[Any]:
    body = bytearray()
    with session.get(url, headers={"Accept": "application/dicom+json"}, stream=True) as response:
        response.raise_for_status()
        for chunk in response.iter_content(MEGABYTE):
            body += chunk
            if len(body) > MAX_PAGE_BYTES:
                size = f"{MAX_PAGE_BYTES // MEGABYTE} MB"
                raise NetworkError(f"the query response exceeds {size}: use a shorter date range")
    with contextlib.suppress(ValueError, RecursionError):
        page = json.loads(body.decode(errors="replace") or "[]") or []
        if isinstance(page, list):
            return page
    raise NetworkError("the response is not DICOM JSON: check the url")


def _replace_with_wildcards(text: str) -> str:
    """Replace the characters of `text` that need percent-encoding."""
    return re.sub(r"[^A-Za-z0-9_.-]", lambda match: "?" if match[0].isascii() else "*", text)


def _parse_json_dataset(item: dict[str, object], keys: QueryKeys) -> Dataset | None:
    """Parse only `keys` of `item`, so that other malformed attributes are ignored."""
    tags = [f"{keyword_dict[keyword]:08X}" for keyword in keys]
    with contextlib.suppress(Exception):
        elements = {tag.upper(): element for tag, element in item.items()}
        return Dataset.from_json({tag: elements[tag] for tag in tags if tag in elements})
    return None


# Keeps a subtraction series below typical proxy body limits, in few requests.
STOW_BATCH_SIZE = 16
# Responses with these statuses list the stored and failed instances (PS3.18 10.5.3).
STOW_RESULT_STATUSES = (200, 202, 409)


class StowClient:
    def __init__(self, server: DicomWebSettings, config: Config) -> None:
        self.name, self.objects = server.name, server.objects
        self._server, self._config = server, config

    def send(self, paths: Sequence[Path]) -> None:
        """Send `paths`. An instance is delivered only if the response lists it as stored."""
        with (
            track_delivery(paths) as attempt,
            open_http_session(self._server, self._config) as session,
        ):
            for start in range(0, len(attempt.items), STOW_BATCH_SIZE):
                batch = attempt.items[start : start + STOW_BATCH_SIZE]
                errors_by_uid = self._store_batch(session, batch)
                for item in batch:
                    unconfirmed_message = "the server did not confirm an instance"
                    attempt.record_result(
                        item, errors_by_uid.get(item.sop_instance_uid, unconfirmed_message)
                    )

    def _store_batch(
        self, session: requests.Session, batch: Sequence[OutgoingInstance]
    ) -> dict[str, str | None]:
        boundary = uuid.uuid4().hex
        response = session.post(
            f"{self._server.url}/studies",
            data=b"".join(_encode_multipart(batch, boundary)),
            headers={
                "Content-Type": f'multipart/related; type="application/dicom"; boundary={boundary}',
                "Accept": "application/dicom+json",
            },
        )
        if response.status_code not in STOW_RESULT_STATUSES:
            raise NetworkError(f"the server returned {format_http_status(response.status_code)}")
        try:
            return _parse_stow_response(Dataset.from_json(response.json()))
        except ValueError, TypeError, AttributeError, KeyError:
            status = format_http_status(response.status_code)
            raise NetworkError(f"the server returned {status} with no instance list") from None


def _encode_multipart(batch: Sequence[OutgoingInstance], boundary: str) -> Iterator[bytes]:
    for item in batch:
        yield f"--{boundary}\r\nContent-Type: application/dicom\r\n\r\n".encode()
        yield item.path.read_bytes()
        yield b"\r\n"
    yield f"--{boundary}--\r\n".encode()


def _parse_stow_response(response: Dataset) -> dict[str, str | None]:
    stored = {
        item.ReferencedSOPInstanceUID: None for item in response.get("ReferencedSOPSequence", [])
    }
    failed = {
        item.get("ReferencedSOPInstanceUID"): _format_failure_reason(item.get("FailureReason", 0))
        for item in response.get("FailedSOPSequence", [])
    }
    return stored | failed


def _format_failure_reason(reason: int) -> str | None:
    return None if reason in ALREADY_STORED_CODES else f"failure reason {reason:04X}"
