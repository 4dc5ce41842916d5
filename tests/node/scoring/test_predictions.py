import pytest

from models.bundle.card import FeatureSetRef, ModelInput
from models.registry import ModelRegistry
from node.scoring.inputs import get_required_features
from pipelines.features.sets import load_feature_set
from pipelines.findings import FeatureValues, Scanner
from tests.support.scoring_builders import (
    RIGHT_CENTER,
    build_lesion,
    build_study,
    build_values,
    get_input_sum,
    get_prediction,
    install_model,
    run_scoring,
)

RECEPTOR_VALUES = build_values(hr=1, her2=0)
SURGICAL_VALUES = build_values(er=1, pr=1, grade=2, pathology_size_mm=25, positive_nodes=1)
FINGERPRINT = load_feature_set("cad-pcr").fingerprint
FEATURE_NAME = "DCE_texture"


def get_prediction_statuses(result):
    return {item.model: item.probability is not None for item in result.findings.predictions}


@pytest.mark.parametrize("day", [0, None])
def test_undated_values_are_scored_with_assumptions(day):
    result = run_scoring(build_study(build_lesion(), day=day, issuer="NORTH"), RECEPTOR_VALUES)
    assert get_prediction_statuses(result) == {"breast-pcr": True, "breast-nodes": True}
    pcr_prediction = get_prediction(result, "breast-pcr")
    assert (
        pcr_prediction.lesion == 1
        and pcr_prediction.version
        and "AUC" in pcr_prediction.performance
    )
    assert {"hr", "her2"} <= {part.input for part in pcr_prediction.contributions}
    assumption_text = " ".join(result.findings.assumptions)
    for part in ("treatment start", "with no date", "of the left breast", "by patient ID alone"):
        assert part in assumption_text


def test_automatic_lesion_without_diagnosis_is_withheld():
    result = run_scoring(build_study(build_lesion()))
    assert get_prediction_statuses(result) == {"breast-pcr": False, "breast-nodes": False}
    reason = get_prediction(result, "breast-pcr").withheld
    assert "No cancer is on file" in reason and "Missing HR, HER2" in reason
    assert result.findings.assumptions == ()
    assert get_prediction_statuses(run_scoring(build_study())) == {}
    nonspecific_values = [value._replace(source="hl7") for value in build_values(stage=2)]
    assert not any(
        get_prediction_statuses(
            run_scoring(build_study(build_lesion()), nonspecific_values + build_values(bmi=25))
        ).values()
    )


def test_manual_segmentation_implies_diagnosis():
    result = run_scoring(build_study(build_lesion(source="seg")))
    assert get_prediction_statuses(result) == {"breast-pcr": False, "breast-nodes": True}
    assert get_prediction(result, "breast-pcr").withheld == "Missing HR, HER2."


def test_conflicting_values_are_not_imputed(tmp_path):
    install_model(tmp_path, "site", ["age", "hr", ModelInput(name="her2", may_impute=True)])
    assert get_prediction(
        run_scoring(build_study(build_lesion()), build_values(hr=1), models_directory=tmp_path),
        "site",
    ).imputed
    result = run_scoring(
        build_study(build_lesion()),
        RECEPTOR_VALUES + build_values(3, her2=1),
        models_directory=tmp_path,
    )
    assert "HER2 contradict each other" in get_prediction(result, "site").withheld


def test_diagnosed_side_is_scored_over_larger_lesion():
    bilateral_study = build_study(build_lesion(40), build_lesion(20, RIGHT_CENTER))
    assert (
        get_prediction(
            run_scoring(bilateral_study, build_values(side="right", hr=1, her2=0)), "breast-pcr"
        ).lesion
        == 2
    )
    assert (
        "both breasts have lesions"
        in get_prediction(run_scoring(bilateral_study, RECEPTOR_VALUES), "breast-pcr").withheld
    )


def test_models_apply_by_treatment_phase():
    values, priors = (
        RECEPTOR_VALUES + build_values(treatment_start=5),
        [build_study(build_lesion(50))],
    )
    early_result, late_result = (
        run_scoring(build_study(build_lesion(20), day=day), values, priors) for day in (60, 160)
    )
    assert get_prediction_statuses(early_result) == dict.fromkeys(
        ("breast-pcr", "breast-nodes", "breast-pcr-followup"), False
    )
    assert "applies before treatment" in get_prediction(early_result, "breast-pcr").withheld
    assert len({item.endpoint for item in early_result.findings.predictions}) == 3
    assert get_prediction_statuses(late_result) == {
        "breast-nodes": False,
        "breast-pcr-followup": True,
    }


@pytest.mark.parametrize(
    ("day", "is_applicable"), [(20, False), (21, True), (42, True), (43, False)]
)
def test_days_since_start_range_is_enforced(tmp_path, day, is_applicable):
    install_model(tmp_path, "site", ["age"], timing="on-treatment", days_since_start=(21, 42))
    result = run_scoring(
        build_study(build_lesion(), day=day),
        RECEPTOR_VALUES + build_values(treatment_start=0),
        models_directory=tmp_path,
    )
    assert get_prediction_statuses(result)["site"] == is_applicable


def test_missing_days_since_start_adds_assumption(tmp_path):
    install_model(tmp_path, "site", ["age"], timing="on-treatment")
    result = run_scoring(
        build_study(build_lesion(), day=30),
        RECEPTOR_VALUES + build_values(treatment_start=0),
        models_directory=tmp_path,
    )
    assert get_prediction_statuses(result)["site"]
    assert any("site names no days of treatment" in text for text in result.findings.assumptions)


def test_resolved_tumor_is_scored_with_zero_extent():
    def predict_probability(*lesions):
        values = RECEPTOR_VALUES + build_values(treatment_start=5)
        result = run_scoring(
            build_study(*lesions, day=160), values, [build_study(build_lesion(50))]
        )
        return get_prediction(result, "breast-pcr-followup").probability

    assert predict_probability() > predict_probability(build_lesion(40))


def test_followup_model_requires_treatment_start_and_baseline():
    followup = build_study(build_lesion(20), day=160)
    result = run_scoring(followup, RECEPTOR_VALUES, [build_study(build_lesion(50))])
    assert "No treatment start" in get_prediction(result, "breast-pcr-followup").withheld
    result = run_scoring(followup, RECEPTOR_VALUES + build_values(treatment_start=5))
    assert "No baseline study" in get_prediction(result, "breast-pcr-followup").withheld


@pytest.mark.parametrize(
    ("treatment", "is_applicable"),
    [
        ({}, True),
        ({"surgery_date": 20, "treatment_start": 50}, True),
        ({"surgery_date": 200, "treatment_start": 20}, False),
        ({"treatment_start": 20}, False),
        ({"neoadjuvant": 1}, False),
    ],
)
def test_recurrence_model_excludes_neoadjuvant_treatment(treatment, is_applicable):
    result = run_scoring(build_study(build_lesion()), SURGICAL_VALUES + build_values(**treatment))
    assert get_prediction_statuses(result)["breast-recurrence"] == is_applicable


def test_recurrence_model_applies_without_lesion():
    result = run_scoring(build_study(day=100), SURGICAL_VALUES + build_values(surgery_date=20))
    assert get_prediction_statuses(result) == {"breast-recurrence": True}


def test_shadow_model_does_not_affect_findings(tmp_path):
    install_model(tmp_path, "trial", ["age", "bmi"], shadow=True)
    findings, values = build_study(build_lesion(source="seg")), build_values(bmi=25)
    triage_settings = {"no_baseline": False, "rules": [{"model": "trial", "at_least": 0}]}
    result = run_scoring(findings, values, models_directory=tmp_path, triage=triage_settings)
    assert [get_input_sum(item) for item in result.shadow_predictions] == [75]
    assert result.findings == run_scoring(findings, values, triage=triage_settings).findings


def test_synthetic_model_scores_only_synthetic_studies(tmp_path):
    install_model(tmp_path, "toy", ["age"], synthetic=True)
    for synthetic in (True, False):
        result = run_scoring(
            build_study(build_lesion(), synthetic=synthetic),
            RECEPTOR_VALUES,
            models_directory=tmp_path,
        )
        assert get_prediction_statuses(result)["toy"] == synthetic


def test_corrupt_model_does_not_affect_other_models(tmp_path):
    install_model(tmp_path, "site", ["age"])
    (tmp_path / "site" / "model.json").write_text("{")
    result = run_scoring(build_study(build_lesion()), RECEPTOR_VALUES, models_directory=tmp_path)
    assert (
        "damaged" in get_prediction(result, "site").withheld
        and get_prediction_statuses(result)["breast-pcr"]
    )


def build_lesion_with_feature(value):
    values = FeatureValues(fingerprint=FINGERPRINT, values={FEATURE_NAME: value})
    return build_lesion(features={"cad-pcr": values})


def install_radiomics_model(directory, name=FEATURE_NAME, fingerprint=FINGERPRINT, **card):
    feature_set = FeatureSetRef(name="cad-pcr", fingerprint=fingerprint)
    install_model(
        directory,
        "site",
        [ModelInput(name=name, source="feature")],
        feature_set=feature_set,
        **card,
    )


def test_missing_features_are_requested(tmp_path):
    install_radiomics_model(tmp_path)
    result = run_scoring(build_study(build_lesion()), RECEPTOR_VALUES, models_directory=tmp_path)
    assert not get_prediction_statuses(result)["site"]
    assert result.missing_features == get_required_features(ModelRegistry(tmp_path))
    assert result.missing_features[0].names == (FEATURE_NAME,)
    result = run_scoring(
        build_study(build_lesion_with_feature(7)), RECEPTOR_VALUES, models_directory=tmp_path
    )
    assert (get_input_sum(get_prediction(result, "site")), result.missing_features) == (7, ())


def test_outdated_fingerprint_withholds_without_request(tmp_path):
    install_radiomics_model(tmp_path, fingerprint="older")
    result = run_scoring(
        build_study(build_lesion_with_feature(7)), RECEPTOR_VALUES, models_directory=tmp_path
    )
    assert "computed another way" in get_prediction(result, "site").withheld
    assert result.missing_features == ()


@pytest.mark.parametrize(("plane", "is_scored"), [("axial", True), ("sagittal", False)])
def test_directional_model_scores_only_its_plane(tmp_path, plane, is_scored):
    install_radiomics_model(tmp_path, acquisition={"plane": (plane,)})
    study = build_study(build_lesion_with_feature(7))
    prediction = get_prediction(run_scoring(study, RECEPTOR_VALUES, [], tmp_path), "site")
    assert (prediction.probability is not None) == is_scored
    assert is_scored or "is axial here" in prediction.withheld


@pytest.mark.parametrize(("tracer", "is_scored"), [("FDG", True), ("FES", False), ("", False)])
def test_pet_model_scores_only_its_tracer(tmp_path, tracer, is_scored):
    install_model(tmp_path, "site", ["suv_max"], acquisition={"tracer": ("fdg",)})
    study = build_study(build_lesion(measurements={"suv_max": 5}))
    study = study.model_copy(update={"pet_tracer": tracer})
    result = run_scoring(study, RECEPTOR_VALUES, [], tmp_path)
    assert get_prediction_statuses(result)["site"] == is_scored


@pytest.mark.parametrize("manufacturer", ["GE", ""])
def test_unrecorded_plane_is_an_assumption_of_new_results(tmp_path, manufacturer):
    install_model(tmp_path, "site", ["in_plane_diameter_mm"], format=1)
    study = build_study(build_lesion(measurements={"in_plane_diameter_mm": 25}))
    study = study.model_copy(update={"scanner": Scanner(manufacturer=manufacturer)})
    assumptions = run_scoring(study, RECEPTOR_VALUES, [], tmp_path).findings.assumptions
    assert any("trained with this plane" in text for text in assumptions) == bool(manufacturer)


@pytest.mark.parametrize(("day", "is_reported"), [(10, False), (26, True), (60, False)])
def test_early_model_is_reported_only_within_its_days(day, is_reported):
    values = RECEPTOR_VALUES + build_values(treatment_start=5)
    result = run_scoring(
        build_study(build_lesion(30), day=day), values, [build_study(build_lesion(50))]
    )
    assert get_prediction_statuses(result).get("breast-pcr-early") == (is_reported or None)


def test_feature_change_requires_both_visits(tmp_path):
    install_radiomics_model(tmp_path, f"{FEATURE_NAME}_change", timing="on-treatment")
    followup = build_study(build_lesion_with_feature(7), day=30)
    result = run_scoring(
        followup, RECEPTOR_VALUES, [build_study(build_lesion_with_feature(10))], tmp_path
    )
    assert get_input_sum(get_prediction(result, "site")) == -3
    assert run_scoring(
        followup, RECEPTOR_VALUES, [build_study(build_lesion())], tmp_path
    ).missing_features


def test_scoring_is_idempotent():
    values, priors = (
        RECEPTOR_VALUES + build_values(treatment_start=5),
        [build_study(build_lesion(50))],
    )
    first_result = run_scoring(
        build_study(build_lesion(20), build_lesion(9, RIGHT_CENTER), day=160), values, priors
    )
    assert (
        run_scoring(first_result.findings, values, [*priors, first_result.findings]) == first_result
    )
    assert run_scoring(first_result.findings, values + build_values(bmi=30), priors) == first_result
    findings_without_priors = run_scoring(first_result.findings).findings
    assert (findings_without_priors.comparison, findings_without_priors.assumptions) == (None, ())


def test_not_assessed_study_is_unchanged():
    findings = build_study(priority="not-assessed").model_copy(update={"reason": "No DCE series."})
    assert (
        run_scoring(findings, RECEPTOR_VALUES, [build_study(build_lesion(), day=-50)]).findings
        == findings
    )
