"""Landmarks of the body surface."""

import numpy as np
import pytest

from node.demo.scanner import build_ellipsoid_mask, compute_coordinates
from pipelines.imaging.resampling import create_aligned_grid
from pipelines.imaging.volume import Volume
from pipelines.segmentation.surface import find_landmarks

GRID = create_aligned_grid(np.array([(0.0, -110, -70), (150, 10, 70)]), 3)
APEX = (75, -90, 0)
LATERAL_NIPPLE = (96, -84, -9)


@pytest.mark.parametrize(
    ("segmented_center", "expected"),
    [(LATERAL_NIPPLE, LATERAL_NIPPLE), ((96, -30, -9), APEX), ((500, 0, 0), APEX)],
    ids=["on the skin", "deep in the breast", "absent"],
)
def test_nipple_is_the_segmented_one_or_else_the_apex(segmented_center, expected):
    points = compute_coordinates(GRID)
    body = build_ellipsoid_mask(points, (75, 0, 0), (60, 90, 60))
    probability = build_ellipsoid_mask(points, segmented_center, (7, 7, 7)).astype(np.float32)
    landmarks = find_landmarks(Volume(body, GRID), Volume(probability, GRID), "left")
    assert landmarks.nipples["left"] == pytest.approx(expected, abs=3)
