"""Requested associations, and the Verification and Storage SCUs."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pydicom import Dataset
from pynetdicom import Association
from pynetdicom.presentation import PresentationContext, build_context
from pynetdicom.status import STATUS_WARNING, STORAGE_SERVICE_CLASS_STATUS, code_to_category

from node.config.loader import Config
from node.config.network import PeerSettings
from node.errors import NetworkError, StorageFailureError
from node.network.delivery import ALREADY_STORED_CODES, OutgoingInstance, track_delivery
from node.network.dimse.receiver import CStoreReceiver
from node.network.dimse.upper_layer import MAX_PDU_LENGTH, ConnectedAE
from node.network.instance import ReceivedInstance
from node.network.sop_classes import (
    RESULT_SOP_CLASSES,
    UNCOMPRESSED_SYNTAXES,
    VERIFICATION,
    get_sop_class_name,
)
from node.network.tcp import format_socket_error, open_connection

NO_RESPONSE_MESSAGE = "the association was aborted or the response timed out"


@contextlib.contextmanager
def open_association(
    peer: PeerSettings,
    config: Config,
    contexts: Sequence[PresentationContext],
    *,
    roles: Sequence[Any] = (),
    receiver: CStoreReceiver | None = None,
    get_progress_time: Callable[[], float] = lambda: 0.0,
) -> Iterator[Association]:
    """Open an association with `peer`.

    `get_progress_time` returns the monotonic time at which a request last made progress on another
    association. The response timeout restarts from it.
    """
    with open_connection(peer.host, peer.port, config, tls=peer.tls) as connection:
        receiver = receiver or CStoreReceiver(config.limits, _reject_instance, peer=peer)
        entity = ConnectedAE(config.node.ae_title, connection, config.limits, receiver)
        entity.get_progress_time = get_progress_time
        association = entity.associate(
            peer.host, peer.port, list(contexts), peer.ae_title, MAX_PDU_LENGTH, list(roles)
        )
        if not association.is_established:
            raise NetworkError(_describe_association_failure(association, entity, peer))
        try:
            yield association
        except BaseException as error:
            was_established = association.is_established
            association.abort()
            # pynetdicom raises RuntimeError if the peer disconnected between two requests.
            if isinstance(error, RuntimeError) and not was_established:
                raise NetworkError(NO_RESPONSE_MESSAGE) from None
            raise
        association.release()


def verify_peer(peer: PeerSettings, config: Config) -> None:
    with open_association(peer, config, [build_uncompressed_context(VERIFICATION)]) as association:
        if error_message := get_status_error(association.send_c_echo(), {}):
            raise NetworkError(f"C-ECHO failed: {error_message}")


def build_uncompressed_context(sop_class: str) -> PresentationContext:
    return build_context(sop_class, list(UNCOMPRESSED_SYNTAXES))


def is_sop_class_accepted(association: Association, sop_class: str) -> bool:
    return any(context.abstract_syntax == sop_class for context in association.accepted_contexts)


def get_status_error(response: Dataset, status_table: dict[int, tuple[str, str]]) -> str | None:
    """Return the error that `response` reports, or None on success.

    Error Comment is omitted, as it may identify a patient.
    """
    if "Status" not in response:
        return NO_RESPONSE_MESSAGE
    if response.Status == 0x0000:
        return None
    description = status_table.get(response.Status, ("", ""))[1] or code_to_category(
        response.Status
    )
    return f"status {response.Status:04X} ({description.lower()})"


def _reject_instance(instance: ReceivedInstance) -> None:
    raise StorageFailureError("no instance was requested")


def _describe_association_failure(
    association: Association, entity: ConnectedAE, peer: PeerSettings
) -> str:
    response = association.acceptor.primitive
    if association.is_rejected and response:
        with contextlib.suppress(KeyError, IndexError, TypeError):
            return f"{peer.ae_title} rejected the association: {response.reason_str.lower()}"
        return f"{peer.ae_title} rejected the association"
    if rejected_contexts := association.rejected_contexts:
        sop_class_names = dict.fromkeys(
            get_sop_class_name(str(context.abstract_syntax)) for context in rejected_contexts
        )
        return f"{peer.ae_title} does not accept {', '.join(list(sop_class_names)[:4])}"
    cause = f" ({format_socket_error(entity.socket_error)})" if entity.socket_error else ""
    return (
        f"{peer.host}:{peer.port} did not respond as a DICOM peer{cause}: "
        "check the port, TLS, and that the peer allows the node's address"
    )


class StorageScu:
    def __init__(self, peer: PeerSettings, config: Config) -> None:
        self.name, self.objects = peer.name, peer.objects
        self._peer, self._config = peer, config

    def send(self, paths: Sequence[Path]) -> None:
        """Send `paths` in order on one association, continuing after a failure status."""
        with track_delivery(paths) as attempt:
            sop_classes = dict.fromkeys(item.sop_class_uid for item in attempt.items)
            if not sop_classes:
                return
            contexts = [build_uncompressed_context(sop_class) for sop_class in sop_classes]
            with open_association(self._peer, self._config, contexts) as association:
                for item in attempt.items:
                    attempt.record_result(item, _store_instance(association, item))

    def find_rejected_kinds(self) -> list[str]:
        """Return the configured result kinds whose SOP class the peer rejects."""
        contexts = [
            build_uncompressed_context(sop_class)
            for sop_class in dict.fromkeys((VERIFICATION, *RESULT_SOP_CLASSES.values()))
        ]
        with open_association(self._peer, self._config, contexts) as association:
            return [
                kind
                for kind in self.objects
                if not is_sop_class_accepted(association, RESULT_SOP_CLASSES[kind])
            ]


def _store_instance(association: Association, item: OutgoingInstance) -> str | None:
    if not is_sop_class_accepted(association, item.sop_class_uid):
        return f"{get_sop_class_name(item.sop_class_uid)} is not accepted"
    try:
        response = association.send_c_store(item.path, priority=0)
    except ValueError, AttributeError:
        return f"{get_sop_class_name(item.sop_class_uid)} cannot be encoded in the accepted syntax"
    error_message = get_status_error(response, STORAGE_SERVICE_CLASS_STATUS)
    if "Status" not in response:
        raise NetworkError(error_message)
    # A warning status means stored, with attributes coerced or discarded.
    is_warning = code_to_category(response.Status) == STATUS_WARNING
    return None if is_warning or response.Status in ALREADY_STORED_CODES else error_message
