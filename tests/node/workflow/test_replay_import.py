"""The import of results from `replay --send`."""

from node.demo.seg_writer import write_seg
from node.results.writer import write_results
from node.store.erasure import erase_study
from node.store.results import StudyAnalysis, load_analysis
from node.store.studies import list_worklist_studies
from node.workflow.replay_import import find_sent_version, import_replay_results
from pipelines.findings import Findings, StudyIdentity


def test_live_node_continues_replayed_sr_chain(harness, harness_factory, study, tmp_path):
    replay_harness = harness_factory(directory=tmp_path / "replay")
    replay_harness.receive_and_process(*study.paths)
    study_analysis, result = (
        load_analysis(replay_harness.store, study.study_uid),
        replay_harness.get_result(study),
    )

    def import_result(result):
        reasons = import_replay_results(harness.config, [(study_analysis, result)])
        return reasons.get(study.study_uid)

    assert import_result(result) is None
    assert import_result(result) is None
    assert [row.kind for row in harness.list_deliveries(study)] == ["seg", "summary", "sr"]
    assert [row.origin for row in list_worklist_studies(harness.store)] == ["replay"]
    assert find_sent_version(harness.config, study.study_uid).version == 1
    conflicting_result = result._replace(
        objects=write_results(result.findings, tmp_path / "conflicting")
    )
    assert "another result" in import_result(conflicting_result)
    assert set(harness.receive_instances(*(item.path for item in result.objects))) == {"own"}

    harness.receive_and_process(write_seg(tmp_path / "seg.dcm", study.reference, study.masks))
    assert (harness.get_study_row(study).state, harness.get_study_row(study).priority) == (
        "failed",
        "high",
    )
    harness.receive_and_process(*study.paths)
    assert (harness.get_study_row(study).origin, harness.get_study_row(study).version) == (
        "live",
        2,
    )
    assert "has this study itself" in import_result(conflicting_result._replace(version=3))

    current_report = harness.get_result(study).objects[-1]
    erase_study(harness.store, study.study_uid, "tester")
    published = find_sent_version(harness.config, study.study_uid)
    assert (published.version, published.objects[0].sop_instance_uid) == (
        2,
        current_report.sop_instance_uid,
    )
    assert "another result" in import_result(conflicting_result), "it names no predecessor"
    next_objects = write_results(
        result.findings, tmp_path / "next", version=3, previous=published.objects
    )
    assert import_result(result._replace(version=3, objects=next_objects)) is None


def test_baseline_is_imported_without_its_temporary_volumes(harness, tmp_path):
    findings = Findings(study_uid="1.2.9", pipeline="breast-mri", identity=StudyIdentity())
    baseline = StudyAnalysis(findings, "digest", subtractions_directory=tmp_path / "deleted")
    assert import_replay_results(harness.config, [], [baseline]) == {}
    assert load_analysis(harness.store, "1.2.9").subtractions_directory is None
