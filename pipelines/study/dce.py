"""Selection of the dynamic contrast-enhanced acquisition, or of one per breast."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pipelines.dicom.attributes import DicomAttributes
from pipelines.dicom.geometry import FrameStack, LazyVolume
from pipelines.dicom.pixels import compute_relative_rescales
from pipelines.dicom.series import format_series_names, get_sop_class_name
from pipelines.errors import NotAssessedError
from pipelines.findings import Side
from pipelines.imaging.resampling import resample_image
from pipelines.imaging.volume import (
    Volume,
    get_grid_center,
    get_outer_corners,
    get_slice_normal,
    is_same_grid,
)
from pipelines.options import AnalysisSettings
from pipelines.study import descriptions
from pipelines.study.classification import Subseries, get_image_type
from pipelines.study.model import DceAcquisition, DcePhase
from pipelines.study.phase_enhancement import ACQUISITION_TIME_KEYWORDS
from pipelines.study.phase_order import PhaseOrder, check_phase_count, is_ultrafast, order_phases
from pipelines.study.protocols import SeriesSlab, group_by_protocol, is_replanned
from pipelines.study.replanning import check_replanned_phases, format_shift_notes
from pipelines.study.selection_log import SeriesSelectionLog

_SIDES_BY_LATERALITY: dict[str, Side] = {"L": "left", "R": "right"}


def select_dce(
    subseries_list: Sequence[Subseries],
    settings: AnalysisSettings,
    selection_log: SeriesSelectionLog,
) -> list[DceAcquisition]:
    groups = sorted(group_by_protocol(subseries_list), key=_get_group_sort_key, reverse=True)
    selected_groups: list[list[SeriesSlab]] = []
    for group in groups:
        if (_is_dynamic(group) or _find_replanned_slabs(group, groups)) and (
            not selected_groups or _is_contralateral(group, selected_groups)
        ):
            selected_groups.append(group)
            continue
        reason = "no other phase repeats its protocol"
        if _count_volumes(group) > 1:
            reason = (
                "the DCE of "
                f"{format_series_names([slab.subseries.series for slab in selected_groups[0]])} "
                "is preferred"
            )
        for slab in group:
            selection_log.record_exclusion(slab.subseries, slab.error or reason, "other")
    acquisitions: list[DceAcquisition] = []
    failed_groups: list[tuple[list[SeriesSlab], str]] = []
    for group in sorted(selected_groups, key=lambda group: group[0].subseries.series.sort_key):
        try:
            acquisitions.append(
                _build_acquisition(
                    group, _find_replanned_slabs(group, groups), settings, selection_log
                )
            )
        except NotAssessedError as error:
            failed_groups.append((group, str(error)))
    for group, cause in failed_groups:
        if acquisitions and _is_post_contrast_only(group):
            series_names = format_series_names([slab.subseries.series for slab in group])
            selection_log.notes.append(f"The breast in {series_names} is not assessed. {cause}")
            for slab in group:
                selection_log.record_exclusion(
                    slab.subseries, "this breast has no pre-contrast phase", "other"
                )
            continue
        selection_log.record_error("dce", cause)
        for slab in group:
            status = slab.error or "its DCE cannot be used yet"
            selection_log.record_selection(
                slab.subseries.series, "dce", f"{slab.subseries.classification.reason}; {status}"
            )
    return acquisitions


def _find_replanned_slabs(
    group: list[SeriesSlab], groups: list[list[SeriesSlab]]
) -> list[SeriesSlab]:
    """Return the slabs of other `groups` that only their geometry separates from `group`."""
    return [
        slab
        for other_group in groups
        if other_group is not group
        for slab in other_group
        if is_replanned(slab, group[0])
    ]


def _count_volumes(group: list[SeriesSlab]) -> int:
    def count_repeats(slab: SeriesSlab) -> int:
        positions = {
            frame.attributes.get_string("ImagePositionPatient") for frame in slab.subseries.frames
        }
        return len(slab.volumes) or round(len(slab.subseries.frames) / len(positions))

    return sum(map(count_repeats, group))


def _is_dynamic(group: list[SeriesSlab]) -> bool:
    return _count_volumes(group) > 1 or group[0].is_labeled_as_phase


def _is_post_contrast_only(group: list[SeriesSlab]) -> bool:
    """Return whether `group` is final: unlike a lone pre-contrast phase, nothing follows it."""
    labels = {
        descriptions.parse_contrast_label(slab.subseries.normalized_description) for slab in group
    }
    return labels == {"post"} and not any(slab.error for slab in group)


def _get_group_sort_key(group: list[SeriesSlab]) -> tuple[float, ...]:
    """Rank `group`; a diagnostic acquisition outranks a fast, low-resolution one."""
    first_slab, volume_count = group[0], _count_volumes(group)
    voxel_count = max(
        (np.prod(frame_stack.grid.shape) for slab in group for frame_stack in slab.volumes),
        default=0,
    )
    frames_per_volume = (
        max(len(slab.subseries.frames) for slab in group) * len(group) / volume_count
    )
    return (
        any(slab.subseries.classification.is_rule_assigned for slab in group),
        volume_count > 1,
        not first_slab.is_derived_copy,
        first_slab.plane is not None
        and first_slab.location_range[1] - first_slab.location_range[0] > 15,
        # Three phases include a late phase, unless the acquisition is ultrafast.
        volume_count > 2
        and not is_ultrafast([volume for slab in group for volume in slab.volumes]),
        any(slab.is_labeled_as_phase for slab in group),
        first_slab.subseries.classification.dixon_component != "in-phase",
        float(
            voxel_count
            or frames_per_volume * np.prod(first_slab.plane.shape if first_slab.plane else 0)
        ),
        volume_count,
        first_slab.subseries.series.number or 0,
    )


def _is_contralateral(group: list[SeriesSlab], selected_groups: list[list[SeriesSlab]]) -> bool:
    candidate, selected = group[0], selected_groups[0][0]
    if (
        len(selected_groups) > 1
        or candidate.plane is None
        or selected.plane is None
        or candidate.is_derived_copy != selected.is_derived_copy
    ):
        return False
    (low, high), (other_low, other_high) = (
        _get_lateral_extent(candidate),
        _get_lateral_extent(selected),
    )
    overlap = min(high, other_high) - max(low, other_low)
    return overlap < 0.3 * min(high - low, other_high - other_low)


def _get_lateral_extent(slab: SeriesSlab) -> tuple[float, float]:
    """Return the minimum and maximum LPS x coordinate of `slab`."""
    assert slab.plane is not None
    positions = [
        frame.attributes.get_floats("ImagePositionPatient") for frame in slab.subseries.frames
    ]
    origin_x_positions = [position[0] for position in positions if position] or [0]
    edge_vectors = slab.plane.axes[0, 1:] * slab.plane.shape
    return min(origin_x_positions) + edge_vectors.clip(max=0).sum(), max(
        origin_x_positions
    ) + edge_vectors.clip(min=0).sum()


def _build_acquisition(
    group: list[SeriesSlab],
    replanned_slabs: list[SeriesSlab],
    settings: AnalysisSettings,
    selection_log: SeriesSelectionLog,
) -> DceAcquisition:
    for slab in group:
        if slab.error and not (_was_reacquired(slab, group) or _is_secondary_image(slab, group)):
            raise NotAssessedError(slab.error)
    volumes = [volume for slab in group for volume in slab.volumes]
    replanned_stacks = [slab.volumes[0] for slab in replanned_slabs]
    try:
        check_phase_count(volumes)
        phase_order = order_phases(volumes)
    except NotAssessedError:
        check_replanned_phases(replanned_stacks, volumes, is_pre_contrast_confirmed=False)
        raise
    check_replanned_phases(
        replanned_stacks,
        phase_order.phases,
        is_pre_contrast_confirmed=phase_order.is_pre_contrast_confirmed,
    )
    frame_stacks = phase_order.phases
    if len(frame_stacks) < 2:
        raise NotAssessedError(
            f"A DCE needs a phase before contrast and one after, and there is only "
            f"{frame_stacks[0].series.display_name}."
        )
    early_index, late_index = select_phase_indices(len(frame_stacks), phase_order.seconds, settings)
    _record_selection(group, phase_order, selection_log)
    seconds: Sequence[float | None] = phase_order.seconds or [None] * len(frame_stacks)
    lazy_volumes = [
        _align_to_early_phase(volume, frame_stacks[early_index]) for volume in frame_stacks
    ]
    attributes = frame_stacks[early_index].frames[0].attributes
    early_stack = frame_stacks[early_index]
    notes = [
        *_format_phase_notes(phase_order, early_index, late_index),
        *format_shift_notes(frame_stacks, early_stack, replanned_stacks),
    ]
    side = _get_declared_side(early_stack)
    leftward_offset_mm = get_grid_center(early_stack.grid)[0]
    has_side_conflict = side and leftward_offset_mm * (1 if side == "left" else -1) <= -30
    if has_side_conflict:
        notes.append(
            f"The headers name the {side} breast, but place it on the other side. Check the "
            "patient position and the laterality: left and right may be exchanged."
        )
    return DceAcquisition(
        phases=tuple(map(DcePhase, lazy_volumes, seconds, strict=True)),
        early_index=early_index,
        late_index=late_index,
        side=None if has_side_conflict else side,
        notes=tuple(notes),
        repetition_time_ms=attributes.get_float("RepetitionTime") or None,
        flip_angle_degrees=attributes.get_float("FlipAngle") or None,
        field_strength_tesla=read_field_strength_tesla(attributes),
    )


def read_field_strength_tesla(attributes: DicomAttributes) -> float | None:
    field_strength = attributes.get_float("MagneticFieldStrength") or None
    # Older GE scanners write gauss.
    return field_strength / 10_000 if field_strength and field_strength > 100 else field_strength


def _was_reacquired(slab: SeriesSlab, group: list[SeriesSlab]) -> bool:
    """Return whether `slab` is an aborted phase that was reacquired with the same description."""
    if len({other_slab.subseries.normalized_description for other_slab in group}) == 1:
        return False
    has_phase_label = (
        descriptions.parse_contrast_label(slab.subseries.normalized_description) == "pre"
    )
    has_phase_label = (
        has_phase_label
        or descriptions.parse_phase_number(slab.subseries.normalized_description) is not None
    )
    later_slabs = group[group.index(slab) + 1 :]
    return has_phase_label and any(
        other_slab.volumes
        and other_slab.subseries.normalized_description == slab.subseries.normalized_description
        for other_slab in later_slabs
    )


def _is_secondary_image(slab: SeriesSlab, group: list[SeriesSlab]) -> bool:
    """Return whether `slab` is a workstation-derived image, such as a curve or key image."""

    def is_secondary(candidate: SeriesSlab) -> bool:
        frame_type = get_image_type(candidate.subseries.attributes)
        return "SECONDARY" in frame_type or "Secondary Capture" in get_sop_class_name(
            candidate.subseries.attributes
        )

    valid_slabs = [other_slab for other_slab in group if other_slab.volumes]
    return is_secondary(slab) and bool(valid_slabs) and not any(map(is_secondary, valid_slabs))


def select_phase_indices(
    phase_count: int, seconds: Sequence[float] | None, settings: AnalysisSettings
) -> tuple[int, int | None]:
    """Return the indices of the early phase and of the late phase, if there is one."""
    last_index = phase_count - 1
    if seconds is None:
        return 1, last_index if last_index > 1 else None
    early_index = min(
        range(1, last_index + 1), key=lambda index: abs(seconds[index] - settings.early_seconds)
    )
    later_indices = range(early_index + 1, last_index + 1)
    return early_index, min(
        later_indices, key=lambda index: abs(seconds[index] - settings.late_seconds), default=None
    )


def _align_to_early_phase(frame_stack: FrameStack, early_stack: FrameStack) -> LazyVolume:
    lazy_volume = frame_stack.to_lazy_volume(
        compute_relative_rescales(frame_stack.frames, early_stack.frames[0])
    )
    if is_same_grid(frame_stack.grid, early_stack.grid):
        return replace(
            lazy_volume,
            grid=early_stack.grid,
            load=lambda: Volume(lazy_volume.load().array, early_stack.grid),
        )
    return replace(
        lazy_volume,
        grid=early_stack.grid,
        load=lambda: resample_image(lazy_volume.load(), early_stack.grid),
    )


def _get_declared_side(volume: FrameStack) -> Side | None:
    """Return the side that the headers name, unless `volume` is bilateral."""
    x_positions = get_outer_corners(volume.grid)[:, 0]
    if np.ptp(x_positions) > 240 or (
        abs(get_slice_normal(volume.grid)[0]) < 0.7 and np.ptp(x_positions) > 200
    ):
        return None
    attributes = volume.frames[0].attributes
    laterality_codes = (
        attributes.get_string(keyword)
        for keyword in ("ImageLaterality", "FrameLaterality", "Laterality")
    )
    side = next(
        (_SIDES_BY_LATERALITY[code] for code in laterality_codes if code in _SIDES_BY_LATERALITY),
        None,
    )
    side = side or descriptions.parse_laterality(volume.series.description)
    return side or descriptions.parse_laterality(attributes.get_string("ReceiveCoilName"))


def _record_selection(
    group: list[SeriesSlab], phase_order: PhaseOrder, selection_log: SeriesSelectionLog
) -> None:
    for slab in group:
        phase_indices = [
            index for index, phase in enumerate(phase_order.phases) if phase in slab.volumes
        ]
        if not phase_indices:
            reason = slab.error or phase_order.exclusions.get(slab.volumes[0], "a repeated phase")
            selection_log.record_exclusion(slab.subseries, reason, "other")
            continue
        phase_label = (
            f"phases {phase_indices[0]} to {phase_indices[-1]}"
            if phase_indices[1:]
            else f"phase {phase_indices[0]}"
        )
        phase_label = "pre-contrast" if phase_indices == [0] else phase_label
        selection_log.record_selection(
            slab.subseries.series,
            "dce",
            f"{phase_label}, by {phase_order.criterion}; {slab.subseries.classification.reason}",
        )


def _format_phase_notes(
    phase_order: PhaseOrder, early_index: int, late_index: int | None
) -> tuple[str, ...]:
    def format_phase(index: int) -> str:
        time_text = (
            f", about {phase_order.seconds[index]:.0f} s after contrast"
            if phase_order.seconds
            else ""
        )
        return f"phase {index} ({phase_order.phases[index].series.display_name}{time_text})"

    post_contrast_count = len(phase_order.phases) - 1
    phases_note = (
        f"DCE phases used: pre-contrast ({phase_order.phases[0].series.display_name}), early "
        f"{format_phase(early_index)}"
    )
    phases_note += (
        "; no late phase." if late_index is None else f", late {format_phase(late_index)}."
    )
    order_note = f"Post-contrast phases: {post_contrast_count}, ordered by {phase_order.criterion}."
    if phase_order.seconds is None:
        header_times = {
            phase.frames[0].attributes.get_time_seconds(*ACQUISITION_TIME_KEYWORDS)
            for phase in phase_order.phases
        }
        cause = "implausible" if len(header_times - {None}) > 1 else "unknown"
        order_note += f" Their times are {cause}, so they were chosen by order."
    return phases_note, order_note
