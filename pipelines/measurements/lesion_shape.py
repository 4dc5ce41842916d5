"""The BI-RADS type of a lesion, and its size along the patient's axes."""

import numpy as np

from pipelines.findings import LesionType
from pipelines.imaging.morphology import fill_holes, get_mask_points
from pipelines.imaging.volume import Volume

MAX_FOCUS_DIAMETER_MM = 5
# The fraction of a mass that lies in a ball of its own volume. Unlike solidity, it is little
# affected by an attached vessel.
MIN_MASS_COMPACTNESS = 0.6
# In the order of the LPS axes.
AXIS_SIZE_NAMES = ("transverse_mm", "anteroposterior_mm", "craniocaudal_mm")


def measure_axis_sizes(mask: Volume) -> dict[str, float]:
    """Return the extent of `mask` along each patient axis, from edge to edge."""
    voxel_extents = np.abs(mask.grid.affine[:3, :3]).max(axis=1)
    sizes = np.ptp(get_mask_points(mask), axis=0) + voxel_extents
    return dict(zip(AXIS_SIZE_NAMES, sizes.tolist(), strict=True))


def classify_lesion_type(mask: Volume, diameter_mm: float) -> LesionType:
    if diameter_mm < MAX_FOCUS_DIAMETER_MM:
        return "focus"
    # The core of a rim-enhancing mass is part of it.
    points = get_mask_points(Volume(fill_holes(mask.array), mask.grid))
    radius_mm = (len(points) * mask.grid.voxel_volume_ml * 1000 * 3 / (4 * np.pi)) ** (1 / 3)
    compactness = np.mean(np.linalg.norm(points - np.median(points, axis=0), axis=1) <= radius_mm)
    return "mass" if compactness >= MIN_MASS_COMPACTNESS else "non-mass"
