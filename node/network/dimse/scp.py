"""The Verification and Storage SCP, and routing of C-MOVE sub-operations."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator

from pynetdicom import evt

from node.config.loader import Config
from node.config.network import PeerSettings
from node.errors import StorageFailureError
from node.network.dimse.receiver import CStoreReceiver
from node.network.dimse.upper_layer import ConnectedAE
from node.network.instance import ReceivedInstance
from node.network.sop_classes import build_supported_contexts
from node.network.tcp import (
    BaseListener,
    ClientConnection,
    TcpServer,
    create_server_context,
    matches_origin,
)

InstanceHandler = Callable[[ReceivedInstance], None]


class MoveRouter:
    """Distinguish the node's own C-MOVE sub-operations from unsolicited C-STOREs."""

    def __init__(self, ae_title: str) -> None:
        self._ae_title = ae_title
        self._active_moves: dict[str, tuple[PeerSettings, InstanceHandler]] = {}
        self._finished_study_uids: deque[str] = deque(maxlen=100)
        self._condition = threading.Condition()
        # Peers known to send the optional Move Originator; their instances without it are
        # unsolicited.
        self._peers_with_originator: set[str] = set()

    @contextlib.contextmanager
    def register_move(
        self, study_uid: str, source: PeerSettings, on_moved: InstanceHandler
    ) -> Iterator[None]:
        """Route moved instances of `study_uid` to `on_moved` within this context."""
        with self._condition:
            self._condition.wait_for(lambda: study_uid not in self._active_moves)
            self._active_moves[study_uid] = (source, on_moved)
        try:
            yield
        finally:
            with self._condition:
                del self._active_moves[study_uid]
                self._finished_study_uids.append(study_uid)
                self._condition.notify_all()

    def route_instance(self, instance: ReceivedInstance, on_pushed: InstanceHandler) -> None:
        """Pass `instance` to the retrieval that requested it, or else to `on_pushed`."""
        calling_ae_title = instance.peer.ae_title
        is_own_move = instance.move_originator == self._ae_title
        with self._condition:
            source, on_moved = self._active_moves.get(instance.study_uid, (None, None))
            if is_own_move:
                self._peers_with_originator.add(calling_ae_title)
                if on_moved is None and instance.study_uid in self._finished_study_uids:
                    # Late instances of an aborted prior retrieval must not create a live study.
                    raise StorageFailureError("no active C-MOVE requested this instance")
            is_ambiguous = (
                not instance.move_originator and calling_ae_title not in self._peers_with_originator
            )
        if on_moved and is_own_move:
            on_moved(instance)
            return
        # A retrieval's files are temporary, so a possibly unsolicited instance is stored as one.
        on_pushed(instance)
        if on_moved and is_ambiguous and source and source.ae_title == calling_ae_title:
            with contextlib.suppress(StorageFailureError):
                on_moved(instance)


# Result, source and reason of an A-ASSOCIATE-RJ (PS3.8 9.3.4).
CALLING_AE_NOT_RECOGNIZED = (1, 1, 3)
CALLED_AE_NOT_RECOGNIZED = (1, 1, 7)
LOCAL_LIMIT_EXCEEDED = (2, 3, 2)


class StorageScp(BaseListener):
    """Call `on_instance` for each instance, and report success after it returns."""

    def __init__(
        self,
        config: Config,
        on_instance: InstanceHandler,
        on_failure: Callable[[str], None] = lambda kind: None,
    ) -> None:
        self._config, self._on_instance, self._on_failure = config, on_instance, on_failure
        self.move_router = MoveRouter(config.node.ae_title)

    def _create_server(self) -> TcpServer:
        config = self._config
        return TcpServer(
            "DICOM",
            (config.node.host, config.node.port),
            self._handle_connection,
            origins=[origin for peer in config.peers for origin in peer.origins],
            tls=create_server_context(config.tls) if config.tls.dicom else None,
            limits=config.limits,
        )

    def _store_instance(self, instance: ReceivedInstance) -> None:
        self.move_router.route_instance(instance, self._on_instance)

    def _handle_connection(self, connection: ClientConnection) -> None:
        limits = self._config.limits
        receiver = CStoreReceiver(
            limits, self._store_instance, lambda failure: self._on_failure(failure.kind)
        )
        entity = ConnectedAE(self._config.node.ae_title, connection.socket, limits, receiver)
        entity.accept_association(
            lambda event: self._negotiate_association(event, connection, receiver)
        )
        if entity.socket_error:
            raise entity.socket_error

    def _negotiate_association(
        self, event: evt.Event, connection: ClientConnection, receiver: CStoreReceiver
    ) -> None:
        request = event.assoc.requestor.primitive
        assert request is not None
        calling_ae, called_ae = request.calling_ae_title, request.called_ae_title
        peer = self._find_peer(calling_ae, connection.address)
        if peer is None:
            code, reason = (
                CALLING_AE_NOT_RECOGNIZED,
                f"no peer at this address has title {calling_ae!r}",
            )
        elif called_ae != self._config.node.ae_title:
            code, reason = (
                CALLED_AE_NOT_RECOGNIZED,
                f"called AE title {called_ae!r} is not the node's",
            )
        elif not self._tcp_server.acquire_slot(connection):
            code, reason = LOCAL_LIMIT_EXCEEDED, "limits.associations is reached"
        else:
            receiver.peer = peer
            proposed_contexts = request.presentation_context_definition_list
            # No context is accepted unless this is set, so an exception here is fail-safe.
            event.assoc.acceptor.supported_contexts = build_supported_contexts(proposed_contexts)
            return
        event.assoc.acse.send_reject(*code)
        self._tcp_server.log_rejection(connection.address, reason)
        self._on_failure("association")

    def _find_peer(self, ae_title: str, address: str) -> PeerSettings | None:
        candidates = (peer for peer in self._config.peers if peer.ae_title == ae_title)
        return next((peer for peer in candidates if matches_origin(address, peer.origins)), None)
