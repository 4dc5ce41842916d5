"""Checks of a breast DCE's orientation and coverage against the anatomy in its pixels.

Entering prone as supine negates x and y. Entering feet first as head first negates x and z. Either
exchanges left and right.

In 11 unmodified public studies the breast protruded by 11 to 61 mm, the slab was at least 120 mm
thick, and the breast had at most 49% of its height at the slab's ends. The blood pool lay 9 to 29
mm left of the midline (4 patients). With one breast in view, the chest enhanced at least 48% more
below than above, but 20% less in 2 studies whose direction is assumed.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from skimage.filters import threshold_otsu

from pipelines.errors import NotAssessedError
from pipelines.imaging.resampling import create_aligned_grid, get_corner_points, resample_image
from pipelines.imaging.volume import Grid, Volume

SPACING_MM = 4
# No breast fits in a thinner slab.
MIN_SLAB_MM = 60
# A slab this thick is a complete protocol, even if the abdomen protrudes at its edge.
COMPLETE_SLAB_MM = 120
MIN_FIELD_OF_VIEW_MM = 150
MIN_APEX_CLEARANCE = 0.12
MIN_PROTRUSION_MM = -5
# The depth of the anterior and posterior ends of the body whose signals are compared.
END_DEPTH_MM = 24
MIN_POSTERIOR_SIGNAL_RATIO = 0.6
MIN_BILATERAL_WIDTH_MM = 230
MIN_HEART_OFFSET_MM = -5
MIN_INFERIOR_ENHANCEMENT = -0.3


def check_positioning(pre: Volume, early: Volume, *, check_coverage: bool = True) -> list[str]:
    """Return report notes on the patient position, or raise `NotAssessedError`.

    Without `check_coverage`, a thin slab or a crop is accepted and not checked.
    """
    extents_mm = early.grid.spacing * early.grid.shape
    slab_mm = extents_mm.min()
    if not check_coverage and (slab_mm < MIN_SLAB_MM or extents_mm.max() < MIN_FIELD_OF_VIEW_MM):
        return []
    coverage_text = (
        f"The DCE lacks coverage of the breast: its {early.grid.shape[extents_mm.argmin()]} slices "
        f"span {slab_mm:.0f} mm"
    )
    if slab_mm < MIN_SLAB_MM:
        raise NotAssessedError(f"{coverage_text}. Send the remaining slices.")
    body = BodyShape.from_phases(pre, early)
    if body is None:
        return []
    if body.faces_posteriorly:
        raise NotAssessedError(
            "The breasts point to the patient's back, so the orientation in the headers is wrong, "
            "and left and right may be exchanged. Check the patient position: a prone patient may "
            "have been entered as supine."
        )
    if check_coverage and slab_mm < COMPLETE_SLAB_MM and body.apex_clearance < MIN_APEX_CLEARANCE:
        raise NotAssessedError(
            f"{coverage_text} and end near its middle. Send the remaining slices."
        )
    if body.is_upside_down:
        return [
            "The heart and liver lie opposite to where the headers place them, so left and right, "
            "and upper and lower, may be exchanged. Check the patient position: feet first may "
            "have been entered as head first, or the reverse."
        ]
    return []


@dataclass(frozen=True, eq=False)
class BodyShape:
    """Coarse arrays with the axes of `create_aligned_grid`, cropped to the body along y."""

    mask: NDArray[np.bool_]
    pre: NDArray[np.float32]
    enhancement: NDArray[np.float32]
    # The axis along which the field of view is thinnest; a NIfTI file may store any axis first.
    slice_axis: int

    @classmethod
    def from_phases(cls, pre: Volume, early: Volume) -> BodyShape | None:
        """Return None if the images show no body."""
        grid = create_aligned_grid(get_corner_points(early.grid), SPACING_MM)
        is_inside = _compute_field_of_view_mask(early.grid, grid)
        pre_array, early_array = (
            resample_image(phase, grid).array * is_inside for phase in (pre, early)
        )
        has_signal = early_array > 0
        if min(grid.shape) < 8 or not has_signal.any():
            return None
        # On a logarithmic scale, suppressed fat is nearer to parenchyma than to air.
        levels = np.log(early_array.clip(np.percentile(early_array[has_signal], 10)))
        mask = ndimage.binary_opening(
            levels > threshold_otsu(levels[has_signal]), np.ones((2, 2, 2))
        )
        rows = np.flatnonzero(mask.sum(axis=(0, 2)) >= 8)
        if len(rows) < 8:
            return None
        box = np.s_[:, rows[0] : rows[-1] + 1]
        thinnest_axis = (early.grid.spacing * early.grid.shape).argmin()
        slice_axis = 2 - int(np.abs(early.grid.affine[:3, thinnest_axis]).argmax())
        return cls(mask[box], pre_array[box], (early_array - pre_array).clip(0)[box], slice_axis)

    @cached_property
    def protrusion_mm(self) -> float:
        """How far the middle of the body lies anterior to its superior and inferior ends.

        The chest passes through both ends of the field of view, and the breast through neither.
        """
        profile = self.mask.sum(axis=2)
        profile = profile[profile.any(axis=1)]
        end_count, third = max(len(profile) // 8, 1), len(profile) // 3
        inferior, superior, middle = (
            _compute_centroid(part.sum(axis=0))
            for part in (
                profile[:end_count],
                profile[-end_count:],
                profile[third : len(profile) - third],
            )
        )
        return ((inferior + superior) / 2 - middle) * SPACING_MM

    @property
    def faces_posteriorly(self) -> bool:
        """Behind a flat chest the signal also tapers, but fades with distance from the coil."""
        depth = END_DEPTH_MM // SPACING_MM
        anterior, posterior = (
            float(self.pre[:, rows][self.mask[:, rows]].mean())
            for rows in (np.s_[:depth], np.s_[-depth:])
        )
        return (
            self.protrusion_mm < MIN_PROTRUSION_MM
            and posterior > MIN_POSTERIOR_SIGNAL_RATIO * anterior
        )

    @property
    def apex_clearance(self) -> float:
        """How far the skin on the outermost slices lies behind the breast's apex.

        It is a fraction of the depth from the apex to the most posterior skin.
        """
        if self.slice_axis == 1:
            # Coronal slices that end within the breast show it in the first plane.
            areas = self.mask.sum(axis=(0, 2))
            return float(areas[0] < 0.25 * areas.max())
        profiles = {0: self.mask.sum(axis=2) >= 2, 2: self.mask.sum(axis=0).T >= 2}
        skin_rows = np.concatenate(
            [item.argmax(axis=1)[item.any(axis=1)] for item in profiles.values()]
        )
        apex_row, chest_row = skin_rows.min(), np.percentile(skin_rows, 90)
        end_rows = [
            row.argmax() if row.any() else chest_row for row in profiles[self.slice_axis][[0, -1]]
        ]
        return float((min(end_rows) - apex_row) / max(chest_row - apex_row, 1))

    @property
    def inferior_enhancement(self) -> float:
        """The log ratio of inferior to superior enhancement in the chest: liver against lung."""
        chest = self.enhancement[:, int(0.6 * self.mask.shape[1]) :]
        half = len(chest) // 2
        return float(np.log((chest[:half].sum() + 1e-9) / (chest[-half:].sum() + 1e-9)))

    @property
    def heart_offset_mm(self) -> float | None:
        """How far left of the midline the blood pool lies; None unless the chest is in view."""
        columns = np.flatnonzero(self.mask.any(axis=(0, 1)))
        if len(columns) * SPACING_MM < MIN_BILATERAL_WIDTH_MM:
            return None
        midline = _compute_centroid(self.mask.sum(axis=(0, 1)))
        sternum_row = int(self.mask[:, :, round(midline)].any(axis=0).argmax())
        chest = ndimage.uniform_filter(self.enhancement[:, sternum_row:], 5)
        return (
            _compute_centroid((chest >= 0.6 * chest.max()).sum(axis=(0, 1))) - midline
        ) * SPACING_MM

    @property
    def is_upside_down(self) -> bool:
        if (heart_offset_mm := self.heart_offset_mm) is None:
            return self.inferior_enhancement < MIN_INFERIOR_ENHANCEMENT
        return heart_offset_mm < MIN_HEART_OFFSET_MM and self.inferior_enhancement < 0


def _compute_field_of_view_mask(acquired_grid: Grid, grid: Grid) -> NDArray[np.bool_]:
    indices = np.indices(grid.shape).reshape(3, -1).T
    return acquired_grid.contains(grid.to_lps(indices)).reshape(grid.shape)


def _compute_centroid(weights: NDArray[Any]) -> float:
    return float(np.average(np.arange(len(weights)), weights=weights))
