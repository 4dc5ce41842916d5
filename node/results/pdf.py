"""The report as a PDF of one or two A4 pages."""

import functools
import io
import itertools
from collections.abc import Iterable, Sequence
from typing import Any
from xml.sax.saxutils import escape

from reportlab import rl_config
from reportlab.lib.colors import Color, HexColor
from reportlab.lib.pagesizes import A4
from reportlab.lib.styles import ParagraphStyle
from reportlab.pdfbase.pdfmetrics import registerFont, registerFontFamily
from reportlab.pdfbase.ttfonts import TTFont
from reportlab.pdfgen.canvas import Canvas
from reportlab.platypus import Flowable, Image, KeepInFrame, Paragraph, Spacer, Table

from node import __version__
from node.results import sections
from node.results.canvas import PRIORITY_COLORS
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
    format_lesion_description,
    format_lesion_name,
    format_lesion_size,
)
from pipelines.findings import RESEARCH_NOTICE, BaselineComparison, Findings, Lesion
from pipelines.formatting import replace_control_characters
from pipelines.views import get_font_path

# Lengths are in points.
PAGE_WIDTH, PAGE_HEIGHT = A4
MARGIN, HEADER_HEIGHT, FOOTER_HEIGHT, GAP = 40, 58, 44, 6
BODY_WIDTH = PAGE_WIDTH - 2 * MARGIN
BODY_HEIGHT = PAGE_HEIGHT - HEADER_HEIGHT - FOOTER_HEIGHT
COLUMN_WIDTH = (BODY_WIDTH - 3 * GAP) / 2
PIXELS_PER_POINT = 2.8
LESION_FIGURE_SIZE = 108
# Each figure row on the second page takes a fifth of it.
MAX_FIGURE_ROWS = 5
MAX_LISTED_LESIONS = 12
MAX_PARAGRAPH_LENGTH = 1000

FONT, BOLD_FONT = "DejaVuSans", "DejaVuSans-Bold"
MUTED_COLOR = HexColor("#4a5565")
BODY_STYLE = ParagraphStyle("body", fontName=FONT, fontSize=8, leading=10.5, spaceAfter=1)
CAPTION_STYLE = ParagraphStyle("caption", BODY_STYLE, fontSize=6, leading=8, textColor=MUTED_COLOR)
LEAD_STYLE = ParagraphStyle("lead", BODY_STYLE, fontSize=9.5, leading=13, spaceAfter=GAP)
HEADING_STYLE = ParagraphStyle(
    "heading", LEAD_STYLE, fontName=BOLD_FONT, fontSize=9, spaceBefore=GAP, spaceAfter=1
)
TITLE_STYLE = ParagraphStyle("title", HEADING_STYLE, fontSize=14, leading=18, spaceAfter=3)


def build_pdf(findings: Findings, version: int) -> bytes:
    """Return the PDF. The second page holds the comparison and the other lesions, if any."""
    _configure_reportlab()
    pages = [page for page in (_build_first_page(findings), _build_second_page(findings)) if page]
    buffer = io.BytesIO()
    canvas = Canvas(buffer, A4, lang="en")
    canvas.setTitle("Prognode report")
    for page_number, flowables in enumerate(pages, 1):
        _draw_paragraph(canvas, _format_identity(findings), PAGE_HEIGHT - HEADER_HEIGHT + 10)
        footer = (
            f"<b>{RESEARCH_NOTICE}</b> Prognode {__version__}, result v{version}, "
            f"page {page_number} of {len(pages)}"
        )
        _draw_paragraph(canvas, footer, FOOTER_HEIGHT - 20)
        canvas.setStrokeColor(MUTED_COLOR)
        canvas.setLineWidth(0.4)
        for y in (FOOTER_HEIGHT - 5, PAGE_HEIGHT - HEADER_HEIGHT + 6):
            canvas.line(MARGIN, y, PAGE_WIDTH - MARGIN, y)
        # Shrinks the content that would overflow the page.
        body = KeepInFrame(BODY_WIDTH, BODY_HEIGHT, flowables, mode="shrink")
        _, height = body.wrapOn(canvas, BODY_WIDTH, BODY_HEIGHT)
        body.drawOn(canvas, MARGIN, PAGE_HEIGHT - HEADER_HEIGHT - height)
        canvas.showPage()
    canvas.save()
    return buffer.getvalue()


@functools.cache
def _configure_reportlab() -> None:
    # ASCII85 is encoded in Python, and is slower than the rest of the document.
    rl_config.useA85 = 0
    registerFont(TTFont(FONT, get_font_path()))
    registerFont(TTFont(BOLD_FONT, get_font_path(bold=True)))
    registerFontFamily(FONT, FONT, BOLD_FONT)


def _escape_text(text: str) -> str:
    suffix = "…" if len(text) > MAX_PARAGRAPH_LENGTH else ""
    return escape(replace_control_characters(text[:MAX_PARAGRAPH_LENGTH])) + suffix


def _format_identity(findings: Findings) -> str:
    identity = findings.identity
    name = next(filter(None, identity.patient_name.split("=")), "")
    fields = {
        "Patient": " ".join(name.replace("^", ", ", 1).replace("^", " ").split()).strip(", "),
        "ID": identity.patient_id,
        "Born": identity.birth_date,
        "Study date": identity.study_date,
        "Accession": identity.accession_number,
    }
    return " · ".join(
        f"{label} <b>{_escape_text(str(value)[:64])}</b>"
        for label, value in fields.items()
        if value
    )


def _draw_paragraph(canvas: Canvas, markup: str, bottom: float) -> None:
    paragraph = Paragraph(markup, BODY_STYLE)
    paragraph.wrapOn(canvas, BODY_WIDTH, HEADER_HEIGHT)
    paragraph.drawOn(canvas, MARGIN, bottom)


def _build_first_page(findings: Findings) -> list[Flowable]:
    color = Color(*(channel / 255 for channel in PRIORITY_COLORS[findings.priority]))
    title = f'<font color="{color.hexval()}">{PRIORITY_LABELS[findings.priority].upper()}</font>'
    if findings.priority != "not-assessed":
        title += f"&nbsp; {_escape_text(format_headline(findings))}"
    figures = render_overview_figures(
        findings, round(BODY_WIDTH * PIXELS_PER_POINT), round(GAP * PIXELS_PER_POINT)
    )
    left_sections = sections.build_breast_sections(findings)
    if lesion := findings.key_lesion:
        left_sections.append(sections.build_lesion_section(findings, lesion))
    if other_lesions := _get_other_lesions(findings):
        line = f"{len(other_lesions)} more, on the next page."
        left_sections.append(ReportSection("Other lesions", [line]))
    left_sections += sections.build_scope_sections(findings)
    right_sections = [
        *(
            ReportSection(title, items[:1])
            for title, items in sections.build_comparison_sections(findings)
        ),
        *sections.build_prediction_sections(findings),
        *sections.build_closing_sections(findings),
    ]
    return [
        Paragraph(title, TITLE_STYLE),
        Paragraph(_escape_text(format_conclusion(findings)), LEAD_STYLE),
        *_build_figure_row(figures),
        *_build_columns([left_sections, right_sections]),
    ]


def _get_other_lesions(findings: Findings) -> list[Lesion]:
    return [lesion for lesion in findings.lesions if lesion is not findings.key_lesion]


def _build_second_page(findings: Findings) -> list[Flowable]:
    flowables: list[Flowable] = []
    figure_row_count = MAX_FIGURE_ROWS
    if comparison := findings.comparison:
        flowables += _build_comparison(findings, comparison)
        figure_row_count -= 2
    lesions = _get_other_lesions(findings)
    for lesion in lesions[:figure_row_count]:
        size = round(LESION_FIGURE_SIZE * PIXELS_PER_POINT)
        text: list[str | ReportRow] = [
            f"{format_lesion_size(lesion)}. {format_lesion_description(findings, lesion)}",
            *sections.build_descriptor_rows(lesion),
        ]
        flowables.append(Paragraph(format_lesion_name(findings, lesion), HEADING_STYLE))
        flowables += _build_figure_row(
            render_lesion_figures(findings, lesion, size), [*map(_build_item, text)]
        )
    lines: list[str | ReportRow] = [
        f"{format_lesion_name(findings, lesion)}: {format_lesion_size(lesion)}. "
        f"{format_lesion_description(findings, lesion)}"
        for lesion in lesions[figure_row_count:]
    ]
    if (omitted_count := len(lines) - MAX_LISTED_LESIONS) > 0:
        lines[MAX_LISTED_LESIONS:] = [f"{omitted_count} more are in the structured report."]
    return flowables + _build_sections([ReportSection("Further lesions", lines)] if lines else [])


def _build_comparison(findings: Findings, comparison: BaselineComparison) -> list[Flowable]:
    size = round((BODY_WIDTH - 2 * GAP) / 3 * PIXELS_PER_POINT)
    flowables = [
        Paragraph(format_comparison_title(comparison), HEADING_STYLE),
        *_build_figure_row(render_comparison_figures(findings, size)),
        *map(_build_item, sections.format_comparison_lines(comparison)),
    ]
    for pair in itertools.batched(sections.build_change_sections(findings), 2, strict=False):
        flowables += _build_columns([[section] for section in pair])
    return flowables


def _build_columns(columns: Iterable[Sequence[ReportSection]]) -> list[Flowable]:
    """Lay out one or two `columns` side by side, without the empty ones."""
    cells = [_build_sections(column) for column in columns if column]
    return _build_row(cells, [COLUMN_WIDTH + 3 * GAP, COLUMN_WIDTH][: len(cells)], 3 * GAP)


def _build_item(item: str | ReportRow) -> Flowable:
    if isinstance(item, str):
        return Paragraph(_escape_text(item), BODY_STYLE)
    return Paragraph(f"{_escape_text(item.label)}: <b>{_escape_text(item.text)}</b>", BODY_STYLE)


def _build_sections(report_sections: Iterable[ReportSection]) -> list[Flowable]:
    return [
        flowable
        for title, items in report_sections
        for flowable in (Paragraph(_escape_text(title), HEADING_STYLE), *map(_build_item, items))
    ]


def _build_figure_row(
    figures: Sequence[ReportFigure], text: Sequence[Flowable] = ()
) -> list[Flowable]:
    cells: list[Sequence[Flowable]] = []
    widths = []
    for caption, image in figures:
        buffer, size = io.BytesIO(), image.width / PIXELS_PER_POINT
        # A PDF embeds JPEG data as it is. Chroma subsampling would blur the kinetic colors.
        image.save(buffer, "JPEG", quality=92, subsampling=0)
        buffer.seek(0)
        cells.append([Image(buffer, size, size), Paragraph(_escape_text(caption), CAPTION_STYLE)])
        widths.append(size + GAP)
    if text:
        cells.append(text)
        widths.append(BODY_WIDTH - sum(widths))
    return _build_row(cells, widths, GAP)


def _build_row(
    cells: Sequence[Sequence[Flowable]], widths: Sequence[float], gap: float
) -> list[Flowable]:
    """Lay `cells` out side by side. Each of `widths` includes the `gap` after it."""
    if not cells:
        return []
    style: list[Any] = [
        ("VALIGN", (0, 0), (-1, -1), "TOP"),
        ("FONTNAME", (0, 0), (-1, -1), FONT),
        ("LEFTPADDING", (0, 0), (-1, -1), 0),
        ("RIGHTPADDING", (0, 0), (-1, -1), gap),
        ("RIGHTPADDING", (-1, 0), (-1, -1), 0),
    ]
    column_widths = [*widths[:-1], min(widths[-1], BODY_WIDTH - sum(widths[:-1]))]
    return [Table([list(cells)], column_widths, style=style, hAlign="LEFT"), Spacer(0, 2)]
