"""Building of the HL7 v2.5.1 ORU message that reports a study's priority to a RIS."""

import secrets
import zlib
from datetime import date
from typing import NamedTuple

from node.config.network import RisSettings
from node.config.settings import TriageSettings
from node.hl7.builder import (
    ENCODING_CHARACTERS,
    build_segment,
    escape_text,
    format_current_time,
    format_hl7_date,
)
from node.hl7.parser import Hl7Message
from node.text import (
    PRIORITY_LABELS,
    format_conclusion,
    format_headline,
    format_prediction_caveats,
    format_prediction_outcome,
    format_prediction_title,
)
from pipelines.findings import RESEARCH_NOTICE, Findings, StudyIdentity

# The highest HL7 priority, so requesting it never lowers an order's priority.
STAT_PRIORITY = "S"
# F and C both mean final, and no physician has verified the result.
PRELIMINARY_STATUS = "P"
# OBR-25 "no results available", and OBX-11 "post original as wrong".
CANCELLED_STATUS, WRONG_STATUS = "X", "W"
WITHDRAWN_TEXT = "No longer applies."


class _Observation(NamedTuple):
    # A RIS matches an update to the earlier result by `code` and `sub_id`.
    code: str
    sub_id: str
    value: str
    value_type: str = "TX"


_VERSION_OBSERVATION = _Observation("VERSION^Result version^99PROGNODE", "7", "", "NM")


def should_send_oru(
    findings: Findings, last_sent: Findings | None, settings: TriageSettings, today: date
) -> bool:
    """Return whether the content is new and the study is at most `settings.alert_days` old.

    A message that named another patient ID is corrected at any age.
    """
    if last_sent is not None:
        if last_sent.identity.patient_id != findings.identity.patient_id:
            return True
        if _get_content_key(findings) == _get_content_key(last_sent):
            return False
    study_date = findings.identity.study_date
    return study_date is None or (today - study_date).days <= settings.alert_days


def build_oru(
    findings: Findings,
    ris: RisSettings,
    *,
    version: int = 1,
    previous_message: str = "",
    was_high: bool = False,
    sender: str = "PROGNODE",
) -> str:
    """Build the message. With `was_high`, it keeps high priority and adds a note.

    Observations that only `previous_message` has are overwritten with `WITHDRAWN_TEXT`.
    """
    identity, now = findings.identity, format_current_time()
    is_high = was_high or findings.priority == "high"
    observations = _build_observations(findings, was_high)
    observations += _list_other_observations(previous_message, observations)
    observations.append(_VERSION_OBSERVATION._replace(value=str(version)))
    obr_fields = _build_obr_fields(identity, now) | {25: PRELIMINARY_STATUS}
    if is_high:
        obr_fields |= {5: STAT_PRIORITY, 27: f"^^^^^{STAT_PRIORITY}"}
    segments = [
        _build_msh_segment(ris, sender, now),
        _build_pid_segment(identity),
        build_segment("OBR", obr_fields),
    ]
    if is_high:
        segments.append(build_segment("TQ1", {1: "1", 9: f"{STAT_PRIORITY}^Stat^HL70485"}))
    for set_id, (code, sub_id, value, value_type) in enumerate(observations, start=1):
        abnormal_flag = "A" if is_high and set_id == 1 else ""
        fields = {1: str(set_id), 2: value_type, 3: code, 4: sub_id, 5: escape_text(value)}
        segments.append(build_segment("OBX", fields | {8: abnormal_flag, 11: PRELIMINARY_STATUS}))
    return "\r".join(segments) + "\r"


def build_oru_retraction(
    last_sent: Findings, ris: RisSettings, reason: str, sender: str, previous_message: str
) -> str:
    """Build the message that voids `previous_message`, for the patient that `last_sent` names."""
    identity, now = last_sent.identity, format_current_time()
    obr_fields = _build_obr_fields(identity, now) | {25: CANCELLED_STATUS}
    segments = [
        _build_msh_segment(ris, sender, now),
        _build_pid_segment(identity),
        build_segment("OBR", obr_fields),
    ]
    observations = _build_observations(last_sent)
    observations += _list_other_observations(previous_message, observations)
    for set_id, (code, sub_id, value, value_type) in enumerate(observations, start=1):
        text = value if value == last_sent.study_uid else reason
        fields = {1: str(set_id), 2: value_type, 3: code, 4: sub_id, 5: escape_text(text)}
        segments.append(build_segment("OBX", fields | {11: WRONG_STATUS}))
    return "\r".join(segments) + "\r"


def is_oru_retraction(message: str) -> bool:
    orders = Hl7Message(message).get_segments("OBR")
    return any(order.get_string(25) == CANCELLED_STATUS for order in orders)


def _list_other_observations(message: str, current: list[_Observation]) -> list[_Observation]:
    """Return, as withdrawn, the observations of `message` that are not in `current`.

    That includes those that `message` withdrew, since it is dropped if it is still undelivered.
    """
    current_keys = {observation[:2] for observation in (*current, _VERSION_OBSERVATION)}
    keys = [
        ("^".join(segment.get_components(3)), segment.get_string(4))
        for segment in (Hl7Message(message).get_segments("OBX") if message else ())
    ]
    return [_Observation(*key, WITHDRAWN_TEXT) for key in keys if key not in current_keys]


def _build_obr_fields(identity: StudyIdentity, now: str) -> dict[int, str]:
    accession = escape_text(identity.accession_number)
    fields = {1: "1", 3: accession, 4: "TRIAGE^Prognode triage^99PROGNODE", 18: accession}
    return fields | {7: format_hl7_date(identity.study_date), 22: now, 24: "NMR"}


def _get_content_key(findings: Findings) -> tuple[object, ...]:
    identity = findings.identity
    return _build_pid_segment(identity), identity.accession_number, _build_observations(findings)


def _build_observations(findings: Findings, was_high: bool = False) -> list[_Observation]:
    priority = "high" if was_high else findings.priority or ""
    texts = []
    if was_high and findings.priority != "high":
        note = (
            "An earlier result was high priority, and that request stands. "
            f"The current result: {PRIORITY_LABELS[findings.priority].lower()}."
        )
        texts.append(("NOTE^Note", "8", note))
    texts.append(("REASON^Reason", "2", format_conclusion(findings)))
    texts.append(("FINDINGS^Findings", "3", format_headline(findings)))
    if findings.comparison:
        texts.append(("CHANGE^Change since baseline", "4", findings.comparison.summary))
    for prediction in findings.predictions:
        if prediction.probability is not None:
            lesion = f", lesion {prediction.lesion}" if prediction.lesion else ""
            outcome = f"{format_prediction_outcome(prediction)} ({prediction.model}{lesion})"
            # OBX-4 holds 20 characters, which a model name can exceed.
            sub_id = f"{zlib.crc32(prediction.model.encode())}.{prediction.lesion or 0}"
            text = f"{format_prediction_title(prediction)}: {outcome}"
            if caveats := format_prediction_caveats(prediction):
                text += f". {' '.join(caveats)}"
            texts.append(("PREDICTION^Prediction", sub_id, text))
    texts.append(("NOTICE^Notice", "5", RESEARCH_NOTICE))
    return [
        _Observation("PRIORITY^Priority^99PROGNODE", "1", priority, "ST"),
        *(_Observation(f"{code}^99PROGNODE", sub_id, text) for code, sub_id, text in texts),
        _Observation("110180^Study Instance UID^DCM", "6", findings.study_uid, "ST"),
    ]


def _build_msh_segment(ris: RisSettings, sender: str, now: str) -> str:
    fields = {
        2: ENCODING_CHARACTERS,
        3: escape_text(sender),
        4: _escape_components(ris.sending_facility),
        5: _escape_components(ris.receiving_application) or escape_text(ris.name),
        6: _escape_components(ris.receiving_facility),
        7: now,
        9: "ORU^R01^ORU_R01",
        10: secrets.token_hex(10),
        11: ris.processing_id,
        12: "2.5.1",
        18: "UNICODE UTF-8",
    }
    return build_segment("MSH", fields)


def _escape_components(field: str) -> str:
    return "^".join(map(escape_text, field.split("^")))


def _build_pid_segment(identity: StudyIdentity) -> str:
    name_groups = identity.patient_name.split("=")
    family, given, middle, prefix, suffix, *_ = [
        *next(filter(None, name_groups), "").split("^"),
        *[""] * 4,
    ]
    # HL7 orders the suffix before the prefix; DICOM does the reverse.
    name = "^".join(map(escape_text, (family, given, middle, suffix, prefix))).rstrip("^")
    patient_id = (
        identity.patient_id
        and f"{escape_text(identity.patient_id)}^^^{escape_text(identity.issuer)}^MR"
    )
    fields = {
        1: "1",
        3: patient_id,
        5: name,
        7: format_hl7_date(identity.birth_date),
        8: escape_text(identity.sex),
    }
    return build_segment("PID", fields)
