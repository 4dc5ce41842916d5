"""Correction of the times that were stored before the system clock was set back."""

import time

from node.config.settings import NodeSettings
from node.store.database import Store

# The longest delay with which a job in each state is scheduled.
_MAX_JOB_DELAY_SQL = """
    CASE
        WHEN kind = 'analyse' AND state = 'waiting' THEN max(:incomplete, :retry)
        WHEN attempts OR state = 'waiting' THEN max(:quiet, :retry)
        WHEN kind = 'analyse' THEN :quiet
        ELSE 0
    END
"""
_CLAMP_STATEMENTS = (
    f"UPDATE jobs SET due = :now + {_MAX_JOB_DELAY_SQL} WHERE due > :now + {_MAX_JOB_DELAY_SQL}",
    "UPDATE jobs SET requested_at = :now WHERE requested_at > :now",
    "UPDATE studies SET stored_at = :now WHERE has_images AND stored_at > :now",
    "UPDATE outbox SET due = :now WHERE state = 'pending' "
    "AND due > :now + iif(attempts, :retry, 0)",
)


def clamp_future_times(store: Store, settings: NodeSettings) -> None:
    """Limit each stored time to the latest that the current clock could have produced."""
    with store.atomic():
        parameters = {
            "now": time.time(),
            "quiet": settings.quiet_seconds,
            "incomplete": settings.incomplete_timeout_seconds,
            "retry": settings.longest_retry_seconds,
        }
        for statement in _CLAMP_STATEMENTS:
            store.execute(statement, parameters)
