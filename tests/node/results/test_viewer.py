"""Display of a real study's results in OHIF, served by Orthanc."""

import io
import math
import re

import numpy as np
import pytest
from PIL import Image

from node.results.canvas import PRIORITY_COLORS
from node.results.writer import write_results
from pipelines.dicom.series import find_studies
from pipelines.options import AnalysisRequest
from tests.support.analysis import analyze_files
from tests.support.browser import launch_chromium, save_screenshot, serve_ohif
from tests.support.dicom_validators import get_dciodvfy_errors
from tests.support.environment import wait_until
from tests.support.scoring_builders import score_findings

# The tumor center according to the dataset's core-lab analysis.
TUMOR_CENTER_LPS = (107.8, -41.6, -17.8)

SERVICE_JS = "window.services.segmentationService"
SEGMENT_STATISTICS_JS = f"{SERVICE_JS}.getSegmentations()[0]?.segments[1]?.cachedStats?.namedStats"
RECOMPUTE_STATISTICS_JS = f"""{SERVICE_JS}.getSegmentations().forEach(({{ segmentationId }}) =>
    {SERVICE_JS}._broadcastEvent(
        {SERVICE_JS}.EVENTS.SEGMENTATION_DATA_MODIFIED, {{ segmentationId }}))"""
JUMP_TO_LESION_JS = (
    f"{SERVICE_JS}.jumpToSegmentCenter({SERVICE_JS}.getSegmentations()[0].segmentationId, 1)"
)
JUMP_TO_MIDDLE_IMAGE_JS = """() => {
    const { cornerstoneViewportService, viewportGridService } = window.services;
    const viewport = cornerstoneViewportService.getCornerstoneViewport(
        viewportGridService.getActiveViewportId());
    viewport?.setImageIdIndex?.(viewport.getImageIds().length >> 1);
}"""
TWO_COLUMN_LAYOUT_JS = """() => {
    window.services.viewportGridService.setLayout({
        numRows: 1,
        numCols: 2,
        layoutOptions: [
            { x: 0, y: 0, width: 0.36, height: 1 },
            { x: 0.36, y: 0, width: 0.64, height: 1 },
        ],
        findOrCreateViewport: () => ({ displaySetInstanceUIDs: [], viewportOptions: {} }),
    });
}"""


def open_series(page, viewport, description):
    viewport.click()
    page.locator("[data-cy^=study-browser-thumbnail]", has_text=description).first.dblclick()


def capture_pixels(viewport):
    return np.asarray(Image.open(io.BytesIO(viewport.screenshot())).convert("RGB"), int)


def get_segment_statistics(page):
    """Return OHIF's segment statistics, or trigger their recomputation if absent.

    OHIF computes them once, a second after loading, and gets none if images load later.
    """
    page.wait_for_timeout(5000)
    if not (
        segment_statistics := page.evaluate(
            f"{SEGMENT_STATISTICS_JS}?.volume && {SEGMENT_STATISTICS_JS}"
        )
    ):
        page.evaluate(RECOMPUTE_STATISTICS_JS)
    return segment_statistics


def test_ohif_displays_every_kind(realdata, orthanc, tmp_path):
    paths = max(find_studies([realdata("breast-sagittal")]).values(), key=len)
    analysis = analyze_files(paths, AnalysisRequest(with_kinetic_overlays=True))
    findings = score_findings(analysis.findings, er="positive", pr="positive", her2="negative")
    results = write_results(
        findings,
        tmp_path / "results",
        subtractions=analysis.subtractions,
        kinetic_overlays=analysis.kinetic_overlays,
        requested_kinds={"pdf"},
    )
    assert get_dciodvfy_errors(results) == []
    orthanc.upload_files([*paths, *(result.path for result in results)])
    lesion = findings.lesions[0]

    with serve_ohif(orthanc) as viewer_url, launch_chromium(1600, 880) as page:
        page.goto(f"{viewer_url}/viewer?StudyInstanceUIDs={findings.study_uid}")
        page.get_by_text("Skip all").click()
        page.evaluate(TWO_COLUMN_LAYOUT_JS)
        left_viewport, right_viewport = (
            page.locator("[data-cy=viewport-pane]").nth(index) for index in (0, 1)
        )

        def is_washout_drawn():
            page.evaluate(JUMP_TO_MIDDLE_IMAGE_JS)
            red, green, blue = capture_pixels(left_viewport).transpose(2, 0, 1)
            return ((red > 2 * green) & (red > 2 * blue) & (red > 120)).sum() > 500

        open_series(page, left_viewport, "Kinetics")
        wait_until(is_washout_drawn, "the kinetic colors to be drawn")

        def is_badge_drawn():
            return (
                abs(capture_pixels(right_viewport) - PRIORITY_COLORS["high"]).max(axis=2) < 8
            ).sum() > 1500

        open_series(page, right_viewport, "Prognode summary")
        wait_until(is_badge_drawn, "the summary to be drawn")
        page.evaluate("window.services.cineService.setIsCineEnabled(false)")
        save_screenshot(page, "viewer")

        open_series(page, right_viewport, "Prognode report")
        right_viewport.get_by_text("Lesion 1, left breast").first.wait_for()
        report = " ".join(right_viewport.inner_text().split())
        assert "Study priority: High priority" in report
        assert "Tracking Identifier: Lesion 1, left breast" in report
        assert f"Volume: {round(lesion.volume_ml, 2):g} ml" in report
        assert re.search(r"Probability by model breast-pcr: [\d.]+ %", report)
        save_screenshot(page, "report")

        open_series(page, left_viewport, "Outlines v1")
        page.locator("[data-cy=yes-hydrate-btn]").click()
        segment_statistics = wait_until(
            lambda: get_segment_statistics(page), "OHIF to measure the outline"
        )
        assert segment_statistics["volume"]["value"] / 1000 == pytest.approx(
            lesion.volume_ml, rel=0.02
        )
        assert math.dist(segment_statistics["center"]["value"], lesion.centre_lps_mm) < 0.5
        assert math.dist(segment_statistics["center"]["value"], TUMOR_CENTER_LPS) < 15

        def is_contour_drawn():
            page.evaluate(JUMP_TO_LESION_JS)
            red, green, blue = capture_pixels(left_viewport).transpose(2, 0, 1)
            return ((green > red + 40) & (abs(green - blue) < 25)).sum() > 1500

        wait_until(is_contour_drawn, "the outline to be drawn")

        def is_pdf_drawn():
            pixels = capture_pixels(right_viewport)
            is_red = (pixels[..., 0] > 150) & (pixels[..., 1:] < 80).all(axis=2)
            return (pixels > 250).all(axis=2).mean() > 0.2 and is_red.sum() > 200

        open_series(page, right_viewport, "Prognode PDF")
        wait_until(is_pdf_drawn, "the PDF to be drawn")
        save_screenshot(page, "pdf")
        assert not page.locator("[data-sonner-toast][data-type=error]").count()
