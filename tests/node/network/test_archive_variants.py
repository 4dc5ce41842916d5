"""Query and retrieval from conformant archives that behave differently from Orthanc."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest
from pydicom import Dataset, uid
from pynetdicom import build_context

from node.errors import RetrievalError
from node.network.clients import create_archive_client
from node.network.dimse.query_retrieve import STUDY_ROOT_FIND, STUDY_ROOT_MOVE
from node.network.query import StudyQuery
from tests.support.environment import find_free_port
from tests.support.network import make_config, make_dataset, make_peer, run_mock_scp, save_datasets

PATIENT_ID = "12 34/5+Zoë"


def make_study_match(instance_count=1):
    match = Dataset()
    match.StudyInstanceUID, match.PatientID = "1.2.3", PATIENT_ID
    match.NumberOfStudyRelatedInstances = instance_count
    return match


@contextlib.contextmanager
def open_dicomweb_client(respond_to_wado=None):
    """Yield a client of a server without wildcard matching.

    `respond_to_wado` maps an Accept header to a status, headers and a body.
    """

    class RequestHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            (patient_id,) = parse_qs(url.query).get("PatientID", [PATIENT_ID])
            matches = [make_study_match().to_json_dict()] if patient_id == PATIENT_ID else []
            status, headers, body = (
                400 if "?" in patient_id else 200,
                {},
                json.dumps(matches).encode(),
            )
            if url.path != "/studies":
                status, headers, body = respond_to_wado(self.headers["Accept"])
            self.send_response_only(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), RequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield create_archive_client(f"http://127.0.0.1:{server.server_port}", make_config())
        finally:
            server.shutdown()


def build_wado_response(content):
    headers = {"Content-Type": 'multipart/related; type="application/dicom"; boundary=part'}
    body = b"--part\r\nContent-Type: application/dicom\r\n\r\n" + content + b"\r\n--part--\r\n"
    return 200, headers, body


@pytest.fixture
def image_bytes(tmp_path):
    return save_datasets(tmp_path, make_dataset())[0].read_bytes()


def test_qido_percent_encodes_patient_id():
    with open_dicomweb_client() as client:
        (record,) = client.find_studies(StudyQuery(patient_ids=(PATIENT_ID, "absent id")))
    assert record.patient_id == PATIENT_ID


@pytest.mark.parametrize("refused_by", ["server", "node"])
def test_wado_falls_back_to_default_transfer_syntax(image_bytes, tmp_path, refused_by):
    private_bytes = image_bytes.replace(b"1.2.840.10008.1.2.1\0", b"1.2.840.113619.5.22\0", 1)
    refusal = (406, {}, b"") if refused_by == "server" else build_wado_response(private_bytes)
    with open_dicomweb_client(
        lambda accept: refusal if "transfer-syntax" in accept else build_wado_response(image_bytes)
    ) as client:
        (path,) = client.retrieve_study("1.2.3", tmp_path / "retrieved")
    assert uid.ExplicitVRLittleEndian.encode() in path.read_bytes()


@pytest.mark.parametrize("status", [429, 503])
def test_wado_waits_for_retry_after(image_bytes, tmp_path, status):
    request_times = []

    def respond(accept):
        request_times.append(time.monotonic())
        if request_times[-1] < request_times[0] + 1:
            return status, {"Retry-After": "1"}, b""
        return build_wado_response(image_bytes)

    with open_dicomweb_client(respond) as client:
        assert len(client.retrieve_study("1.2.3", tmp_path / "retrieved")) == 1
    assert len(request_times) == 2


def test_wado_retries_are_bounded(tmp_path):
    with (
        open_dicomweb_client(lambda accept: (503, {"Retry-After": "0"}, b"")) as client,
        pytest.raises(RetrievalError, match="HTTP 503"),
    ):
        client.retrieve_study("1.2.3", tmp_path)


def test_c_move_without_pending_responses_outlasts_idle_timeout(tmp_path):
    node_port, instance_count = find_free_port(), 12

    def handle_find(event):
        match = make_study_match(instance_count)
        match.PatientID = "P1"
        yield 0xFF00, match

    def handle_move(event):
        send_message = event.assoc.dimse.send_msg
        event.assoc.dimse.send_msg = lambda response, context_id: (
            response.Status == 0xFF00 or send_message(response, context_id)
        )
        yield "127.0.0.1", node_port, {"contexts": [build_context(uid.MRImageStorage)]}
        yield instance_count
        for _ in range(instance_count):
            time.sleep(0.3)
            yield 0xFF00, make_dataset()

    with run_mock_scp(
        [STUDY_ROOT_FIND, STUDY_ROOT_MOVE], EVT_C_FIND=handle_find, EVT_C_MOVE=handle_move
    ) as port:
        config = make_config(
            node={"port": node_port, "data_dir": tmp_path / "absent"},
            peers=[make_peer("PACS", port=port)],
            limits={"idle_seconds": 2},
        )
        client = create_archive_client("pacs", config, "move")
        assert len(client.retrieve_study("1.2.3", tmp_path)) == instance_count
