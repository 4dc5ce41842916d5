"""Signal-to-concentration conversion and model-free perfusion deconvolution."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import expit

Curve = NDArray[np.float64]

# Gadoterate, in l/(mmol s). It cancels out when the arterial input is measured.
RELAXIVITY = 3.5
HEMATOCRIT = 0.42
TIME_STEP_S = 0.25
# Time constants of the exponential basis. Shorter ones would only fit noise.
MIN_TIME_CONSTANT_S = 2.0
MAX_TIME_CONSTANT_S = 3000.0
EXPONENTIAL_COUNT = 30


@dataclass(frozen=True)
class PerfusionFit:
    # In ml/100 ml/min.
    plasma_flow: float
    # In ml/100 ml, integrated up to the last phase.
    distribution_volume: float
    mean_transit_s: float
    # The fraction of the curve's variance explained by the fit.
    r_squared: float


def convert_to_concentration(
    signal_ratio: ArrayLike,
    t1_s: float,
    repetition_s: float,
    flip_degrees: float,
    relaxivity: float = RELAXIVITY,
) -> Curve:
    """Convert a spoiled gradient echo's post/pre `signal_ratio` to mmol/l.

    A ratio above the signal equation's maximum gives NaN.
    """
    cosine, decay = np.cos(np.radians(flip_degrees)), np.exp(-repetition_s / t1_s)
    recovery = np.asarray(signal_ratio, dtype=float) * (1 - decay) / (1 - cosine * decay)
    recovery = np.where(recovery < 1, recovery, np.nan)
    relaxation_rate = -np.log((1 - recovery) / (1 - cosine * recovery)) / repetition_s
    return (relaxation_rate - 1 / t1_s) / relaxivity


def compute_population_aif(seconds: Curve) -> Curve:
    """Return the plasma concentration of the population arterial input function.

    The dose is 0.1 mmol/kg: Parker et al., Magn Reson Med 2006;56:993.
    """
    minutes = seconds / 60
    blood = 1.050 * np.exp(-0.1685 * minutes) * expit(38.078 * (minutes - 0.483))
    for area, center, width in ((0.809, 0.17046, 0.0563), (0.330, 0.365, 0.132)):
        blood += (
            area / (width * np.sqrt(2 * np.pi)) * np.exp(-(((minutes - center) / width) ** 2) / 2)
        )
    return np.where(seconds > 0, blood, 0) / (1 - HEMATOCRIT)


def fit_perfusion(seconds: Curve, tissue: Curve, plasma: Curve | None) -> PerfusionFit:
    """Fit the tissue's impulse response as a delayed, non-negative sum of exponentials.

    No compartment model is assumed. `plasma` is sampled at the same times as `tissue`; if it is
    None, the population input is used.
    """
    # These are slow to import, and few studies have a perfusion series.
    from scipy.interpolate import CubicSpline
    from scipy.optimize import nnls

    interval = float(np.diff(seconds).min())
    if plasma is None:
        # The population input starts at t = 0, so search delays relative to the tissue's onset.
        onset = seconds[np.argmax(tissue > 0.1 * tissue.max())]
        delays = onset + np.arange(-45 - interval, 1, 2 * TIME_STEP_S)
        fine_times = np.arange(-interval, seconds[-1] - delays[0] + interval, TIME_STEP_S)
        # Each phase averages the signal over its acquisition time.
        window = np.arange(TIME_STEP_S / 2, interval, TIME_STEP_S) - interval / 2
        arterial = compute_population_aif(fine_times[:, None] + window).mean(axis=1)
    else:
        # The arterial voxels may be in the heart, seconds upstream of the lesion.
        delays = np.arange(-2, 20, 2 * TIME_STEP_S)
        fine_times = np.arange(seconds[0], seconds[-1] + TIME_STEP_S, TIME_STEP_S)
        arterial = CubicSpline(seconds, plasma)(fine_times)

    time_constants = np.geomspace(
        max(MIN_TIME_CONSTANT_S, interval), MAX_TIME_CONSTANT_S, EXPONENTIAL_COUNT
    )
    responses = _convolve_exponentials(arterial, time_constants)
    fits = []
    for delay in delays:
        basis = np.stack(
            [np.interp(seconds - delay, fine_times, response) for response in responses], axis=1
        )
        fits.append((*nnls(basis, tissue, maxiter=100 * EXPONENTIAL_COUNT), delay))
    weights, residual, delay = min(fits, key=lambda fit: fit[1])

    observed_s = seconds[-1] - delay - fine_times[np.argmax(arterial > 0.05 * arterial.max())]
    flow = float(weights.sum())
    volume = float((weights * time_constants * -np.expm1(-observed_s / time_constants)).sum())
    total_variance = float(np.square(tissue - tissue.mean()).sum())
    r_squared = 1 - residual**2 / total_variance if total_variance and flow else 0
    return PerfusionFit(6000 * flow, 100 * volume, volume / flow if flow else 0, r_squared)


def _convolve_exponentials(arterial: Curve, time_constants: Curve) -> NDArray[np.float64]:
    """Convolve `arterial` with each exponential, by the trapezoidal rule."""
    decays = np.exp(-TIME_STEP_S / time_constants)
    responses = np.zeros((len(arterial), len(time_constants)))
    for step in range(1, len(arterial)):
        previous = responses[step - 1] + TIME_STEP_S / 2 * arterial[step - 1]
        responses[step] = decays * previous + TIME_STEP_S / 2 * arterial[step]
    return responses.T
