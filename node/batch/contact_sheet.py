"""Pages of thumbnails for visual review of a cohort's segmentations."""

import io
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageOps

from node.results.canvas import (
    BACKGROUND_COLOR,
    SECONDARY_TEXT_COLOR,
    TextStyle,
    draw_text,
    wrap_text,
)
from pipelines.findings import RESEARCH_NOTICE

COLUMN_COUNT, ROW_COUNT = 6, 6
TILE_SIZE_PX, GAP_PX, CAPTION_HEIGHT_PX = 256, 10, 40
TITLE_STYLE, DETAIL_STYLE = TextStyle(13, bold=True), TextStyle(13, color=SECONDARY_TEXT_COLOR)


class Tile(NamedTuple):
    title: str
    detail: str
    png: bytes | None


def write_contact_sheets(tiles: Iterator[Tile], directory: Path) -> None:
    directory.mkdir(mode=0o700, exist_ok=True)
    for stale_path in directory.glob("sheet-*.png"):
        stale_path.unlink()
    pages = iter(lambda: list(islice(tiles, COLUMN_COUNT * ROW_COUNT)), [])
    for page_number, page in enumerate(pages, 1):
        _render_sheet(page).save(directory / f"sheet-{page_number:03}.png", compress_level=3)


def _render_sheet(tiles: list[Tile]) -> Image.Image:
    width, height = TILE_SIZE_PX + GAP_PX, TILE_SIZE_PX + CAPTION_HEIGHT_PX + GAP_PX
    bottom = GAP_PX + height * -(-len(tiles) // COLUMN_COUNT)
    sheet = Image.new("RGB", (GAP_PX + width * COLUMN_COUNT, bottom + 2 * GAP_PX), BACKGROUND_COLOR)
    for index, tile in enumerate(tiles):
        x, y = GAP_PX + width * (index % COLUMN_COUNT), GAP_PX + height * (index // COLUMN_COUNT)
        max_lines, top = 1, y + TILE_SIZE_PX + TITLE_STYLE.line_height
        if tile.png:
            sheet.paste(
                ImageOps.pad(Image.open(io.BytesIO(tile.png)), (TILE_SIZE_PX, TILE_SIZE_PX)), (x, y)
            )
        else:
            max_lines, top = TILE_SIZE_PX // DETAIL_STYLE.line_height, y
        draw_text(sheet, x, y + TILE_SIZE_PX + 2, tile.title, TITLE_STYLE)
        for line_index, line in enumerate(
            islice(wrap_text(tile.detail, DETAIL_STYLE, TILE_SIZE_PX), max_lines)
        ):
            draw_text(sheet, x, top + line_index * DETAIL_STYLE.line_height, line, DETAIL_STYLE)
    draw_text(sheet, GAP_PX, bottom, RESEARCH_NOTICE, DETAIL_STYLE)
    return sheet
