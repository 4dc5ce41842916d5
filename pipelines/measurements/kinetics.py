"""Contrast enhancement kinetics and functional tumor volume (FTV)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from pipelines.findings import CurvePoint, DelayedPhase, InitialPhase
from pipelines.imaging.volume import Volume
from pipelines.registration.dce import RegisteredDce, threshold_enhancement

FTV_MIN_ENHANCEMENT = 0.7
FTV_MIN_NEIGHBORS = 4
# Voxels with less early enhancement than this fraction have no kinetic class.
MIN_CLASSIFIED_ENHANCEMENT = 0.5
# A late signal within this fraction of the early signal is a plateau.
PLATEAU_TOLERANCE = 0.1
# In the order of their labels in a kinetic map, starting at 1.
KINETIC_CLASSES = ("persistent_pct", "plateau_pct", "washout_pct")
HOT_SPOT_MM = 3.0
MIN_MEDIUM_INITIAL_PCT, MAX_MEDIUM_INITIAL_PCT = 50, 100


@dataclass(frozen=True, eq=False)
class KineticsResult:
    measurements: dict[str, float]
    withheld: dict[str, str]
    curve: tuple[CurvePoint, ...]


def compute_ftv_mask(registered_dce: RegisteredDce, mask: Volume) -> Volume:
    """Return the voxels of `mask` that count toward functional tumor volume."""
    pre, early = (
        registered_dce.resample_phase(phase, mask.grid).array
        for phase in (0, registered_dce.dce.early_index)
    )
    is_enhancing = mask.array & threshold_enhancement(pre, early, FTV_MIN_ENHANCEMENT)
    neighbor_counts = is_enhancing.view(np.uint8)
    for axis in range(3):
        neighbor_counts = ndimage.correlate1d(neighbor_counts, [1, 1, 1], axis, mode="constant")
    return Volume(is_enhancing & (neighbor_counts > FTV_MIN_NEIGHBORS), mask.grid)


def compute_kinetic_map(registered_dce: RegisteredDce, mask: Volume) -> Volume | None:
    """Label voxels by `KINETIC_CLASSES`, 0 if unclassified; None without a late phase."""
    if registered_dce.dce.late_index is None:
        return None
    phases = (0, registered_dce.dce.early_index, registered_dce.dce.late_index)
    pre, early, late = (registered_dce.resample_phase(phase, mask.grid).array for phase in phases)
    return Volume(classify_kinetics(pre, early, late) * mask.array, mask.grid)


def classify_kinetics(
    pre: NDArray[np.float32], early: NDArray[np.float32], late: NDArray[np.float32]
) -> NDArray[np.uint8]:
    is_classified = threshold_enhancement(pre, early, MIN_CLASSIFIED_ENHANCEMENT)
    return np.asarray(_label_delayed_phase(early, late) * is_classified, np.uint8)


def _label_delayed_phase(early: Any, late: Any) -> Any:
    """Return the label in `KINETIC_CLASSES` of signals, which may be arrays or scalars."""
    return 2 + (late < (1 - PLATEAU_TOLERANCE) * early) - (late > (1 + PLATEAU_TOLERANCE) * early)


def classify_curve(
    registered_dce: RegisteredDce, curve: Sequence[CurvePoint]
) -> tuple[InitialPhase | None, DelayedPhase | None]:
    """Return the BI-RADS initial and delayed phase of a mean enhancement curve."""
    dce = registered_dce.dce
    if not curve:
        return None, None
    early_pct = curve[dce.early_index].enhancement_pct
    initial: InitialPhase = "slow" if early_pct < MIN_MEDIUM_INITIAL_PCT else "medium"
    if early_pct > MAX_MEDIUM_INITIAL_PCT:
        initial = "fast"
    if dce.late_index is None:
        return initial, None
    label = _label_delayed_phase(100 + early_pct, 100 + curve[dce.late_index].enhancement_pct)
    return initial, get_args(DelayedPhase)[label - 1]


def measure_kinetics(registered_dce: RegisteredDce, mask: Volume) -> KineticsResult:
    ftv = compute_ftv_mask(registered_dce, mask)
    measurements = {"ftv_ml": int(ftv.array.sum()) * mask.grid.voxel_volume_ml}
    curve, peak = _compute_enhancement_curve(registered_dce, mask)
    withheld = {}
    if curve:
        measurements["early_enhancement_pct"] = curve[
            registered_dce.dce.early_index
        ].enhancement_pct
        measurements["peak_enhancement_pct"] = peak
    else:
        names = ("early_enhancement_pct", "peak_enhancement_pct")
        withheld = dict.fromkeys(names, "The outline has no signal before contrast.")

    classes = compute_kinetic_map(registered_dce, mask)
    if classes is None:
        withheld |= dict.fromkeys(KINETIC_CLASSES, "It needs a second, later post-contrast phase.")
    elif not classes.array.any():
        reason = f"No voxel enhances by {MIN_CLASSIFIED_ENHANCEMENT:.0%} in the early phase."
        withheld |= dict.fromkeys(KINETIC_CLASSES, reason)
    else:
        counts = np.bincount(classes.array.ravel(), minlength=4)[1:]
        measurements |= dict(
            zip(KINETIC_CLASSES, (100 * counts / counts.sum()).tolist(), strict=True)
        )
    return KineticsResult(measurements, withheld, curve)


def _compute_enhancement_curve(
    registered_dce: RegisteredDce, mask: Volume
) -> tuple[tuple[CurvePoint, ...], float]:
    """Return the mean enhancement curve of `mask` and its peak local enhancement."""
    window = 2 * np.rint((HOT_SPOT_MM / mask.grid.spacing - 1) / 2).astype(int) + 1

    def sample_signal(phase: int) -> tuple[float, NDArray[np.float32]]:
        masked_signal = registered_dce.resample_phase(phase, mask.grid).array * mask.array
        local_means = ndimage.uniform_filter(masked_signal, np.maximum(window, 1), mode="constant")
        return float(masked_signal.sum(dtype=np.float64)), local_means[mask.array]

    baseline_sum, baseline_means = sample_signal(0)
    if baseline_sum <= 0:
        return (), 0
    # Exclude low baseline signal (fat, clips, the mask boundary), which would inflate the peak.
    has_baseline = (baseline_means > 0) & (baseline_means >= 0.8 * np.median(baseline_means))
    curve, peaks = (
        [CurvePoint(phase=0, seconds=registered_dce.dce.phases[0].seconds, enhancement_pct=0)],
        [],
    )
    for phase_index, phase in enumerate(registered_dce.dce.phases[1:], start=1):
        signal_sum, local_means = sample_signal(phase_index)
        percent = 100 * (signal_sum / baseline_sum - 1)
        curve.append(CurvePoint(phase=phase_index, seconds=phase.seconds, enhancement_pct=percent))
        peaks += [
            percent,
            100 * float((local_means[has_baseline] / baseline_means[has_baseline]).max() - 1),
        ]
    return tuple(curve), max(peaks)
