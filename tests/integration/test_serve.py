"""End-to-end tests of `prognode serve` with Orthanc and a RIS."""

import json
import signal
from datetime import date, timedelta
from types import SimpleNamespace

import hl7
import pydicom
import pytest
from hl7.client import MLLPClient

from node.network.mllp import MllpServer
from node.results.objects import ResultObject
from tests.support.dicom_validators import get_dciodvfy_errors, run_dsrdump, run_tid1500reader
from tests.support.harness import RIS_SETTINGS, write_small_study
from tests.support.network import (
    associate_with_node,
    encode_dataset,
    make_config,
    make_dataset,
    send_store_request,
)
from tests.support.node_process import start_node
from tests.support.orthanc import find_current_reports, start_orthanc

STOW_SETTINGS = {"name": "web", "send_results": True, "objects": ["sr"]}
TODAY = date.today()
DIAGNOSIS_DATE, TREATMENT_START_DATE = TODAY - timedelta(days=150), TODAY - timedelta(days=140)


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    directory, messages = tmp_path_factory.mktemp("site"), []

    def on_message(text, issuer):
        messages.append(hl7.parse(text))

    with (
        MllpServer(make_config(hl7={"port": 0}), on_message) as ris,
        start_orthanc(directory / "pacs") as orthanc,
        start_orthanc(directory / "web") as web,
        start_node(
            directory / "node",
            orthanc,
            pacs={"fetch_priors": "move"},
            ris=[RIS_SETTINGS | {"port": ris.port}],
            dicomweb=[STOW_SETTINGS | {"url": f"{web.url}/dicom-web"}],
            clinical={"codes": [{"code": "START", "variable": "treatment_start"}]},
            node={"log_level": "debug", "quiet_seconds": 2},
            limits={"instance_mb": 20, "hl7_message_kb": 64},
        ) as node,
    ):
        yield SimpleNamespace(node=node, orthanc=orthanc, web=web, hl7_messages=messages)


def forward_from_pacs(deployment, paths):
    deployment.orthanc.send_resources("prognode", deployment.orthanc.upload_files(paths))
    deployment.node.wait_until_idle()


def build_pathology_message(patient_id, *observations, name="Phantom^One", sample_date=TODAY):
    date_text = f"{sample_date:%Y%m%d}"
    segments = [
        f"MSH|^~\\&|LAB||||{date_text}||ORU^R01|1|P|2.5.1",
        f"PID|1||{patient_id}||{name}",
        f"OBR|1||R1|BX^Core biopsy, left breast|||{date_text}",
        *(f"OBX|1|ST|{code}||{value}||||||F" for code, value in observations),
    ]
    return "\r".join(segments) + "\r"


RECEPTOR_OBSERVATIONS = (("16112-5", "negative"), ("16113-3", "negative"), ("48676-1", "3+"))


def send_hl7_message(deployment, message):
    """Send `message` by MLLP, and return the acknowledgment code."""
    with MLLPClient("127.0.0.1", deployment.node.hl7_port) as client:
        acknowledgment = client.send_message(message).decode().strip("\x0b\x1c\r")
    return str(hl7.parse(acknowledgment).segment("MSA")[1])


def get_ris_messages(deployment, study):
    return [message for message in deployment.hl7_messages if study.study_uid in str(message)]


def get_probability(deployment, study, model):
    predictions = deployment.node.get_result(study.study_uid).findings.predictions
    return next(
        (prediction.probability for prediction in predictions if prediction.model == model), None
    )


def test_real_study_round_trip_returns_sr_and_seg(deployment, realdata, tmp_path):
    paths = sorted(realdata("breast-sagittal").rglob("*.dcm"))
    study_uid = pydicom.dcmread(paths[0]).StudyInstanceUID
    forward_from_pacs(deployment, paths)
    result = deployment.node.get_result(study_uid)
    assert (result.findings.priority, result.findings.lesions[0].side) == ("high", "left")
    stored_objects = {}
    for item in (item for item in result.objects if item.kind != "subtraction"):
        (dataset,) = deployment.orthanc.find_datasets(
            StudyInstanceUID=study_uid, SOPInstanceUID=item.sop_instance_uid
        )
        dataset.save_as(tmp_path / f"{item.kind}.dcm")
        stored_objects[item.kind] = ResultObject(
            **dict(item) | {"path": tmp_path / f"{item.kind}.dcm"}
        )
    assert stored_objects.keys() == {"seg", "summary", "sr"}
    assert get_dciodvfy_errors(stored_objects.values()) == []
    assert "Volume" in run_dsrdump(stored_objects["sr"].path)
    assert run_tid1500reader(stored_objects["sr"].path)["Measurements"]
    assert [item.Modality for item in deployment.web.find_datasets(StudyInstanceUID=study_uid)] == [
        "SR"
    ]

    # The PACS forwards the study again, now including the node's own results.
    forward_from_pacs(deployment, paths[:1])
    assert deployment.node.get_result(study_uid) == result
    assert 'outcome="own",peer="pacs"' in deployment.node.get("/metrics").text


def test_baseline_pathology_and_follow_up_workflow(deployment, tmp_path):
    node, orthanc = deployment.node, deployment.orthanc
    patient_attributes = {"patient_id": "COURSE", "issuer": "NORTH"}
    baseline = write_small_study(
        tmp_path / "baseline", 22, study_date=DIAGNOSIS_DATE, **patient_attributes
    )
    forward_from_pacs(deployment, baseline.paths)
    (first_report,) = find_current_reports(orthanc, baseline.study_uid)
    assert get_probability(deployment, baseline, "breast-pcr") is None

    start_observation = ("START", f"{TREATMENT_START_DATE:%Y%m%d}")
    assert (
        send_hl7_message(
            deployment,
            build_pathology_message(
                "COURSE^^^NORTH",
                *RECEPTOR_OBSERVATIONS,
                start_observation,
                sample_date=DIAGNOSIS_DATE,
            ),
        )
        == "AA"
    )
    node.wait_until_idle()
    (second_report,) = find_current_reports(orthanc, baseline.study_uid)
    assert second_report.SOPInstanceUID != first_report.SOPInstanceUID
    values = [
        float(element.value)
        for element in second_report.iterall()
        if element.keyword == "NumericValue"
    ]
    assert (
        pytest.approx(100 * get_probability(deployment, baseline, "breast-pcr"), abs=0.51) in values
    )

    node.run_command("erase", "--study", baseline.study_uid, "--yes")
    instance_count = len(orthanc.find_datasets(StudyInstanceUID=baseline.study_uid))
    follow_up = write_small_study(tmp_path / "later", 11, **patient_attributes)
    forward_from_pacs(deployment, follow_up.paths)
    result = node.get_result(follow_up.study_uid)
    comparison = result.findings.comparison
    assert (result.version, comparison.baseline_study_uid) == (1, baseline.study_uid)
    assert comparison.category == "partial-response"
    assert comparison.lesions[0].changes["diameter_mm"].percent == pytest.approx(-50, abs=8)
    assert get_probability(deployment, follow_up, "breast-pcr-followup")
    assert len(find_current_reports(orthanc, follow_up.study_uid)) == 1
    (oru,) = get_ris_messages(deployment, follow_up)
    assert (str(oru.segment("OBX")[5]), str(oru.segment("OBR")[5])) == ("routine", "")

    assert len(orthanc.find_datasets(StudyInstanceUID=baseline.study_uid)) == instance_count
    assert get_ris_messages(deployment, baseline) == []
    worklist_json = json.loads(node.run_command("worklist", "--patient", "COURSE", "--json").stdout)
    assert [row["study_uid"] for row in worklist_json["studies"]] == [follow_up.study_uid]


def test_issuers_isolate_patients_end_to_end(deployment, tmp_path):
    north_study = write_small_study(
        tmp_path / "north", 22, patient_id="TWIN", issuer="NORTH", study_date=DIAGNOSIS_DATE
    )
    south_study = write_small_study(tmp_path / "south", patient_id="TWIN", issuer="SOUTH")
    deployment.orthanc.upload_files(north_study.paths)
    assert (
        send_hl7_message(
            deployment, build_pathology_message("TWIN^^^NORTH", *RECEPTOR_OBSERVATIONS)
        )
        == "AA"
    )
    forward_from_pacs(deployment, south_study.paths)
    assert deployment.node.get_result(south_study.study_uid).findings.comparison is None
    assert deployment.node.get_result(north_study.study_uid) is None
    assert get_probability(deployment, south_study, "breast-pcr") is None
    (oru,) = get_ris_messages(deployment, south_study)
    assert (str(oru.segment("OBX")[5]), str(oru.segment("OBR")[5])) == ("high", "S")


def test_invalid_input_is_rejected_without_leaking_phi(deployment, tmp_path):
    node, name, patient_id = deployment.node, "Zebedee^Quill\x1b[2J", "ID-7741-X"
    patient_attributes = {"PatientName": name, "PatientID": patient_id}
    image = make_dataset(**patient_attributes)
    with associate_with_node(node.port) as association:
        responses = [
            send_store_request(association, image, encode_dataset(image)[:-50]),
            send_store_request(association, image, AffectedSOPInstanceUID="1.2.3.4.5"),
            send_store_request(association, make_dataset(size=4096, **patient_attributes)),
        ]
    assert [response.Status for response in responses] == [0xC000, 0xA900, 0xA701]
    ambiguous_message = build_pathology_message(patient_id, ("16112-5", f"see {name}"), name=name)
    assert (
        send_hl7_message(deployment, ambiguous_message),
        send_hl7_message(deployment, ambiguous_message + "NTE|" + "x" * 70_000),
    ) == ("AE", "AR")
    table_path = tmp_path / "values.csv"
    table_path.write_text(f"patient_id,er\n{patient_id},perhaps\n")
    node.run_command("clinical", "import", table_path, expected_status=1)

    study = write_small_study(tmp_path / "study", patient_id=patient_id, patient_name=name)
    forward_from_pacs(deployment, study.paths)
    assert (
        send_hl7_message(
            deployment, build_pathology_message(patient_id, *RECEPTOR_OBSERVATIONS, name=name)
        )
        == "AA"
    )
    node.wait_until_idle()
    assert get_probability(deployment, study, "breast-pcr")
    assert len(find_current_reports(deployment.orthanc, study.study_uid)) == 1
    node.get(f"/?patient_id={patient_id}")

    worklist = node.run_command("worklist").stdout
    assert "Zebedee Quill" in worklist
    assert "\x1b" not in worklist
    paths = [node.data_dir, *node.data_dir.rglob("*")]
    public_outputs = [node.log_path.read_text(), node.get("/metrics").text, *map(str, paths)]
    public_outputs += [node.run_command("status").stdout, node.get("/health").text]
    assert not [text for text in public_outputs if "Zebedee" in text or patient_id in text]
    assert not [path for path in paths if path.stat().st_mode & 0o077]
    assert all(json.loads(line) for line in node.log_path.read_text().splitlines())
    audit_events = json.loads(node.run_command("audit", study.study_uid, "--json").stdout)
    assert {"received", "analysed", "reported", "delivered"} <= {
        event["action"] for event in audit_events
    }


def test_node_lock_and_clean_shutdown(deployment, tmp_path):
    node = deployment.node
    assert node.get("/health").json()["status"] == "ok"
    assert "Another node is running" in node.run_command("serve", expected_status=1).stderr
    node.run_command("backup", tmp_path / "while-running.tar")
    node.wait_until(lambda: len(node.list_workers()) == 2, "both workers to start")
    workers = node.list_workers()
    assert node.stop(signal.SIGTERM) == 0
    assert not any(worker.is_running() for worker in workers)
    assert "not running" in node.run_command("status").stdout
    node.start()
