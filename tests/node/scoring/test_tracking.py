import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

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

TREATMENT_START_VALUES = build_values(treatment_start=5)


def score_followup(baseline_lesions, current_lesions, volume=None):
    return run_scoring(
        build_study(*current_lesions, day=100, volume=volume),
        TREATMENT_START_VALUES,
        [build_study(*baseline_lesions)],
    ).findings


def get_change_statuses(findings):
    return sorted(change.status for change in findings.comparison.lesions)


@pytest.mark.parametrize(
    ("diameters", "category"),
    [
        ((40, 28), "partial-response"),
        ((40, 28.1), "stable"),
        ((40, 47.9), "stable"),
        ((40, 48), "progression"),
        ((10, 14.9), "stable"),
        ((10, 15), "progression"),
        ((40, 15, 19.9), "partial-response"),
        ((40, 15, 20), "progression"),
        ((40, 15, 30, 22), "progression"),
        ((40, 0), "complete-response"),
        ((40, 0, 4), "progression"),
    ],
)
def test_size_category(diameters, category):
    *priors, current = (
        build_study(*([build_lesion(size)] if size else []), day=30 * visit)
        for visit, size in enumerate(diameters)
    )
    findings = run_scoring(current, TREATMENT_START_VALUES, priors[::-1]).findings
    assert findings.comparison.category == category
    assert findings.priority == ("high" if category == "progression" else "routine")
    assert "RECIST 1.1 thresholds, breast lesions only" in findings.comparison.summary


def test_size_changes_and_tracking_uid():
    baseline_lesion = build_lesion(40)
    findings = score_followup(
        [baseline_lesion], [build_lesion(20, offset_point(LEFT_CENTER, 12, -18, 15))]
    )
    (entry,) = findings.comparison.lesions
    assert findings.lesions[0].tracking_uid == entry.tracking_uid == baseline_lesion.tracking_uid
    assert {name: change.percent for name, change in entry.changes.items()} == pytest.approx(
        {"diameter_mm": -50, "extent_mm": -50, "volume_ml": -87.5, "ftv_ml": -87.5}
    )


def test_resolved_tumor_change():
    findings = score_followup([build_lesion(40)], [])
    (entry,) = findings.comparison.lesions
    assert (entry.status, entry.number, entry.changes["extent_mm"].percent) == (
        "vanished",
        None,
        -100,
    )
    assert findings.reason == "No residual enhancement detected; this does not exclude cancer."


def test_weakly_enhancing_residual_has_extent():
    findings = score_followup(
        [build_lesion(40)], [build_lesion(8, suspicious=False, measurements={})]
    )
    assert findings.comparison.category == "partial-response"
    assert findings.comparison.lesions[0].changes["extent_mm"].current == 8


def test_table_shift_preserves_match():
    findings = score_followup(
        [build_lesion(15)],
        [build_lesion(10, offset_point(LEFT_CENTER, 5, 40, 210))],
        build_reference((0, 30, 200)),
    )
    assert get_change_statuses(findings) == ["matched"]


def test_fragments_match_one_tumor():
    fragments = [
        build_lesion(size, offset_point(LEFT_CENTER, 20 + x, y))
        for size, x, y in ((12, -16, 0), (9, 15, 5), (8, 0, -14))
    ]
    findings = score_followup([build_lesion(50)], fragments)
    assert get_change_statuses(findings) == ["matched"] * 3
    assert findings.comparison.lesions[0].changes["diameter_mm"].current == 29
    assert findings.comparison.category == "partial-response"
    assert len({item.tracking_uid for item in findings.lesions}) == 3


def test_merged_lesions_remain_matched():
    findings = score_followup(
        [build_lesion(20), build_lesion(12, offset_point(LEFT_CENTER, 20))],
        [build_lesion(45, offset_point(LEFT_CENTER, 8))],
    )
    assert (get_change_statuses(findings), findings.comparison.category) == (
        ["matched"],
        "progression",
    )


@pytest.mark.parametrize("center", [RIGHT_CENTER, offset_point(LEFT_CENTER, z=50)])
def test_new_lesion_is_progression_despite_shrinkage(center):
    baseline_lesion = build_lesion(30)
    findings = score_followup([baseline_lesion], [build_lesion(8), build_lesion(14, center)])
    assert [(change.status, change.number) for change in findings.comparison.lesions] == [
        ("matched", 2),
        ("new", 1),
    ]
    assert findings.lesions[1].tracking_uid == baseline_lesion.tracking_uid
    assert (findings.priority, findings.comparison.category) == ("high", "progression")
    assert findings.reason.startswith("New suspicious lesion of 14 mm")


def test_distant_lesion_is_new():
    assert get_change_statuses(
        score_followup(
            [build_lesion(20)], [build_lesion(20, offset_point(LEFT_CENTER, 30, 40, 30))]
        )
    ) == [
        "new",
        "vanished",
    ]


def test_persistent_focus_is_not_residual_tumor():
    focus = offset_point(LEFT_CENTER, z=35)
    findings = score_followup(
        [build_lesion(30), build_lesion(9, focus, suspicious=False)],
        [build_lesion(9, focus, suspicious=False)],
    )
    assert (findings.comparison.category, findings.priority) == ("complete-response", "routine")


def test_newly_suspicious_focus_is_high_priority():
    findings = score_followup([build_lesion(6, suspicious=False)], [build_lesion(9)])
    assert (findings.priority, findings.comparison.category) == ("high", None)


def test_unimaged_breast_is_excluded_from_comparison():
    right_reference = build_reference(RIGHT_CENTER, width=120)
    findings = score_followup(
        [build_lesion(40), build_lesion(20, RIGHT_CENTER)],
        [build_lesion(10, RIGHT_CENTER)],
        right_reference,
    )
    assert (get_change_statuses(findings), findings.comparison.category) == (["matched"], None)
    baseline = build_study(build_lesion(40), volume=build_reference(LEFT_CENTER, width=120))
    assert not run_scoring(
        build_study(day=60, volume=right_reference), TREATMENT_START_VALUES, [baseline]
    ).findings.comparison


def test_interim_lesion_keeps_tracking_uid():
    new_lesion = build_lesion(10, RIGHT_CENTER)
    priors = [build_study(build_lesion()), build_study(build_lesion(), new_lesion, day=40)]
    findings = run_scoring(
        build_study(build_lesion(), build_lesion(12, RIGHT_CENTER), day=80),
        TREATMENT_START_VALUES,
        priors,
    ).findings
    assert findings.lesions[1].tracking_uid == new_lesion.tracking_uid


def test_rectal_matching_ignores_position_and_breast_priors():
    def build_rectal_study(size, center, day):
        return build_study(build_lesion(size, center, side=None), day=day, pipeline="rectal-mri")

    priors = [build_rectal_study(50, (0, 60, 0), 0), build_study(build_lesion(), day=2)]
    comparison = run_scoring(
        build_rectal_study(30, (0, 20, -150), 80), TREATMENT_START_VALUES, priors
    ).findings.comparison
    assert (comparison.baseline_study_uid, comparison.category) == (
        priors[0].study_uid,
        "partial-response",
    )
    assert "breast" not in comparison.summary


def build_offset_strategy(limit):
    return st.tuples(*[st.floats(-limit, limit)] * 3)


@settings(max_examples=100)
@given(
    build_offset_strategy(15),
    st.lists(st.tuples(build_offset_strategy(3), st.floats(0.3, 1)), min_size=3, max_size=3),
)
def test_tracking_uids_invariant_to_shift_and_shrinkage(shift, changes):
    baseline_lesions = [
        build_lesion(35),
        build_lesion(18, offset_point(LEFT_CENTER, z=42)),
        build_lesion(12, offset_point(LEFT_CENTER, -30, 35)),
    ]
    current_lesions = [
        build_lesion(
            baseline_lesion.diameter_mm * scale,
            offset_point(offset_point(baseline_lesion.centre_lps_mm, *shift), *jitter),
            quadrant=baseline_lesion.tracking_uid,
        )
        for baseline_lesion, (jitter, scale) in zip(baseline_lesions, changes, strict=True)
    ]
    findings = score_followup(baseline_lesions, current_lesions)
    assert all(item.tracking_uid == item.quadrant for item in findings.lesions)
    assert (
        run_scoring(
            findings, TREATMENT_START_VALUES, [build_study(*baseline_lesions)]
        ).findings.lesions
        == findings.lesions
    )
