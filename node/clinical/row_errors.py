"""Reporting of a table's errors by line number."""

from collections import defaultdict
from collections.abc import Iterable

from models.errors import ClinicalError
from models.formatting import format_truncated_list
from models.tables import RawTable

MAX_REPORTED_ERRORS = 500
MAX_REPORTED_LINES = 50


class RowErrorCollector:
    """Collect every error in a table, so that all are reported at once."""

    def __init__(self, table: RawTable) -> None:
        self._table = table
        self._rows_by_message: dict[str, set[int]] = defaultdict(set)

    def add_error(self, rows: Iterable[int], message: str) -> None:
        self._rows_by_message[message].update(rows)

    def raise_if_errors(self) -> None:
        if not self._rows_by_message:
            return
        sorted_errors = sorted(self._rows_by_message.items(), key=lambda item: min(item[1]))
        lines = [
            f"{self._format_line_numbers(rows)}: {message}"
            for message, rows in sorted_errors[:MAX_REPORTED_ERRORS]
        ]
        if len(sorted_errors) > MAX_REPORTED_ERRORS:
            lines.append(f"and {len(sorted_errors) - MAX_REPORTED_ERRORS} more errors")
        heading = f"{self._table.path} has errors, so no row was used:"
        raise ClinicalError("\n  ".join((heading, *lines)))

    def _format_line_numbers(self, rows: set[int]) -> str:
        labels = [f"line {self._table.line_numbers[row]}" for row in sorted(rows)]
        return format_truncated_list(labels, MAX_REPORTED_LINES)
