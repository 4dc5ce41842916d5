"""Pathology messages sent to a `prognode serve` process, and their effect on its results."""

from datetime import date, timedelta

import pytest

from node.store.clinical import get_clinical_values
from tests.support.harness import write_small_study
from tests.support.hl7_messages import (
    ER,
    HER2_IHC,
    HER2_ISH,
    KI67,
    NODES,
    PR,
    build_message,
    build_obx,
    send_message,
)
from tests.support.node_process import start_node

BASELINE_DATE = date.today() - timedelta(days=120)
RECEPTORS = {ER: "Positive", PR: "Positive"}
SYNOPTIC_ANSWERS = [
    (HER2_ISH, "Negative (not amplified)", 0),
    (HER2_ISH, "Positive (amplified)", 1),
    (HER2_ISH, "Equivocal", "equivocal"),
    (PR, "Positive (greater than 10% of cells demonstrate nuclear positivity)", 1),
    (PR, "Low Positive (1-10% of cells with nuclear positivity)", 1),
    (PR, "Cannot be determined", "unknown"),
    ("44648-4", "Grade 2 (scores of 6 or 7)", 2),
    ("21906-3", "cN1(f)", 1),
    ("21906-3", "cN0(sn)", 0),
    ("21905-5", "cT2(m)", 2),
    ("21905-5", "cTis (DCIS)", 0),
]


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    codes = [{"code": "START", "variable": "treatment_start"}]
    with start_node(tmp_path_factory.mktemp("node"), clinical={"codes": codes}) as node:
        yield node


def send_report(node, patient, answers, status="F", **options):
    defaults = {
        "birth_date": "",
        "specimen": "&Core biopsy^^^&Left breast",
        "sample_time": f"{BASELINE_DATE - timedelta(days=10):%Y%m%d}",
    }
    segments = (build_obx(code, text, status=status) for code, text in answers.items())
    message = build_message(*segments, patient=patient, status=status, **defaults | options)
    ack = send_message(node.hl7_port, message)
    node.wait_until_idle()
    return ack


def send_study(node, directory, radius=14, **visit):
    study = write_small_study(directory, radius, **{"study_date": BASELINE_DATE} | visit)
    node.send_files(study.paths)
    node.wait_until_idle()
    return study


def get_stored_values(node, patient_id):
    with node.open_store() as store:
        return [value.value for value in get_clinical_values(store, patient_id)]


def get_pcr_probability(node, study):
    predictions = node.get_result(study.study_uid).findings.predictions
    return next((p.probability for p in predictions if p.model.startswith("breast-pcr")), None)


def test_synoptic_answers_are_stored(node):
    for index, (code, text, expected) in enumerate(SYNOPTIC_ANSWERS):
        ack = send_report(node, f"S{index}", {ER: "Positive", code: text})
        assert str(ack.segment("MSA")) == "MSA|AA|1", text
        assert get_stored_values(node, f"S{index}") == [1, expected], text


def test_unreadable_observation_is_reported(node):
    ack = send_report(node, "U1", {ER: "Positive", KI67: "see Doe"})
    assert (ack["MSA.1"], ack["ERR.2.1.2"], ack["ERR.4"]) == ("AA", "2", "W")
    assert ack["MSA.3"] == ack["ERR.8"] == "OBX 2, Ki-67: expected a percentage."
    assert get_stored_values(node, "U1") == [1, "unknown"]
    assert node.read_log_events("observations not read") and "Doe" not in node.log_path.read_text()
    assert send_report(node, "U2", {KI67: "high"})["MSA.1"] == "AE"
    assert get_stored_values(node, "U2") == []


def test_her2_corrections_reach_the_record_number(node, tmp_path):
    study = send_study(node, tmp_path, patient_id="00123", issuer="NORTH")
    patient = "999-99-9999^^^SSA^SS~00123^^^NORTH^PT"
    send_report(node, patient, RECEPTORS | {HER2_IHC: "Positive (Score 3+)"})
    positive_probability = get_pcr_probability(node, study)
    assert positive_probability and not get_stored_values(node, "999-99-9999")

    patient = "E77^^^REGION^EPI~00123^^^NORTH^MRN"
    correction = {HER2_IHC: "Equivocal (Score 2+)", HER2_ISH: "Negative (not amplified)"}
    send_report(node, patient, RECEPTORS | correction, "C", report_time="20240111")
    assert get_pcr_probability(node, study) < positive_probability - 0.1

    correction = dict.fromkeys((HER2_IHC, HER2_ISH), "Cannot be determined")
    send_report(node, patient, correction, "C", report_time="20240112")
    assert get_pcr_probability(node, study) is None


def test_node_biopsy_changes_no_result(node, tmp_path):
    treatment_start = f"{BASELINE_DATE + timedelta(days=5)}"
    send_report(node, "N1", RECEPTORS | {HER2_IHC: "Negative", "START": treatment_start})
    baseline = send_study(node, tmp_path / "baseline", patient_id="N1")
    follow_up = send_study(node, tmp_path / "later", 7, patient_id="N1", study_date=date.today())
    results = [node.get_result(study.study_uid) for study in (baseline, follow_up)]
    assert results[1].findings.comparison.category == "partial-response"

    specimen = "&Core needle biopsy^^^&Left axillary lymph node"
    ack = send_report(node, "N1", {NODES: "1"}, specimen=specimen, order_number="S2")
    assert ack["MSA.1"] == "AA"
    assert [node.get_result(study.study_uid) for study in (baseline, follow_up)] == results
