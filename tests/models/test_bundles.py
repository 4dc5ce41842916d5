import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from maintenance.shipped_models.build import BUILD_SPECS, build_model
from models.bundle.scoring import ModelBundle
from models.errors import ModelError
from models.registry import SHIPPED_MODELS_DIRECTORY, ModelRegistry, load_bundle

PATIENT_INPUTS = {"age": 50, "extent_mm": 40, "hr": 0, "her2": 1}
MIN_CONCORDANCE = {
    "breast-pcr": 0.76,
    "breast-pcr-early": 0.75,
    "breast-pcr-followup": 0.81,
    "breast-nodes": 0.66,
    "breast-recurrence": 0.67,
}


@pytest.fixture
def pcr_model():
    return ModelRegistry().load_model("breast-pcr")


@pytest.fixture
def copy_bundle(tmp_path):
    """Copy a shipped bundle under a custom name, with overridden JSON fields."""

    def create_copy(file_name="card.json", **overrides):
        directory = shutil.copytree(
            SHIPPED_MODELS_DIRECTORY / "breast-pcr", tmp_path / "copy", dirs_exist_ok=True
        )
        for name, fields in (("card.json", {"name": "ours"}), (file_name, overrides)):
            (directory / name).write_text(
                json.dumps(json.loads((directory / name).read_text()) | fields)
            )
        return directory

    return create_copy


@pytest.mark.parametrize("name", BUILD_SPECS)
def test_shipped_model_rebuild_is_reproducible(realdata, name):
    rebuilt, shipped = build_model(name, realdata("cohorts")), ModelRegistry().load_model(name)
    assert rebuilt.fitted.check_probabilities == pytest.approx(
        shipped.fitted.check_probabilities, abs=1e-5
    )
    assert rebuilt.card.performance == shipped.card.performance
    assert rebuilt.card.notes == shipped.card.notes
    assert rebuilt.card.validation.subtypes == shipped.card.validation.subtypes
    for metrics in (rebuilt.card.validation, *rebuilt.card.other_validations[:-1]):
        assert (metrics.auc or metrics.c_index) >= MIN_CONCORDANCE[name] - 0.01
        assert metrics.withheld <= 0.05


def test_shipped_models_store_no_training_rows():
    for entry in ModelRegistry().list_entries():
        assert not entry.card.holds_training_rows
        assert (entry.path / "model.json").stat().st_size < 5000


def test_format_1_bundle_loads():
    """The fixture has every learner kind. Never regenerate it: it represents stored bundles."""
    bundle = ModelBundle.load(Path(__file__).parent / "format-1")
    score = bundle.score_patient({"age": 50, "sex": "female", "DCE_original_glcm_Contrast": 0.5})
    assert score.probability == pytest.approx(0.2765362, abs=1e-6)
    assert score.interval is None


@pytest.mark.parametrize(
    "overrides", [{"age": 71, "extent_mm": 90}, {"age": 88}, {"age": 24, "extent_mm": 4}]
)
def test_typical_inputs_are_scored(overrides):
    patient = PATIENT_INPUTS | overrides
    patient |= {"diameter_mm": patient["extent_mm"], "pathology_size_mm": patient["extent_mm"]}
    patient |= {"baseline_extent_mm": patient["extent_mm"], "extent_mm_change_pct": -100}
    patient |= {"baseline_ftv_ml": patient["extent_mm"], "ftv_ml_change_pct": -100}
    for name in BUILD_SPECS:
        score = (
            ModelRegistry()
            .load_model(name)
            .score_patient(patient | {"positive_nodes": 12, "grade": 1, "er": 1, "pr": 0})
        )
        assert 0 < score.interval[0] < score.probability < score.interval[1] < 1


def test_top_contributions_are_receptors(pcr_model):
    responsive, resistant = (
        pcr_model.score_patient(PATIENT_INPUTS),
        pcr_model.score_patient(PATIENT_INPUTS | {"hr": 1, "her2": 0}),
    )
    assert responsive.probability > 0.5 > 0.25 > resistant.probability
    assert {
        (contribution.input, contribution.effect > 0)
        for contribution in responsive.contributions[:2]
    } == {
        ("hr", True),
        ("her2", True),
    }


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"hr": None, "her2": float("nan")}, "missing hr, her2"),
        ({"age": 500}, "age of 500 is implausible"),
        ({"age": "old"}, "age is implausible"),
        ({"her2": 3}, "her2 is implausible"),
        ({"extent_mm": 350}, "far from the training data, most of all in extent_mm"),
    ],
)
def test_invalid_inputs_withhold_prediction(pcr_model, overrides, reason):
    score = pcr_model.score_patient(PATIENT_INPUTS | overrides)
    assert score.probability is None and reason in score.withheld


def test_imputation_requires_may_impute(pcr_model):
    inputs = tuple(
        model_input.model_copy(update={"may_impute": True}) for model_input in pcr_model.card.inputs
    )
    imputing_model = ModelBundle(
        pcr_model.card.model_copy(update={"inputs": inputs}), pcr_model.fitted
    )
    score = imputing_model.score_patient(PATIENT_INPUTS | {"age": None})
    assert score.imputed == ("age",) and score.probability > 0
    assert imputing_model.score_patient({"age": 50}).missing == ("extent_mm", "hr", "her2")


@pytest.mark.parametrize(
    ("file_name", "overrides", "message"),
    [
        ("model.json", {"check_probabilities": [0.5] * 5}, "fails its self-check"),
        ("model.json", {"typical": []}, "fails its self-check"),
        ("card.json", {"inputs": []}, "fails its self-check"),
        ("model.json", {"predictor": {}}, "damaged"),
        ("card.json", {"name": "../elsewhere"}, "damaged: name"),
        ("card.json", {"format": 3}, "later release"),
    ],
)
def test_modified_bundle_is_rejected(copy_bundle, file_name, overrides, message):
    with pytest.raises(ModelError, match=message):
        load_bundle(copy_bundle(file_name, **overrides))


def test_registry_install_replace_and_remove(copy_bundle, tmp_path):
    registry = ModelRegistry(tmp_path / "models")
    registry.install_bundle(copy_bundle(), shadow=True)
    assert registry.get_entry("ours").shadow
    registry.install_bundle(copy_bundle())
    assert not registry.get_entry("ours").shadow
    with pytest.raises(ModelError, match="--replace"):
        registry.install_bundle(copy_bundle(version="2"))
    registry.install_bundle(copy_bundle(version="2"), replace=True)
    assert registry.load_model("ours").card.version == "2"
    registry.remove_model("ours")
    assert not list(registry.directory.iterdir())
    with pytest.raises(ModelError, match="shipped model"):
        registry.install_bundle(SHIPPED_MODELS_DIRECTORY / "breast-pcr")
    with pytest.raises(ModelError, match="cannot be removed"):
        registry.remove_model("breast-pcr")


def test_registry_skips_corrupt_bundle(copy_bundle, tmp_path):
    registry = ModelRegistry(tmp_path / "models")
    (registry.install_bundle(copy_bundle()).path / "card.json").write_text("{")
    assert [entry.card.name for entry in registry.list_entries()] == sorted(BUILD_SPECS)
    assert "damaged" in registry.list_errors()[0]
    registry.remove_model("ours")
    assert registry.list_errors() == ()


def test_registry_imports_heavy_libraries_lazily():
    script = (
        "import sys; from models.registry import ModelRegistry; ModelRegistry().list_entries();"
        "assert 'numpy' not in sys.modules; model = ModelRegistry().load_model('breast-pcr');"
        "model.score_patient({}); assert not {'sklearn', 'pandas', 'scipy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_subtype_metrics_state_whether_skill_was_shown(pcr_model):
    metrics = pcr_model.card.get_subtype_metrics("HR+/HER2-")
    assert metrics.summary.startswith("AUC 0.41 (95% CI 0.24 to 0.61), 8 events")
    assert metrics.method == "external test on I-SPY1" and not metrics.has_shown_skill
    assert metrics.base_rate_interval[0] < metrics.base_rate < metrics.base_rate_interval[1] < 0.2
    assert pcr_model.card.get_subtype_metrics(None) is None
    # Rotterdam has no HER2, so the figures are those of the next validation.
    metrics = ModelRegistry().get_entry("breast-nodes").card.get_subtype_metrics("HER2+")
    assert "METABRIC" in metrics.method and metrics.has_shown_skill
