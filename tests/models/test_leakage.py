"""Tests against data leakage that would inflate validation metrics."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from models.bundle.card import TargetSpec
from models.dataset import TrainingRequest
from models.dataset.independence import validate_test_table
from models.dataset.labels import read_labels
from models.dataset.loader import load_dataset
from models.errors import PrognodeError
from models.tables import read_raw_table, read_table

FAST_TRAINING_OPTIONS = ("--rounds", 1, "--jobs", 1)
PCR_TARGET = TargetSpec(column="pcr")


def load_input_names(table, target=PCR_TARGET, **options):
    return {
        model_input.name
        for model_input in load_dataset(TrainingRequest(table, "auto", target, **options)).inputs
    }


def add_noise_columns(frame, names):
    rng = np.random.default_rng(0)
    return frame.assign(**{name: rng.normal(size=len(frame)) for name in names})


@pytest.fixture
def generic_table():
    table = add_noise_columns(pd.DataFrame({"ID": range(60)}), [f"f{index}" for index in range(8)])
    outcome = np.random.default_rng(2).permutation(60) % 2
    return table.assign(f0=table["f0"] + 2 * outcome, Target=outcome)


def test_pretreatment_inputs_exclude_later_visits(write_file, patient_table):
    baseline_columns = {"ld_t0", "volume_v10", "mri_ld_baseline", "signal_t2"}
    follow_up_columns = {
        "ld_t1",
        "volume_v20",
        "ftv_pch_t0_t3",
        "mri_ld_1_3dac",
        "mri_ld_presurg",
        "final_bmi",
    }
    table = write_file(
        add_noise_columns(patient_table, sorted(baseline_columns | follow_up_columns))
    )
    assert load_input_names(table) & (baseline_columns | follow_up_columns) == baseline_columns
    mappings = ("ld_t0=first", "volume_v10=second", "mri_ld_baseline=third")
    assert not load_input_names(table, mappings=mappings) & follow_up_columns
    assert load_input_names(table, timing="pre-surgery") >= baseline_columns | follow_up_columns


def test_node_dependent_columns_are_excluded(write_file, patient_table):
    node_dependent_columns = {
        "tumor_stage",
        "chemotherapy",
        "hormon",
        "nottingham_prognostic_index",
    }
    table = add_noise_columns(
        patient_table.rename(columns={"pcr": "node_positive"}), [*node_dependent_columns, "t_stage"]
    )
    input_names = load_input_names(write_file(table), TargetSpec(column="node_positive"))
    assert "t_stage" in input_names and not input_names & node_dependent_columns


@pytest.mark.parametrize("header", ["PatID", "pt_no", "USUBJID", "Participant"])
def test_patient_id_header_variants_group_rows(write_file, patient_table, header):
    table = patient_table.drop(columns="patient_id").assign(**{header: np.arange(60) % 30})
    dataset = load_dataset(TrainingRequest(write_file(table), "auto", PCR_TARGET))
    assert len(set(dataset.sample.patients)) == 30
    assert header.lower() not in dataset.values


def test_overlapping_test_table_is_rejected(write_file, generic_table):
    def validate_overlap(test_table):
        request = TrainingRequest(
            write_file(generic_table),
            "auto",
            TargetSpec(column="Target"),
            test=write_file(test_table, "t.csv"),
        )
        return validate_test_table(request, load_dataset(request))

    other_lesions = generic_table.assign(f1=generic_table["f1"] + 1)
    revised_outcomes = other_lesions.assign(
        Target=abs(other_lesions["Target"] - (np.arange(60) < 2))
    )
    renumbered = generic_table.assign(ID=range(100, 160))
    for test_table in (other_lesions[:30], revised_outcomes[:30], renumbered[:30]):
        with pytest.raises(PrognodeError, match=r"30 patients of .* also in the training table"):
            validate_overlap(test_table)
    colliding_ids = other_lesions.assign(Target=np.arange(60) % 2)
    assert "count as other patients" in validate_overlap(colliding_ids)[0]


def test_on_treatment_model_enforces_day_range(run_cli, write_file, cohort_table):
    cohort_table = cohort_table.assign(timing="on-treatment")
    train_arguments = ("--recipe", "auto", "--target", "pcr", *FAST_TRAINING_OPTIONS, "--out")
    dated_table = cohort_table.assign(days_since_start=21 + np.arange(60) % 8)
    assert "from day 14 to 35" in run_cli(
        "train", write_file(dated_table), *train_arguments, "dated"
    )
    assert json.loads(Path("dated/card.json").read_text())["days_since_start"] == [14, 35]
    later_days_path = write_file(dated_table[:2].assign(days_since_start=[35, 90]))
    assert "1 withheld: the model is for day 14" in run_cli(
        "predict", "dated", later_days_path, "--out", "o.csv"
    )
    assert "on any day" in run_cli("train", write_file(cohort_table), *train_arguments, "undated")


def test_train_with_generic_column_names(run_cli, write_file, generic_table):
    run_cli(
        "train",
        write_file(generic_table),
        "--recipe",
        "auto",
        "--target",
        "Target",
        "--out",
        "m",
        *FAST_TRAINING_OPTIONS,
    )
    card = json.loads(Path("m/card.json").read_text())
    assert card["validation"]["auc"] > 0.8
    assert [model_input["name"] for model_input in card["inputs"]] == [
        f"f{index}" for index in range(8)
    ]
    table = write_file("patient_id,age,extent_mm,hr,her2\nA,50,40,0,1\nB,50,40,0,0\nC,50,40,1,0\n")
    run_cli("predict", "breast-pcr", table, "--out", "scored.csv")
    first, second, third = read_table("scored.csv")["probability"]
    assert first > second > third


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("censored,t\n1,3\n0,8", "1 may mean that there was no event"),
        ("event,t\n1,12\n0,48", "could be in months or years"),
    ],
)
def test_ambiguous_follow_up_is_rejected(write_file, table, message):
    target = TargetSpec(column=table.partition(",")[0], time="t", horizon_years=5)
    with pytest.raises(PrognodeError, match=message):
        read_labels(read_raw_table(write_file(table)), target)


def test_card_records_follow_up_handling(write_file, patient_table):
    table = write_file(
        patient_table.rename(columns={"pcr": "relapse"}).assign(time=np.arange(60) * 50 + 1)
    )
    target = TargetSpec(column="relapse", time="time", horizon_years=5)
    assert "time, in days" in read_labels(read_raw_table(table), target).definition
    notes = load_dataset(TrainingRequest(table, "auto", TargetSpec(column="relapse"))).notes
    assert any("count as event-free" in note for note in notes)


def test_duplicate_outcome_column_is_rejected(run_cli, write_file, patient_table):
    outcomes_path = write_file(
        patient_table[["patient_id"]].assign(pcr=1 - patient_table["pcr"]), "outcomes.csv"
    )
    with pytest.raises(PrognodeError, match="both have a column pcr"):
        run_cli(
            "models",
            "validate",
            "breast-pcr",
            write_file(patient_table),
            "--outcomes",
            outcomes_path,
        )


def test_category_codes_and_unused_duplicates_are_accepted(write_file, patient_table):
    table = patient_table.assign(
        cluster=(["1", "2", "3"] * 3 + ["4a"]) * 6, a=np.arange(60) % 3, b=1
    )
    duplicate_columns = table.rename(columns=dict.fromkeys("ab", "Response"))
    assert "cluster" in load_input_names(write_file(duplicate_columns))
    with pytest.raises(PrognodeError, match="two different columns named pcr"):
        load_input_names(write_file(table.rename(columns={"a": "pcr"})))
