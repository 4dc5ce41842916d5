import re
import subprocess
import sys

from tests.support.environment import PROJECT_ROOT, find_program
from tests.support.orthanc import is_docker_available


def test_no_data_loss_under_fault_injection():
    if not is_docker_available():
        find_program("Orthanc")
    # A subprocess, because the soak configures the fork server of its process.
    command = [sys.executable, "-m", "benchmarks.soak", "--kills=15", "--senders=2", "--seed=4"]
    process = subprocess.run(command, capture_output=True, text=True, cwd=PROJECT_ROOT)
    assert process.returncode == 0, process.stdout + process.stderr
    rows = re.findall(r"^(.+?) {2,}(\d+)$", process.stdout, re.MULTILINE)
    counts = {name: int(count) for name, count in rows}
    assert counts["nodes killed"] + counts["workers killed"] == 15
    assert counts["Orthanc stops"] and counts["associations dropped"]
    assert counts["studies with their lesion reported"] == counts["studies"] >= 2
