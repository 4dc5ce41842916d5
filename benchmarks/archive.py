"""Scaling of `replay`, `cohort` and `evaluate` with the study count, and of `replay` with cores.

Run as `python -m benchmarks.archive`. Times include start-up.
"""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.measure import (
    ResourceUsage,
    measure_prognode,
    measure_python,
    print_ratio,
    print_speedup,
)
from node.demo.breast import BreastStudy, write_breast_study
from node.demo.scanner import Visit
from tests.support.manifests import export_study, write_manifest

STUDY_COUNTS = (2, 20)


def write_archive(directory: Path) -> None:
    """Write unilateral studies as DICOM and as NIfTI, and a manifest for each study count."""
    rows = []
    for index in range(STUDY_COUNTS[1]):
        study = BreastStudy(Visit(patient_id=f"P{index}"), breasts="left", seed=index)
        generated = write_breast_study(directory / "dicom" / str(index), study)
        rows.append(export_study(generated, directory, f"P{index}"))
    for study_count in STUDY_COUNTS:
        write_manifest(directory / f"{study_count}.csv", rows[:study_count])


def measure_replay(directory: Path, study_count: int, core_count: int = 2) -> ResourceUsage:
    studies = [directory / "dicom" / str(index) for index in range(study_count)]
    original_affinity = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(original_affinity)[:core_count])
    try:
        return measure_prognode("replay", *studies, "--out", tempfile.mkdtemp(dir=directory))
    finally:
        os.sched_setaffinity(0, original_affinity)


def measure_cohort(directory: Path, study_count: int) -> ResourceUsage:
    output_directory = directory / f"cohort-{study_count}"
    return measure_prognode(
        *("cohort", directory / f"{study_count}.csv", "--features", "shrinkage", "--real-ids"),
        *("--out", output_directory / "cohort.csv", "--work-dir", output_directory / "work"),
    )


def measure_evaluation(directory: Path, study_count: int) -> ResourceUsage:
    manifest = directory / f"{study_count}.csv"
    return measure_prognode("evaluate", manifest, "--out", directory / f"evaluate-{study_count}")


def compare_study_counts(label: str, measure: Callable[[int], ResourceUsage]) -> ResourceUsage:
    """Print the time and memory of the larger run against the smaller; return the larger."""
    small_run, large_run = map(measure, STUDY_COUNTS)
    title, peer_name = f"{label} {STUDY_COUNTS[1]} small studies", f"{STUDY_COUNTS[0]} studies"
    print_ratio(title, large_run.seconds, peer_name, small_run.seconds)
    print_ratio(f"{title}, peak memory", large_run.peak_mb, peer_name, small_run.peak_mb, "MB")
    return large_run


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        write_archive(directory)
        two_core_run = compare_study_counts("`replay` of", partial(measure_replay, directory))
        print_speedup(
            f"`replay` of {STUDY_COUNTS[1]} small studies on two cores",
            two_core_run.seconds,
            "One core",
            measure_replay(directory, STUDY_COUNTS[1], core_count=1).seconds,
        )
        # Compiles the feature kernels, if this is the installation's first run.
        measure_python("-c", "import pipelines.features.extraction")
        compare_study_counts("`cohort` from a manifest of", partial(measure_cohort, directory))
        compare_study_counts("`evaluate` of", partial(measure_evaluation, directory))


if __name__ == "__main__":
    main()
