"""Timing whole commands, and printing rows of the tables."""

import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
# A child inherits its parent's peak memory, so a small intermediate process starts it.
_MEASUREMENT_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


class ResourceUsage(NamedTuple):
    seconds: float
    # Peak resident memory of the largest process.
    peak_mb: float


def measure_python(*arguments: object) -> ResourceUsage:
    """Run Python with `arguments` in a subprocess, and return its time and peak memory."""
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.run(
        [sys.executable, "-S", "-c", _MEASUREMENT_SCRIPT, *command],
        capture_output=True,
        text=True,
        cwd=ROOT,
    )
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{process.stderr}")
    return ResourceUsage(*map(float, process.stdout.split()))


def measure_prognode(*arguments: object) -> ResourceUsage:
    return measure_python("-m", "node", *arguments)


def unpack_dataset(name: str) -> Path:
    """Return the directory of the public data set `name`, unpacking it on first use."""
    directory = ROOT / ".realdata"
    if not (directory / name).is_dir():
        subprocess.run(["bash", ROOT.parent / "shared/data/unpack", directory, name], check=True)
    return directory / name


def time_call[T](
    function: Callable[[], T], clock: Callable[[], float] = time.perf_counter
) -> tuple[float, T]:
    start = clock()
    result = function()
    return clock() - start, result


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_speedup(title: str, own_seconds: float, peer_name: str, peer_seconds: float) -> None:
    ratio_cell = f"{peer_seconds / own_seconds:.2f}× as fast"
    print_row(title, f"{own_seconds:.2f} s", f"{peer_name}: {peer_seconds:.2f} s", ratio_cell)


def print_ratio(
    title: str, own_value: float, peer_name: str, peer_value: float, unit: str = "s"
) -> None:
    """Print a row for a time or size, as a multiple of `peer_value`."""
    ratio, digits = own_value / peer_value, 0 if min(own_value, peer_value) >= 100 else 2
    peer_cell = f"{peer_name}: {peer_value:.{digits}f} {unit}"
    print_row(title, f"{own_value:.{digits}f} {unit}", peer_cell, f"{ratio:.2f}× as much")
