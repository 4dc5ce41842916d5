"""Detection of unsegmented enhancement that could be residual tumor after treatment."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from pipelines.findings import Point
from pipelines.imaging.morphology import Mask, dilate_mask, get_ball_offsets, merge_masks
from pipelines.imaging.volume import Volume
from pipelines.segmentation.anatomy import BreastAnatomy
from pipelines.segmentation.enhancement import EnhancementMaps

SKIN_MM = 4
NIPPLE_RADIUS_MM = 12
# Fractions of the pre-contrast signal.
MIN_EARLY_ENHANCEMENT = 0.25
MIN_MEAN_ENHANCEMENT = 0.4
# Fractions of the vessels' enhancement.
MIN_AREA_LEVEL = 0.22
MIN_FOCUS_LEVEL = 0.15
# At FOCUS_RADIUS_MM from its peak, a focus is below FOCUS_DECAY_FRACTION in every direction.
FOCUS_RADIUS_MM = 7
FOCUS_DECAY_FRACTION = 0.7
# Half of the shipped detection threshold, so that a near miss prevents a complete response.
MIN_TUMOR_PROBABILITY = 0.1
# The extent of the blur around a segmented lesion.
MASK_MARGIN_MM = 5
CELL_SIZE_MM = 10


def find_residual_enhancement(
    anatomy: BreastAnatomy,
    maps: EnhancementMaps,
    tumor_probability: Volume,
    lesion_masks: Sequence[Volume],
) -> tuple[Point, ...]:
    """Return the center of each cell with faint enhancement or a tumor that was not reported.

    Enhancement of vessels, skin and nipples is ignored.
    """
    grid = maps.subtraction.grid
    below_skin = ~dilate_mask(Volume(~maps.breasts, grid), SKIN_MM)
    faint = below_skin & (maps.mean > maps.noise_floor / 2)
    faint &= (maps.early > MIN_EARLY_ENHANCEMENT * maps.pre) | (
        maps.mean > MIN_MEAN_ENHANCEMENT * maps.pre
    )
    unsegmented = ~dilate_mask(merge_masks(lesion_masks, grid), MASK_MARGIN_MM)
    faint &= unsegmented
    is_probable = tumor_probability.resample(grid).array > MIN_TUMOR_PROBABILITY
    is_probable &= unsegmented & maps.breasts
    if not (candidates := faint | is_probable).any():
        return ()
    vessels = anatomy.vessels.resample(grid)
    level = np.percentile(maps.mean[vessels.array if vessels.array.any() else candidates], 99)
    faint &= ~vessels.array
    # A small residue may lie beside a vessel, so foci are identified as isolated peaks.
    foci = _find_foci(Volume(maps.mean, grid), faint & (maps.mean > MIN_FOCUS_LEVEL * level))
    faint &= (maps.mean > MIN_AREA_LEVEL * level) & ~dilate_mask(vessels, 1)
    areas = ndimage.minimum_filter(faint, 2) | is_probable
    points = grid.to_lps(np.concatenate([foci, np.argwhere(areas)]))
    for nipple in anatomy.landmarks.nipples.values():
        points = points[np.linalg.norm(points - nipple, axis=1) > NIPPLE_RADIUS_MM]
    return tuple(
        map(tuple, (CELL_SIZE_MM * np.unique(np.rint(points / CELL_SIZE_MM), axis=0)).tolist())
    )


def _find_foci(image: Volume, search_mask: Mask) -> NDArray[np.intp]:
    """Return the local maxima in `search_mask` that decay in every direction."""
    spacing = image.grid.spacing.max()
    offsets = get_ball_offsets(image.grid, FOCUS_RADIUS_MM + spacing)
    distances = np.linalg.norm(offsets * image.grid.spacing, axis=1)
    rules = ((distances < 1.8 * spacing, 1), (distances >= FOCUS_RADIUS_MM, FOCUS_DECAY_FRACTION))
    voxels, levels = np.argwhere(search_mask), image.array[search_mask]
    # Test the 26 neighbors first, which leaves few voxels for the outer shell.
    for selected, fraction in rules:
        for offset in offsets[selected]:
            indices = np.clip(voxels + offset, 0, np.subtract(search_mask.shape, 1))
            is_decaying = image.array[tuple(indices.T)] <= fraction * levels
            voxels, levels = voxels[is_decaying], levels[is_decaying]
    return voxels
