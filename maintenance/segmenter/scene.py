"""The channel layout shared by simulated and real training volumes."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

LABELS = ("tumor", "breast", "fgt", "vessel", "node", "nipple")
SCENE_SPACING_MM = 1.5
# The nipple label is a ball of this radius around the center of the nipple.
NIPPLE_RADIUS_MM = 7
# Loss weights are 0 where a label is unknown. The sites weight the positions of inserted lesions,
# `soft_tissue` bounds their extent, and `coil` is a sensitivity not yet applied to the image.
_MAPS = (
    *LABELS,
    *(f"{label}_weight" for label in LABELS),
    "tumor_site",
    "node_site",
    "soft_tissue",
    "coil",
)


@dataclass(frozen=True)
class Scene:
    """Three phases (pre-contrast, early, late) in units of unenhanced FGT, and their maps."""

    channels: Tensor

    @classmethod
    def stack(cls, image: Tensor, **maps: Tensor | float) -> Self:
        channels = image.new_empty(3 + len(_MAPS), *image.shape[1:], dtype=torch.half)
        channels[:3] = image
        for index, name in enumerate(_MAPS, start=3):
            channels[index] = maps[name]
        return cls(channels)

    @property
    def image(self) -> Tensor:
        return self.channels[:3]

    @property
    def labels(self) -> Tensor:
        return self.channels[3 : 3 + len(LABELS)]

    @property
    def weights(self) -> Tensor:
        return self.channels[3 + len(LABELS) : 3 + 2 * len(LABELS)]

    def __getitem__(self, name: str) -> Tensor:
        return self.channels[3 + _MAPS.index(name)]
