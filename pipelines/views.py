"""Rendering of key slices and MIPs while the pixel data is loaded."""

import functools
import importlib.util
import io
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops, ImageDraw, ImageFont
from scipy import ndimage

from pipelines.findings import Findings, Lesion, ReferenceVolume, View
from pipelines.formatting import format_image_range
from pipelines.imaging.packing import unpack_mask
from pipelines.imaging.volume import Grid, Volume

VIEW_SIZE_PIXELS = 480
# White is this much brighter than most of a lesion, so that its internal pattern shows.
WHITE_LEVEL_FACTOR = 1.15
CONTOUR_COLOR = (64, 224, 208)
LOW_CONFIDENCE_COLOR = (255, 170, 90)
# In the order of the labels 1 to 3 of a kinetic map.
KINETIC_COLORS = {
    "persistent": (70, 130, 255),
    "plateau": (255, 214, 51),
    "washout": (240, 62, 62),
}

# For the plane normal to each LPS axis: its name, and the screen's down and right directions in
# radiological convention.
DISPLAY_ORIENTATIONS = (
    ("sagittal", (0, 0, -1), (0, 1, 0)),
    ("coronal", (0, 0, -1), (1, 0, 0)),
    ("axial", (0, 1, 0), (1, 0, 0)),
)
ORIENTATION_LABELS = ("RL", "AP", "FH")


def get_font_path(bold: bool = False) -> Path:
    """Locate DejaVu Sans in Matplotlib's data directory without importing Matplotlib."""
    package: Any = importlib.util.find_spec("matplotlib")
    name = "DejaVuSans-Bold.ttf" if bold else "DejaVuSans.ttf"
    return Path(package.origin).parent / "mpl-data" / "fonts" / "ttf" / name


@functools.cache
def load_font(size: int, bold: bool = False) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(get_font_path(bold), size, layout_engine=ImageFont.Layout.BASIC)


@dataclass(frozen=True, eq=False)
class Viewport:
    """A square display area mapped onto the slices of a grid."""

    grid: Grid
    plane: str
    # Steps in (row, column) for one screen pixel down and for one to the right.
    steps: NDArray[np.float64]
    center: NDArray[np.float64]
    width_mm: float

    @classmethod
    def from_grid(cls, grid: Grid, focus: Any = None, width_mm: float = np.inf) -> Self:
        """Create a viewport of the full slice, or of `width_mm` centered near `focus`."""
        spacing, size = grid.spacing[1:], np.array(grid.shape[1:])
        axes = grid.affine[:3, 1:3].T / spacing[:, None]
        plane, *display_axes = DISPLAY_ORIENTATIONS[int(np.abs(np.cross(*axes)).argmax())]
        alignment = np.array(display_axes) @ axes.T
        is_axis_aligned = abs(alignment[0, 0] * alignment[1, 1]) >= abs(
            alignment[0, 1] * alignment[1, 0]
        )
        rotation = np.sign(alignment) * (np.eye(2) if is_axis_aligned else np.eye(2)[::-1])
        width_mm = min(width_mm, float((size * spacing).max()))
        center = (size - 1) / 2
        if focus is not None:
            max_offset = np.maximum(size - width_mm / spacing, 0) / 2
            center = np.clip(grid.to_index(focus)[1:], center - max_offset, center + max_offset)
        return cls(grid, plane, rotation / spacing * width_mm / VIEW_SIZE_PIXELS, center, width_mm)

    def render_pixels(self, pixels: NDArray[Any], resample: Image.Resampling) -> Image.Image:
        down, right = self.steps
        corner = self.center + 0.5 - (down + right) * VIEW_SIZE_PIXELS / 2
        matrix = (right[1], down[1], corner[1], right[0], down[0], corner[0])
        size = VIEW_SIZE_PIXELS, VIEW_SIZE_PIXELS
        canvas = Image.fromarray(np.ascontiguousarray(pixels, dtype=np.uint8))
        return canvas.transform(size, Image.Transform.AFFINE, matrix, resample)

    def project_points(self, points: Any) -> NDArray[np.float64]:
        """Project LPS `points` to screen coordinates (x, y)."""
        offsets = self.grid.to_index(points)[..., 1:] - self.center
        return (offsets @ np.linalg.inv(self.steps))[..., ::-1] + VIEW_SIZE_PIXELS / 2

    def get_orientation_labels(self) -> tuple[str, ...]:
        """Return the patient orientation labels for top, bottom, left and right."""
        labels = ""
        for direction in self.steps @ self.grid.affine[:3, 1:3].T:
            axis = int(np.abs(direction).argmax())
            labels += (
                ORIENTATION_LABELS[axis] if direction[axis] > 0 else ORIENTATION_LABELS[axis][::-1]
            )
        return tuple(labels)


@dataclass(frozen=True)
class LesionMarker:
    label: str
    color: tuple[int, int, int]

    @classmethod
    def from_lesion(cls, lesion: Lesion) -> Self:
        if lesion.low_confidence:
            return cls(f"{lesion.number}?", LOW_CONFIDENCE_COLOR)
        return cls(str(lesion.number), CONTOUR_COLOR)


def render_views(
    findings: Findings,
    reference_index: int,
    image: Volume,
    *,
    subtraction: Volume | None = None,
    kinetics: Mapping[int, Volume | None] | None = None,
    pet: Volume | None = None,
) -> tuple[View, ...]:
    """Render each lesion of one reference volume, index lesion first, then the MIPs.

    `image` holds the reference volume's pixels. `kinetics` has, by lesion number, the classes of
    `KINETIC_COLORS` on a crop of its grid. `subtraction` and `pet` may use any grid.
    """
    lesions = [lesion for lesion in findings.lesions if lesion.outline.reference == reference_index]
    masks = {lesion.number: unpack_mask(lesion.outline, findings.references) for lesion in lesions}
    markers = {lesion.number: LesionMarker.from_lesion(lesion) for lesion in lesions}
    views: list[View] = []
    for lesion in sorted(lesions, key=lambda lesion: not lesion.is_index):
        views += _render_key_slices(
            findings.references[reference_index],
            lesion,
            masks,
            markers,
            image,
            (kinetics or {}).get(lesion.number),
        )
    if not lesions and subtraction is None:
        viewport, middle_index = Viewport.from_grid(image.grid), image.grid.shape[0] // 2
        caption = (
            "Middle slice: "
            f"{format_image_range(findings.references[reference_index], [middle_index])}"
        )
        canvas = render_grayscale(viewport, image.array[middle_index])
        views.append(View(kind="slice", caption=caption, png=annotate_and_encode(canvas, viewport)))
    if subtraction is not None:
        views.append(_render_mip("Subtraction MIP", subtraction, masks, markers))
    if pet is not None:
        views.append(_render_mip("PET MIP", pet, masks, markers))
    return tuple(views)


def _render_key_slices(
    reference: ReferenceVolume,
    key_lesion: Lesion,
    masks: dict[int, Volume],
    markers: dict[int, LesionMarker],
    image: Volume,
    kinetics: Volume | None,
) -> tuple[View, View]:
    index = key_lesion.outline.offset[0] + int(
        masks[key_lesion.number].array.sum(axis=(1, 2)).argmax()
    )
    viewport = Viewport.from_grid(
        image.grid, key_lesion.centre_lps_mm, max(120, 1.8 * key_lesion.diameter_mm)
    )
    mask_slices = {
        lesion_number: extract_slice(mask, image.grid, index)
        for lesion_number, mask in masks.items()
    }
    pixels = image.array[index]
    canvas = render_grayscale(
        viewport,
        pixels,
        min_white_level=WHITE_LEVEL_FACTOR
        * np.percentile(pixels[mask_slices[key_lesion.number] > 0], 90),
    )
    plain_png = annotate_and_encode(canvas.getchannel(0), viewport)
    if kinetics is not None:
        classes = extract_slice(kinetics, image.grid, index) * mask_slices[key_lesion.number]
        rendered = np.asarray(viewport.render_pixels(classes, Image.Resampling.NEAREST))
        # Multiplicative blending preserves the lesion's texture.
        tints = np.array([(255, 255, 255), *KINETIC_COLORS.values()], np.uint8)[rendered]
        canvas = ImageChops.multiply(canvas, Image.fromarray(tints))
    for lesion_number, mask_slice in mask_slices.items():
        if mask_slice.any():
            _draw_contour(
                canvas,
                viewport.render_pixels(mask_slice * 255, Image.Resampling.BILINEAR),
                markers[lesion_number],
            )
    caption = f"Lesion {key_lesion.number}: {format_image_range(reference, [index])}"
    view = View(
        kind="slice",
        caption=caption,
        png=annotate_and_encode(canvas, viewport),
        lesion=key_lesion.number,
        width_mm=viewport.width_mm,
    )
    plain_caption = f"Lesion {key_lesion.number}: without overlay"
    return view, view.model_copy(
        update={"kind": "plain", "caption": plain_caption, "png": plain_png}
    )


def _draw_contour(canvas: Image.Image, mask: Image.Image, marker: LesionMarker) -> None:
    inside = mask.point(lambda value: 255 * (value > 127))
    if box := inside.getbbox():
        box = (box[0] - 3, box[1] - 3, box[2] + 3, box[3] + 3)
        inside = inside.crop(box)
        # Draw the contour outside the mask, so that it does not occlude the lesion.
        contour = ndimage.maximum_filter(np.asarray(inside), 5) - np.asarray(inside)
        canvas.paste(marker.color, box, Image.fromarray(contour))
        top, left = np.argwhere(contour)[0].tolist()
        _draw_text(canvas, (box[0] + left, box[1] + top - 11), marker.label, marker.color)


def _render_mip(
    name: str, volume: Volume, masks: dict[int, Volume], markers: dict[int, LesionMarker]
) -> View:
    viewport = Viewport.from_grid(volume.grid)
    canvas = render_grayscale(viewport, volume.array.max(axis=0), percentiles=(20, 99.9))
    draw = ImageDraw.Draw(canvas)
    for lesion_number, mask in masks.items():
        marker = markers[lesion_number]
        positions = viewport.project_points(mask.grid.to_lps(np.argwhere(mask.array)))
        (left, top), (right, bottom) = positions.min(axis=0) - 6, positions.max(axis=0) + 6
        bracket_length = min(right - left, bottom - top, 48) / 4
        for x, dx in ((left, bracket_length), (right, -bracket_length)):
            for y, dy in ((top, bracket_length), (bottom, -bracket_length)):
                draw.line((x + dx, y, x, y, x, y + dy), marker.color, 2)
        _draw_text(canvas, (left - 9, top), marker.label, marker.color)
    png = annotate_and_encode(canvas, viewport)
    return View(kind="mip", caption=f"{name}, {viewport.plane}", png=png)


def extract_slice(crop: Volume, grid: Grid, index: int) -> NDArray[np.uint8]:
    """Return slice `index` of `grid`, zero-filled outside `crop`."""
    first_slice, row, column = np.rint(grid.to_index(crop.grid.affine[:3, 3])).astype(int)
    depth, height, width = crop.array.shape
    pixels = np.zeros(grid.shape[1:], np.uint8)
    if first_slice <= index < first_slice + depth:
        pixels[row : row + height, column : column + width] = crop.array[index - first_slice]
    return pixels


def render_grayscale(
    viewport: Viewport,
    pixels: NDArray[Any],
    percentiles: tuple[float, float] = (1, 99.8),
    min_white_level: Any = 0,
) -> Image.Image:
    low, high = np.percentile(pixels, percentiles)
    high = max(high, min_white_level)
    if high <= low:
        high = max(float(pixels.max()), low + 1)
    levels = np.clip((pixels - low) / (high - low), 0, 1) * 255
    return viewport.render_pixels(levels, Image.Resampling.BICUBIC).convert("RGB")


def _draw_text(
    canvas: Image.Image, position: tuple[float, float], text: str, color: Any = "white"
) -> None:
    ImageDraw.Draw(canvas).text(
        position,
        text,
        color,
        load_font(16, bold=True),
        anchor="mm",
        stroke_width=2,
        stroke_fill="black",
    )


def annotate_and_encode(canvas: Image.Image, viewport: Viewport) -> bytes:
    """Add orientation labels and a scale bar, and encode as PNG."""
    center, near_edge, far_edge = VIEW_SIZE_PIXELS / 2, 14, VIEW_SIZE_PIXELS - 14
    positions = (center, near_edge), (center, far_edge), (near_edge, center), (far_edge, center)
    for position, label in zip(positions, viewport.get_orientation_labels(), strict=True):
        _draw_text(canvas, position, label)
    bar_mm = 20 if viewport.width_mm < 250 else 50
    length = bar_mm * VIEW_SIZE_PIXELS / viewport.width_mm
    ImageDraw.Draw(canvas).line((far_edge - length, far_edge, far_edge, far_edge), "white", 2)
    _draw_text(canvas, (far_edge - length / 2, far_edge - 13), f"{bar_mm // 10} cm")
    buffer = io.BytesIO()
    # Palette quantization reduces the stored findings to a third of the size and speeds up
    # decoding.
    if canvas.mode == "RGB":
        canvas = canvas.quantize(256, Image.Quantize.MAXCOVERAGE)
    canvas.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()
