"""Test helpers for external programs, ports, polling and the CLI."""

import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

PROJECT_ROOT = Path(__file__).resolve().parents[2]
# Below the ephemeral ports, which the kernel may assign before a test's server has bound one.
PORT_RANGE, PORT_BLOCK_SIZE = range(20_000, 32_000), 500


def require(condition, reason):
    """Skip the test with `reason` if `condition` is false; in CI, fail instead."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def find_program(name):
    """Return the path of the executable `name`, from the system or the virtual environment."""
    # pynetdicom installs scripts with DCMTK's names, so search the system directories first.
    directories = ["/usr/bin", "/usr/sbin", os.environ["PATH"], str(Path(sys.executable).parent)]
    path = shutil.which(name, path=os.pathsep.join(directories))
    require(path, f"{name} is not installed")
    return path


def _try_bind(probe_socket, port):
    try:
        probe_socket.bind(("127.0.0.1", port))
    except OSError:
        return False
    return True


def _iter_free_ports():
    """Yield ports from blocks that this process claims by keeping their first port bound."""
    for first_port in PORT_RANGE[::PORT_BLOCK_SIZE]:
        with socket.socket() as lock_socket:
            if not _try_bind(lock_socket, first_port):
                continue
            for port in range(first_port + 1, first_port + PORT_BLOCK_SIZE):
                with socket.socket() as probe_socket:
                    is_free = _try_bind(probe_socket, port)
                if is_free:
                    yield port


_free_ports = _iter_free_ports()


def find_free_port():
    """Return a port that neither the kernel nor another test process will assign."""
    return next(_free_ports)


def wait_until(condition, description, timeout_seconds=180):
    """Poll `condition` for up to `timeout_seconds`, and return its first truthy value."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        time.sleep(0.1)
    return value


def run_prognode(*arguments, expected_status=0, **options):
    """Run the CLI in a subprocess, and assert that it exits with `expected_status`."""
    command = [sys.executable, "-m", "node", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == expected_status, result.stdout + result.stderr
    return result
