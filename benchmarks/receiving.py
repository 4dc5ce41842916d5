"""Durable C-STORE of 800 slices from `storescu`, against Orthanc, which also syncs.

Run as `python -m benchmarks.receiving`. Each figure is the best of three interleaved rounds.
"""

import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pydicom
from pydicom.uid import generate_uid

from benchmarks.measure import print_speedup
from node.demo.breast import BreastStudy, write_breast_study
from node.store.erasure import erase_study
from node.store.studies import find_study
from node.workflow.commands import rerun_study
from tests.support.environment import find_program
from tests.support.node_process import SENDER_AE_TITLE, NodeProcess, start_node
from tests.support.orthanc import OrthancServer, start_orthanc

SLICE_COUNT, IMAGE_SIZE, ROUND_COUNT = 800, 512, 3


def write_slices(directory: Path, template: Path) -> tuple[str, list[Path]]:
    dataset = pydicom.dcmread(template)
    dataset.Rows = dataset.Columns = IMAGE_SIZE
    dataset.StudyInstanceUID, dataset.PatientID = generate_uid(), "BENCHMARK"
    dataset.PixelData = (
        np.random.default_rng(0).integers(0, 999, IMAGE_SIZE**2, np.uint16).tobytes()
    )
    directory.mkdir()
    for index in range(SLICE_COUNT):
        dataset.SOPInstanceUID = generate_uid()
        dataset.save_as(directory / f"{index}.dcm", enforce_file_format=True)
    return dataset.StudyInstanceUID, sorted(directory.iterdir())


def time_storescu(
    server: NodeProcess | OrthancServer, paths: list[Path], sender_count: int
) -> float:
    command = [find_program("storescu"), "-R", "-aet", SENDER_AE_TITLE, "-aec", server.ae_title]
    command += ["127.0.0.1", str(server.port)]
    os.sync()
    start = time.perf_counter()
    processes = [
        subprocess.Popen([*command, *paths[index::sender_count]]) for index in range(sender_count)
    ]
    if any([sender.wait() for sender in processes]):  # noqa: C419
        raise SystemExit("storescu failed")
    return time.perf_counter() - start


def time_prognode(node: NodeProcess, study_uid: str, paths: list[Path], sender_count: int) -> float:
    seconds = time_storescu(node, paths, sender_count)
    with node.open_store() as store:
        erase_study(store, study_uid, "benchmark")
    return seconds


def time_orthanc(orthanc: OrthancServer, paths: list[Path], sender_count: int) -> float:
    seconds = time_storescu(orthanc, paths, sender_count)
    for study in orthanc.request("GET", "/studies").json():
        orthanc.request("DELETE", f"/studies/{study}")
    return seconds


def time_during_analysis(
    node: NodeProcess, background_uid: str, study_uid: str, paths: list[Path]
) -> float:
    """Return one sender's elapsed seconds while an analysis runs continuously."""
    command = node.build_storescu_command(paths, "-R")
    with node.open_store() as store:
        rerun_study(store, background_uid, "benchmark")
        node.wait_until(
            lambda: find_study(store, background_uid).state == "analysing", "an analysis"
        )
        start, sender = time.perf_counter(), subprocess.Popen(command)
        while True:
            rerun_study(store, background_uid, "benchmark")
            try:
                sender.wait(0.5)
                break
            except subprocess.TimeoutExpired:
                continue
        seconds = time.perf_counter() - start
        erase_study(store, study_uid, "benchmark")
    return seconds


def main() -> None:
    # DCMTK, which Orthanc also uses, otherwise stalls 40 ms per instance.
    os.environ["TCP_NODELAY"] = "1"
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        background_study = write_breast_study(
            directory / "busy", BreastStudy(pixel_mm=1, slice_mm=2, motion_mm=2)
        )
        study_uid, paths = write_slices(directory / "slices", background_study.paths[0])
        settings = {"quiet_seconds": 600, "worker_niceness": 10}
        with (
            start_orthanc(directory / "orthanc") as orthanc,
            start_node(directory / "node", node=settings) as node,
        ):
            node.send_files(background_study.paths)
            with node.open_store() as store:
                rerun_study(store, background_study.study_uid, "benchmark")
            node.wait_until_idle()
            idle_seconds = {}
            for sender_count in (1, 8):
                timings = [
                    (
                        time_prognode(node, study_uid, paths, sender_count),
                        time_orthanc(orthanc, paths, sender_count),
                    )
                    for _ in range(ROUND_COUNT)
                ]
                idle_seconds[sender_count], orthanc_seconds = map(min, zip(*timings, strict=True))
                label = f"Receiving {SLICE_COUNT} slices, {sender_count} sending"
                print_speedup(label, idle_seconds[sender_count], "Orthanc", orthanc_seconds)
            loaded_seconds = min(
                time_during_analysis(node, background_study.study_uid, study_uid, paths)
                for _ in range(ROUND_COUNT)
            )
            label = f"Receiving {SLICE_COUNT} slices during an analysis"
            print_speedup(label, loaded_seconds, "Idle", idle_seconds[1])


if __name__ == "__main__":
    main()
