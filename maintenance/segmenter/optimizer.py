"""Muon for convolution kernels, which PyTorch's own Muon does not take."""

from collections.abc import Iterable

import torch
from torch import Tensor

MOMENTUM = 0.9
WEIGHT_DECAY = 0.04
# The quintic Newton-Schulz iteration of Jordan et al. (2024).
COEFFICIENTS = (3.4445, -4.775, 2.0315)
ITERATION_COUNT = 4


def _orthogonalize(matrix: Tensor) -> Tensor:
    a, b, c = COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-9)
    for _ in range(ITERATION_COUNT):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix


class KernelMuon(torch.optim.Optimizer):
    """Orthogonalized momentum, with steps relative to each kernel's initial deviation."""

    def __init__(self, kernels: Iterable[Tensor]) -> None:
        groups = [{"params": [k], "deviation": float(k.detach().std())} for k in kernels]
        super().__init__(groups, {"lr": 0})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:
        for group in self.param_groups:
            (kernel,) = group["params"]
            momentum = self.state[kernel].setdefault("momentum", torch.zeros_like(kernel))
            momentum.lerp_(kernel.grad, 1 - MOMENTUM)
            update = _orthogonalize(kernel.grad.lerp(momentum, MOMENTUM).reshape(len(kernel), -1))
            size = group["lr"] * group["deviation"] * update.shape[1] ** 0.5
            kernel.mul_(1 - group["lr"] * WEIGHT_DECAY).add_(update.view(kernel.shape), alpha=-size)
