"""The Study Root Query/Retrieve SCU: C-FIND, C-GET and C-MOVE."""

import contextlib
import functools
import threading
from collections.abc import Iterable, Iterator
from typing import Literal

from pydicom import DataElement, Dataset
from pydicom.config import IGNORE
from pydicom.datadict import dictionary_VR
from pynetdicom import Association, build_role, sop_class
from pynetdicom import status as statuses

from node.config.loader import Config
from node.config.network import PeerSettings
from node.errors import NetworkError, ServiceUnavailableError
from node.network.dimse.receiver import CStoreReceiver
from node.network.dimse.scp import StorageScp
from node.network.dimse.scu import (
    build_uncompressed_context,
    get_status_error,
    is_sop_class_accepted,
    open_association,
)
from node.network.instance import ReceivedInstance
from node.network.query import QueryKeys, extract_response_keys
from node.network.retrieval import (
    QueryFunction,
    QueryLevel,
    QueryRetrieveClient,
    StudyDownload,
    TransferStatus,
    validate_match_count,
)
from node.network.sop_classes import VERIFICATION, build_retrieval_contexts

STUDY_ROOT_FIND = sop_class.StudyRootQueryRetrieveInformationModelFind  # type: ignore[attr-defined]
STUDY_ROOT_GET = sop_class.StudyRootQueryRetrieveInformationModelGet  # type: ignore[attr-defined]
STUDY_ROOT_MOVE = sop_class.StudyRootQueryRetrieveInformationModelMove  # type: ignore[attr-defined]

PENDING_STATUSES = (0xFF00, 0xFF01)
# Statuses with which archives report reaching their result limit.
TRUNCATION_STATUSES = (0xFE00, 0xA700, 0xB001)
SUBOPERATION_KEYWORDS = tuple(
    f"NumberOf{kind}Suboperations" for kind in ("Completed", "Failed", "Warning")
)

NO_MOVE_ORIGINATOR_MESSAGE = (
    "the peer omits Move Originator, so moved and unsolicited instances are indistinguishable. "
    "Use C-GET, or a config with a data directory, AE title and port of its own"
)

# A temporary SCP binds the node's only port, so its C-MOVEs are serialized.
_TEMPORARY_SCP_LOCK = threading.Lock()


class QueryRetrieveScu(QueryRetrieveClient):
    """C-MOVE uses `listener`, the node's running SCP, or else a temporary SCP."""

    def __init__(
        self,
        peer: PeerSettings,
        config: Config,
        method: Literal["get", "move"] = "get",
        listener: StorageScp | None = None,
    ) -> None:
        super().__init__(peer.name, peer.issuer, config)
        self._peer, self._method, self._listener = peer, method, listener

    def check_connection(self) -> None:
        """Verify that the peer supports the services, without sending a query."""
        name, model = (
            ("C-GET", STUDY_ROOT_GET) if self._method == "get" else ("C-MOVE", STUDY_ROOT_MOVE)
        )
        contexts = [
            build_uncompressed_context(service)
            for service in (VERIFICATION, STUDY_ROOT_FIND, model)
        ]
        with open_association(self._peer, self._config, contexts) as association:
            if not (
                is_sop_class_accepted(association, STUDY_ROOT_FIND)
                and is_sop_class_accepted(association, model)
            ):
                raise NetworkError(f"it does not offer Study Root C-FIND with {name}")

    @contextlib.contextmanager
    def _open_query_session(self) -> Iterator[QueryFunction]:
        with open_association(
            self._peer, self._config, [build_uncompressed_context(STUDY_ROOT_FIND)]
        ) as association:
            yield functools.partial(_send_c_find, association)

    def _transfer_instances(
        self, download: StudyDownload, instance_keys: QueryKeys | None = None
    ) -> TransferStatus:
        keys = {"StudyInstanceUID": download.study_uid} | (instance_keys or {})
        send_request = self._send_c_get if self._method == "get" else self._send_c_move
        return send_request(
            _build_identifier("IMAGE" if instance_keys else "STUDY", keys), download
        )

    def _send_c_get(self, identifier: Dataset, download: StudyDownload) -> TransferStatus:
        storage_contexts = build_retrieval_contexts()
        sop_classes = dict.fromkeys(str(context.abstract_syntax) for context in storage_contexts)
        with open_association(
            self._peer,
            self._config,
            [build_uncompressed_context(STUDY_ROOT_GET), *storage_contexts],
            roles=[build_role(uid, scp_role=True) for uid in sop_classes],
            receiver=CStoreReceiver(
                self._config.limits, download.store_instance, download.record_error, self._peer
            ),
        ) as association:
            if not is_sop_class_accepted(association, STUDY_ROOT_GET):
                raise NetworkError("the peer does not support C-GET; use C-MOVE")
            responses = association.send_c_get(identifier, STUDY_ROOT_GET)
            return _get_transfer_status(responses, statuses.QR_GET_SERVICE_CLASS_STATUS, download)

    def _send_c_move(self, identifier: Dataset, download: StudyDownload) -> TransferStatus:
        with (
            self._open_storage_scp(download) as listener,
            listener.move_router.register_move(
                download.study_uid, self._peer, download.store_instance
            ),
            open_association(
                self._peer,
                self._config,
                [build_uncompressed_context(STUDY_ROOT_MOVE)],
                get_progress_time=lambda: download.last_instance_time,
            ) as association,
        ):
            responses = association.send_c_move(
                identifier, self._config.node.ae_title, STUDY_ROOT_MOVE
            )
            return _get_transfer_status(responses, statuses.QR_MOVE_SERVICE_CLASS_STATUS, download)

    @contextlib.contextmanager
    def _open_storage_scp(self, download: StudyDownload) -> Iterator[StorageScp]:
        if self._listener:
            yield self._listener
            return
        peers = tuple(dict.fromkeys((self._peer, *self._config.peers)))
        # If the data directory exists, an unsolicited instance may be intended for that node.
        has_data_directory = self._config.node.data_dir.exists()

        def handle_unsolicited(instance: ReceivedInstance) -> None:
            if instance.study_uid == download.study_uid:
                if not has_data_directory:
                    return download.store_instance(instance)
                download.record_error(ServiceUnavailableError(NO_MOVE_ORIGINATOR_MESSAGE))
            raise ServiceUnavailableError("the node is not running; try again")

        listener = StorageScp(self._config.model_copy(update={"peers": peers}), handle_unsolicited)
        with _TEMPORARY_SCP_LOCK:
            try:
                listener.start()
            except NetworkError as error:
                hint = "use C-GET, or a config with an AE title and port of its own"
                raise NetworkError(f"{error}. Beside a running node, {hint}") from None
            try:
                yield listener
            finally:
                listener.stop()


def _build_identifier(level: QueryLevel, keys: QueryKeys) -> Dataset:
    dataset = Dataset()
    dataset.QueryRetrieveLevel = level
    if not all(value.isascii() for value in keys.values()):
        dataset.SpecificCharacterSet = "ISO_IR 192"
    for keyword, value in keys.items():
        dataset.add(DataElement(keyword, dictionary_VR(keyword), value, validation_mode=IGNORE))
    return dataset


def _send_c_find(
    association: Association, level: QueryLevel, keys: QueryKeys
) -> tuple[list[QueryKeys], bool]:
    matches, status = [], Dataset()
    for status, match in association.send_c_find(_build_identifier(level, keys), STUDY_ROOT_FIND):
        if status.get("Status") in PENDING_STATUSES:
            matches.append(extract_response_keys(match, keys))
            validate_match_count(len(matches))
    is_truncated = bool(matches) and status.get("Status") in TRUNCATION_STATUSES
    error_message = get_status_error(status, statuses.QR_FIND_SERVICE_CLASS_STATUS)
    if error_message and not is_truncated:
        raise NetworkError(f"C-FIND failed: {error_message}")
    return matches, is_truncated


def _get_transfer_status(
    responses: Iterable[tuple[Dataset, Dataset | None]],
    status_table: dict[int, tuple[str, str]],
    download: StudyDownload,
) -> TransferStatus:
    status = Dataset()
    for status, _ in responses:  # noqa: B007
        if download.has_fatal_error:
            raise NetworkError(str(download.storage_error))
    total_count = sum(status.get(keyword) or 0 for keyword in SUBOPERATION_KEYWORDS)
    return TransferStatus(total_count, get_status_error(status, status_table))
