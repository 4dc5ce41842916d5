"""Formatting of untrusted text and image references for terminals and reports."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pipelines.findings import ReferenceVolume


def replace_control_characters(text: str) -> str:
    """Replace non-printable characters in `text` with spaces.

    They could inject terminal escape sequences or corrupt a report.
    """
    return "".join(character if character.isprintable() else " " for character in text)


def format_series_name(series_number: int | None, series_uid: str) -> str:
    """Name a series by `series_number`, or by `series_uid` if Series Number is empty."""
    return f"series {series_uid if series_number is None else series_number}"


def format_image_range(reference: ReferenceVolume, slice_indices: Sequence[int]) -> str:
    """Format `slice_indices` as a viewer numbers them: "series 5, images 83 to 100"."""
    frames = [reference.frames[index] for index in slice_indices]
    numbers_by_label = {
        "series": [reference.series_number],
        "image": [frame.instance_number for frame in frames],
        "frame": [frame.frame_number for frame in frames],
    }
    descriptions = []
    for label, numbers in numbers_by_label.items():
        if known_numbers := sorted({number for number in numbers if number is not None}):
            range_text = f"{label}s {known_numbers[0]} to {known_numbers[-1]}"
            descriptions.append(
                range_text if len(known_numbers) > 1 else f"{label} {known_numbers[0]}"
            )
    return ", ".join(descriptions) or "unnumbered images"
