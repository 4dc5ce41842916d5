import json
import random
from datetime import date

import pytest
from prometheus_client import generate_latest
from typer.testing import CliRunner

from models.registry import ModelRegistry
from node.cli import app
from node.monitoring.causes import classify_not_assessed_reason, classify_withheld_reason
from node.monitoring.drift import DriftCalculator
from node.monitoring.summary import MAX_SCANNER_COUNT, OTHER_SCANNERS, build_monitoring_report
from node.store.results import get_current_result, save_result
from node.workflow import review
from node.workflow.retraction import RETRACTED_REASON
from pipelines.findings import LesionPrediction, Scanner
from tests.support import scoring_builders as scoring
from tests.support.console_client import add_reported_study
from tests.support.harness import read_with_overrides
from tests.support.monitoring import (
    GE,
    GE_NAME,
    SIEMENS_NAME,
    add_monitored_studies,
    build_monitored_findings,
    draw_training_inputs,
    get_pcr_version,
)

MARCH = date(2026, 3, 9)


@pytest.fixture
def store(harness):
    """60 unreviewed studies, and in March one of each other kind on the GE scanner."""
    store = harness.store
    add_monitored_studies(store)
    withheld = LesionPrediction(model="breast-nodes", withheld="Missing age. Born 1961-02-03.")
    reason = "Slices are missing from series 4 (Secret's DCE) between 3 and 9 mm."
    for uid, origin, fields in (
        ("1.1", "live", {"predictions": [withheld]}),
        ("1.2", "live", {"priority": "high"}),
        ("1.3", "replay", {"priority": "not-assessed", "reason": reason, "lesions": []}),
        ("1.4", "prior", {}),
    ):
        add_reported_study(store, build_monitored_findings(uid, MARCH, GE, **fields), origin)
    for uid, seconds in (("1.1", 100), ("1.2", 300)):
        sql = "UPDATE studies SET received_at = received_at - ? WHERE study_uid = ?"
        store.execute(sql, (seconds, uid))
    accepted, overruled = (get_current_result(store, uid) for uid in ("1.1", "1.2"))
    review.reject_lesion(store, overruled, overruled.findings.lesions[0], "vessel", "ada")
    for result in (accepted, overruled):
        review.accept_result(store, result, "ada")
    return store


def test_counts_by_month_and_scanner(store):
    report = build_monitoring_report(store)
    assert [(name, group.study_count) for name, group in report.months.items()] == [
        ("2026-03", 3),
        ("2026-02", 30),
        ("2026-01", 30),
    ]
    assert {name: group.study_count for name, group in report.scanners.items()} == {
        GE_NAME: 33,
        SIEMENS_NAME: 30,
    }
    march = report.months["2026-03"]
    assert march == report.months_by_scanner[GE_NAME]["2026-03"]
    assert march == build_monitoring_report(store, MARCH).total
    assert march.priorities == {"high": 1, "routine": 1, "not-assessed": 1}
    assert march.not_assessed_reasons == {"missing-images": 1}
    assert (march.lesions_per_study, march.accepted_count, march.overruled_count) == (1, 1, 1)
    assert march.rejection_reasons == {"vessel": 1}
    assert march.withheld_predictions == {"breast-nodes": {"missing-input": 1}}
    assert 100 <= march.median_turnaround_seconds < 300 <= march.p90_turnaround_seconds


def test_new_version_is_counted_once_with_first_turnaround(store):
    store.execute("UPDATE result_statistics SET first_reported_at = first_reported_at - 50")
    expected = build_monitoring_report(store)
    save_result(store, get_current_result(store, "1.1")._replace(version=2))
    assert build_monitoring_report(store) == expected


def test_drift_is_found_only_in_shifted_group(store):
    report = build_monitoring_report(store)
    assert [
        (scanner, month, item.input)
        for scanner, months in report.months_by_scanner.items()
        for month, group in months.items()
        for item in group.drift
        if item.is_drifting
    ] == [(GE_NAME, "2026-02", "extent_mm")]
    assert {item.input for item in report.total.drift} == {"age", "extent_mm", "hr", "her2"}


@pytest.mark.parametrize("row_count", [10, 36, 200])
def test_drift_false_positive_rate(row_count):
    generator, calculator = random.Random(1), DriftCalculator(ModelRegistry())
    flags = [
        item.is_drifting
        for _ in range(200)
        for item in calculator.iter_input_drift(
            "breast-pcr",
            get_pcr_version(),
            [draw_training_inputs(generator) for _ in range(row_count)],
        )
    ]
    assert len(flags) == 800
    assert sum(flags) / len(flags) < 0.01


def test_drift_needs_enough_rows_of_installed_version():
    calculator, rows = DriftCalculator(ModelRegistry()), [{"age": 90.0}] * 10
    assert not list(calculator.iter_input_drift("breast-pcr", get_pcr_version(), rows[:9]))
    assert not list(calculator.iter_input_drift("breast-pcr", "removed", rows))


def test_scoring_records_inputs_also_outside_training_data():
    values = scoring.build_values(er=1.0, pr=1.0, her2=0.0, age=50.0)
    for diameter, expected_cause in ((30, None), (200, "out-of-range")):
        result = scoring.run_scoring(scoring.build_study(scoring.build_lesion(diameter)), values)
        prediction = scoring.get_prediction(result, "breast-nodes")
        assert prediction.inputs == {"age": 50, "diameter_mm": diameter}
        assert (prediction.withheld and classify_withheld_reason(prediction.withheld)) == (
            expected_cause
        )
        assert '"inputs"' not in result.findings.to_summary_json()
    result = scoring.run_scoring(scoring.build_study(scoring.build_lesion()))
    assert classify_withheld_reason(result.findings.predictions[0].withheld) == "no-cancer"


@pytest.mark.parametrize(
    ("attributes", "skipped_count", "expected"),
    [
        ({"BodyPartExamined": "KNEE"}, 0, "unknown-body-part"),
        ({}, 1, "missing-images"),
    ],
)
def test_reasons_of_real_analyses_are_classified(
    harness, study, attributes, skipped_count, expected
):
    paths = [*study.paths[:5], *study.paths[5 + skipped_count :]]
    harness.receive_and_process(*(read_with_overrides(path, **attributes) for path in paths))
    harness.advance_time(10_000)
    harness.run_until_idle()
    total = build_monitoring_report(harness.store).total
    assert total.not_assessed_reasons == {expected: 1}, harness.get_study_row(study).reason
    assert classify_not_assessed_reason(RETRACTED_REASON) == "retracted"


def test_scanner_count_is_bounded(harness):
    with harness.store.atomic():
        for index in range(MAX_SCANNER_COUNT + 5):
            scanner = Scanner(manufacturer=f"{index}\n{'x' * 500}")
            add_reported_study(harness.store, build_monitored_findings(f"1.{index}", None, scanner))
    scanners = build_monitoring_report(harness.store).scanners
    assert (len(scanners), scanners[OTHER_SCANNERS].study_count) == (MAX_SCANNER_COUNT + 1, 5)
    assert max(map(len, scanners)) == 80


def test_metrics_have_same_counts_and_no_patient_data(harness, store):
    samples = {
        (sample.name.removeprefix("prognode_monitor_"), *labels[1:]): sample.value
        for family in harness.metrics.registry.collect()
        for sample in family.samples
        if (labels := list(sample.labels.values()))[:1] == [GE_NAME]
    }
    expected = {
        ("studies", "routine"): 31,
        ("not_assessed", "missing-images"): 1,
        ("lesions",): 32,
        ("reviews", "accepted"): 1,
        ("reviews", "overruled"): 1,
        ("rejected_lesions", "vessel"): 1,
        ("predictions", "breast-pcr"): 30,
        ("withheld_predictions", "breast-nodes", "missing-input"): 1,
        ("input_drifting", "breast-pcr", "extent_mm"): 1,
        ("input_drifting", "breast-pcr", "age"): 0,
    }
    assert expected.items() <= samples.items()
    text = generate_latest(harness.metrics.registry).decode().lower()
    assert not [word for word in ("secret", "2026-0", "1961-", '"1.77.') if word in text]


def test_monitor_command(store, tmp_path):
    config_path, report_path = tmp_path / "config.toml", tmp_path / "new" / "report.html"
    config_path.write_text(f"[node]\ndata_dir = '{store.directory}'")

    def run_monitor(*options):
        return CliRunner().invoke(app, ["monitor", "--config", str(config_path), *options])

    output = run_monitor("--since", "2026-02-01", "--out", str(report_path), "--json").stdout
    assert json.loads(output)["total"]["study_count"] == 33
    html = report_path.read_text().replace("&nbsp;", " ")
    assert all(text in html for text in (GE_NAME, "2026-02", "Vessel: 1", "Images missing: 1"))
    assert "secret" not in (html + output).lower()
    assert "2026-01-31" in run_monitor("--json", "--since", "01/02/2026").output
    assert run_monitor().exit_code == 2
