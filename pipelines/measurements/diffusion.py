"""The minimum mean ADC in the viable part of a lesion."""

import numpy as np
from scipy import ndimage

from pipelines.imaging.morphology import create_ball_footprint
from pipelines.imaging.volume import RegionOfInterest, Volume

# Tissue that enhances by less than this fraction of the lesion's REFERENCE_PERCENTILE is necrotic
# or cystic.
MIN_VIABLE_FRACTION = 0.3
REFERENCE_PERCENTILE = 90
ROI_RADIUS_MM = 3.0
MIN_PIXEL_COUNT = 3


def compute_viable_mask(mask: Volume, subtraction: Volume) -> Volume:
    """Return the enhancing part of `mask`; `subtraction` must share its grid."""
    reference_level = max(
        float(np.percentile(subtraction.array[mask.array], REFERENCE_PERCENTILE)), 0
    )
    return Volume(
        mask.array & (subtraction.array > MIN_VIABLE_FRACTION * reference_level), mask.grid
    )


def compute_darkest_adc(lesion: RegionOfInterest) -> float | None:
    """Return the lowest mean ADC of a small in-plane disk; None if `lesion` is too small.

    Partial volume with fat at the boundary would mimic dense tumor, so disks exclude the boundary.
    If no disk fits, those with the most pixels inside the mask are used.
    """
    if not lesion.mask.array.any():
        return None
    cropped = lesion.crop_to_mask()
    adc, grid = cropped.image.array.astype(float), cropped.image.grid
    # Scanners store zero where the ADC fit failed.
    valid_mask = cropped.mask.array & (adc > 0)
    sphere = create_ball_footprint(grid, max(ROI_RADIUS_MM, float(grid.spacing[1:].max())))
    disk = sphere[None, len(sphere) // 2].astype(float)
    connectivity = ndimage.generate_binary_structure(3, 1)
    eroded_masks = (
        ndimage.binary_erosion(valid_mask, footprint)
        for footprint in (connectivity, connectivity[1:2])
    )
    valid_mask = next(
        (eroded for eroded in eroded_masks if ndimage.binary_erosion(eroded, disk).any()),
        valid_mask,
    )
    counts = ndimage.correlate(valid_mask.astype(float), disk, mode="constant") * valid_mask
    if counts.max() < MIN_PIXEL_COUNT:
        return None
    sums = ndimage.correlate(np.where(valid_mask, adc, 0), disk, mode="constant")
    return float(sums[counts == counts.max()].min() / counts.max())
