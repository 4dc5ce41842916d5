"""Prometheus metrics. Labels contain only constants and names of peers, scanners and models."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from node.config.loader import Config
from node.monitoring.collector import MonitoringCollector
from node.store.database import open_store
from node.store.status import read_status


class NodeMetrics:
    def __init__(self, config: Config) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(_QueueCollector(config))
        self.registry.register(MonitoringCollector(config.node.data_dir))
        ProcessCollector(registry=self.registry)
        self.instances = self._create_counter("instances", "Objects accepted.", "peer", "outcome")
        self.rejections = self._create_counter(
            "refusals", "Objects and associations refused.", "kind"
        )
        self.hl7_messages = self._create_counter(
            "hl7_messages", "HL7 messages received.", "outcome"
        )
        self.job_failures = self._create_counter(
            "job_failures", "Attempts at a job that failed.", "job"
        )
        self.deliveries = self._create_counter(
            "deliveries", "Attempts to deliver.", "destination", "outcome"
        )
        self.job_seconds = Histogram(
            "prognode_job_seconds",
            "Time taken by a job.",
            ["job"],
            buckets=(0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000),
            registry=self.registry,
        )

    def _create_counter(self, name: str, documentation: str, *labels: str) -> Counter:
        return Counter(f"prognode_{name}", documentation, labels, registry=self.registry)


class _QueueCollector(Collector):
    """Gauges read from the database on each scrape, so they survive a restart."""

    def __init__(self, config: Config) -> None:
        self._config = config

    def collect(self) -> Iterator[GaugeMetricFamily]:
        with open_store(self._config.node.data_dir) as store:
            status = read_status(store)
        now = time.time()
        pending_counts = {queue.destination: queue.pending for queue in status.outbox}
        oldest_ages = {queue.destination: now - queue.oldest for queue in status.outbox}
        for name, documentation, label, values in (
            ("studies", "Unfinished studies.", "state", status.unfinished),
            ("worklist", "Studies on the worklist.", "priority", status.priorities),
            ("outbox_pending", "Deliveries still to make.", "destination", pending_counts),
            ("outbox_oldest_seconds", "Age of the oldest of those.", "destination", oldest_ages),
        ):
            gauge = GaugeMetricFamily(f"prognode_{name}", documentation, labels=[label])
            for key, value in values.items():
                gauge.add_metric([key], value)
            yield gauge
        yield GaugeMetricFamily(
            "prognode_disk_free_bytes", "Free space for the data directory.", status.free_mb * 2**20
        )
