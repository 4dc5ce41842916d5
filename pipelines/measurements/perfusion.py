"""Lesion perfusion from a fast DCE, with a measured or population arterial input."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from pipelines.imaging.volume import Volume
from pipelines.measurements.deconvolution import (
    HEMATOCRIT,
    Curve,
    convert_to_concentration,
    fit_perfusion,
)
from pipelines.registration.dce import RegisteredDce
from pipelines.study.model import DceAcquisition

PERFUSION_MEASUREMENTS = ("plasma_flow", "distribution_volume", "mean_transit_s")

# The phase interval must be at most MAX_INTERVAL_S during the first UPTAKE_DURATION_S.
MAX_INTERVAL_S = 20
UPTAKE_DURATION_S = 90
# Longer intervals undersample the arterial first-pass peak.
MAX_ARTERIAL_INTERVAL_S = 5
# Pre-contrast T1 in seconds, at 1.5 T and at 3 T.
TUMOR_T1_S = (1.2, 1.5)
BLOOD_T1_S = (1.45, 1.7)
ARTERIAL_VOXEL_FRACTION = 0.1
MIN_ARTERIAL_VOXELS = 10
# A first-pass peak must reach this concentration in mmol/l, and this multiple of the last phase.
MIN_PEAK_CONCENTRATION = 1.5
MIN_PEAK_RATIO = 2
MIN_R_SQUARED = 0.8


@dataclass(frozen=True, eq=False)
class ArterialInput:
    # Plasma concentration at each phase; None when the population input is used.
    plasma: Curve | None

    @property
    def note(self) -> str:
        if self.plasma is None:
            return "Perfusion uses a population arterial input (Parker 2006, 0.1 mmol/kg)."
        return "Perfusion uses an arterial input measured in the heart or aorta."


def get_exclusion_reason(dce: DceAcquisition) -> str | None:
    if any(phase.seconds is None for phase in dce.phases[1:]):
        return "The DCE phases have no times."
    if (interval := _compute_max_interval_s(dce)) > MAX_INTERVAL_S:
        return (
            f"The DCE is too slow for perfusion: it has gaps of {interval:.0f} s, "
            f"and at most {MAX_INTERVAL_S} s will do."
        )
    if _get_phase_times(dce)[-1] < UPTAKE_DURATION_S:
        return (
            f"The DCE is too short for perfusion: it must follow contrast for {UPTAKE_DURATION_S} "
            "s."
        )
    if np.diff(_get_phase_times(dce)).min() <= 0:
        return "Two DCE phases have the same time."
    if not dce.repetition_time_ms or not dce.flip_angle_degrees:
        return "The DCE images give no repetition time or flip angle."
    return None


def find_arterial_input(registered_dce: RegisteredDce, organs: Volume) -> ArterialInput:
    """Measure the arterial input in the voxels of `organs` with the sharpest first pass."""
    dce = registered_dce.dce
    if _compute_max_interval_s(dce) > MAX_ARTERIAL_INTERVAL_S or not organs.array.any():
        return ArterialInput(None)
    organs = organs.crop(organs.get_bounding_box())
    eroded = ndimage.minimum_filter(organs.array, 3, mode="nearest")
    voxel_count = int(ARTERIAL_VOXEL_FRACTION * eroded.sum())
    if voxel_count < MIN_ARTERIAL_VOXELS:
        return ArterialInput(None)
    signals = np.stack(
        [
            registered_dce.resample_phase(phase_index, organs.grid).array[eroded]
            for phase_index in range(len(dce.phases))
        ]
    )
    sharpness = signals[_get_phase_times(dce) <= UPTAKE_DURATION_S].max(axis=0) - signals[-1]
    arterial_signals = signals[:, np.argsort(sharpness, kind="stable")[-voxel_count:]]
    plasma = _compute_concentration(dce, arterial_signals.mean(axis=1, dtype=float), BLOOD_T1_S) / (
        1 - HEMATOCRIT
    )
    # Inflow and saturation distort the curve. NaN also fails this comparison.
    has_first_pass = plasma.max() >= max(MIN_PEAK_CONCENTRATION, MIN_PEAK_RATIO * plasma[-1])
    return ArterialInput(plasma if has_first_pass else None)


def measure_perfusion(
    registered_dce: RegisteredDce, mask: Volume, arterial_input: ArterialInput
) -> dict[str, float] | str:
    """Return `PERFUSION_MEASUREMENTS` for the mean curve of `mask`, or a failure reason."""
    dce = registered_dce.dce
    samples = (
        registered_dce.resample_phase(phase_index, mask.grid).array[mask.array]
        for phase_index in range(len(dce.phases))
    )
    signal = np.array([sample.mean(dtype=float) for sample in samples])
    tissue = _compute_concentration(dce, signal, TUMOR_T1_S)
    if not np.isfinite(tissue).all():
        return "The lesion's signal cannot be turned into a concentration."
    fit = fit_perfusion(_get_phase_times(dce), tissue, arterial_input.plasma)
    if fit.r_squared < MIN_R_SQUARED:
        return "The lesion's curve does not follow the arterial input."
    if fit.distribution_volume > 100:
        return "The volume of distribution comes out above 100%, so the arterial input is wrong."
    return {name: getattr(fit, name) for name in PERFUSION_MEASUREMENTS}


def _get_phase_times(dce: DceAcquisition) -> Curve:
    """Return phase times, with the pre-contrast phase one interval before the next.

    It may have been acquired minutes earlier, but its signal is constant until then.
    """
    post_contrast_times = np.array([phase.seconds for phase in dce.phases[1:]], dtype=float)
    return np.insert(
        post_contrast_times, 0, post_contrast_times[0] - np.diff(post_contrast_times[:2]).sum()
    )


def _compute_max_interval_s(dce: DceAcquisition) -> float:
    """Return the longest phase interval that starts within `UPTAKE_DURATION_S`."""
    post_contrast_times = _get_phase_times(dce)[1:]
    times = np.insert(post_contrast_times[post_contrast_times > 0], 0, 0)
    return float(np.diff(times)[times[:-1] < UPTAKE_DURATION_S].max(initial=0))


def _compute_concentration(dce: DceAcquisition, signal: Curve, t1_s: tuple[float, float]) -> Curve:
    if not (signal[0] > 0 and dce.repetition_time_ms and dce.flip_angle_degrees):
        return np.full(len(signal), np.nan)
    t1 = t1_s[(dce.field_strength_tesla or 3) > 2]
    return convert_to_concentration(
        signal / signal[0], t1, dce.repetition_time_ms / 1000, dce.flip_angle_degrees
    )
