"""Queue status. Reads only unfinished rows, so its cost is independent of database size."""

from collections import Counter
from typing import NamedTuple, get_args

from node.files import get_free_space_mb
from node.store.database import Store
from node.store.studies import (
    OPEN_CONFLICTS_SQL,
    StudyRow,
    StudyState,
    count_worklist_studies,
    select_studies,
)


class OutboxQueue(NamedTuple):
    destination: str
    pending: int
    oldest: float
    error: str


class NodeStatus(NamedTuple):
    # Study count by state.
    unfinished: dict[str, int]
    # Worklist study count by priority.
    priorities: dict[str, int]
    # Studies that are waiting, failed, in conflict or being retried, newest first.
    troubled: list[StudyRow]
    outbox: list[OutboxQueue]
    # Study count by the error message of a failing prior fetch.
    fetch_failures: dict[str, int]
    free_mb: float


def read_status(store: Store) -> NodeStatus:
    rows = select_studies(
        store,
        f"WHERE studies.study_uid IN (SELECT study_uid FROM jobs UNION {OPEN_CONFLICTS_SQL}) "
        "ORDER BY changed_at DESC",
    )
    state_counts = Counter(row.state for row in rows)
    priority_counts = count_worklist_studies(store)
    queue_rows = store.execute(
        "SELECT destination, count(*), min(created_at), max(error) FROM outbox "
        "WHERE state = 'pending' GROUP BY destination"
    )
    fetch_rows = store.execute(
        "SELECT note, count(*) FROM jobs WHERE kind = 'fetch' AND note != '' GROUP BY note"
    )
    return NodeStatus(
        unfinished={
            state: state_counts[state] for state in get_args(StudyState) if state != "done"
        },
        priorities={priority: count for priority, count in priority_counts.items() if priority},
        troubled=[row for row in rows if row.note],
        outbox=[OutboxQueue(*row) for row in queue_rows],
        fetch_failures=dict(fetch_rows),
        free_mb=get_free_space_mb(store.directory),
    )


def is_store_idle(store: Store) -> bool:
    """Return whether no job is runnable or running, and no delivery is pending."""
    sql = (
        "SELECT 1 FROM jobs WHERE state != 'failed' OR running "
        "UNION ALL SELECT 1 FROM outbox WHERE state = 'pending' LIMIT 1"
    )
    return store.execute(sql).fetchone() is None
