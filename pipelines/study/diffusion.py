"""ADC in 10⁻⁶ mm²/s, from the scanner's map or fitted to the DWI."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pipelines.dicom.attributes import DicomAttributes
from pipelines.dicom.geometry import FrameStack, LazyVolume, build_frame_stacks, split_slabs
from pipelines.dicom.instances import Frame
from pipelines.dicom.pixels import (
    Rescale,
    compute_relative_rescales,
    get_real_world_rescale,
    get_rescale,
    multiply_rescale,
    read_pixel_array,
)
from pipelines.dicom.series import DicomSeries, format_series_names
from pipelines.errors import NotAssessedError
from pipelines.imaging.volume import Volume, is_same_grid
from pipelines.study.classification import (
    Subseries,
    get_b_value,
    get_ge_gradient_length,
    has_scaled_gradient,
)
from pipelines.study.suv import get_unit_code

# Range of the 95th percentile of a tissue or water phantom map, in 10⁻⁶ mm²/s. The common units
# differ by factors of 1000, so at most one of them matches.
_PLAUSIBLE_ADC_RANGE = (450, 9000)
_COMMON_UNIT_FACTORS = (1, 1e3, 1e6, 1e12, 1e-3)


@dataclass(frozen=True, eq=False)
class DwiVolume:
    """One diffusion-weighted volume."""

    b_value: float
    frame_stack: FrameStack


def create_scanner_adc(frame_stack: FrameStack) -> LazyVolume:
    """Convert the scanner's map, validating the unit, often wrong or absent, by its values."""
    sampled_frames = frame_stack.sample_frames(5)
    attributes = sampled_frames[0].attributes
    declared_factor = _parse_unit_factor(
        f"{get_unit_code(attributes)} {attributes.get_string('RescaleType')} "
        f"{attributes.get_string('PhilipsRescaleType')}"
    )
    declared_factor = declared_factor or _parse_unit_factor(frame_stack.series.description)
    for get_frame_rescale in _select_rescale_getters(attributes):
        values = read_pixel_array(
            sampled_frames, [get_frame_rescale(frame.attributes) for frame in sampled_frames]
        )
        percentile_95 = float(np.percentile(values[values > 0], 95)) if (values > 0).any() else 0
        for factor in filter(None, (declared_factor, *_COMMON_UNIT_FACTORS)):
            if _PLAUSIBLE_ADC_RANGE[0] <= percentile_95 * factor <= _PLAUSIBLE_ADC_RANGE[1]:
                rescales = (get_frame_rescale(frame.attributes) for frame in frame_stack.frames)
                return frame_stack.to_lazy_volume(
                    [multiply_rescale(rescale, factor) for rescale in rescales]
                )
    raise NotAssessedError(
        f"The values of {frame_stack.series.display_name} fit no known unit of ADC."
    )


def _select_rescale_getters(
    attributes: DicomAttributes,
) -> list[Callable[[DicomAttributes], Rescale]]:
    """Return the possible sources of a map's rescale, in order of precedence."""
    getters: list[Callable[[DicomAttributes], Rescale]] = [get_rescale]
    if "RealWorldValueMappingSequence" in attributes:
        getters.insert(0, get_real_world_rescale)
    if _get_philips_rescale(attributes)[0] == 1:
        return getters
    # An export setting of Philips scanners leaves the standard slopes at 1.
    return [getter for getter in getters if getter(attributes)[0] != 1] or [_get_philips_rescale]


def _get_philips_rescale(attributes: DicomAttributes) -> Rescale:
    if slope := attributes.get_float("PhilipsRescaleSlope"):
        return slope, attributes.get_float("PhilipsRescaleIntercept") or 0
    return 1 / (attributes.get_float("PhilipsScaleSlope") or 1), 0


def build_dwi_volumes(subseries: Subseries) -> list[DwiVolume]:
    """Return the volumes of `subseries` by ascending b-value; an absent b-value is zero."""
    dwi_volumes = []
    for slab in split_slabs(subseries.series, subseries.frames):
        frames_by_b_value: dict[float, list[Frame]] = {}
        for frame in _select_frames_with_known_b_value(slab):
            frames_by_b_value.setdefault(get_b_value(frame.attributes) or 0, []).append(frame)
        volumes = [
            DwiVolume(value, frame_stack)
            for value in sorted(frames_by_b_value)
            for frame_stack in build_frame_stacks(subseries.series, frames_by_b_value[value])
        ]
        _check_same_slices(subseries.series, volumes)
        dwi_volumes += volumes
    return dwi_volumes


def _select_frames_with_known_b_value(frames: Sequence[Frame]) -> Sequence[Frame]:
    """Among scaled GE gradients, a zero gradient with b > 0 is either a trace image or b = 0."""
    if not any(has_scaled_gradient(frame.attributes) for frame in frames):
        return frames
    return [
        frame
        for frame in frames
        if get_ge_gradient_length(frame.attributes) or not get_b_value(frame.attributes)
    ]


def fit_adc(volumes: Sequence[DwiVolume]) -> LazyVolume:
    """Fit ADC log-linearly, combining directions by geometric mean as scanners do."""
    b_values, counts = np.unique([volume.b_value for volume in volumes], return_counts=True)
    if b_values[-1] - b_values[0] < 150:
        raise NotAssessedError(
            "An ADC needs two b-values at least 150 s/mm² apart, and there is "
            f"{format_b_values(b_values)} in "
            f"{format_series_names([volume.frame_stack.series for volume in volumes])}."
        )
    centered = b_values - b_values.mean()
    weights = dict(zip(b_values, -1e6 * centered / (centered @ centered) / counts, strict=True))
    reference_stack = volumes[0].frame_stack

    def load_adc() -> Volume:
        adc = np.zeros(reference_stack.grid.shape, np.float32)
        has_signal = np.ones(reference_stack.grid.shape, bool)
        for volume in volumes:
            frames = volume.frame_stack.frames
            signal = read_pixel_array(
                frames, compute_relative_rescales(frames, reference_stack.frames[0])
            )
            has_signal &= signal > 0
            log_signal = np.log(signal, where=signal > 0, out=np.zeros_like(adc), dtype=np.float32)
            adc += np.float32(weights[volume.b_value]) * log_signal
        return Volume(np.where(has_signal, adc.clip(0), np.float32(0)), reference_stack.grid)

    instance_uids = frozenset(
        frame.instance.uid for volume in volumes for frame in volume.frame_stack.frames
    )
    return replace(reference_stack.to_lazy_volume(), load=load_adc, instance_uids=instance_uids)


def format_b_values(b_values: Sequence[float] | np.ndarray) -> str:
    return "b = " + ", ".join(f"{value:g}" for value in sorted(set(b_values)))


def _parse_unit_factor(text: str) -> float | None:
    text = text.lower().replace("²", "2").replace("^", "").replace(" ", "")
    if match := re.search(r"(?:10\*?|e)-0?(\d)\.?\(?mm2/s", text):
        return 10.0 ** (6 - int(match[1]))
    return None


def _check_same_slices(series: DicomSeries, volumes: Sequence[DwiVolume]) -> None:
    largest_volume = max(volumes, key=lambda volume: volume.frame_stack.grid.shape[0])
    for volume in volumes:
        if not is_same_grid(volume.frame_stack.grid, largest_volume.frame_stack.grid):
            raise NotAssessedError(
                f"The slices at b = {volume.b_value:g} in {series.display_name} are fewer than, "
                f"or lie apart from, those at b = {largest_volume.b_value:g}."
            )
