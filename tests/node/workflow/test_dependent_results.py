"""Each result follows its inputs, and the queue serves what an urgent result depends on."""

from datetime import date, timedelta

import pytest

from node.config.loader import ConfigError, load_config
from node.config.reloading import ConfigReloader
from node.store import jobs, studies
from node.store.audit import list_audit_events
from node.workflow.commands import set_corrections
from pipelines.options import Corrections
from tests.support.batch import read_findings_json, run_in_process
from tests.support.corrections import record_values, relabel_study
from tests.support.harness import write_small_study
from tests.support.node_process import start_node

pytestmark = pytest.mark.usefixtures("cached_pipeline")


def get_pcr_probability(harness, study):
    predictions = harness.get_result(study).findings.predictions
    return next(item.probability for item in predictions if item.model == "breast-pcr")


def test_corrected_value_rescores_baseline(harness, visits):
    harness.receive_and_process(*visits[0].paths, *visits[2].paths)
    record_values(harness.store, er="positive", pr="positive", her2="positive")
    harness.run_until_idle()
    her2_positive_probability = get_pcr_probability(harness, visits[0])
    record_values(harness.store, her2="negative")
    harness.run_until_idle()
    assert get_pcr_probability(harness, visits[0]) < her2_positive_probability


def test_rejected_baseline_lesion_rescores_middle_visit(harness, visits):
    harness.receive_and_process(*(path for visit in visits for path in visit.paths))
    assert harness.get_result(visits[1]).findings.comparison.category == "partial-response"
    (lesion,) = harness.get_result(visits[0]).findings.lesions
    corrections = Corrections(rejected=(lesion.centre_lps_mm,))
    set_corrections(harness.store, visits[0].study_uid, corrections, "tester")
    harness.run_until_idle()
    assert harness.get_result(visits[1]).findings.comparison.category != "partial-response"
    assert harness.get_study_row(visits[1]).priority == "high"


def test_follow_up_sends_no_new_version_of_baseline(harness, visits):
    for visit in visits:
        harness.receive_and_process(*visit.paths)
    assert [harness.get_study_row(visit).version for visit in visits] == [1, 1, 1]


def test_stat_study_promotes_its_queued_prior(harness, visits, tmp_path):
    backlog = write_small_study(tmp_path / "backlog", patient_id="OTHER")
    harness.receive_instances(backlog.paths[0], *visits[0].paths)
    harness.receive_instances(*relabel_study(visits[2], RequestedProcedurePriority="STAT"))
    harness.handlers["analyse"](jobs.claim_job(harness.store, "analyse"))
    harness.run_jobs("report")
    assert harness.get_result(visits[2]) is None
    assert jobs.claim_job(harness.store, "analyse").study_uid == visits[0].study_uid


def test_placeholder_id_links_no_studies(harness, visits, monkeypatch, tmp_path):
    monkeypatch.setattr(studies, "MAX_STUDIES_PER_PATIENT", 1)
    monkeypatch.setattr("node.batch.checkpoint.MAX_STUDIES_PER_PATIENT", 1)
    for visit in visits[:2]:
        harness.receive_and_process(*visit.paths)
    harness.receive_instances(*visits[2].paths)
    harness.run_jobs("analyse")
    queued_uids = [uid for (uid,) in harness.store.execute("SELECT study_uid FROM jobs")]
    assert queued_uids == [visits[2].study_uid], "the work for a study must not grow with the ID's"
    harness.run_until_idle()
    run_in_process("replay", *(visit.paths[0].parents[1] for visit in visits), "--out", tmp_path)
    for visit in visits:
        assert harness.get_result(visit).findings.comparison is None
        assert read_findings_json(tmp_path, visit)["comparison"] is None


def test_node_rescores_sent_replay_with_its_baseline_and_values(
    harness, visits, tmp_path, monkeypatch
):
    monkeypatch.setattr("node.workflow.delivery.drain_outbox", lambda *_: [])
    config_path, table_path = tmp_path / "config.toml", tmp_path / "values.csv"
    config_path.write_text(
        '[[peers]]\nname = "pacs"\nae_title = "PACS"\nhost = "127.0.0.1"\nsend_results = true\n'
    )
    table_path.write_text("patient_id,hr,her2\nPHANTOM-1,positive,negative\n")
    sources = [visit.paths[0].parents[1] for visit in visits[:2]]
    since = date.today() - timedelta(days=100)
    options = ("--config", config_path, "--clinical", table_path, "--since", since, "--send")
    run_in_process("replay", *sources, *options, "--out", tmp_path / "out")
    replayed = harness.get_result(visits[1])
    assert replayed.findings.comparison
    harness.receive_and_process(*visits[2].paths)
    assert harness.get_result(visits[1]) == replayed
    assert (
        harness.get_result(visits[2]).findings.comparison.baseline_study_uid == visits[0].study_uid
    )
    assert not harness.list_deliveries(visits[0])


def test_follow_up_leaves_replay_result_with_unstored_inputs(harness, visits):
    record_values(harness.store, er="positive", pr="positive", her2="negative")
    harness.receive_and_process(*visits[0].paths)
    # The state that the migration gives a study from `replay --send --clinical` of 0.1.0.
    harness.store.execute("DELETE FROM clinical_values")
    harness.store.execute("UPDATE studies SET origin = 'replay', has_unstored_inputs = 1")
    harness.receive_and_process(*visits[2].paths)
    assert harness.get_study_row(visits[0]).version == 1
    assert get_pcr_probability(harness, visits[0])


def test_rerun_applies_edited_rules(tmp_path, study):
    with start_node(tmp_path / "node") as node:
        node.send_files(study.paths)
        node.wait_until_idle()
        assert node.get_result(study.study_uid).findings.priority == "high"
        with node.config_path.open("a") as file:
            file.write('\n[[analysis.roles]]\ndescription = "*"\nrole = "other"\n')
        run_in_process("rerun", study.study_uid, "--config", node.config_path)
        with node.open_store() as store:
            node.wait_until(
                lambda: (
                    {"waiting", "not assessed"}
                    & {event.action for event in list_audit_events(store, study.study_uid)}
                ),
                "the analysis under the edited rules",
            )


def test_invalid_edit_fails_only_a_rerun(tmp_path):
    (path := tmp_path / "config.toml").touch()
    reloader = ConfigReloader(load_config(path), path)
    path.write_text("[analysis]\nearly_seconds = 90\n[node]\nworkers = 7\n")
    edited = reloader.load_current_config(is_required=False)
    assert edited.analysis.early_seconds == 90
    assert edited.node.workers != 7
    path.write_text("[analysis]\nearly_secs = 60\n")
    assert reloader.load_current_config(is_required=False) == edited
    with pytest.raises(ConfigError, match="early_secs"):
        reloader.load_current_config(is_required=True)
