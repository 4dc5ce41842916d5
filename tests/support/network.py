"""Data set and config factories, and peer servers, for network tests."""

import contextlib
import io
import socket
import subprocess
import threading

from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset
from pynetdicom import AE, ALL_TRANSFER_SYNTAXES, build_context, evt
from pynetdicom.dimse_primitives import C_STORE
from pynetdicom.dsutils import encode

from node.config.loader import Config
from node.config.network import PeerSettings
from node.network.dimse.scp import StorageScp
from node.network.dimse.scu import open_association
from tests.support.environment import find_program, wait_until

EXPLICIT_VR = uid.ExplicitVRLittleEndian


def make_peer(ae_title="SCANNER", **settings):
    return {"name": ae_title.lower(), "ae_title": ae_title, "host": "127.0.0.1"} | settings


def make_config(**sections):
    return Config.model_validate({"node": {"port": 0}, "peers": [make_peer()]} | sections)


def make_dataset(sop_class=uid.MRImageStorage, size=8, **attributes):
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = EXPLICIT_VR
    dataset.update(
        {
            "SOPClassUID": sop_class,
            "SOPInstanceUID": uid.generate_uid(),
            "StudyInstanceUID": "1.2.3",
            "SeriesInstanceUID": "1.2.3.4",
            "StudyDate": "20260302",
            "Modality": "MR",
            "PatientID": "P1",
            "PatientName": "Doe^Jane",
            "SamplesPerPixel": 1,
            "PhotometricInterpretation": "MONOCHROME2",
            "Rows": size,
            "Columns": size,
            "BitsAllocated": 16,
            "BitsStored": 16,
            "HighBit": 15,
            "PixelRepresentation": 0,
            "PixelData": b"\1\2" * size * size,
        }
        | attributes
    )
    return dataset


def encode_dataset(dataset, implicit=False):
    return encode(dataset, implicit, True)


def save_datasets(directory, *datasets):
    directory.mkdir(exist_ok=True)
    paths = [directory / f"{dataset.SOPInstanceUID}.dcm" for dataset in datasets]
    for path, dataset in zip(paths, datasets, strict=True):
        dataset.save_as(path, enforce_file_format=True)
    return paths


@contextlib.contextmanager
def run_storage_scp(config=None, on_instance=None, **sections):
    """Run a `StorageScp` that appends each instance to its `received` list."""
    received = []
    with StorageScp(config or make_config(**sections), on_instance or received.append) as listener:
        listener.received = received
        yield listener


def run_dcmtk(tool, port, *options, files=(), calling_ae="SCANNER", called_ae="PROGNODE"):
    command = [
        find_program(tool),
        "-aet",
        calling_ae,
        "-aec",
        called_ae,
        *options,
        "127.0.0.1",
        port,
        *files,
    ]
    result = subprocess.run([*map(str, command)], capture_output=True, text=True, errors="replace")
    result.output = result.stdout + result.stderr
    return result


def associate_with_node(
    port, sop_class=uid.MRImageStorage, syntax=EXPLICIT_VR, ae_title="SCANNER", **sections
):
    """Open an association with the node on `port`."""
    node = PeerSettings(**make_peer("PROGNODE", port=port))
    config = make_config(node={"ae_title": ae_title}, **sections)
    return open_association(node, config, [build_context(sop_class, syntax)])


def build_store_request(dataset, data=None, **fields):
    request = C_STORE()
    request.MessageID, request.Priority = 7, 0
    request.AffectedSOPClassUID = dataset.SOPClassUID
    request.AffectedSOPInstanceUID = dataset.SOPInstanceUID
    request.DataSet = io.BytesIO(encode_dataset(dataset) if data is None else data)
    for name, value in fields.items():
        setattr(request, name, value)
    return request


def send_store_request(association, dataset, data=None, **fields):
    """Send `data`, or else `dataset`, by C-STORE, and return the response."""
    association.dimse.send_msg(build_store_request(dataset, data, **fields), 1)
    return association.dimse.get_msg(block=True)[1]


@contextlib.contextmanager
def run_server_process(command, port):
    """Start `command`, and yield its process once it listens on `port`."""
    process = subprocess.Popen(
        [*map(str, command)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    try:
        wait_until(
            lambda: process.poll() is not None or _is_port_open(port), "the server to listen"
        )
        assert process.poll() is None
        yield process
    finally:
        process.kill()
        process.wait()


def _is_port_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def run_mock_scp(sop_classes, **handlers):
    """Run a pynetdicom SCP with the event `handlers`, and yield its port."""
    entity = AE("PACS")
    for sop_class in sop_classes:
        entity.add_supported_context(sop_class, ALL_TRANSFER_SYNTAXES)
    events = [(getattr(evt, name), handler) for name, handler in handlers.items()]
    server = entity.start_server(("127.0.0.1", 0), block=False, evt_handlers=events)
    try:
        yield server.server_address[1]
    finally:
        entity.shutdown()


@contextlib.contextmanager
def run_mock_tcp_server(response, tls=None):
    """Run a server that reads once, sends `response` and closes; yield its port.

    It blocks instead if `response` is None.
    """
    finished = threading.Event()

    def serve_once():
        with contextlib.suppress(OSError), server.accept()[0] as raw_socket:  # noqa: SIM117
            with tls.wrap_socket(raw_socket, server_side=True) if tls else raw_socket as client:
                client.recv(1 << 20)
                finished.wait() if response is None else client.sendall(response)
                # Closing with part of the request unread would reset the connection.
                if response:
                    wait_until_closed(client)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve_once, daemon=True).start()
        try:
            yield server.getsockname()[1]
        finally:
            finished.set()


def wait_until_closed(connection):
    connection.settimeout(60)
    with contextlib.suppress(ConnectionError):
        while connection.recv(4096):
            pass
    return True
