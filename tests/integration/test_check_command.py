import socket

import pytest
import tomli_w
from pydicom import uid
from typer.testing import CliRunner

from node.cli import app
from node.config.loader import ConfigError, load_config
from node.network.sop_classes import VERIFICATION
from tests.support.environment import find_free_port
from tests.support.network import make_peer, run_mock_scp


@pytest.fixture
def run_check(tmp_path):
    def invoke_check(node=None, **sections):
        node = {"port": 0, "min_free_mb": 0} | (node or {})
        path = tmp_path / "config.toml"
        path.write_text(tomli_w.dumps({"node": node, "console": {"enabled": False}} | sections))
        path.chmod(0o644)
        result = CliRunner().invoke(app, ["check", "--config", str(path)], catch_exceptions=False)
        assert result.exit_code == ("failed   " in result.output)
        return " ".join(result.output.split())

    return invoke_check


def stringify_paths(section):
    return {name: str(path) for name, path in section.items()}


def test_valid_config_passes_without_writes(run_check, orthanc, certificates, tmp_path):
    orthanc.add_modality("node", "PROGNODE", find_free_port())
    dicomweb_settings = {"name": "web", "url": f"{orthanc.url}/dicom-web", "token": "hunter2"}
    with socket.create_server(("127.0.0.1", 0)) as ris:
        output = run_check(
            peers=[make_peer("ORTHANC", port=orthanc.port, send_results=True, fetch_priors="get")],
            dicomweb=[dicomweb_settings],
            ris=[{"name": "ris", "host": "127.0.0.1", "port": ris.getsockname()[1]}],
            tls=stringify_paths(certificates["node"]) | {"dicom": True},
        )
    assert "failed" not in output and "hunter2" not in output
    for subject in ("peer orthanc", "dicomweb web", "ris ris", "certificates", "disk", "models"):
        assert f"ok {subject}:" in output
    assert "holds a secret and every user can read it" in output
    assert not (tmp_path / "data").exists()


def test_all_failures_are_reported(run_check, tmp_path):
    closed_port = find_free_port()
    (tmp_path / "data" / "models" / "broken").mkdir(parents=True)
    dicomweb_settings = {
        "name": "web",
        "url": f"http://127.0.0.1:{closed_port}",
        "username": "me",
        "password": "pw1",
    }
    with run_mock_scp([VERIFICATION, uid.MRImageStorage, uid.Comprehensive3DSRStorage]) as port:
        output = run_check(
            node={"min_free_mb": 1e15, "port": port},
            hl7={"enabled": True, "port": port},
            peers=[
                make_peer("SCANNER", port=closed_port),
                make_peer("DOWN", port=closed_port, send_results=True),
                make_peer("PACS", port=port, send_results=True, fetch_priors="move"),
            ],
            dicomweb=[dicomweb_settings],
            triage={"rules": [{"model": "breast-node", "at_least": 0.6, "reason": "Nodes"}]},
            ris=[{"name": "ris", "host": "127.0.0.1", "port": closed_port}],
        )
    for expected_line in (
        "warning peer scanner: cannot connect",
        "failed peer down: cannot connect",
        "failed peer pacs: it does not accept seg, summary",
        "failed peer pacs: it does not offer Study Root C-FIND with C-MOVE",
        "failed dicomweb web:",
        "failed ris ris:",
        "failed disk:",
        "is not a bundle",
        "failed models: a triage rule names breast-node,",
        "another listener in the config has this port",
    ):
        assert expected_line in output
    assert "pw1" not in output


@pytest.mark.parametrize(
    ("certificate_name", "expected_line"),
    [
        ("expired", "failed certificates: tls.certificate expired on"),
        ("expiring", "warning certificates: tls.certificate expires on"),
    ],
)
def test_certificate_expiry_is_reported(run_check, certificates, certificate_name, expected_line):
    assert expected_line in run_check(tls=stringify_paths(certificates[certificate_name]))


@pytest.mark.parametrize(
    ("section", "expected_message"),
    [
        ({"peers": [make_peer("SEVENTEEN_LETTERS")]}, "1 to 16 ASCII"),
        ({"peers": [make_peer(host="127.0.0.1:104")]}, "no scheme or port"),
        ({"peers": [make_peer(also_from=["127.0.0.0/99"])]}, "also_from"),
        ({"dicomweb": [{"name": "a", "url": "http://me:hunter2@localhost"}]}, "without credent"),
        ({"dicomweb": [{"name": "a", "url": "localhost/dicom-web"}]}, "starts with http"),
        ({"dicomweb": [{"name": "a", "url": "http://localhost", "password": "hunter2"}]}, "togeth"),
        ({"hl7": {"encoding": "klingon"}}, "text encoding"),
    ],
)
def test_invalid_setting_error_omits_secret(tmp_path, section, expected_message):
    path = tmp_path / "config.toml"
    path.write_text(tomli_w.dumps(section))
    with pytest.raises(ConfigError, match=expected_message) as exc_info:
        load_config(path)
    assert "hunter2" not in str(exc_info.value)


@pytest.mark.parametrize(
    ("version", "level"),
    [
        ("3.40.1", "warning"),
        ("3.44.6", "ok"),
        ("3.46.1", "warning"),
        ("3.50.4", "warning"),
        ("3.50.7", "ok"),
        ("3.51.2", "warning"),
        ("3.51.3", "ok"),
        ("3.53.0", "ok"),
    ],
)
def test_sqlite_without_wal_reset_fix_is_reported(run_check, monkeypatch, version, level):
    monkeypatch.setattr("sqlite3.sqlite_version_info", tuple(map(int, version.split("."))))
    assert f"{level} sqlite: SQLite {version} " in run_check()
