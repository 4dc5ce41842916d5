"""The order and timing of claims on the job queue."""

from node.store import jobs
from tests.support.harness import write_small_study


def test_urgent_study_is_claimed_first(harness, study, tmp_path):
    urgent_study = write_small_study(tmp_path / "urgent", patient_id="URGENT", urgent=True)
    harness.receive_instances(study.paths[0], urgent_study.paths[0])
    claimed_uids = [jobs.claim_job(harness.store, "analyse").study_uid for _ in range(2)]
    assert claimed_uids == [urgent_study.study_uid, study.study_uid]


def test_analysis_waits_for_quiet_period(harness_factory, study):
    harness = harness_factory(node={"quiet_seconds": 1000})
    harness.receive_instances(study.paths[0])
    harness.advance_time(600)
    harness.receive_instances(study.paths[1])
    harness.advance_time(600)
    assert harness.get_study_row(study).state == "receiving"
    assert jobs.claim_job(harness.store, "analyse") is None
    jobs.recover_jobs(harness.store, 1000)
    harness.advance_time(600)
    assert jobs.claim_job(harness.store, "analyse") is None, "downtime must not count as quiet time"
    harness.advance_time(600)
    assert jobs.claim_job(harness.store, "analyse")
