"""The demo's PACS."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

from node.config.loader import Config
from node.config.network import PeerSettings
from node.config.settings import NodeSettings
from node.network.dimse.scp import StorageScp
from node.network.dimse.scu import StorageScu
from node.network.instance import ReceivedInstance

LOOPBACK_HOST = "127.0.0.1"


class DemoPacs:
    """A minimal PACS that sends studies to the node and stores its results."""

    ae_title = "DEMO_PACS"

    def __init__(self, storage_directory: Path) -> None:
        self._storage_directory = storage_directory
        self._node_peer = PeerSettings(
            name="node", ae_title=NodeSettings().ae_title, host=LOOPBACK_HOST
        )
        settings = NodeSettings(ae_title=self.ae_title, host=LOOPBACK_HOST, port=0)
        self._config = Config(node=settings, peers=(self._node_peer,))
        self._scp = StorageScp(self._config, self._store_instance)
        # Received files by Study Instance UID.
        self.received_paths: dict[str, list[Path]] = {}

    def __enter__(self) -> Self:
        self._storage_directory.mkdir(parents=True, exist_ok=True)
        self._scp.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._scp.stop()

    def to_peer(self) -> PeerSettings:
        port = self._scp.port
        return PeerSettings(
            name="pacs", ae_title=self.ae_title, host=LOOPBACK_HOST, port=port, send_results=True
        )

    def send_instances(self, paths: Sequence[Path], port: int) -> None:
        StorageScu(self._node_peer.model_copy(update={"port": port}), self._config).send(paths)

    def _store_instance(self, instance: ReceivedInstance) -> None:
        path = self._storage_directory / f"{instance.modality}-{instance.sop_instance_uid}.dcm"
        path.write_bytes(instance.content)
        self.received_paths.setdefault(instance.study_uid, []).append(path)
