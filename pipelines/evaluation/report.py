"""The HTML report of an evaluation, as one self-contained file."""

import base64
import io
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.axes import Axes
from PIL import Image

from models.report.plots import BLUE, GRAY, ORANGE, render_as_svg
from pipelines.evaluation.case import CaseEvaluation
from pipelines.evaluation.metrics import MIN_OVERLAP_FRACTION
from pipelines.evaluation.overlay import NOT_SUSPICIOUS_COLOR, REFERENCE_COLOR
from pipelines.evaluation.summary import (
    ERROR_NAMES,
    EvaluationSummary,
    OperatingPoint,
    format_headline,
)
from pipelines.findings import RESEARCH_NOTICE
from pipelines.views import CONTOUR_COLOR

# The label and the number format of each metric.
METRIC_FORMATS = {
    "dice": ("Dice, all suspicious lesions", ".2f"),
    "index_dice": ("Dice, index lesion", ".2f"),
    "surface_distance_mm": ("Mean surface distance, mm", ".1f"),
    "hausdorff_95_mm": ("95% Hausdorff distance, mm", ".1f"),
    "false_positive_count": ("False positives", ".3g"),
    "diameter_error_mm": ("Diameter error, mm", "+.1f"),
    "extent_error_mm": ("Extent error, mm", "+.1f"),
    "volume_error_ml": ("Volume error, ml", "+.2f"),
    "ftv_error_ml": ("FTV error, ml", "+.2f"),
}
PROPORTION_LABELS = {
    "index_detected": "The index lesion is the tumour",
    "tumor_detected": "A suspicious lesion is the tumour",
    "lesion_detected": "Reference lesions detected",
}


class ReportCase(NamedTuple):
    title: str
    evaluation: CaseEvaluation


def get_severity_key(case: CaseEvaluation) -> tuple[float, ...]:
    """Sort the worst case first: errors, wrong index lesions, low Dice; unscored cases last."""
    rank = {"failed": 0, "not-assessed": 0, "ok": 1, "no-reference": 2}[case.status]
    false_positive_count = case.metrics.get("false_positive_count", 0)
    # A study without a tumor has no Dice, and is right only without a suspicious lesion.
    default = float(not false_positive_count)
    index_detected, dice = (case.metrics.get(name, default) for name in ("index_detected", "dice"))
    return rank, index_detected, dice, -false_positive_count


def write_report(
    path: Path, summary: EvaluationSummary, cases: Iterable[ReportCase], facts: dict[str, str]
) -> None:
    """Write the report to `path`. `cases` are consumed one at a time, in the order to show."""
    environment = Environment(
        loader=PackageLoader("pipelines.evaluation", "."),
        autoescape=True,
        undefined=StrictUndefined,
    )
    environment.filters |= {"format_number": format, "encode_jpeg": _encode_jpeg}
    stream = environment.get_template("report.html").stream(
        headline=format_headline(summary),
        notice=RESEARCH_NOTICE,
        facts=facts,
        summary=summary,
        charts=dict(_iter_charts(summary.operating_points)),
        cases=cases,
        formats=METRIC_FORMATS,
        proportion_labels=PROPORTION_LABELS,
        error_names=ERROR_NAMES,
        min_overlap_fraction=MIN_OVERLAP_FRACTION,
        legend={
            "Reference": REFERENCE_COLOR,
            "Suspicious lesion": CONTOUR_COLOR,
            "Other finding": NOT_SUSPICIOUS_COLOR,
        },
    )
    stream.dump(str(path), encoding="utf-8")


def _encode_jpeg(png: bytes) -> str:
    buffer = io.BytesIO()
    Image.open(io.BytesIO(png)).convert("RGB").save(buffer, "JPEG", quality=85, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _iter_charts(points: Sequence[OperatingPoint]) -> Iterator[tuple[str, str]]:
    if points:
        yield "False positives against confidence", _plot_false_positives(points)
    if points and points[0].sensitivity is not None:
        yield "Sensitivity against false positives", _plot_free_response_curve(points)


@render_as_svg
def _plot_false_positives(axes: Axes, points: Sequence[OperatingPoint]) -> None:
    rates = [point.false_positives_per_study for point in points]
    confidences = [point.confidence for point in points]
    axes.step([1, *confidences, 0], [0, *rates, rates[-1]], where="post", color=ORANGE)
    axes.set(xlabel="Lowest confidence counted", ylabel="False positives a study", xlim=(0, 1.01))
    axes.set_ylim(-0.01, max(1.05 * rates[-1], 1))


@render_as_svg
def _plot_free_response_curve(axes: Axes, points: Sequence[OperatingPoint]) -> None:
    rates = [point.false_positives_per_study for point in points]
    sensitivities = [point.sensitivity or 0 for point in points]
    axes.axhline(1, linestyle=":", color=GRAY)
    axes.plot([0, *rates], [0, *sensitivities], ".-", color=BLUE, clip_on=False)
    axes.set(xlabel="False positives a study", ylabel="Reference lesions detected", ylim=(0, 1.02))
    axes.set_xlim(-0.01, max(1.05 * rates[-1], 1))
