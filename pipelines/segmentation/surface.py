"""The body surface and its landmarks.

Arrays use the axis order of `create_aligned_grid`.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from skimage.filters import threshold_otsu

from pipelines.findings import Side
from pipelines.imaging.morphology import Mask
from pipelines.imaging.volume import Grid, Volume

# A field of view with more body than this across holds the whole chest.
MIN_BILATERAL_WIDTH_MM = 230
# How far a typical nipple lies from the midline.
NIPPLE_OFFSET_MM = 90
MIN_CLEFT_DEPTH_MM = 10
# A lone breast this far from the scanner's axis is on that side of the patient.
MIN_LATERAL_OFFSET_MM = 40
MIN_NIPPLE_PROBABILITY = 0.2
MIN_NIPPLE_ML = 0.1
# From the center of a nipple to the skin in front of it.
MAX_NIPPLE_DEPTH_MM = 15


@dataclass(frozen=True)
class BreastLandmarks:
    midline_x: float
    # Of the skin over the sternum. Both are estimates if the sternum is out of view.
    sternum_y: float
    nipples: dict[Side, NDArray[np.float64]]

    def compute_depth(self, x: NDArray[np.float64], y: NDArray[np.float64]) -> NDArray[np.float64]:
        """Millimetres behind where the skin of an average chest would lie with no breasts."""
        return y - self.sternum_y - _compute_chest_curvature(x - self.midline_x)


def _compute_chest_curvature(offset_mm: NDArray[np.float64]) -> NDArray[np.float64]:
    """How far an elliptical chest, 330 mm wide and 200 mm deep, falls back beside the sternum."""
    return 100 * (1 - np.sqrt(1 - np.minimum((offset_mm / 165) ** 2, 1)))


def get_axis_coordinates(grid: Grid) -> tuple[NDArray[np.float64], ...]:
    """The z, y and x of an aligned grid's voxels."""
    steps = zip(grid.affine[2::-1, 3], grid.spacing, grid.shape, strict=True)
    return tuple(start + spacing * np.arange(size) for start, spacing, size in steps)


def segment_body(image: Volume) -> Mask:
    """Everything but the air that can be seen from outside.

    Suppressed fat can be as dark as air, so air is not told by its signal alone: it must also
    have a clear line of sight past the skin.
    """
    signal = image.array
    if signal.min() == signal.max():
        return np.zeros(signal.shape, dtype=bool)
    # The square root keeps very bright fat or blood from drawing the threshold into the tissue.
    root = np.sqrt(np.maximum(signal[::2, ::2, ::2], 0))
    bright = root > threshold_otsu(root)
    is_anterior = ~np.logical_or.accumulate(bright, axis=1)
    air = float(np.median(root[is_anterior if is_anterior.any() else ~bright])) ** 2
    contrast = float(np.median(root[bright])) ** 2 - air
    # Bright skin has a halo in the air, so its edge is judged against its own brightness.
    no_halo = signal - air > 0.35 * (ndimage.maximum_filter(signal, 5) - air)
    no_halo |= ndimage.minimum_filter(signal, 5) > air + 0.1 * contrast
    solid = no_halo & (signal > air + 0.3 * contrast)
    labels, _ = ndimage.label(solid)
    sizes = np.bincount(labels[solid], minlength=1)
    solid &= sizes[labels] > 0.02 * sizes.max()
    behind_skin = np.logical_or.accumulate(solid, axis=1)
    # The edge of the field of view can cut the skin away from fat that is still plain to see.
    behind_skin = ndimage.binary_closing(np.pad(behind_skin, 2, "edge"), None, 2)[2:-2, 2:-2, 2:-2]
    faint = behind_skin & no_halo & (signal > air + 0.1 * contrast)
    enclosed = np.ones_like(faint)
    for axis in (0, 2):
        enclosed &= np.logical_or.accumulate(faint, axis=axis)
        enclosed &= np.flip(np.logical_or.accumulate(np.flip(faint, axis), axis=axis), axis)
    return np.asarray(behind_skin & enclosed)


def _find_nipple_centers(probability: Volume) -> list[NDArray[np.float64]]:
    """Return the centroid of each probable nipple, most probable first."""
    is_probable = probability.array > MIN_NIPPLE_PROBABILITY
    labels = ndimage.label(is_probable)[0][is_probable]
    points, weights = (
        probability.grid.to_lps(np.argwhere(is_probable)),
        probability.array[is_probable],
    )
    totals = np.bincount(labels, weights)
    return [
        np.average(points[labels == label], 0, weights[labels == label])
        for label in np.argsort(-totals)
        if totals[label] * probability.grid.voxel_volume_ml >= MIN_NIPPLE_ML
    ]


def find_landmarks(
    body: Volume, nipple_probability: Volume, stated_side: Side | None
) -> BreastLandmarks:
    z, y, x = get_axis_coordinates(body.grid)
    present = body.array.any(axis=1)
    front = np.where(present, y[body.array.argmax(axis=1)], y[-1])
    profile = ndimage.median_filter(np.percentile(front, 5, axis=0), 3, mode="nearest")
    body_x = x[present.mean(axis=0) > 0.2 * present.mean(axis=0).max()]
    midline = _find_intermammary_cleft(x[present.any(axis=0)], -profile[present.any(axis=0)])
    if midline is None and np.ptp(body_x) > MIN_BILATERAL_WIDTH_MM:
        midline = float(body_x[0] + body_x[-1]) / 2

    nipple_centers = _find_nipple_centers(nipple_probability)

    def locate_nipple(columns: Mask) -> NDArray[np.float64]:
        """Return the skin over the segmented nipple, or else the most anterior point."""
        for center in nipple_centers:
            is_near = np.hypot(x - center[0], z[:, None] - center[2]) <= body.grid.spacing.max()
            skin_y = front[is_near & columns].min(initial=np.inf)
            if abs(skin_y - center[1]) <= MAX_NIPPLE_DEPTH_MM:
                return np.array([center[0], skin_y, center[2]])
        tip = present & columns & (front <= front[:, columns].min() + 3)
        rows, column_indices = np.nonzero(tip)
        return np.array([x[column_indices].mean(), front[tip].min(), z[rows].mean()])

    if midline is not None:
        strip = front[:, np.abs(x - midline) <= 8]
        nipples: dict[Side, NDArray[np.float64]] = {
            "right": locate_nipple(x < midline),
            "left": locate_nipple(x >= midline),
        }
        return BreastLandmarks(midline, float(np.percentile(strip, 40)), nipples)

    tip = locate_nipple(np.ones(len(x), dtype=bool))
    side = stated_side or _infer_laterality(tip[0], x, np.where(present, front, np.nan))
    midline = tip[0] + (NIPPLE_OFFSET_MM if side == "right" else -NIPPLE_OFFSET_MM)
    leveled = (front - _compute_chest_curvature(x - midline))[present]
    return BreastLandmarks(midline, float(np.percentile(leveled, 90)), {side: tip})


def _find_intermammary_cleft(x: NDArray[np.float64], height: NDArray[np.float64]) -> float | None:
    """The middle of the valley between two breasts, if there are two."""
    rim = np.minimum(np.maximum.accumulate(height), np.maximum.accumulate(height[::-1])[::-1])
    # The gap beside an arm is a valley too, but its rim lies far back.
    valley = (rim - height) * (rim >= np.median(height))
    deepest = int(valley.argmax())
    if valley[deepest] < MIN_CLEFT_DEPTH_MM:
        return None
    labels, _ = ndimage.label(valley > valley[deepest] / 2)
    return float(x[labels == labels[deepest]].mean())


def _infer_laterality(nipple_x: float, x: NDArray[np.float64], front: NDArray[np.float64]) -> Side:
    """By position; or, for a breast near the scanner's axis, by how the chest falls away."""
    if abs(nipple_x) >= MIN_LATERAL_OFFSET_MM:
        return "left" if nipple_x > 0 else "right"
    posterior_profile = np.nan_to_num(front, nan=np.nanmax(front))[[0, -1]].mean(axis=0)
    return "left" if np.polyfit(x, posterior_profile, 1)[0] > 0 else "right"
