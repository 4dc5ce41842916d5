import contextlib
import os
import re
import signal
import subprocess
import sys
from importlib.util import find_spec

import psutil
import pytest

from tests.support.batch import run_in_process, write_small_breast_study
from tests.support.environment import find_free_port, require, wait_until


@pytest.fixture(scope="module")
def reference_output(rectal_archive, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("uninterrupted")
    with contextlib.chdir(output_directory):
        run_in_process("replay", rectal_archive, "--out", output_directory)
    return output_directory


@contextlib.contextmanager
def start_module(*command):
    arguments = [sys.executable, "-m", *map(str, command)]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_studies(output_directory, study_count):
    wait_until(
        lambda: len(list(output_directory.glob("*/findings.json"))) >= study_count,
        f"{study_count} studies",
    )


def assert_outputs_equal(output_directory, reference_output):
    for name in ["studies.csv", *reference_output.glob("*/findings.json")]:
        name = (reference_output / name).relative_to(reference_output)
        assert (output_directory / name).read_text() == (reference_output / name).read_text()
    assert len(list(output_directory.glob("*/*.dcm"))) == 3 * 8


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_interrupted_replay_resumes_with_same_output(
    rectal_archive, reference_output, tmp_path, signal_number
):
    command = ("replay", rectal_archive, "--out", tmp_path / "out", "--workers", 1)
    with start_module("node", *command) as replay_process:
        wait_for_studies(tmp_path / "out", 3)
        replay_process.send_signal(signal_number)
        assert replay_process.wait() in (-signal.SIGKILL, 130)
    counts = re.search(r"(\d+) analysed, (\d+) unchanged", run_in_process(*command).stdout)
    assert int(counts[2]) >= 2
    assert_outputs_equal(tmp_path / "out", reference_output)


@pytest.mark.parametrize(
    ("signal_number", "expected_status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)]
)
def test_interrupted_retrieval_leaves_no_images(tmp_path, orthanc, signal_number, expected_status):
    orthanc.upload_files(write_small_breast_study(tmp_path / "study").paths)
    orthanc.add_modality("node", "PROGNODE", find_free_port())
    command = ("replay", f"dicom://ORTHANC@127.0.0.1:{orthanc.port}", "--out", "out")

    def list_images():
        return [name for *_, names in os.walk("out/.work") for name in names if ".dcm" in name]

    with start_module("node", *command, "--workers", 1) as replay_process:
        wait_until(list_images, "the first image")
        replay_process.send_signal(signal_number)
        assert replay_process.wait() == expected_status
    if signal_number == signal.SIGKILL:
        assert "Studies: 1 " in run_in_process(*command).stdout
    assert not list_images()


def test_coordinator_imports_no_imaging_library(rectal_archive):
    code = "import sys, node.cli; node.cli.app(standalone_mode=False); print(*sys.modules)"
    command = [sys.executable, "-c", code, "replay", rectal_archive / "0", "--out", "out"]
    stdout = subprocess.check_output(command, text=True)
    assert "1 analysed" in stdout
    assert not {"pydicom", "SimpleITK", "scipy"} & set(stdout.split())


def test_killed_local_worker_is_replaced(rectal_archive, reference_output, tmp_path):
    with start_module(
        "node", "replay", rectal_archive, "--out", "out", "--workers", 1
    ) as replay_process:
        wait_for_studies(tmp_path / "out", 2)
        children = psutil.Process(replay_process.pid).children()
        next(child for child in children if "--multiprocessing-fork" in child.cmdline()).kill()
        assert replay_process.wait() == 0
    assert_outputs_equal(tmp_path / "out", reference_output)


def test_dask_output_matches_local_after_worker_loss(rectal_archive, reference_output, tmp_path):
    require(find_spec("distributed"), "the dask extra is not installed")
    import distributed

    port = find_free_port()
    address = f"tcp://127.0.0.1:{port}"
    loopback_options = (
        "--host",
        "127.0.0.1",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
    )
    worker_command = ("dask", "worker", address, *loopback_options, "--nthreads", 1, "--no-nanny")
    cohort_command = ("cohort", rectal_archive, "--features", "rectal", "--out")
    with (
        start_module("dask", "scheduler", *loopback_options, "--port", port),
        start_module(*worker_command) as killed_worker,
        start_module(*worker_command),
    ):
        with distributed.Client(address, timeout=180) as client:
            client.wait_for_workers(2)
        run_in_process(*cohort_command, "cluster.csv", "--scheduler", address)
        with start_module(
            "node", "replay", rectal_archive, "--out", "out", "--scheduler", address
        ) as replay_process:
            wait_for_studies(tmp_path / "out", 2)
            killed_worker.kill()
            assert replay_process.wait() == 0
    assert_outputs_equal(tmp_path / "out", reference_output)
    run_in_process(*cohort_command, "local.csv")
    assert (tmp_path / "cluster.csv").read_text() == (tmp_path / "local.csv").read_text()
