"""Pending and completed deliveries, with one row per object kind and destination."""

import json
import time
from collections.abc import Sequence
from typing import Literal, NamedTuple

from node.store.database import Store


class Delivery(NamedTuple):
    id: int
    study_uid: str
    destination: str
    version: int
    # A kind of result object, or "hl7".
    kind: str
    state: Literal["pending", "delivered", "dropped"]
    attempts: int
    due: float
    error: str
    created_at: float
    delivered_at: float | None
    # The text of an HL7 message, or a JSON list of files.
    payload: str
    priority: int
    # A JSON list of the files in `payload` that an incomplete attempt delivered.
    stored_files: str

    def list_remaining_files(self) -> list[str]:
        stored_files = set(json.loads(self.stored_files))
        return [file for file in json.loads(self.payload) if file not in stored_files]


_SELECT_SQL = f"SELECT {', '.join(Delivery._fields)} FROM outbox"


def enqueue_delivery(
    store: Store, study_uid: str, destination: str, version: int, kind: str, payload: str
) -> None:
    """Enqueue `payload`, unless it is already pending or delivered for `destination`.

    STAT studies go first, then high-priority results, then the rest, and replayed studies last.
    """
    duplicate_sql = (
        "SELECT 1 FROM outbox WHERE study_uid = ? AND destination = ? AND payload = ? "
        "AND state != 'dropped'"
    )
    if not store.execute(duplicate_sql, (study_uid, destination, payload)).fetchone():
        now = time.time()
        store.execute(
            "INSERT INTO outbox "
            "(study_uid, destination, version, kind, due, created_at, payload, priority) "
            "SELECT study_uid, ?, ?, ?, ?, ?, ?, "
            "iif(origin = 'replay', -1, 2 * urgent + (priority IS 'high')) "
            "FROM studies WHERE study_uid = ?",
            (destination, version, kind, now, now, payload, study_uid),
        )


def reset_deliveries(store: Store, delivery_ids: set[int]) -> None:
    store.conn.executemany(
        "UPDATE outbox SET state = 'pending', attempts = 0, stored_files = '[]', due = ? "
        "WHERE id = ?",
        [(time.time(), delivery_id) for delivery_id in delivery_ids],
    )


def drop_pending_deliveries(store: Store, destination: str) -> list[str]:
    """Drop what is pending for `destination`, and return the study UID of each delivery."""
    rows = store.execute(
        "UPDATE outbox SET state = 'dropped' WHERE state = 'pending' AND destination = ? "
        "RETURNING study_uid",
        (destination,),
    )
    return [study_uid for (study_uid,) in rows]


def list_deliveries(store: Store, study_uid: str) -> list[Delivery]:
    rows = store.execute(f"{_SELECT_SQL} WHERE study_uid = ? ORDER BY id", (study_uid,))
    return [Delivery(*row) for row in rows]


def get_next_delivery(store: Store, destination: str) -> Delivery | None:
    """Return the due delivery with the highest priority, and among those the earliest."""
    row = store.execute(
        f"{_SELECT_SQL} WHERE state = 'pending' AND destination = ? AND due <= ? "
        "ORDER BY priority DESC, due, id LIMIT 1",
        (destination, time.time()),
    ).fetchone()
    return row and Delivery(*row)


def mark_delivered(store: Store, delivery: Delivery) -> bool:
    """Mark `delivery` as delivered. Return False if its study was erased concurrently."""
    now = time.time()
    if delivery.error:
        # The destination has recovered, so a higher priority must not stay in backoff.
        store.execute(
            "UPDATE outbox SET due = ? WHERE state = 'pending' AND destination = ? "
            "AND priority > ? AND due > ? AND error = ?",
            (now, delivery.destination, delivery.priority, now, delivery.error),
        )
    sql = (
        "UPDATE outbox SET state = 'delivered', attempts = attempts + 1, error = '', "
        "stored_files = '[]', delivered_at = ? WHERE id = ?"
    )
    return store.execute(sql, (now, delivery.id)).rowcount > 0


def mark_failed(
    store: Store, delivery: Delivery, error: str, delay_seconds: float, stored_files: Sequence[str]
) -> bool:
    """Record a failed attempt that delivered only `stored_files`. Return as `mark_delivered`."""
    files_json = json.dumps([*json.loads(delivery.stored_files), *stored_files])
    sql = (
        "UPDATE outbox SET attempts = attempts + 1, error = ?, due = ?, stored_files = ? "
        "WHERE id = ?"
    )
    parameters = (error, time.time() + delay_seconds, files_json, delivery.id)
    return store.execute(sql, parameters).rowcount > 0


def mark_dropped(store: Store, delivery: Delivery) -> bool:
    """Stop retrying `delivery`. Return False if it is no longer pending."""
    sql = "UPDATE outbox SET state = 'dropped' WHERE id = ? AND state = 'pending'"
    return store.execute(sql, (delivery.id,)).rowcount > 0
