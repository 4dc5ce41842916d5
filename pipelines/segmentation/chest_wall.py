"""The anterior surface of the chest wall, located on the image near the back of the breast mask."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from pipelines.imaging.morphology import Mask
from pipelines.imaging.volume import Grid
from pipelines.segmentation.anatomy import BreastAnatomy

# The search range around the back of the breast mask.
MAX_ANTERIOR_OFFSET_MM, MAX_POSTERIOR_OFFSET_MM = 36, 6
# The edge between fat and muscle is a sheet, unlike the edges of fibroglandular tissue.
SHEET_SMOOTHING_MM = 6
# Across the edge, the signal changes by at least this fraction of the fat's.
MIN_EDGE_CONTRAST = 0.12
MAX_SIGNAL_RATIO = 2.2
MIN_EDGE_AREA_MM2 = 1500


def find_chest_wall(anatomy: BreastAnatomy, acquired_grid: Grid) -> NDArray[np.float64]:
    """Return LPS points on the edge between fat and muscle, wherever that edge is distinct."""
    grid, pre = anatomy.pre.grid, anatomy.pre.array
    spacing_mm = float(grid.spacing[1])
    breasts = anatomy.breasts.resample(grid).array
    inner = ndimage.minimum_filter(breasts, 3)
    fgt = anatomy.fgt.resample(grid).array & inner
    if not fgt.any() or not (inner & ~fgt).any():
        return np.empty((0, 3))
    fat_signal = max(float(np.median(pre[inner & ~fgt])), 1e-6)
    # Muscle resembles fibroglandular tissue: brighter than suppressed fat, darker than other fat.
    polarity = 1 if np.median(pre[fgt]) > fat_signal else -1
    # Clipping removes the edges between muscle and lung or blood.
    signal = np.log(np.clip(pre / fat_signal, 1 / MAX_SIGNAL_RATIO, MAX_SIGNAL_RATIO)) * polarity
    signal = np.maximum(signal, -MIN_EDGE_CONTRAST)
    # The edge at index y lies between the voxels y and y + 1.
    edges = np.diff(signal, axis=1, append=signal[:, -1:])
    # The skin's own edge lies in front of the breast's interior.
    edges *= np.logical_or.accumulate(inner, axis=1)
    back = pre.shape[1] - 1 - breasts[:, ::-1].argmax(axis=1)
    offsets_mm = (np.arange(pre.shape[1])[:, None] - back[:, None]) * spacing_mm
    in_range = (offsets_mm >= -MAX_ANTERIOR_OFFSET_MM) & (offsets_mm <= MAX_POSTERIOR_OFFSET_MM)
    sigma = SHEET_SMOOTHING_MM / spacing_mm
    sheets = ndimage.gaussian_filter(edges, (sigma, 0.6, sigma)) * in_range
    rough = sheets.argmax(axis=1)[:, None] + np.arange(-1, 2)[:, None]
    nearby = np.maximum(np.take_along_axis(edges, rough.clip(0, pre.shape[1] - 1), axis=1), 0)
    contrast = nearby.sum(axis=1)
    y = np.average(rough, axis=1, weights=nearby + 1e-6) + 0.5
    is_edge = ndimage.median_filter(contrast, 3) > MIN_EDGE_CONTRAST
    y = ndimage.median_filter(y, 3)
    behind = np.minimum(np.rint(y).astype(int) + 3, pre.shape[1] - 1)[:, None]
    is_edge &= ~np.take_along_axis(fgt, behind, axis=1)[:, 0]
    is_found = _select_smooth_regions(y, is_edge, spacing_mm)
    z_indices, x_indices = np.nonzero(is_found)
    points = grid.to_lps(np.column_stack([z_indices, y[is_found], x_indices]))
    return points[acquired_grid.contains(points + np.array([0, 2 * spacing_mm, 0]))]


def _select_smooth_regions(y: NDArray[np.float64], is_edge: Mask, spacing_mm: float) -> Mask:
    """Return the large parts of `is_edge` in which the index `y` has no step."""
    is_smooth = is_edge & (ndimage.maximum_filter(y, 3) - ndimage.minimum_filter(y, 3) < 4)
    labels, _ = ndimage.label(is_smooth)
    areas_mm2 = np.bincount(labels.ravel()) * spacing_mm**2
    return np.asarray(is_smooth & (areas_mm2[labels] >= MIN_EDGE_AREA_MM2))
