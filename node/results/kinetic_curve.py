"""Chart of a lesion's time-intensity curve and kinetic class fractions."""

from PIL import Image, ImageDraw

from node.results.canvas import TextStyle, draw_text
from node.results.chart import draw_line_chart
from pipelines.findings import Lesion
from pipelines.views import KINETIC_COLORS


def draw_kinetic_curve(lesion: Lesion, size: int) -> Image.Image:
    has_fractions = all(f"{name}_pct" in lesion.measurements for name in KINETIC_COLORS)
    has_timing = all(point.seconds is not None for point in lesion.curve[1:])
    image = draw_line_chart(
        # The pre-contrast phase may precede injection by many minutes; plot it at time zero.
        [max(point.seconds or 0, 0) / 60 if has_timing else point.phase for point in lesion.curve],
        [point.enhancement_pct for point in lesion.curve],
        size,
        x_label="Minutes after contrast" if has_timing else "Phase (times unknown)",
        y_unit="%",
        min_x_step=0 if has_timing else 1,
        footer_height=60 if has_fractions else 0,
    )
    if has_fractions:
        _draw_kinetic_fractions(image, lesion, size - 54)
    return image


def _draw_kinetic_fractions(image: Image.Image, lesion: Lesion, top: int) -> None:
    draw = ImageDraw.Draw(image)
    x, width = 18.0, image.width - 36
    font_size = min(14, image.width // 29)
    for index, (name, color) in enumerate(KINETIC_COLORS.items()):
        percentage = lesion.measurements[f"{name}_pct"]
        if percentage > 0:
            draw.rectangle((x, top, x + width * percentage / 100, top + 14), color)
        x += width * percentage / 100
        text = f"{name.capitalize()} {percentage:.0f}%"
        style = TextStyle(font_size, True, color)
        draw_text(image, 18 + width * index / 2, top + 24, text, style, align=index / 2)
