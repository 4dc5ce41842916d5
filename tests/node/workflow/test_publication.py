"""Re-scoring after changes to clinical values, priors and models, and HL7 alerts."""

import re
from datetime import date, timedelta

import pytest

from models.bundle.card import FeatureSetRef, ModelInput
from models.tables import read_table
from node.clinical.values import parse_manual_entry
from node.store import jobs
from node.store.results import load_analysis
from node.store.retention import prune_expired_images
from node.workflow import analysis
from node.workflow.commands import abandon_deliveries, record_clinical_values, set_corrections
from node.workflow.replay_import import import_replay_results
from pipelines.features.extraction import list_feature_names
from pipelines.features.sets import load_feature_set
from pipelines.findings import StudyIdentity
from pipelines.options import Corrections
from tests.support.corrections import record_values
from tests.support.environment import run_prognode
from tests.support.harness import (
    RIS_SETTINGS,
    create_secondary_capture,
    read_with_overrides,
    write_small_study,
)
from tests.support.scoring_builders import install_model

BASELINE_DATE = date.today() - timedelta(days=150)


def enter_clinical_values(harness, patient_id="PHANTOM-1", issuer="", **raw_values):
    record_values(harness.store, patient_id, issuer, **raw_values)
    harness.run_until_idle()


def get_probability(result, model="breast-pcr"):
    return next(
        (
            prediction.probability
            for prediction in result.findings.predictions
            if prediction.model == model
        ),
        None,
    )


def get_hl7_field(message, segment, field_index):
    lines = [line.split("|") for line in message.split("\r") if line.startswith(segment)]
    return lines[0][field_index] if lines else None


def test_clinical_value_rescores_without_images(harness, study, monkeypatch):
    harness.receive_and_process(*study.paths)
    first = harness.get_result(study)
    assert get_probability(first) is None
    harness.mark_all_delivered()
    assert prune_expired_images(harness.store, retention_days=0)
    monkeypatch.delattr(analysis, "read_study")
    enter_clinical_values(harness, er="negative", pr="negative", her2="3+")
    second = harness.get_result(study)
    assert second.version == 2
    assert 0 < get_probability(second) < 1
    assert [row.kind for row in harness.list_deliveries(study) if row.state == "pending"] == [
        "summary",
        "sr",
    ]
    enter_clinical_values(harness, albumin="4")
    assert harness.get_result(study).objects == second.objects


def test_new_sr_reenqueues_abandoned_seg(harness, study):
    harness.receive_and_process(*study.paths)
    abandon_deliveries(harness.store, "pacs", "tester")
    enter_clinical_values(harness, er="negative", pr="negative", her2="3+")
    pending = [row.kind for row in harness.list_deliveries(study) if row.state == "pending"]
    assert pending == ["seg", "summary", "sr"]


def test_issuers_isolate_values_and_priors(harness, tmp_path):
    north_study = write_small_study(
        tmp_path / "north", 20, issuer="NORTH", study_date=BASELINE_DATE
    )
    south_study = write_small_study(tmp_path / "south", issuer="SOUTH")
    harness.receive_and_process(*north_study.paths)
    enter_clinical_values(harness, issuer="NORTH", er="positive", pr="positive", her2="negative")
    harness.receive_and_process(*south_study.paths)
    assert get_probability(harness.get_result(north_study))
    assert get_probability(harness.get_result(south_study)) is None
    assert harness.get_result(south_study).findings.comparison is None


def test_empty_patient_id_links_no_studies(harness, tmp_path):
    first = write_small_study(tmp_path / "first", 20, patient_id="", study_date=BASELINE_DATE)
    second = write_small_study(tmp_path / "second", patient_id="")
    harness.receive_and_process(*first.paths, *second.paths)
    assert harness.get_result(second).findings.comparison is None
    assert jobs.enqueue_patient_reports(harness.store, [""]) == []


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    return write_small_study(tmp_path_factory.mktemp("baseline"), 22, study_date=BASELINE_DATE)


def test_report_waits_for_pending_baseline(harness, study, baseline):
    harness.receive_instances(*study.paths)
    harness.run_jobs("analyse")
    harness.receive_instances(*baseline.paths)
    harness.run_jobs("report")
    assert harness.get_result(study) is None
    harness.run_until_idle()
    result = harness.get_result(study)
    assert (result.version, result.findings.comparison.category) == (1, "partial-response")
    tracking_uid = harness.get_result(baseline).findings.lesions[0].tracking_uid
    assert result.findings.lesions[0].tracking_uid == tracking_uid


def test_late_baseline_sends_correction_with_same_priority(harness_factory, study, baseline):
    harness = harness_factory(ris=[RIS_SETTINGS])
    harness.receive_and_process(*study.paths)
    harness.receive_and_process(*baseline.paths)
    assert (harness.get_study_row(study).priority, harness.get_study_row(study).version) == (
        "routine",
        2,
    )
    first, correction = (row.payload for row in harness.list_deliveries(study, "hl7"))
    assert (get_hl7_field(first, "OBR", 25), get_hl7_field(correction, "OBR", 25)) == ("P", "P")
    assert get_hl7_field(first, "OBR", 5) == get_hl7_field(correction, "OBR", 5) == "S"
    assert harness.list_deliveries(baseline, "sr"), "an old study is reported"
    assert harness.list_deliveries(baseline, "hl7") == [], "but raises no alert"


def test_resend_after_pruning_sends_no_alert(harness_factory, study):
    harness = harness_factory(ris=[RIS_SETTINGS])
    harness.receive_and_process(*study.paths)
    harness.mark_all_delivered()
    initial_state = harness.list_deliveries(study), harness.get_study_row(study).changed_at
    assert prune_expired_images(harness.store, retention_days=0)
    harness.receive_and_process(*study.paths)
    assert (
        harness.list_deliveries(study),
        harness.get_study_row(study).changed_at,
    ) == initial_state
    set_corrections(harness.store, study.study_uid, Corrections(), "tester")
    harness.run_until_idle()
    assert harness.get_study_row(study).state == "done", "the images must be restored"


def test_bulk_import_has_background_priority(harness, study):
    harness.store.conn.executemany(
        "INSERT INTO studies (study_uid, patient_id, origin, received_at, changed_at, assessed) "
        "VALUES (?, ?, 'live', 0, 0, 1)",
        [(f"1.{number}", f"P{number}") for number in range(20)],
    )
    identities = [StudyIdentity(patient_id=f"P{number}") for number in range(20)]
    values = [
        value for identity in identities for value in parse_manual_entry(identity, "grade", "2")
    ]
    record_clinical_values(harness.store, values, "tester")
    harness.receive_instances(*study.paths)
    harness.run_jobs("analyse")
    claimed_uids = [
        job.study_uid for job in iter(lambda: jobs.claim_job(harness.store, "report"), None)
    ]
    assert (claimed_uids[0], len(claimed_uids)) == (study.study_uid, 21)


def install_feature_model(harness, shadow=False):
    cad_feature_set = load_feature_set("cad-pcr")
    feature = next(name for name in list_feature_names(cad_feature_set) if "Entropy" in name)
    inputs = [ModelInput(name=f"{feature}_change", source="feature")]
    feature_set = FeatureSetRef(name=cad_feature_set.name, fingerprint=cad_feature_set.fingerprint)
    card = {"feature_set": feature_set, "timing": "on-treatment"}
    install_model(harness.store.models_directory, "site", inputs, shadow, **card)


def test_new_model_triggers_feature_extraction(harness, study, baseline):
    harness.receive_and_process(*baseline.paths, *study.paths)
    install_feature_model(harness)
    enter_clinical_values(harness, er="negative")
    harness.advance_time(1)
    harness.run_until_idle()
    assert get_probability(harness.get_result(study), "site")
    assert harness.get_result(study).version == 2, "no report is sent while features are missing"


def test_new_model_is_withheld_after_pruning(harness, study, baseline):
    harness.receive_and_process(*baseline.paths, *study.paths)
    harness.mark_all_delivered()
    assert prune_expired_images(harness.store, 0) and prune_expired_images(harness.store, 0)
    install_feature_model(harness)
    enter_clinical_values(harness, er="negative")
    (site_prediction,) = (
        prediction
        for prediction in harness.get_result(study).findings.predictions
        if prediction.model == "site"
    )
    assert "not been extracted" in site_prediction.withheld
    assert harness.get_study_row(study).state == "done"


def test_replayed_study_without_images_is_not_reanalyzed(
    harness, harness_factory, study, baseline, tmp_path
):
    replay_harness = harness_factory(directory=tmp_path / "replay")
    replay_harness.receive_and_process(*baseline.paths, *study.paths)
    for replayed_study in (baseline, study):
        study_analysis = load_analysis(replay_harness.store, replayed_study.study_uid)
        result = replay_harness.get_result(replayed_study)
        assert not import_replay_results(harness.config, [(study_analysis, result)])
    harness.receive_and_process(create_secondary_capture(study.paths[0]))
    install_feature_model(harness)
    values = parse_manual_entry(StudyIdentity(patient_id="PHANTOM-1"), "er", "negative")
    record_clinical_values(harness.store, values, "tester")
    harness.run_jobs("report")
    assert harness.get_study_row(study).state == "done"


def test_shadow_scores_are_exported_but_not_reported(harness, study, tmp_path):
    install_model(harness.store.models_directory, "quiet", ["age"], shadow=True)
    harness.receive_instances(
        *(read_with_overrides(path, PatientID="=1+1") for path in study.paths)
    )
    enter_clinical_values(harness, "=1+1", er="negative")
    assert "quiet" not in harness.get_result(study).findings.model_dump_json()
    config_path, table_path = tmp_path / "config.toml", tmp_path / "scores.csv"
    config_path.touch()
    run_prognode("shadow", "quiet", "--out", table_path, "--config", config_path)
    (row,) = read_table(table_path).to_dict("records")
    assert (row["study_id"], row["model"]) == (study.study_uid, "quiet")
    assert 0.5 < row["probability"] < 1
    assert not re.search(r'^"?=', table_path.read_text(), re.MULTILINE)
