"""Benchmark of result writing and console rendering, for 50 versus 5 lesions.

The study is 512 × 512 × 160. Derived series are compared with one of a tenth of its slices. Times
are CPU times in a warm process.
"""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import print_ratio, time_call
from node.results.header import ReferencedSeries
from node.results.pdf import build_pdf
from node.results.sr import SegEvidence, build_sr
from node.results.writer import write_results
from pipelines.imaging.volume import Volume
from tests.support.console_client import ConsoleClient
from tests.support.result_builders import (
    PREDICTION,
    build_findings,
    build_lesion,
    build_noise_volume,
    build_reference,
)

REFERENCE = build_reference(shape=(160, 512, 512))
SOURCE_SERIES = ReferencedSeries(REFERENCE.series_uid, REFERENCE.frames)
CONSOLE_PAGES = {
    "Console study page": "/studies/1.2.3",
    "Console summary image": "/studies/1.2.3/summary.png",
    "Console kinetic curve": "/studies/1.2.3/curves/1.png",
}


def measure_cpu_time(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[float, Any]:
    return time_call(partial(function, *args, **kwargs), time.process_time)


def measure_best_time(function: Callable[..., Any], *args: Any) -> float:
    return min(measure_cpu_time(function, *args)[0] for _ in range(3))


def measure_operations(lesion_count: int, directory: Path) -> dict[str, float]:
    centers = [(8 + 2 * index, 20 + 9 * index, 490 - 9 * index) for index in range(lesion_count)]
    lesions = [
        build_lesion(
            REFERENCE,
            index,
            center,
            5,
            measurements={"ftv_ml": index / lesion_count, "extent_mm": index},
        )
        for index, center in enumerate(centers, 1)
    ]
    findings = build_findings([REFERENCE], lesions)
    write_seconds, first_version = measure_cpu_time(write_results, findings, directory)
    scored_findings = findings.model_copy(update={"predictions": (PREDICTION,)})
    rewrite_seconds, _ = measure_cpu_time(
        write_results, scored_findings, directory, version=2, previous=first_version
    )
    console = ConsoleClient(directory / "data")
    console.add_study(scored_findings)
    console.log_in()
    segs = [SegEvidence(first_version[0], lesions, SOURCE_SERIES)]
    return {
        "SEG, SR and summary": write_seconds,
        "A new SR and summary": rewrite_seconds,
        "Building an SR": measure_best_time(build_sr, scored_findings, segs, 2, ()),
        "PDF report": measure_best_time(build_pdf, scored_findings, 2),
    } | {
        name: measure_best_time(lambda url: console.client.get(url).raise_for_status(), url)
        for name, url in CONSOLE_PAGES.items()
    }


def measure_derived_series(slice_count: int, directory: Path) -> dict[str, float]:
    reference = build_reference(shape=(slice_count, *REFERENCE.shape[1:]))
    findings, volume = build_findings([reference], []), build_noise_volume(reference)
    indices = np.random.default_rng(0).integers(0, 1024, reference.shape, np.uint16)
    arguments_by_name = {
        "Subtraction series": {"subtractions": {0: volume}},
        "Kinetic series": {"kinetic_overlays": {0: Volume(indices, volume.grid)}},
    }
    return {
        name: measure_cpu_time(write_results, findings, directory, **arguments)[0]
        for name, arguments in arguments_by_name.items()
    }


def compare_sizes(measure: Callable[[int, Path], dict[str, float]], size: int, unit: str) -> None:
    """Print the timings that `measure` returns for ten times `size`, against those for `size`."""
    with tempfile.TemporaryDirectory() as directory:
        small, large = (measure(count, Path(directory, str(count))) for count in (size, 10 * size))
    for name, seconds in large.items():
        title = f"{name}, {10 * size} {unit}"
        print_ratio(title, 1000 * seconds, f"{size} {unit}", 1000 * small[name], "ms")


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_results(build_findings(), Path(temporary_directory))
    compare_sizes(measure_operations, 5, "lesions")
    compare_sizes(measure_derived_series, REFERENCE.shape[0] // 10, "slices")


if __name__ == "__main__":
    main()
