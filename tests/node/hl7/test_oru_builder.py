import hl7
from hypothesis import given
from hypothesis import strategies as st

from node.config.network import RisSettings
from node.config.settings import TriageSettings
from node.hl7.oru_builder import WITHDRAWN_TEXT, build_oru, should_send_oru
from tests.support.scoring_builders import (
    build_lesion,
    build_study,
    build_values,
    run_scoring,
    to_date,
)

RIS = RisSettings(name="ris", host="127.0.0.1", port=2575)


def build_scored_findings(*lesions, values=(), **identity):
    return run_scoring(build_study(*lesions, **identity), values).findings


def get_observations(message):
    return {str(obx[3][0][0]): message.unescape(str(obx[5])) for obx in message.segments("OBX")}


def test_high_priority_requests_stat():
    findings = build_scored_findings(
        build_lesion(), issuer="NORTH", accession_number="ACC1", patient_name="Doe^J^^Dr"
    )
    message = hl7.parse(build_oru(findings, RIS))
    fields = {
        "MSH.F5": "ris",
        "MSH.F9": "ORU",
        "MSH.F12": "2.5.1",
        "MSH.F18": "UNICODE UTF-8",
        "PID.F3": "P",
        "PID.F3.R1.C4": "NORTH",
        "PID.F5.R1.C5": "Dr",
        "OBR.F3": "ACC1",
        "OBR.F7": "20240101",
        "OBR.F25": "P",
        "OBR.F27.R1.C6": "S",
        "TQ1.F9": "S",
    }
    assert {key: message[key] for key in fields} == fields
    obx_values = get_observations(message)
    assert (obx_values["PRIORITY"], obx_values["REASON"]) == ("high", findings.reason)
    assert obx_values["110180"] == findings.study_uid and "research use" in obx_values["NOTICE"]


def test_routine_priority_omits_priority_fields():
    text = build_oru(build_scored_findings(), RIS)
    assert hl7.parse(text)["OBR.F5"] == hl7.parse(text)["OBR.F27"] == "" and "TQ1" not in text
    assert get_observations(hl7.parse(text))["PRIORITY"] == "routine"


def test_update_stays_preliminary_and_never_lowers_priority():
    message = hl7.parse(build_oru(build_scored_findings(), RIS, version=2, was_high=True))
    obx_values = get_observations(message)
    assert (message["OBR.F25"], message["OBX.F11"], message["TQ1.F9"]) == ("P", "P", "S")
    assert (obx_values["PRIORITY"], obx_values["VERSION"]) == ("high", "2")
    assert obx_values["NOTE"].endswith("The current result: routine.")


def test_oru_is_sent_when_recent_or_changed():
    settings, analysis = TriageSettings(), build_study(build_lesion())
    first_findings = run_scoring(analysis).findings
    assert should_send_oru(first_findings, None, settings, to_date(14))
    assert not should_send_oru(first_findings, None, settings, to_date(15))
    assert should_send_oru(
        build_scored_findings(build_lesion(), day=None), None, settings, to_date(500)
    )
    assert not should_send_oru(
        first_findings.model_copy(update={"notes": ("A note.",)}),
        first_findings,
        settings,
        to_date(1),
    )
    updated_findings = run_scoring(analysis, build_values(hr=1, her2=0)).findings
    assert should_send_oru(updated_findings, first_findings, settings, to_date(14))
    assert not should_send_oru(updated_findings, first_findings, settings, to_date(15))
    reassigned_findings = build_scored_findings(build_lesion(), patient_id="OTHER")
    assert should_send_oru(reassigned_findings, first_findings, settings, to_date(500))


def test_header_fields_come_from_settings():
    ris = RIS.model_copy(
        update={
            "sending_facility": "NGH^1.2.3^ISO",
            "receiving_application": "RAD|1",
            "receiving_facility": "SOUTH",
            "processing_id": "T",
        }
    )
    header = hl7.parse(build_oru(build_scored_findings(), ris)).segment("MSH")
    fields = [str(header[number]) for number in (4, 5, 6, 11)]
    assert fields == ["NGH^1.2.3^ISO", "RAD\\F\\1", "SOUTH", "T"]


def test_update_overwrites_every_previous_observation():
    def get_values_by_key(findings, **options):
        segments = hl7.parse(build_oru(findings, RIS, **options)).segments("OBX")
        values = {(str(obx[3][0][0]), str(obx[4])): str(obx[5]) for obx in segments}
        assert len(values) == len(segments) and max(len(key[1]) for key in values) <= 20
        return values

    findings = build_scored_findings(build_lesion(), values=build_values(hr=1, her2=0))
    first = get_values_by_key(findings)
    update = get_values_by_key(
        build_scored_findings(), previous_message=build_oru(findings, RIS), was_high=True
    )
    assert update.keys() == first.keys() | {("NOTE", "8")}
    assert {text for key, text in update.items() if key[0] == "PREDICTION"} == {WITHDRAWN_TEXT}


@given(st.text("|^~\\&\r\n\x0b\x1cOBX é山", min_size=1, max_size=12))
def test_delimiters_in_patient_fields_are_escaped(text):
    reference_message = build_oru(build_scored_findings(build_lesion()), RIS)
    injected_findings = build_scored_findings(
        build_lesion(), patient_id=text, issuer=text, accession_number=text, patient_name=text
    )
    actual_message = build_oru(injected_findings, RIS)
    assert [(line[:3], line.count("|")) for line in actual_message.splitlines()] == [
        (line[:3], line.count("|")) for line in reference_message.splitlines()
    ]
    expected = "".join(" " if character < " " else character for character in text)
    message = hl7.parse(actual_message)
    assert message["PID.F3"] == message["PID.F3.R1.C4"] == message["OBR.F18"] == expected
