"""Runs the due jobs of one kind, and applies the retry policy when one fails."""

import threading
import time
from collections.abc import Callable

import structlog

from node import files
from node.config.loader import Config
from node.logs import format_exception
from node.store import jobs
from node.store.audit import NODE_ACTOR, record_audit_event
from node.store.database import Store
from node.store.studies import mark_study_failed
from node.workflow.metrics import NodeMetrics

log = structlog.get_logger()

# Below this free space, a failure is attributed to the disk and not to the study.
_DISK_FULL_THRESHOLD_MB = 256
# The retry delays total about one day with the default settings.
_MAX_FETCH_ATTEMPTS = 300


class JobRunner:
    """Runs one job at a time. `handler` must complete the job, defer it, or raise."""

    def __init__(
        self,
        config: Config,
        kind: jobs.JobKind,
        handler: Callable[[jobs.Job], object],
        metrics: NodeMetrics,
        stop_event: threading.Event,
    ) -> None:
        self._config, self._kind, self._handler = config, kind, handler
        self._metrics, self._stop_event = metrics, stop_event
        self._pending_failure: tuple[jobs.Job, str] | None = None

    def run_next_job(self, store: Store) -> bool:
        """Run the next due job, and return whether there was one."""
        if self._pending_failure:
            # Recorded here, so that the write is retried if it fails on a full disk.
            self._record_failure(store, *self._pending_failure)
            self._pending_failure = None
        if not (job := jobs.claim_job(store, self._kind)):
            return False
        start_time = time.monotonic()
        try:
            self._handler(job)
        except Exception as error:
            if not self._stop_event.is_set():
                self._pending_failure = job, format_exception(error)
                self._metrics.job_failures.labels(job.kind).inc()
        self._metrics.job_seconds.labels(job.kind).observe(time.monotonic() - start_time)
        return True

    def _record_failure(self, store: Store, job: jobs.Job, cause: str) -> None:
        settings, failure_count = self._config.node, job.attempts + 1
        log.warning(
            "job failed", study=job.study_uid, job=job.kind, attempt=failure_count, cause=cause
        )
        with store.atomic():
            if not jobs.is_job_claimed(store, job):
                return
            if files.get_free_space_mb(store.directory) < _DISK_FULL_THRESHOLD_MB:
                jobs.defer_job(
                    store, job, time.time() + settings.get_retry_delay(4), "The disk is full."
                )
            elif failure_count < (
                _MAX_FETCH_ATTEMPTS if job.kind == "fetch" else settings.attempts
            ):
                jobs.retry_job(store, job, settings.get_retry_delay(failure_count), cause)
                if not job.attempts:
                    record_audit_event(
                        store, NODE_ACTOR, f"{job.kind} failed; will retry", job.study_uid, cause
                    )
            elif job.kind == "fetch":
                jobs.complete_job(store, job)
                record_audit_event(
                    store, NODE_ACTOR, "earlier studies not fetched", job.study_uid, cause
                )
            else:
                _record_permanent_failure(store, job, cause)


def _record_permanent_failure(store: Store, job: jobs.Job, cause: str) -> None:
    stage_name = "analysis" if job.kind == "analyse" else "report"
    note = f"The {stage_name} failed {job.attempts + 1} times: {cause.rstrip('.')}."
    is_latest = jobs.is_latest_request(store, job)
    jobs.mark_job_failed(store, job, note)
    if not is_latest:
        return
    record_audit_event(store, NODE_ACTOR, "set aside", job.study_uid, note)
    log.error("set aside", study=job.study_uid, job=job.kind, cause=cause)
    mark_study_failed(store, job.study_uid, note)
    if job.kind == "analyse":
        jobs.enqueue_job(store, job.study_uid, "report")
