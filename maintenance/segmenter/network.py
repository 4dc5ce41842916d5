"""A small residual 3D U-Net. Its 3 x 3 x 3 convolutions run at half resolution and below."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from maintenance.segmenter.scene import LABELS

# From half resolution down.
WIDTHS = (24, 48, 80, 112)
ENCODER_DEPTHS = (1, 2, 2, 2)
FULL_RESOLUTION_WIDTH = 8
SIZE_MULTIPLE = 2 ** len(WIDTHS)
FEATURE_COUNT = 6
INITIAL_LOGITS = (-5.0, -1, -3, -4, -6, -6)


def compute_features(phases: Tensor) -> Tensor:
    """Return the pre-contrast signal and absolute and relative enhancements, compressed."""
    pre, early, late = phases.split(1, 1)
    early, late = early - pre, late - pre
    gain = 3 / (2 * pre + early + 0.2)
    features = torch.cat([pre, early, late, 4 * early, gain * early, gain * (late - early)], 1)
    return features / (features.abs() + 2)


def _create_convolution(
    input_count: int, output_count: int, size: int, stride: int = 1, gain: float = 1
) -> nn.Conv3d:
    layer = nn.Conv3d(input_count, output_count, size, stride, (size - 1) // 2)
    nn.init.normal_(layer.weight, std=gain * (2 / layer.weight[0].numel()) ** 0.5)
    return layer


class ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.convolution = _create_convolution(width, width, 3, gain=0.5)

    def forward(self, features: Tensor) -> Tensor:
        return (features + self.convolution(features)).relu_()


class UNet(nn.Module):
    """It has no normalization layers, so a patch and a whole study give the same result."""

    def __init__(self) -> None:
        super().__init__()
        pairs = list(pairwise(WIDTHS))
        self.downsamplers = nn.ModuleList(
            [
                _create_convolution(FEATURE_COUNT, WIDTHS[0], 4, 2, gain=3),
                *(_create_convolution(a, b, 3, 2) for a, b in pairs),
            ]
        )
        self.encoders = nn.ModuleList(
            nn.Sequential(*(ResidualBlock(width) for _ in range(depth)))
            for width, depth in zip(WIDTHS, ENCODER_DEPTHS, strict=True)
        )
        self.upsamplers = nn.ModuleList(
            nn.ConvTranspose3d(b, a, 2, 2) for a, b in [(FULL_RESOLUTION_WIDTH, WIDTHS[0]), *pairs]
        )
        self.decoders = nn.ModuleList([nn.ReLU(), *(ResidualBlock(a) for a, _ in pairs)])
        self.projection = _create_convolution(FEATURE_COUNT, FULL_RESOLUTION_WIDTH, 1, gain=2)
        self.head = nn.Conv3d(FULL_RESOLUTION_WIDTH, len(LABELS), 1)
        self.head.bias = nn.Parameter(torch.tensor(INITIAL_LOGITS))

    def forward(self, features: Tensor) -> Tensor:
        """Map the result of `compute_features` to one logit for each label."""
        skips = [self.projection(features)]
        for downsampler, encoder in zip(self.downsamplers, self.encoders, strict=True):
            skips.append(features := encoder(downsampler(features).relu_()))
        features = skips.pop()
        for upsampler, decoder in zip(self.upsamplers[::-1], self.decoders[::-1], strict=True):
            features = decoder(upsampler(features) + skips.pop())
        return self.head(features)
