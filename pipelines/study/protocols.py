"""Grouping of T1-weighted series by acquisition protocol."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from pipelines.dicom.geometry import (
    FrameStack,
    ImagePlane,
    build_frame_stacks,
    check_image_count,
    format_position,
    get_image_plane,
    get_image_positions,
    is_same_plane,
    split_slabs,
)
from pipelines.dicom.instances import Frame
from pipelines.errors import NotAssessedError
from pipelines.imaging.volume import (
    Grid,
    are_grids_disjoint,
    compute_max_displacement_mm,
    get_slice_normal,
)
from pipelines.study import descriptions
from pipelines.study.classification import Subseries, get_echo_time, get_image_type
from pipelines.study.phase_order import TEMPORAL_POSITION_KEYWORDS, sort_frames_by_time

# Maximum displacement of a repositioned phase, which is resampled onto the common grid.
MAX_SHIFT_MM = 10
_FAT_SATURATION_OPTIONS = {"FS", "SFS", "WE", "FAT", "SPAIR", "SPIR"}


@dataclass(eq=False)
class SeriesSlab:
    """One slab of one series, with its volumes or the error that prevented building them."""

    subseries: Subseries
    volumes: list[FrameStack] = field(default_factory=list)
    error: str | None = None
    plane: ImagePlane | None = None
    # The minimum and maximum position along the plane normal.
    location_range: tuple[float, float] = (0, 0)

    @property
    def is_derived_copy(self) -> bool:
        return bool(
            descriptions.DERIVED_COPY_PATTERN.search(self.subseries.normalized_description)
        ) or "MOCO" in get_image_type(self.subseries.attributes)

    @property
    def is_labeled_as_phase(self) -> bool:
        text, declared_count = (
            self.subseries.normalized_description,
            self.subseries.attributes.get_int("NumberOfTemporalPositions") or 0,
        )
        label_match = descriptions.DYNAMIC_PATTERN.search(
            text
        ) or descriptions.parse_contrast_label(text)
        return bool(
            self.subseries.classification.is_rule_assigned or label_match or declared_count > 1
        )


def group_by_protocol(subseries_list: Sequence[Subseries]) -> list[list[SeriesSlab]]:
    groups: list[list[SeriesSlab]] = []
    for subseries in subseries_list:
        for slab_frames in split_slabs(subseries.series, subseries.frames):
            series_slab = _build_slab(replace(subseries, frames=get_first_echo(slab_frames)))
            group = next(
                (group for group in groups if _is_same_protocol(group[0], series_slab)), None
            )
            if group is None:
                groups.append([series_slab])
            else:
                group.append(series_slab)
    return [subgroup for group in groups for subgroup in _group_by_grid(group)]


def get_first_echo(frames: Sequence[Frame]) -> Sequence[Frame]:
    return next(iter(split_echoes(frames)), frames)


def split_echoes(frames: Sequence[Frame]) -> list[Sequence[Frame]]:
    """Split `frames` by ascending echo time, only if all echoes have equal frame counts."""
    frames_by_echo_time: dict[float, list[Frame]] = {}
    for frame in frames:
        frames_by_echo_time.setdefault(round(get_echo_time(frame.attributes) or 0, 1), []).append(
            frame
        )
    echo_times = sorted(frames_by_echo_time)
    positions = {frame.attributes.get_string("ImagePositionPatient") for frame in frames}
    if len(echo_times) < 2 or np.diff(echo_times).min() < 0.6 or len(positions) == len(frames):
        return [frames]
    if len({len(group) for group in frames_by_echo_time.values()}) > 1:
        return [frames]
    return [frames_by_echo_time[time] for time in echo_times]


def _build_slab(subseries: Subseries) -> SeriesSlab:
    slab = SeriesSlab(subseries)
    try:
        # Use the most common frame geometry, so that a corrupt series is still grouped with its
        # protocol.
        frames_by_geometry: dict[tuple[str, ...], list[Frame]] = {}
        for frame in subseries.frames:
            keywords = ("ImageOrientationPatient", "PixelSpacing", "Rows")
            frames_by_geometry.setdefault(
                tuple(map(frame.attributes.get_string, keywords)), []
            ).append(frame)
        consistent_frames = max(frames_by_geometry.values(), key=len)
        slab.plane = get_image_plane(subseries.series, consistent_frames[:1])
        consistent_frames = (
            consistent_frames if len(frames_by_geometry) < 4 else list(subseries.frames)
        )
        positioned_frames = [
            frame
            for frame in consistent_frames
            if frame.attributes.get_floats("ImagePositionPatient")
        ]
        slice_locations = (
            get_image_positions(subseries.series, positioned_frames or consistent_frames)
            @ slab.plane.normal
        )
        slab.location_range = float(slice_locations.min()), float(slice_locations.max())
    except NotAssessedError:
        slab.plane = None
    try:
        volumes = build_frame_stacks(subseries.series, sort_frames_by_time(subseries.frames))
        check_image_count(volumes[0])
        for volume in volumes:
            _check_temporal_positions(volume)
        slab.volumes = volumes
    except NotAssessedError as error:
        slab.error = str(error)
    return slab


def _check_temporal_positions(volume: FrameStack) -> None:
    """Check that all frames of `volume` belong to one phase; equal counts do not ensure it."""
    temporal_positions = [
        frame.attributes.get_float(*TEMPORAL_POSITION_KEYWORDS) for frame in volume.frames
    ]
    # Some converters assign each slice a unique value, which does not identify a phase.
    if 1 < len(set(temporal_positions)) < len(temporal_positions):
        mismatch_index = next(
            index
            for index, temporal_position in enumerate(temporal_positions)
            if temporal_position != temporal_positions[0]
        )
        raise NotAssessedError(
            f"Slices are missing from {volume.series.display_name}: the phases at "
            f"{format_position(volume.grid.to_lps([mismatch_index, 0, 0]))} are not those of its "
            "first slice."
        )


def is_replanned(slab: SeriesSlab, reference_slab: SeriesSlab) -> bool:
    """Return whether `slab` repeats the sequence of `reference_slab` on a similar grid."""
    if not (slab.volumes and reference_slab.volumes and _is_same_sequence(slab, reference_slab)):
        return False
    grid, reference_grid = slab.volumes[0].grid, reference_slab.volumes[0].grid
    return bool(
        abs(get_slice_normal(grid) @ get_slice_normal(reference_grid)) > 0.9
        and np.allclose(grid.spacing, reference_grid.spacing, rtol=0.3)
        and not are_grids_disjoint(grid, reference_grid)
    )


def _is_same_protocol(first_slab: SeriesSlab, second_slab: SeriesSlab) -> bool:
    if first_slab.plane and second_slab.plane:
        overlap = min(first_slab.location_range[1], second_slab.location_range[1]) - max(
            first_slab.location_range[0], second_slab.location_range[0]
        )
        min_extent = min(
            slab.location_range[1] - slab.location_range[0] for slab in (first_slab, second_slab)
        )
        if not is_same_plane(first_slab.plane, second_slab.plane) or overlap < min_extent / 2 - 0.1:
            return False
    return _is_same_sequence(first_slab, second_slab)


def _is_same_sequence(first_slab: SeriesSlab, second_slab: SeriesSlab) -> bool:
    # Fat and opposed-phase images are already excluded, and a trailing "W" may mean "with
    # contrast".
    reconstructions = {
        (slab.subseries.classification.dixon_component == "in-phase", slab.is_derived_copy)
        for slab in (first_slab, second_slab)
    }
    if len(reconstructions) > 1:
        return False
    if (
        first_slab.subseries.classification.is_rule_assigned
        and second_slab.subseries.classification.is_rule_assigned
    ):
        return True
    first_attributes, second_attributes = (
        first_slab.subseries.attributes,
        second_slab.subseries.attributes,
    )
    comparisons = [
        (
            first_attributes.get_float("RepetitionTime"),
            second_attributes.get_float("RepetitionTime"),
            0.1,
        ),
        (get_echo_time(first_attributes), get_echo_time(second_attributes), 0.15),
        (first_attributes.get_float("FlipAngle"), second_attributes.get_float("FlipAngle"), 0.05),
        (
            first_attributes.get_float("SliceThickness"),
            second_attributes.get_float("SliceThickness"),
            0.02,
        ),
    ]
    if any(
        first_value
        and second_value
        and abs(first_value - second_value) > tolerance * max(first_value, second_value)
        for first_value, second_value, tolerance in comparisons
    ):
        return False
    return _is_fat_saturated(first_slab.subseries) == _is_fat_saturated(second_slab.subseries)


def _is_fat_saturated(subseries: Subseries) -> bool:
    """Detect fat saturation. Siemens leaves Scan Options empty when there is none."""
    scan_options = {
        *subseries.attributes.get_strings("ScanOptions"),
        *subseries.attributes.get_strings("SpectrallySelectedSuppression"),
    }
    return bool(
        scan_options & _FAT_SATURATION_OPTIONS
    ) and not descriptions.NO_FAT_SAT_PATTERN.search(subseries.normalized_description)


def _group_by_grid(group: list[SeriesSlab]) -> list[list[SeriesSlab]]:
    """Split `group` by grid; a slab with a subset of another's slices is marked incomplete."""
    valid_slabs = [slab for slab in group if slab.volumes]
    subgroups: list[list[SeriesSlab]] = []
    for slab in sorted(valid_slabs, key=lambda slab: -slab.volumes[0].grid.shape[0]):
        grid = slab.volumes[0].grid
        for subgroup in subgroups:
            largest_stack = subgroup[0].volumes[0]
            if _is_subgrid(grid, largest_stack.grid):
                slab.volumes = []
                slab.error = (
                    f"Slices are missing from {slab.subseries.series.display_name}: it has "
                    f"{grid.shape[0]}, from {format_position(grid.to_lps([0, 0, 0]))} to "
                    f"{format_position(grid.to_lps([grid.shape[0] - 1, 0, 0]))}, where "
                    f"{largest_stack.series.display_name} has {largest_stack.grid.shape[0]}."
                )
            if slab.error or compute_max_displacement_mm(grid, largest_stack.grid) <= MAX_SHIFT_MM:
                subgroup.append(slab)
                break
        else:
            subgroups.append([slab])
    subgroups = subgroups or [[]]
    max(subgroups, key=len).extend(slab for slab in group if slab not in valid_slabs)
    return [sorted(slabs, key=lambda slab: slab.subseries.series.sort_key) for slabs in subgroups]


def _is_subgrid(subgrid: Grid, grid: Grid) -> bool:
    end_indices = grid.to_index(subgrid.to_lps([[0, 0, 0], [subgrid.shape[0] - 1, 0, 0]]))
    is_aligned = np.allclose(end_indices, np.rint(end_indices) * [1, 0, 0], atol=0.25)
    is_inside = end_indices[0, 0] > -0.5 and end_indices[1, 0] < grid.shape[0] - 0.5
    return subgrid.shape[0] < grid.shape[0] and is_aligned and is_inside
