"""A line chart on a square panel."""

import math
from collections.abc import Sequence

from PIL import Image, ImageDraw

from node.results.canvas import (
    GRID_LINE_COLOR,
    PANEL_COLOR,
    SECONDARY_TEXT_COLOR,
    TextStyle,
    draw_text,
    measure_text_width,
)
from pipelines.views import CONTOUR_COLOR

AXIS_LABEL_STYLE = TextStyle(14, color=SECONDARY_TEXT_COLOR)
LABEL_GAP, RIGHT_MARGIN, TOP_MARGIN, BOTTOM_MARGIN = 10, 26, 26, 58


def draw_line_chart(
    times: Sequence[float],
    values: Sequence[float],
    size: int,
    *,
    x_label: str,
    y_unit: str,
    min_x_step: float = 0,
    footer_height: int = 0,
) -> Image.Image:
    """Plot `values` over `times`, with both axes from zero, above an empty footer."""
    image = Image.new("RGB", (size, size), PANEL_COLOR)
    draw = ImageDraw.Draw(image)
    bottom = size - BOTTOM_MARGIN - footer_height
    x_ticks = _compute_ticks(0, max(times), min_x_step)
    y_ticks = _compute_ticks(min(0, *values), max(10, *values))
    y_labels = {value: f"{value:g}{y_unit}" for value in y_ticks}
    label_width = max(measure_text_width(label, AXIS_LABEL_STYLE) for label in y_labels.values())
    left = label_width + 2 * LABEL_GAP

    def to_pixel(time: float, value: float) -> tuple[float, float]:
        x = left + (size - left - RIGHT_MARGIN) * time / x_ticks[-1]
        return x, bottom - (bottom - TOP_MARGIN) * (value - y_ticks[0]) / (y_ticks[-1] - y_ticks[0])

    for value, label in y_labels.items():
        draw.line([to_pixel(0, value), to_pixel(x_ticks[-1], value)], GRID_LINE_COLOR)
        top = to_pixel(0, value)[1] - 9
        draw_text(image, left - LABEL_GAP, top, label, AXIS_LABEL_STYLE, align=1)
    for time in x_ticks:
        draw_text(image, to_pixel(time, 0)[0], bottom + 8, f"{time:g}", AXIS_LABEL_STYLE, align=0.5)
    center_x = (left + size - RIGHT_MARGIN) / 2
    draw_text(image, center_x, bottom + 30, x_label, AXIS_LABEL_STYLE, align=0.5)
    _draw_polyline(image, [to_pixel(*point) for point in zip(times, values, strict=True)])
    return image


def _compute_ticks(low: float, high: float, min_step: float = 0) -> list[float]:
    raw_step = max((high - low) / 6, min_step, 0.01)
    magnitude = 10 ** math.floor(math.log10(raw_step))
    step = next(magnitude * factor for factor in (1, 2, 5, 10) if magnitude * factor >= raw_step)
    return [
        step * index for index in range(math.floor(low / step), max(math.ceil(high / step), 1) + 1)
    ]


def _draw_polyline(image: Image.Image, points: list[tuple[float, float]]) -> None:
    """Draw `points` with 2x supersampling, since Pillow does not antialias lines."""
    mask = Image.new("L", (2 * image.width, 2 * image.height))
    draw = ImageDraw.Draw(mask)
    scaled_points = [(2 * x, 2 * y) for x, y in points]
    draw.line(scaled_points, 255, 5, joint="curve")
    for point in scaled_points:
        draw.circle(point, 10 if len(points) < 16 else 4, 255)
    image.paste(CONTOUR_COLOR, mask=mask.reduce(2))
