"""Progress display for batch runs."""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console


class ProgressReporter:
    """Shows a progress bar on a terminal, and otherwise prints one line per percent."""

    def __init__(self, display: progress.Progress) -> None:
        self._display = display

    def advance(self, count: int) -> None:
        (progress_task,) = self._display.tasks
        self._display.advance(progress_task.id, count)
        is_due = (
            self._display.disable
            and progress_task.total
            and progress_task.completed % (progress_task.total // 100 + 1) == 0
        )
        if is_due and (remaining_seconds := progress_task.time_remaining):
            remaining_text = f"about {math.ceil(remaining_seconds / 60)} min remaining"
            print(
                f"{progress_task.completed:.0f} of {progress_task.total:.0f} studies, "
                f"{remaining_text}",
                file=sys.stderr,
            )


@contextmanager
def show_progress(title: str, total: int | None = None) -> Iterator[ProgressReporter]:
    console = Console(stderr=True)
    remaining_columns = (progress.TimeRemainingColumn(), "remaining") if total else ()
    with progress.Progress(
        title,
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        *remaining_columns,
        console=console,
        transient=True,
        disable=not console.is_terminal,
        speed_estimate_period=600,
    ) as display:
        display.add_task(title, total=total)
        yield ProgressReporter(display)
