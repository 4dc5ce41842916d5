"""The sections of the report in BI-RADS order, as text for every output format."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from node.text import (
    PRIORITY_LABELS,
    ReportRow,
    format_change_rows,
    format_change_title,
    format_comparison_title,
    format_conclusion,
    format_headline,
    format_lesion_description,
    format_lesion_name,
    format_measurement_rows,
    format_prediction_details,
    format_prediction_line,
    format_sentence,
    format_withheld_lines,
    get_lesion_measurements,
)
from pipelines.catalog import get_organ
from pipelines.findings import (
    RESEARCH_NOTICE,
    BaselineComparison,
    BreastAssessment,
    Findings,
    Lesion,
)

SIZE_NAMES = ("anteroposterior_mm", "transverse_mm", "craniocaudal_mm")
DISTANCE_LABELS = {
    "nipple_distance_mm": "nipple",
    "skin_distance_mm": "skin",
    "chest_wall_distance_mm": "chest wall",
}
MAX_LISTED_NODES = 5
ESTIMATE_NOTICE = "The categories of tissue, background and lesion type are unvalidated estimates."
BREAST_SCOPE_NOTICE = (
    "Lesion shape and margin, non-enhancing findings, invasion of skin, nipple or chest wall, "
    "implants, the nature of lymph nodes, and anything outside the breasts. No BI-RADS assessment "
    "category is given."
)


class ReportSection(NamedTuple):
    title: str
    items: Sequence[str | ReportRow]


def format_fgt(breast: BreastAssessment) -> str:
    return f"{breast.fgt_category}, {breast.fgt_pct:.0f}% ({breast.fgt_ml:.0f} ml)"


def format_bpe(breast: BreastAssessment) -> str:
    if breast.bpe_pct is None:
        return "too little tissue to measure"
    return f"{breast.bpe_category}, {round(breast.bpe_pct)}%"


def build_breast_sections(findings: Findings) -> list[ReportSection]:
    sections = []
    for breast in findings.breasts:
        items: list[str | ReportRow] = [
            ReportRow("Fibroglandular tissue", format_fgt(breast)),
            ReportRow("Background enhancement", format_bpe(breast)),
        ]
        if breast.focality:
            items.append(ReportRow("Suspicious lesions", breast.focality))
        if breast is findings.breasts[-1]:
            items.append(ESTIMATE_NOTICE)
        sections.append(ReportSection(f"{breast.side.capitalize()} breast", items))
    return sections


def format_kinetics(lesion: Lesion) -> str:
    phases = {"initial": lesion.initial_phase, "delayed": lesion.delayed_phase}
    return ", ".join(f"{value} {phase}" for phase, value in phases.items() if value)


def build_descriptor_rows(lesion: Lesion) -> list[ReportRow]:
    """Return the three sizes, the distances and the kinetics, in a row each."""
    values = lesion.measurements
    sizes = " × ".join(f"{values[name]:.0f}" for name in SIZE_NAMES if name in values)
    distances = ", ".join(
        f"{label} {values[name]:.0f}" for name, label in DISTANCE_LABELS.items() if name in values
    )
    rows = (
        ReportRow("Size (AP × TR × CC)", sizes and f"{sizes} mm"),
        ReportRow("Distance", distances and f"{distances} mm"),
        ReportRow("Mean curve", format_kinetics(lesion)),
    )
    return [row for row in rows if row.text]


def build_lesion_rows(lesion: Lesion, omitted_names: Iterable[str] = ()) -> list[ReportRow]:
    values = get_lesion_measurements(lesion)
    for name in (*SIZE_NAMES, *DISTANCE_LABELS, *omitted_names):
        values.pop(name, None)
    return build_descriptor_rows(lesion) + format_measurement_rows(values)


def build_lesion_section(
    findings: Findings, lesion: Lesion, omitted_names: Iterable[str] = ()
) -> ReportSection:
    return ReportSection(
        format_lesion_name(findings, lesion),
        [
            format_lesion_description(findings, lesion),
            *build_lesion_rows(lesion, omitted_names),
            *format_withheld_lines(lesion),
        ],
    )


def format_lymph_node_lines(findings: Findings) -> list[str]:
    """List the short axes on each side. A result without `breasts` had no search for nodes."""
    if not findings.breasts:
        return []
    lines = []
    for side in ("right", "left"):
        if axes := [node.short_axis_mm for node in findings.lymph_nodes if node.side == side]:
            listed = ", ".join(f"{axis:.0f}" for axis in axes[:MAX_LISTED_NODES])
            suffix = " and smaller" if len(axes) > MAX_LISTED_NODES else ""
            lines.append(f"{side.capitalize()}: {len(axes)} seen, short axis {listed} mm{suffix}.")
    return [
        *(lines or ["None reported."]),
        "Nodes can be missed, and the images may not cover the axilla.",
    ]


def format_scope_lines(findings: Findings) -> list[str]:
    """Return what a result of a breast study does not cover."""
    if get_organ(findings.pipeline) != "breast" or findings.priority == "not-assessed":
        return []
    sides = {side for search in findings.searches for side in search.sides}
    unimaged_sides = {"left", "right"} - sides if sides else set()
    return [*(f"The {side} breast." for side in unimaged_sides), BREAST_SCOPE_NOTICE]


def format_comparison_lines(comparison: BaselineComparison) -> list[str]:
    """Return the summary and, with more than two visits, the sum of diameters at each."""
    visits = (
        f"{visit.diameter_mm:.0f} mm ({visit.study_date or 'undated'})"
        for visit in comparison.trend
    )
    trend_lines = [f"Sum of diameters by visit: {', '.join(visits)}."]
    return [format_sentence(comparison.summary), *(trend_lines if comparison.trend[2:] else ())]


def build_change_sections(findings: Findings) -> list[ReportSection]:
    """Return a section for each lesion of the comparison."""
    return [
        ReportSection(format_change_title(findings, change), format_change_rows(change))
        for change in (findings.comparison.lesions if findings.comparison else ())
    ]


def build_comparison_sections(findings: Findings) -> list[ReportSection]:
    if not (comparison := findings.comparison):
        return []
    items: list[str | ReportRow] = [*format_comparison_lines(comparison)]
    for title, rows in build_change_sections(findings):
        items += [title, *rows]
    return [ReportSection(format_comparison_title(comparison), items)]


def build_prediction_sections(findings: Findings) -> list[ReportSection]:
    return [
        ReportSection(
            format_prediction_line(findings, prediction), format_prediction_details(prediction)
        )
        for prediction in findings.predictions
    ]


def build_scope_sections(findings: Findings) -> list[ReportSection]:
    sections = (
        ReportSection("Lymph nodes", format_lymph_node_lines(findings)),
        ReportSection("Not assessed", format_scope_lines(findings)),
    )
    return [section for section in sections if section.items]


def build_closing_sections(findings: Findings) -> list[ReportSection]:
    sections = (
        ReportSection("Whole study", format_measurement_rows(findings.measurements)),
        ReportSection("Notes", findings.notes),
        ReportSection("Assumptions", findings.assumptions),
    )
    return [section for section in sections if section.items]


def get_key_image_captions(findings: Findings) -> list[str]:
    """Return the series and image captions of the key slices."""
    views = findings.views if findings.lesions else ()
    return [view.caption for view in views if view.kind == "slice"]


def _iter_sections(findings: Findings) -> Iterator[ReportSection]:
    yield from build_breast_sections(findings)
    yield from (build_lesion_section(findings, lesion) for lesion in findings.lesions)
    yield from build_scope_sections(findings)
    yield from build_comparison_sections(findings)
    yield from build_prediction_sections(findings)
    if captions := get_key_image_captions(findings):
        yield ReportSection("Key image", captions)
    yield from build_closing_sections(findings)


def format_report_lines(findings: Findings) -> list[str]:
    """Format the complete report as plain text, with section contents indented."""
    lines = [f"{PRIORITY_LABELS[findings.priority]}. {format_conclusion(findings)}"]
    if findings.lesions or findings.rejected_count:
        lines.append(format_sentence(format_headline(findings)))
    for title, items in _iter_sections(findings):
        lines.append(title)
        lines += (f"  {item if isinstance(item, str) else ': '.join(item)}" for item in items)
    return [*lines, RESEARCH_NOTICE]
