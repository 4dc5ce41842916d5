import io

import numpy as np
from PIL import Image

from node.results.figures import render_comparison_figures, render_lesion_figures
from node.results.summary import iter_summary_pages
from pipelines.findings import View
from tests.support.result_builders import build_complete_findings, build_findings
from tests.support.scoring_builders import build_lesion, build_study, build_values, run_scoring


def build_visit(day, diameter, gray_level=255, width_mm=120):
    buffer = io.BytesIO()
    Image.new("L", (8, 8), gray_level).save(buffer, "PNG")
    caption = "Lesion 1: series 2, image 7"
    view = View(kind="slice", caption=caption, png=buffer.getvalue(), lesion=1, width_mm=width_mm)
    return build_study(build_lesion(diameter), day=day).model_copy(update={"views": (view,)})


def test_each_lesion_has_a_plain_slice_an_overlay_and_a_curve():
    findings = build_complete_findings()
    for lesion in findings.lesions:
        plain, overlay, curve = render_lesion_figures(findings, lesion, 240)
        assert all(item.caption.startswith(f"Lesion {lesion.number}:") for item in (plain, curve))
        assert np.ptp(np.asarray(plain.image), axis=2).max() == 0
        assert np.ptp(np.asarray(overlay.image), axis=2).max() > 100


def test_summary_has_further_pages_only_for_further_figures():
    assert len(list(iter_summary_pages(build_findings(), 1))) == 1
    overview, detail = iter_summary_pages(build_complete_findings(), 1)
    assert overview.size == detail.size


def test_summary_has_a_page_for_the_comparison():
    findings = build_complete_findings()
    (view,) = build_visit(0, 40, gray_level=100, width_mm=500).views
    views = (*findings.views, view.model_copy(update={"kind": "baseline"}))
    overview, comparison, detail = iter_summary_pages(
        findings.model_copy(update={"views": views}), 1
    )
    assert overview.size == comparison.size == detail.size
    assert comparison.getpixel((480, 580)) == (100, 100, 100)


def test_followup_shows_the_baseline_at_its_scale_and_the_trend():
    priors = [build_visit(0, 40, gray_level=100, width_mm=240), build_visit(30, 30)]
    values = build_values(treatment_start=5)
    findings = run_scoring(build_visit(90, 20), values, priors).findings
    baseline, current, trend = render_comparison_figures(findings, 200)

    assert [visit.diameter_mm for visit in findings.comparison.trend] == [40, 30, 20]
    assert baseline.caption == "Baseline of 2024-01-01: series 2, image 7"
    assert baseline.image.getextrema()[0] == (100, 100)
    assert current.image.getbbox() == (50, 50, 150, 150)
    assert trend.caption == "Sum of diameters over visits"
    assert run_scoring(findings, values, priors).findings == findings
    assert [view.kind for view in run_scoring(findings).findings.views] == ["slice"]
