import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pydicom
import pytest
from pydicom import uid

from node.config.network import DicomWebSettings
from node.errors import DeliveryError, NetworkError
from node.network.clients import create_instance_destinations
from node.network.dicomweb import QidoWadoClient
from tests.support.environment import find_free_port, find_program
from tests.support.network import (
    make_config,
    make_dataset,
    make_peer,
    run_mock_scp,
    run_mock_tcp_server,
    run_server_process,
    run_storage_scp,
    save_datasets,
)
from tests.support.orthanc import OrthancServer

SHORT_TIMEOUTS = {"timeout_seconds": 0.5, "idle_seconds": 0.5}
MR_SOP_CLASSES = [uid.MRImageStorage]


def create_storage_scu(port, ae_title="PACS", **sections):
    config = make_config(peers=[make_peer(ae_title, port=port, send_results=True)], **sections)
    return create_instance_destinations(config)[ae_title.lower()]


def create_stow_client(url, limits=None, **settings):
    config = make_config(
        dicomweb=[{"name": "web", "url": url, "send_results": True} | settings], limits=limits or {}
    )
    return create_instance_destinations(config)["web"]


def build_http_response(status, body="", headers=""):
    return f"HTTP/1.1 {status} X\r\n{headers}Content-Length: {len(body)}\r\n\r\n{body}".encode()


@pytest.fixture
def paths(tmp_path):
    return save_datasets(
        tmp_path, make_dataset(), make_dataset(uid.SegmentationStorage), make_dataset()
    )


@pytest.fixture(scope="module")
def authenticated_orthanc(tmp_path_factory):
    credentials = {"AuthenticationEnabled": True, "RegisteredUsers": {"node": "hunter2"}}
    server = OrthancServer(tmp_path_factory.mktemp("pacs"), **credentials)
    server.http.auth = ("node", "hunter2")
    try:
        server.start()
        yield server
    finally:
        server.stop()


def test_concurrent_and_repeated_sends_are_stored(authenticated_orthanc, tmp_path):
    studies = [
        [make_dataset(StudyInstanceUID=f"7.{index}", PatientID="TWO") for _ in range(6)]
        for index in (1, 2)
    ]
    batches = [save_datasets(tmp_path, *study) for study in studies]
    with ThreadPoolExecutor() as executor:
        list(
            executor.map(
                create_storage_scu(authenticated_orthanc.port, "ORTHANC").send,
                [*batches, batches[0]],
            )
        )
    assert len(authenticated_orthanc.find_datasets(PatientID="TWO")) == 12


def test_implicit_vr_only_peer_is_supported(tmp_path, paths):
    port, output_directory = find_free_port(), tmp_path / "inbox"
    output_directory.mkdir()
    with run_server_process([find_program("storescp"), "+xi", "-od", output_directory, port], port):
        create_storage_scu(port).send(paths)
    received_uids = {pydicom.dcmread(path).SOPInstanceUID for path in output_directory.iterdir()}
    assert received_uids == {path.stem for path in paths}


def test_refused_connection_raises(paths):
    with pytest.raises(DeliveryError, match="connection refused") as exc_info:
        create_storage_scu(find_free_port()).send(paths)
    assert exc_info.value.delivered == ()


@pytest.mark.parametrize("response", [None, b"", build_http_response(400)])
def test_non_dicom_peer_raises(paths, response):
    with (
        run_mock_tcp_server(response) as port,
        pytest.raises(DeliveryError, match="not respond as a DICOM"),
    ):
        create_storage_scu(port, limits=SHORT_TIMEOUTS).send(paths)


def test_association_rejection_reports_reason(paths):
    with run_storage_scp() as scp, pytest.raises(DeliveryError, match="calling ae title not recog"):
        create_storage_scu(scp.port, "PROGNODE").send(paths)


def test_rejected_contexts_report_sop_classes(paths):
    with run_mock_scp([uid.CTImageStorage]) as port, pytest.raises(DeliveryError) as exc_info:
        create_storage_scu(port).send(paths)
    assert "does not accept MR Image Storage, Segmentation Storage" in str(exc_info.value)


def test_rejected_sop_class_does_not_block_others(paths):
    with run_mock_scp(MR_SOP_CLASSES, EVT_C_STORE=lambda event: 0) as port:  # noqa: SIM117
        with pytest.raises(DeliveryError, match=r"1 of 3 .* Segmentation Storage") as exc_info:
            create_storage_scu(port).send(paths)
    assert exc_info.value.delivered == (paths[0], paths[2])


def test_warning_status_counts_as_delivered(paths):
    statuses = iter([0xA700, 0xB000])
    with run_mock_scp(MR_SOP_CLASSES, EVT_C_STORE=lambda event: next(statuses)) as port:  # noqa: SIM117
        with pytest.raises(DeliveryError, match=r"A700 \(refused: out of resources") as exc_info:
            create_storage_scu(port).send(paths[::2])
    assert exc_info.value.delivered == (paths[2],)


@pytest.mark.parametrize("abort_option", ["--abort-during", "--abort-after"])
def test_aborted_association_delivers_nothing(paths, abort_option):
    port = find_free_port()
    with run_server_process([find_program("storescp"), "--ignore", abort_option, port], port):  # noqa: SIM117
        with pytest.raises(DeliveryError, match="association was aborted") as exc_info:
            create_storage_scu(port).send(paths)
    assert exc_info.value.delivered == ()


def test_unresponsive_peer_times_out(paths):
    finished = threading.Event()
    with run_mock_scp(MR_SOP_CLASSES, EVT_C_STORE=lambda event: finished.wait()) as port:
        with pytest.raises(DeliveryError, match="response timed out"):
            create_storage_scu(port, limits={"idle_seconds": 0.5}).send(paths[:1])
        finished.set()


def test_missing_file_does_not_block_others(authenticated_orthanc, paths):
    paths[1].unlink()
    with pytest.raises(DeliveryError, match="missing or corrupt") as exc_info:
        create_storage_scu(authenticated_orthanc.port, "ORTHANC").send(paths)
    assert len(exc_info.value.delivered) == 2


def test_stow_with_basic_authentication(authenticated_orthanc, tmp_path):
    url = f"{authenticated_orthanc.url}/dicom-web/"
    sent = save_datasets(
        tmp_path, *(make_dataset(PatientID="STOW", StudyInstanceUID="8") for _ in range(20))
    )
    with pytest.raises(DeliveryError, match="401") as exc_info:
        create_stow_client(url, username="node", password="wrong-one").send(sent)
    assert "wrong-one" not in str(exc_info.value)
    credentials = {"username": "node", "password": "hunter2"}
    QidoWadoClient(
        DicomWebSettings(name="web", url=url, **credentials), make_config()
    ).check_connection()
    create_stow_client(url, **credentials).send(sent)
    assert len(authenticated_orthanc.find_datasets(PatientID="STOW")) == 20


def test_stow_counts_only_confirmed_instances(paths):
    def build_sequence(path, **attributes):
        return {
            "vr": "SQ",
            "Value": [{"00081155": {"vr": "UI", "Value": [path.stem]}} | attributes],
        }

    reason = {"00081197": {"vr": "US", "Value": [0xA700]}}
    response_body = {
        "00081199": build_sequence(paths[0]),
        "00081198": build_sequence(paths[1], **reason),
    }
    with run_mock_tcp_server(build_http_response(202, json.dumps(response_body))) as port:  # noqa: SIM117
        with pytest.raises(DeliveryError, match="A700; the server did not confirm") as exc_info:
            create_stow_client(f"http://127.0.0.1:{port}").send(paths)
    assert exc_info.value.delivered == (paths[0],)


@pytest.mark.parametrize(
    ("response", "expected_message"),
    [
        (build_http_response(200, "<html>Please log in</html>"), "no instance list"),
        (build_http_response(503), "503"),
        (build_http_response(307, headers="Location: /elsewhere\r\n"), "redirects"),
        (None, "timed out"),
    ],
)
def test_stow_failure_reports_cause(paths, response, expected_message):
    limits = {"idle_seconds": 0.5} if response is None else {}
    with (
        run_mock_tcp_server(response) as port,
        pytest.raises(DeliveryError, match=expected_message),
    ):
        create_stow_client(f"http://127.0.0.1:{port}", limits).send(paths)


def test_stow_refused_connection_raises(paths):
    with pytest.raises(NetworkError, match="connection refused"):
        create_stow_client(f"http://127.0.0.1:{find_free_port()}").send(paths)


def test_send_results_defaults_to_false():
    config = make_config(
        peers=[make_peer("PACS")], dicomweb=[{"name": "web", "url": "http://localhost"}]
    )
    assert not create_instance_destinations(config)


def test_duplicate_status_counts_as_delivered(paths):
    statuses = iter([0x0111, 0x0110])
    with (
        run_mock_scp(MR_SOP_CLASSES, EVT_C_STORE=lambda event: next(statuses)) as port,
        pytest.raises(DeliveryError, match=r"1 of 2 .* 0110") as exc_info,
    ):
        create_storage_scu(port).send(paths[::2])
    assert exc_info.value.delivered == (paths[0],)


def test_stow_duplicate_reasons_count_as_delivered(paths):
    failures = [
        {"00081155": {"vr": "UI", "Value": [path.stem]}, "00081197": {"vr": "US", "Value": [code]}}
        for path, code in zip(paths, (45070, 0x0111, 45071), strict=True)
    ]
    body = json.dumps({"00081198": {"vr": "SQ", "Value": failures}})
    with (
        run_mock_tcp_server(build_http_response(409, body)) as port,
        pytest.raises(DeliveryError, match=r"1 of 3 .* B00F") as exc_info,
    ):
        create_stow_client(f"http://127.0.0.1:{port}").send(paths)
    assert exc_info.value.delivered == tuple(paths[:2])
