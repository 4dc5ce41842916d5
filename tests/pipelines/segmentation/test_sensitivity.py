"""Sensitivity to inserted lesions, also where normal structures enhance."""

import pytest

from node.demo.breast_phantom import Mass
from tests.support.breast_studies import (
    compute_findings,
    generate_breast_study,
    read_study_directory,
)
from tests.support.lesion_insertion import run_detection_trials


def test_inserted_lesions_detected_in_real_study(realdata):
    trials = run_detection_trials(read_study_directory(realdata("breast-multiparametric")), [0, 1])
    detections = [result.is_detected for results, _ in trials for result in results]
    assert len(detections) >= 20
    assert sum(detections) >= 0.9 * len(detections)


@pytest.mark.parametrize("spec", [{}, {"plane": "sagittal", "breasts": "left"}], ids=repr)
def test_masses_from_14_mm_detected_at_low_resolution(tmp_path, spec):
    trials = run_detection_trials(generate_breast_study(tmp_path, masses=(), **spec)[1], range(3))
    detections = [
        result.is_detected
        for results, _ in trials
        for result in results
        if result.lesion.kind == "mass" and result.lesion.diameter_mm >= 14
    ]
    assert len(detections) >= 5
    assert all(detections)


def test_large_bilateral_tumors_are_not_background(tmp_path):
    masses = tuple(Mass(centre=(x, -55, 0), radii=(30, 34, 27)) for x in (72, -72))
    findings = compute_findings(
        generate_breast_study(tmp_path, masses=masses, post_seconds=(120,))[1]
    )
    assert sorted(lesion.side for lesion in findings.lesions) == ["left", "right"]
