import re

import pydicom
import pytest
from PIL import Image

from tests.support.environment import run_prognode


def test_demo_completes_round_trip(tmp_path):
    output = run_prognode("demo", cwd=tmp_path).stdout
    known, measured = re.search(r"is ([\d.]+) ml; the node measured ([\d.]+) ml", output).groups()
    assert float(measured) == pytest.approx(float(known), rel=0.1)
    assert re.search(r"Pathological complete response: \d+%", output)
    for expected in ("high", "not-assessed", "Partial response", "log in as demo"):
        assert expected in output
    directory = tmp_path / "demo-output"
    returned = [pydicom.dcmread(path).Modality for path in (directory / "pacs").iterdir()]
    assert (returned.count("SR"), returned.count("SEG")) == (4, 2)
    assert Image.open(directory / "outline.png").width > 500


def test_demo_rejects_nonempty_directory(tmp_path):
    (tmp_path / "config.toml").write_text("[node]\n")
    assert (
        "not an empty directory"
        in run_prognode("demo", "--out", tmp_path, expected_status=1).stderr
    )
    assert (tmp_path / "config.toml").read_text() == "[node]\n"
