"""Elastic registration of DCE phases, robust to contrast enhancement.

Locally normalized intensities are compared at the points of highest gradient, from coarse to fine.
Points whose intensity changed are downweighted, and the lattice is too coarse and stiff to compress
a tumor, so tumors move with the surrounding tissue.
"""

import math
from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from pipelines.imaging.resampling import downsample_image
from pipelines.imaging.threads import map_in_threads
from pipelines.imaging.volume import Volume
from pipelines.registration.lattice import ControlPointLattice, FloatArray
from pipelines.registration.smoothing import smooth_array

# Voxel size in millimeters, stiffness and iteration count of each level.
PYRAMID_LEVELS = ((8.0, 0.2, 6), (4.0, 0.05, 6), (2.0, 0.025, 6))
MAX_SAMPLE_COUNT = 50_000
# A level has converged when an iteration's mean update is below this, in voxels.
CONVERGENCE_VOXELS = 0.015
# A Gaussian with a sigma of 0.85 voxels, and a box of 5 voxels.
DENOISING_WEIGHTS, WINDOW_WEIGHTS = (math.exp(-0.5 / 0.85**2),), (1.0, 1.0)
# A point whose local mean changes by this log ratio has half weight.
INTENSITY_CHANGE_SCALE = 0.2
# The transform is discarded unless it reduces the residual by this fraction.
MIN_RELATIVE_IMPROVEMENT = 0.02
# It is also discarded when nearly all displacements are below this, because resampling blurs.
MIN_DISPLACEMENT_VOXELS = 0.2
# A correlation below this after registration indicates a spurious match.
MIN_CORRELATION = 0.3
# Registration fails if any local volume changes by more than this factor.
MAX_VOLUME_RATIO = 2.0


@dataclass(frozen=True, eq=False)
class MotionEstimate:
    """The mapping from the fixed phase to a moving phase."""

    # None when the phase should not be resampled.
    transform: sitk.Transform | None = None
    mean_mm: float = 0
    max_mm: float = 0
    # True when the phases do not match, or match only with an implausible volume change.
    failed: bool = False


class _NormalizedImage:
    """An image at one scale, decomposed into local mean and normalized detail."""

    def __init__(self, image: Volume) -> None:
        self.grid = image.grid
        smoothed = smooth_array(image.array, DENOISING_WEIGHTS)
        self.local_mean = smooth_array(smoothed, WINDOW_WEIGHTS)
        detail = smoothed - self.local_mean
        variance = smooth_array(detail * detail, WINDOW_WEIGHTS)
        # The floor prevents normalization from amplifying noise in air.
        self.noise_floor = 0.02 * float(np.percentile(self.local_mean[::2, ::2, ::2], 95)) + 1e-12
        self.normalized = detail / np.sqrt(variance + np.float32(self.noise_floor**2))


def _interpolate_linear(array: FloatArray, indices: FloatArray) -> FloatArray:
    return ndimage.map_coordinates(array, indices.T, order=1, mode="nearest")


def _build_pyramid(image: Volume) -> list[_NormalizedImage]:
    pyramid = []
    for spacing_mm, _, _ in reversed(PYRAMID_LEVELS):
        image = downsample_image(image, spacing_mm)
        pyramid.append(_NormalizedImage(image))
    return pyramid[::-1]


class _PyramidLevel:
    """The fixed phase at one scale, reduced to its high-gradient sample points."""

    def __init__(self, fixed: _NormalizedImage, lattice: ControlPointLattice) -> None:
        self.spacing, self.max_index = fixed.grid.spacing, np.subtract(fixed.grid.shape, 1)
        rng = np.random.default_rng(0)
        tissue = np.flatnonzero(fixed.local_mean > 4 * fixed.noise_floor)
        sample_count = min(MAX_SAMPLE_COUNT, max(len(tissue) // 8, 2000))
        sampled = tissue[rng.random(len(tissue)) * len(tissue) < 2 * sample_count]
        # Jitter the points off the voxel centers, or interpolation would bias toward half-voxel
        # shifts.
        voxels = np.column_stack(np.unravel_index(sampled, fixed.grid.shape))
        indices = voxels + rng.uniform(-0.5, 0.5, voxels.shape)
        differences = map_in_threads(
            lambda step: (
                _interpolate_linear(fixed.normalized, indices + step)
                - _interpolate_linear(fixed.normalized, indices - step)
            ),
            list(np.eye(3) / 2),
        )
        gradients = np.column_stack(differences) / self.spacing
        selected = np.sort(np.argsort(-(gradients**2).sum(axis=1), kind="stable")[:sample_count])
        self.indices, self.gradients = indices[selected], gradients[selected]
        self.outer_products = (self.gradients[:, :, None] * self.gradients[:, None]).reshape(-1, 9)
        self.normalized = _interpolate_linear(fixed.normalized, self.indices)
        self.local_mean = _interpolate_linear(fixed.local_mean, self.indices) + fixed.noise_floor
        self.interpolation = lattice.build_interpolation_matrix(fixed.grid.to_lps(self.indices))

    def transform_indices(self, displacements: FloatArray) -> FloatArray:
        return self.indices + (self.interpolation @ displacements) / self.spacing

    def compute_residuals(self, moving: _NormalizedImage, displacements: FloatArray) -> FloatArray:
        return self.normalized - _interpolate_linear(
            moving.normalized, self.transform_indices(displacements)
        )

    def compute_weights(self, moving: _NormalizedImage, displacements: FloatArray) -> FloatArray:
        """Return weights near 1 in unenhanced tissue and 0 outside the field of view."""
        positions = self.transform_indices(displacements)
        local_mean = np.abs(_interpolate_linear(moving.local_mean, positions)) + moving.noise_floor
        log_ratio = np.log(local_mean / self.local_mean)
        inside = ((positions >= 0) & (positions <= self.max_index)).all(axis=1)
        return inside / (1 + ((log_ratio - np.median(log_ratio)) / INTENSITY_CHANGE_SCALE) ** 2)


class MotionEstimator:
    """Registers moving phases to one fixed phase on the same grid."""

    def __init__(self, fixed: Volume) -> None:
        self.lattice = ControlPointLattice(fixed.grid)
        self.min_displacement_mm = MIN_DISPLACEMENT_VOXELS * fixed.grid.spacing.min()
        self.levels = [
            _PyramidLevel(scaled_image, self.lattice) for scaled_image in _build_pyramid(fixed)
        ]

    def estimate_motion(self, moving: Volume) -> MotionEstimate:
        if not all(level.gradients.any() for level in self.levels):
            return MotionEstimate()
        pyramid = _build_pyramid(moving)
        for stiffness_factor in (1, 20):
            displacements = self._fit_displacements(pyramid, stiffness_factor)
            if not self._is_improvement(pyramid[-1], displacements):
                return MotionEstimate()
            if self._compute_correlation(pyramid[-1], displacements) < MIN_CORRELATION:
                return MotionEstimate(failed=True)
            distances = np.linalg.norm(self.levels[-1].interpolation @ displacements, axis=1)
            mean_mm = float(distances.mean())
            if np.percentile(distances, 99) < self.min_displacement_mm:
                return MotionEstimate(mean_mm=mean_mm)
            determinants = self.lattice.compute_jacobian_determinants(displacements)
            if determinants.min() > 1 / MAX_VOLUME_RATIO and determinants.max() < MAX_VOLUME_RATIO:
                max_mm = float(np.linalg.norm(displacements, axis=1).max())
                return MotionEstimate(self.lattice.create_transform(displacements), mean_mm, max_mm)
        return MotionEstimate(mean_mm=mean_mm, failed=True)

    def _fit_displacements(
        self, pyramid: list[_NormalizedImage], stiffness_factor: float
    ) -> FloatArray:
        displacements: FloatArray = np.zeros((self.lattice.size, 3))
        for level, moving, (_, stiffness, iterations) in zip(
            self.levels, pyramid, PYRAMID_LEVELS, strict=True
        ):
            point_weights = level.compute_weights(moving, displacements)
            for _ in range(iterations):
                residuals = level.compute_residuals(moving, displacements)
                residual_scale = 2 * np.median(np.abs(residuals)) + 1e-3
                weights = point_weights / (1 + (residuals / residual_scale) ** 2)
                hessians = (
                    level.interpolation.T @ (weights[:, None] * level.outer_products)
                ).reshape(-1, 3, 3)
                forces = level.interpolation.T @ ((weights * residuals)[:, None] * level.gradients)
                traces = np.trace(hessians, axis1=1, axis2=2)
                mean_trace = (traces**2).sum() / (3 * traces.sum() + 1e-12) + 1e-12
                previous = displacements
                displacements = self.lattice.solve_displacements(
                    displacements, hessians, forces, mean_trace * stiffness * stiffness_factor
                )
                step = np.linalg.norm((displacements - previous) / level.spacing, axis=1)
                if (traces * step).sum() <= CONVERGENCE_VOXELS * traces.sum():
                    break
        return displacements

    def _is_improvement(self, moving: _NormalizedImage, displacements: FloatArray) -> bool:
        level = self.levels[-1]
        point_weights = level.compute_weights(moving, displacements)
        initial_error, final_error = (
            (point_weights * np.abs(level.compute_residuals(moving, scale * displacements))).sum()
            for scale in (0, 1)
        )
        return bool(final_error < (1 - MIN_RELATIVE_IMPROVEMENT) * initial_error)

    def _compute_correlation(self, moving: _NormalizedImage, displacements: FloatArray) -> float:
        level = self.levels[-1]
        fixed_values, moving_values = (
            level.normalized,
            _interpolate_linear(moving.normalized, level.transform_indices(displacements)),
        )
        return float(
            (fixed_values * moving_values).sum()
            / (np.sqrt((fixed_values**2).sum() * (moving_values**2).sum()) + 1e-12)
        )
