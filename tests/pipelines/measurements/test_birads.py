import math

import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial import KDTree

from node.demo.breast import BreastStudy, write_breast_study
from node.demo.breast_phantom import BREAST_CENTER_X, Mass, Tissue, build_tissue_labels
from node.demo.scanner import build_box_grid, compute_coordinates
from pipelines.imaging.morphology import get_mask_points
from pipelines.imaging.volume import Volume
from pipelines.measurements.birads import classify_focality
from pipelines.measurements.lesion_shape import classify_lesion_type
from pipelines.measurements.location import BreastSurfaces, locate_lesion
from pipelines.options import AnalysisRequest, AnalysisSettings
from tests.support.analysis import analyze_files
from tests.support.scoring_builders import build_lesion

REQUEST = AnalysisRequest(settings=AnalysisSettings(correct_motion=False))
NIPPLE_TIP_Y = -107


def create_mass(side, hour, y=-50, **fields):
    angle, nipple_x = hour * math.pi / 6, BREAST_CENTER_X * (1 if side == "left" else -1)
    center = nipple_x + 22 * math.sin(angle), y, 22 * math.cos(angle)
    return Mass(center, (8, 10, 7), **fields)


def get_true_points(mass):
    grid = build_box_grid(np.subtract(mass.centre, 12), np.add(mass.centre, 12), "axial", 0.5, 0.5)
    return get_mask_points(Volume(mass.compute_mask(compute_coordinates(grid)), grid))


def compute_true_distance(mass, tissue):
    grid = build_box_grid(np.subtract(mass.centre, 64), np.add(mass.centre, 64), "axial", 1, 1)
    is_tissue = build_tissue_labels(compute_coordinates(grid), 0) == tissue
    surface = get_mask_points(Volume(is_tissue & ~ndimage.binary_erosion(is_tissue), grid))
    return KDTree(surface).query(get_true_points(mass)[::7])[0].min() - 0.5


@pytest.mark.parametrize(
    ("plane", "breasts", "hours"),
    [
        ("axial", "both", {"left": 2, "right": 7}),
        ("sagittal", "each", {"left": 11, "right": 4}),
    ],
)
def test_phantom_position_distances_and_sizes(tmp_path, plane, breasts, hours):
    masses = {side: create_mass(side, hour) for side, hour in hours.items()}
    study = BreastStudy(
        masses=tuple(masses.values()), plane=plane, breasts=breasts, pixel_mm=1.5, slice_mm=2.5
    )
    findings = analyze_files(write_breast_study(tmp_path, study).paths, REQUEST).findings

    expected_quadrants = {2: "upper outer", 7: "lower outer", 11: "upper inner", 4: "lower inner"}
    for side, mass in masses.items():
        lesion = min(findings.lesions, key=lambda item: math.dist(item.centre_lps_mm, mass.centre))
        nipple = math.copysign(BREAST_CENTER_X, mass.centre[0]), NIPPLE_TIP_Y, 0
        expected_values = {
            "nipple_distance_mm": np.linalg.norm(get_true_points(mass) - nipple, axis=1).min(),
            "skin_distance_mm": compute_true_distance(mass, Tissue.AIR),
            "chest_wall_distance_mm": compute_true_distance(mass, Tissue.MUSCLE),
            "transverse_mm": 16,
            "anteroposterior_mm": 20,
            "craniocaudal_mm": 14,
        }
        actual_values = {name: lesion.measurements[name] for name in expected_values}
        assert actual_values == pytest.approx(expected_values, abs=3)
        assert (lesion.side, lesion.clock_position) == (side, hours[side])
        assert lesion.quadrants == (expected_quadrants[hours[side]],)
        assert (lesion.lesion_type, lesion.initial_phase) == ("mass", "fast")
        assert (lesion.delayed_phase, lesion.depth) == ("washout", "middle")
    assert [breast.side for breast in findings.breasts] == ["right", "left"]
    true_bpe_pct = study.background_pct * (1 - math.exp(-120 / 240))
    for breast in findings.breasts:
        assert breast.bpe_pct == pytest.approx(true_bpe_pct, abs=3)
        assert 8 < breast.fgt_pct < 25


def build_mask(mass, pixel_mm=1):
    low, high = np.subtract(mass.centre, mass.radii) - 1, np.add(mass.centre, mass.radii) + 1
    grid = build_box_grid(low, high, "axial", pixel_mm, pixel_mm)
    return Volume(mass.compute_mask(compute_coordinates(grid)), grid)


def build_surfaces(**fields):
    no_points = np.empty((0, 3))
    defaults = dict.fromkeys(("skin", "chest_wall", "truncation"), no_points)
    nipples = {"left": np.array([72, -100, 0]), "right": np.array([-72, -100, 0])}
    return BreastSurfaces(**{"nipples": nipples, **defaults, **fields})


@pytest.mark.parametrize("side", ["left", "right"])
def test_every_hour_and_depth(side):
    surfaces = build_surfaces(chest_wall=np.array([(72, -10, 0), (-72, -10, 0)]))
    for hour in range(1, 13):
        y, depth = ((-85, "anterior"), (-55, "middle"), (-25, "posterior"))[hour % 3]
        location = locate_lesion(build_mask(create_mass(side, hour, y), 2), side, surfaces)
        assert (location.clock_position, location.depth) == (hour, depth)
        assert len(location.quadrants) == (1 if hour % 3 else 2)


def test_values_without_a_landmark_are_withheld():
    skin, truncation = np.array([(72, -50, 60)]), np.array([(72, -50, 35)])
    surfaces = build_surfaces(nipples={}, skin=skin, truncation=truncation)
    location = locate_lesion(build_mask(create_mass("left", 12)), "left", surfaces)
    assert (location.measurements, location.clock_position, location.quadrants) == ({}, None, ())
    assert len(location.withheld) == 3


@pytest.mark.parametrize(
    ("mass", "expected"),
    [
        (Mass(radii=(2, 2, 2)), "focus"),
        (Mass(radii=(20, 10, 10)), "mass"),
        (Mass(radii=(25, 20, 18), clumped=True), "non-mass"),
        (Mass(radii=(25, 4, 4)), "non-mass"),
    ],
)
def test_lesion_type(mass, expected):
    assert classify_lesion_type(build_mask(mass), 2 * max(mass.radii)) == expected


@pytest.mark.parametrize(
    ("y", "quadrant", "expected"),
    [
        (-20, "upper outer", "multifocal"),
        (-20, "upper inner", "multicentric"),
        (25, "upper outer", "multicentric"),
    ],
)
def test_focality(y, quadrant, expected):
    first = build_lesion(10, (80, -40, 0), quadrants=("upper outer",))
    second = build_lesion(10, (80, y, 0), quadrants=(quadrant,))
    assert (classify_focality([]), classify_focality([first])) == (None, "unifocal")
    assert classify_focality([first, second]) == expected
