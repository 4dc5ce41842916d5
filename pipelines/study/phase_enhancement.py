"""Detection of contrast, subtractions and duplicates from sampled slices of DCE volumes."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from pipelines.dicom.geometry import FrameStack
from pipelines.dicom.pixels import compute_relative_rescales, read_pixel_array
from pipelines.imaging.resampling import resample_image
from pipelines.imaging.volume import Grid, Volume, is_same_grid
from pipelines.study.gain import BLOCK_MM, compute_block_means, estimate_relative_gain

# Smaller signal changes, as a log ratio, are attributed to drift, noise or motion.
_MIN_SIGNIFICANT_LOG_RATIO = 0.2
# Thresholds on the mean significant enhancement of the body. In fat-suppressed breast studies
# contrast arrival gives 0.15 to 0.3, and later phases differ by up to 0.06.
_MIN_ENHANCEMENT_TO_CONFIRM = 0.004
_MIN_ENHANCEMENT_TO_REORDER = 0.03
_MIN_ARRIVAL_ENHANCEMENT = 0.1
# At contrast arrival, 12 to 29% of a fat-suppressed body increases by this log ratio. Between later
# phases under 0.4% does, although 20% or more changes significantly.
_MIN_ARRIVAL_LOG_RATIO = 0.5
_MIN_ARRIVAL_FRACTION = 0.03
_MIN_CHANGED_FRACTION = 0.15
_NEGLIGIBLE_FRACTION = 0.05
# Even without fat suppression, contrast arrival is steep in more of the body than this.
_MAX_STEEP_FRACTION_WITHOUT_ARRIVAL = 0.002
# A volume below this fraction of the peak enhancement is pre-contrast.
_MAX_BASELINE_FRACTION = 0.1

ACQUISITION_TIME_KEYWORDS = ("FrameAcquisitionDateTime", "AcquisitionTime", "AcquisitionDateTime")
PhaseSamples = dict[FrameStack, NDArray[np.float32]]


def read_phase_sample(volume: FrameStack, reference_stack: FrameStack) -> NDArray[np.float32]:
    """Read `volume` at seven slice positions of `reference_stack`."""
    reference_frame = reference_stack.frames[0]
    if is_same_grid(volume.grid, reference_stack.grid):
        frames = volume.sample_frames(7)
        values = read_pixel_array(frames, compute_relative_rescales(frames, reference_frame))
    else:
        image = volume.to_lazy_volume(compute_relative_rescales(volume.frames, reference_frame))
        indices = list(map(reference_stack.frames.index, reference_stack.sample_frames(7)))
        values = resample_image(image.load(), reference_stack.grid).array[indices]
    stride = max(min(values.shape[1:]) // 128, 1)
    return values[:, ::stride, ::stride].astype(np.float32)


def equalize_sample_gains(samples: PhaseSamples) -> PhaseSamples:
    """Undo changes of gain, which would otherwise pass for enhancement or for a subtraction."""
    blocks = []
    for volume, sample in samples.items():
        # Halving the spacing doubles the blocks' width, since they are only one slice thick.
        spacing = volume.grid.spacing * volume.grid.shape / sample.shape / 2
        grid = Grid(sample.shape, np.diag([BLOCK_MM, *spacing[1:], 1]))
        blocks.append(compute_block_means(Volume(sample, grid)))
    return {
        volume: sample / np.float32(estimate_relative_gain(blocks[0], sample_blocks))
        for (volume, sample), sample_blocks in zip(samples.items(), blocks, strict=True)
    }


def _compute_body_mask(samples: PhaseSamples) -> NDArray[np.bool_]:
    total = sum(samples.values(), start=np.float32(0))
    return np.asarray(total >= min(total.mean(), total.max()))


def find_subtractions(samples: PhaseSamples) -> dict[FrameStack, str]:
    """Find subtractions: non-enhancing tissue is constant across phases but dark in them."""
    body_mask = _compute_body_mask(samples)
    signals = {volume: sample[body_mask] for volume, sample in samples.items()}
    lower_quartiles = {
        volume: float(np.quantile(signal, 0.25)) for volume, signal in signals.items()
    }
    adjacent_levels = pairwise(sorted(lower_quartiles.values()))
    min_phase_level = max(
        (high for low, high in adjacent_levels if high > 0 and low < 0.35 * high), default=-np.inf
    )
    # A subtraction is never stored before its sources.
    first_volume, *later_volumes = samples

    def is_difference(volume: FrameStack) -> bool:
        """Match against phase differences, since noise can brighten an absolute difference."""
        errors = (
            np.abs(signals[volume] - np.abs(signals[other_volume] - signals[first_volume]))
            for other_volume in later_volumes
        )
        is_darker = lower_quartiles[volume] < 0.8 * lower_quartiles[first_volume]
        return is_darker and any(error.mean() < 0.1 * signals[volume].mean() for error in errors)

    subtraction_volumes = [
        volume
        for volume in later_volumes
        if lower_quartiles[volume] < min_phase_level or is_difference(volume)
    ]
    # Philips stores the subtracted mask image as the first volume of the subtraction series.
    for series in {volume.series for volume in subtraction_volumes} - {first_volume.series}:
        series_start, *remaining = (volume for volume in later_volumes if volume.series is series)
        if set(remaining) <= set(subtraction_volumes):
            subtraction_volumes.append(series_start)
    return dict.fromkeys(subtraction_volumes, "its pixels are those of a subtraction")


def find_duplicates(samples: PhaseSamples) -> dict[FrameStack, str]:
    originals: dict[tuple[bytes, float | None], FrameStack] = {}
    duplicates = {}
    for volume, sample in samples.items():
        key = (
            sample.tobytes(),
            volume.frames[0].attributes.get_time_seconds(*ACQUISITION_TIME_KEYWORDS),
        )
        original = originals.setdefault(key, volume)
        if original.series is not volume.series:
            duplicates[volume] = f"a copy of {original.series.display_name}"
    return duplicates


class EnhancementProfile:
    """Enhancement of each volume relative to the darkest; `samples` is in header order."""

    def __init__(self, samples: PhaseSamples) -> None:
        smoothed = {volume: _smooth_sample(sample) for volume, sample in samples.items()}
        body_mask = _compute_body_mask(smoothed)
        signals = {volume: sample[body_mask].clip(0) for volume, sample in smoothed.items()}
        baseline = min(signals.values(), key=np.mean)
        epsilon = 0.1 * float(baseline.mean()) + 1e-12
        self.mean_enhancements, self.spatial_extents, self._log_ratios = {}, {}, {}
        for volume, signal in signals.items():
            log_ratio = self._log_ratios[volume] = np.log((signal + epsilon) / (baseline + epsilon))
            self.mean_enhancements[volume] = float(
                log_ratio[np.abs(log_ratio) > _MIN_SIGNIFICANT_LOG_RATIO].sum() / log_ratio.size
            )
            gain = (signal - baseline).clip(0)
            self.spatial_extents[volume] = float(
                gain.mean() / (np.percentile(gain, 99.5) + epsilon)
            )
        self.peak_enhancement = max(self.mean_enhancements.values())
        starts_at_baseline = (
            next(iter(self.mean_enhancements.values()))
            <= _MAX_BASELINE_FRACTION * self.peak_enhancement
        )
        self.is_detected = self.peak_enhancement > (
            _MIN_ENHANCEMENT_TO_CONFIRM if starts_at_baseline else _MIN_ENHANCEMENT_TO_REORDER
        )

    def has_contrast(self, volume: FrameStack) -> bool:
        return (
            self.is_detected
            and self.mean_enhancements[volume] > _MAX_BASELINE_FRACTION * self.peak_enhancement
        )

    def has_contrast_arrival_after(self, pre_contrast: FrameStack) -> bool:
        """Return whether an abrupt signal increase follows `pre_contrast`.

        Contrast arrival is abrupt; changes between later phases are gradual.
        """
        enhancements = list(self.mean_enhancements.values())[
            list(self.mean_enhancements).index(pre_contrast) + 1 :
        ]
        early_enhancements = enhancements[: max(len(enhancements) // 4, 1)]
        is_steep = any(
            (log_ratio > _MIN_ARRIVAL_LOG_RATIO).mean() > _MIN_ARRIVAL_FRACTION
            for log_ratio in self._compute_log_ratios(pre_contrast)
        )
        return (
            is_steep
            and self.peak_enhancement > _MIN_ARRIVAL_ENHANCEMENT
            and max(early_enhancements, default=0) > 0.5 * self.peak_enhancement
        )

    def has_steep_increase_after(self, first_volume: FrameStack) -> bool:
        return any(
            (log_ratio > _MIN_ARRIVAL_LOG_RATIO).mean() > _MAX_STEEP_FRACTION_WITHOUT_ARRIVAL
            for log_ratio in self._compute_log_ratios(first_volume)
        )

    def has_only_gradual_change_after(self, first_volume: FrameStack) -> bool:
        """Return whether `first_volume` is post-contrast: later changes are only gradual."""
        has_gradual_change = False
        # In reverse order, cardiac washout resembles a small arrival, so the header order is kept.
        for log_ratio in self._compute_log_ratios(
            first_volume
            if self.peak_enhancement > _MIN_ARRIVAL_ENHANCEMENT
            else next(iter(self.mean_enhancements))
        ):
            increased_fraction, decreased_fraction = (
                (log_ratio > _MIN_SIGNIFICANT_LOG_RATIO).mean(),
                (log_ratio < -_MIN_SIGNIFICANT_LOG_RATIO).mean(),
            )
            if increased_fraction + decreased_fraction > _MIN_CHANGED_FRACTION:
                # Motion causes equal fractions of steep increases and decreases.
                steep_increase_fraction, steep_decrease_fraction = (
                    (log_ratio > _MIN_ARRIVAL_LOG_RATIO).mean(),
                    (log_ratio < -_MIN_ARRIVAL_LOG_RATIO).mean(),
                )
                if steep_increase_fraction > max(
                    _NEGLIGIBLE_FRACTION * increased_fraction, steep_decrease_fraction / 2
                ):
                    return False
                has_gradual_change |= bool(
                    decreased_fraction > _NEGLIGIBLE_FRACTION * increased_fraction
                )
        return has_gradual_change

    def _compute_log_ratios(self, reference_volume: FrameStack) -> list[NDArray[np.float32]]:
        """Return the log ratio of each other volume to `reference_volume` within the body."""
        reference_log_ratio = self._log_ratios[reference_volume]
        return [
            log_ratio - reference_log_ratio
            for log_ratio in self._log_ratios.values()
            if log_ratio is not reference_log_ratio
        ]

    def order_by_extent(self, volumes: list[FrameStack]) -> list[FrameStack]:
        """Return `volumes` forward or reversed, so that contrast spreads from vessels to tissue."""
        return (
            volumes
            if self.spatial_extents[volumes[0]] <= self.spatial_extents[volumes[-1]]
            else volumes[::-1]
        )


def _smooth_sample(sample: NDArray[np.float32]) -> NDArray[np.float32]:
    rows, columns = (size // 2 * 2 for size in sample.shape[1:])
    if not rows or not columns:
        return sample
    return np.mean([sample[:, i:rows:2, j:columns:2] for i in (0, 1) for j in (0, 1)], axis=0)
