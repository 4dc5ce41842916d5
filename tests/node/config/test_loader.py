import re
import tomllib

import pytest

from docs.generate import generate_files
from node.config.loader import Config, ConfigError, load_config
from node.config.template import render_default_config
from tests.support.environment import PROJECT_ROOT, run_prognode


def load_config_text(tmp_path, text):
    (tmp_path / "config.toml").write_text(text, encoding="utf-8")
    return load_config(tmp_path / "config.toml")


@pytest.mark.parametrize("path", generate_files(), ids=lambda path: path.name)
def test_generated_files_are_current(path):
    assert path.read_text(encoding="utf-8") == generate_files()[path], "run `make docs`"


def test_init_writes_defaults_without_overwriting(tmp_path):
    run_prognode("init", cwd=tmp_path)
    text = (tmp_path / "config.toml").read_text()
    assert text == (PROJECT_ROOT / "config.toml").read_text()
    assert (tmp_path / "config.toml").stat().st_mode & 0o777 == 0o600
    assert Config.model_validate(tomllib.loads(text)) == Config()
    assert "exists" in run_prognode("init", cwd=tmp_path, expected_status=1).stderr


def test_commented_examples_are_valid(tmp_path):
    config = load_config_text(
        tmp_path, re.sub(r"(?m)^# (\[\[|\w+ = [^…\n]+$)", r"\1", render_default_config())
    )
    assert config.peers[0].ae_title == "ORTHANC"
    assert len(config.triage.rules) > len(Config().triage.rules)


def test_paths_are_relative_to_config_directory(tmp_path):
    assert load_config_text(tmp_path, "\ufeff[node]\r\n").node.data_dir == tmp_path / "data"


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("[node]\nquiet_secs = 5", "Did you mean quiet_seconds?"),
        ("[Node]\nport = 5", "Did you mean node?"),
        ("[[peers]]\nname='a'\nhost='h'\nae_titel='A'", "peers[1].ae_titel: unknown setting"),
        ("[node]\nport = 'many'", "node.port: Input should be a valid integer"),
        ("[node\n", "line 1"),
        ("[node]\nport =\u00a05", "Retype the no-break space"),
        ("[node]\nae_title = \u201cA\u201d", "Retype the left double quotation mark"),
        (
            "[[analysis.body_parts]]\ndescription=''\nbody_part='breast'",
            "body_parts[1].description",
        ),
        ("[[ris]]\nname='a'\nhost='h'\nport=1\n" * 2, "the name 'a' is used by 2"),
    ],
)
def test_invalid_config_reports_cause(tmp_path, text, expected_message):
    with pytest.raises(ConfigError, match=re.escape(expected_message)):
        load_config_text(tmp_path, text)


def test_error_message_omits_secret(tmp_path):
    with pytest.raises(ConfigError) as exc_info:
        load_config_text(tmp_path, "[[dicomweb]]\nname='a'\nurl='http://h'\npasword='hunter2'")
    assert "hunter2" not in str(exc_info.value)
