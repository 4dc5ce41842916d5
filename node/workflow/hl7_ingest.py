"""Dispatch of received HL7 messages to the handler for their type."""

from collections.abc import Callable, Sequence

import structlog
from hl7.ack import AckError

from node.clinical.values import UNKNOWN
from node.config.loader import Config
from node.hl7.acknowledgement import MAX_ACK_WARNINGS
from node.hl7.adt_parser import parse_adt_merges
from node.hl7.oru_parser import parse_oru
from node.hl7.parser import Hl7Error, Hl7Message
from node.store.audit import record_audit_event
from node.store.database import open_store
from node.store.patients import PatientCorrection
from node.workflow.commands import record_clinical_values
from node.workflow.merges import merge_patients

log = structlog.get_logger()

# Takes the message and the sender's patient ID issuer. Returns the warnings for the ACK.
MessageHandler = Callable[[Config, Hl7Message, str], Sequence[AckError]]


def ingest_hl7_message(config: Config, text: str, default_issuer: str) -> Sequence[AckError]:
    """Apply the message `text`, or raise `PrognodeError` and change nothing."""
    message = Hl7Message(text, config.hl7.encoding)
    code, event = (message.header.get_string(9, component).upper() for component in (1, 2))
    if not (handler := _HANDLERS.get(f"{code}^{event}") or _HANDLERS.get(code)):
        raise Hl7Error(f"MSH-9: only {' and '.join(_HANDLERS)} messages are accepted.")
    if message.header.get_string(11).upper() in ("T", "D"):
        raise Hl7Error("MSH-11: training and debugging messages are not stored; send P.")
    return handler(config, message, default_issuer)


def _ingest_oru(config: Config, message: Hl7Message, default_issuer: str) -> Sequence[AckError]:
    values, warnings = parse_oru(message, config.clinical, default_issuer)
    if warnings and all(
        value.value == UNKNOWN and value.status in ("preliminary", "final") for value in values
    ):
        raise Hl7Error(warnings[0].text)
    if values:
        with open_store(config.node.data_dir) as store, store.atomic():
            record_clinical_values(store, values, "hl7")
            if warnings:
                causes = " ".join(warning.text for warning in warnings[:MAX_ACK_WARNINGS])
                detail = f"message {message.header.get_string(10)[:200]}: {causes}"
                record_audit_event(store, "hl7", "clinical values not read", detail=detail)
                log.warning("observations not read", causes=causes)
    return warnings


def _ingest_merge(config: Config, message: Hl7Message, default_issuer: str) -> Sequence[AckError]:
    merges = parse_adt_merges(message, config.clinical, default_issuer)
    with open_store(config.node.data_dir) as store, store.atomic():
        for retired, surviving, patient_name, birth_date, sex in merges:
            patient = PatientCorrection(
                patient_id=surviving.patient_id,
                issuer=surviving.issuer,
                patient_name=patient_name,
                birth_date=str(birth_date or ""),
                sex=sex,
            )
            # The message has no authority over data that matches only through a missing issuer.
            merge_patients(store, retired, patient.drop_empty_attributes(), "hl7", [retired.issuer])
    return ()


# Keyed by MSH-9: a message code, or a message code and trigger event.
_HANDLERS: dict[str, MessageHandler] = {"ORU": _ingest_oru, "ADT^A40": _ingest_merge}
