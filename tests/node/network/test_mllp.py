import contextlib
import socket

import hl7
import pytest
from hl7.client import MLLPClient
from hypothesis import given
from hypothesis import strategies as st

from models.errors import PrognodeError
from node.errors import DeliveryError
from node.network.clients import create_destinations
from node.network.mllp import MllpServer, encode_frame, read_frames
from tests.support.environment import find_free_port
from tests.support.network import make_config, run_mock_tcp_server, wait_until_closed


def build_message(charset="", name="Müller^Zoë"):
    header = f"MSH|^~\\&|LAB|NORTH|PROGNODE||20260302||ORU^R01|ID42|P|2.5.1||||||{charset}"
    return f"{header}\rPID|1||P1||{name}\r"


@contextlib.contextmanager
def run_mllp_server(on_message=None, hl7_settings=None, **sections):
    received = []
    config = make_config(hl7={"port": 0} | (hl7_settings or {}), **sections)
    with MllpServer(config, on_message or (lambda *parts: received.append(parts))) as listener:
        listener.received = received
        yield listener


def create_ris_sender(port, use_tls=False, **sections):
    target = {"name": "ris", "host": "127.0.0.1", "port": port, "tls": use_tls}
    return create_destinations(make_config(ris=[target], **sections))[0]


def send_and_parse_ack(port, payload):
    with MLLPClient("127.0.0.1", port) as client:
        return hl7.parse(client.send_message(payload).strip(b"\x0b\x1c\r"), "latin-1")


def build_ack_frame(code, control_id="ID42"):
    return encode_frame(
        f"MSH|^~\\&|RIS||||1||ACK|9|P|2.5\rMSA|{code}|{control_id}|Doe^Jane\r".encode()
    )


@pytest.mark.parametrize(
    ("charset", "encoding"), [("", "utf-8"), ("8859/1", "latin-1"), ("UNICODE UTF-8", "utf-8-sig")]
)
def test_message_is_decoded_and_acknowledged(charset, encoding):
    senders = {"senders": [{"host": "127.0.0.0/30", "issuer": "NORTH"}]}
    with run_mllp_server(hl7_settings=senders) as server:
        ack = send_and_parse_ack(server.port, build_message(charset).encode(encoding))
    assert server.received == [(build_message(charset), "NORTH")]
    assert str(ack.segment("MSA")) == "MSA|AA|ID42"
    assert (ack["MSH.5"], ack["MSH.9.1.2"]) == ("LAB", "R01")


@pytest.mark.parametrize(
    ("payload", "expected_message"),
    [
        (build_message().encode("latin-1"), "is not utf-8"),
        (build_message("KLINGON").encode(), "not supported"),
        (b"PID|1||P1", "MSH segment"),
        (b"MSH|", "MSH segment"),
    ],
)
def test_malformed_message_gets_error_ack(payload, expected_message):
    with run_mllp_server() as server:
        ack = send_and_parse_ack(server.port, payload)
    assert ack["MSA.1"] == "AE" and expected_message in ack["MSA.3"] and not server.received


@pytest.mark.parametrize(
    ("error", "code"), [(PrognodeError("bad|value^\rMSA|AA"), "AE"), (OSError("Müller"), "AR")]
)
def test_handler_exception_gets_sanitized_nack(error, code):
    def raise_error(text, issuer):
        raise error

    with run_mllp_server(raise_error) as server:
        ack = send_and_parse_ack(server.port, build_message().encode())
    assert (len(ack), len(ack.segment("MSA")), ack["MSA.1"]) == (2, 4, code)
    assert "ller" not in str(ack)


def test_oversized_and_truncated_frames_are_dropped():
    with run_mllp_server(limits={"hl7_message_kb": 1}) as server:
        ack = send_and_parse_ack(server.port, build_message(name="x" * 3_000_000).encode())
        assert str(ack.segment("MSA")) == "MSA|AR|ID42|the message exceeds the limit of 1 kB"
        with socket.create_connection(("127.0.0.1", server.port)) as client:
            client.sendall(b"\x0b" + build_message().encode())
        create_ris_sender(server.port).send(build_message(name="Next"))
    assert server.received == [(build_message(name="Next"), "")]


def test_unknown_address_is_rejected():
    with run_mllp_server(hl7_settings={"senders": [{"host": "127.0.0.9"}]}) as server:  # noqa: SIM117
        with pytest.raises(DeliveryError, match="no acknowledgement"):
            create_ris_sender(server.port).send(build_message())
    assert not server.received


def test_connection_limit_ignores_idle_clients():
    with run_mllp_server(limits={"associations": 1}) as server:
        idle_client = socket.create_connection(("127.0.0.1", server.port))
        with MLLPClient("127.0.0.1", server.port) as first_client:
            assert b"MSA|AA" in first_client.send_message(build_message())
            assert send_and_parse_ack(server.port, build_message())["MSA.1"] == "AR"
            assert b"MSA|AA" in first_client.send_message(build_message())
    with idle_client:
        assert wait_until_closed(idle_client)


def test_tls_requires_trusted_client(certificates):
    with run_mllp_server(hl7_settings={"tls": True}, tls=certificates["node"]) as server:
        create_ris_sender(server.port, True, tls=certificates["peer"]).send(build_message("8859/1"))
        for untrusted_sender in (
            create_ris_sender(server.port, True, tls=certificates["untrusted"]),
            create_ris_sender(server.port),
        ):
            with pytest.raises(DeliveryError):
                untrusted_sender.send(build_message())
    assert server.received == [(build_message("8859/1"), "")]


@pytest.mark.parametrize("terminator", [b"\r", b"\r\n", b"\n"])
@pytest.mark.parametrize("code", ["AA", "CA"])
def test_accept_ack_completes_delivery(code, terminator):
    with run_mock_tcp_server(build_ack_frame(code).replace(b"\r", terminator)) as port:
        assert create_ris_sender(port).send(build_message()) is None


@pytest.mark.parametrize(
    ("response", "expected_message"),
    [
        (build_ack_frame("AE"), "is AE"),
        (build_ack_frame("AR"), "is AR"),
        (build_ack_frame("AA", "ANOTHER"), "not an acknowledgement of this"),
        (encode_frame(b"OK"), "not an acknowledgement of this"),
        (encode_frame(b""), "not an acknowledgement of this"),
        (b"", "closed with no acknowledgement"),
        (None, "timed out"),
    ],
)
def test_invalid_ack_raises_delivery_error(response, expected_message):
    limits = {"timeout_seconds": 0.3} if response is None else {}
    with (
        run_mock_tcp_server(response) as port,
        pytest.raises(DeliveryError, match=expected_message) as exc_info,
    ):
        create_ris_sender(port, limits=limits).send(build_message())
    assert "Doe" not in str(exc_info.value)


def test_framing_character_in_payload_is_rejected():
    with run_mllp_server() as server, pytest.raises(DeliveryError, match="framing character"):
        create_ris_sender(server.port).send(build_message(name="A\x1c\r\x0bMSH"))
    assert not server.received


def test_refused_connection_raises_delivery_error():
    with pytest.raises(DeliveryError, match="connection refused"):
        create_ris_sender(find_free_port()).send(build_message())


PAYLOADS = st.binary(max_size=200).map(lambda data: data.translate(None, b"\x0b\x1c"))


@given(st.lists(PAYLOADS, max_size=5), st.integers(1, 300))
def test_frames_are_reassembled_from_any_chunk_size(payloads, size):
    stream = b"\r\n".join(map(encode_frame, payloads))
    # SOCK_SEQPACKET preserves the chunk boundaries.
    reader, writer = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with reader, writer:
        size = max(size, len(stream) // 50)
        for offset in range(0, len(stream), size):
            writer.send(stream[offset : offset + size])
        writer.close()
        assert list(read_frames(reader, 1, 60)) == payloads


@pytest.fixture(scope="module")
def mllp_server():
    with run_mllp_server() as server:
        yield server


@given(PAYLOADS, st.sampled_from([b"", b"MSH", b"MSH|^~\\&", b"MSH|^~\\&" + b"|" * 16]))
def test_any_frame_is_acknowledged(mllp_server, payload, start):
    with socket.create_connection(("127.0.0.1", mllp_server.port)) as client:
        client.sendall(encode_frame(start + payload))
        assert b"\rMSA" in next(read_frames(client, 64, 60))
