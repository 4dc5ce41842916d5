"""The early DCE phase with the kinetic class of each enhancing voxel, for the color series."""

import numpy as np
from numpy.typing import NDArray

from pipelines.imaging.morphology import Mask
from pipelines.imaging.resampling import get_bounding_slices
from pipelines.imaging.volume import Volume
from pipelines.measurements.kinetics import classify_kinetics
from pipelines.registration.dce import SLAB_SLICE_COUNT, RegisteredDce
from pipelines.views import KINETIC_COLORS

GRAY_LEVEL_COUNT = 256
# Noise in suppressed fat often exceeds the relative threshold, but not this fraction of white.
MIN_UPTAKE_FRACTION = 0.15
# A colored voxel is at least this bright, as a fraction of its class's color.
MIN_COLOR_BRIGHTNESS = 0.45


def compute_kinetic_overlay(registered_dce: RegisteredDce, region: Volume) -> Volume | None:
    """Return indices into `build_overlay_palette`, with color only inside the mask `region`.

    The result is None without a late phase.
    """
    early, late_index = registered_dce.early, registered_dce.dce.late_index
    if late_index is None:
        return None
    box = get_bounding_slices(region.crop(region.get_bounding_box()).grid, early.grid)
    white_level = max(float(np.percentile(early.array[box][::2, ::2, ::2], 99.8)), 1e-6)
    indices = np.empty(early.grid.shape, np.uint16)
    for index, plane in enumerate(early.array):
        indices[index] = np.clip(plane / white_level, 0, 1) * (GRAY_LEVEL_COUNT - 1)
    for start in range(box[0].start, box[0].stop, SLAB_SLICE_COUNT):
        slab = (slice(start, min(start + SLAB_SLICE_COUNT, box[0].stop)), *box[1:])
        grid = early.grid.crop(slab)
        pre, late = (registered_dce.resample_phase(phase, grid).array for phase in (0, late_index))
        signal = early.array[slab].astype(np.float32)
        inside: Mask = region.resample(grid).array
        inside = inside & (signal - pre > MIN_UPTAKE_FRACTION * white_level)
        classes = classify_kinetics(pre, signal, late) * inside
        indices[slab] += classes.astype(np.uint16) * GRAY_LEVEL_COUNT
    return Volume(indices, early.grid)


def build_overlay_palette() -> NDArray[np.uint8]:
    """Return the RGB value of each index: a gray ramp, then a ramp for each kinetic class."""
    gray_ramp = np.linspace(0, 1, GRAY_LEVEL_COUNT)[:, None]
    color_ramp = MIN_COLOR_BRIGHTNESS + (1 - MIN_COLOR_BRIGHTNESS) * gray_ramp
    ramps = [gray_ramp * (255, 255, 255), *(color_ramp * rgb for rgb in KINETIC_COLORS.values())]
    return np.rint(np.concatenate(ramps)).astype(np.uint8)
