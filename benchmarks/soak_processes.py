"""The soak's node, which restarts cheaply, and its unreliable PACS."""

import contextlib
import multiprocessing
import os
import random
import signal
import socket
from collections import Counter
from collections.abc import Iterator
from multiprocessing import forkserver
from pathlib import Path
from typing import Any

import httpx2
import psutil
from pynetdicom import AE, AllStoragePresentationContexts, evt

from node import service, worker
from node.config.loader import load_config
from node.scheduler.handlers import WORKER_WORKFLOWS
from tests.support.node_process import NodeProcess
from tests.support.orthanc import OrthancServer

DROP_PROBABILITY = 0.1
_PRELOADED_MODULES = [
    __name__,
    *(name.partition(":")[0] for name in WORKER_WORKFLOWS.values()),
    # Workers import these on first use.
    "numba",
    "onnxruntime",
]
# The fork server imports this module. It tolerates a broken pipe, but would exit on the connection
# reset of a node that is killed while it requests a worker.
vars(forkserver)["BrokenPipeError"] = ConnectionError


class ForkedNode(NodeProcess):
    """A node that, like its workers, is forked from a server that has imported their modules.

    Imports are most of the cost of a restart. Nothing else is inherited.
    """

    def start(self) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED_MODULES)
        forkserver.ensure_running()
        server = vars(forkserver._forkserver)  # type: ignore[attr-defined]
        self._server_pid = server["_forkserver_pid"]
        server_address = {
            key: server[key] for key in ("_forkserver_address", "_forkserver_authkey")
        }
        self._child = context.Process(
            target=_run_node, args=(self.config_path, self.log_path, server_address)
        )
        self._child.start()
        while not _is_listening(self.port):
            assert self._child.is_alive(), self.log_path.read_text()
            self._child.join(0.02)

    def stop(self, signal_number: int = signal.SIGTERM) -> None:
        assert self._child.is_alive(), self.log_path.read_text()
        os.kill(self._child.pid, signal_number)
        self._child.join()

    def list_workers(self) -> list[psutil.Process]:
        children = psutil.Process(self._server_pid).children()
        return [child for child in children if child.pid != self._child.pid]

    def get_processor_seconds(self) -> float:
        """Return the processor time of the fork server, and of the nodes and workers that ended."""
        return sum(psutil.Process(self._server_pid).cpu_times()[:4])


def _run_node(config_path: Path, log_path: Path, server_address: dict[str, Any]) -> None:
    with log_path.open("ab") as log_file:
        os.dup2(log_file.fileno(), 2)
    # multiprocessing has no public way to use the fork server of another process.
    vars(forkserver._forkserver).update(server_address, ensure_running=lambda: None)  # type: ignore[attr-defined]
    worker.START_METHOD = "forkserver"
    service.run_node(load_config(config_path), config_path)


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def run_unreliable_pacs(orthanc: OrthancServer, seed: int, counts: Counter[str]) -> Iterator[int]:
    """Run a Storage SCP that stores into `orthanc`, and yield its port.

    It aborts associations before and after storing, and answers a duplicate with 0111.
    """
    rng = random.Random(seed)

    def handle_store(event: evt.Event) -> int:
        random_value = rng.random()
        if random_value > DROP_PROBABILITY:
            with contextlib.suppress(httpx2.HTTPError):
                response = orthanc.request("POST", "/instances", content=event.encoded_dataset())
                if random_value > 2 * DROP_PROBABILITY:
                    is_duplicate = response.json()["Status"] == "AlreadyStored"
                    counts["duplicates answered with 0111"] += is_duplicate
                    return 0x0111 if is_duplicate else 0x0000
        counts["associations dropped"] += 1
        event.assoc.abort()
        return 0xA700

    entity = AE("PACS")
    entity.supported_contexts = AllStoragePresentationContexts
    handlers = [(evt.EVT_C_STORE, handle_store)]
    server = entity.start_server(("127.0.0.1", 0), block=False, evt_handlers=handlers)
    assert server is not None
    try:
        yield server.server_address[1]
    finally:
        entity.shutdown()
