"""What the workflow returns to the scheduler for a job of the live queue."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple


class JobOutcome(NamedTuple):
    # Called in the transaction that releases the job, so a crash leaves all its writes or none.
    save: Callable[[], object] = lambda: None
    state: Literal["done", "waiting", "failed"] = "done"
    # The missing input of a waiting job, or the error of a failed one.
    note: str = ""
    # When a waiting job runs again.
    due_at: float = 0
    # New files that `save` would index. Deleted if the outcome is discarded.
    new_directory: Path | None = None
