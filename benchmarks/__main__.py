"""Prints the rows of docs/performance.md. To run some modules: `python -m benchmarks archive`."""

import subprocess
import sys
from functools import partial

from benchmarks.measure import ROOT, print_row, time_call

BENCHMARK_NAMES = (
    "whole_study",
    "receiving",
    "features",
    "startup",
    "registration",
    "training",
    "archive",
    "reading",
    "results",
    "clinical_import",
    "scale",
)


def main(*names: str) -> None:
    if unknown_names := set(names) - set(BENCHMARK_NAMES):
        sys.exit(f"No benchmark is named {min(unknown_names)}: use {', '.join(BENCHMARK_NAMES)}.")
    print_row("Work", "Prognode", "Against", "Ratio")
    print("|---|---|---|---|", flush=True)
    failed_names = []
    for name in names or BENCHMARK_NAMES:
        command = [sys.executable, "-m", f"benchmarks.{name}"]
        seconds, exit_status = time_call(partial(subprocess.call, command, cwd=ROOT))
        print(f"{name} {'failed' if exit_status else 'ran'} in {seconds:.0f} s", file=sys.stderr)
        if exit_status:
            failed_names.append(name)
    if failed_names:
        sys.exit(f"These benchmarks failed: {', '.join(failed_names)}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
