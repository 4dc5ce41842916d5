"""The captioned figures of a result: key slices, curves, MIPs and the baseline comparison."""

import io
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from PIL import Image

from node.results.chart import draw_line_chart
from node.results.kinetic_curve import draw_kinetic_curve
from pipelines.findings import BaselineComparison, Findings, Lesion, View

MAX_OVERVIEW_MIPS = 2

# Takes the side length in pixels.
type FigureRenderer = Callable[[int], Image.Image]


class ReportFigure(NamedTuple):
    caption: str
    image: Image.Image


def render_overview_figures(findings: Findings, row_width: int, gap: int) -> list[ReportFigure]:
    """Render the key lesion and the MIPs, sized to fill a row of at least three figures."""
    lesion = findings.key_lesion
    views = _get_lesion_views(findings, lesion) if lesion else []
    other_kinds = ("mip",) if lesion else ("mip", "slice")
    views += [view for view in findings.views if view.kind in other_kinds][:MAX_OVERVIEW_MIPS]
    count = max(len(views) + bool(lesion and lesion.curve[1:]), 3)
    size = (row_width - (count - 1) * gap) // count
    figures = [ReportFigure(view.caption, _decode_view(view, size)) for view in views]
    return figures + (_render_curve(lesion, size) if lesion else [])


def render_lesion_figures(findings: Findings, lesion: Lesion, size: int) -> list[ReportFigure]:
    """Render the key slice of `lesion` without and with its overlay, and its curve."""
    views = _get_lesion_views(findings, lesion)
    figures = [ReportFigure(view.caption, _decode_view(view, size)) for view in views]
    return figures + _render_curve(lesion, size)


def render_comparison_figures(findings: Findings, size: int) -> list[ReportFigure]:
    renderers = build_comparison_renderers(findings)
    return [ReportFigure(caption, render(size)) for caption, render in renderers.items()]


def build_comparison_renderers(findings: Findings) -> dict[str, FigureRenderer]:
    """Return by caption the baseline's key slice, this study's at the same scale, and the trend."""
    if not (comparison := findings.comparison):
        return {}
    renderers: dict[str, FigureRenderer] = {}
    if baseline := next((view for view in findings.views if view.kind == "baseline"), None):
        # If the baseline's lesion has no match, the MIP shows what enhances instead.
        candidates = [
            view
            for view in findings.views
            if view.kind == "slice" and baseline.lesion and view.lesion == baseline.lesion
        ]
        candidates += [view for view in findings.views if view.kind == "mip"]
        current = (*candidates, *findings.views)[0]
        width_mm = max(baseline.width_mm or 0, current.width_mm or 0)
        width_mm = width_mm if baseline.width_mm and current.width_mm else 0
        renderers[baseline.caption] = partial(_decode_view, baseline, width_mm=width_mm)
        renderers[f"Now. {current.caption}"] = partial(_decode_view, current, width_mm=width_mm)
    if len(comparison.trend) > 1:
        renderers["Sum of diameters over visits"] = partial(_draw_trend, comparison)
    return renderers


def _get_lesion_views(findings: Findings, lesion: Lesion) -> list[View]:
    # The views of 0.1.0's results name no lesion, and the first shows the key lesion.
    return [
        view
        for kind in ("plain", "slice")
        for view in findings.views
        if view.kind == kind
        and (
            view.lesion == lesion.number
            or (view.lesion is None and view is findings.views[0] and lesion is findings.key_lesion)
        )
    ]


def _decode_view(view: View, size: int, width_mm: float = 0) -> Image.Image:
    """Decode `view` to `size` pixels square, padded to a field of view of `width_mm` if given."""
    scaled_size = round(size * view.width_mm / width_mm) if width_mm and view.width_mm else size
    with Image.open(io.BytesIO(view.png), formats=["PNG"]) as image:
        scaled = image.convert("RGB").resize((scaled_size,) * 2, Image.Resampling.HAMMING)
    offset = (scaled_size - size) // 2
    return scaled.crop((offset, offset, offset + size, offset + size))


def _render_curve(lesion: Lesion, size: int) -> list[ReportFigure]:
    caption = f"Lesion {lesion.number}: mean enhancement"
    return [ReportFigure(caption, draw_kinetic_curve(lesion, size))] if lesion.curve[1:] else []


def _draw_trend(comparison: BaselineComparison, size: int) -> Image.Image:
    dates = [visit.study_date for visit in comparison.trend if visit.study_date]
    has_dates = len(dates) == len(comparison.trend)
    return draw_line_chart(
        [(day - dates[0]).days / 7 for day in dates] if has_dates else range(len(comparison.trend)),
        [visit.diameter_mm for visit in comparison.trend],
        size,
        x_label="Weeks since the baseline" if has_dates else "Visit",
        y_unit=" mm",
        min_x_step=1,
    )
