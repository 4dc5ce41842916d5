"""Tests that a model is not silently trained on, or applied to, unsuitable values."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from models.bundle.card import TargetSpec
from models.dataset import TrainingRequest
from models.dataset.loader import load_dataset
from models.errors import PrognodeError
from models.tables import read_table
from models.training import train_model

TRAINING_OPTIONS = ("--target", "pcr", "--rounds", 1, "--jobs", 1, "--out", "m")
WAVELET_NAME = "DCE_wavelet-HLL_glcm_Contrast"


@pytest.fixture
def train_bundle(run_cli, write_file):
    """Train on a DataFrame without rendering a report, and save the bundle as "m"."""

    def train_and_save(table, recipe="auto", **options):
        target = TargetSpec(column="pcr")
        request = TrainingRequest(write_file(table), recipe, target, rounds=1, jobs=1, **options)
        bundle = train_model(request).bundle
        bundle.save(Path("m"))
        return bundle.card

    return train_and_save


def test_wavelet_model_is_withheld_for_another_plane(
    run_cli, train_bundle, write_file, patient_table
):
    table = patient_table.rename(columns={"DCE_original_glcm_Contrast": WAVELET_NAME})
    assert train_bundle(table.assign(plane="axial")).acquisition == {"plane": ("axial",)}
    mixed_path = write_file(table.assign(plane=["Axial", "sagittal", ""] * 20), "mixed.csv")
    output = run_cli("predict", "m", mixed_path, "--out", "o.csv")
    assert "Scored 20 of 60" in output and "is sagittal" in output and "is not given" in output
    with pytest.raises(PrognodeError, match=r"No row .* was axial in training"):
        run_cli("models", "validate", "m", write_file(table.assign(plane="sagittal")))


def test_unknown_training_plane_gives_a_warning(run_cli, train_bundle, write_file, patient_table):
    table = patient_table.rename(columns={"DCE_original_glcm_Contrast": WAVELET_NAME})
    train_bundle(table)
    path = write_file(table)
    assert "depends on the plane" in run_cli("predict", "m", path, "--out", "o.csv")
    assert "depends on the plane" in run_cli("models", "validate", "m", path)


def test_pet_model_is_withheld_for_another_tracer(run_cli, train_bundle, write_file, patient_table):
    table = patient_table.rename(columns={"DCE_original_glcm_Contrast": "PET_firstorder_Mean"})
    train_bundle(table.assign(tracer="FDG"))
    path = write_file(table.assign(tracer=["fdg", "FES"] * 30))
    assert "30 withheld: the model's inputs depend on the tracer" in run_cli(
        "predict", "m", path, "--out", "o.csv"
    )


def test_isotropic_features_score_any_plane(run_cli, train_bundle, write_file, patient_table):
    train_bundle(patient_table.assign(plane="axial"))
    path = write_file(patient_table.assign(plane="sagittal"))
    assert "Scored 60 of 60" in run_cli("predict", "m", path, "--out", "o.csv")


@pytest.mark.parametrize(
    "command",
    [
        ("models", "validate", "breast-pcr", "table.csv"),
        ("predict", "breast-pcr", "table.csv", "--out", "o.csv"),
        ("train", "table.csv", "--recipe", "auto", *TRAINING_OPTIONS),
    ],
)
def test_centimeters_in_a_millimeter_column_are_rejected(
    run_cli, write_file, patient_table, command
):
    write_file(patient_table.assign(extent_mm=patient_table["extent_mm"] / 10))
    with pytest.raises(PrognodeError, match=r"suggests cm.*extent_mm:cm=extent_mm"):
        run_cli(*command)


def test_declared_unit_is_converted_or_trusted(run_cli, write_file, patient_table):
    command = ("models", "validate", "breast-pcr", "table.csv", "--json")
    write_file(patient_table)
    expected = run_cli(*command)
    write_file(patient_table.assign(extent_mm=patient_table["extent_mm"] / 10))
    assert run_cli(*command, "--map", "extent_mm:cm=extent_mm") == expected
    assert run_cli(*command, "--map", "extent_mm:mm=extent_mm") != expected


@pytest.mark.parametrize(
    ("header", "values", "unit"),
    [("extent_mm", (1.2, 2, 3.1), "cm"), ("extent_mm_change_pct", (-1, -0.5, 0.1), "fraction")],
)
def test_change_in_another_unit_is_rejected(run_cli, write_file, header, values, unit):
    rows = "".join(f"50,0,0,40,{value}\n" for value in values)
    path = write_file(f"age,hr,her2,baseline_extent_mm,{header}\n{rows}")
    with pytest.raises(PrognodeError, match=f"suggests {unit}"):
        run_cli("predict", "breast-pcr-followup", path, "--out", "o.csv")


def test_single_small_value_is_scored_with_a_warning(run_cli, write_file):
    path = write_file("age,hr,her2,extent_mm\n50,0,0,4\n")
    output = run_cli("predict", "breast-pcr", path, "--out", "o.csv")
    assert "Scored 1 of 1" in output and "suggests cm" in output


def test_outcomes_with_unusual_names_are_excluded(write_file, patient_table):
    rng, pcr, index = np.random.default_rng(0), patient_table["pcr"], np.arange(60)
    outcome_columns = {
        "went_well": np.where(index % 7 == 0, 1 - pcr, pcr),
        "Befund": np.where(pcr * (index % 9 > 0), "frei", rng.choice(["Rest", "viel"], 60)),
        "Restgewebe": (1 - pcr) * rng.uniform(1, 9, 60) + rng.uniform(0, 2, 60),
        "capecitabine": (1 - pcr) * (index < 30),
        "cellularity": np.where(pcr * (index > 8), np.nan, rng.uniform(0, 90, 60)),
    }
    path = write_file(patient_table.assign(**outcome_columns, smoker=index // 2 % 2))
    dataset = load_dataset(TrainingRequest(path, "auto", TargetSpec(column="pcr")))
    assert not set(map(str.lower, outcome_columns)) & set(dataset.values)
    leakage_note = next(note for note in dataset.notes if "may follow from it" in note)
    assert all(name in leakage_note for name in outcome_columns)
    assert any("when these were recorded" in note and "smoker" in note for note in dataset.notes)


def test_patient_rows_are_stored_only_on_request(train_bundle, patient_table):
    card = train_bundle(patient_table[:40], "nodes")
    assert not card.holds_training_rows and '"rows"' not in Path("m/model.json").read_text()
    exact_card = train_bundle(patient_table[:40], "nodes", allow_patient_rows=True)
    assert exact_card.holds_training_rows
    assert card.validation.auc == pytest.approx(exact_card.validation.auc, abs=0.05)


def test_probability_interval_narrows_with_sample_size(run_cli, train_bundle, write_file):
    rng, widths = np.random.default_rng(0), []
    grid = pd.DataFrame({"f1": np.linspace(-1.5, 1.5, 20), "f2": 0.0, "f3": 0.0})
    true_probability = 1 / (1 + np.exp(-grid["f1"]))
    for patient_count in (60, 600):
        table = pd.DataFrame(rng.normal(size=(patient_count, 3)), columns=grid.columns)
        table["pcr"] = rng.random(patient_count) < 1 / (1 + np.exp(-table["f1"]))
        train_bundle(table)
        run_cli("predict", "m", write_file(grid), "--out", "o.csv")
        scores = read_table("o.csv")
        low, high = scores["probability_low"], scores["probability_high"]
        assert scores["probability"].between(low, high).all()
        assert true_probability.between(low, high).mean() >= 0.9
        widths.append((high - low).mean())
    assert widths[1] < widths[0] / 2
