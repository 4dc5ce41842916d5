"""A digital thorax and breast phantom with a known signal per tissue."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from node.demo.scanner import Coordinates, build_ellipsoid_mask, generate_texture
from pipelines.findings import Point

BREAST_CENTER_X = 72


class Tissue(IntEnum):
    AIR = 0
    SKIN = 1
    FAT = 2
    FIBROGLANDULAR = 3
    MUSCLE = 4
    LUNG = 5
    BLOOD = 6
    LIVER = 7
    NIPPLE = 8
    SILICONE = 9


class TissueSignal(NamedTuple):
    t1: float
    t2: float
    adc: float
    suv: float
    # Asymptotic enhancement of the tissue, in percent.
    enhancement_pct: float


# With fat suppression.
TISSUE_SIGNALS = {
    Tissue.AIR: TissueSignal(0, 0, 0, 0, 0),
    Tissue.SKIN: TissueSignal(260, 200, 900, 0.5, 25),
    Tissue.FAT: TissueSignal(110, 60, 300, 0.3, 3),
    Tissue.FIBROGLANDULAR: TissueSignal(300, 330, 1700, 1.0, 0),
    Tissue.MUSCLE: TissueSignal(280, 110, 1400, 0.7, 20),
    Tissue.LUNG: TissueSignal(18, 15, 0, 0.4, 30),
    Tissue.BLOOD: TissueSignal(260, 150, 2600, 1.8, 0),
    Tissue.LIVER: TissueSignal(330, 140, 1100, 2.2, 85),
    Tissue.NIPPLE: TissueSignal(300, 280, 1400, 0.9, 90),
    Tissue.SILICONE: TissueSignal(170, 420, 100, 0, 0),
}
UNSUPPRESSED_FAT_T1 = 750


@dataclass(frozen=True)
class Mass:
    """An ellipsoidal tumor. Positive x is the left breast."""

    centre: Point = (84, -52, 10)
    radii: Point = (14, 12, 11)
    # Enhancement two minutes after contrast.
    early_pct: float = 150
    # Change of that enhancement by 7.5 minutes: negative is washout.
    delayed_pct: float = -30
    # Standard deviation of the texture, as a fraction of the signal.
    heterogeneity: float = 0.06
    adc: float = 900
    suv: float = 6
    # Radius of the signal void around a central biopsy clip.
    clip_mm: float = 0
    # Radius of the non-enhancing necrotic core, as a fraction of `radii`.
    necrosis: float = 0
    # Non-mass enhancement: clumps that fill about half of the ellipsoid.
    clumped: bool = False

    def compute_mask(self, points: Coordinates) -> NDArray[np.bool_]:
        mask = build_ellipsoid_mask(points, self.centre, self.radii)
        return mask & (generate_texture(points, 18, 1) > 0) if self.clumped else mask

    def compute_enhancement(self, seconds: float) -> float:
        wash_in = (1 - np.exp(-seconds / 25)) / (1 - np.exp(-120 / 25))
        delayed_factor = 1 + self.delayed_pct / 100 * max(seconds - 120, 0) / 330
        return float(self.early_pct / 100 * wash_in * delayed_factor)


def compute_blood_enhancement(seconds: float) -> float:
    first_pass = 3 * np.exp(-(((seconds - 18) / 8) ** 2))
    return float(first_pass + 2.4 * (1 - np.exp(-seconds / 10)) * np.exp(-seconds / 900))


def build_tissue_labels(
    points: Coordinates, seed: int, implants: bool = False
) -> NDArray[np.uint8]:
    x, y, z = points
    labels = np.zeros(np.broadcast_shapes(x.shape, y.shape, z.shape), dtype=np.uint8)

    def assign_label(tissue: Tissue, mask: NDArray[np.bool_]) -> None:
        np.copyto(labels, np.uint8(tissue), where=mask)

    def build_torso_mask(depth: float) -> NDArray[np.bool_]:
        return np.abs(x / (146 - depth)) ** 3 + np.abs((y - 70) / (85 - depth)) ** 3 <= 1

    # Both breasts are drawn at once, mirrored about the midline.
    mirrored_points = (np.abs(x), y, z)

    def build_breast_mask(depth: float) -> NDArray[np.bool_]:
        radii = (58 - depth, 97 - depth, 49 - depth)
        return build_ellipsoid_mask(mirrored_points, (BREAST_CENTER_X, -5, 0), radii) & (y < 20)

    assign_label(Tissue.SKIN, build_torso_mask(0) | build_breast_mask(0))
    assign_label(Tissue.FAT, build_torso_mask(2) | build_breast_mask(2))
    fgt_mask = build_ellipsoid_mask(mirrored_points, (BREAST_CENTER_X, -58, 0), (34, 40, 29))
    assign_label(Tissue.FIBROGLANDULAR, fgt_mask & (generate_texture(points, 22, seed) > -0.35))
    assign_label(
        Tissue.NIPPLE, build_ellipsoid_mask(mirrored_points, (BREAST_CENTER_X, -102, 0), (5, 5, 5))
    )
    anterior_fraction = np.clip((-y - 5) / 85, 0, 1)
    for start_x, start_z in ((24, 14), (120, -16)):
        convergence = 0.55 * anterior_fraction**2
        vessel_x = start_x + (BREAST_CENTER_X - start_x) * convergence
        vessel_z = start_z + 5 * np.sin(y / 9)
        vessel_mask = (mirrored_points[0] - vessel_x) ** 2 + (z - vessel_z) ** 2 <= 2.1**2
        assign_label(Tissue.BLOOD, vessel_mask & (y < 10) & (labels == Tissue.FAT))
    if implants:
        assign_label(
            Tissue.SILICONE,
            build_ellipsoid_mask(mirrored_points, (BREAST_CENTER_X, -20, 0), (40, 18, 36)),
        )
    assign_label(Tissue.MUSCLE, build_torso_mask(9))
    chest_mask = build_torso_mask(22)
    assign_label(Tissue.LUNG, chest_mask)
    assign_label(
        Tissue.LIVER, chest_mask & build_ellipsoid_mask(points, (-62, 62, -62), (66, 58, 38))
    )
    assign_label(
        Tissue.MUSCLE, chest_mask & build_ellipsoid_mask(points, (20, 46, -4), (52, 38, 44))
    )
    assign_label(Tissue.BLOOD, build_ellipsoid_mask(points, (20, 46, -4), (44, 30, 36)))
    assign_label(Tissue.BLOOD, (x - 16) ** 2 + (y - 98) ** 2 <= 10**2)
    return labels
