"""The node's lifecycle: starts and stops the listeners, scheduler, workers and console."""

import gc
import os
import signal
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import structlog
from hl7.ack import AckError

from models.errors import PrognodeError
from node.config.loader import Config
from node.files import get_free_space_mb
from node.logs import configure_logging
from node.network.dimse.scp import StorageScp
from node.network.instance import ReceivedInstance
from node.network.mllp import MllpServer
from node.scheduler.polling import Scheduler
from node.store import jobs
from node.store.audit import NODE_ACTOR, record_audit_event
from node.store.database import acquire_node_lock, open_store
from node.store.retention import find_unindexed_directories, remove_orphaned_files
from node.store.status import is_store_idle
from node.workflow.hl7_ingest import ingest_hl7_message
from node.workflow.ingest import InstanceIngestor
from node.workflow.metrics import NodeMetrics

log = structlog.get_logger()


class Node:
    """Context manager that runs a node. A configured port of 0 binds to a free port."""

    def __init__(self, config: Config, config_path: Path | None = None) -> None:
        self.config, self._config_path = config, config_path
        self.metrics = NodeMetrics(config)
        self.port = config.node.port
        self.hl7_port: int | None = None
        self.console_port: int | None = None

    def __enter__(self) -> Self:
        config = self.config
        with ExitStack() as exit_stack:
            store = self._store = exit_stack.enter_context(open_store(config.node.data_dir))
            exit_stack.enter_context(acquire_node_lock(config.node.data_dir))
            jobs.recover_jobs(store, config.node.quiet_seconds)
            remove_orphaned_files(store)
            record_audit_event(store, NODE_ACTOR, "started")
            if unindexed_directories := find_unindexed_directories(store):
                log.warning(
                    "patient files are not in the database",
                    directory_count=len(unindexed_directories),
                )
            self._ingestor = InstanceIngestor(config)
            exit_stack.callback(self._ingestor.close)
            listener = StorageScp(config, self._handle_instance, self._count_rejection)
            # Entered before the listeners, so that it exits after them.
            self._scheduler = exit_stack.enter_context(
                Scheduler(config, self.metrics, listener, self._config_path)
            )
            self.port = exit_stack.enter_context(listener).port
            self._scheduler.start()
            if config.hl7.enabled:
                self.hl7_port = exit_stack.enter_context(
                    MllpServer(config, self._handle_hl7_message)
                ).port
            if config.console.enabled:
                from node.console.server import serve_console

                web_server = serve_console(config, self.metrics, self.get_health_problems)
                self.console_port = exit_stack.enter_context(web_server)
            self._exit_stack = exit_stack.pop_all()
        log.info(
            "started",
            ae_title=config.node.ae_title,
            port=self.port,
            hl7_port=self.hl7_port,
            console_port=self.console_port,
        )
        return self

    def __exit__(self, *_: object) -> None:
        log.info("stopping")
        self._exit_stack.close()
        log.info("stopped")

    def is_idle(self) -> bool:
        """Return whether every received study is reported and every result delivered."""
        with open_store(self.config.node.data_dir) as store:
            return is_store_idle(store)

    def get_health_problems(self) -> list[str]:
        """Return a message for each condition that currently prevents normal operation."""
        try:
            self._store.verify_files()
        except PrognodeError as error:
            return [str(error)]
        problems = self._scheduler.get_health_problems()
        if get_free_space_mb(self.config.node.data_dir) < self.config.node.min_free_mb:
            problems.append("the disk is nearly full, so images are refused")
        try:
            open_store(self.config.node.data_dir, create=False).close()
        except PrognodeError:
            problems.append("the database cannot be opened")
        return problems

    def _handle_instance(self, instance: ReceivedInstance) -> None:
        # Before the file is written, which a failed commit would leave unindexed.
        self._store.verify_files()
        outcome = self._ingestor.ingest_instance(instance)
        self.metrics.instances.labels(instance.peer.name, outcome).inc()

    def _count_rejection(self, kind: str) -> None:
        self.metrics.rejections.labels(kind).inc()

    def _handle_hl7_message(self, text: str, default_issuer: str) -> Sequence[AckError]:
        try:
            self._store.verify_files()
        except PrognodeError as error:
            # Answered with AR, so that the sender retries. A PrognodeError is answered with AE.
            raise OSError(str(error)) from None
        try:
            warnings = ingest_hl7_message(self.config, text, default_issuer)
        except PrognodeError:
            self.metrics.hl7_messages.labels("refused").inc()
            raise
        self._scheduler.trigger_poll()
        self.metrics.hl7_messages.labels("partial" if warnings else "accepted").inc()
        return warnings


def run_node(config: Config, config_path: Path) -> None:
    """Run a node until SIGTERM or Ctrl-C."""
    configure_logging(config.node.log_level)
    stop_event = threading.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda *_: stop_event.set())
    if config.analysis.site_segmenters:
        from pipelines.segmentation.registry import list_selected_identities

        # Raises for one that is not installed, which would fail every study.
        list_selected_identities(config.analysis)
    if not config.peers:
        log.warning("no peers are configured, so nothing may connect")
    with Node(config, config_path):
        # Exclude imported modules from garbage collection, which shortens pauses in receiving.
        gc.freeze()
        stop_event.wait()
    # All state is saved, but the interpreter would wait for a thread blocked on a peer.
    exit_timer = threading.Timer(5, os._exit, [0])
    exit_timer.daemon = True
    exit_timer.start()
