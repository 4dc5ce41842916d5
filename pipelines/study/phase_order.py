"""Ordering, timing and completeness of DCE phases, and pre-contrast phase detection."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import dropwhile, pairwise, takewhile
from typing import Any

from pipelines.dicom.attributes import SECONDS_PER_DAY, DicomAttributes
from pipelines.dicom.geometry import FrameStack
from pipelines.dicom.instances import Frame
from pipelines.dicom.series import format_series_names, normalize_text
from pipelines.errors import NotAssessedError
from pipelines.study.descriptions import parse_contrast_label, parse_phase_number
from pipelines.study.phase_enhancement import (
    ACQUISITION_TIME_KEYWORDS,
    EnhancementProfile,
    equalize_sample_gains,
    find_duplicates,
    find_subtractions,
    read_phase_sample,
)

TEMPORAL_POSITION_KEYWORDS = ("TemporalPositionIdentifier", "TemporalPositionIndex")
# A longer interval between phases contains a pause.
_MAX_PHASE_SECONDS = 400
_MIN_ULTRAFAST_PHASES = 8
_MAX_ULTRAFAST_SECONDS = 100
# Only an ultrafast acquisition is shorter.
_MIN_ACQUISITION_SECONDS = 60
# A longer Acquisition Duration is not in seconds.
_MAX_DECLARED_SECONDS = 3600

PhaseStartTimes = dict[FrameStack, float]


@dataclass(frozen=True)
class PhaseOrder:
    # Index 0 is pre-contrast.
    phases: list[FrameStack]
    seconds: list[float] | None
    # The ordering criterion; it follows "ordered by" in the report.
    criterion: str
    exclusions: dict[FrameStack, str]
    # Whether its description or the arrival of contrast shows that phase 0 is pre-contrast.
    is_pre_contrast_confirmed: bool


def sort_frames_by_time(frames: Sequence[Frame]) -> list[Frame]:
    """Sort `frames` so that frames at the same position are in acquisition order."""
    acquisition_times = _unwrap_midnight(
        [frame.attributes.get_time_seconds(*ACQUISITION_TIME_KEYWORDS) or 0 for frame in frames]
    )
    content_times = _unwrap_midnight(
        [frame.attributes.get_time_seconds("ContentTime") or 0 for frame in frames]
    )
    sort_keys = [
        (
            frame.attributes.get_float(*TEMPORAL_POSITION_KEYWORDS) or 0,
            acquisition_times[index],
            frame.attributes.get_float("TriggerTime", "TemporalPositionTimeOffset") or 0,
            frame.attributes.get_float("AcquisitionNumber") or 0,
            content_times[index],
        )
        for index, frame in enumerate(frames)
    ]
    return [frames[index] for index in sorted(range(len(frames)), key=sort_keys.__getitem__)]


def order_phases(volumes: Sequence[FrameStack]) -> PhaseOrder:
    """Order the `volumes` of one protocol, given sorted by series and instance number."""
    samples = {volume: read_phase_sample(volume, volumes[0]) for volume in volumes}
    duplicates, samples = find_duplicates(samples), equalize_sample_gains(samples)
    exclusions = find_subtractions(samples) | duplicates
    exclusions |= _find_duplicate_reconstructions(
        [volume for volume in volumes if volume not in exclusions]
    )
    volumes = [volume for volume in volumes if volume not in exclusions]
    criterion, start_times, phases = _order_by_headers(volumes)
    enhancement = EnhancementProfile({volume: samples[volume] for volume in phases})
    pre_contrast = _find_pre_contrast_phase(phases, enhancement)
    earlier_phases, later_phases = (
        phases[: phases.index(pre_contrast)],
        phases[phases.index(pre_contrast) + 1 :],
    )
    enhanced_phases = [volume for volume in earlier_phases if enhancement.has_contrast(volume)]
    if enhanced_phases and not (later_phases and start_times):
        if start_times and criterion != "content time":
            raise NotAssessedError(
                f"The times of {format_series_names([volume.series for volume in phases])} put the "
                "pre-contrast phase last, after phases that show contrast."
            )
        later_phases = enhancement.order_by_extent(enhanced_phases + later_phases)
        earlier_phases = [volume for volume in earlier_phases if volume not in enhanced_phases]
        criterion, start_times = "their enhancement, as the headers do not tell", None
    elif (
        earlier_phases
        and not start_times
        and _get_contrast_label(pre_contrast) == "pre"
        and not enhancement.is_detected
    ):
        later_phases, earlier_phases = (
            [phase for phase in earlier_phases if _get_contrast_label(phase) != "pre"]
            + later_phases,
            [],
        )
    exclusions |= dict.fromkeys(
        earlier_phases, "acquired before the pre-contrast phase that is used"
    )
    phases = [pre_contrast, *later_phases]
    return PhaseOrder(
        phases,
        _compute_phase_times(phases, start_times) if start_times else None,
        criterion,
        exclusions,
        _get_contrast_label(pre_contrast) == "pre"
        or enhancement.has_contrast_arrival_after(pre_contrast),
    )


def is_ultrafast(volumes: Sequence[FrameStack]) -> bool:
    """Return whether `volumes` are many short phases that cover only contrast arrival."""
    if len(volumes) < _MIN_ULTRAFAST_PHASES:
        return False
    _, start_times, phases = _order_by_headers(list(volumes))
    return (
        start_times is not None
        and start_times[phases[-1]] - start_times[phases[1]] < _MAX_ULTRAFAST_SECONDS
    )


def _find_duplicate_reconstructions(volumes: list[FrameStack]) -> dict[FrameStack, str]:
    """Find phases stored twice, with and without a filter or distortion correction."""
    volumes_by_time: dict[tuple[float, ...], list[FrameStack]] = {}
    for volume in volumes:
        attributes = volume.frames[0].attributes
        if (acquisition_time := attributes.get_time_seconds(*ACQUISITION_TIME_KEYWORDS)) is None:
            return {}
        temporal_keys = (
            attributes.get_float("TriggerTime") or 0,
            attributes.get_float(*TEMPORAL_POSITION_KEYWORDS) or 0,
        )
        volumes_by_time.setdefault((acquisition_time, *temporal_keys), []).append(volume)
    group_sizes = [len(reconstructions) for reconstructions in volumes_by_time.values()]
    # Distinct phases can also share a time, but then the first is unique or all are equal.
    if group_sizes.count(group_sizes[0]) < 2 or group_sizes[0] < 2:
        return {}
    exclusions: dict[FrameStack, str] = {}
    for reconstructions in volumes_by_time.values():
        preferred = min(reconstructions, key=_is_uncorrected)
        reason = f"another reconstruction of {preferred.series.display_name}"
        exclusions |= {
            reconstruction: reason
            for reconstruction in reconstructions
            if reconstruction.series is not preferred.series
        }
    return exclusions


def _is_uncorrected(volume: FrameStack) -> bool:
    is_described_as_original = "orig" in normalize_text(volume.series.description).split()
    return is_described_as_original or "ND" in volume.frames[0].attributes.get_strings("ImageType")


def _get_contrast_label(volume: FrameStack) -> str | None:
    return parse_contrast_label(normalize_text(volume.series.description))


def _find_pre_contrast_phase(
    phases: list[FrameStack], enhancement: EnhancementProfile
) -> FrameStack:
    """Return the last phase before enhancement or, if none is detected, use the descriptions."""
    labeled_pre_contrast = [volume for volume in phases if _get_contrast_label(volume) == "pre"]
    if enhancement.is_detected:
        remaining_phases = dropwhile(enhancement.has_contrast, phases)
        *_, pre_contrast = takewhile(
            lambda volume: not enhancement.has_contrast(volume), remaining_phases
        )
    else:
        pre_contrast = (
            labeled_pre_contrast[-1]
            if labeled_pre_contrast and not labeled_pre_contrast[-1].shares_series
            else phases[0]
        )
    earlier = phases[: phases.index(pre_contrast)]
    first_position = phases[0].frames[0].attributes.get_float(*TEMPORAL_POSITION_KEYWORDS) or 1
    if set(earlier) & set(labeled_pre_contrast) or (
        pre_contrast in labeled_pre_contrast and first_position <= 1
    ):
        return pre_contrast
    if (
        _get_contrast_label(pre_contrast) != "post" or _may_be_mislabeled(pre_contrast, phases)
    ) and enhancement.has_contrast_arrival_after(pre_contrast):
        return pre_contrast
    candidate = next(
        (volume for volume in (pre_contrast, *phases) if _get_contrast_label(volume) != "post"),
        None,
    )
    if candidate and first_position <= 1 and not enhancement.has_contrast(candidate):
        is_first_temporal_position = candidate.shares_series and candidate.frames[
            0
        ].attributes.get_float(*TEMPORAL_POSITION_KEYWORDS)
        if (
            is_first_temporal_position
            or candidate in labeled_pre_contrast
            or not _is_post_contrast(candidate, enhancement)
        ):
            return candidate
    raise NotAssessedError(
        "The pre-contrast phase is missing; only post-contrast phases are in "
        f"{format_series_names([volume.series for volume in phases])}."
    )


def _is_post_contrast(volume: FrameStack, enhancement: EnhancementProfile) -> bool:
    attributes = volume.frames[0].attributes
    injection_time = attributes.get_time_seconds("ContrastBolusStartTime")
    acquisition_time = attributes.get_time_seconds(*ACQUISITION_TIME_KEYWORDS)
    # Some scanners store the study or series start time as the injection time, so the pixels must
    # agree.
    follows_injection = (
        injection_time is not None
        and acquisition_time is not None
        and (acquisition_time - injection_time) % SECONDS_PER_DAY < SECONDS_PER_DAY / 2
    )
    return enhancement.has_only_gradual_change_after(volume) or (
        follows_injection and not enhancement.has_steep_increase_after(volume)
    )


def _may_be_mislabeled(pre_contrast: FrameStack, phases: list[FrameStack]) -> bool:
    """Detect an unreliable label: all phases may share it, and GE's "Ph1" may be the mask."""
    series_descriptions = [normalize_text(volume.series.description) for volume in phases]
    description = normalize_text(pre_contrast.series.description)
    return series_descriptions.count(description) > 1 or "ph1" in description.split()


def _order_by_headers(
    volumes: list[FrameStack],
) -> tuple[str, PhaseStartTimes | None, list[FrameStack]]:
    time_getters: dict[str, Callable[[DicomAttributes], float | None]] = {
        "acquisition time": lambda attributes: attributes.get_time_seconds(
            *ACQUISITION_TIME_KEYWORDS
        ),
        "trigger time": _get_trigger_time,
        "content time": lambda attributes: attributes.get_time_seconds("ContentTime"),
        "series time": lambda attributes: attributes.get_time_seconds("SeriesTime"),
    }
    for criterion, get_time in time_getters.items():
        if (start_times := _get_start_times(volumes, get_time)) is None:
            continue
        ordered = sorted(volumes, key=start_times.__getitem__)
        # Storage and de-identification timestamps are closer together than phases can be.
        min_interval = 0.2 if criterion in ("acquisition time", "trigger time") else 15
        if all(
            start_times[later] - start_times[earlier] >= min_interval
            for earlier, later in pairwise(ordered)
        ) and _are_times_plausible(ordered, start_times):
            return criterion, start_times, ordered
    index_getters: dict[str, Callable[[FrameStack], float | None]] = {
        "description": lambda volume: (
            parse_phase_number(normalize_text(volume.series.description)) or 0
        ),
        "temporal position": lambda volume: volume.frames[0].attributes.get_float(
            *TEMPORAL_POSITION_KEYWORDS
        ),
        "acquisition number": lambda volume: volume.frames[0].attributes.get_float(
            "AcquisitionNumber"
        ),
    }
    for criterion, get_index in index_getters.items():
        phase_numbers: dict[FrameStack, Any] = {volume: get_index(volume) for volume in volumes}
        if len(set(phase_numbers.values()) - {None}) == len(volumes):
            return criterion, None, sorted(volumes, key=phase_numbers.__getitem__)
    return "series and instance number", None, volumes


def _are_times_plausible(phases: list[FrameStack], start_times: PhaseStartTimes) -> bool:
    """Return whether `start_times` leave enough time to acquire `phases`."""
    intervals = [start_times[later] - start_times[earlier] for earlier, later in pairwise(phases)]
    if not intervals:
        return True
    total_seconds = sum(intervals) + min(intervals)
    if len(phases) < _MIN_ULTRAFAST_PHASES and total_seconds < _MIN_ACQUISITION_SECONDS:
        return False
    duration = phases[-1].frames[0].attributes.get_float("AcquisitionDuration") or 0
    if not 0 < duration < _MAX_DECLARED_SECONDS:
        return True
    # Acquisition Duration is that of one phase or, on Philips scanners, of all of them.
    if phases[-1].shares_series:
        return total_seconds >= 0.5 * duration
    return max(intervals) >= 0.75 * duration or 0.8 <= total_seconds / duration <= 1.25


def _get_trigger_time(attributes: DicomAttributes) -> float | None:
    trigger_time = attributes.get_float("TriggerTime")
    offset = (
        attributes.get_float("TemporalPositionTimeOffset")
        if trigger_time is None
        else trigger_time / 1000
    )
    # A separately acquired phase has an acquisition time but no trigger time.
    acquisition_time = attributes.get_time_seconds(*ACQUISITION_TIME_KEYWORDS)
    return offset if acquisition_time is None else acquisition_time + (offset or 0)


def _get_start_times(
    volumes: list[FrameStack], get_time: Callable[[DicomAttributes], float | None]
) -> PhaseStartTimes | None:
    start_seconds = []
    for volume in volumes:
        times_of_day: list[Any] = [get_time(volume.frames[index].attributes) for index in (0, -1)]
        if None in times_of_day:
            return None
        start_seconds.append(min(_unwrap_midnight(times_of_day)))
    return dict(zip(volumes, _unwrap_midnight(start_seconds), strict=True))


def _unwrap_midnight(times_of_day: list[float]) -> list[float]:
    """Add 24 hours to the `times_of_day` that fall after midnight."""
    latest = max(times_of_day, default=0)
    return [
        time_of_day + SECONDS_PER_DAY if latest - time_of_day > SECONDS_PER_DAY / 2 else time_of_day
        for time_of_day in times_of_day
    ]


def _compute_phase_times(
    phases: list[FrameStack], start_times: PhaseStartTimes
) -> list[float] | None:
    if len(phases) < 2:
        return None
    start_seconds, attributes = (
        [start_times[phase] for phase in phases],
        phases[1].frames[0].attributes,
    )
    # Each value is an upper bound on the phase duration, so the minimum is the best estimate.
    upper_bounds = [later - earlier for earlier, later in pairwise(start_seconds)]
    upper_bounds.append((attributes.get_float("FrameAcquisitionDuration") or 0) / 1000)
    upper_bounds.append(attributes.get_float("AcquisitionDuration") or 0)
    content_time, acquisition_time = (
        attributes.get_time_seconds("ContentTime"),
        attributes.get_time_seconds(*ACQUISITION_TIME_KEYWORDS),
    )
    if (
        content_time is not None
        and acquisition_time is not None
        and content_time - acquisition_time > 45
    ):
        upper_bounds.append(content_time - acquisition_time)
    duration = min(bound for bound in upper_bounds if bound > 0)
    if duration > _MAX_PHASE_SECONDS:
        return None
    arrival_time = start_seconds[1]
    if (
        injection_time := attributes.get_time_seconds("ContrastBolusStartTime")
    ) is not None and acquisition_time is not None:
        delay = (
            arrival_time - injection_time + SECONDS_PER_DAY / 2
        ) % SECONDS_PER_DAY - SECONDS_PER_DAY / 2
        # Some scanners store the study or series start time in this attribute.
        if -duration / 2 < delay < min(arrival_time - start_seconds[0], _MAX_PHASE_SECONDS):
            arrival_time -= delay
    return [round(start + duration / 2 - arrival_time, 1) for start in start_seconds]


def check_phase_count(phases: Sequence[FrameStack]) -> None:
    """Check Number of Temporal Positions if `phases` have distinct temporal positions."""
    headers = [phase.frames[0].attributes for phase in phases]
    declared_count = max(
        attributes.get_int("NumberOfTemporalPositions") or 0 for attributes in headers
    )
    positions = [
        attributes.get_float(*TEMPORAL_POSITION_KEYWORDS)
        for attributes in headers
        if attributes.get_int("NumberOfTemporalPositions") == declared_count
    ]
    if (
        len(phases) < declared_count
        and None not in positions
        and len(set(positions)) == len(positions)
    ):
        raise NotAssessedError(
            f"Only {len(phases)} of the {declared_count} DCE phases declared by "
            f"{format_series_names([phase.series for phase in phases])} are here."
        )
