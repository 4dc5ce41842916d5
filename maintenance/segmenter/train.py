"""The training loop. It needs only PyTorch and NumPy, and resumes from its checkpoint."""

import copy
import random
import time
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.optim.swa_utils import get_ema_multi_avg_fn

from maintenance.segmenter.network import UNet, compute_features
from maintenance.segmenter.optimizer import KernelMuon
from maintenance.segmenter.patches import CPU_PROFILE, GPU_PROFILE, PatchSampler, TrainingProfile
from maintenance.segmenter.scene import LABELS

MUON_RATE = 0.012
ADAM_RATE = 0.003
AVERAGING_RATE = 0.005
WARMUP_STEPS = 100
CHECKPOINT_STEPS = 250
HARD_NEGATIVE_WEIGHT = 6
# For each of LABELS: the weight of the label, and of its cross-entropy against its Dice loss.
LABEL_WEIGHTS = (1.0, 0.35, 0.3, 0.12, 0.2, 0.1)
ENTROPY_WEIGHTS = (20.0, 2.0, 4.0, 4.0, 20.0, 20.0)


update_average = get_ema_multi_avg_fn(1 - AVERAGING_RATE)


@cache
def _get_loss_weights(device: torch.device) -> Tensor:
    return torch.tensor([LABEL_WEIGHTS, ENTROPY_WEIGHTS], device=device)


def compute_loss(logits: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the loss, and the soft Dice of each label over the batch."""
    label_weights, entropy_weights = _get_loss_weights(logits.device)
    predicted = logits.sigmoid()
    # False tumor voxels weigh as much as those of small tumors do.
    emphasis = weights.clone()
    emphasis[:, 0] *= 1 + HARD_NEGATIVE_WEIGHT * predicted[:, 0].detach() * (targets[:, 0] < 0.02)
    entropy = functional.binary_cross_entropy_with_logits(
        logits, targets, emphasis, reduction="none"
    )
    overlap = (weights * predicted * targets).sum((2, 3, 4))
    total = (weights * (predicted.square() + targets.square())).sum((2, 3, 4))
    batch_dice = (2 * overlap.sum(0) + 50) / (total.sum(0) + 50)
    patch_dice = ((2 * overlap + 60) / (total + 60)).mean(0)
    losses = 1 - 0.3 * batch_dice - 0.7 * patch_dice + entropy_weights * entropy.mean((0, 2, 3, 4))
    return (label_weights * losses).sum(), batch_dice.detach()


class PatchBuffer:
    """A ring of recent patches: generating one costs more than training on it."""

    def __init__(self, sampler: PatchSampler, profile: TrainingProfile) -> None:
        self.sampler, self.profile, self.count, self.batch_count = sampler, profile, 0, 0
        shape = (profile.buffer_capacity, 3 + 2 * len(LABELS), *profile.patch_shape)
        self.patches = torch.empty(shape, dtype=torch.half, device=sampler.lattice.device)

    def sample_batch(self) -> Tensor:
        batch_size, capacity = self.profile.batch_size, len(self.patches)
        self.batch_count += 1
        while self.count < batch_size * (12 + self.batch_count / self.profile.uses_per_patch):
            self.patches[self.count % capacity] = self.sampler.sample_patch()
            self.count += 1
        indices = random.sample(range(min(self.count, capacity)), batch_size)
        patches = (self.patches[index] for index in indices)
        batch = torch.stack([p.flip(-1) if random.random() < 0.5 else p for p in patches]).float()
        # Each use of a patch has its own gain and noise.
        gains = torch.exp(0.12 * torch.randn_like(batch[:, :1, :1, :1, :1]))
        noise = 0.02 * torch.rand_like(gains) ** 2 * torch.randn_like(batch[:, :3])
        batch[:, :3] *= (gains + noise / (batch[:, :3] + 0.05)).clamp(min=0)
        return batch


class Trainer:
    """The network, the moving average of its weights, and their optimizers."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.step = device, 0
        self.network = UNet().to(device, memory_format=torch.channels_last_3d)
        self.average = copy.deepcopy(self.network).requires_grad_(False)
        parameters = list(self.network.parameters())
        # Muon suits neither biases nor the few weights at full resolution.
        kernels = [p for p in parameters if p.ndim > 1 and p.shape[-1] > 1]
        others = [p for p in parameters if p.ndim == 1 or p.shape[-1] == 1]
        self.muon = KernelMuon(kernels)
        self.adam = torch.optim.Adam(others, betas=(0.9, 0.99), fused=True)

    def _get_parts(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("network", "average", "muon", "adam")}

    def save_checkpoint(self, path: Path) -> None:
        state = {name: part.state_dict() for name, part in self._get_parts().items()}
        torch.save(state | {"step": self.step}, temporary := path.with_suffix(".tmp"))
        temporary.replace(path)

    def load_checkpoint(self, path: Path) -> None:
        state = torch.load(path, self.device)
        for name, part in self._get_parts().items():
            part.load_state_dict(state[name])
        self.step = state["step"]

    def train_batch(self, batch: Tensor, step_count: int) -> Tensor:
        """Take one of `step_count` steps, and return the soft Dice of each label."""
        self.step += 1
        schedule = min(self.step / WARMUP_STEPS, 1, 1.1 * (1 - self.step / step_count) + 0.02)
        features = compute_features(batch[:, :3]).contiguous(memory_format=torch.channels_last_3d)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.device.type == "cuda"):
            logits = self.network(features)
        loss, dice = compute_loss(logits.float().contiguous(), *batch[:, 3:].chunk(2, 1))
        self.network.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.network.parameters(), 1)
        for optimizer, rate in ((self.muon, MUON_RATE), (self.adam, ADAM_RATE)):
            for group in optimizer.param_groups:
                group["lr"] = rate * schedule
            optimizer.step()
        update_average(list(self.average.parameters()), list(self.network.parameters()), None)
        return dice


def train_network(
    archive: Path, checkpoint: Path, step_count: int, seed: int, timeout_seconds: float
) -> bool:
    """Train until `step_count` or `timeout_seconds`; return whether `step_count` was reached."""
    start, is_gpu = time.monotonic(), torch.cuda.is_available()
    device, profile = (
        torch.device("cuda" if is_gpu else "cpu"),
        GPU_PROFILE if is_gpu else CPU_PROFILE,
    )
    torch.backends.cudnn.benchmark = True
    torch.manual_seed(seed)
    trainer = Trainer(device)
    if checkpoint.exists():
        trainer.load_checkpoint(checkpoint)
    random.seed(seed + trainer.step)
    torch.manual_seed(seed + trainer.step)
    buffer = PatchBuffer(PatchSampler(archive, profile, device), profile)
    # Patches are generated on their own stream, so that their synchronizations stall no training.
    stream = torch.cuda.Stream(priority=-1) if is_gpu else None
    if stream:
        stream.wait_stream(torch.cuda.current_stream())
    running_dice, is_timed_out = torch.zeros(len(LABELS), device=device), False
    while trainer.step < step_count and not is_timed_out:
        with torch.cuda.stream(stream):
            batch = buffer.sample_batch()
        if stream:
            torch.cuda.current_stream().wait_stream(stream)
            batch.record_stream(torch.cuda.current_stream())
        running_dice.lerp_(trainer.train_batch(batch, step_count), 0.02)
        seconds = time.monotonic() - start
        is_timed_out = seconds > timeout_seconds
        if trainer.step % CHECKPOINT_STEPS == 0 or trainer.step == step_count or is_timed_out:
            scores = (f"{a} {b:.3f}" for a, b in zip(LABELS, running_dice.tolist(), strict=True))
            print(f"Step {trainer.step}, {seconds:.0f} s, Dice: {', '.join(scores)}", flush=True)
            trainer.save_checkpoint(checkpoint)
    return trainer.step >= step_count
