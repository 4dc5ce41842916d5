"""A reusable subprocess that runs one function at a time and can be killed at any point."""

import fcntl
import gc
import importlib
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Self

import psutil

from models.errors import PrognodeError

# "fork" would copy the locks of the parent's threads, and its listening sockets.
START_METHOD = "spawn"
_POLL_INTERVAL_SECONDS = 0.1
_WARM_UP_TIMEOUT_SECONDS = 600
_EXIT_TIMEOUT_SECONDS = 10
_GC_THRESHOLD = 100_000


class WorkerError(PrognodeError):
    """The function raised, or its process crashed, timed out or exceeded its memory limit."""


class Worker:
    """Starts on first use or on `start`, restarts after a crash, and stops on context exit."""

    def __init__(
        self, preload_modules: Sequence[str] = (), niceness: int = 0, log_level: str = "warning"
    ) -> None:
        self._arguments = (tuple(preload_modules), niceness, log_level)
        self._process_and_pipe: tuple[BaseProcess, Connection] | None = None
        self._warm_process: BaseProcess | None = None
        self._lock = threading.Lock()
        self._is_stopped = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> tuple[BaseProcess, Connection]:
        with self._lock:
            if self._is_stopped:
                raise WorkerError("the worker was stopped")
            if self._process_and_pipe is None or not self._process_and_pipe[0].is_alive():
                context: Any = multiprocessing.get_context(START_METHOD)
                parent_pipe, child_pipe = context.Pipe()
                process = context.Process(
                    target=_run_worker_loop, args=(child_pipe, *self._arguments), daemon=True
                )
                process.start()
                child_pipe.close()
                self._process_and_pipe = process, parent_pipe
            return self._process_and_pipe

    @property
    def is_warm(self) -> bool:
        process_and_pipe = self._process_and_pipe
        return process_and_pipe is not None and process_and_pipe[0] is self._warm_process

    def warm_up(self, prepare: Callable[[], object] = os.getpid) -> None:
        """Block until a new or restarted process has imported its modules and run `prepare`."""
        process, _ = self.start()
        if not self.is_warm:
            self.run(prepare, timeout_seconds=_WARM_UP_TIMEOUT_SECONDS)
            self._warm_process = process

    def stop(self) -> None:
        """Kill the process permanently. Thread-safe; a concurrent `run` raises `WorkerError`."""
        self._is_stopped = True
        self._kill_process()

    def run[Value](
        self,
        function: Callable[..., Value],
        *arguments: Any,
        timeout_seconds: float = float("inf"),
        memory_mb: float = float("inf"),
    ) -> Value:
        """Call the importable `function` in the process, and return its result."""
        process, pipe = self.start()
        try:
            pipe.send((function, arguments))
            _wait_for_result(psutil.Process(process.pid), pipe, timeout_seconds, memory_mb)
            error_message, value = pipe.recv()
        except EOFError, OSError, psutil.Error:
            # The pipe closes before the process exits; killing it now would mask its exit status.
            wait([process.sentinel], _EXIT_TIMEOUT_SECONDS)
            self._kill_process()
            raise WorkerError(
                f"the worker crashed ({_format_exit_code(process.exitcode)})"
            ) from None
        except BaseException:
            self._kill_process()
            raise
        if error_message:
            raise WorkerError(error_message)
        return value

    def _kill_process(self) -> None:
        with self._lock:
            if self._process_and_pipe:
                self._process_and_pipe[0].kill()
                self._process_and_pipe[0].join()
                self._process_and_pipe = None


def _wait_for_result(
    process: psutil.Process, pipe: Connection, timeout_seconds: float, memory_mb: float
) -> None:
    deadline = time.monotonic() + timeout_seconds
    while not pipe.poll(_POLL_INTERVAL_SECONDS):
        if time.monotonic() > deadline:
            raise WorkerError(f"the worker took longer than {timeout_seconds:g} s")
        if process.memory_info().rss > memory_mb * 2**20:
            raise WorkerError(f"the worker needed more than {memory_mb:g} MB of memory")


def _format_exit_code(exit_code: int | None) -> str:
    return f"signal {-exit_code}" if exit_code and exit_code < 0 else f"exit status {exit_code}"


def _run_worker_loop(
    pipe: Connection, preload_modules: Sequence[str], niceness: int, log_level: str
) -> None:
    # Imports create over a million lasting objects, which the default threshold rescans often.
    gc.set_threshold(_GC_THRESHOLD)
    # Imported only in the child, so that the parent can start workers before importing it.
    from node.logs import configure_logging

    _exit_with_parent()
    # SIGINT is sent to the whole process group; only the parent handles it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.nice(niceness)
    with suppress(OSError):
        # The Linux OOM killer should select a worker, never the listener.
        Path("/proc/self/oom_score_adj").write_text("1000")
    configure_logging(log_level)
    for module in preload_modules:
        importlib.import_module(module)
    gc.freeze()
    with suppress(EOFError, BrokenPipeError):
        while True:
            _handle_request(pipe)
            # Reference cycles may hold volumes, which the threshold does not account for.
            gc.collect(1)


def _handle_request(pipe: Connection) -> None:
    from node.logs import format_exception

    function, arguments = pipe.recv()
    try:
        pipe.send((None, function(*arguments)))
    except Exception as error:
        pipe.send((format_exception(error) or type(error).__name__, None))


def _exit_with_parent() -> None:
    """Request SIGIO when the parent's pipe closes, which terminates even a blocked C call."""
    if parent := multiprocessing.parent_process():
        fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)
        if not parent.is_alive():
            os._exit(1)
