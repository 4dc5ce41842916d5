"""Insert parenchymal enhancement, tumors, lymph nodes and benign findings into a patch."""

import math
import random
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from maintenance.segmenter.fields import (
    Lattice,
    blur_volumes,
    paint_tissue,
    sample_bernoulli,
    sample_log_uniform,
    sample_rotation,
    uniform,
)
from maintenance.segmenter.scene import Scene

# The weakest early enhancement of a tumor, in units of unenhanced FGT.
MIN_ENHANCEMENT = 0.5
SMALL_RADIUS_MM = 6


def add_parenchymal_enhancement(lattice: Lattice, patch: Scene, max_level: float) -> None:
    """Enhance the FGT: diffuse, patchy, stippled or regional, and mostly persistent."""
    noise = lattice.sample_noise
    level = max_level * random.choice((uniform(0, 0.15), uniform(0.1, 0.45), uniform(0.35, 1)))
    pattern = torch.ones_like(patch["fgt"])
    if sample_bernoulli(0.85):
        pattern += uniform(0.05, 0.4) * noise(uniform(0.8, 1.8), uniform(1, 2))
        pattern += uniform(0.05, 0.35) * noise(uniform(2.5, 7))
        pattern *= torch.exp(uniform(0, 0.4) * noise(uniform(12, 40)).clamp(max=1.2))
    early = level * pattern.clamp(0.05, 2)
    if sample_bernoulli(0.55):
        early += uniform(0.3, 1.2) * (noise(uniform(0.8, 1.5)) - uniform(1, 2.6)).clamp(0, 1)
    late = early * (uniform(1.05, 2.2) + uniform(0, 0.12) * noise(4)) + uniform(0, 0.25) * level
    signal = patch["fgt"] * patch.image[0].clamp(max=1.2)
    patch.image[1].addcmul_(signal, early)
    patch.image[2].addcmul_(signal, late)


def add_vessels(lattice: Lattice, patch: Scene) -> None:
    """Insert tortuous veins, which are the commonest false lesions."""
    vessels = lattice.sample_tubes(uniform(7, 18), uniform(1, 3))
    vessels *= patch["soft_tissue"] * (1 - patch["tumor"]) * (1 - patch["node"])
    # Flow and partial volume make the signal of a vein uneven.
    level = uniform(0.9, 3.3) * torch.exp(uniform(0, 0.3) * lattice.sample_noise(uniform(2, 8)))
    paint_tissue(patch.image, vessels, uniform(0.6, 1.2), level, level * uniform(0.55, 1.05))
    patch["vessel"].copy_(torch.maximum(patch["vessel"], vessels))
    patch["fgt"].mul_(1 - vessels)


def add_foci(lattice: Lattice, patch: Scene) -> None:
    """Insert enhancing dots of under 5 mm, which BI-RADS counts as background."""
    density = sample_log_uniform(2e-4, 4e-3) * (0.15 + patch["fgt"]) * patch["soft_tissue"]
    seeds = (torch.rand_like(density) < density) * (0.3 + 0.7 * torch.rand_like(density))
    sigma = uniform(0.45, 0.85)
    foci = blur_volumes(seeds, (sigma,) * 3) * (2 * math.pi * sigma**2) ** 1.5 * uniform(0.6, 1.6)
    foci *= 1 - patch["tumor"]
    patch.image[0] += foci * uniform(0, 0.4) * (1 - patch.image[0])
    patch.image[1] += foci
    patch.image[2] += foci * uniform(0.8, 1.7)


@cache
def _create_lattice(size: int, device: torch.device) -> Lattice:
    return Lattice((size,) * 3, 1, device)


class Insertion:
    """A lesion's 1 mm lattice, and the region of a 2 mm patch that it covers."""

    def __init__(self, patch: Scene, index: Sequence[int], radius_mm: float) -> None:
        half = 2 * math.ceil((1.7 * radius_mm + 4) / 4)
        self.radius_mm = radius_mm
        self.lattice = _create_lattice(4 * half, patch.channels.device)
        bounds = [
            (max(center - half, 0), min(center + half, size), center - half)
            for center, size in zip(index, patch.channels.shape[1:], strict=True)
        ]
        self.region = Scene(patch.channels[:, *(slice(low, high) for low, high, _ in bounds)])
        self._crop = tuple(slice(low - start, high - start) for low, high, start in bounds)

    def sample_position(self, elongation: float) -> Tensor:
        """Return coordinates in radii of a randomly oriented and shifted ellipsoid."""
        radii = [
            [self.radius_mm * sample_log_uniform(1 / elongation, elongation)] for _ in range(3)
        ]
        position = self.lattice.transform_position(sample_rotation(2) / torch.tensor(radii))
        return position + uniform(-0.7, 0.7) / self.radius_mm

    def downsample(self, *volumes: Tensor) -> Tensor:
        return functional.avg_pool3d(torch.stack(volumes), 2)[:, *self._crop]

    def set_label(self, name: str, fraction: Tensor) -> None:
        """Give `fraction` the label `name`, with more loss weight the smaller the lesion is."""
        for other in ("fgt", "vessel"):
            self.region[other].mul_(1 - fraction)
        self.region[name].copy_(torch.maximum(self.region[name], fraction))
        neighborhood = functional.max_pool3d((fraction[None] > 0.2).float(), 3, 1, 1)[0]
        weight = self.region[f"{name}_weight"]
        weight.copy_(
            torch.maximum(weight, neighborhood * min(10, max(1, (13 / self.radius_mm) ** 2)))
        )


def _sample_mass(insertion: Insertion) -> tuple[Tensor, Tensor, Tensor]:
    """Return the fraction, and the early and late enhancement relative to the lesion's level."""
    noise, radius = insertion.lattice.sample_noise, insertion.radius_mm
    roughness = uniform(0, 0.15) if sample_bernoulli(0.25) else uniform(0.4, 1)
    position = insertion.sample_position(1.35)
    distance = position.norm(dim=0) + roughness * uniform(0.05, 0.22) * noise(
        max(1.5, radius * uniform(0.2, 0.45))
    )
    depth_mm = (1 - distance) * radius + roughness * uniform(0, min(1.3, radius / 6)) * noise(
        uniform(0.8, 2)
    )
    fraction = (0.5 + depth_mm / uniform(1, 1 + 2.5 * roughness)).clamp(0, 1)
    if sample_bernoulli(0.3 * roughness):
        spicules = (1 - noise(uniform(2, 4), count=2).norm(dim=0) * 2.5).clamp(0, 1)
        fraction = torch.maximum(fraction, spicules * (1 + depth_mm / (0.6 * radius)).clamp(0, 1))
    early = 1 + uniform(0.03, 0.12 + 0.18 * roughness) * noise(uniform(1, 4))
    late = early * (1 + uniform(0, 0.14) * roughness * noise(uniform(1.5, 4)))
    if radius > 6 and sample_bernoulli(0.45):
        rim_mm = uniform(1.8, max(3, 0.45 * radius))
        core = ((depth_mm - rim_mm + 1.3 * roughness * noise(3)) / uniform(1, 4) + 0.5).clamp(0, 1)
        loss = min(1, uniform(0.4, 1.25))
        early, late = (
            early * (1 - core * loss),
            late * (1 - core * loss * min(1, uniform(0.4, 1.4))),
        )
    return fraction, early, late


def _sample_non_mass(insertion: Insertion) -> tuple[Tensor, Tensor, Tensor]:
    noise = insertion.lattice.sample_noise
    distance = insertion.sample_position(1.6).norm(dim=0)
    distance += uniform(0, 0.18) * noise(insertion.radius_mm * 0.35)
    envelope = (0.5 + (1 - distance) * insertion.radius_mm / uniform(1, 5)).clamp(0, 1)
    clumps = noise(uniform(1.2, 3.8), uniform(1, 2)) + uniform(-0.1, 1)
    early = 1 + uniform(0.05, 0.25) * noise(uniform(1, 4))
    return envelope * (0.5 + uniform(1.2, 5) * clumps).clamp(0, 1), early, early


def _sample_real_tumor(insertion: Insertion, template: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Resample `template`, whose half-width is two equivalent radii of its tumor."""
    grid = (insertion.sample_position(1.2) / 2).permute(1, 2, 3, 0)[None]
    fraction, early, late = functional.grid_sample(template[None], grid, align_corners=True)[0]
    return fraction, early, late


def _sample_kinetics(min_early: float, min_late: float, radius_mm: float) -> tuple[float, float]:
    """Return an early enhancement and a late ratio, of which one exceeds its minimum."""
    if radius_mm > 5 and sample_bernoulli(0.08):
        early = uniform(0.3, 0.7)
        if (late := min_late + uniform(0.4, 0.9)) < 3.5 * early:
            return early, late / early
    early = min_early + 1.7 * random.random() ** 1.7
    return early, uniform(0.6, 1.15) if sample_bernoulli(0.65) else uniform(1.1, 1.55)


def _insert_tumor(
    patch: Scene,
    index: Sequence[int],
    min_levels: Sequence[float],
    max_radius_mm: float,
    templates: Sequence[Tensor],
) -> None:
    kind = random.choices(("mass", "non-mass", "real"), (0.68, 0.16, 0.16))[0]
    if max_radius_mm <= SMALL_RADIUS_MM:
        kind = "mass"
    if kind == "non-mass":
        insertion = Insertion(patch, index, sample_log_uniform(7, max_radius_mm))
        shape = _sample_non_mass(insertion)
    elif kind == "real":
        insertion = Insertion(patch, index, sample_log_uniform(4, 0.6 * max_radius_mm))
        shape = _sample_real_tumor(insertion, random.choice(templates))
    else:
        if max_radius_mm <= SMALL_RADIUS_MM or sample_bernoulli(0.3):
            radius = 3 + (SMALL_RADIUS_MM - 3) * random.random() ** 1.5
        else:
            radius = sample_log_uniform(SMALL_RADIUS_MM, max_radius_mm)
        insertion = Insertion(patch, index, radius)
        shape = _sample_mass(insertion)
    region = insertion.region
    fraction, early, late = insertion.downsample(*shape)
    fraction = fraction * region["soft_tissue"].clamp(
        min=float(sample_bernoulli(0.1) and insertion.radius_mm < 9)
    )
    if kind == "non-mass" and sample_bernoulli(0.4) and region["fgt"].mean() > 0.15:
        fraction = fraction * (1.5 * region["fgt"]).clamp(max=1)
    # In fat, a tumor need not outdo the parenchyma.
    fgt_share = min(1, 2.5 * float(region["fgt"].mean()))
    min_early, min_late = (
        MIN_ENHANCEMENT + (level - MIN_ENHANCEMENT) * max(0.35, fgt_share) for level in min_levels
    )
    # Below this radius, faint enhancement cannot be told from a benign focus.
    min_early += 0.15 * (insertion.radius_mm < 5)
    level, late_ratio = _sample_kinetics(min_early, min_late, insertion.radius_mm)
    signal = uniform(0.8, 1.2) if level < min_early + 0.4 else uniform(0.65, 1.3)
    pre = signal * (1 + uniform(0, 0.1) * torch.randn_like(fraction))
    if sample_bernoulli(0.6):
        # Most tumors are invisible within FGT before contrast.
        pre = pre.lerp(region.image[0].clamp(0.6, 1.5), region["fgt"])
    paint_tissue(region.image, fraction, pre, level * early, level * late_ratio * late)
    if insertion.radius_mm > 7 and sample_bernoulli(0.12):
        clip_mm = insertion.lattice.position.norm(dim=0) - uniform(2, 4.5)
        region.image.mul_(1 - insertion.downsample(insertion.lattice.compute_fraction(clip_mm)))
    insertion.set_label("tumor", fraction)
    region["node"].mul_(1 - fraction)


def add_tumors(lattice: Lattice, patch: Scene, templates: Sequence[Tensor]) -> None:
    """Insert tumors that enhance more than most of the FGT of `patch`."""
    weights = (patch["fgt"] > 0.6) * patch["fgt_weight"].clamp(max=1)
    subtractions, total = patch.image[1:] - patch.image[0], weights.sum() + 20
    means = (weights * subtractions).sum((1, 2, 3), keepdim=True) / total
    deviations = ((weights * (subtractions - means) ** 2).sum((1, 2, 3)) / total).sqrt()
    levels = means.flatten() + uniform(0.4, 1) * deviations + 0.2
    min_levels = levels.clamp(MIN_ENHANCEMENT, 2).tolist()
    # Small tumors are many to a patch, since each has few voxels to learn from.
    count = random.choice((0, 1, 4, 10, 16, 22, 28))
    indices = lattice.sample_indices(
        patch["tumor_site"] * (1 + 3 * patch["vessel"] + 8 * patch["nipple"]), count
    )
    for rank, index in enumerate(indices):
        if all(math.dist(index, other) > 9 for other in indices[:rank]):
            max_radius_mm = 36 if rank == 0 else 15 if rank < 5 else SMALL_RADIUS_MM
            _insert_tumor(patch, index, min_levels, max_radius_mm, templates)


def add_nodes(lattice: Lattice, patch: Scene) -> None:
    """Insert axillary nodes: reniform with a fatty hilum, or solid."""
    for index in lattice.sample_indices(patch["node_site"], random.choice((0, 1, 2, 3, 5, 8))):
        radius = sample_log_uniform(2.2, 7) if sample_bernoulli(0.88) else uniform(7, 13)
        insertion = Insertion(patch, index, radius)
        position, local = insertion.sample_position(1.45), insertion.lattice
        distance = position.norm(dim=0) + uniform(0, 0.1) * local.sample_noise(radius / 2)
        cortex = local.compute_fraction((distance - 1) * radius)
        if sample_bernoulli(0.65):
            position[0] -= uniform(0.3, 0.8)
            cortex *= local.compute_fraction((uniform(0.5, 0.8) - position.norm(dim=0)) * radius)
        fraction = insertion.downsample(cortex)[0] * insertion.region["soft_tissue"]
        level = uniform(0.6, 2.3)
        paint_tissue(
            insertion.region.image, fraction, uniform(0.8, 1.35), level, level * uniform(0.6, 1.05)
        )
        insertion.set_label("node", fraction)


def add_benign_findings(lattice: Lattice, patch: Scene) -> None:
    """Insert cysts, hematomas and signal voids, which hardly enhance."""
    for index in lattice.sample_indices(patch["tumor_site"], random.choice((0, 0, 1, 2, 4))):
        insertion = Insertion(patch, index, radius := sample_log_uniform(2.5, 14))
        distance_mm = (insertion.sample_position(1.5).norm(dim=0) - 1) * radius
        fraction = insertion.downsample(insertion.lattice.compute_fraction(distance_mm))[0]
        fraction = fraction * insertion.region["soft_tissue"] * (1 - insertion.region["tumor"])
        signal = random.choice((uniform(0, 0.7), uniform(0.7, 1.2), uniform(1.2, 2.8)))
        level = uniform(0, 0.25) / max(1, signal) ** 2
        paint_tissue(insertion.region.image, fraction, signal, level, level * uniform(1, 2))
        insertion.region["vessel"].mul_(1 - fraction)
        insertion.region["fgt_weight"].mul_(1 - fraction)
