"""Cold commands against importing their libraries. Run as `python -m benchmarks.startup`."""

import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.measure import ResourceUsage, measure_prognode, measure_python, print_ratio
from node.demo.breast import write_breast_study

ROUND_COUNT = 5


def compare_with_imports(title: str, measure: Callable[[], ResourceUsage], *modules: str) -> None:
    statement = f"import {', '.join(modules)}"
    rounds = [(measure(), measure_python("-c", statement)) for _ in range(ROUND_COUNT)]
    own_seconds, peer_seconds = (
        statistics.median(usage.seconds for usage in usages) for usages in zip(*rounds, strict=True)
    )
    print_ratio(title, own_seconds, f"`{statement}`", peer_seconds)


def measure_replay(study_directory: Path) -> ResourceUsage:
    with tempfile.TemporaryDirectory() as output_directory:
        return measure_prognode("replay", study_directory, "--out", output_directory)


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        config = ("--config", Path(temporary_directory, "config.toml"))
        measure_prognode("init", *config)
        for command in (("--help",), ("status", *config), ("worklist", *config)):
            compare_with_imports(f"`{command[0]}`", partial(measure_prognode, *command), "pydicom")
        write_breast_study(study_directory := Path(temporary_directory, "study"))
        compare_with_imports(
            "`replay` of one small study",
            partial(measure_replay, study_directory),
            *("numpy", "SimpleITK", "pydicom"),
        )


if __name__ == "__main__":
    main()
