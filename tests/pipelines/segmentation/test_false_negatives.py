"""End-to-end tests of disease that detection could miss, from images to priority."""

from datetime import date

import numpy as np
import pytest

from node.demo import breast
from node.demo.breast_phantom import Mass, Tissue, build_tissue_labels
from node.demo.scanner import Visit
from node.results.sections import format_report_lines
from pipelines.imaging.morphology import compute_overlap_fraction
from tests.support.breast_studies import compute_findings, generate_breast_study, get_lesion_mask
from tests.support.scoring_builders import build_values, run_scoring

MASS_CENTERS = ((55, -40, 12), (90, -42, -12), (72, -72, 0), (92, -35, 18), (52, -40, -18))


def create_bilateral_masses(count_per_side, radius, **fields):
    return tuple(
        Mass(centre=(side * x, y, z), radii=(radius,) * 3, **fields)
        for side in (1, -1)
        for x, y, z in MASS_CENTERS[:count_per_side]
    )


def generate_fatty_tissues(*arguments):
    labels = build_tissue_labels(*arguments)
    return np.where(labels == Tissue.FIBROGLANDULAR, np.uint8(Tissue.FAT), labels)


@pytest.mark.parametrize(
    ("is_fatty", "masses", "spec"),
    [
        (True, create_bilateral_masses(4, 10), {"fat_suppressed": False}),
        (True, create_bilateral_masses(5, 7, early_pct=80, delayed_pct=40), {}),
        (True, create_bilateral_masses(1, 14), {"post_seconds": (120,)}),
        (True, create_bilateral_masses(3, 15, necrosis=0.6, delayed_pct=40), {}),
        (False, create_bilateral_masses(5, 13, delayed_pct=20), {}),
        pytest.param(
            False,
            create_bilateral_masses(3, 9, early_pct=100, delayed_pct=40),
            {"background_pct": 150},
            marks=pytest.mark.xfail(
                strict=True, reason="The segmenter misses some of these masses."
            ),
        ),
    ],
    ids=["washout", "weak", "one each", "rims", "more than the gland", "in marked background"],
)
def test_bilateral_lesions_are_not_background(tmp_path, monkeypatch, is_fatty, masses, spec):
    if is_fatty:
        monkeypatch.setattr(breast, "build_tissue_labels", generate_fatty_tissues)
    generated, study = generate_breast_study(tmp_path, masses=masses, **spec)
    findings = run_scoring(compute_findings(study)).findings
    # Masses within 5 mm of each other are one lesion.
    masks = [get_lesion_mask(findings, lesion) for lesion in findings.lesions if lesion.suspicious]
    assert len(masks) <= len(masses)
    for expected in generated.masks:
        assert sum(compute_overlap_fraction(expected, mask) for mask in masks) > 0.5
    assert findings.priority == "high"


def test_slowly_enhancing_mass_is_found(tmp_path):
    mass = Mass(centre=(-80, -55, 12), radii=(7, 7, 7), early_pct=42, delayed_pct=200)
    spec = {"post_seconds": (60, 120, 450), "pixel_mm": 1.5, "slice_mm": 3, "background_pct": 15}
    _, study = generate_breast_study(tmp_path, masses=(mass,), **spec)
    assert [lesion.side for lesion in compute_findings(study).confident_lesions] == ["right"]


def analyze_visit(directory, study_date, **spec):
    return compute_findings(
        generate_breast_study(directory, visit=Visit("P", study_date=study_date), **spec)[1]
    )


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    return analyze_visit(tmp_path_factory.mktemp("baseline"), date(2024, 1, 1))


@pytest.mark.parametrize(
    ("spec", "is_resolved"),
    [
        ({"masses": ()}, True),
        ({"masses": (Mass(centre=(-84, -52, 10), early_pct=30),)}, True),
        ({"masses": (Mass(radii=(2, 2, 2)),)}, False),
        ({"masses": (Mass(radii=(4, 4, 4), early_pct=45, delayed_pct=20),)}, False),
        ({"masses": (Mass(early_pct=30),)}, False),
        ({"masses": (Mass(early_pct=50, delayed_pct=60),), "background_pct": 200}, False),
    ],
    ids=["clear", "other breast", "tiny", "small and weak", "faint", "in marked background"],
)
def test_complete_response_requires_no_residual_enhancement(tmp_path, baseline, spec, is_resolved):
    follow_up = analyze_visit(tmp_path, date(2024, 6, 1), **spec)
    findings = run_scoring(follow_up, build_values(treatment_start=5), [baseline]).findings
    assert not any(lesion.suspicious for lesion in findings.lesions)
    assert (findings.comparison.category == "complete-response") == is_resolved
    assert (
        "no residual enhancement" in " ".join(format_report_lines(findings)).lower()
    ) == is_resolved
