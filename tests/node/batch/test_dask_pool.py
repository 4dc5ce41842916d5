"""Limits and failures on a Dask cluster with one worker thread."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest

from node.batch.errors import BatchError
from node.batch.executor import open_dask_pool
from node.config.settings import NodeSettings
from node.worker import WorkerError
from tests.support.environment import PROJECT_ROOT, find_free_port, require


@pytest.fixture
def cluster():
    """Yield the scheduler's address and process, and the process of its supervised worker."""
    require(find_spec("distributed"), "the dask extra is not installed")
    port = find_free_port()
    address = f"tcp://127.0.0.1:{port}"
    options = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    processes = [
        subprocess.Popen([sys.executable, "-m", "dask", *command, *options], cwd=PROJECT_ROOT)
        for command in (["scheduler", "--port", str(port)], ["worker", address, "--nthreads", "1"])
    ]
    yield address, *processes
    for process in processes:
        process.kill()
        process.wait()


def test_limits_apply_per_task_and_lost_workers_end_run(cluster, monkeypatch):
    address, _, worker = cluster
    default_settings, short_timeout = NodeSettings(), NodeSettings(worker_seconds=3)
    with open_dask_pool(address) as pool, ThreadPoolExecutor() as executor:
        stuck_task = executor.submit(pool.run, time.sleep, 500, NodeSettings(worker_seconds=4))
        time.sleep(0.5)
        # This task is queued for longer than its own timeout.
        assert pool.run(abs, -1, short_timeout) == 1
        with pytest.raises(WorkerError, match="longer than 4 s"):
            stuck_task.result()
        with pytest.raises(WorkerError, match="more than 200 MB"):
            allocation = "import time; x = b'x' * 2**28; time.sleep(500)"
            pool.run(exec, allocation, NodeSettings(worker_memory_mb=200))

    with pytest.raises(BatchError, match="has no workers"), open_dask_pool(address) as pool:
        monkeypatch.setattr("node.batch.executor.DASK_POLL_INTERVAL_SECONDS", 0.1)
        monkeypatch.setattr("node.batch.executor.DASK_WORKER_TIMEOUT_SECONDS", 0)
        worker.kill()
        pool.run(time.sleep, 500, default_settings)


def test_lost_scheduler_ends_run_with_message(cluster):
    address, scheduler, _ = cluster
    with pytest.raises(BatchError, match="no longer reachable"), open_dask_pool(address) as pool:
        pool.run(
            exec, f"import os, time; os.kill({scheduler.pid}, 9); time.sleep(500)", NodeSettings()
        )
