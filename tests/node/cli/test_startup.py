import subprocess
import sys

from node import __version__
from tests.support.environment import run_prognode


def test_version_option_prints_the_version():
    assert run_prognode("--version").stdout == f"prognode {__version__}\n"


def test_cli_import_loads_no_heavy_libraries():
    code = "import sys, node.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "pandas", "pydicom", "pydantic", "sklearn", "SimpleITK"} & set(loaded)


def test_node_process_loads_no_analysis_libraries():
    code = "import sys, node.service; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"pandas", "sklearn", "SimpleITK", "highdicom", "onnxruntime"} & set(loaded)
