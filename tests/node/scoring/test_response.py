"""Cases that the sum of diameters alone would misclassify as response or routine."""

import pytest

from node.text import NO_LESION_MESSAGE
from pipelines.findings import MARKED_BPE_NOTE, SegmenterIdentity
from tests.support.scoring_builders import (
    LEFT_CENTER,
    RIGHT_CENTER,
    build_lesion,
    build_reference,
    build_study,
    build_values,
    get_prediction,
    offset_point,
    run_scoring,
)

TREATED_VALUES = build_values(side="left", hr=1, her2=0) + build_values(treatment_start=5)


def score_visits(*visits, values=TREATED_VALUES, day=160, **study_fields):
    priors = [build_study(*lesions, day=50 * number) for number, lesions in enumerate(visits[:-1])]
    return run_scoring(build_study(*visits[-1], day=day, **study_fields), values, priors)


def get_priority_and_category(result):
    return result.findings.priority, result.findings.comparison.category


def test_growing_tumor_is_high_priority_despite_smaller_sum():
    result = score_visits(
        [build_lesion(50), build_lesion(10, RIGHT_CENTER)],
        [build_lesion(15), build_lesion(22, RIGHT_CENTER)],
    )
    assert get_priority_and_category(result) == ("high", "partial-response")
    assert result.findings.reason == "Lesion 1, right breast, has grown from 10 to 22 mm."


@pytest.mark.parametrize(
    ("baseline_version", "source", "diameter_mm", "expected", "has_caution"),
    [
        ("2", "automatic", 20, "partial-response", False),
        ("1", "automatic", 20, None, True),
        # A result of 0.1.0.
        (None, "automatic", 20, None, True),
        (None, "automatic", 70, "progression", True),
        (None, "seg", 20, "partial-response", False),
    ],
)
def test_other_segmenter_gives_caution_and_no_reassuring_category(
    baseline_version, source, diameter_mm, expected, has_caution
):
    def set_segmenter(study, version):
        segmenter = version and SegmenterIdentity(name="ours", version=version)
        return study.model_copy(update={"segmenter": segmenter})

    baseline = set_segmenter(build_study(build_lesion(50, source=source)), baseline_version)
    current = set_segmenter(build_study(build_lesion(diameter_mm), day=160), "2")
    findings = run_scoring(current, TREATED_VALUES, [baseline]).findings
    assert findings.comparison.category == expected
    assert any("this one by ours 2" in text for text in findings.assumptions) is has_caution


def test_growth_is_measured_from_lesion_nadir():
    visits = [
        [build_lesion(left_mm), build_lesion(right_mm, RIGHT_CENTER)]
        for left_mm, right_mm in ((50, 20), (40, 9), (20, 16))
    ]
    assert get_priority_and_category(score_visits(*visits)) == ("high", "partial-response")


@pytest.mark.parametrize(("size", "priority"), [(12, "routine"), (20, "high")])
def test_growing_nonsuspicious_lesion_is_high_priority(size, priority):
    baseline_lesions, current_lesions = (
        [build_lesion(diameter_mm, suspicious=False)] for diameter_mm in (10, size)
    )
    assert get_priority_and_category(score_visits(baseline_lesions, current_lesions)) == (
        priority,
        None,
    )


def test_untreated_growth_threshold_is_lower():
    assert get_priority_and_category(
        score_visits([build_lesion(8)], [build_lesion(12)], values=[])
    ) == ("high", "stable")
    assert get_priority_and_category(score_visits([build_lesion(8)], [build_lesion(12)])) == (
        "routine",
        "stable",
    )


def test_late_smaller_lesion_is_not_response():
    findings = score_visits([build_lesion(30)], [build_lesion(12)], values=[], day=1500).findings
    assert (findings.priority, findings.comparison) == ("high", None)


def test_lesion_after_negative_study_is_new():
    result = score_visits([build_lesion(30)], [], [build_lesion(12)], values=[], day=1500)
    assert result.findings.reason == "New suspicious lesion of 12 mm in the left breast."


def test_displaced_lesion_is_possibly_new():
    baseline_lesions = [build_lesion(30, quadrant="upper outer")]
    result = score_visits(
        baseline_lesions,
        [build_lesion(12, offset_point(LEFT_CENTER, z=-40), quadrant="lower outer")],
    )
    assert get_priority_and_category(result) == ("high", None)
    assert result.findings.reason.startswith("Possibly new lesion of 12 mm")
    assert "may be new" in get_prediction(result, "breast-pcr-followup").withheld
    same_quadrant_result = score_visits(
        baseline_lesions,
        [build_lesion(12, offset_point(LEFT_CENTER, z=-40), quadrant="upper outer")],
    )
    assert get_priority_and_category(same_quadrant_result) == ("high", None)


def test_undetected_manual_tumor_is_not_complete_response():
    result = score_visits([build_lesion(40, source="seg")], [])
    assert get_priority_and_category(result) == ("routine", None)
    assert "may have been missed; no residual enhancement detected" in result.findings.reason
    assert get_prediction(result, "breast-pcr-followup").probability is None


def test_complete_response_requires_treatment_duration():
    assert get_priority_and_category(score_visits([build_lesion(40)], [], values=[])) == (
        "routine",
        None,
    )
    assert get_priority_and_category(score_visits([build_lesion(40)], [], day=15)) == (
        "routine",
        None,
    )


def test_mixed_segmentation_sources_have_no_category():
    bilateral_lesions, manual_lesions = (
        [build_lesion(30), build_lesion(20, RIGHT_CENTER)],
        [build_lesion(30, source="seg")],
    )
    assert get_priority_and_category(score_visits(bilateral_lesions, manual_lesions)) == (
        "routine",
        None,
    )
    assert get_priority_and_category(score_visits(manual_lesions, bilateral_lesions)) == (
        "high",
        None,
    )


def test_crossing_suspicion_threshold_is_not_progression():
    baseline_lesions = [build_lesion(40), build_lesion(7.9, RIGHT_CENTER, suspicious=False)]
    assert get_priority_and_category(
        score_visits(baseline_lesions, [build_lesion(20), build_lesion(8.1, RIGHT_CENTER)])
    ) == ("high", None)
    assert get_priority_and_category(
        score_visits(baseline_lesions, [build_lesion(20), build_lesion(14, RIGHT_CENTER)])
    ) == ("high", "progression")


def test_contralateral_study_reports_unimaged_side():
    reason = score_visits(
        [build_lesion(40)], [], volume=build_reference(RIGHT_CENTER, width=120)
    ).findings.reason
    assert "the left breast, which had a suspicious lesion, is not shown again" in reason
    assert reason.endswith("does not exclude cancer. Only the right breast was analysed.")


@pytest.mark.parametrize(
    ("study_fields", "expected_reason"),
    [
        (
            {"search_fields": {"traces": [offset_point(LEFT_CENTER, 20, 0, -30)]}},
            "faint enhancement near its place",
        ),
        (
            {
                "search_fields": {"traces": [offset_point(LEFT_CENTER, z=200)]},
                "volume": build_reference((0, 0, 200)),
            },
            "faint",
        ),
        ({"search_fields": {"is_masked": True}}, "the gland enhances strongly"),
        ({"volume": build_reference((0, 0, 90))}, "may not cover its place"),
    ],
)
@pytest.mark.parametrize("other_lesions", [[], [build_lesion(20, RIGHT_CENTER)]])
def test_unverified_absence_is_not_complete_response(study_fields, expected_reason, other_lesions):
    result = score_visits([build_lesion(40), *other_lesions], other_lesions, **study_fields)
    assert result.findings.comparison.category is None
    assert expected_reason in result.findings.comparison.summary
    assert "no residual" not in result.findings.reason.lower()
    assert "vanished" not in [change.status for change in result.findings.comparison.lesions]
    assert expected_reason in get_prediction(result, "breast-pcr-followup").withheld


def test_distant_weak_enhancement_allows_complete_response():
    search_fields = {"traces": [RIGHT_CENTER, offset_point(LEFT_CENTER, z=60)]}
    assert get_priority_and_category(
        score_visits([build_lesion(40)], [], search_fields=search_fields)
    ) == ("routine", "complete-response")


def test_routine_reason_reports_background_masking():
    reason = run_scoring(build_study(search_fields={"is_masked": True})).findings.reason
    assert reason == f"{NO_LESION_MESSAGE} {MARKED_BPE_NOTE}"


def test_rectal_study_without_mask_is_not_complete_response():
    baseline = build_study(build_lesion(40, side=None), pipeline="rectal-mri")
    result = run_scoring(build_study(day=160, pipeline="rectal-mri"), TREATED_VALUES, [baseline])
    assert get_priority_and_category(result) == ("routine", None)
    assert "nothing is outlined on this study" in result.findings.reason
