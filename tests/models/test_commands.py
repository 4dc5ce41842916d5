import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from models.errors import PrognodeError
from models.registry import ModelRegistry, load_bundle
from models.tables import read_table

FAST_TRAINING_OPTIONS = ("--rounds", 1, "--jobs", 1)


def read_card_json(directory):
    return json.loads(Path(directory, "card.json").read_text())


def test_train_predict_and_install(run_cli, write_file, cohort_table):
    cohort_table = cohort_table.rename(columns={"T2_original_firstorder_Mean": "T2_<script>$x^{$"})
    table = write_file(cohort_table.assign(synthetic=True))
    run_cli(
        "train",
        table,
        "--recipe",
        "auto",
        "--target",
        "pcr",
        "--out",
        "Our pCR",
        "--input-groups",
        *FAST_TRAINING_OPTIONS,
    )
    card = read_card_json("Our pCR")
    assert (card["name"], card["pipelines"], card["synthetic"]) == ("our-pcr", ["breast-mri"], True)
    assert card["feature_set"] == {"name": "shrinkage", "fingerprint": "00123e45"}
    assert card["validation"]["auc"] > 0.85
    report = Path("Our pCR/report.html").read_text()
    for expected_text in (
        "ROC curve",
        "Calibration",
        "Decision curve",
        "SHAP",
        "Clinical variables alone",
        "T2 + Clinical",
        "HER2+",
    ):
        assert expected_text in report
    assert (
        "<script" not in report
        and "P007" not in report
        and not re.search(r'(src|href)="(?!data:)', report)
    )

    run_cli("predict", "Our pCR", table, "--out", "scored.xlsx")
    predictions = read_table("scored.xlsx")
    assert predictions["probability"].corr(predictions["pcr"]) > 0.7
    assert predictions["main_inputs"].str.startswith("DCE_original_glcm_Contrast").mean() > 0.5
    assert "Scored 0 of 60" in run_cli(
        "predict", "Our pCR", write_file(cohort_table, "real.csv"), "--out", "o.csv"
    )
    with pytest.raises(PrognodeError, match="computed another way"):
        run_cli(
            "predict",
            "Our pCR",
            write_file(cohort_table.assign(feature_fingerprint="x")),
            "--out",
            "o.csv",
        )
    with pytest.raises(PrognodeError, match="already holds a bundle"):
        run_cli("train", table, "--recipe", "auto", "--target", "pcr", "--out", "Our pCR")

    with pytest.raises(PrognodeError, match="--config"):
        run_cli("models", "install", "Our pCR")
    write_file('[node]\ndata_dir = "data"\n', "config.toml")
    run_cli("models", "install", "Our pCR", "--shadow")
    assert ModelRegistry(Path("data/models")).get_entry("our-pcr").shadow
    assert "our-pcr (shadow" in run_cli("models", "list")
    assert "never scores a real patient" in run_cli("models", "show", "our-pcr")
    run_cli("models", "remove", "our-pcr")
    assert len(json.loads(run_cli("models", "list", "--json"))) == 5


@pytest.mark.parametrize(
    ("recipe", "expected_text"), [("cad-pcr", "Cut-off"), ("nodes", "Corrected paired t-test")]
)
def test_bundle_declares_only_used_inputs(
    run_cli, write_file, patient_table, recipe, expected_text
):
    run_cli(
        "train",
        write_file(patient_table[:40]),
        "--recipe",
        recipe,
        "--target",
        "pcr",
        "--out",
        "m",
        *FAST_TRAINING_OPTIONS,
    )
    bundle = load_bundle(Path("m").resolve())
    assert "DCE_original_glcm_Contrast" in bundle.card.feature_names
    assert set(bundle.columns) == set(bundle.fitted.predictor.columns) and len(bundle.columns) < 7
    assert expected_text in Path("m/report.html").read_text()


def test_train_survival_with_test_table(run_cli, write_file):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"id": range(300), "age": rng.integers(30, 80, 300)})
    table = table.assign(
        positive_nodes=rng.poisson(3, 300), histology=rng.choice(["IDC", "lobular"], 300)
    )
    event_times, censoring_times = (
        rng.exponential(9000 * 0.6 ** table["positive_nodes"]),
        rng.uniform(300, 4000, 300),
    )
    table = table.assign(
        status=event_times < censoring_times,
        rfstime=np.minimum(event_times, censoring_times).round(),
    )
    train_arguments = (
        "train",
        write_file(table[:150]),
        "--recipe",
        "prognosis",
        "--target",
        "status",
    )
    train_arguments += ("--time", "rfstime", "--horizon", 5, "--out", "m", *FAST_TRAINING_OPTIONS)
    with pytest.raises(PrognodeError, match=r"10 patients of .* are also in the training table"):
        run_cli(*train_arguments, "--test", write_file(table[140:], "test.csv"))
    run_cli(*train_arguments, "--test", write_file(table[150:], "test.csv"))
    card = read_card_json("m")
    assert card["validation"]["method"] == "external test" and card["validation"]["c_index"] > 0.62
    assert card["timing"] == "post-surgery"
    report = Path("m/report.html").read_text()
    assert all(
        expected_text in report
        for expected_text in ("Kaplan–Meier", "Log-rank", "Hazard ratio", "Group of")
    )
    run_cli("predict", "m", "test.csv", "--out", "scored.csv")
    assert set(read_table("scored.csv")["votes"].dropna()) >= {0, 2}


def test_predict_parses_receptor_notations(run_cli, write_file):
    table = write_file(
        "Patient ID;Age;Extent (mm);ER;PgR;HER2\n"
        "001;50;40,5;positive;neg;3+\n002;50;40,5;90%;;2+ FISH amplified\n003;50;40,5;<1%;+;pos\n"
        "004;50;40,5;neg;0%;pos\n005;50;40,5;pos;pos;2+\n006;500;40,5;pos;pos;pos\n007;50;;pos;pos;pos\n"
    )
    assert "Scored 4 of 7" in run_cli("predict", "breast-pcr", table, "--out", "scored.csv")
    predictions, model = read_table("scored.csv"), ModelRegistry().load_model("breast-pcr")
    expected = [
        model.score_patient({"age": 50, "extent_mm": 40.5, "hr": hr, "her2": 1}).probability
        for hr in (1, 1, 1, 0)
    ]
    assert list(predictions["Patient ID"][:2]) == ["001", "002"]
    assert list(predictions["probability"][:4]) == pytest.approx(expected, abs=1e-6)
    for reason, expected_message in zip(
        predictions["withheld"][4:],
        ("line 6.*FISH", "Age.*10 to 120", "missing extent_mm"),
        strict=True,
    ):
        assert re.search(expected_message, reason)


def test_predict_derives_change_and_reports_missing_columns(run_cli, write_file):
    table = write_file("age,hr,her2,baseline_extent_mm,extent_mm\n50,0,0,40,0\n50,0,0,40,40\n")
    run_cli("predict", "breast-pcr-followup", table, "--out", "scored.csv")
    complete_response, no_response = read_table("scored.csv")["probability"]
    assert complete_response > 2 * no_response
    with pytest.raises(PrognodeError, match="lacks columns that the model needs: diameter_mm"):
        run_cli("predict", "breast-nodes", table, "--out", "scored.csv")


@pytest.fixture
def miscalibrated_table():
    """Patients whose odds of pCR are one third of the shipped model's prediction."""
    rng, model = np.random.default_rng(0), ModelRegistry().load_model("breast-pcr")
    table = pd.DataFrame({"patient_id": [f"P{index}" for index in range(500)], "age": 50})
    table = table.assign(
        extent_mm=rng.uniform(10, 80, 500),
        hr=rng.integers(2, size=500),
        her2=rng.integers(2, size=500),
    )
    model_probabilities = np.array(
        [model.score_patient(row).probability for row in table.to_dict("records")]
    )
    return table.assign(
        pcr=rng.random(500) < model_probabilities / (3 - 2 * model_probabilities),
        probability=model_probabilities,
    )


def test_validate_and_recalibrate(run_cli, write_file, miscalibrated_table):
    table = write_file(miscalibrated_table.drop(columns="probability"))
    original_metrics = json.loads(
        run_cli(
            "models",
            "validate",
            "breast-pcr",
            table,
            "--json",
            "--recalibrate",
            "local",
            "--report",
            "r.html",
        )
    )
    recalibrated_metrics = json.loads(run_cli("models", "validate", "local", table, "--json"))
    assert original_metrics["mean_predicted"] > original_metrics["observed"] + 0.1
    assert recalibrated_metrics["mean_predicted"] == pytest.approx(
        recalibrated_metrics["observed"], abs=0.005
    )
    assert (recalibrated_metrics["auc"], recalibrated_metrics["sensitivity"]) == (
        original_metrics["auc"],
        original_metrics["sensitivity"],
    )
    assert "Decision curve" in Path("r.html").read_text()


def test_validate_accepts_stored_scores(run_cli, write_file, miscalibrated_table):
    scores = miscalibrated_table[["patient_id", "probability"]].assign(
        model="breast-pcr", version="1"
    )
    scores_path = write_file(
        pd.concat([scores, scores.assign(model="another", probability=0.5)]), "scores.csv"
    )
    outcomes_path = write_file(
        miscalibrated_table[["patient_id", "pcr", "hr", "her2"]][::-1], "outcomes.csv"
    )
    joined_output = run_cli(
        "models", "validate", "breast-pcr", scores_path, "--outcomes", outcomes_path, "--json"
    )
    assert joined_output == run_cli(
        "models", "validate", "breast-pcr", write_file(miscalibrated_table), "--json"
    )


def test_outcome_join_matches_issuer(run_cli, write_file, miscalibrated_table):
    scores = miscalibrated_table[["patient_id", "probability"]].assign(
        model="breast-pcr", issuer="north"
    )
    scores_path = write_file(pd.concat([scores, scores[:50].assign(issuer="south")]), "scores.csv")
    validate_arguments = ("models", "validate", "breast-pcr", scores_path, "--json", "--outcomes")
    with pytest.raises(PrognodeError, match="two issuers"):
        run_cli(*validate_arguments, write_file(miscalibrated_table[["patient_id", "pcr"]]))
    output = run_cli(
        *validate_arguments,
        write_file(miscalibrated_table[["patient_id", "pcr"]].assign(issuer="south")),
    )
    assert json.loads(output)["patients"] == 50


def test_predict_resolves_her2_by_fish(run_cli, write_file):
    table = write_file(
        "age,extent_mm,er,pr,hr,HER2 IHC,FISH\n50,40 mm,0,0,0,3,\n50,40,0,0,0,2+,amplified\n"
        "50,40,0,0,0,1,\n50,40,0,0,0,2,not amplified\n50,40,0,0,0,3,negative\n50,40,1,0,0,3,\n"
    )
    run_cli("predict", "breast-pcr", table, "--out", "scored.csv")
    predictions = read_table("scored.csv")
    first, second, third, fourth = predictions["probability"][:4]
    assert first == second > third == fourth
    assert predictions["withheld"][4:].str.contains("contradicts").all()


def test_predict_withholds_conflicting_or_unknown_fish(run_cli, write_file):
    table = write_file(
        "age,extent_mm,hr,her2,fish\n50,40,0,3+,not amplified\n50,40,0,1+,amplified\n"
        "50,40,0,2+,-\n50,40,0,2+,pending\n50,40,0,2+,amplified\n50,40,0,3+,pending\n"
    )
    run_cli("predict", "breast-pcr", table, "--out", "scored.csv")
    predictions = read_table("scored.csv")
    expected_messages = ("contradicts", "contradicts", "may be negative or not known", "equivocal")
    assert all(
        expected_message in reason
        for expected_message, reason in zip(
            expected_messages, predictions["withheld"][:4], strict=True
        )
    )
    assert predictions["probability"][:4].isna().all()
    assert predictions["probability"][4] == predictions["probability"][5]
