import io
import itertools

import numpy as np
import pydicom
import pytest
from PIL import Image

from node.results.canvas import (
    PRIORITY_COLORS,
    TextColumn,
    TextStyle,
    measure_text_width,
    wrap_text,
)
from node.results.summary import draw_summary
from node.results.writer import write_results
from pipelines.findings import CurvePoint
from pipelines.imaging.packing import create_reference_grid, unpack_mask
from pipelines.imaging.volume import Grid, Volume
from pipelines.views import (
    CONTOUR_COLOR,
    KINETIC_COLORS,
    VIEW_SIZE_PIXELS,
    WHITE_LEVEL_FACTOR,
    Viewport,
    render_views,
)
from tests.support.result_builders import (
    build_complete_findings,
    build_findings,
    build_lesion,
    build_not_assessed_findings,
    build_reference,
)


def match_color(image, color):
    return np.abs(np.asarray(image.convert("RGB"), int) - color).max(axis=2) < 25


@pytest.mark.parametrize(
    ("normal_axis", "orientation_labels", "column_direction", "row_direction"),
    [
        (2, "APRL", (0, 1, 0), (1, 0, 0)),
        (0, "HFAP", (0, 0, -1), (0, 1, 0)),
        (1, "HFRL", (0, 0, -1), (1, 0, 0)),
    ],
    ids=["axial", "sagittal", "coronal"],
)
def test_display_orientation_is_independent_of_storage_order(
    normal_axis, orientation_labels, column_direction, row_direction
):
    in_plane_axes = [axis for axis in range(3) if axis != normal_axis]
    for axes, signs in itertools.product(
        itertools.permutations(in_plane_axes), itertools.product((1, -1), repeat=2)
    ):
        affine = np.eye(4)
        affine[:3, :3] = np.eye(3)[:, [normal_axis, *axes]] * (3, signs[0], 2 * signs[1])
        grid = Grid((1, 101, 51), affine)
        point = (
            grid.to_lps((0, 50, 25))
            + 30 * np.array(column_direction)
            + 10 * np.array(row_direction)
        )
        pixels = np.zeros(grid.shape[1:])
        pixels[tuple(np.rint(grid.to_index(point)[1:]).astype(int))] = 255
        viewport = Viewport.from_grid(grid)

        y, x = np.argwhere(
            np.asarray(viewport.render_pixels(pixels, Image.Resampling.NEAREST))
        ).mean(axis=0)
        expected = VIEW_SIZE_PIXELS / 2 + np.array([10, 30]) * VIEW_SIZE_PIXELS / 102
        assert "".join(viewport.get_orientation_labels()) == orientation_labels
        assert np.allclose((x, y), expected, atol=1.5)
        assert np.allclose(viewport.project_points(point), expected)


def test_contour_encloses_kinetic_overlay():
    findings = build_findings()
    mask = unpack_mask(findings.lesions[0].outline, findings.references)
    grid = create_reference_grid(findings.references[0])
    washout = Volume(np.full(mask.grid.shape, 3, np.uint8), mask.grid)
    intensities = np.full(grid.shape, 100.0)
    intensities[:, :5] = 0
    view, plain_view = render_views(findings, 0, Volume(intensities, grid), kinetics={1: washout})
    image = Image.open(io.BytesIO(view.png))

    washout_color = np.divide(KINETIC_COLORS["washout"], WHITE_LEVEL_FACTOR)
    washout_pixels = np.argwhere(match_color(image, washout_color))
    contour_mask = match_color(image, CONTOUR_COLOR)
    y, x = washout_pixels.mean(axis=0).round().astype(int)
    assert Image.open(io.BytesIO(plain_view.png)).mode == "L"
    assert view.caption == "Lesion 1: series 1, image 11"
    assert np.allclose(
        (x, y), Viewport.from_grid(grid).project_points(findings.lesions[0].centre_lps_mm), atol=3
    )
    assert len(washout_pixels) * (83 / VIEW_SIZE_PIXELS) ** 2 == pytest.approx(
        mask.array[6].sum(), rel=0.1
    )
    assert all(
        part.any()
        for part in (
            contour_mask[y, :x],
            contour_mask[y, x:],
            contour_mask[:y, x],
            contour_mask[y:, x],
        )
    )


def test_secondary_capture_pixels_and_laterality(tmp_path):
    findings = build_findings()
    capture = pydicom.dcmread(write_results(findings, tmp_path, version=2)[-2].path)
    assert np.array_equal(capture.pixel_array, draw_summary(findings, 2))
    assert (capture.Laterality, capture.BodyPartExamined) == ("L", "BREAST")
    assert capture.SeriesDescription == "HIGH PRIORITY v2 - Prognode summary (research)"


def test_only_high_priority_badge_is_red():
    def has_red_title(findings):
        return match_color(
            draw_summary(findings).crop((0, 0, 400, 80)), PRIORITY_COLORS["high"]
        ).any()

    assert has_red_title(build_complete_findings())
    assert not has_red_title(build_findings(priority="routine"))
    assert not has_red_title(build_not_assessed_findings())


@pytest.mark.parametrize("seconds", [None, 0.0, 3.0])
def test_curve_renders_with_and_without_timing(seconds):
    curve = [
        CurvePoint(phase=index, seconds=seconds and index * seconds, enhancement_pct=-index)
        for index in range(70)
    ]
    reference = build_reference()
    image = draw_summary(build_findings([reference], [build_lesion(reference, curve=curve)]))
    assert match_color(image.crop((1030, 160, 1500, 600)), CONTOUR_COLOR).sum() > 300


def test_text_wraps_within_column():
    style, text = TextStyle(17), "A short start " + "W" * 200 + " and an end"
    lines = list(wrap_text(text, style, 300))
    assert max(measure_text_width(line, style) for line in lines) <= 300
    assert "".join(lines).replace(" ", "") == text.replace(" ", "")

    column = TextColumn(300, max_height=100)
    for _ in range(50):
        column.add_paragraph("A line", style)
    assert column.is_full and column.height < 130
