"""Scanner and patient artifacts, applied to a three-phase patch."""

import random

import torch
from torch import Tensor
from torch.nn import functional

from maintenance.segmenter.fields import (
    Lattice,
    blur_volumes,
    sample_bernoulli,
    sample_log_uniform,
    uniform,
)
from maintenance.segmenter.scene import Scene


def _add_motion(lattice: Lattice, image: Tensor) -> None:
    """Displace the pre-contrast and late phases by what registration may leave."""
    amplitude_mm = sample_log_uniform(0.1, 1) if sample_bernoulli(0.8) else uniform(1, 3.5)
    half_extent_mm = lattice.position[:, -1:, -1:, -1:]
    for phase in (0, 2):
        shift = lattice.sample_noise(uniform(15, 45), count=3)
        shift += torch.randn(3, 1, 1, 1, device=lattice.device)
        position = (lattice.position + 0.6 * amplitude_mm * shift) / half_extent_mm
        grid = position.flip(0).permute(1, 2, 3, 0)[None]
        image[phase] = functional.grid_sample(
            image[phase][None, None], grid, padding_mode="border", align_corners=True
        )[0, 0]


def _add_ghosts(lattice: Lattice, patch: Scene) -> None:
    """Add ghosts of the heart and of moving edges along a phase-encoding axis."""
    axis = random.choice((0, 2, 2, 1))
    for phase in patch.image:
        pulsation = (phase - 1.5).clamp(min=0) * (1 - patch["breast"])
        ghost = pulsation.roll(random.randint(10, 50), axis) * uniform(
            0, 0.12 if axis == 1 else 0.25
        )
        ghost *= 0.4 + lattice.sample_noise(uniform(1.5, 5))
        edges = phase.roll(random.randint(2, 12), axis) - phase
        phase += ghost + edges * sample_log_uniform(0.01, 0.15)


def _crop_field_of_view(lattice: Lattice, patch: Scene) -> None:
    """Zero the outside of a field of view, as the padding at inference does."""
    for axis, size in enumerate(lattice.shape, start=1):
        for is_start in (True, False):
            if sample_bernoulli(0.22):
                length = random.randint(1, size // 4)
                start = 0 if is_start else size - length
                patch.image.narrow(axis, start, length).zero_()
                patch.labels.narrow(axis, start, length).zero_()


def simulate_slices(image: Tensor, thickness_voxels: float) -> Tensor:
    """Average `image` into axial or sagittal slices, and interpolate them linearly."""
    axis = random.choice((-3, -1))
    index = torch.arange(image.shape[axis], device=image.device)
    centers = torch.arange(-1, len(index) / thickness_voxels + 1, device=image.device)
    distances = (index[:, None] - (centers + random.random()) * thickness_voxels).abs()
    averaging = (uniform(0.2, 0.5) * thickness_voxels + 0.7 - distances).clamp(0, 1)
    interpolation = (1 - distances / thickness_voxels).clamp(min=0)
    matrix = interpolation @ (averaging / averaging.sum(0).clamp(min=1e-6)).T
    matrix /= matrix.sum(1, keepdim=True).clamp(min=1e-6)
    return (image.movedim(axis, -1) @ matrix.T).movedim(-1, axis)


def simulate_acquisition(lattice: Lattice, patch: Scene, is_real: bool) -> None:
    """Degrade the image of `patch` in place; less if it `is_real`, and so has artifacts already."""
    image, noise = patch.image, lattice.sample_noise
    image[1:] = image[0] + (image[1:] - image[0]) * sample_log_uniform(0.8, 1.35)
    if is_real and sample_bernoulli(0.5):
        # Other sequences give another contrast between fat and water.
        pre = image[0].clamp(min=0.02)
        image += pre ** sample_log_uniform(0.75, 1.6) - pre
    if sample_bernoulli(0.4):
        _add_ghosts(lattice, patch)
    if sample_bernoulli(0.7):
        _add_motion(lattice, image)
    image *= patch["coil"] * torch.exp(uniform(0, 0.3) * noise(uniform(30, 70)))
    if sample_bernoulli(0.3):
        # Receiver gain and fat suppression drift between phases.
        image *= torch.exp(uniform(0, 0.06) * noise(40, count=3))
        image[0] *= sample_log_uniform(0.88, 1.1)
    image.copy_(blur_volumes(image, [uniform(0.2, 0.4 if is_real else 0.55)] * 3))
    if sample_bernoulli(0.45):
        thickness_voxels = uniform(1, 2) if sample_bernoulli(0.85) else uniform(2, 3.5)
        image.copy_(simulate_slices(image, thickness_voxels))
    if sample_bernoulli(0.3):
        image[::2] = blur_volumes(image[::2], [uniform(0.3, 0.5)] * 3)
    level = sample_log_uniform(0.004, 0.07) if is_real else sample_log_uniform(0.008, 0.13)
    grain = noise(uniform(0.5, 1.5), count=3) * level * torch.exp(uniform(0, 0.4) * noise(35))
    floor = level * sample_log_uniform(0.5, 4)
    image.copy_(((image + grain).square() + floor**2).sqrt() + grain * uniform(0, 0.4)).clamp_(
        min=0
    )
    if sample_bernoulli(0.22):
        image[2] = image[1]
    _crop_field_of_view(lattice, patch)
