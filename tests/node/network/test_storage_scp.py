import io
import logging
import socket
import struct
import subprocess
import threading
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pydicom
import pytest
import structlog
from pydicom import uid
from pydicom.encaps import encapsulate
from pynetdicom.dimse_messages import C_STORE_RQ

from node import errors
from node.config.network import LimitSettings
from node.errors import NetworkError
from node.network import tcp
from node.network.dimse.receiver import CStoreReceiver
from node.network.dimse.scp import StorageScp
from node.network.sop_classes import ANALYZED_SOP_CLASSES
from tests.support.environment import find_program, wait_until
from tests.support.network import (
    EXPLICIT_VR,
    associate_with_node,
    build_store_request,
    encode_dataset,
    make_config,
    make_dataset,
    make_peer,
    run_dcmtk,
    run_storage_scp,
    save_datasets,
    send_store_request,
    wait_until_closed,
)


@pytest.fixture
def storage_scp():
    with run_storage_scp() as listener:
        yield listener


def read_received_dataset(instance):
    return pydicom.dcmread(io.BytesIO(instance.content))


def make_lossy_dataset(sop_class):
    dataset = make_dataset(sop_class, PixelData=encapsulate([b"\xff\xd8\xff\xd9"]))
    dataset["PixelData"].VR = "OB"
    dataset.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit
    return dataset


def test_dataset_from_storescu_is_unchanged(tmp_path):
    sent = make_dataset(size=600, RequestedProcedurePriority="STAT")
    with run_storage_scp(peers=[make_peer(issuer="NORTH")]) as node:
        assert run_dcmtk("echoscu", node.port).returncode == 0
        assert run_dcmtk("storescu", node.port, files=save_datasets(tmp_path, sent)).returncode == 0
    (instance,) = node.received
    assert bytes(instance.content).endswith(encode_dataset(sent))
    assert (
        read_received_dataset(instance).file_meta.MediaStorageSOPInstanceUID == sent.SOPInstanceUID
    )
    assert (instance.study_uid, instance.patient_id, instance.issuer) == ("1.2.3", "P1", "NORTH")
    assert instance.urgent and instance.is_analyzable and instance.peer.name == "scanner"


@pytest.mark.parametrize("sop_class", ANALYZED_SOP_CLASSES)
def test_analyzed_sop_classes_are_stored(storage_scp, sop_class):
    with associate_with_node(storage_scp.port, sop_class) as association:
        assert send_store_request(association, make_dataset(sop_class)).Status == 0
    assert storage_scp.received[0].is_analyzable


@pytest.mark.parametrize(
    ("converter", "syntax_option", "syntax"),
    [
        (["dcmconv", "+ti"], "-xi", uid.ImplicitVRLittleEndian),
        (["dcmconv", "+td"], "-xd", uid.DeflatedExplicitVRLittleEndian),
        (["dcmconv", "+tb"], "-xb", uid.ExplicitVRBigEndian),
        (["dcmcjpeg", "+e1"], "-xs", uid.JPEGLosslessSV1),
        (["dcmcjpls", "+el"], "-xt", uid.JPEGLSLossless),
        (["dcmcrle"], "-xr", uid.RLELossless),
    ],
)
def test_lossless_syntaxes_preserve_pixel_data(
    storage_scp, tmp_path, converter, syntax_option, syntax
):
    sent = make_dataset(PixelData=np.arange(64, dtype="<u2").tobytes())
    converted = tmp_path / "converted.dcm"
    tool, *options = converter
    subprocess.run(
        [find_program(tool), *options, *save_datasets(tmp_path, sent), converted], check=True
    )
    assert run_dcmtk("storescu", storage_scp.port, syntax_option, files=[converted]).returncode == 0
    assert read_received_dataset(storage_scp.received[0]).file_meta.TransferSyntaxUID == syntax
    assert (read_received_dataset(storage_scp.received[0]).pixel_array == sent.pixel_array).all()


def test_lossy_mr_context_is_rejected(storage_scp):
    with pytest.raises(NetworkError, match="does not accept MR Image Storage"):  # noqa: SIM117
        with associate_with_node(storage_scp.port, syntax=uid.JPEGBaseline8Bit):
            pass


def test_lossy_mr_on_other_context_is_rejected(storage_scp):
    with associate_with_node(
        storage_scp.port, uid.SecondaryCaptureImageStorage, uid.JPEGBaseline8Bit
    ) as association:
        assert (
            send_store_request(association, make_lossy_dataset(uid.MRImageStorage)).Status == 0xA900
        )


def test_other_sop_classes_from_orthanc_are_accepted(orthanc, tmp_path):
    sop_classes = (uid.BasicTextSRStorage, uid.GrayscaleSoftcopyPresentationStateStorage)
    study = [
        make_dataset(),
        make_lossy_dataset(uid.SecondaryCaptureImageStorage),
        *map(make_dataset, sop_classes),
    ]
    study.append(make_dataset("1.3.12.2.1107.5.9.1"))
    with run_storage_scp(peers=[make_peer("ORTHANC")]) as node:
        orthanc.add_modality("node", "PROGNODE", node.port)
        orthanc.send_resources("node", orthanc.upload_files(save_datasets(tmp_path, *study)))
    assert sorted(instance.is_analyzable for instance in node.received) == [False] * 4 + [True]


def test_iso_2022_name_and_id_are_decoded(storage_scp):
    sent = make_dataset(
        SpecificCharacterSet=["", "ISO 2022 IR 87"],
        PatientName="Yamada^Tarou=山田^太郎",
        PatientID="患者7",
    )
    with associate_with_node(storage_scp.port) as association:
        assert send_store_request(association, sent).Status == 0
    assert storage_scp.received[0].patient_id == "患者7"
    assert read_received_dataset(storage_scp.received[0]).PatientName == "Yamada^Tarou=山田^太郎"


def test_invalid_dataset_fails_without_abort(storage_scp):
    valid_dataset, missing_uid_dataset = make_dataset(), make_dataset()
    del missing_uid_dataset.StudyInstanceUID
    with warnings.catch_warnings(action="ignore"):
        traversal_dataset = make_dataset(StudyInstanceUID="../../etc")
    cases = [
        (valid_dataset, encode_dataset(valid_dataset)[:-10], 0xC000, "truncated"),
        (valid_dataset, encode_dataset(valid_dataset)[:-140], 0xC000, "pixel data is missing"),
        (valid_dataset, encode_dataset(valid_dataset, implicit=True), 0xC000, "transfer syntax"),
        (valid_dataset, encode_dataset(make_dataset()), 0xA900, "SOP Instance UID"),
        (valid_dataset, encode_dataset(make_dataset(uid.CTImageStorage)), 0xA900, "SOP class"),
        (missing_uid_dataset, None, 0xC000, "StudyInstanceUID is missing"),
        (traversal_dataset, None, 0xC000, "StudyInstanceUID is not a UID"),
        (make_dataset(NumberOfFrames=10**9), None, 0xA701, "decoded pixels"),
    ]
    with associate_with_node(storage_scp.port) as association:
        for dataset, data, status, expected_message in cases:
            response = send_store_request(association, dataset, data)
            assert (response.Status, expected_message in response.ErrorComment) == (status, True), (
                expected_message
            )
        assert send_store_request(association, valid_dataset).Status == 0
    assert len(storage_scp.received) == 1


def test_oversized_instance_is_not_buffered(tmp_path):
    paths = save_datasets(tmp_path, make_dataset(size=4000), make_dataset())
    with run_storage_scp(limits={"instance_mb": 1}) as node:
        tracemalloc.start()
        result = run_dcmtk("storescu", node.port, "-v", "--no-halt", files=paths)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert "OutOfResources" in result.output
    assert peak_bytes < paths[0].stat().st_size / 4
    assert len(node.received) == 1


def test_unterminated_dataset_times_out():
    message = C_STORE_RQ()
    message.primitive_to_message(build_store_request(make_dataset(size=200)))
    command, fragment, *_ = message.encode_msg(1, 65536)
    receiver = CStoreReceiver(LimitSettings(instance_mb=0.1, timeout_seconds=0.01), pytest.fail)

    def feed_fragment(primitive):
        receiver.receive_fragment(
            memoryview(primitive.presentation_data_value_list[0][1]), EXPLICIT_VR
        )

    feed_fragment(command)
    with pytest.raises(errors.LimitExceededError):
        wait_until(lambda: feed_fragment(fragment), "the receiver to time out")


def test_deflate_bomb_is_rejected(tmp_path):
    compressible_dataset = make_dataset(uid.SecondaryCaptureImageStorage, size=2000)
    with run_storage_scp(limits={"instance_mb": 1}) as node:
        result = run_dcmtk(
            "storescu", node.port, "-d", "-xd", files=save_datasets(tmp_path, compressible_dataset)
        )
    assert "0xa701" in result.output and not node.received


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (errors.OutOfSpaceError("the disk is full"), 0xA700),
        (errors.LimitExceededError("the study is too large"), 0xA701),
        (errors.InstanceConflictError("another image has this UID"), 0xC001),
        (KeyError("Doe^Jane"), 0xA700),
    ],
)
def test_handler_exception_maps_to_status(error, status):
    def raise_error(instance):
        raise error

    failure_kinds = []
    with (
        StorageScp(make_config(), raise_error, failure_kinds.append) as node,
        associate_with_node(node.port) as association,
    ):
        response = send_store_request(association, make_dataset())
    assert response.Status == status and len(failure_kinds) == 1
    assert "Doe" not in response.ErrorComment


def test_abort_discards_partial_instance(storage_scp):
    message = C_STORE_RQ()
    message.primitive_to_message(build_store_request(make_dataset(size=200)))
    with associate_with_node(storage_scp.port) as association:
        assert send_store_request(association, make_dataset()).Status == 0
        for fragment in list(message.encode_msg(1, 16384))[:-1]:
            association.dul.send_pdu(fragment)
        association.abort()
    with associate_with_node(storage_scp.port) as association:
        assert send_store_request(association, make_dataset()).Status == 0
    assert [read_received_dataset(instance).Rows for instance in storage_scp.received] == [
        8,
        8,
    ]


def test_association_limit_rejects_transiently():
    with run_storage_scp(limits={"associations": 2}) as node:
        with associate_with_node(node.port) as first, associate_with_node(node.port):
            result = run_dcmtk("echoscu", node.port)
            assert "Transient" in result.output and "Local Limit Exceeded" in result.output
            assert send_store_request(first, make_dataset()).Status == 0
        wait_until(lambda: run_dcmtk("echoscu", node.port).returncode == 0, "a free slot")


def test_concurrent_senders_are_all_stored(storage_scp, tmp_path):
    batches = [save_datasets(tmp_path, *(make_dataset() for _ in range(5))) for _ in range(16)]
    with ThreadPoolExecutor(16) as executor:
        results = executor.map(
            lambda files: run_dcmtk("storescu", storage_scp.port, files=files), batches
        )
        assert not any(completed.returncode for completed in results)
    assert len({instance.sop_instance_uid for instance in storage_scp.received}) == 80


def test_peer_ae_title_and_address_are_verified():
    peers = [
        make_peer(),
        make_peer("REMOTE", host="127.0.0.9"),
        make_peer("NAMED", host="localhost"),
        make_peer("CLUSTER", host="127.0.0.9", also_from=["127.0.0.0/30"]),
    ]
    with run_storage_scp(peers=peers) as node:
        for calling_ae in ("NAMED", "CLUSTER"):
            assert run_dcmtk("echoscu", node.port, calling_ae=calling_ae).returncode == 0
        for calling_ae in ("STRANGER", "REMOTE"):
            assert (
                "Calling AE Title Not"
                in run_dcmtk("echoscu", node.port, calling_ae=calling_ae).output
            )
        assert "Called AE Title Not" in run_dcmtk("echoscu", node.port, called_ae="OTHER").output


@pytest.mark.parametrize("peers", [[], [make_peer(host="127.0.0.9")]])
def test_unknown_address_is_rejected(peers):
    with run_storage_scp(peers=peers) as node, structlog.testing.capture_logs() as logs:
        assert run_dcmtk("echoscu", node.port).returncode != 0
    assert logs[0]["reason"] == "no configured peer has this address"


def test_idle_clients_do_not_block_others(monkeypatch):
    monkeypatch.setattr(tcp, "MAX_PENDING_CONNECTIONS", 4)
    with run_storage_scp(limits={"associations": 1, "timeout_seconds": 500}) as node:
        idle_clients = [socket.create_connection(("127.0.0.1", node.port)) for _ in range(8)]
        for client in idle_clients[::2]:
            client.sendall(b"\x01\x00\x00")
        assert run_dcmtk("echoscu", node.port).returncode == 0
    for client in idle_clients:
        with client:
            assert wait_until_closed(client)


@pytest.mark.parametrize(
    "data", [b"", b"GET / HTTP/1.1\r\n\r\n", struct.pack(">BBL", 1, 0, 0xFFFFFFFF), b"\x01\0\0"]
)
def test_non_dicom_connection_is_closed(data):
    with run_storage_scp(limits={"timeout_seconds": 0.3}) as node:  # noqa: SIM117
        with socket.create_connection(("127.0.0.1", node.port)) as client:
            client.sendall(data)
            assert wait_until_closed(client)


def test_idle_association_is_aborted():
    with (
        run_storage_scp(limits={"idle_seconds": 1}) as node,
        associate_with_node(node.port) as association,
    ):
        wait_until(lambda: association.is_aborted, "the node to abort")


def test_stop_completes_in_flight_request():
    handler_entered, handler_released = threading.Event(), threading.Event()

    def blocking_handler(instance):
        handler_entered.set()
        handler_released.wait()

    node = StorageScp(make_config(), blocking_handler)
    node.start()
    with associate_with_node(node.port) as association, ThreadPoolExecutor() as executor:
        response = executor.submit(send_store_request, association, make_dataset())
        handler_entered.wait()
        stopped = executor.submit(node.stop)
        wait_until(lambda: run_dcmtk("echoscu", node.port).returncode, "the port to close")
        assert not response.done() and not stopped.done()
        handler_released.set()
        assert response.result().Status == 0


def test_port_in_use_raises(storage_scp):
    second = StorageScp(make_config(node={"port": storage_scp.port}), print)
    with pytest.raises(NetworkError, match=f"{storage_scp.port}: address already in use"):
        second.start()


def test_patient_identifiers_are_not_logged(storage_scp, caplog, capfd):
    sent = make_dataset(
        PatientName="Secret^Name", PatientID="SECRETéID", SpecificCharacterSet="ISO_IR 100"
    )
    data = encode_dataset(sent).replace(b"ISO_IR 100", b"ISO_IR 192")
    with caplog.at_level(logging.DEBUG), associate_with_node(storage_scp.port) as association:
        assert send_store_request(association, sent, data).Status == 0
        assert send_store_request(association, sent, data[:-9]).Status == 0xC000
    assert (
        "secret" not in (caplog.text + str(capfd.readouterr()) + repr(storage_scp.received)).lower()
    )
