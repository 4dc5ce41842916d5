"""Text rendering and column layout for the summary image."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from PIL import Image, ImageDraw

from pipelines.findings import Priority
from pipelines.views import load_font

Color = tuple[int, int, int]

BACKGROUND_COLOR = (14, 18, 24)
PANEL_COLOR = (24, 30, 39)
GRID_LINE_COLOR = (52, 62, 76)
PRIMARY_TEXT_COLOR = (238, 242, 247)
SECONDARY_TEXT_COLOR = (160, 172, 188)
PRIORITY_COLORS: dict[Priority | None, Color] = {
    "high": (200, 36, 44),
    "not-assessed": (164, 98, 0),
    **dict.fromkeys(("routine", None), (62, 78, 102)),
}


class TextStyle(NamedTuple):
    size: int
    bold: bool = False
    color: Color = PRIMARY_TEXT_COLOR

    @property
    def line_height(self) -> int:
        return round(self.size * 1.45)


@functools.lru_cache(maxsize=2048)
def _render_glyph(character: str, size: int, bold: bool) -> tuple[Image.Image, float]:
    """Return the bitmap and advance width of `character`.

    Pasting cached glyphs is much faster than FreeType's text layout.
    """
    font_face = load_font(size, bold)
    image = Image.new("L", (max(round(font_face.getbbox(character)[2]), 0) + 2, round(size * 1.3)))
    ImageDraw.Draw(image).text((1, 0), character, 255, font_face)
    return image, font_face.getlength(character)


def measure_text_width(text: str, style: TextStyle) -> float:
    return sum(_render_glyph(character, style.size, style.bold)[1] for character in text)


def draw_text(
    image: Image.Image, x: float, y: float, text: str, style: TextStyle, align: float = 0
) -> None:
    """Draw one line of `text` with its top edge at `y`.

    `align` ranges from 0 (left edge at `x`) to 1 (right edge at `x`).
    """
    x -= align * measure_text_width(text, style)
    draw = ImageDraw.Draw(image)
    for character in text:
        glyph, advance = _render_glyph(character, style.size, style.bold)
        if character != " ":
            draw.bitmap((round(x) - 1, round(y)), glyph, style.color)
        x += advance


def wrap_text(text: str, style: TextStyle, width: float) -> Iterator[str]:
    line, line_width = "", 0.0
    space_width = measure_text_width(" ", style)
    for word in text.split():
        word_width = measure_text_width(word, style)
        if line and line_width + space_width + word_width > width:
            yield line
            line = ""
        line, line_width = (
            (f"{line} {word}", line_width + space_width + word_width)
            if line
            else (word, word_width)
        )
        while line_width > width and len(line) > 1:
            character_count = max(int(len(line) * width / line_width) - 1, 1)
            yield line[:character_count]
            line = line[character_count:]
            line_width = measure_text_width(line, style)
    if line:
        yield line


@dataclass
class TextColumn:
    """A buffer of text lines, laid out before the image height is chosen."""

    width: int
    max_height: int
    height: int = 0
    is_full: bool = False
    _lines: list[tuple[int, int, str, TextStyle]] = field(default_factory=list)

    def add_paragraph(
        self, text: str, style: TextStyle, right_text: tuple[str, TextStyle] | None = None
    ) -> None:
        """Append wrapped `text`, with `right_text` right-aligned on its first line.

        A paragraph that would exceed `max_height` is omitted entirely.
        """
        available_width = self.width - (measure_text_width(*right_text) + 14 if right_text else 0)
        lines = list(wrap_text(text, style, max(available_width, self.width / 4)))
        if self.is_full:
            return
        if self.height + len(lines) * style.line_height > self.max_height:
            self.is_full = True
            lines, style, right_text = (
                ["Continued in the report"],
                TextStyle(15, True, SECONDARY_TEXT_COLOR),
                None,
            )
        if right_text:
            self._lines.append((1, self.height + style.size - right_text[1].size, *right_text))
        for line in lines:
            self._lines.append((0, self.height, line, style))
            self.height += style.line_height

    def add_spacing(self, pixels: int = 14) -> None:
        if self.height and not self.is_full:
            self.height += pixels

    def draw_lines(self, image: Image.Image, x: int, y: int) -> None:
        for align, top, text, style in self._lines:
            draw_text(image, x + align * self.width, y + top, text, style, align)
