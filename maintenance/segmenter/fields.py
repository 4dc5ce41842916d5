"""Random fields and shape primitives on a voxel grid, indexed (z, y, x) in LPS."""

import math
import random
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

uniform = random.uniform
type Scalar = Tensor | float


def sample_log_uniform(low: float, high: float) -> float:
    return math.exp(uniform(math.log(low), math.log(high)))


def sample_bernoulli(probability: float) -> bool:
    return random.random() < probability


def sample_rotation(sigma_radians: float) -> Tensor:
    skew = torch.randn(3, 3) * sigma_radians / math.sqrt(2)
    return torch.matrix_exp(skew - skew.T)


@cache
def _create_gaussian_basis(size: int, sigma: float, device: torch.device) -> Tensor:
    """Return a matrix that maps white noise to `size` correlated samples of unit variance."""
    centers = torch.arange(-2 * sigma, size + 2 * sigma, max(1, 1.3 * sigma), device=device)
    basis = torch.exp(-0.5 * ((torch.arange(size, device=device)[:, None] - centers) / sigma) ** 2)
    return basis / basis.norm(dim=1, keepdim=True)


@cache
def _create_blur_matrix(size: int, sigma: float, device: torch.device) -> Tensor:
    index = torch.arange(size, device=device)
    kernel = torch.exp(-0.5 * ((index[:, None] - index) / sigma) ** 2)
    return kernel / kernel.sum(1, keepdim=True)


def _apply_separable(volumes: Tensor, z: Tensor, y: Tensor, x: Tensor) -> Tensor:
    planes = y @ volumes @ x.T
    return (z @ planes.flatten(-2)).unflatten(-1, planes.shape[-2:])


def _quantize_sigma(sigma: float) -> float:
    """Round `sigma` to a geometric series, which bounds the size of the matrix caches."""
    return float(1.12 ** round(math.log(max(sigma, 0.2), 1.12)))


def blur_volumes(volumes: Tensor, sigmas: Sequence[float]) -> Tensor:
    """Gaussian-filter the last three axes of `volumes`, with `sigmas` in voxels."""
    matrices = (
        _create_blur_matrix(size, _quantize_sigma(sigma), volumes.device)
        for size, sigma in zip(volumes.shape[-3:], sigmas, strict=True)
    )
    return _apply_separable(volumes, *matrices)


def paint_tissue(image: Tensor, fraction: Tensor, pre: Scalar, early: Scalar, late: Scalar) -> None:
    """Blend a tissue with signal `pre` and relative enhancements `early`, `late` into `image`."""
    for phase, signal in zip(image, (pre, pre * (1 + early), pre * (1 + late)), strict=True):
        phase.addcmul_(fraction, signal - phase)


class Lattice:
    """An isotropic voxel grid centered on the origin."""

    def __init__(self, shape: Sequence[int], spacing_mm: float, device: torch.device) -> None:
        self.shape, self.spacing_mm, self.device = tuple(shape), spacing_mm, device
        axes = [(torch.arange(size, device=device) - (size - 1) / 2) * spacing_mm for size in shape]
        self.position = torch.stack(torch.meshgrid(*axes, indexing="ij"))

    def sample_noise(self, sigma_mm: float, y_stretch: float = 1, count: int = 0) -> Tensor:
        """Return smooth unit-variance noise; a positive `count` stacks that many fields."""
        bases = [
            _create_gaussian_basis(
                size, _quantize_sigma(max(0.4, sigma_mm * stretch / self.spacing_mm)), self.device
            )
            for size, stretch in zip(self.shape, (1, y_stretch, 1), strict=True)
        ]
        shape = [count] * (count > 0) + [basis.shape[1] for basis in bases]
        return _apply_separable(torch.randn(shape, device=self.device), *bases)

    def transform_position(self, matrix: Tensor) -> Tensor:
        return (matrix.to(self.device) @ self.position.flatten(1)).view_as(self.position)

    def compute_fraction(self, distance_mm: Tensor) -> Tensor:
        """Return the partial volume of the region where `distance_mm` is negative."""
        return (0.5 - distance_mm / self.spacing_mm).clamp_(0, 1)

    def sample_tubes(self, sigma_mm: float, radius_mm: float) -> Tensor:
        """Return the partial volume of tubes along the joint zero set of two noise fields."""
        fields = self.sample_noise(sigma_mm, uniform(1, 2.2), count=2)
        fields += uniform(0, 0.12) * self.sample_noise(sigma_mm / 4, count=2)
        slopes = torch.stack(torch.gradient(fields, spacing=self.spacing_mm, dim=(1, 2, 3)))
        gram = (slopes * slopes).sum(0)
        determinant = gram[0] * gram[1] - (slopes[:, 0] * slopes[:, 1]).sum(0) ** 2
        offset = fields[0] * slopes[:, 1] - fields[1] * slopes[:, 0]
        distance = ((offset * offset).sum(0) / (determinant + 0.004 / sigma_mm**4)).sqrt()
        distance = torch.maximum(distance, fields.abs().amax(0) * sigma_mm * 0.5)
        radius = radius_mm * (0.8 + 0.35 * self.sample_noise(12)).clamp(0, 1.4)
        return self.compute_fraction(distance - radius) * (radius / 0.8).clamp(max=1)

    def sample_indices(self, weights: Tensor, count: int) -> list[list[int]]:
        """Return `count` voxel indices drawn by `weights`, or none if `weights` is near empty."""
        coarse = weights[::2, ::2, ::2]
        cumulative = coarse.flatten().cumsum(0)
        if count == 0 or cumulative[-1] < 10:
            return []
        draws = torch.rand(count, device=self.device) * cumulative[-1] * 0.9999
        rows, columns = coarse.shape[1:]
        return [
            [2 * (flat // (rows * columns)), 2 * (flat // columns % rows), 2 * (flat % columns)]
            for flat in torch.searchsorted(cumulative, draws).tolist()
        ]
