"""Delivery of the outbox to each destination independently."""

import json
import time
from collections.abc import Sequence
from pathlib import Path

import structlog

from node.config.loader import Config
from node.errors import DeliveryError
from node.hl7.oru_builder import is_oru_retraction
from node.hl7.parser import Hl7Message
from node.logs import format_exception
from node.network.clients import Destination, create_destinations
from node.network.mllp import MllpSender
from node.store import jobs, outbox
from node.store.audit import NODE_ACTOR, record_audit_event
from node.store.database import Store, is_node_running, open_store
from node.store.results import get_current_result, save_result
from node.store.status import read_status
from node.workflow.metrics import NodeMetrics

log = structlog.get_logger()

# Attempts after which a destination's refusal of a rejection note is final.
MAX_REJECTION_NOTE_ATTEMPTS = 5


def attempt_next_delivery(
    config: Config, destination: Destination, metrics: NodeMetrics, store: Store
) -> bool:
    """Attempt the next due delivery to `destination`, and return whether there was one."""
    if not (delivery := outbox.get_next_delivery(store, destination.name)):
        return False
    if delivery in _drop_superseded_deliveries(store, delivery.study_uid, destination.name):
        return True
    try:
        if isinstance(destination, MllpSender):
            destination.send(delivery.payload)
        else:
            destination.send([store.directory / file for file in delivery.list_remaining_files()])
    except Exception as error:
        metrics.deliveries.labels(destination.name, "failed").inc()
        _record_failure(store, config, delivery, error)
    else:
        metrics.deliveries.labels(destination.name, "delivered").inc()
        with store.atomic():
            if outbox.mark_delivered(store, delivery):
                _record_delivery_event(store, delivery, "delivered")
    return True


def _record_failure(
    store: Store, config: Config, delivery: outbox.Delivery, error: Exception
) -> None:
    cause = format_exception(error)
    stored_paths, lost_paths = (
        (error.delivered, error.lost) if isinstance(error, DeliveryError) else ((), ())
    )
    stored_files = [store.to_relative_path(path) for path in stored_paths]
    # No backoff while attempts make progress.
    delay_seconds = config.node.get_retry_delay(1 if stored_files else delivery.attempts + 1)
    with store.atomic():
        if not outbox.mark_failed(store, delivery, cause, delay_seconds, stored_files):
            return
        if lost_paths:
            outbox.mark_dropped(store, delivery)
            _request_replacement(store, delivery.study_uid, lost_paths)
            _record_delivery_event(store, delivery, "result file lost", cause)
        elif _is_rejection_note_declined(store, delivery, error):
            outbox.mark_dropped(store, delivery)
            _record_delivery_event(store, delivery, "delivery abandoned", cause)
        elif cause != delivery.error:
            _record_delivery_event(store, delivery, "delivery failed", cause)


def _is_rejection_note_declined(store: Store, delivery: outbox.Delivery, error: Exception) -> bool:
    """Return whether a destination that has taken the rest of the result keeps refusing the note.

    Some archives refuse a note that names an instance they lack, and no retry changes that.
    """
    return (
        delivery.kind == "rejection"
        and isinstance(error, DeliveryError)
        and error.is_refused
        and format_exception(error) == delivery.error
        and delivery.attempts + 1 >= MAX_REJECTION_NOTE_ATTEMPTS
        and not any(
            row.state == "pending" and row.kind != "rejection"
            for row in outbox.list_deliveries(store, delivery.study_uid)
            if row.destination == delivery.destination
        )
    )


def _record_delivery_event(
    store: Store, delivery: outbox.Delivery, action: str, cause: str = ""
) -> None:
    detail = f"{delivery.kind} of version {delivery.version} to {delivery.destination}"
    record_audit_event(
        store, NODE_ACTOR, action, delivery.study_uid, f"{detail}: {cause}" if cause else detail
    )
    logger = log.bind(
        study=delivery.study_uid,
        destination=delivery.destination,
        kind=delivery.kind,
        version=delivery.version,
    )
    if cause:
        logger.warning(action, cause=cause)
    else:
        logger.info(action)


def _request_replacement(store: Store, study_uid: str, lost_paths: Sequence[Path]) -> None:
    """Enqueue a new version of the current result, if it has any of `lost_paths`."""
    if not (result := get_current_result(store, study_uid)):
        return
    if lost_series := {item.series_uid for item in result.objects if item.path in lost_paths}:
        # Without their digests, the result counts as changed and the series is not reused.
        objects = [
            item.model_copy(update={"made_from": ""}) if item.series_uid in lost_series else item
            for item in result.objects
        ]
        save_result(store, result._replace(digest="", objects=objects))
        jobs.enqueue_job(store, study_uid, "report")


def _drop_superseded_deliveries(
    store: Store, study_uid: str, destination: str
) -> list[outbox.Delivery]:
    """Drop and return the pending deliveries that a later version replaces.

    An outdated result therefore neither delays its successor nor arrives after it.
    """
    deliveries = [
        row for row in outbox.list_deliveries(store, study_uid) if row.destination == destination
    ]
    superseded = [
        row
        for row in deliveries
        if row.state == "pending" and _is_superseded(store, row, deliveries)
    ]
    for delivery in superseded:
        with store.atomic():
            if outbox.mark_dropped(store, delivery):
                _record_delivery_event(store, delivery, "delivery superseded")
    return superseded


def _is_superseded(
    store: Store, delivery: outbox.Delivery, deliveries: Sequence[outbox.Delivery]
) -> bool:
    later_deliveries = [row for row in deliveries if row.id > delivery.id]
    if delivery.kind == "hl7":
        # A message about another patient ID does not replace the retraction for this one.
        return any(
            not is_oru_retraction(delivery.payload)
            or _get_patient_identifiers(row.payload) == _get_patient_identifiers(delivery.payload)
            for row in later_deliveries
        )
    if delivery.kind == "rejection" or all(
        row.version <= delivery.version for row in later_deliveries
    ):
        return False
    # A later version reuses a series whose inputs are unchanged.
    result = get_current_result(store, delivery.study_uid)
    first_path = store.directory / json.loads(delivery.payload)[0]
    return result is not None and all(item.path != first_path for item in result.objects)


def _get_patient_identifiers(message: str) -> list[list[str]]:
    return [segment.get_components(3) for segment in Hl7Message(message).get_segments("PID")]


def drain_outbox(config: Config, timeout_seconds: float) -> list[str]:
    """Deliver pending results until none succeeds for `timeout_seconds`; return problems.

    If a node is running, wait for it to deliver them instead.
    """
    metrics, destinations = NodeMetrics(config), create_destinations(config)
    min_pending_count, deadline = float("inf"), 0.0
    with open_store(config.node.data_dir) as store:
        while queues := read_status(store).outbox:
            if (pending_count := sum(queue.pending for queue in queues)) < min_pending_count:
                min_pending_count, deadline = pending_count, time.monotonic() + timeout_seconds
            elif time.monotonic() > deadline:
                break
            active_destinations = [] if is_node_running(store.directory) else destinations
            if not sum(
                attempt_next_delivery(config, destination, metrics, store)
                for destination in active_destinations
            ):
                time.sleep(0.2)
    return [
        f"{queue.destination}: {queue.pending} deliveries are still in the outbox"
        + (f" ({queue.error})" if queue.error else "")
        + ". `prognode serve` keeps trying."
        for queue in queues
    ]
