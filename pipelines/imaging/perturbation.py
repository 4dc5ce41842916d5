"""Random perturbation of a mask's contour, which stands in for another reader's mask."""

import zlib

import numpy as np
from scipy import ndimage

from pipelines.imaging.morphology import crop_to_mask
from pipelines.imaging.resampling import get_bounding_slices
from pipelines.imaging.volume import Grid, Volume

# Standard deviations of the contour's displacement: uniform growth or shrinkage, and local.
GROWTH_MM, LOCAL_DISPLACEMENT_MM = 0.5, 1.0
CORRELATION_LENGTH_MM = 4
MAX_DISPLACEMENT_MM = 3


def perturb_mask(mask: Volume, image_grid: Grid, count: int) -> list[Volume]:
    """Return `count` nonempty perturbations of `mask`, a crop of `image_grid`.

    Contours move within their slices, as a reader's do. Equal masks give equal perturbations.
    """
    if not count:
        return []
    mask = crop_to_mask(mask)
    grid = image_grid.crop(get_bounding_slices(mask.grid, image_grid, MAX_DISPLACEMENT_MM))
    inside = mask.resample(grid).array
    pixel_mm = grid.spacing[1:]
    # In-plane distance from the contour, which lies half a pixel from the nearest center.
    distance = np.full(grid.shape, np.inf)
    for index in np.flatnonzero(inside.any(axis=(1, 2))):
        padded = np.pad(inside[index], 1)
        outward, inward = (ndimage.distance_transform_edt(a, pixel_mm) for a in (~padded, padded))
        signed = (outward - inward)[1:-1, 1:-1]
        distance[index] = signed - np.sign(signed) * pixel_mm.min() / 2
    generator = np.random.default_rng(zlib.crc32(np.packbits(mask.array).tobytes()))
    masks = []
    for _ in range(count):
        noise = ndimage.gaussian_filter(
            generator.standard_normal(grid.shape), CORRELATION_LENGTH_MM / grid.spacing, mode="wrap"
        )
        noise -= noise.mean()
        displacement = LOCAL_DISPLACEMENT_MM * noise / (noise.std() or 1)
        displacement += generator.normal(0, GROWTH_MM)
        perturbed = distance < np.clip(displacement, -MAX_DISPLACEMENT_MM, MAX_DISPLACEMENT_MM)
        masks.append(crop_to_mask(Volume(perturbed, grid)) if perturbed.any() else mask)
    return masks
