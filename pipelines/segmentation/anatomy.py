"""Breast anatomy: the segmenter's tissue masks, with landmarks from the body surface."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from pipelines.errors import NotAssessedError
from pipelines.findings import Point, Side
from pipelines.imaging.morphology import FULL_CONNECTIVITY, Mask
from pipelines.imaging.resampling import create_aligned_grid, get_corner_points, resample_image
from pipelines.imaging.volume import Volume
from pipelines.registration.dce import threshold_enhancement
from pipelines.segmentation.segmenter import ProbabilityMaps
from pipelines.segmentation.surface import (
    BreastLandmarks,
    find_landmarks,
    get_axis_coordinates,
    segment_body,
)

SURFACE_SPACING_MM = 3.0
MIN_BREAST_ML = 10
# Smaller parts of the breast mask, as a fraction of its largest, are islands outside the breasts.
MIN_BREAST_PART_FRACTION = 0.1
MIN_ORGAN_ENHANCEMENT = 0.35
# Behind the skin of a chest with no breasts.
MIN_ORGAN_DEPTH_MM = 45
# Closer than this to the line from the nipple to the chest, a lesion is in no quadrant.
CENTRAL_RADIUS_MM = 10
NO_BREAST_MESSAGE = "No breast can be seen in the DCE images."


@dataclass(frozen=True, eq=False)
class BreastAnatomy:
    """All volumes are aligned with the patient."""

    landmarks: BreastLandmarks
    # These four share the segmenter's grid. `breasts` is the skin and all that lies between it
    # and the chest wall, back to the axilla. `fgt` is fibroglandular tissue, without tumor.
    breasts: Volume
    fgt: Volume
    vessels: Volume
    nodes: Volume
    # The rest share a grid of `SURFACE_SPACING_MM`. `organs` is the enhancing heart, great vessels
    # and liver.
    body: Volume
    organs: Volume
    pre: Volume
    early: Volume

    def get_side(self, point: Point) -> Side:
        if len(self.landmarks.nipples) == 1:
            return next(iter(self.landmarks.nipples))
        return "left" if point[0] >= self.landmarks.midline_x else "right"

    def get_quadrant(self, point: Point) -> str:
        side = self.get_side(point)
        leftward, _, upward = np.subtract(point, self.landmarks.nipples[side])
        if np.hypot(leftward, upward) < CENTRAL_RADIUS_MM:
            return "central"
        outer = (leftward > 0) == (side == "left")
        return f"{'upper' if upward > 0 else 'lower'} {'outer' if outer else 'inner'}"

    def get_fgt_mask(self, side: Side) -> Volume:
        """Return the fibroglandular tissue (FGT) of one breast."""
        on_side = [self.get_side((x, 0, 0)) == side for x in get_axis_coordinates(self.fgt.grid)[2]]
        return Volume(self.fgt.array & on_side, self.fgt.grid)


def build_anatomy(
    probabilities: ProbabilityMaps, pre: Volume, early: Volume, stated_side: Side | None
) -> BreastAnatomy:
    """Threshold `probabilities`; raise `NotAssessedError` if they or `pre` show no breast."""
    grid = probabilities["breast"].grid
    surface_grid = create_aligned_grid(get_corner_points(grid), SURFACE_SPACING_MM)
    pre, early = resample_image(pre, surface_grid), resample_image(early, surface_grid)
    body = Volume(segment_body(pre), surface_grid)
    breasts = Volume(_remove_islands(probabilities["breast"].array > 0.5), grid)
    breast_ml = np.count_nonzero(breasts.array) * grid.voxel_volume_ml
    if min(surface_grid.shape) < 3 or not body.array.any() or breast_ml < MIN_BREAST_ML:
        raise NotAssessedError(NO_BREAST_MESSAGE)
    landmarks = find_landmarks(body, probabilities["nipple"], stated_side)
    _, y, x = get_axis_coordinates(surface_grid)
    depth = landmarks.compute_depth(x, y[:, None])[None]
    chest = body.array & (depth > 5) & ~breasts.resample(surface_grid).array
    organs = _segment_organs(pre.array, early.array, chest, depth > MIN_ORGAN_DEPTH_MM)
    return BreastAnatomy(
        landmarks,
        breasts,
        fgt=Volume(breasts.array & (probabilities["fgt"].array > 0.5), grid),
        # Most vessels are thinner than a voxel, and the target is their partial volume.
        vessels=Volume(breasts.array & (probabilities["vessel"].array > 0.2), grid),
        nodes=Volume(probabilities["node"].array > 0.5, grid),
        body=body,
        organs=Volume(organs, surface_grid),
        pre=pre,
        early=early,
    )


def _remove_islands(mask: Mask) -> Mask:
    labels, _ = ndimage.label(mask, FULL_CONNECTIVITY)
    sizes = np.bincount(labels[mask], minlength=1)
    return np.asarray((sizes > MIN_BREAST_PART_FRACTION * sizes.max())[labels])


def _segment_organs(
    pre: NDArray[np.float32], early: NDArray[np.float32], chest: Mask, deep: Mask
) -> Mask:
    """Return bulky enhancement in `chest` that reaches `deep` or the back of the image."""
    bright = chest & threshold_enhancement(pre, early, MIN_ORGAN_ENHANCEMENT)
    if not bright.any():
        return bright
    uptake = early - pre
    bright &= uptake > 0.2 * np.percentile(uptake[bright], 95)
    # Erosion separates a tumor on the chest wall from an organ behind it.
    labels, label_count = ndimage.label(ndimage.minimum_filter(bright, 3, mode="nearest"))
    is_organ = np.zeros(label_count + 1, dtype=bool)
    is_organ[labels[np.broadcast_to(deep, labels.shape)]] = True
    is_organ[labels[:, -2:]] = True
    is_organ &= np.bincount(labels.ravel()) * SURFACE_SPACING_MM**3 >= 500
    is_organ[0] = False
    return np.asarray(ndimage.maximum_filter(is_organ[labels], 3))
