"""Rendering of the summary: an overview page, then the comparison and the other lesions."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from PIL import Image, ImageDraw

from node import __version__
from node.results import sections
from node.results.canvas import (
    BACKGROUND_COLOR,
    GRID_LINE_COLOR,
    PRIORITY_COLORS,
    SECONDARY_TEXT_COLOR,
    TextColumn,
    TextStyle,
    draw_text,
    measure_text_width,
)
from node.results.figures import (
    ReportFigure,
    render_comparison_figures,
    render_lesion_figures,
    render_overview_figures,
)
from node.results.sections import ReportSection
from node.text import (
    PRIORITY_LABELS,
    ReportRow,
    format_comparison_title,
    format_conclusion,
    format_headline,
    format_lesion_name,
    format_lesion_size,
    format_prediction_details,
    format_prediction_heading,
    format_prediction_outcome,
)
from pipelines.findings import RESEARCH_NOTICE, Findings
from pipelines.views import CONTOUR_COLOR, KINETIC_COLORS, VIEW_SIZE_PIXELS

MARGIN = 20
IMAGE_WIDTH = 3 * VIEW_SIZE_PIXELS + 4 * MARGIN
ROW_WIDTH = IMAGE_WIDTH - 2 * MARGIN
COLUMN_WIDTH = VIEW_SIZE_PIXELS - 12
TITLE_HEIGHT, CAPTION_HEIGHT, FOOTER_HEIGHT = 84, 30, 44
MAX_TEXT_HEIGHT = 640
DETAIL_FIGURE_SIZE = 340
DETAIL_ROW_HEIGHT = DETAIL_FIGURE_SIZE + CAPTION_HEIGHT + MARGIN
DETAIL_ROWS_PER_PAGE = 2
# The curve shows these.
KINETIC_SHARE_NAMES = tuple(f"{name}_pct" for name in KINETIC_COLORS)

HEADING_STYLE = TextStyle(18, True, CONTOUR_COLOR)
BODY_STYLE = TextStyle(16)
VALUE_STYLE = TextStyle(16, bold=True)
SMALL_STYLE = TextStyle(15, color=SECONDARY_TEXT_COLOR)


def iter_summary_pages(findings: Findings, version: int) -> Iterator[Image.Image]:
    """Yield the overview, then pages of the same size with the figures that it lacks."""
    overview = draw_summary(findings, version)
    yield overview
    if figures := render_comparison_figures(findings, VIEW_SIZE_PIXELS):
        page = _create_page(findings, version, overview.height)
        _draw_comparison(page, findings, figures)
        yield page
    for rows in itertools.batched(_iter_detail_rows(findings), DETAIL_ROWS_PER_PAGE, strict=False):
        page = _create_page(findings, version, overview.height)
        for row_index, (section, figures) in enumerate(rows):
            top = TITLE_HEIGHT + row_index * DETAIL_ROW_HEIGHT
            left = _paste_figures(page, figures, top)
            column = TextColumn(
                min(IMAGE_WIDTH - MARGIN - left, VIEW_SIZE_PIXELS), DETAIL_FIGURE_SIZE
            )
            _add_sections(column, [section])
            column.draw_lines(page, left, top)
        yield page


def _draw_comparison(
    page: Image.Image, findings: Findings, figures: Sequence[ReportFigure]
) -> None:
    assert findings.comparison is not None
    _paste_figures(page, figures, TITLE_HEIGHT)
    top = TITLE_HEIGHT + CAPTION_HEIGHT + VIEW_SIZE_PIXELS + MARGIN
    max_height = page.height - FOOTER_HEIGHT - top - 2 * MARGIN
    columns = [TextColumn(COLUMN_WIDTH, max_height) for _ in range(3)]
    title = format_comparison_title(findings.comparison)
    lines = sections.format_comparison_lines(findings.comparison)
    _add_sections(columns[0], [ReportSection(title, lines)])
    for title, rows in sections.build_change_sections(findings):
        column = min(columns, key=lambda column: column.height)
        # A new or vanished lesion has a title and no rows.
        _add_heading(column, title)
        _add_items(column, rows)
    for index, column in enumerate(columns):
        column.draw_lines(page, MARGIN + index * (VIEW_SIZE_PIXELS + MARGIN), top)


def _iter_detail_rows(findings: Findings) -> Iterator[tuple[ReportSection, list[ReportFigure]]]:
    for lesion in findings.lesions:
        if lesion is not findings.key_lesion:
            yield (
                sections.build_lesion_section(findings, lesion, KINETIC_SHARE_NAMES),
                render_lesion_figures(findings, lesion, DETAIL_FIGURE_SIZE),
            )


def draw_summary(findings: Findings, version: int = 1) -> Image.Image:
    """Draw the overview page."""
    reason_column = TextColumn(ROW_WIDTH, max_height=240)
    reason_column.add_paragraph(format_conclusion(findings), TextStyle(20))
    figures = render_overview_figures(findings, ROW_WIDTH, MARGIN)
    # With a single figure, the text columns are placed to its right.
    first_column_index = 1 if len(figures) == 1 else 0
    columns = _build_columns(findings, 3 - first_column_index)

    figures_top = TITLE_HEIGHT + reason_column.height + 12
    figures_bottom = figures_top + (figures[0].image.height + CAPTION_HEIGHT if figures else 0)
    text_top = figures_top + 2 if first_column_index else figures_bottom + MARGIN
    bottom = max(figures_bottom, text_top + max(column.height for column in columns)) + 14
    # Viewers scale all images of a series alike, so the overview leaves room for a detail page.
    if findings.comparison or len(findings.lesions) > 1:
        bottom = max(bottom, TITLE_HEIGHT + DETAIL_ROWS_PER_PAGE * DETAIL_ROW_HEIGHT)
    image = _create_page(findings, version, bottom + FOOTER_HEIGHT)
    reason_column.draw_lines(image, MARGIN, TITLE_HEIGHT)
    _paste_figures(image, figures, figures_top)
    for column_index, column in enumerate(columns, first_column_index):
        column.draw_lines(image, MARGIN + column_index * (VIEW_SIZE_PIXELS + MARGIN), text_top)
    return image


def _create_page(findings: Findings, version: int, height: int) -> Image.Image:
    image = Image.new("RGB", (IMAGE_WIDTH, height), BACKGROUND_COLOR)
    _draw_title(image, findings)
    top = height - FOOTER_HEIGHT
    ImageDraw.Draw(image).line((MARGIN, top, IMAGE_WIDTH - MARGIN, top), GRID_LINE_COLOR)
    draw_text(image, MARGIN, top + 12, RESEARCH_NOTICE, VALUE_STYLE)
    text = f"{findings.pipeline or 'no pipeline'} · result v{version} · Prognode {__version__}"
    draw_text(image, IMAGE_WIDTH - MARGIN, top + 13, text, SMALL_STYLE, align=1)
    return image


def _fit_style(text: str, style: TextStyle, width: float) -> TextStyle:
    """Reduce the size of `style` so that `text` is no wider than `width`."""
    scale = min(width / max(measure_text_width(text, style), 1), 1)
    return style._replace(size=max(int(style.size * scale), 8))


def _draw_title(image: Image.Image, findings: Findings) -> None:
    label, style = PRIORITY_LABELS[findings.priority].upper(), TextStyle(26, bold=True)
    right = MARGIN + measure_text_width(label, style) + 36
    color = PRIORITY_COLORS[findings.priority]
    ImageDraw.Draw(image).rounded_rectangle((MARGIN, MARGIN, right, MARGIN + 50), 8, color)
    draw_text(image, MARGIN + 18, MARGIN + 10, label, style)
    if findings.priority != "not-assessed":
        location, colon, remainder = format_headline(findings).partition(":")
        title, left = location.upper() + colon if colon else location, right + 22
        style = _fit_style(title + remainder, TextStyle(34, True), IMAGE_WIDTH - MARGIN - left)
        top = MARGIN + 25 - 0.6 * style.size
        draw_text(image, left, top, title, style)
        left += measure_text_width(title, style)
        draw_text(image, left, top, remainder, TextStyle(style.size))


def _paste_figures(image: Image.Image, figures: Sequence[ReportFigure], top: int) -> int:
    """Paste `figures` in a row, and return the x coordinate after them."""
    left = MARGIN
    for caption, figure in figures:
        style = _fit_style(caption, TextStyle(15, bold=True), figure.width)
        draw_text(image, left, top + 5, caption, style)
        image.paste(figure, (left, top + CAPTION_HEIGHT))
        left += figure.width + MARGIN
    return left


def _build_columns(findings: Findings, column_count: int) -> list[TextColumn]:
    columns = [TextColumn(COLUMN_WIDTH, MAX_TEXT_HEIGHT) for _ in range(column_count)]
    first_column, second_column, last_column = columns[0], columns[1], columns[-1]
    if lesion := findings.key_lesion:
        charted_names = KINETIC_SHARE_NAMES if lesion.curve[1:] else ()
        _add_sections(
            first_column, [sections.build_lesion_section(findings, lesion, charted_names)]
        )
    # The values of each lesion follow on the comparison's page.
    for title, items in sections.build_comparison_sections(findings):
        _add_sections(second_column, [ReportSection(title, items[:1])])
    _add_sections(
        second_column if lesion else first_column, sections.build_breast_sections(findings)
    )
    other_rows = [
        ReportRow(format_lesion_name(findings, other), format_lesion_size(other))
        for other in findings.lesions
        if other is not lesion
    ]
    _add_sections(second_column, [ReportSection("Other lesions", other_rows)])
    _add_predictions(last_column, findings)
    if findings.priority == "not-assessed":
        _add_series(first_column, findings)
    for section in (
        ReportSection("Assumptions", findings.assumptions),
        ReportSection("Notes", findings.notes),
        *sections.build_scope_sections(findings),
    ):
        _add_sections(min(columns, key=lambda column: column.height), [section])
    return [column for column in columns if column.height] or [first_column]


def _add_heading(column: TextColumn, heading: str) -> None:
    column.add_spacing()
    column.add_paragraph(heading, HEADING_STYLE)


def _add_sections(column: TextColumn, report_sections: Iterable[ReportSection]) -> None:
    for title, items in report_sections:
        if items:
            _add_heading(column, title)
        _add_items(column, items)


def _add_items(column: TextColumn, items: Iterable[str | ReportRow]) -> None:
    for item in items:
        if isinstance(item, str):
            column.add_paragraph(item, SMALL_STYLE)
            column.add_spacing(3)
        else:
            style = _fit_style(item.text, VALUE_STYLE, 0.75 * column.width)
            column.add_paragraph(item.label, BODY_STYLE, (item.text, style))


def _add_predictions(column: TextColumn, findings: Findings) -> None:
    if findings.predictions:
        _add_heading(column, "Predictions")
    for prediction in sorted(findings.predictions, key=lambda item: item.probability is None):
        heading = format_prediction_heading(findings, prediction)
        outcome = format_prediction_outcome(prediction)
        details = format_prediction_details(prediction)
        if prediction.probability is None:
            column.add_paragraph(heading, BODY_STYLE, (outcome, SMALL_STYLE))
            details = details[:1]
        else:
            column.add_paragraph(heading, VALUE_STYLE, (outcome, TextStyle(20, bold=True)))
        for detail in details:
            column.add_paragraph(detail, SMALL_STYLE)
        column.add_spacing(8)


def _add_series(column: TextColumn, findings: Findings) -> None:
    if findings.series:
        _add_heading(column, "Series received")
    for series in findings.series:
        name = f"{series.number or ''} {series.description or '(no description)'}"
        column.add_paragraph(name, BODY_STYLE, (series.role, VALUE_STYLE))
