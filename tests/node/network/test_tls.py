import contextlib
import socket

import pytest

from node.errors import DeliveryError, NetworkError
from node.network.clients import create_archive_client, create_instance_destinations
from node.network.query import StudyQuery
from node.network.tcp import create_server_context
from tests.support.environment import find_free_port, find_program
from tests.support.network import (
    make_config,
    make_dataset,
    make_peer,
    run_dcmtk,
    run_mock_tcp_server,
    run_server_process,
    run_storage_scp,
    save_datasets,
)


def build_dcmtk_tls_options(tls_section):
    return ["+tls", tls_section["key"], tls_section["certificate"], "+cf", tls_section["trusted"]]


@pytest.fixture
def tls_scp(certificates):
    with run_storage_scp(tls=certificates["node"] | {"dicom": True}) as listener:
        yield listener


def test_stalled_handshake_does_not_block_storescu(tls_scp, certificates, tmp_path):
    address, files = (
        ("127.0.0.1", tls_scp.port),
        save_datasets(tmp_path, make_dataset(size=700), make_dataset()),
    )
    with socket.create_connection(address), socket.create_connection(address) as stalled_client:
        stalled_client.sendall(b"\x16\x03")
        result = run_dcmtk(
            "storescu", tls_scp.port, *build_dcmtk_tls_options(certificates["peer"]), files=files
        )
    assert result.returncode == 0, result.output
    assert len(tls_scp.received) == 2


def test_untrusted_certificate_or_ae_title_is_rejected(tls_scp, certificates):
    anonymous_options = ["+tla", "+cf", certificates["peer"]["trusted"]]
    for options in (
        [],
        anonymous_options,
        *(build_dcmtk_tls_options(certificates[name]) for name in ("untrusted", "expired")),
    ):
        assert run_dcmtk("echoscu", tls_scp.port, *options).returncode != 0
    trusted_options = build_dcmtk_tls_options(certificates["peer"])
    assert (
        "Not Recognized"
        in run_dcmtk("echoscu", tls_scp.port, *trusted_options, calling_ae="OTHER").output
    )
    assert run_dcmtk("echoscu", tls_scp.port, *trusted_options).returncode == 0


def test_client_certificate_can_be_optional(certificates):
    tls_settings = certificates["node"] | {"dicom": True, "require_client_certificate": False}
    with run_storage_scp(tls=tls_settings) as node:
        assert (
            run_dcmtk("echoscu", node.port, "+tla", "+cf", tls_settings["trusted"]).returncode == 0
        )


@pytest.mark.parametrize(
    ("server", "client", "expected_message"),
    [
        ("peer", "node", None),
        ("untrusted", "node", "certificate is not trusted"),
        ("wrong_host", "node", "mismatch"),
        ("peer", "untrusted", "TLS"),
    ],
)
def test_storage_scu_uses_mutual_tls(certificates, tmp_path, server, client, expected_message):
    port, output_directory, files = (
        find_free_port(),
        tmp_path / "inbox",
        save_datasets(tmp_path, make_dataset(size=700)),
    )
    output_directory.mkdir()
    pacs = make_peer("PACS", port=port, send_results=True, tls=True)
    destination = create_instance_destinations(make_config(peers=[pacs], tls=certificates[client]))[
        "pacs"
    ]
    with run_server_process(
        [
            find_program("storescp"),
            *build_dcmtk_tls_options(certificates[server]),
            "-od",
            output_directory,
            port,
        ],
        port,
    ):
        if expected_message:
            with pytest.raises(DeliveryError, match=expected_message):
                destination.send(files)
        else:
            destination.send(files)
    assert len(list(output_directory.iterdir())) == (0 if expected_message else 1)


@pytest.mark.parametrize(
    ("server", "client", "expected_message"),
    [("peer", "node", None), ("untrusted", "node", "not trusted"), ("peer", "untrusted", "failed")],
)
def test_dicomweb_uses_mutual_tls(certificates, server, client, expected_message):
    context = create_server_context(make_config(tls=certificates[server]).tls)
    with run_mock_tcp_server(b"HTTP/1.1 204 No Content\r\n\r\n", context) as port:
        dicomweb_settings = {"name": "web", "url": f"https://127.0.0.1:{port}"}
        archive = create_archive_client(
            "web", make_config(dicomweb=[dicomweb_settings], tls=certificates[client])
        )
        with (
            pytest.raises(NetworkError, match=expected_message)
            if expected_message
            else contextlib.nullcontext()
        ):
            assert list(archive.find_studies(StudyQuery())) == []


def test_invalid_certificate_settings_raise(certificates, tmp_path):
    for overrides, expected_message in [
        ({"certificate": None}, "requires tls.certificate"),
        ({"trusted": None}, "requires tls.trusted"),
        ({"key": certificates["peer"]["key"]}, "not a matching PEM pair"),
        ({"key": tmp_path / "absent.key"}, "absent.key cannot be read"),
        ({"certificate": tmp_path / "absent.pem"}, "absent.pem cannot be read"),
        ({"trusted": certificates["peer"]["key"]}, "contains no PEM certificate"),
    ]:
        with pytest.raises(NetworkError, match=expected_message):
            create_server_context(make_config(tls=certificates["node"] | overrides).tls)
