"""Training patches, cut from simulated chests and from the real training cases."""

import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from maintenance.segmenter import anatomy, lesions
from maintenance.segmenter.acquisition import simulate_acquisition, simulate_slices
from maintenance.segmenter.fields import (
    Lattice,
    blur_volumes,
    sample_bernoulli,
    sample_log_uniform,
    sample_rotation,
    uniform,
)
from maintenance.segmenter.scene import LABELS, SCENE_SPACING_MM, Scene

SPACING_MM = 2.0
REAL_FRACTION = 0.5
# Extra loss weight, so that the many small inserted tumors do not outweigh the real ones.
REAL_TUMOR_EMPHASIS = 1.5
PHANTOM_FRACTION = 0.13
PATCHES_PER_SCENE = 20
# Simulated scenes reach this far to the patient's left.
SCENE_EDGE_MM = 195


@dataclass(frozen=True)
class TrainingProfile:
    batch_size: int
    uses_per_patch: int
    patch_shape: tuple[int, int, int]
    buffer_capacity: int
    scene_shape: tuple[int, int, int]
    scene_capacity: int


GPU_PROFILE = TrainingProfile(12, 7, (64, 96, 96), 1400, (128, 224, 256), 48)
CPU_PROFILE = TrainingProfile(2, 4, (48, 64, 64), 400, (100, 190, 150), 30)


def load_scenes(path: Path, device: torch.device) -> dict[str, Scene]:
    """Read the archive that `prepare.write_archive` wrote."""
    cases: dict[str, dict[str, Tensor]] = {}
    with np.load(path) as archive:
        for key, array in archive.items():
            case, name = key.split(".")
            cases.setdefault(case, {})[name] = torch.tensor(array, device=device) / 255
    defaults = {"vessel": 0, "vessel_weight": 0, "coil": 1}
    return {
        case: Scene.stack(image=10 * maps.pop("image") ** 2, **(defaults | maps))
        for case, maps in cases.items()
    }


def create_tumor_template(scene: Scene) -> Tensor:
    """Return the fraction and relative enhancements of the tumor, within two equivalent radii."""
    tumor, image = scene["tumor"].float(), scene.image.float()
    radius = float(3 * tumor.sum() / (4 * torch.pi)) ** (1 / 3)
    subtractions = image[1:] - image[0]
    subtractions /= subtractions[:, tumor > 0.5].quantile(0.6, dim=1).view(2, 1, 1, 1)
    center = (tumor > 0.5).nonzero().float().mean(0)
    offsets = Lattice((48,) * 3, 4 * radius / 47, tumor.device).position
    return _resample(torch.cat([tumor[None], subtractions]), offsets + center.view(3, 1, 1, 1))


def erase_tumor(scene: Scene) -> Scene:
    """Return a copy of `scene` whose tumor no longer enhances, as after a complete response."""
    copy = Scene(scene.channels.clone())
    extent = torch.maximum(scene["tumor"], 1 - scene["tumor_weight"]).float()
    fraction = (3 * blur_volumes(extent, (1.5,) * 3)).clamp(max=1)
    copy.image[1:] -= 0.95 * fraction * (scene.image[1:] - scene.image[0])
    copy["tumor_site"].add_(0.3 * scene["tumor"])
    copy["fgt_weight"].mul_(1 - extent)
    copy["tumor_weight"].fill_(1)
    copy["tumor"].zero_()
    return copy


def _resample(channels: Tensor, index: Tensor) -> Tensor:
    """Sample `channels` at `index`, converting only the region that it spans to float32."""
    low, high = (bound.tolist() for bound in index.flatten(1).aminmax(dim=1))
    starts = [
        min(max(int(x), 0), size - 2) for x, size in zip(low, channels.shape[1:], strict=True)
    ]
    channels = channels[
        :, *(slice(a, max(a, int(b)) + 2) for a, b in zip(starts, high, strict=True))
    ]
    index = index - index.new_tensor(starts).view(3, 1, 1, 1)
    last = torch.tensor(channels.shape[1:], device=index.device).view(3, 1, 1, 1) - 1
    grid = (2 * index / last - 1).flip(0).permute(1, 2, 3, 0)[None]
    return functional.grid_sample(channels[None].float(), grid, align_corners=True)[0]


def _remove_contrast(patch: Scene) -> None:
    """Simulate a failed injection, after which the breasts must still be segmented."""
    patch.image[1:] = patch.image[0]
    patch["fgt_weight"].mul_(1 - patch["tumor"])
    for label in ("tumor", "vessel", "node"):
        patch[label].zero_()


class PatchSampler:
    def __init__(self, archive: Path, profile: TrainingProfile, device: torch.device) -> None:
        stored = load_scenes(archive, device)
        self.phantoms = [stored.pop(case) for case in list(stored) if case.startswith("phantom")]
        real_scenes = list(stored.values())
        self.lattice = Lattice(profile.patch_shape, SPACING_MM, device)
        self.scene_lattice = Lattice(profile.scene_shape, SCENE_SPACING_MM, device)
        self.scene_lattice.position[2] += SCENE_EDGE_MM - self.scene_lattice.position[2].max()
        self.benign_scenes = [erase_tumor(scene) for scene in real_scenes]
        self.real_scenes = 3 * real_scenes + 2 * self.benign_scenes
        for scene in real_scenes:
            scene["tumor_weight"].add_(REAL_TUMOR_EMPHASIS * scene["tumor"])
        self.real_weights = [scene["tumor"].numel() ** 0.4 for scene in self.real_scenes]
        self.templates = [create_tumor_template(scene) for scene in real_scenes]
        self.scenes: list[Scene] = []
        self.scene_capacity, self.simulated_patch_count = profile.scene_capacity, 0

    def _get_simulated_scene(self) -> Scene:
        is_filling = len(self.scenes) < 3
        if is_filling or self.simulated_patch_count % PATCHES_PER_SCENE == 0:
            self.scenes = [anatomy.simulate_scene(self.scene_lattice), *self.scenes][
                : self.scene_capacity
            ]
        self.simulated_patch_count += 1
        return random.choice(self.scenes)

    def _crop_scene(self, scene: Scene, is_real: bool, rotation_radians: float = 0.14) -> Scene:
        lattice, shape = self.lattice, scene["tumor"].shape
        scale = sample_log_uniform(0.72, 1.35) if is_real else uniform(0.92, 1.08)
        stretch = torch.tensor([uniform(0.88, 1.12), uniform(0.8, 1.25), random.choice((-1, 1))])
        position = lattice.transform_position(sample_rotation(rotation_radians) * scale * stretch)
        position += uniform(0, 4) * is_real * lattice.sample_noise(uniform(15, 30), count=3)
        center = [size * uniform(0.2, 0.8) for size in shape]
        site = random.choices(("tumor_site", "node_site", None), (0.65, 0.15, 0.2))[0]
        if site and (sites := lattice.sample_indices(scene[site].float(), 1)):
            center = [
                min(max(index + uniform(-0.35, 0.35) * lattice.shape[1], 0.2 * size), 0.8 * size)
                for index, size in zip(sites[0], shape, strict=True)
            ]
        origin = torch.tensor(center, device=lattice.device).view(3, 1, 1, 1)
        return Scene(_resample(scene.channels, position / SCENE_SPACING_MM + origin))

    def _add_real_enhancement(self, patch: Scene) -> None:
        """Add the vessels, parenchymal enhancement and artifacts of another, rotated breast."""
        donor = self._crop_scene(random.choice(self.benign_scenes), True, rotation_radians=1.5)
        region = donor["breast"] * patch["soft_tissue"] * (1 - patch["tumor"])
        uptake = (donor.image[1:] - donor.image[0]) * sample_log_uniform(0.6, 1.5)
        patch.image[1:] += region * uptake
        patch["vessel_weight"].mul_(1 - region)

    def _sample_phantom_patch(self) -> Scene:
        """Crop a phantom without resampling or degrading it, since its edges are sharp."""
        channels, shape = random.choice(self.phantoms).channels, self.lattice.shape
        starts = [
            random.randint(0, max(0, min(size - length, limit)))
            for size, length, limit in zip(channels.shape[1:], shape, (99, 24, 99), strict=True)
        ]
        crop = channels[:, *(slice(a, a + n) for a, n in zip(starts, shape, strict=True))]
        patch = Scene(channels.new_zeros(len(channels), *shape, dtype=torch.float))
        patch.channels[:, *map(slice, crop.shape[1:])] = crop
        if sample_bernoulli(0.7):
            background = patch.image.clone()
            lesions.add_tumors(self.lattice, patch, self.templates)
            patch.image.copy_(background + simulate_slices(patch.image - background, uniform(1, 3)))
            patch.image.clamp_(min=0)
        return patch

    def _sample_degraded_patch(self, is_real: bool) -> Scene:
        lattice = self.lattice
        if is_real:
            scene = random.choices(self.real_scenes, self.real_weights)[0]
        else:
            scene = self._get_simulated_scene()
        patch = self._crop_scene(scene, is_real)
        is_outside = patch["coil"] < 1e-3
        if is_real:
            gain = sample_log_uniform(0.7, 1.7) ** (1 - patch["tumor"])
            patch.image[1:] = patch.image[0] + gain * (patch.image[1:] - patch.image[0])
        if not is_real or sample_bernoulli(0.5):
            lesions.add_parenchymal_enhancement(lattice, patch, 0.8 if is_real else 1.35)
        if sample_bernoulli(0.25 if is_real else 0.45):
            self._add_real_enhancement(patch)
        if sample_bernoulli(0.3):
            lesions.add_vessels(lattice, patch)
        if sample_bernoulli(0.4):
            lesions.add_foci(lattice, patch)
        lesions.add_benign_findings(lattice, patch)
        lesions.add_nodes(lattice, patch)
        lesions.add_tumors(lattice, patch, self.templates)
        if sample_bernoulli(0.025):
            _remove_contrast(patch)
        simulate_acquisition(lattice, patch, is_real)
        patch.image.masked_fill_(is_outside, 0)
        patch.weights.masked_fill_(is_outside, 1)
        return patch

    def sample_patch(self) -> Tensor:
        """Return three normalized phases, the labels and their loss weights."""
        draw = random.random()
        if draw < PHANTOM_FRACTION:
            patch = self._sample_phantom_patch()
        else:
            patch = self._sample_degraded_patch(is_real=draw > 1 - REAL_FRACTION)
        pre = patch.image[0, ::4, ::4, ::4].flatten()
        scale = pre.masked_fill(pre < pre.mean(), torch.nan).nanquantile(0.95).clamp(min=0.3)
        patch.image.div_(scale * sample_log_uniform(0.4, 1.25))
        return patch.channels[: 3 + 2 * len(LABELS)].nan_to_num_(0, 0, 0)
