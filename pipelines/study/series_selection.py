"""Selection of the T2, ADC and PET volumes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pipelines.dicom.geometry import (
    FrameStack,
    LazyVolume,
    build_frame_stack,
    check_image_count,
    split_slabs,
)
from pipelines.dicom.pixels import get_real_world_rescale, get_rescale, multiply_rescale
from pipelines.dicom.series import format_series_names, normalize_text
from pipelines.errors import NotAssessedError
from pipelines.imaging.volume import (
    Grid,
    are_grids_disjoint,
    get_grid_center,
    get_slice_normal,
    is_same_grid,
)
from pipelines.study import descriptions
from pipelines.study.classification import Subseries, get_echo_time, is_inversion_recovery
from pipelines.study.diffusion import (
    DwiVolume,
    build_dwi_volumes,
    create_scanner_adc,
    fit_adc,
    format_b_values,
)
from pipelines.study.protocols import split_echoes
from pipelines.study.selection_log import SeriesSelectionLog
from pipelines.study.suv import compute_suv_factor

_TARGET_T2_ECHO_MS = 100


@dataclass(frozen=True, eq=False)
class VolumeCandidate:
    """A valid volume and its source subseries."""

    subseries_list: Sequence[Subseries]
    volume: LazyVolume
    note: str = ""


def rank_t2_candidates(
    subseries_list: Sequence[Subseries],
    dce_volumes: Sequence[LazyVolume],
    selection_log: SeriesSelectionLog,
) -> list[VolumeCandidate]:
    def get_sort_key(candidate: VolumeCandidate) -> tuple[float, ...]:
        subseries, grid = candidate.subseries_list[0], candidate.volume.grid
        parallel_flags = [
            abs(get_slice_normal(grid) @ get_slice_normal(other_volume.grid)) > 0.8
            for other_volume in dce_volumes
        ]
        return (
            *_get_base_sort_key(candidate, dce_volumes),
            any(parallel_flags) if dce_volumes else is_axial(candidate.volume),
            not is_inversion_recovery(subseries),
            subseries.classification.dixon_component != "in-phase",
            # Rounded, so that a repeat of a sequence ties here and wins on series number.
            -round(float(np.log2(grid.voxel_volume_ml)) * 2),
            subseries.series.number or 0,
        )

    return sorted(
        _iter_valid_candidates(subseries_list, FrameStack.to_lazy_volume, selection_log),
        key=get_sort_key,
        reverse=True,
    )


def rank_adc_candidates(
    adc_subseries: Sequence[Subseries],
    dwi_subseries: Sequence[Subseries],
    dce_volumes: Sequence[LazyVolume],
    selection_log: SeriesSelectionLog,
) -> list[VolumeCandidate]:
    """Return ADC candidates in order of preference: scanner maps before fitted maps."""

    def get_sort_key(candidate: VolumeCandidate) -> tuple[float, ...]:
        subseries = candidate.subseries_list[0]
        return (
            *_get_base_sort_key(candidate, dce_volumes),
            subseries.classification.role == "adc",
            subseries.series.number or 0,
        )

    candidates = [
        *_iter_valid_candidates(adc_subseries, create_scanner_adc, selection_log),
        *_iter_fitted_adc_candidates(dwi_subseries, selection_log),
    ]
    return sorted(candidates, key=get_sort_key, reverse=True)


def rank_pet_candidates(
    subseries_list: Sequence[Subseries],
    dce_volumes: Sequence[LazyVolume],
    selection_log: SeriesSelectionLog,
) -> list[VolumeCandidate]:
    """Return PET candidates, preferring a breast bed position to a whole-body scan."""

    def get_sort_key(candidate: VolumeCandidate) -> tuple[float, ...]:
        grid = candidate.volume.grid
        length = round(grid.shape[0] * grid.spacing[0] / 100)
        return (
            *_get_base_sort_key(candidate, dce_volumes),
            -length,
            candidate.subseries_list[0].series.number or 0,
        )

    return sorted(
        _iter_valid_candidates(subseries_list, create_suv_volume, selection_log),
        key=get_sort_key,
        reverse=True,
    )


def select_volumes(
    candidates: Sequence[VolumeCandidate],
    dce_volumes: Sequence[LazyVolume],
    segmented_volumes: Sequence[LazyVolume],
    selection_log: SeriesSelectionLog,
    max_count: int = 2,
) -> tuple[LazyVolume, ...]:
    """Select the best candidate, a contralateral one, and any in `segmented_volumes`."""
    selected: list[LazyVolume] = []
    for candidate in candidates:
        grid = candidate.volume.grid
        is_adjacent = len(selected) < max_count and all(
            _are_laterally_adjacent(grid, other_volume.grid) for other_volume in selected
        )
        is_disjoint = _is_disjoint_from_dce(candidate.volume, dce_volumes)
        is_selected = (is_adjacent and not is_disjoint) or candidate.volume in segmented_volumes
        if is_selected:
            selected.append(candidate.volume)
        for subseries in candidate.subseries_list:
            if is_selected:
                reason = "; ".join(filter(None, [subseries.classification.reason, candidate.note]))
                selection_log.record_selection(
                    subseries.series, subseries.classification.role, reason
                )
            elif is_disjoint:
                selection_log.record_exclusion(
                    subseries, "it covers another part of the body than the DCE"
                )
            else:
                selection_log.record_exclusion(
                    subseries, f"{candidates[0].subseries_list[0].series.display_name} is preferred"
                )
        if is_selected and candidate.note:
            selection_log.notes.append(f"The {candidate.note}.")
    return tuple(selected)


def create_suv_volume(frame_stack: FrameStack) -> LazyVolume:
    headers = [frame.attributes for frame in frame_stack.frames]
    try:
        factors = list(map(compute_suv_factor, headers))
    except NotAssessedError as error:
        raise NotAssessedError(
            f"There is no SUV for {frame_stack.series.display_name}: {error}."
        ) from None
    get_frame_rescale = get_rescale if "Units" in headers[0] else get_real_world_rescale
    return frame_stack.to_lazy_volume(
        [
            multiply_rescale(get_frame_rescale(attributes), factor)
            for attributes, factor in zip(headers, factors, strict=True)
        ]
    )


def is_axial(lazy_volume: LazyVolume) -> bool:
    """Return whether `lazy_volume` is axial or oblique-axial.

    An oblique-axial plane through the low rectum can be nearly coronal.
    """
    normal_x, _, normal_z = np.abs(get_slice_normal(lazy_volume.grid))
    description_match = descriptions.AXIAL_PATTERN.search(
        normalize_text(lazy_volume.reference.description)
    )
    return bool(normal_z >= 0.64 or (description_match and normal_x < 0.7))


def _are_laterally_adjacent(first: Grid, second: Grid) -> bool:
    offset = np.abs(get_grid_center(first) - get_grid_center(second))
    return are_grids_disjoint(first, second) and offset[0] > offset[1:].max()


def _is_disjoint_from_dce(lazy_volume: LazyVolume, dce_volumes: Sequence[LazyVolume]) -> bool:
    """Compare positions; they are comparable only within one frame of reference."""
    frame_of_reference_uid = lazy_volume.reference.frame_of_reference_uid
    return bool(dce_volumes) and all(
        frame_of_reference_uid == other_volume.reference.frame_of_reference_uid
        and are_grids_disjoint(lazy_volume.grid, other_volume.grid)
        for other_volume in dce_volumes
    )


def _get_base_sort_key(
    candidate: VolumeCandidate, dce_volumes: Sequence[LazyVolume]
) -> tuple[float, ...]:
    subseries = candidate.subseries_list[0]
    overlaps_dce = any(
        not are_grids_disjoint(candidate.volume.grid, other_volume.grid)
        for other_volume in dce_volumes
    )
    return (
        subseries.classification.is_rule_assigned,
        overlaps_dce,
        not descriptions.DERIVED_COPY_PATTERN.search(subseries.normalized_description),
    )


def _iter_valid_candidates(
    subseries_list: Sequence[Subseries],
    create_volume: Callable[[FrameStack], LazyVolume],
    selection_log: SeriesSelectionLog,
) -> Iterator[VolumeCandidate]:
    for subseries in subseries_list:
        for slab in split_slabs(subseries.series, subseries.frames):
            frames = min(
                split_echoes(slab),
                key=lambda echo: abs((get_echo_time(echo[0].attributes) or 0) - _TARGET_T2_ECHO_MS),
            )
            try:
                frame_stack = build_frame_stack(subseries.series, frames)
                check_image_count(frame_stack)
                yield VolumeCandidate([subseries], create_volume(frame_stack))
            except NotAssessedError as error:
                _record_rejection(subseries, error, selection_log)


def _iter_fitted_adc_candidates(
    subseries_list: Sequence[Subseries], selection_log: SeriesSelectionLog
) -> Iterator[VolumeCandidate]:
    """Fit each multi-b-value series separately; merge single-b-value series by grid."""
    groups: list[tuple[bool, list[Subseries], list[DwiVolume]]] = []
    for subseries in subseries_list:
        try:
            volumes = build_dwi_volumes(subseries)
        except NotAssessedError as error:
            _record_rejection(subseries, error, selection_log)
            continue
        has_single_b_value = len({volume.b_value for volume in volumes}) == 1
        for volume in volumes:
            for is_mergeable, members, group_volumes in groups:
                is_compatible = (has_single_b_value and is_mergeable) or subseries in members
                if is_compatible and _is_same_acquisition(
                    group_volumes[0].frame_stack, volume.frame_stack
                ):
                    members += [] if subseries in members else [subseries]
                    group_volumes.append(volume)
                    break
            else:
                groups.append((has_single_b_value, [subseries], [volume]))
    for _, members, group_volumes in groups:
        try:
            lazy_volume = fit_adc(sorted(group_volumes, key=lambda volume: volume.b_value))
        except NotAssessedError as error:
            for subseries in members:
                _record_rejection(subseries, error, selection_log)
            continue
        series_names = format_series_names([subseries.series for subseries in members])
        b_values_text = format_b_values([volume.b_value for volume in group_volumes])
        yield VolumeCandidate(
            members, lazy_volume, f"ADC is fitted to {series_names} at {b_values_text} s/mm²"
        )


def _is_same_acquisition(first_stack: FrameStack, second_stack: FrameStack) -> bool:
    """Compare grid and echo time; a different echo time would bias the fitted ADC."""
    first_echo_time, second_echo_time = (
        get_echo_time(frame_stack.frames[0].attributes) or 0
        for frame_stack in (first_stack, second_stack)
    )
    return (
        is_same_grid(first_stack.grid, second_stack.grid)
        and abs(first_echo_time - second_echo_time) < 1
    )


def _record_rejection(
    subseries: Subseries, error: NotAssessedError, selection_log: SeriesSelectionLog
) -> None:
    selection_log.record_exclusion(subseries, str(error))
    selection_log.record_error(subseries.classification.role, str(error))
