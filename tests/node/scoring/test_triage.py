import pytest
from pydantic import ValidationError

from node.config.settings import TriageRule, TriageSettings
from tests.support.scoring_builders import (
    RIGHT_CENTER,
    build_lesion,
    build_study,
    build_values,
    install_model,
    run_scoring,
)


def get_priority_and_reason(findings, *args, **kwargs):
    result = run_scoring(findings, *args, **kwargs).findings
    return result.priority, result.reason


def test_default_priorities_and_reasons():
    assert get_priority_and_reason(build_study()) == (
        "routine",
        "No lesion detected; this does not exclude cancer.",
    )
    assert get_priority_and_reason(build_study(build_lesion(5, suspicious=False))) == (
        "routine",
        "No suspicious lesion detected; this does not exclude cancer.",
    )
    assert get_priority_and_reason(build_study(build_lesion(23))) == (
        "high",
        "Suspicious lesion of 23 mm in the left breast, with no baseline to compare.",
    )
    assert (
        "in both breasts (2, up to 23 mm)"
        in get_priority_and_reason(build_study(build_lesion(23), build_lesion(9, RIGHT_CENTER)))[1]
    )
    assert get_priority_and_reason(
        build_study(build_lesion(12), day=400), priors=[build_study()]
    ) == (
        "high",
        "New suspicious lesion of 12 mm in the left breast.",
    )
    assert get_priority_and_reason(
        build_study(build_lesion(15), day=60), priors=[build_study(build_lesion(30))]
    ) == (
        "routine",
        "Partial response: the sum of diameters went from 30.0 to 15.0 mm (-50%).",
    )


def test_postoperative_lesion_is_high_priority():
    values = build_values(treatment_start=5, surgery_date=150)
    assert (
        get_priority_and_reason(
            build_study(build_lesion(10), day=300), values, [build_study(build_lesion(40))]
        )[0]
        == "high"
    )


def test_model_and_measurement_rules(tmp_path):
    install_model(tmp_path, "site", ["age"])

    def apply_rule(rule, values):
        triage_settings = {"no_baseline": False, "rules": [rule]}
        return get_priority_and_reason(
            build_study(build_lesion(55)), values, models_directory=tmp_path, triage=triage_settings
        )

    rule = {"model": "site", "at_least": 0.6, "reason": "See first"}
    assert apply_rule(rule, build_values(er=1)) == ("high", "See first (Response 62% by site).")
    assert apply_rule(rule | {"at_least": 0.63}, build_values(er=1))[0] == "routine"
    assert apply_rule({"model": "site", "at_most": 1}, [])[0] == "routine"
    assert apply_rule({"measurement": "diameter_mm", "at_least": 55}, []) == (
        "high",
        "Longest diameter in 3D 55.0 mm in the left breast.",
    )


@pytest.mark.parametrize(
    ("rule", "expected_message"),
    [
        ({"at_least": 1}, "either a model or a measurement"),
        ({"model": "breast-pcr"}, "needs at_least"),
        ({"model": "breast-pcr", "at_least": 0.7, "at_most": 0.2}, "at_least <= at_most"),
        ({"model": "breast-pcr", "at_least": 60}, "write 60% as 0.6"),
        ({"measurement": "__import__('os')", "at_least": 1}, "must be one of"),
    ],
)
def test_invalid_rule_is_rejected(rule, expected_message):
    with pytest.raises(ValidationError, match=expected_message):
        TriageRule(**rule)


def test_example_rules_are_valid_and_disabled():
    (examples,) = TriageSettings.model_fields["rules"].examples
    assert len(TriageSettings(rules=examples).rules) == 3
    assert TriageSettings().rules == ()
