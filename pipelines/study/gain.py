"""Detection of a change of gain between DCE phases that no attribute records.

Contrast never darkens tissue, and leaves the noise in air unchanged. A gain scales both. Even fat
enhances by up to 25%, so tissue only bounds the gain, whereas the noise measures it.

In unmodified public studies the noise changed by at most 2% (9 patients). Where the air was masked
(2 patients), the tissue's first quartile rose by at least 21% and its fifth percentile by at most
29%.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from pipelines.errors import NotAssessedError
from pipelines.imaging.resampling import downsample_image
from pipelines.imaging.threads import map_in_threads
from pipelines.imaging.volume import Volume

# Block means of this size suppress noise and motion.
BLOCK_MM = 12
MIN_BLOCK_COUNT = 100
# The darkest blocks that the scanner has not set to zero.
AIR_PERCENTILE = 20
# With more blocks at zero the air is masked, and the darkest blocks may be fat or lung.
MAX_ZERO_FRACTION = 0.15
# The thresholds below are natural logarithms of signal ratios.
MIN_NOISE_CHANGE = 0.1
# A wider interquartile range shows that the darkest blocks are tissue.
MAX_NOISE_SPREAD = 0.35
# A wider interquartile range shows that the images are not phases of one sequence.
MAX_TISSUE_SPREAD = 0.6
# The enhancement of the least enhancing tenth of the tissue.
LOW_ENHANCEMENT_RANGE = (-0.1, 0.35)
MAX_TISSUE_DECLINE = 0.05
# The maximum enhancement of the least enhancing twentieth, with and without measurable noise.
MAX_UNIFORM_RISE = 0.5
MAX_UNIFORM_RISE_WITHOUT_NOISE = 0.35


@dataclass(frozen=True)
class SignalChange:
    """Log ratios of a phase to the pre-contrast phase."""

    # The median in the darkest blocks; None unless they change uniformly.
    background: float | None
    is_air_masked: bool
    # By percentile.
    tissue: dict[int, float]

    @classmethod
    def measure(cls, pre_blocks: Volume, post_blocks: Volume) -> Self | None:
        """Compare two results of `compute_block_means`; return None if too few have signal."""
        has_signal = (pre_blocks.array > 0) & (post_blocks.array > 0)
        if has_signal.sum() < MIN_BLOCK_COUNT:
            return None
        pre, post = np.log(pre_blocks.array[has_signal]), np.log(post_blocks.array[has_signal])
        levels, log_ratios = (pre + post) / 2, post - pre
        floor, air_level, peak = np.percentile(levels, (5, AIR_PERCENTILE, 95))
        is_tissue = levels > (floor + peak) / 2
        if not is_tissue.any():
            return None
        low, median, high = np.percentile(log_ratios[levels <= air_level], (25, 50, 75)).tolist()
        percentiles = (5, 10, 25, 50, 75)
        tissue = np.percentile(log_ratios[is_tissue], percentiles).tolist()
        return cls(
            median if high - low < MAX_NOISE_SPREAD else None,
            bool((~has_signal).mean() > MAX_ZERO_FRACTION),
            dict(zip(percentiles, tissue, strict=True)),
        )

    @property
    def noise(self) -> float | None:
        return None if self.is_air_masked else self.background

    @property
    def gain(self) -> float | None:
        """The gain, if the noise has changed and the tissue confirms it."""
        if (
            self.noise is None
            or abs(self.noise) < MIN_NOISE_CHANGE
            or self.tissue[75] - self.tissue[25] > MAX_TISSUE_SPREAD
            or not LOW_ENHANCEMENT_RANGE[0]
            < self.tissue[10] - self.noise
            < LOW_ENHANCEMENT_RANGE[1]
        ):
            return None
        return math.exp(self.noise)

    @property
    def plausibility_margin(self) -> float:
        """The distance to the nearest limit on the tissue's change; negative beyond a limit.

        Motion widens the distribution, so the limits are wider where the noise can be measured.
        """
        if self.noise is not None:
            return min(self.tissue[50] + MAX_TISSUE_DECLINE, MAX_UNIFORM_RISE - self.tissue[5])
        return min(
            self.tissue[25] + MAX_TISSUE_DECLINE,
            MAX_UNIFORM_RISE_WITHOUT_NOISE - self.tissue[5],
            # Whether the background is air or tissue, contrast does not darken it.
            math.inf if self.background is None else self.background + MIN_NOISE_CHANGE,
        )


def compute_block_means(volume: Volume) -> Volume:
    """Downsample `volume` to `BLOCK_MM`; blocks that the scanner has mostly masked are zero."""
    means = downsample_image(volume, BLOCK_MM)
    signal_fractions = downsample_image(Volume(volume.array != 0, volume.grid), BLOCK_MM).array
    return Volume(np.where(signal_fractions > 0.5, means.array, np.float32(0)), means.grid)


def estimate_relative_gain(first_blocks: Volume, second_blocks: Volume) -> float:
    """Return the gain of the second phase relative to the first, whichever is the earlier."""
    if (change := SignalChange.measure(first_blocks, second_blocks)) and change.gain:
        return change.gain
    if (change := SignalChange.measure(second_blocks, first_blocks)) and change.gain:
        return 1 / change.gain
    return 1


def equalize_gains(
    phases: Sequence[Volume], early_index: int
) -> tuple[tuple[Volume, ...], tuple[str, ...]]:
    """Return `phases` at the gain of the early phase, and a report note for each rescaled one.

    Raises `NotAssessedError` if a gain has changed by a factor that cannot be measured.
    """
    pre_blocks, *post_blocks = map_in_threads(compute_block_means, phases)
    gains = [1.0]
    for phase_index, blocks in enumerate(post_blocks, start=1):
        change = SignalChange.measure(pre_blocks, blocks)
        if change and not change.gain and change.plausibility_margin < 0:
            raise NotAssessedError(
                f"The gain differs between the pre-contrast phase and DCE phase {phase_index}: "
                "the least enhancing tissue changes by "
                f"{math.expm1(change.tissue[5]):+.0%}, and no attribute records the scale. "
                "Acquire all phases with one prescan, and export their private attributes."
            )
        gains.append((change and change.gain) or 1.0)
    equalized, notes = list(phases), []
    for phase_index, phase in enumerate(phases):
        gain = gains[phase_index] / gains[early_index]
        # The error of two estimates is no change of gain.
        if abs(math.log(gain)) > MIN_NOISE_CHANGE / 2:
            equalized[phase_index] = Volume(
                np.divide(phase.array, gain, dtype=np.float32), phase.grid
            )
            name = f"DCE phase {phase_index}" if phase_index else "the pre-contrast phase"
            notes.append(
                f"The gain of {name} is about {gain:.2f} times that of the early phase, judging by "
                "noise and non-enhancing tissue. It was rescaled, so enhancement is approximate."
            )
    return tuple(equalized), tuple(notes)
