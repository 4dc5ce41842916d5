"""Slices with the contours of automatic and reference masks."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageChops, ImageFilter

from pipelines.findings import View
from pipelines.imaging.size import compute_centroid_lps_mm
from pipelines.imaging.volume import Volume
from pipelines.views import (
    CONTOUR_COLOR,
    Viewport,
    annotate_and_encode,
    extract_slice,
    render_grayscale,
)

REFERENCE_COLOR = (255, 176, 0)
NOT_SUSPICIOUS_COLOR = (190, 140, 255)
MIN_VIEW_WIDTH_MM = 100


def render_overlay(
    title: str,
    image: Volume,
    focus: Volume,
    reference: Sequence[Volume],
    suspicious: Sequence[Volume],
    not_suspicious: Sequence[Volume],
) -> View:
    """Render the slice of `image` on which `focus` is largest. Masks are crops of its grid."""
    local_index = int(focus.array.sum(axis=(1, 2)).argmax())
    focus = focus.crop(np.s_[local_index : local_index + 1, :, :])
    index = round(image.grid.to_index(focus.grid.affine[:3, 3])[0])
    focus_width_mm = float((focus.grid.shape * focus.grid.spacing)[1:].max())
    viewport = Viewport.from_grid(
        image.grid, compute_centroid_lps_mm(focus), max(MIN_VIEW_WIDTH_MM, 1.6 * focus_width_mm)
    )
    pixels = image.array[index]
    white_level = 1.2 * np.percentile(pixels[extract_slice(focus, image.grid, index) > 0], 95)
    canvas = render_grayscale(viewport, pixels, min_white_level=white_level)
    # The reference is drawn inside its mask and the others outside, so equal masks show both.
    for masks, color, morphology in (
        (not_suspicious, NOT_SUSPICIOUS_COLOR, ImageFilter.MaxFilter(3)),
        (suspicious, CONTOUR_COLOR, ImageFilter.MaxFilter(5)),
        (reference, REFERENCE_COLOR, ImageFilter.MinFilter(3)),
    ):
        union = np.zeros(pixels.shape, np.uint8)
        for mask in masks:
            union |= extract_slice(mask, image.grid, index)
        if union.any():
            inside = viewport.render_pixels(union * 255, Image.Resampling.NEAREST)
            canvas.paste(color, mask=ImageChops.difference(inside.filter(morphology), inside))
    caption = f"{title}, slice {index + 1} of {image.grid.shape[0]}"
    return View(kind="slice", caption=caption, png=annotate_and_encode(canvas, viewport))
