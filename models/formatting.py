"""Formatting of lists for messages and model cards."""

from collections.abc import Sequence


def format_truncated_list(items: Sequence[str], max_count: int) -> str:
    """Join the first `max_count` of `items`, and append the number of those omitted."""
    omitted_count = len(items) - max_count
    return ", ".join(items[:max_count]) + (
        f" and {omitted_count} more" if omitted_count > 0 else ""
    )
