"""Selection of the objects and HL7 messages that a new version adds to the outbox."""

import json
from datetime import date
from itertools import groupby

from node.config.loader import Config
from node.hl7.oru_builder import build_oru, build_oru_retraction, should_send_oru
from node.network.clients import create_instance_destinations
from node.store import alerts, outbox
from node.store.database import Store
from node.store.instances import is_study_retracted
from node.store.patients import get_surviving_id
from node.store.results import StoredResult
from node.workflow.admission import is_other_patient
from pipelines.dicom.study_keys import PatientKey
from pipelines.findings import Findings

WRONG_PATIENT_REASON = "Withdrawn: this study belongs to another patient."


def enqueue_result_objects(store: Store, config: Config, result: StoredResult) -> None:
    study_uid, destinations = (
        result.findings.study_uid,
        create_instance_destinations(config).values(),
    )
    # A rejection note follows the objects that replace those it names.
    objects = sorted(result.objects, key=lambda result_object: result_object.kind == "rejection")
    for (kind, _), series in groupby(
        objects, lambda result_object: (result_object.kind, result_object.series_uid)
    ):
        paths = [result_object.path for result_object in series]
        # Retention deletes a subtraction series together with the images.
        if not all(path.exists() for path in paths):
            continue
        payload = json.dumps([store.to_relative_path(path) for path in paths])
        for destination in destinations:
            if kind in destination.objects:
                outbox.enqueue_delivery(
                    store, study_uid, destination.name, result.version, kind, payload
                )


def enqueue_oru_messages(store: Store, config: Config, result: StoredResult) -> None:
    findings, study_uid, sender = result.findings, result.findings.study_uid, config.node.ae_title
    is_retracted = is_study_retracted(store, study_uid)
    for ris in config.ris:
        last_sent, was_high = alerts.get_last_alert(store, study_uid, ris.name)
        is_due = should_send_oru(findings, last_sent, config.triage, date.today())
        previous_message = _get_last_message(store, study_uid, ris.name) if last_sent else ""
        messages = []
        if last_sent and (is_retracted or _is_other_patient(store, last_sent, findings)):
            reason = findings.reason if is_retracted else WRONG_PATIENT_REASON
            messages.append(build_oru_retraction(last_sent, ris, reason, sender, previous_message))
            alerts.delete_alert(store, study_uid, ris.name)
            previous_message, was_high = "", False
        if is_due and not is_retracted:
            messages.append(
                build_oru(
                    findings,
                    ris,
                    version=result.version,
                    previous_message=previous_message,
                    was_high=was_high,
                    sender=sender,
                )
            )
            alerts.save_alert(store, ris.name, findings, was_high or findings.priority == "high")
        for message in messages:
            outbox.enqueue_delivery(store, study_uid, ris.name, result.version, "hl7", message)


def _get_last_message(store: Store, study_uid: str, destination: str) -> str:
    rows = reversed(outbox.list_deliveries(store, study_uid))
    return next(
        (row.payload for row in rows if row.destination == destination and row.kind == "hl7"), ""
    )


def _is_other_patient(store: Store, last_sent: Findings, findings: Findings) -> bool:
    """Return whether the study has moved to another patient, rather than through a merge."""
    previous = last_sent.identity
    surviving_id = PatientKey(*get_surviving_id(store, previous.patient_id, previous.issuer))
    return all(is_other_patient(findings.identity, other) for other in (previous, surviving_id))
