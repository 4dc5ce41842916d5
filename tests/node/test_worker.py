import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

from node.worker import Worker, WorkerError
from tests.support.environment import wait_until


@pytest.fixture
def worker():
    with Worker() as new_worker:
        yield new_worker


def test_worker_is_reused_and_error_omits_arguments(worker):
    first_pid = worker.run(os.getpid)
    with pytest.raises(WorkerError, match="ValueError") as exc_info:
        worker.run(int, "Planted^Name")
    assert "Planted" not in str(exc_info.value)
    assert worker.run(os.getpid) == first_pid != os.getpid()


@pytest.mark.parametrize(
    ("call", "limits", "expected_message"),
    [
        ((signal.raise_signal, signal.SIGKILL), {}, r"crashed \(signal 9\)"),
        ((time.sleep, 500), {"timeout_seconds": 0.3}, "longer than 0.3 s"),
        ((exec, "import time; x = b'x' * 2**28; time.sleep(500)"), {"memory_mb": 200}, "200 MB"),
    ],
)
def test_worker_restarts_after_crash_or_exceeded_limit(worker, call, limits, expected_message):
    first_pid = worker.run(os.getpid)
    with pytest.raises(WorkerError, match=expected_message):
        worker.run(*call, **limits)
    assert not psutil.pid_exists(first_pid)
    assert worker.run(abs, -1) == 1


def test_warm_up_restarts_worker_or_raises(worker):
    worker.warm_up()
    process, _ = worker.start()
    process.kill()
    process.join()
    worker.warm_up()
    assert worker.is_warm
    with (
        Worker(["no_such_module"]) as broken_worker,
        pytest.raises(WorkerError, match="exit status 1"),
    ):
        broken_worker.warm_up()


def test_stop_interrupts_run_from_another_thread(worker):
    worker.run(os.getpid)
    threading.Timer(0.2, worker.stop).start()
    with pytest.raises(WorkerError):
        worker.run(time.sleep, 500)


def test_blocked_worker_exits_with_parent():
    script = (
        "import os; from node.worker import Worker; worker = Worker(); "
        "worker.run(exec, 'import os; print(os.getpid(), flush=True); sum(range(10**13))')"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        parent.kill()

    def is_dead():
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    try:
        wait_until(is_dead, "the orphaned worker to exit", timeout_seconds=60)
    finally:
        if not is_dead():
            child.kill()
