"""Translation-only registration of two sequences by mutual information."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from pipelines.imaging.resampling import (
    downsample_image,
    get_corner_points,
    get_slices_around_points,
)
from pipelines.imaging.volume import Volume

Vector = NDArray[np.float64]

SAMPLE_COUNT = 8000
BIN_COUNT = 16
SEARCH_DIRECTIONS = np.concatenate([np.eye(3), -np.eye(3)])
LOCAL_STEPS_MM = (2.0, 1.0, 0.5)
MAX_LOCAL_TRANSLATION_MM = 12
# The header geometry is overridden only if the similarity improves by this fraction.
MIN_RELATIVE_IMPROVEMENT = 0.05
# Without a shared frame of reference, the similarity must reach MIN_SIMILARITY and drop by
# MIN_SIMILARITY_DROP at an offset of PROBE_OFFSET_MM.
MIN_SIMILARITY = 0.25
MIN_SIMILARITY_DROP = 0.15
PROBE_OFFSET_MM = 6
# A larger lateral translation could match the contralateral breast.
MAX_LATERAL_TRANSLATION_MM = 40


class _MutualInformationMetric:
    """Normalized mutual information, from 0 to 1, at random points of `fixed`."""

    def __init__(
        self, fixed: Volume, moving: Volume, initial_translation: Vector, margin_mm: float
    ) -> None:
        rng = np.random.default_rng(0)
        indices = rng.uniform(0, np.subtract(fixed.grid.shape, 1), (SAMPLE_COUNT, 3))
        points = fixed.grid.to_lps(indices)
        cropped = moving.crop(
            get_slices_around_points(
                moving.grid, get_corner_points(fixed.grid) + initial_translation, margin_mm
            )
        )
        self.moving = downsample_image(cropped, fixed.grid.spacing.min())
        moving_values = self._interpolate_moving(points + initial_translation)
        is_overlapping = np.isfinite(moving_values)
        self.points = points[is_overlapping]
        fixed_values = ndimage.map_coordinates(fixed.array, indices[is_overlapping].T, order=1)
        self.fixed_bins = np.searchsorted(_compute_bin_edges(fixed_values), fixed_values)
        self.bin_edges = _compute_bin_edges(moving_values[is_overlapping])

    def _interpolate_moving(self, points: Vector) -> Vector:
        indices = self.moving.grid.to_index(points).T
        return ndimage.map_coordinates(self.moving.array, indices, order=1, cval=np.nan)

    def compute_similarity(self, translation: Vector) -> float:
        values = self._interpolate_moving(self.points + translation)
        is_overlapping = np.isfinite(values)
        if is_overlapping.sum() < max(SAMPLE_COUNT / 8, 0.6 * len(values)):
            return 0
        joint_bins = self.fixed_bins[is_overlapping] * BIN_COUNT + np.searchsorted(
            self.bin_edges, values[is_overlapping]
        )
        joint_histogram = np.bincount(joint_bins, minlength=BIN_COUNT**2).reshape(
            BIN_COUNT, BIN_COUNT
        ) / len(joint_bins)
        marginal_entropy = _compute_entropy(joint_histogram.sum(axis=0)) + _compute_entropy(
            joint_histogram.sum(axis=1)
        )
        return (
            2 * (1 - _compute_entropy(joint_histogram) / marginal_entropy)
            if marginal_entropy
            else 0
        )

    def optimize_translation(self, translation: Vector, steps_mm: tuple[float, ...]) -> Vector:
        best_score = self.compute_similarity(translation)
        for step in steps_mm:
            for _ in range(8):
                scores = [
                    self.compute_similarity(translation + step * direction)
                    for direction in SEARCH_DIRECTIONS
                ]
                if max(scores) <= best_score:
                    break
                best_score, translation = (
                    max(scores),
                    translation + step * SEARCH_DIRECTIONS[np.argmax(scores)],
                )
        return translation


def _compute_bin_edges(values: Vector) -> Vector:
    low, high = np.percentile(values, (0.5, 99.5)) if len(values) else (0, 1)
    return np.linspace(low, high, BIN_COUNT + 1)[1:-1]


def _compute_entropy(probabilities: Vector) -> float:
    probabilities = probabilities[probabilities > 0]
    return float(-(probabilities * np.log(probabilities)).sum())


def refine_translation(region: Volume, moving: Volume) -> Vector:
    """Return the translation from `region` to `moving` in a shared frame of reference.

    The result is zero unless it improves on the header geometry.
    """
    zero_translation = np.zeros(3)
    metric = _MutualInformationMetric(region, moving, zero_translation, MAX_LOCAL_TRANSLATION_MM)
    translation = metric.optimize_translation(zero_translation, LOCAL_STEPS_MM)
    is_improvement = (
        metric.compute_similarity(translation)
        > (1 + MIN_RELATIVE_IMPROVEMENT) * metric.compute_similarity(zero_translation) + 0.005
    )
    return (
        translation
        if is_improvement and np.linalg.norm(translation) <= MAX_LOCAL_TRANSLATION_MM
        else zero_translation
    )


def search_translation(fixed: Volume, region: Volume, moving: Volume) -> Vector | None:
    """Return the translation from `region` to `moving` across frames of reference.

    The result is None unless the similarity has a high, sharp maximum.
    """
    center_offset = get_corner_points(moving.grid).mean(axis=0) - get_corner_points(
        fixed.grid
    ).mean(axis=0)
    candidates = []
    for initial_translation in (np.zeros(3), center_offset * (0, 1, 1)):
        global_metric = _MutualInformationMetric(fixed, moving, initial_translation, np.inf)
        coarse_translation = global_metric.optimize_translation(initial_translation, (16, 8, 4))
        metric = _MutualInformationMetric(
            region, moving, coarse_translation, MAX_LOCAL_TRANSLATION_MM + PROBE_OFFSET_MM
        )
        translation = metric.optimize_translation(coarse_translation, LOCAL_STEPS_MM)
        score = metric.compute_similarity(translation)
        neighbor_score = max(
            metric.compute_similarity(translation + PROBE_OFFSET_MM * direction)
            for direction in SEARCH_DIRECTIONS
        )
        is_sharp = neighbor_score < (1 - MIN_SIMILARITY_DROP) * score
        if (
            min(score, global_metric.compute_similarity(translation)) >= MIN_SIMILARITY
            and is_sharp
            and abs(translation[0]) <= MAX_LATERAL_TRANSLATION_MM
        ):
            candidates.append((score, translation))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None
