"""The monitoring counts as Prometheus gauges, by scanner."""

import threading
import time
from collections.abc import Iterator
from pathlib import Path

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from models.registry import ModelRegistry
from node.monitoring.drift import DriftCalculator
from node.monitoring.summary import GroupSummary, group_by_scanner, summarize_group
from node.store.database import open_store
from node.store.statistics import iter_study_statistics

# An alert needs recent drift, which a mean over all studies would dilute.
DRIFT_WINDOW = 200
# Scrapes need no login, so a result that took over `MAX_UNCACHED_SECONDS` is reused.
MAX_UNCACHED_SECONDS = 0.05
CACHE_SECONDS = 60

# Maps a name to its documentation and its labels after "scanner".
_GAUGES = {
    "studies": ("Triaged studies.", ["priority"]),
    "not_assessed": ("Studies that were not assessed.", ["reason"]),
    "turnaround_seconds": ("Time from the first image to the first report.", ["percentile"]),
    "lesions": ("Lesions in the current results.", []),
    "reviews": ("Results that a reader accepted or overruled.", ["decision"]),
    "rejected_lesions": ("Lesions that a reader rejected.", ["reason"]),
    "predictions": ("Predictions, including the withheld ones.", ["model"]),
    "withheld_predictions": ("Predictions that were withheld.", ["model", "reason"]),
    "input_shift": ("Shift of an input's mean, in training SDs.", ["model", "input"]),
    "input_drifting": ("1 if that shift counts as drift.", ["model", "input"]),
}


class MonitoringCollector(Collector):
    def __init__(self, data_directory: Path) -> None:
        self._data_directory, self._lock = data_directory, threading.Lock()
        self._gauges: list[GaugeMetricFamily] = []
        self._expiry_time = 0.0

    def collect(self) -> list[GaugeMetricFamily]:
        with self._lock:
            if time.monotonic() >= self._expiry_time:
                start_time = time.thread_time()
                self._gauges = self._read_gauges()
                if time.thread_time() - start_time > MAX_UNCACHED_SECONDS:
                    self._expiry_time = time.monotonic() + CACHE_SECONDS
            return self._gauges

    def _read_gauges(self) -> list[GaugeMetricFamily]:
        with open_store(self._data_directory) as store:
            studies = list(iter_study_statistics(store))
            calculator = DriftCalculator(ModelRegistry(store.models_directory))
        gauges = {
            name: GaugeMetricFamily(f"prognode_monitor_{name}", text, labels=["scanner", *labels])
            for name, (text, labels) in _GAUGES.items()
        }
        for scanner, group in group_by_scanner(studies).items():
            summary = summarize_group(group, calculator, DRIFT_WINDOW)
            for name, labels, value in _iter_samples(summary):
                if value is not None:
                    gauges[name].add_metric([scanner, *labels], value)
        return list(gauges.values())


def _iter_samples(summary: GroupSummary) -> Iterator[tuple[str, list[str], float | None]]:
    """Yield the gauge name, the label values and the value of each sample."""
    for name, counts in (
        ("studies", summary.priorities),
        ("not_assessed", summary.not_assessed_reasons),
        ("reviews", {"accepted": summary.accepted_count, "overruled": summary.overruled_count}),
        ("rejected_lesions", summary.rejection_reasons),
        ("predictions", summary.predictions),
    ):
        yield from ((name, [label], count) for label, count in counts.items())
    yield "turnaround_seconds", ["50"], summary.median_turnaround_seconds
    yield "turnaround_seconds", ["90"], summary.p90_turnaround_seconds
    yield "lesions", [], summary.lesion_count
    for model, counts in summary.withheld_predictions.items():
        yield from (("withheld_predictions", [model, key], counts[key]) for key in counts)
    for drift in summary.drift:
        labels = [drift.model, "=".join(filter(None, (drift.input, drift.level)))]
        # Rounded, since the difference between two exact means is one patient's value.
        yield "input_shift", labels, round(drift.shift, 1)
        yield "input_drifting", labels, drift.is_drifting
