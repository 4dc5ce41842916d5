"""Errors and notes for DCE phases whose geometry was planned again."""

from collections.abc import Sequence

import numpy as np

from pipelines.dicom.geometry import FrameStack
from pipelines.dicom.series import format_series_names
from pipelines.errors import NotAssessedError
from pipelines.imaging.volume import compute_max_displacement_mm, get_grid_center
from pipelines.study.protocols import MAX_SHIFT_MM

# A smaller shift changes no more than the outermost slice.
_MIN_REPORTED_SHIFT_MM = 5


def check_replanned_phases(
    replanned_stacks: Sequence[FrameStack],
    phases: Sequence[FrameStack],
    *,
    is_pre_contrast_confirmed: bool,
) -> None:
    """Raise `NotAssessedError` if one of `replanned_stacks` is a phase that `phases` require."""
    first_key, last_key = phases[0].series.sort_key, phases[-1].series.sort_key
    for stack in reversed(replanned_stacks):
        if stack.series.sort_key < first_key:
            if is_pre_contrast_confirmed:
                continue
            role = "pre-contrast"
        elif stack.series.sort_key < last_key or len(phases) < 2:
            role = "post-contrast"
        else:
            continue
        raise NotAssessedError(
            f"The {role} {stack.series.display_name} {_describe_difference(stack, phases[0])} "
            f"{format_series_names([phase.series for phase in phases])}. The phases of a DCE need "
            f"one matrix and orientation, and positions within {MAX_SHIFT_MM} mm."
        )


def format_shift_notes(
    phases: Sequence[FrameStack], early_stack: FrameStack, replanned_stacks: Sequence[FrameStack]
) -> list[str]:
    """Return a note for each resampled phase, and each later series that could not be used."""
    notes = [
        f"DCE phase {index} ({phase.series.display_name}) was planned {shift_mm:.0f} mm from the "
        "early phase and was resampled; enhancement is unreliable at the edge that it omits."
        for index, phase in enumerate(phases)
        if (shift_mm := compute_max_displacement_mm(phase.grid, early_stack.grid))
        > _MIN_REPORTED_SHIFT_MM
    ]
    return notes + [
        f"The later {stack.series.display_name} was left out: it "
        f"{_describe_difference(stack, early_stack)} the DCE."
        for stack in replanned_stacks
        if stack.series.sort_key > phases[-1].series.sort_key
    ]


def _describe_difference(stack: FrameStack, reference_stack: FrameStack) -> str:
    offset_mm = np.linalg.norm(get_grid_center(stack.grid) - get_grid_center(reference_stack.grid))
    if offset_mm > MAX_SHIFT_MM:
        return f"was planned {offset_mm:.0f} mm from"
    return "has another matrix or orientation than"
