"""APScheduler polling tasks that run jobs, drain the outbox and maintain the data directory."""

import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Self

import structlog
from apscheduler.executors.pool import ThreadPoolExecutor
from apscheduler.schedulers.background import BackgroundScheduler
from apscheduler.triggers.interval import IntervalTrigger

from node.config.loader import Config
from node.config.reloading import ConfigReloader
from node.logs import format_exception
from node.network.clients import create_destinations
from node.network.dimse.scp import StorageScp
from node.scheduler.handlers import WORKER_WORKFLOWS, handle_job, handle_worker_job, prepare_worker
from node.scheduler.runner import JobRunner
from node.store.clock import clamp_future_times
from node.store.database import Store, open_store
from node.store.jobs import Job, JobKind
from node.store.reserve import allocate_reserve, release_reserve_if_full
from node.store.retention import prune_expired_images
from node.worker import Worker
from node.workflow.delivery import attempt_next_delivery
from node.workflow.fetch_job import fetch_priors
from node.workflow.metrics import NodeMetrics

log = structlog.get_logger()

POLL_INTERVAL_SECONDS = 0.2
# Short, because a user who has entered a clinical value is waiting for the report.
REPORT_POLL_INTERVAL_SECONDS = 0.02
MAINTENANCE_INTERVAL_SECONDS = 10
CLOCK_CHECK_INTERVAL_SECONDS = 1
SHUTDOWN_TIMEOUT_SECONDS = 20
_ERROR_BACKOFF_SECONDS = 2

# Processes one work item, and returns whether there was one.
PollFunction = Callable[[Store], bool]


class Scheduler:
    def __init__(
        self,
        config: Config,
        metrics: NodeMetrics,
        listener: StorageScp,
        config_path: Path | None = None,
    ) -> None:
        self._reloader = ConfigReloader(config, config_path)
        self._config, self._metrics = config, metrics
        self._stop_event = threading.Event()
        self._workers: list[Worker] = []
        self._tasks: list[PollingTask] = []
        self._scheduler = BackgroundScheduler(
            timezone=UTC, job_defaults={"coalesce": True, "misfire_grace_time": None}
        )
        node_settings = config.node
        for _ in range(node_settings.workers):
            self._add_worker("analyse", node_settings.worker_niceness)
        # Reports have a dedicated worker, so that re-scoring never waits for an analysis.
        self._add_worker("report", node_settings.worker_niceness // 2)
        fetch_handler = partial(handle_job, config, partial(fetch_priors, listener))
        self._add_polling_task(
            self._create_job_runner("fetch", fetch_handler).run_next_job,
            POLL_INTERVAL_SECONDS,
        )
        for destination in create_destinations(config):
            self._add_polling_task(
                partial(attempt_next_delivery, config, destination, metrics), POLL_INTERVAL_SECONDS
            )
        self._add_polling_task(self._run_maintenance, MAINTENANCE_INTERVAL_SECONDS)
        self._clock_monitor = threading.Thread(target=self._monitor_clock, daemon=True)

    def __enter__(self) -> Self:
        return self

    def start(self) -> None:
        # One thread per task, so that a blocked task delays no other.
        self._scheduler.add_executor(ThreadPoolExecutor(len(self._tasks)))
        self._scheduler.start()
        self._clock_monitor.start()

    def __exit__(self, *_: object) -> None:
        """Wait up to `SHUTDOWN_TIMEOUT_SECONDS` for running jobs; the rest rerun on restart."""
        self._stop_event.set()
        if self._scheduler.running:
            self._clock_monitor.join()
            self._scheduler.shutdown(wait=False)
        for worker in self._workers:
            if not worker.is_warm:
                worker.stop()
        deadline = time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS
        for task in self._tasks:
            task.close(deadline - time.monotonic())
        for worker in self._workers:
            worker.stop()

    def get_health_problems(self) -> list[str]:
        is_polling = time.monotonic() - max(task.last_run_time for task in self._tasks) < 60
        errors = {task.error for task in self._tasks if task.error}
        return sorted(errors) + ([] if is_polling else ["the scheduler has stopped"])

    def trigger_poll(self) -> None:
        """Run the job and delivery polling tasks immediately."""
        for job in self._scheduler.get_jobs():
            if job.trigger.interval_length == POLL_INTERVAL_SECONDS:
                job.modify(next_run_time=datetime.now(UTC))

    def _monitor_clock(self) -> None:
        """Run each task whose next run is over one interval away, as the clock was set back."""
        while not self._stop_event.wait(CLOCK_CHECK_INTERVAL_SECONDS):
            for job in self._scheduler.get_jobs():
                if job.next_run_time > (now := datetime.now(UTC)) + job.trigger.interval:
                    job.modify(next_run_time=now)

    def _run_maintenance(self, store: Store) -> bool:
        release_reserve_if_full(store.directory)
        clamp_future_times(store, self._config.node)
        allocate_reserve(store.directory)
        return prune_expired_images(store, self._config.retention.image_days)

    def _add_worker(self, kind: JobKind, niceness: int) -> None:
        node_settings = self._config.node
        modules = [WORKER_WORKFLOWS[kind].partition(":")[0], "node.scheduler.handlers"]
        worker = Worker(modules, niceness, node_settings.log_level)
        self._workers.append(worker)

        def run_job(job: Job) -> None:
            # A rerun is requested for the edited rules, so it must not fall back on the old ones.
            config = self._reloader.load_current_config(is_required=job.forced)
            worker.run(handle_worker_job, config, job, **node_settings.worker_limits)
            self.trigger_poll()

        job_runner = self._create_job_runner(kind, run_job)

        def poll_jobs(store: Store) -> bool:
            # Before claiming a job, so that a worker startup failure is not counted against a
            # study.
            worker.warm_up(partial(prepare_worker, kind, store.models_directory))
            if job_runner.run_next_job(store):
                return True
            # Polling in this loop is much cheaper than an APScheduler trigger.
            return kind == "report" and not self._stop_event.wait(REPORT_POLL_INTERVAL_SECONDS)

        self._add_polling_task(poll_jobs, POLL_INTERVAL_SECONDS)

    def _create_job_runner(self, kind: JobKind, handler: Callable[[Job], object]) -> JobRunner:
        return JobRunner(self._config, kind, handler, self._metrics, self._stop_event)

    def _add_polling_task(self, poll: PollFunction, interval_seconds: float) -> None:
        task = PollingTask(open_store(self._config.node.data_dir), poll, self._stop_event)
        self._tasks.append(task)
        trigger = _FixedDelayTrigger(seconds=interval_seconds, timezone=UTC)
        self._scheduler.add_job(task.run, trigger, next_run_time=datetime.now(UTC))


class _FixedDelayTrigger(IntervalTrigger):
    """Counts from the current time. `IntervalTrigger` enumerates every run that a clock skips."""

    def get_next_fire_time(self, previous_fire_time: datetime | None, now: datetime) -> datetime:
        return now + self.interval


class PollingTask:
    """Calls `poll` until it returns False, on a dedicated database connection."""

    def __init__(self, store: Store, poll: PollFunction, stop_event: threading.Event) -> None:
        self._store, self._poll, self._stop_event = store, poll, stop_event
        self._run_lock = threading.Lock()
        self.last_run_time = time.monotonic()
        self.error = ""

    def run(self) -> None:
        with self._run_lock:
            self.last_run_time = time.monotonic()
            try:
                while not self._stop_event.is_set() and self._poll(self._store):
                    self.error = ""
                self.error = ""
            except Exception as error:
                if not self._stop_event.is_set():
                    self.error = format_exception(error)
                    log.error("poll failed", cause=self.error)
                    self._stop_event.wait(_ERROR_BACKOFF_SECONDS)

    def close(self, timeout_seconds: float) -> None:
        if self._run_lock.acquire(timeout=max(timeout_seconds, 0)):
            self._store.close()
            self._run_lock.release()
