"""A whole study to stored results, against the usual script; its memory; and re-scoring it.

Run as `python -m benchmarks.whole_study`. Both sides start cold, as commands, and score the same
50-feature model. Re-scoring is timed in a running node, until its new SR is stored. `--all` also
times the script and re-scoring on the large study, which takes five minutes more.
"""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pydicom

from benchmarks.measure import (
    ResourceUsage,
    measure_prognode,
    measure_python,
    print_ratio,
    print_speedup,
    unpack_dataset,
)
from node.clinical.table import load_clinical_table
from node.demo.breast import BreastStudy, write_breast_study
from node.demo.breast_phantom import Mass
from node.store.status import is_store_idle
from node.workflow.commands import record_clinical_values, rerun_study
from pipelines.features.sets import load_feature_set
from tests.support.node_process import NodeProcess

FEATURE_COUNT, TRAINING_PATIENT_COUNT, ROUND_COUNT = 50, 60, 3
LARGE_STUDY_SHAPE = (160, 512, 512)


class BenchmarkStudy(NamedTuple):
    title: str
    directory: Path
    dce_directories: list[str]
    early_phase_index: int
    directories_by_role: dict[str, str]


def write_large_study(directory: Path) -> BenchmarkStudy:
    study = BreastStudy(
        masses=(Mass(radii=(18, 16, 14)),),
        pixel_mm=304 / LARGE_STUDY_SHAPE[2],
        slice_mm=112 / LARGE_STUDY_SHAPE[0],
        square=True,
        post_seconds=(40, 120, 210, 330, 450),
        motion_mm=2,
        t2=True,
        adc=True,
    )
    write_breast_study(directory, study)
    phases = [f"dce-{phase}" for phase in range(6)]
    return BenchmarkStudy("large study", directory, phases, 2, {"T2": "t2", "ADC": "adc"})


def install_model(case: BenchmarkStudy, node: NodeProcess) -> None:
    """Install a model of 50 random features, trained on synthetic rows similar to `case`."""
    table, rng = node.directory / "cohort.csv", np.random.default_rng(0)
    measure_prognode(
        *("cohort", case.directory, "--features", "shrinkage", "--real-ids"),
        *("--out", table, "--work-dir", node.directory / "work"),
    )
    lesion = pd.read_csv(table, dtype={"patient_id": str}).iloc[0]
    values = lesion.filter(regex="^(DCE|T2|ADC)_").dropna().astype(float)
    values = values[values != 0].sample(FEATURE_COUNT, random_state=0)
    response = np.arange(TRAINING_PATIENT_COUNT) % 2
    noise = rng.normal(response[:, None] - 0.5, 1, (TRAINING_PATIENT_COUNT, FEATURE_COUNT))
    patients = pd.DataFrame(values.to_numpy() * (1 + 0.3 * noise), columns=values.index)
    metadata = lesion[["pipeline", "synthetic", "feature_set", "feature_fingerprint"]]
    patients.assign(response=response, **metadata).to_csv(table, index=False)
    model = node.directory / "fifty"
    measure_prognode(
        "train", table, "--recipe", "auto", "--target", "response", "--rounds", 1, "--out", model
    )
    inputs = json.loads((model / "card.json").read_text())["inputs"]
    assert len(inputs) == FEATURE_COUNT
    node.run_command("models", "install", model)
    (node.directory / "values.csv").write_text(f"patient_id,hr,her2\n{lesion.patient_id},1,0\n")
    node.run_command("clinical", "import", node.directory / "values.csv")


def measure_replay(case: BenchmarkStudy, node: NodeProcess) -> ResourceUsage:
    usage = measure_prognode(
        "replay", case.directory, "--out", node.directory / "results", "--config", node.config_path
    )
    predictions = load_findings(node)["predictions"]
    assert any(item["model"] == "fifty" and "probability" in item for item in predictions)
    images = (pydicom.dcmread(path, stop_before_pixels=True) for path in list_study_files(case))
    pixel_count = sum(item.Rows * item.Columns for item in images if item.Modality == "MR")
    title = f"Peak memory of a worker, {case.title}"
    print_ratio(title, usage.peak_mb, "Its pixels", 2 * pixel_count / 2**20, "MB")
    return usage


def load_findings(node: NodeProcess) -> dict[str, Any]:
    return json.loads(next(node.directory.glob("results/*/findings.json")).read_text())


def compare_with_baseline(case: BenchmarkStudy, node: NodeProcess, own_seconds: float) -> None:
    job = {
        "dce": [str(case.directory / name) for name in case.dce_directories],
        "early": case.early_phase_index,
        "more": {
            role: str(case.directory / name) for role, name in case.directories_by_role.items()
        },
        "centre": load_findings(node)["lesions"][0]["centre_lps_mm"],
        "parameters": load_feature_set("shrinkage").parameters,
        "model": str(node.directory / "fifty"),
        "out": str(node.directory),
    }
    (node.directory / "job.json").write_text(json.dumps(job))
    peer_usage = measure_python("-m", "benchmarks.baseline", node.directory / "job.json")
    print_speedup(f"Whole study, {case.title}", own_seconds, "The usual script", peer_usage.seconds)


def list_study_files(case: BenchmarkStudy) -> list[Path]:
    return [path for path in case.directory.rglob("*") if path.is_file()]


def measure_rescoring(case: BenchmarkStudy, node: NodeProcess) -> None:
    node.send_files(list_study_files(case))
    node.wait_until_idle()
    uid = pydicom.dcmread(list_study_files(case)[0], stop_before_pixels=True).StudyInstanceUID
    with node.open_store() as store:

        def time_until_idle(action: Callable[[], object]) -> float:
            start = time.perf_counter()
            action()
            while not is_store_idle(store):
                time.sleep(0.005)
            return time.perf_counter() - start

        first_version, scoring_seconds, analysis_seconds = node.get_result(uid).version, [], []
        hormone_receptor, her2 = load_clinical_table(node.directory / "values.csv").values[:2]
        for index in range(ROUND_COUNT):
            changed = [hormone_receptor._replace(value=float(index % 2)), her2]
            scoring_seconds.append(
                time_until_idle(lambda new=changed: record_clinical_values(store, new, "us"))
            )
            analysis_seconds.append(time_until_idle(lambda: rerun_study(store, uid, "us")))
        assert node.get_result(uid).version == first_version + ROUND_COUNT
    own_seconds, peer_seconds = map(statistics.median, (scoring_seconds, analysis_seconds))
    print_speedup(f"Re-scoring, {case.title}", own_seconds, "Analysing again", peer_seconds)


def measure_study(case: BenchmarkStudy, directory: Path, with_peers: bool) -> float:
    """Print the rows of `case`, and return the seconds that its replay took."""
    node = NodeProcess(directory)
    install_model(case, node)
    seconds = measure_replay(case, node).seconds
    if with_peers:
        compare_with_baseline(case, node, seconds)
        try:
            node.start()
            measure_rescoring(case, node)
        finally:
            node.stop()
    return seconds


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory, phases = Path(temporary_directory), ["pre", "first-pass", "fourth-pass"]
        real = BenchmarkStudy("`breast-axial`", unpack_dataset("breast-axial"), phases, 1, {})
        real_seconds = measure_study(real, directory / "real-node", with_peers=True)
        large = write_large_study(directory / "large")
        large_seconds = measure_study(large, directory / "large-node", "--all" in sys.argv)
        print_ratio(f"Whole study, {large.title}", large_seconds, real.title, real_seconds)


if __name__ == "__main__":
    main()
