"""Deletion of expired images."""

from dataclasses import replace

import pytest

from node.demo.seg_writer import write_seg
from node.store.database import StoreError
from node.store.retention import prune_expired_images
from node.workflow.commands import (
    rerun_study,
    resend_results,
)
from tests.support.harness import (
    PACS_SETTINGS,
    SMALL_STUDY_SPEC,
    create_secondary_capture,
    write_small_study,
)

SECONDS_PER_DAY = 86400


def test_prune_requires_completed_and_delivered_study(harness, tmp_path):
    study = write_small_study(
        tmp_path / "study", base_spec=replace(SMALL_STUDY_SPEC, phases_share_series=True)
    )
    harness.receive_instances(*study.paths)
    harness.advance_time(31 * SECONDS_PER_DAY)
    assert not prune_expired_images(harness.store, 30), "unfinished"
    harness.run_until_idle()
    assert not prune_expired_images(harness.store, 30), "undelivered"
    harness.mark_all_delivered()
    assert not prune_expired_images(harness.store, 32), "not yet due"
    with harness.store.get_files_lock():
        assert not prune_expired_images(harness.store, 30), "a backup is running"
    result = harness.get_result(study)
    assert prune_expired_images(harness.store, 30)
    assert list((harness.store.directory / "images").iterdir()) == []
    assert {item.kind for item in result.objects if item.path.exists()} == {"seg", "summary", "sr"}
    assert harness.get_result(study) == result
    assert resend_results(harness.store, harness.config, study.study_uid, "tester") == 3
    with pytest.raises(StoreError, match="Send it again"):
        rerun_study(harness.store, study.study_uid, "tester")


def test_late_instance_after_pruning_preserves_result(harness, study, tmp_path):
    harness.receive_and_process(*study.paths)
    harness.mark_all_delivered()
    assert prune_expired_images(harness.store, 0)
    harness.receive_and_process(create_secondary_capture(study.paths[0]))
    assert harness.get_study_row(study).state == "done"
    harness.receive_and_process(write_seg(tmp_path / "seg.dcm", study.reference, study.masks))
    harness.advance_time(90 * SECONDS_PER_DAY)
    harness.run_until_idle()
    row = harness.get_study_row(study)
    assert (row.state, row.priority, row.version) == ("failed", "high", 1)
    assert "Send the whole study again" in row.note
    assert not prune_expired_images(harness.store, 0)
    harness.receive_and_process(*study.paths)
    assert (harness.get_study_row(study).state, harness.get_study_row(study).version) == ("done", 2)
    assert harness.get_result(study).findings.lesions[0].source == "seg"


def test_prune_deletes_kinetics_series(harness_factory, study):
    harness = harness_factory(peers=[PACS_SETTINGS | {"objects": ["sr", "kinetics"]}])
    harness.receive_and_process(*study.paths)
    harness.mark_all_delivered()
    paths = [item.path for item in harness.get_result(study).objects if item.kind == "kinetics"]
    assert {path.exists() for path in paths} == {True}
    assert prune_expired_images(harness.store, 0)
    assert {path.exists() for path in paths} == {False}
