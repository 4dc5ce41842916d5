from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import pdist

from node.demo.breast_phantom import Mass
from pipelines.errors import NotAssessedError
from pipelines.imaging.morphology import get_mask_points, resample_mask
from pipelines.imaging.size import (
    compute_diameter_mm,
    compute_in_plane_diameter_mm,
    compute_volume_ml,
)
from pipelines.imaging.volume import Grid, Volume
from pipelines.measurements.kinetics import KINETIC_CLASSES
from tests.support.breast_studies import compute_findings, generate_breast_study

SPACING = np.diag([3.0, 0.5, 0.5, 1])
WASHOUT = Mass(centre=(84, -60, 10), radii=(14, 12, 11), early_pct=150, delayed_pct=-30)
PERSISTENT = Mass(centre=(55, -35, -14), radii=(9, 9, 9), early_pct=100, delayed_pct=50)
SLOW = Mass(centre=(-80, -55, 12), radii=(7, 7, 7), early_pct=42, delayed_pct=200)


def create_mask(array):
    return Volume(array, Grid(array.shape, SPACING))


def test_row_and_block_sizes():
    assert compute_diameter_mm(create_mask(np.ones((1, 1, 20), bool))) == 10
    block = create_mask(np.ones((5, 7, 9), bool))
    assert compute_in_plane_diameter_mm(block) == 5 + 0.5
    assert compute_diameter_mm(block) == 13 + 0.5
    assert compute_volume_ml(block) == pytest.approx(15 * 3.5 * 4.5 / 1000)


@given(seed=st.integers(0, 999), slices=st.integers(1, 4), rows=st.integers(1, 50))
def test_diameter_equals_max_pairwise_distance(seed, slices, rows):
    array = np.random.default_rng(seed).random((slices, rows, 40)) < 0.3
    array[0, 0, :2] = True
    mask = create_mask(array)
    assert compute_diameter_mm(mask) == pytest.approx(pdist(get_mask_points(mask)).max() + 0.5)


@pytest.mark.parametrize("offset", [0, 0.3, 0.5])
def test_resample_mask_preserves_volume(offset):
    affine = SPACING.copy()
    affine[:3, 3] = (-6 + 3 * offset, -2, -2)
    block = create_mask(np.ones((4, 6, 6), bool))
    assert compute_volume_ml(resample_mask(block, Grid((10, 20, 20), affine))) == pytest.approx(
        compute_volume_ml(block)
    )


@pytest.fixture(scope="module")
def three_lesions(tmp_path_factory):
    masses = (WASHOUT, PERSISTENT, SLOW)
    spec = {"post_seconds": (60, 120, 450), "pixel_mm": 1.5, "slice_mm": 3, "background_pct": 15}
    generated, study = generate_breast_study(
        tmp_path_factory.mktemp("three"), masses=masses, **spec
    )
    return generated, study, compute_findings(study)


def test_kinetics_match_ground_truth(three_lesions):
    _, _, findings = three_lesions
    for lesion, mass in zip(findings.lesions, (WASHOUT, PERSISTENT), strict=False):
        assert [point.seconds for point in lesion.curve[1:]] == pytest.approx([60, 120, 450])
        expected = [100 * mass.compute_enhancement(seconds) for seconds in (0, 60, 120, 450)]
        assert [point.enhancement_pct for point in lesion.curve] == pytest.approx(
            expected, rel=0.04
        )
        values = lesion.measurements
        assert values["early_enhancement_pct"] == lesion.curve[2].enhancement_pct
        assert values["peak_enhancement_pct"] == pytest.approx(max(expected), rel=0.15)
        assert values["ftv_ml"] == pytest.approx(
            4 / 3 * np.pi * np.prod(mass.radii) / 1000, rel=0.08
        )
        assert values["washout_pct" if mass is WASHOUT else "persistent_pct"] > 95
        assert sum(values[name] for name in KINETIC_CLASSES) == pytest.approx(100)


def test_extent_spans_ipsilateral_suspicious_lesions(three_lesions):
    generated, _, findings = three_lesions
    first, second, slow = findings.lesions
    assert [lesion.suspicious for lesion in findings.lesions] == [True, True, False]
    assert first.measurements["extent_mm"] == second.measurements["extent_mm"]
    assert first.measurements["extent_mm"] == pytest.approx(
        compute_diameter_mm(*generated.masks[:2]), abs=1
    )
    assert first.diameter_mm == pytest.approx(28, abs=1.5)
    assert slow.measurements["ftv_ml"] == 0
    assert "extent_mm" in slow.withheld


def test_corrections_reject_lesion_and_set_index(three_lesions):
    _, study, findings = three_lesions
    first, second, slow = findings.lesions
    corrections = {
        "rejected": [np.add(first.centre_lps_mm, 1).tolist(), (0, 0, 0)],
        "index": slow.centre_lps_mm,
    }
    corrected = compute_findings(study, corrections=corrections)
    assert [lesion.tracking_uid for lesion in corrected.lesions] == [
        second.tracking_uid,
        slow.tracking_uid,
    ]
    assert (corrected.index_lesion.number, corrected.index_lesion.suspicious) == (2, True)
    assert corrected.lesions[0].measurements["extent_mm"] == second.diameter_mm
    assert corrected.measurements["total_ftv_ml"] == second.measurements["ftv_ml"]


def test_single_post_contrast_phase_withholds_kinetic_classes(tmp_path):
    (lesion,) = compute_findings(
        generate_breast_study(tmp_path, post_seconds=(120,), breasts="left")[1]
    ).lesions
    assert set(lesion.withheld) == set(KINETIC_CLASSES)
    assert not set(KINETIC_CLASSES) & set(lesion.measurements)
    assert lesion.measurements["ftv_ml"] > 7


@pytest.mark.parametrize(
    ("spec", "is_translated"),
    [
        ({}, False),
        ({"later_shift_mm": (4, -5, 4)}, True),
        ({"later_shift_mm": (6, -14, 8), "shared_frame": False}, True),
    ],
    ids=repr,
)
def test_mask_propagates_to_adc(tmp_path, spec, is_translated):
    findings = compute_findings(generate_breast_study(tmp_path, adc=True, **spec)[1])
    assert findings.index_lesion.measurements["adc_mean"] == pytest.approx(900, rel=0.06)
    assert any("moved" in note for note in findings.notes) == is_translated


@pytest.mark.parametrize("failure", ["other breast", "not covered", "unreadable"])
def test_unreliable_adc_is_withheld(tmp_path, failure):
    misaligned_spec = {"later_shift_mm": (144, 0, 0), "shared_frame": False}
    _, study = generate_breast_study(
        tmp_path, adc=True, **(misaligned_spec if failure == "other breast" else {})
    )
    (stack,) = study.adc

    def raise_unreadable():
        raise NotAssessedError("Its pixels cannot be read.")

    if failure == "not covered":
        cropped = stack.load().crop(np.s_[:15, :, :])
        stack = replace(stack, grid=cropped.grid, load=lambda: cropped)
    elif failure == "unreadable":
        stack = replace(stack, load=raise_unreadable)
    findings = compute_findings(replace(study, adc=(stack,)))
    lesion = findings.index_lesion
    assert "adc_mean" not in lesion.measurements
    assert any(lesion.withheld["adc_mean"] in note for note in findings.notes)
