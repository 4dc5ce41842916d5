"""Corrected demographics, patient ID conflicts and merges."""

import json
from dataclasses import replace
from datetime import date

import pydicom
import pytest

from node.clinical.values import parse_manual_entry
from node.demo.seg_writer import write_seg
from node.errors import InstanceConflictError
from node.hl7.parser import Hl7Error, Hl7Message
from node.store import jobs
from node.store.clinical import get_clinical_values
from node.store.database import StoreError
from node.store.erasure import erase_patient
from node.store.retention import prune_expired_images
from node.workflow.commands import record_clinical_values
from node.workflow.hl7_ingest import ingest_hl7_message
from node.workflow.merges import merge_stored_patients
from node.workflow.patients import resolve_conflict
from pipelines.findings import StudyIdentity
from tests.support.batch import read_findings_json, run_in_process
from tests.support.corrections import (
    build_merge_message,
    read_current_sr,
    record_values,
    relabel_study,
)
from tests.support.harness import RIS_SETTINGS, read_with_overrides

pytestmark = pytest.mark.usefixtures("cached_pipeline")

OTHER_PATIENT = {"PatientID": "B", "PatientName": "Other^Olga", "PatientBirthDate": "19600203"}


@pytest.fixture
def harness(harness_factory):
    return harness_factory(ris=[RIS_SETTINGS])


@pytest.fixture
def run_command(harness, tmp_path):
    (tmp_path / "config.toml").touch()
    return lambda *arguments, **options: (
        run_in_process(*arguments, "--config", tmp_path / "config.toml", **options).stdout
    )


def list_ris_messages(harness, study):
    """Return the patient ID and the result status of each message about `study`."""
    messages = [Hl7Message(row.payload) for row in harness.list_deliveries(study, "hl7")]
    return [
        (pid.get_string(3), obx.get_string(11))
        for pid, obx, *_ in (message.get_segments("PID", "OBX") for message in messages)
    ]


def send_conflicting_instance(harness, study, **attributes):
    with pytest.raises(InstanceConflictError, match="another patient"):
        harness.receive_instances(read_with_overrides(study.paths[0], **attributes))
    harness.run_until_idle()


@pytest.mark.parametrize("is_pruned", [False, True])
def test_resend_corrects_demographics(harness, study, is_pruned):
    harness.receive_and_process(*study.paths)
    harness.mark_all_delivered()
    assert not is_pruned or prune_expired_images(harness.store, 0)
    corrected = relabel_study(study, PatientName="Müller^Anna", PatientBirthDate="19500102")
    harness.receive_and_process(*corrected[:3])
    report, identity = read_current_sr(harness, study), harness.get_result(study).findings.identity
    assert (report.PatientName, report.PatientBirthDate) == ("Müller^Anna", "19500102")
    assert identity.age_years == identity.study_date.year - 1950 - (
        (identity.study_date.month, identity.study_date.day) < (1, 2)
    )
    row = harness.get_study_row(study)
    assert (row.patient_name, row.priority, row.version) == ("Müller^Anna", "high", 2)
    assert "Müller^Anna" in harness.list_deliveries(study, "hl7")[-1].payload


def test_late_seg_with_corrected_name_is_analyzed(harness, study, tmp_path):
    harness.receive_and_process(*study.paths)
    seg_path = write_seg(tmp_path / "seg.dcm", study.reference, study.masks)
    harness.receive_and_process(
        *(read_with_overrides(path, PatientName="New^Name") for path in (study.paths[0], seg_path))
    )
    findings = harness.get_result(study).findings
    assert (findings.lesions[0].source, findings.identity.patient_name) == ("seg", "New^Name")


def test_reformatted_or_omitted_demographics_change_nothing(harness, study):
    harness.receive_and_process(*study.paths)
    harness.receive_and_process(
        read_with_overrides(study.paths[0], PatientName="PHANTOM^ONE^^", PatientBirthDate="")
    )
    assert harness.get_study_row(study).version == 1


def test_conflict_is_listed_and_suspends_comparisons(harness, visits, run_command):
    baseline, _, follow_up = visits
    harness.receive_and_process(*baseline.paths, *follow_up.paths)
    expected_findings = harness.get_result(follow_up).findings
    send_conflicting_instance(harness, baseline, **OTHER_PATIENT)
    assert harness.get_result(follow_up).findings.comparison is None
    assert "Check the patient" in harness.get_study_row(baseline).reason
    harness.store.execute("UPDATE studies SET changed_at = 0")
    status, worklist = run_command("status"), run_command("worklist")
    assert f"conflict: {baseline.study_uid}" in status
    assert "prognode resolve" in status
    assert "The other patient ID is B." in worklist
    assert follow_up.study_uid not in worklist, "only a study in conflict is listed at any age"

    assert "stays" in run_command("resolve", baseline.study_uid, "PHANTOM-1")
    send_conflicting_instance(harness, baseline, **OTHER_PATIENT)
    assert harness.get_study_row(baseline).state == "done", "a resolved conflict must not reopen"
    assert harness.get_result(follow_up).findings == expected_findings


def test_resolution_moves_study_and_corrects_ris(harness, visits):
    baseline, _, follow_up = visits
    harness.receive_and_process(*baseline.paths, *follow_up.paths)
    send_conflicting_instance(harness, follow_up, **OTHER_PATIENT)
    assert harness.get_study_row(follow_up).priority == "high"
    with pytest.raises(StoreError, match="No instance of this study named"):
        resolve_conflict(harness.store, follow_up.study_uid, "C", None, "tester")
    assert resolve_conflict(harness.store, follow_up.study_uid, "B", None, "tester")
    harness.run_until_idle()
    report = read_current_sr(harness, follow_up)
    assert {keyword: report[keyword].value for keyword in OTHER_PATIENT} == OTHER_PATIENT
    assert harness.get_result(follow_up).findings.comparison is None
    assert list_ris_messages(harness, follow_up)[-2:] == [("PHANTOM-1", "W"), ("B", "P")]
    assert set(harness.receive_instances(*relabel_study(follow_up, **OTHER_PATIENT)[:2])) == {
        "duplicate"
    }
    assert resolve_conflict(harness.store, follow_up.study_uid, "PHANTOM-1", None, "tester")
    harness.run_until_idle()
    assert harness.get_result(follow_up).findings.comparison, "a resolution can be reversed"


def test_adt_merge_links_baseline_and_values(harness, visits, run_command, tmp_path):
    baseline, interim, follow_up = visits
    temporary = {"PatientID": "TEMP", "PatientName": "Doe^Jane", "PatientBirthDate": "19000101"}
    harness.receive_and_process(*relabel_study(baseline, **temporary), *follow_up.paths)
    record_values(harness.store, "TEMP", er="positive", pr="positive")
    assert harness.get_result(follow_up).findings.comparison is None
    for _ in range(2):
        ingest_hl7_message(harness.config, build_merge_message("TEMP", "PHANTOM-1"), "")
    record_values(harness.store, "TEMP", her2="negative")
    harness.receive_and_process(*relabel_study(interim, PatientID="TEMP"))
    for study in (interim, follow_up):
        comparison = harness.get_result(study).findings.comparison
        assert comparison.baseline_study_uid == baseline.study_uid
    assert any(item.probability for item in harness.get_result(baseline).findings.predictions)
    report = read_current_sr(harness, baseline)
    assert (report.PatientID, report.PatientName) == ("PHANTOM-1", "Phantom^One")
    assert "W" not in {status for _, status in list_ris_messages(harness, baseline)}
    assert harness.receive_instances(relabel_study(baseline, **temporary)[0]) == ["duplicate"]
    assert harness.get_study_row(baseline).patient_name == "Phantom^One"

    (archive := tmp_path / "archive").mkdir()
    for index, dataset in enumerate(relabel_study(baseline, **temporary)):
        dataset.save_as(archive / str(index))
    run_command("replay", archive, follow_up.paths[0].parents[1], "--out", tmp_path / "out")
    for study in (baseline, follow_up):
        live_json = harness.get_result(study).findings.to_summary_json()
        assert read_findings_json(tmp_path / "out", study) == json.loads(live_json)

    with pytest.raises(StoreError, match="merged into PHANTOM-1"):
        erase_patient(harness.store, "TEMP", None, "tester")
    erase_patient(harness.store, "PHANTOM-1", None, "tester")
    assert "TEMP" not in "".join(harness.store.iterdump()).replace("TEMPORARY", "")


def test_merge_closes_conflict_between_its_ids(harness, study):
    harness.receive_and_process(*study.paths)
    send_conflicting_instance(harness, study, PatientID="B")
    message = build_merge_message("PHANTOM-1", "B", "Other^Olga^^Jr^Dr||19600203|F")
    ingest_hl7_message(harness.config, message, "")
    harness.run_until_idle()
    row = harness.get_study_row(study)
    assert (row.state, row.patient_id, row.patient_name) == ("done", "B", "Other^Olga^^Dr^Jr")
    assert "Check the patient" not in row.reason
    assert {status for _, status in list_ris_messages(harness, study)} == {"P"}


def test_merge_command_checks_birth_dates(harness, visits, run_command):
    harness.receive_instances(visits[0].paths[0], relabel_study(visits[1], **OTHER_PATIENT)[0])
    record_values(harness.store, grade="2")
    with pytest.raises(StoreError, match="different birth dates"):
        run_command("merge", "PHANTOM-1", "B")
    assert len(get_clinical_values(harness.store, "PHANTOM-1")) == 1
    assert "studies: 1; clinical values: 1" in run_command("merge", "PHANTOM-1", "B", "--force")
    with pytest.raises(StoreError, match="holds nothing"):
        run_command("merge", "PHANTOM-1", "B")


def test_merge_leaves_other_issuers_alone(harness):
    for issuer in ("NORTH", "SOUTH", ""):
        record_values(harness.store, "A", issuer, grade="2")
    with pytest.raises(StoreError, match="--issuer"):
        merge_stored_patients(harness.store, "A", "B", None, "tester", False)
    ingest_hl7_message(harness.config, build_merge_message("A^^^NORTH^MR", "B^^^NORTH^MR"), "")
    assert [value.issuer for value in get_clinical_values(harness.store, "A")] == ["SOUTH", ""]


def test_merges_chain_and_reverse(harness):
    for old_id, new_id in ("AB", "BC", "CA"):
        ingest_hl7_message(harness.config, build_merge_message(old_id, new_id), "")
    for patient_id, grade in zip("ABC", "123", strict=True):
        record_values(harness.store, patient_id, grade=grade)
    assert len(get_clinical_values(harness.store, "A")) == 3


def test_adt_without_mrg_is_refused(harness):
    with pytest.raises(Hl7Error, match="MRG"):
        ingest_hl7_message(harness.config, build_merge_message("A", "B").split("MRG")[0], "")


def record_grade(store, patient_id, birth_date):
    (value,) = parse_manual_entry(StudyIdentity(patient_id=patient_id), "grade", "2")
    record_clinical_values(store, [value._replace(birth_date=birth_date)], "tester")


def test_late_data_under_retired_id_takes_surviving_demographics(harness, visits):
    baseline, _, follow_up = visits
    harness.receive_and_process(*follow_up.paths)
    ingest_hl7_message(harness.config, build_merge_message("B", "PHANTOM-1"), "")
    harness.receive_and_process(*relabel_study(baseline, **OTHER_PATIENT))
    record_grade(harness.store, "B", date(1960, 2, 3))
    findings = harness.get_result(follow_up).findings
    assert read_current_sr(harness, baseline).PatientName == "Phantom^One"
    assert findings.comparison.baseline_study_uid == baseline.study_uid
    (value,) = get_clinical_values(harness.store, "PHANTOM-1")
    assert value.birth_date == findings.identity.birth_date


def test_unforced_merge_never_moves_another_birth_date(harness, visits):
    harness.receive_instances(visits[0].paths[0])
    record_grade(harness.store, "C", date(1960, 2, 3))
    with pytest.raises(StoreError, match="different birth dates"):
        merge_stored_patients(harness.store, "C", "PHANTOM-1", None, "tester", False)
    record_grade(harness.store, "B", None)
    merge_stored_patients(harness.store, "B", "PHANTOM-1", None, "tester", False)
    harness.receive_instances(*relabel_study(visits[1], **OTHER_PATIENT)[:2])
    record_grade(harness.store, "B", date(1960, 2, 3))
    row = harness.get_study_row(visits[1])
    assert (row.patient_id, row.conflicting_patient_id) == ("B", None)
    assert len(get_clinical_values(harness.store, "B")) == 1


def test_message_without_issuer_merges_only_issuer_and_fetches_priors(harness, study):
    harness.receive_and_process(*relabel_study(study, IssuerOfPatientID="NORTH"))
    ingest_hl7_message(harness.config, build_merge_message("PHANTOM-1", "B"), "")
    row = harness.get_study_row(study)
    assert (row.patient_id, row.issuer) == ("B", "NORTH")
    assert jobs.has_job(harness.store, study.study_uid, "fetch")


def test_conflict_follows_merge_of_its_other_id(harness, study):
    harness.receive_instances(study.paths[1])
    with pytest.raises(InstanceConflictError):
        harness.receive_instances(read_with_overrides(study.paths[0], PatientID="B"))
    ingest_hl7_message(harness.config, build_merge_message("B", "C"), "")
    assert resolve_conflict(harness.store, study.study_uid, "C", None, "tester")
    assert harness.get_study_row(study).patient_id == "C"


def test_retraction_voids_observations_of_every_earlier_message(harness, study):
    record_values(harness.store, er="positive", pr="positive", her2="negative")
    harness.receive_and_process(*study.paths)
    send_conflicting_instance(harness, study, **OTHER_PATIENT)
    resolve_conflict(harness.store, study.study_uid, "B", None, "tester")
    harness.run_until_idle()
    first, _, retraction, current = (
        {
            (obx.get_string(3), obx.get_string(4))
            for obx in Hl7Message(row.payload).get_segments("OBX")
        }
        for row in harness.list_deliveries(study, "hl7")
    )
    assert "PREDICTION" in dict(first).keys() - dict(current).keys()
    assert first - retraction == {("VERSION", "7")}


def test_erasing_former_patient_removes_her_from_moved_study(harness, study):
    harness.receive_and_process(*study.paths)
    send_conflicting_instance(harness, study, **OTHER_PATIENT)
    with pytest.raises(StoreError, match="prognode resolve"):
        erase_patient(harness.store, "B", None, "tester")
    resolve_conflict(harness.store, study.study_uid, "B", None, "tester")
    harness.run_until_idle()
    with pytest.raises(StoreError, match="not yet reported and delivered"):
        erase_patient(harness.store, "PHANTOM-1", None, "tester")
    harness.mark_all_delivered()
    result = harness.get_result(study)
    assert erase_patient(harness.store, "PHANTOM-1", None, "tester") == (0, 0)
    for path in filter(lambda path: path.is_file(), harness.store.directory.rglob("*")):
        assert not any(text in path.read_bytes() for text in (b"PHANTOM-1", b"Phantom^One")), path
    assert harness.get_result(study) == result
    assert all(item.path.exists() for item in result.objects)
    assert set(harness.receive_instances(*relabel_study(study, **OTHER_PATIENT))) == {"stored"}


@pytest.mark.parametrize(
    ("birth_date", "expected_id"), [("19600203", "B"), ("", "PHANTOM-1")], ids=["other", "empty"]
)
def test_replay_checks_birth_date_of_unforced_merge(
    harness, visits, run_command, tmp_path, birth_date, expected_id
):
    harness.receive_instances(visits[0].paths[0])
    record_grade(harness.store, "B", None)
    merge_stored_patients(harness.store, "B", "PHANTOM-1", None, "tester", False)
    datasets = relabel_study(visits[1], **OTHER_PATIENT | {"PatientBirthDate": birth_date})
    (archive := tmp_path / "archive").mkdir()
    for index, dataset in enumerate(datasets):
        dataset.save_as(archive / str(index))
    run_command("replay", archive, "--out", tmp_path / "out")
    harness.receive_and_process(*datasets)
    live_report = read_current_sr(harness, visits[1])
    assert live_report.PatientID == expected_id
    for path in (tmp_path / "out" / visits[1].study_uid).glob("*.dcm"):
        header = pydicom.dcmread(path)
        assert all(header[keyword] == live_report[keyword] for keyword in OTHER_PATIENT)
    assert f"{visits[1].study_uid},{expected_id}," in (tmp_path / "out/studies.csv").read_text()


def test_replay_refuses_merge_if_only_retrieved_files_have_birth_date(
    harness, visits, run_command, tmp_path, monkeypatch
):
    harness.receive_instances(visits[0].paths[0])
    record_grade(harness.store, "B", None)
    merge_stored_patients(harness.store, "B", "PHANTOM-1", None, "tester", False)
    relabel_study(visits[1], **OTHER_PATIENT)[0].save_as(tmp_path / "image.dcm")
    # As for a remote study, whose files are unavailable during discovery.
    monkeypatch.setattr("node.batch.patient_data.read_birth_date", lambda _: None)
    run_command("replay", tmp_path / "image.dcm", "--out", tmp_path / "out", expected_status=1)
    assert "another birth date" in (tmp_path / "out/studies.csv").read_text()
    assert not list((tmp_path / "out").rglob("*.dcm"))


@pytest.mark.parametrize("has_issuer_in_files", [True, False])
@pytest.mark.parametrize("selected_issuer", ["SOUTH", "NORTH"])
def test_erasure_distinguishes_issuers_of_one_id(
    harness, study, has_issuer_in_files, selected_issuer
):
    for dataset in relabel_study(study, IssuerOfPatientID="NORTH" if has_issuer_in_files else ""):
        # The sender's default issuer applies to a file without one.
        harness.ingestor.ingest_instance(replace(harness.build_instance(dataset), issuer="NORTH"))
    harness.run_until_idle()
    send_conflicting_instance(harness, study, IssuerOfPatientID="SOUTH", PatientName="Other^Olga")
    resolve_conflict(harness.store, study.study_uid, "PHANTOM-1", selected_issuer, "tester")
    harness.run_until_idle()
    harness.mark_all_delivered()
    is_moved, result = selected_issuer == "SOUTH", harness.get_result(study)
    with pytest.raises(StoreError, match="--issuer"):
        erase_patient(harness.store, "PHANTOM-1", None, "tester")
    erase_patient(harness.store, "PHANTOM-1", "NORTH" if is_moved else "SOUTH", "tester")
    erased_texts = (b"NORTH", b"Phantom^One") if is_moved else (b"SOUTH", b"Other^Olga")
    for path in filter(lambda path: path.is_file(), harness.store.directory.rglob("*")):
        assert not any(text in path.read_bytes() for text in erased_texts), path
    assert harness.get_result(study) == result
    assert all(item.path.exists() for item in result.objects)
    assert len(harness.list_files()) == (0 if is_moved else len(study.paths))
    assert list_ris_messages(harness, study)[-1] == ("PHANTOM-1", "P")
