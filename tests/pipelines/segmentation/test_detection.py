"""Automatic segmentation of phantoms with known lesions."""

import os
import subprocess
import sys

import numpy as np
import pytest

from node.demo.breast_phantom import Mass
from pipelines import breast_mri
from pipelines.options import AnalysisRequest
from tests.support.breast_studies import (
    compute_dice,
    compute_findings,
    generate_breast_study,
    get_lesion_mask,
    transform_dce,
)
from tests.support.environment import PROJECT_ROOT

LEFT_ONLY = {"plane": "sagittal", "breasts": "left"}
HIGH_RESOLUTION = {"pixel_mm": 1.2, "slice_mm": 2, **LEFT_ONLY}
RIGHT_BREAST_MASS = Mass(centre=(-60, -50, -12), radii=(8, 8, 8))

SINGLE_LESION_CASES = {
    "axial": {},
    "sagittal": LEFT_ONLY,
    "no fat suppression": {"fat_suppressed": False, "motion_mm": 4},
    "large motion": {"motion_mm": 10},
    "implants and coil shading": {"implants": True, "shading": 0.7, **LEFT_ONLY},
    "marked background": {"background_pct": 300},
    "off centre": {"off_centre_mm": -100},
    "one breast on the wrong side of the axis": {
        "off_centre_mm": -90,
        "states_side": False,
        **LEFT_ONLY,
    },
    "biopsy clip": {"masses": (Mass(clip_mm=4),), **LEFT_ONLY},
    "necrotic": {"masses": (Mass(radii=(18, 18, 16), necrosis=0.7),), **LEFT_ONLY},
    "on the chest wall": {"masses": (Mass(centre=(50, -8, 0), radii=(16, 16, 12)),)},
    "under the skin": {"masses": (Mass(centre=(110, -45, 0), radii=(9, 9, 9)),), **LEFT_ONLY},
    "behind the nipple": {"masses": (Mass(centre=(72, -88, 0), radii=(9, 9, 9)),), **LEFT_ONLY},
    "filling the breast": {
        "masses": (Mass(centre=(72, -52, 0), radii=(36, 38, 30), delayed_pct=40),),
        **LEFT_ONLY,
    },
    "non-mass": {
        "masses": (Mass(radii=(18, 28, 14), clumped=True, early_pct=100),),
        **HIGH_RESOLUTION,
    },
    "small residue": {
        "masses": (Mass(radii=(4.5, 4, 4), early_pct=70, delayed_pct=15),),
        **HIGH_RESOLUTION,
    },
}


def mark_known_failure(reason):
    return pytest.mark.xfail(strict=True, reason=reason)


@pytest.mark.parametrize("name", SINGLE_LESION_CASES)
def test_single_lesion_is_segmented(tmp_path, request, name):
    if name == "non-mass":
        request.applymarker(mark_known_failure("Part of it is found, with low confidence."))
    generated, study = generate_breast_study(tmp_path, **SINGLE_LESION_CASES[name])
    findings = compute_findings(study)
    (lesion,) = findings.confident_lesions
    assert (lesion.side, lesion.is_index, lesion.suspicious) == ("left", True, True)
    assert compute_dice(get_lesion_mask(findings, lesion), generated.masks[0]) >= 0.9
    if name in ("no fat suppression", "marked background"):
        request.applymarker(mark_known_failure("FGT gives several low-confidence findings."))
    assert len(findings.low_confidence_lesions) <= 1


@pytest.mark.parametrize(
    "spec",
    [
        {"fat_suppressed": False, "motion_mm": 4},
        {"background_pct": 300},
        pytest.param(
            {"background_pct": 200, "post_seconds": (120,), "fat_suppressed": False},
            marks=mark_known_failure("Part of the FGT is rated suspicious."),
        ),
        {"background_pct": 200, **LEFT_ONLY},
    ],
    ids=repr,
)
def test_normal_breast_has_no_lesions(tmp_path, spec):
    findings = compute_findings(generate_breast_study(tmp_path, masses=(), **spec)[1])
    assert (findings.priority, findings.confident_lesions) == (None, ())
    assert findings.measurements["total_ftv_ml"] == 0
    has_bpe_note = any("enhances strongly" in note for note in findings.notes)
    assert has_bpe_note == ("background_pct" in spec)


@pytest.mark.parametrize("spec", [{}, {"motion_mm": 5, **LEFT_ONLY}], ids=repr)
def test_failed_injection_is_not_assessed(tmp_path, spec):
    findings = compute_findings(generate_breast_study(tmp_path, contrast=False, **spec)[1])
    assert findings.priority == "not-assessed"
    assert "contrast" in findings.reason


@pytest.mark.parametrize(
    "transform_pixels",
    [
        np.zeros_like,
        np.ones_like,
        lambda array: np.random.default_rng(int(array.sum())).integers(0, 50, array.shape),
    ],
    ids=["black", "flat", "noise"],
)
def test_blank_images_are_not_assessed(tmp_path, transform_pixels):
    study = transform_dce(generate_breast_study(tmp_path, **LEFT_ONLY)[1], transform_pixels)
    assert compute_findings(study).priority == "not-assessed"


def test_separate_unilateral_acquisitions(tmp_path):
    masses = (Mass(), RIGHT_BREAST_MASS)
    _, study = generate_breast_study(tmp_path, plane="sagittal", breasts="each", masses=masses)
    findings = compute_findings(study)
    left, right = findings.lesions
    assert (left.side, left.quadrant) == ("left", "upper outer")
    assert (right.side, right.quadrant) == ("right", "lower inner")
    assert {left.outline.reference, right.outline.reference} == {0, 1}
    assert right.measurements["extent_mm"] == right.diameter_mm
    assert findings.measurements["total_ftv_ml"] == pytest.approx(
        left.measurements["ftv_ml"] + right.measurements["ftv_ml"]
    )


@pytest.mark.parametrize("fat_suppressed", [True, False])
def test_anatomy_separates_breasts_fgt_and_organs(tmp_path, fat_suppressed):
    _, study = generate_breast_study(
        tmp_path, masses=(), fat_suppressed=fat_suppressed, implants=True
    )
    anatomy = breast_mri.segment_study(study, AnalysisRequest()).scans[0].anatomy

    def contains_point(mask, point):
        return mask.array[tuple(np.rint(mask.grid.to_index(point)).astype(int))]

    for organ in ((20, 46, -4), (-62, 50, -45)):
        assert contains_point(anatomy.organs, organ)
        assert not contains_point(anatomy.breasts, organ)
    assert contains_point(anatomy.breasts, (72, -20, 0))
    fgt_mask = anatomy.get_fgt_mask("right")
    points = fgt_mask.grid.to_lps(np.argwhere(fgt_mask.array))
    in_cone = np.linalg.norm((points - (-72, -58, 0)) / (37, 43, 32), axis=1) <= 1
    assert in_cone.mean() > 0.85
    assert len(points) * fgt_mask.grid.voxel_volume_ml > 50


def test_findings_are_deterministic_without_pyradiomics(tmp_path):
    generate_breast_study(tmp_path, motion_mm=3, adc=True, later_shift_mm=(3, 0, 0))
    script = (
        "import sys, pathlib; from tests.support import breast_studies as s;"
        "print(s.compute_findings(s.read_study_directory(pathlib.Path(sys.argv[1])))"
        ".model_dump_json());"
        "assert 'radiomics' not in sys.modules"
    )
    variables = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS")
    single_threaded, multithreaded = (
        subprocess.check_output(
            [sys.executable, "-c", script, tmp_path],
            cwd=PROJECT_ROOT,
            env=os.environ | dict.fromkeys(variables, thread_count),
        )
        for thread_count in ("1", "3")
    )
    assert b"adc_mean" in single_threaded
    assert single_threaded == multithreaded


def test_vessel_fragments_in_coarse_voxels_are_not_lesions(tmp_path):
    spec = {"plane": "sagittal", "breasts": "left", "pixel_mm": 3, "slice_mm": 5}
    _, study = generate_breast_study(tmp_path, masses=(Mass(radii=(14, 14, 14)),), **spec)
    assert len(compute_findings(study).lesions) == 1


def test_normal_study_with_thick_slices_has_no_lesion(tmp_path):
    _, study = generate_breast_study(tmp_path, masses=(), slice_mm=7)
    assert compute_findings(study).confident_lesions == ()
