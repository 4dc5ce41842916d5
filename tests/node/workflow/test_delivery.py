"""Delivery to DICOM and HL7 servers that fail or do not respond."""

import contextlib
import json
import threading

import pydicom
import pytest
from pydicom import uid

from node.clinical.values import parse_manual_entry
from node.network.clients import create_destinations
from node.network.dimse.scp import StorageScp
from node.network.mllp import MllpServer
from node.network.sop_classes import RESULT_SOP_CLASSES
from node.results.objects import ResultObject
from node.scheduler.polling import Scheduler
from node.store import instances, outbox, results
from node.store.status import read_status
from node.workflow.commands import abandon_deliveries, record_clinical_values, resend_results
from node.workflow.delivery import MAX_REJECTION_NOTE_ATTEMPTS, attempt_next_delivery, drain_outbox
from pipelines.findings import Findings, StudyIdentity
from tests.support.environment import find_free_port, wait_until
from tests.support.harness import PACS_SETTINGS, RIS_SETTINGS
from tests.support.network import (
    make_config,
    make_dataset,
    run_mock_scp,
    run_mock_tcp_server,
    save_datasets,
)

SR_CLASS_UID, SEG_CLASS_UID = uid.Comprehensive3DSRStorage, uid.SegmentationStorage


def enqueue_test_object(
    harness, study_uid, sop_class=SR_CLASS_UID, destination="pacs", priority="routine"
):
    dataset = make_dataset(sop_class, StudyInstanceUID=study_uid)
    (path,) = save_datasets(harness.store.directory / "results", dataset)
    if not harness.store.table("studies").count_where("study_uid = ?", [study_uid]):
        instances.add_study(harness.store, study_uid, "live")
    kind = "sr" if sop_class == SR_CLASS_UID else "seg"
    uids = {"sop_class_uid": sop_class, "sop_instance_uid": dataset.SOPInstanceUID}
    result_object = ResultObject(kind=kind, path=path, series_uid=dataset.SeriesInstanceUID, **uids)
    findings = Findings(
        study_uid=study_uid, pipeline=None, priority=priority, identity=StudyIdentity()
    )
    results.save_result(harness.store, results.StoredResult(findings, 1, "", [result_object]))
    outbox.enqueue_delivery(
        harness.store,
        study_uid,
        destination,
        1,
        kind,
        json.dumps([harness.store.to_relative_path(path)]),
    )
    return pydicom.dcmread(path)


def attempt_all_deliveries(harness):
    for destination in create_destinations(harness.config):
        while attempt_next_delivery(harness.config, destination, harness.metrics, harness.store):
            pass


class RecordingStoreHandler:
    def __init__(self, status=0):
        self.status, self.stored = status, []

    def __call__(self, event):
        if not self.status:
            self.stored.append(event.dataset)
        return self.status


def test_connection_failure_retries_with_backoff(harness_factory):
    harness = harness_factory(
        peers=[PACS_SETTINGS | {"port": find_free_port()}], node={"retry_seconds": 100}
    )
    enqueue_test_object(harness, "1.1")
    attempts = []
    for _ in range(4):
        attempt_all_deliveries(harness)
        attempts.append(outbox.list_deliveries(harness.store, "1.1")[0].attempts)
        harness.advance_time(100)
    assert attempts == [1, 2, 2, 3]
    (queue,) = read_status(harness.store).outbox
    assert (queue.destination, queue.pending) == ("pacs", 1)
    assert "cannot connect" in queue.error
    assert "1 deliveries are still in the outbox" in drain_outbox(harness.config, 0)[0]
    assert abandon_deliveries(harness.store, "pacs", "tester") == 1
    assert read_status(harness.store).outbox == []


def test_failure_status_is_retried_and_resend_is_identical(harness_factory):
    store_handler = RecordingStoreHandler(status=0xA700)
    with run_mock_scp([SR_CLASS_UID], EVT_C_STORE=store_handler) as port:
        harness = harness_factory(peers=[PACS_SETTINGS | {"port": port}])
        report = enqueue_test_object(harness, "1.1")
        attempt_all_deliveries(harness)
        (row,) = outbox.list_deliveries(harness.store, "1.1")
        assert row.state == "pending"
        assert "A700" in row.error
        store_handler.status = 0
        harness.advance_time(300)
        attempt_all_deliveries(harness)
        resend_results(harness.store, harness.config, "1.1", "tester")
        assert drain_outbox(harness.config, 60) == []
    assert store_handler.stored == [report, report]


def test_rejected_sop_class_does_not_block_outbox(harness_factory):
    store_handler = RecordingStoreHandler()
    with run_mock_scp([SR_CLASS_UID], EVT_C_STORE=store_handler) as port:
        harness = harness_factory(peers=[PACS_SETTINGS | {"port": port}])
        enqueue_test_object(harness, "1.1", SEG_CLASS_UID)
        reports = [enqueue_test_object(harness, "1.1"), enqueue_test_object(harness, "1.2")]
        attempt_all_deliveries(harness)
    assert store_handler.stored == reports
    assert [row.state for row in outbox.list_deliveries(harness.store, "1.1")] == [
        "pending",
        "delivered",
    ]


def test_unresponsive_destination_does_not_block_others(harness_factory, monkeypatch):
    monkeypatch.setattr(Scheduler, "_add_worker", lambda *_: None)
    monkeypatch.setattr("node.scheduler.polling.SHUTDOWN_TIMEOUT_SECONDS", 0)
    store_handler = RecordingStoreHandler()
    with (
        run_mock_tcp_server(None) as unresponsive_port,
        run_mock_scp([SR_CLASS_UID], EVT_C_STORE=store_handler) as port,
    ):
        peers = [
            PACS_SETTINGS | {"name": "silent", "port": unresponsive_port},
            PACS_SETTINGS | {"ae_title": "B", "port": port},
        ]
        harness = harness_factory(peers=peers, limits={"timeout_seconds": 500})
        enqueue_test_object(harness, "1.1", destination="silent")
        reports = [enqueue_test_object(harness, "1.1"), enqueue_test_object(harness, "1.2")]
        with Scheduler(
            harness.config, harness.metrics, StorageScp(harness.config, print)
        ) as scheduler:
            scheduler.start()
            wait_until(lambda: store_handler.stored == reports, "both studies' reports")
            blocked_delivery = outbox.list_deliveries(harness.store, "1.1")[0]
            assert (blocked_delivery.state, blocked_delivery.attempts) == ("pending", 0)


@pytest.fixture
def flaky_ris():
    received_ids, accept_event = [], threading.Event()

    def on_message(text, issuer):
        if not accept_event.is_set():
            accept_event.set()
            raise OSError
        received_ids.append(text.split("|")[9])

    with MllpServer(make_config(hl7={"port": 0}), on_message) as listener:
        yield listener.port, received_ids


def enqueue_test_message(harness, control_id, version, patient_id="P1", status="P"):
    message = f"MSH|^~\\&|||||20260101||ORU^R01|{control_id}|P|2.5.1\rPID|1||{patient_id}\r"
    message += f"OBR{'|' * 25}{status}\r"
    outbox.enqueue_delivery(harness.store, "1.1", "ris", version, "hl7", message)


@pytest.mark.parametrize(
    ("status", "patient_id", "expected_ids"),
    [("P", "P1", ["second"]), ("P", "P2", ["second"]), ("X", "P2", ["second", "first"])],
)
def test_failed_message_is_superseded_unless_it_retracts_another_patient(
    harness_factory, flaky_ris, status, patient_id, expected_ids
):
    port, received_ids = flaky_ris
    harness = harness_factory(ris=[RIS_SETTINGS | {"port": port}], node={"retry_seconds": 100})
    instances.add_study(harness.store, "1.1", "live")
    enqueue_test_message(harness, "first", 1, status=status)
    attempt_all_deliveries(harness)
    enqueue_test_message(harness, "second", 2, patient_id)
    attempt_all_deliveries(harness)
    assert received_ids == ["second"]
    harness.advance_time(100)
    attempt_all_deliveries(harness)
    assert received_ids == expected_ids


@pytest.mark.parametrize(("is_pacs_up", "expected_state"), [(True, "dropped"), (False, "pending")])
def test_refused_rejection_note_is_abandoned(harness_factory, is_pacs_up, expected_state):
    sop_class = RESULT_SOP_CLASSES["rejection"]
    with run_mock_scp([sop_class], EVT_C_STORE=lambda event: 0xA772) as port:
        harness = harness_factory(
            **{"peers": [PACS_SETTINGS | {"port": port}]} if is_pacs_up else {}
        )
        enqueue_test_object(harness, "1.1", sop_class)
        harness.store.execute("UPDATE outbox SET kind = 'rejection'")
        for _ in range(MAX_REJECTION_NOTE_ATTEMPTS):
            attempt_all_deliveries(harness)
            harness.advance_time(3600)
    (delivery,) = outbox.list_deliveries(harness.store, "1.1")
    assert (delivery.state, delivery.attempts) == (expected_state, MAX_REJECTION_NOTE_ATTEMPTS)


def test_retry_sends_only_missing_instances(harness_factory):
    stored_uids = []

    def store_two_per_association(event):
        if len(stored_uids) == 2 * len(aborted_associations) + 2:
            aborted_associations.append(event.assoc)
            event.assoc.abort()
        else:
            stored_uids.append(event.request.AffectedSOPInstanceUID)
        return 0

    aborted_associations, images = [], [make_dataset() for _ in range(7)]
    with run_mock_scp([uid.MRImageStorage], EVT_C_STORE=store_two_per_association) as port:
        harness = harness_factory(
            peers=[PACS_SETTINGS | {"port": port}], node={"retry_seconds": 50}
        )
        instances.add_study(harness.store, "1.1", "live")
        paths = save_datasets(harness.store.directory / "results", *images)
        payload = json.dumps([harness.store.to_relative_path(path) for path in paths])
        outbox.enqueue_delivery(harness.store, "1.1", "pacs", 1, "subtraction", payload)
        for _ in range(4):
            attempt_all_deliveries(harness)
            harness.advance_time(50)
    assert stored_uids == [image.SOPInstanceUID for image in images]
    assert read_status(harness.store).outbox == []


@contextlib.contextmanager
def report_study(harness_factory, study, store_handler):
    """Yield a harness whose result for `study` is pending for a PACS with `store_handler`."""
    with run_mock_scp(RESULT_SOP_CLASSES.values(), EVT_C_STORE=store_handler) as port:
        harness = harness_factory(peers=[PACS_SETTINGS | {"port": port}])
        harness.receive_and_process(*study.paths)
        yield harness


def assert_stored_equals_current_result(harness, study, store_handler):
    stored_uids = {dataset.SOPInstanceUID for dataset in store_handler.stored}
    assert stored_uids == {item.sop_instance_uid for item in harness.get_result(study).objects}
    assert read_status(harness.store).outbox == []


@pytest.mark.parametrize("is_old_file_lost", [False, True])
def test_superseded_version_is_dropped_and_reused_series_is_sent(
    harness_factory, study, is_old_file_lost
):
    store_handler = RecordingStoreHandler(status=0xA700)
    with report_study(harness_factory, study, store_handler) as harness:
        attempt_all_deliveries(harness)
        first_result = harness.get_result(study)
        values = parse_manual_entry(first_result.findings.identity, "her2", "positive")
        record_clinical_values(harness.store, values, "tester")
        harness.run_until_idle()
        assert harness.get_result(study).version == 2
        if is_old_file_lost:
            first_result.objects[-1].path.unlink()
        store_handler.status = 0
        attempt_all_deliveries(harness)
        assert "SR" in [dataset.Modality for dataset in store_handler.stored]
        harness.advance_time(300)
        attempt_all_deliveries(harness)
        assert [row.version for row in harness.list_deliveries(study, "seg")] == [1]
        assert_stored_equals_current_result(harness, study, store_handler)


@pytest.mark.parametrize("kind", ["sr", "seg"])
def test_lost_file_of_current_result_is_replaced(harness_factory, study, kind):
    store_handler = RecordingStoreHandler(status=0xA700)
    with report_study(harness_factory, study, store_handler) as harness:
        (lost_object,) = [item for item in harness.get_result(study).objects if item.kind == kind]
        lost_object.path.unlink()
        attempt_all_deliveries(harness)
        harness.run_until_idle()
        store_handler.status = 0
        harness.advance_time(300)
        attempt_all_deliveries(harness)
        assert harness.get_result(study).version == 2
        assert_stored_equals_current_result(harness, study, store_handler)


def test_stat_and_high_priority_results_overtake_backlog(harness_factory):
    store_handler = RecordingStoreHandler(status=0xA700)
    with run_mock_scp([SR_CLASS_UID], EVT_C_STORE=store_handler) as port:
        harness = harness_factory(
            peers=[PACS_SETTINGS | {"port": port}], node={"retry_seconds": 50}
        )
        instances.add_study(harness.store, "1.1", "replay")
        instances.add_study(harness.store, "1.5", "live")
        harness.store.execute("UPDATE studies SET urgent = 1 WHERE study_uid = '1.5'")
        for index in range(1, 6):
            enqueue_test_object(
                harness, f"1.{index}", priority="high" if index in (1, 4) else "routine"
            )
        attempt_all_deliveries(harness)
        # After the outage, the retry of a routine study is the first that is due.
        harness.store.execute("UPDATE outbox SET due = 0 WHERE study_uid IN ('1.1', '1.2', '1.3')")
        store_handler.status = 0
        attempt_all_deliveries(harness)
    stored_uids = [dataset.StudyInstanceUID for dataset in store_handler.stored]
    assert stored_uids == ["1.2", "1.5", "1.4", "1.3", "1.1"]
