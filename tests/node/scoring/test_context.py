from datetime import date

import pytest

from node.config.settings import ClinicalSettings
from node.scoring.context import build_study_context
from node.scoring.inputs import build_input_row
from node.scoring.patient import PatientRecord
from tests.support.scoring_builders import (
    LEFT_CENTER,
    RIGHT_CENTER,
    build_lesion,
    build_reference,
    build_study,
    build_values,
    run_scoring,
)


def build_context(findings, values=(), priors=(), issuers=()):
    record = PatientRecord(values, priors, frozenset(issuers))
    return build_study_context(findings, record, ClinicalSettings())


def build_row(values, findings=None, lesion_number=1, **record):
    context = build_context(findings or build_study(build_lesion()), values, **record)
    return build_input_row(context, context.findings.lesions[lesion_number - 1])


@pytest.mark.parametrize(
    ("values", "her2"),
    [
        (build_values(her2=1), 1),
        (build_values(-90, her2=1), 1),
        (build_values(-91, her2=1), None),
        (build_values(20, her2=1), 1),
        (build_values(20, her2=1) + build_values(treatment_start=10), None),
        (build_values(20, her2=1, surgical=True), None),
        (build_values(20, her2=1) + build_values(surgery_date=20), None),
        (build_values(-5, her2=0) + build_values(40, her2=1, surgical=True), 0),
        (build_values(side="right", her2=1), None),
        (build_values(side="left", her2=0) + build_values(side="right", her2=1), 0),
        (build_values(-9, her2=0) + build_values(-5, her2=1), None),
        (build_values(-9, her2=1) + build_values(-5, her2=1), 1),
        (build_values(-800, her2=0) + build_values(-5, her2=1), 1),
        (build_values(her2_ihc=2), None),
        (build_values(her2_ihc=2) + build_values(5, her2_ish=1), 1),
        (build_values(her2_ihc=1), 0),
        (build_values(her2_ihc=3, her2=0), None),
        ([value._replace(status="preliminary") for value in build_values(her2=1)], None),
        ([build_values(her2=1)[0]._replace(value="equivocal"), *build_values(her2_ish=0)], 0),
    ],
)
def test_pretreatment_her2_selection(values, her2):
    assert build_row(values).get("her2") == her2


@pytest.mark.parametrize(
    ("values", "hr"),
    [({"er": 1}, 1), ({"er": 0}, None), ({"er": 0, "pr": 0}, 0), ({"er": 1, "hr": 0}, None)],
)
def test_hr_is_derived_from_er_and_pr(values, hr):
    assert build_row(build_values(**values)).get("hr") == hr


def test_pretreatment_row_excludes_surgical_pathology():
    assert {"positive_nodes", "er"} & build_row(build_values(er=1, positive_nodes=3)).keys() == {
        "er"
    }


def test_age_and_sex_default_to_dicom_header():
    findings = build_study(build_lesion(), sex="F")
    assert (build_row([], findings)["age"], build_row([], findings)["sex"]) == (50, "female")
    assert build_row(build_values(age=61), findings)["age"] == 61


def test_nearest_laboratory_value_is_selected():
    values = (
        build_values(-30, glucose=120)
        + build_values(-2, glucose=81, insulin=10)
        + build_values(40, glucose=150)
    )
    assert (build_row(values)["glucose"], build_row(values)["homa"]) == (81, 2)


def test_value_without_side_requires_unilateral_disease():
    bilateral_study = build_study(build_lesion(), build_lesion(20, RIGHT_CENTER))
    assert "er" not in build_row(build_values(er=1), bilateral_study)
    assert build_row(build_values(side="right", er=1), bilateral_study, lesion_number=2)["er"] == 1
    study_with_focus = build_study(build_lesion(), build_lesion(5, RIGHT_CENTER, suspicious=False))
    assert build_row(build_values(er=1), study_with_focus)["er"] == 1
    assert "er" not in build_row(build_values(er=1), study_with_focus, lesion_number=2)


def test_separately_imaged_breast_counts_as_bilateral():
    left = build_study(build_lesion(), volume=build_reference(LEFT_CENTER, width=120))
    right = build_study(
        build_lesion(20, RIGHT_CENTER), day=1, volume=build_reference(RIGHT_CENTER, width=120)
    )
    assert "er" in build_row(build_values(er=1), left)
    assert "er" not in build_row(build_values(er=1), left, priors=[right])


def test_followup_uses_baseline_values():
    followup = build_study(build_lesion(15), build_lesion(8, RIGHT_CENTER), day=150)
    values = build_values(-5, er=1) + build_values(100, er=0) + build_values(treatment_start=10)
    input_values = build_row(values, followup, priors=[build_study(build_lesion(30))])
    assert (
        input_values["er"],
        input_values["baseline_extent_mm"],
        input_values["extent_mm_change_pct"],
    ) == (1, 30, -50)


@pytest.mark.parametrize(
    ("image_issuer", "value_issuer", "other_issuers", "is_linked"),
    [
        ("", "", (), True),
        ("A", "A", ("B",), True),
        ("A", "", ("A",), True),
        ("", "A", (), True),
        ("A", "B", (), False),
        ("A", "", ("B",), False),
        ("", "A", ("B",), False),
    ],
)
def test_value_issuer_matching(image_issuer, value_issuer, other_issuers, is_linked):
    input_values = build_row(
        build_values(issuer=value_issuer, er=1),
        build_study(build_lesion(), issuer=image_issuer),
        issuers=other_issuers,
    )
    assert ("er" in input_values) == is_linked


def test_different_issuers_share_no_values_or_priors():
    values = build_values(issuer="A", hr=1, her2=0) + build_values(issuer="B", hr=0, her2=1)
    first, second = (
        build_study(build_lesion(), issuer="A"),
        build_study(build_lesion(15), day=60, issuer="B"),
    )
    assert run_scoring(second, values, [first]).findings.comparison is None
    assert build_row(values, first, priors=[second])["subtype"] == "HR+/HER2-"
    assert build_row(values, second, priors=[first])["subtype"] == "HER2+"
    assert "hr" not in build_row(values, build_study(build_lesion()))


def test_prior_without_issuer_requires_matching_demographics():
    def is_linked(current_identity, prior_identity):
        prior = build_study(build_lesion(), **prior_identity)
        return bool(
            run_scoring(
                build_study(build_lesion(), day=60, **current_identity), priors=[prior]
            ).findings.comparison
        )

    birth_date_1970, birth_date_1980 = (
        {"birth_date": date(1970, 1, 1)},
        {"birth_date": date(1980, 1, 1)},
    )
    assert is_linked({}, {})
    assert is_linked({"issuer": "A"} | birth_date_1970, birth_date_1970)
    assert not is_linked({"issuer": "A"}, {})
    assert not is_linked(
        {"issuer": "A", "patient_name": "X"} | birth_date_1970,
        {"patient_name": "Y"} | birth_date_1970,
    )
    assert not is_linked(birth_date_1970, birth_date_1980)
    assert not is_linked({"patient_id": ""}, {"patient_id": ""})


def test_values_without_issuer_excluded_on_birth_date_conflict():
    findings = build_study(build_lesion(), birth_date=date(1970, 1, 1))
    same_id_study = build_study(build_lesion(), day=9, birth_date=date(1980, 1, 1))
    assert "er" not in build_row(build_values(er=1), findings, priors=[same_id_study])
    assert "er" not in build_row(
        [build_values(er=1)[0]._replace(birth_date=date(1980, 1, 1))], findings
    )


def test_empty_patient_id_matches_no_values():
    values = [value._replace(patient_id="") for value in build_values(er=1)]
    assert "er" not in build_row(values, build_study(build_lesion(), patient_id=""))


@pytest.mark.parametrize(
    ("day", "values", "prior_days", "timing", "baseline"),
    [
        (0, [], [], "pre-treatment", None),
        (None, build_values(er=1), [], "pre-treatment", None),
        (None, build_values(treatment_start=5), [], None, None),
        (None, [], [0], None, None),
        (0, [], [60], "pre-treatment", None),
        (120, [], [0, 60], "on-treatment", 0),
        (60, build_values(-3, er=1), [-700, 0], "on-treatment", 0),
        (0, build_values(-3, er=1), [-700], "pre-treatment", None),
        (60, build_values(5, er=1), [-20, 0], "on-treatment", 0),
        (10, build_values(treatment_start=10), [0], "pre-treatment", None),
        (40, build_values(treatment_start=10), [-30, 0, 20], "on-treatment", 0),
        (40, build_values(treatment_start=10), [-400, 20], "on-treatment", None),
        (150, build_values(treatment_start=10), [0], "pre-surgery", 0),
        (150, build_values(treatment_start=10, treatment_end=200), [0], "on-treatment", 0),
        (100, build_values(treatment_start=10, surgery_date=120), [0], "pre-surgery", 0),
        (200, build_values(treatment_start=10, surgery_date=180), [0], "post-surgery", None),
        (200, build_values(30, positive_nodes=1), [0], "post-surgery", None),
        (900, build_values(treatment_start=10), [0], None, None),
        (900, build_values(er=1), [0], None, None),
        (900, [], [0], None, None),
        (120, build_values(er=1) + build_values(200, positive_nodes=1), [0], "on-treatment", 0),
        (120, build_values(200, er=1) + build_values(surgery_date=200), [0], "on-treatment", 0),
        (150, build_values(diagnosis_date=0), [], None, None),
        (150, build_values(er=1, treatment_end=140), [], None, None),
        (0, build_values(er=1, treatment_start=700), [], None, None),
        (0, build_values(er=1, diagnosis_date=300), [], None, None),
        (
            40,
            build_values(1, treatment_start=10) + build_values(2, treatment_start=50),
            [0],
            None,
            None,
        ),
    ],
)
def test_timing_and_baseline(day, values, prior_days, timing, baseline):
    studies_by_day = {prior: build_study(build_lesion(), day=prior) for prior in prior_days}
    context = build_context(
        build_study(build_lesion(), day=day), values, list(studies_by_day.values())
    )
    assert (context.timing, context.timeline.baseline) == (timing, studies_by_day.get(baseline))


def test_not_assessed_study_is_not_baseline():
    failed_study, repeat_study = (
        build_study(priority="not-assessed"),
        build_study(build_lesion(), day=3),
    )
    assert build_context(repeat_study, priors=[failed_study]).timing == "pre-treatment"
    followup = build_study(build_lesion(), day=90)
    assert (
        build_context(followup, priors=[failed_study, repeat_study]).timeline.baseline
        == repeat_study
    )
    context_without_baseline = build_context(
        followup, build_values(treatment_start=10), [failed_study]
    )
    assert (context_without_baseline.timing, context_without_baseline.findings.comparison) == (
        "on-treatment",
        None,
    )
    assert build_context(followup, priors=[failed_study]).timing == "on-treatment"


def test_false_negative_prior_counts_as_first_visit():
    context = build_context(
        build_study(build_lesion(), day=70), build_values(-5, er=1), [build_study()]
    )
    assert context.timing == "on-treatment"


def test_birth_date_conflict_overrides_matching_issuer():
    findings = build_study(build_lesion(), day=60, issuer="A", birth_date=date(1970, 1, 1))
    value = build_values(issuer="A", er=1)[0]._replace(birth_date=date(1980, 1, 1))
    assert "er" not in build_row([value], findings)
    prior = build_study(build_lesion(), issuer="A", birth_date=date(1980, 1, 1))
    assert run_scoring(findings, priors=[prior]).findings.comparison is None
