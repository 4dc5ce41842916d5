"""Histories that must not lower a priority or select a wrong baseline."""

import cProfile
import pstats

import pytest

from node.config.settings import ClinicalSettings
from node.scoring.context import build_study_context
from node.scoring.patient import PatientRecord
from pipelines.findings import SeriesRole, SourceFrame
from tests.support.scoring_builders import (
    LEFT_CENTER,
    RIGHT_CENTER,
    build_lesion,
    build_reference,
    build_study,
    build_values,
    offset_point,
    run_scoring,
)

TREATMENT_VALUES = build_values(treatment_start=5)


def score_followup(baseline_lesions, current_lesions, values=(), day=60, **study_fields):
    study = build_study(*current_lesions, day=day, **study_fields)
    return run_scoring(study, values, [build_study(*baseline_lesions)]).findings


def build_timeline(study, priors, values=()):
    return build_study_context(study, PatientRecord(values, priors), ClinicalSettings()).timeline


@pytest.mark.parametrize(
    ("baseline_mm", "current_lesion", "day", "priority"),
    [
        (30, build_lesion(33), 60, "high"),
        (30, build_lesion(22), 60, "high"),
        (30, build_lesion(30, suspicious=False), 60, "high"),
        (8, build_lesion(5), 60, "high"),
        (30, build_lesion(15), 10, "high"),
        (30, build_lesion(15, source="seg"), 60, "high"),
        (30, build_lesion(21), 60, "routine"),
    ],
)
def test_untreated_tumor_requires_real_response(baseline_mm, current_lesion, day, priority):
    baseline_lesions = [build_lesion(baseline_mm)]
    assert score_followup(baseline_lesions, [current_lesion], day=day).priority == priority
    treated = score_followup(baseline_lesions, [current_lesion], TREATMENT_VALUES, day)
    assert treated.priority == "routine"


def test_untreated_response_does_not_cover_another_tumor():
    findings = score_followup(
        [build_lesion(50), build_lesion(10, RIGHT_CENTER)],
        [build_lesion(15), build_lesion(11, RIGHT_CENTER)],
    )
    assert (findings.priority, findings.comparison.category) == ("high", "partial-response")
    assert findings.reason == (
        "A suspicious lesion of 10 mm in the right breast now measures 11 mm, with no treatment "
        "start on file and no certain response."
    )


@pytest.mark.parametrize(
    "study_fields",
    [{"search_fields": {"is_masked": True}}, {"volume": build_reference((0, 0, 90))}, {"day": 9}],
)
def test_untreated_tumor_that_may_be_missed_is_high_priority(study_fields):
    assert score_followup([build_lesion(30)], [], **study_fields).priority == "high"


def test_adjuvant_treatment_does_not_apply_before_surgery():
    values = build_values(surgery_date=70, treatment_start=100)
    assert score_followup([build_lesion(30)], [build_lesion(31)], values).priority == "high"


@pytest.mark.parametrize(
    ("day", "accession_number", "is_compared"),
    [(0, "A", False), (0, "B", False), (1, "", False), (6, "A", False), (60, "A", True)],
)
def test_examination_is_not_compared_with_itself(day, accession_number, is_compared):
    first = build_study(build_lesion(), accession_number="A", study_time="1000")
    second = build_study(
        build_lesion(), day=day, accession_number=accession_number, study_time="1020"
    )
    findings = run_scoring(second, priors=[first]).findings
    assert (findings.priority, bool(findings.comparison)) == ("high", is_compared)
    assert findings.lesions[0].tracking_uid == first.lesions[0].tracking_uid


def test_reimported_images_are_not_compared_with_themselves():
    frame = SourceFrame(sop_class_uid="1.2", sop_instance_uid="1.3")
    volume = build_reference().model_copy(update={"frames": (frame,)})
    first, copy = (build_study(build_lesion(), day=day, volume=volume) for day in (0, 60))
    assert run_scoring(copy, TREATMENT_VALUES, [first]).findings.comparison is None


@pytest.mark.parametrize("study_time", ["0900", "1100"])
@pytest.mark.parametrize("priority", [None, "not-assessed"])
@pytest.mark.parametrize("values", [(), TREATMENT_VALUES])
def test_baseline_is_positive_study_of_split_examination(study_time, priority, values):
    positive = build_study(build_lesion(), study_time="1000")
    priors = [positive, build_study(study_time=study_time, priority=priority)]
    assert build_timeline(build_study(build_lesion(), day=60), priors, values).baseline == positive


@pytest.mark.parametrize(
    ("role", "day", "timing"),
    [
        ("pet", -30, "pre-treatment"),
        ("seg", -30, "pre-treatment"),
        ("t2", -800, "pre-treatment"),
        ("t2", -30, "on-treatment"),
    ],
)
def test_only_recent_failed_mri_counts_as_visit(role, day, timing):
    series = SeriesRole(series_uid="1", number=1, description="", role=role, reason="")
    failed = build_study(day=day, priority="not-assessed").model_copy(update={"series": (series,)})
    assert build_timeline(build_study(build_lesion()), [failed]).timing == timing


@pytest.mark.parametrize("baseline_mm", [15, 30, 45])
@pytest.mark.parametrize(("distance_mm", "category"), [(14, "partial-response"), (25, None)])
def test_remnant_must_be_in_tumor_bed(baseline_mm, distance_mm, category):
    findings = score_followup(
        [build_lesion(baseline_mm, quadrant="upper outer")],
        [build_lesion(9, offset_point(LEFT_CENTER, z=distance_mm), quadrant="upper outer")],
        TREATMENT_VALUES,
    )
    assert findings.comparison.category == category
    assert findings.priority == ("routine" if category else "high")


@pytest.mark.parametrize(("landmark_shift_mm", "priority"), [(25, "routine"), (5, "high")])
def test_other_lesion_confirms_breast_shift(landmark_shift_mm, priority):
    landmark = offset_point(LEFT_CENTER, y=60)
    findings = score_followup(
        [build_lesion(30), build_lesion(12, landmark, suspicious=False)],
        [
            build_lesion(9, offset_point(LEFT_CENTER, z=25)),
            build_lesion(12, offset_point(landmark, z=landmark_shift_mm), suspicious=False),
        ],
        TREATMENT_VALUES,
    )
    assert findings.priority == priority


@pytest.mark.parametrize(("baseline_mm", "remnant_mm", "distance_mm"), [(40, 12, 38), (60, 59, 35)])
def test_satellite_lesion_is_not_fragment(baseline_mm, remnant_mm, distance_mm):
    satellite = build_lesion(8, offset_point(LEFT_CENTER, z=distance_mm))
    findings = score_followup(
        [build_lesion(baseline_mm)], [build_lesion(remnant_mm), satellite], TREATMENT_VALUES
    )
    assert (findings.priority, findings.comparison.category) == ("high", None)
    assert findings.reason.startswith("Possibly new lesion of 8 mm")


def test_volume_growth_at_constant_diameter_is_high_priority():
    baseline, current = (build_lesion(50).model_copy(update={"volume_ml": ml}) for ml in (8, 20))
    findings = score_followup([baseline], [current], TREATMENT_VALUES)
    assert findings.reason == "Lesion 1, left breast, has grown from 8.0 to 20.0 ml."


@pytest.mark.parametrize("values", [(), build_values(surgery_date=-30)])
def test_slow_growth_accumulates_over_surveillance(values):
    studies = [
        build_study(build_lesion(diameter_mm, suspicious=False), day=360 * year)
        for year, diameter_mm in enumerate((5, 7, 9))
    ]
    results = [run_scoring(study, values, studies).findings for study in studies]
    assert [findings.priority for findings in results] == ["routine", "routine", "high"]
    assert results[-1].reason == "Lesion 1, left breast, has grown from 5 to 9 mm."
    assert len({findings.lesions[0].tracking_uid for findings in results}) == 1


@pytest.mark.parametrize("interval_days", [0, 2, 30])
def test_function_call_count_is_linear_in_prior_count(interval_days):
    def count_calls(study_count):
        studies = [build_study(build_lesion(), day=interval_days * i) for i in range(study_count)]
        last = build_study(build_lesion(), day=interval_days * study_count, study_time="2300")
        with cProfile.Profile() as profile:
            build_timeline(last, studies)
        return pstats.Stats(profile).total_calls

    assert count_calls(160) < 4.4 * count_calls(40)
