"""The files and report sections that a manuscript needs."""

import hashlib
import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from models.report.methods import compute_required_patient_count
from models.tables import read_table
from models.validation.outcome import PatientOutcomes
from models.validation.statistics import ConfusionMatrix


def test_training_writes_the_supplements(run_cli, write_file, patient_table):
    table = patient_table.assign(manufacturer=["GE", "GE", "Philips"] * 20)
    table.loc[:2, "pcr"] = np.nan
    paths = write_file(table[:44]), write_file(table[44:], "test.csv")
    options = ("--test", paths[1], "--subgroup", "age", "--subgroup", "HR", "--seed", 7)
    options += ("--predictions", "named.csv", "--rounds", 2, "--jobs", 1)
    run_cli("train", paths[0], "--recipe", "auto", "--target", "pcr", "--out", "m", *options)

    predictions, named = read_table("m/held-out-predictions.csv"), read_table("named.csv")
    assert list(named["patient_id"]) == list(table["patient_id"][3:])
    assert predictions.equals(named.drop(columns="patient_id"))
    assert not any("P007" in path.read_text() for path in Path("m").rglob("*.*"))
    test_rows = predictions[predictions["cohort"] == "external test"]
    auc = json.loads(Path("m/card.json").read_text())["validation"]["auc"]
    assert roc_auc_score(test_rows["outcome"], test_rows["probability"]) == pytest.approx(auc, 1e-3)

    intercept, *terms = read_table("m/coefficients.csv").itertuples()
    values = table[44:].assign(hr=table["hr"] == "positive", her2=table["her2"] == "3+")
    scores = intercept.coefficient + sum(
        term.coefficient * np.arcsinh((values[term.input] - term.center) / term.scale)
        for term in terms
    )
    np.testing.assert_allclose(1 / (1 + np.exp(-scores)), test_rows["probability"], atol=1e-6)

    provenance = json.loads(Path("m/provenance.json").read_text())
    assert provenance["seed"] == "7" and provenance["numpy"] == np.__version__
    assert {hashlib.sha256(path.read_bytes()).hexdigest() for path in paths} < set(
        provenance.values()
    )
    assert "on 41 patients" in Path("m/methods.txt").read_text()
    figures = {
        path.stem: " ".join(ElementTree.parse(path).getroot().itertext())
        for path in Path("m/report-figures").iterdir()
    }
    assert "Left out: 3 patients, 3 rows" in figures["cohort-training-patient-flow"]
    assert "Clinical variables alone" in figures["external-test-roc-curve"]
    report = Path("m/report.html").read_text()
    median_label = f"<td>over {table['age'][3:44].median():g}</td>"
    for text in ("The gain over clinical variables", "<th>HR</th>", "<th>age</th>", median_label):
        assert report.count(text) == 2
    assert "philips</td><td>13 (32%)</td><td>6 (38%)" in report


def test_repeated_rows_do_not_narrow_intervals():
    rng = np.random.default_rng(0)
    events, positive, patients = 1.0 * (rng.random(40) < 0.5), rng.random(40) < 0.5, np.arange(40)
    for predictions in (positive, events):
        expected = ConfusionMatrix.from_predictions(predictions, PatientOutcomes(events))
        actual = ConfusionMatrix.from_predictions(
            np.tile(predictions, 3), PatientOutcomes(np.tile(events, 3)), np.tile(patients, 3)
        )
        expected_rates = expected.compute_rates() | expected.compute_likelihood_ratios()
        for name, rate in (actual.compute_rates() | actual.compute_likelihood_ratios()).items():
            assert rate is expected_rates[name] or rate[1] == pytest.approx(expected_rates[name][1])


def test_required_sample_size_follows_both_criteria():
    # At a prevalence of 0.5, the Cox-Snell R² is 0.15 × 0.75.
    assert compute_required_patient_count(0.5, 1) == 385
    assert compute_required_patient_count(0.5, 20) == 1498
