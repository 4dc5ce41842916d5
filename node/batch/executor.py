"""Executors for batch tasks: local worker processes, a Dask cluster, and threads.

This module has few imports, so that the first worker starts before other modules are loaded.
"""

import logging
import multiprocessing
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from queue import LifoQueue, SimpleQueue
from typing import TYPE_CHECKING, Any, NamedTuple

from node.batch.errors import BatchError
from node.worker import Worker, WorkerError

if TYPE_CHECKING:
    from distributed import Client, Future

    from node.config.settings import NodeSettings

DASK_POLL_INTERVAL_SECONDS = 5
DASK_WORKER_TIMEOUT_SECONDS = 120

# On a Dask worker: the `Worker` of each task thread.
_dask_thread_state = threading.local()


class WorkerPool(NamedTuple):
    size: int = 1
    # Calls a function with one argument under the settings' limits, and blocks for the result.
    # Raises `WorkerError` if the process dies. The default runs in this process.
    run: Callable[[Callable[[Any], Any], Any, NodeSettings], Any] = lambda function, value, _: (
        function(value)
    )
    # The number of cores that the workers share; 0 if a cluster manages them.
    core_count: int = 0
    is_path_visible: Callable[[Path], bool] = Path.exists


def count_available_cores() -> int:
    return os.process_cpu_count() or 1


@contextmanager
def open_local_pool(size: int | None, preload_modules: Sequence[str]) -> Iterator[WorkerPool]:
    size = size or count_available_cores()
    idle_workers: LifoQueue[Worker] = LifoQueue()

    def run_function(function: Callable[[Any], Any], argument: Any, settings: NodeSettings) -> Any:
        worker = idle_workers.get()
        try:
            return worker.run(function, argument, **settings.worker_limits)
        finally:
            idle_workers.put(worker)

    with ExitStack() as exit_stack:
        for _ in range(size):
            idle_workers.put(exit_stack.enter_context(Worker(preload_modules)))
        # Start one worker now, so that its imports overlap with ours. Others start on demand.
        idle_workers.queue[-1].start()
        yield WorkerPool(size, run_function, count_available_cores())


class _ClusterLostError(Exception):
    """Ends the run. A `PrognodeError` would instead fail each remaining study."""


@contextmanager
def open_dask_pool(address: str) -> Iterator[WorkerPool]:
    try:
        from distributed import Client, KilledWorker
    except ImportError:
        raise BatchError("--scheduler needs Dask. Install Prognode with its dask extra.") from None
    logging.getLogger("distributed").setLevel(logging.CRITICAL)

    def run_function(function: Callable[[Any], Any], argument: Any, settings: NodeSettings) -> Any:
        with _detect_lost_scheduler(client):
            future = client.submit(
                _run_on_dask_worker, function, argument, settings.worker_limits, pure=False
            )
            try:
                error_message, value = _wait_for_dask_result(client, future)
            except KilledWorker:
                raise WorkerError("every Dask worker that tried this study died") from None
        if error_message:
            raise WorkerError(error_message)
        return value

    def is_path_visible(path: Path) -> bool:
        with _detect_lost_scheduler(client):
            return all(client.run(os.path.exists, str(path)).values())

    try:
        client = Client(address, timeout=30, set_as_default=False)
    except OSError, ValueError:
        raise BatchError(f"No Dask scheduler answers at {address}.") from None
    with client:
        try:
            with _detect_lost_scheduler(client):
                _wait_for_dask_workers(client)
                thread_count = sum(client.nthreads().values())
            yield WorkerPool(thread_count, run_function, is_path_visible=is_path_visible)
        except _ClusterLostError as error:
            raise BatchError(
                f"The Dask scheduler at {address} {error}. Run the same command to resume."
            ) from None


@contextmanager
def _detect_lost_scheduler(client: Client) -> Iterator[None]:
    try:
        yield
    except _ClusterLostError:
        raise
    except Exception as error:
        if client.status == "running" and not isinstance(error, OSError | CancelledError):
            raise
        raise _ClusterLostError("is no longer reachable") from None


def _wait_for_dask_workers(client: Client) -> None:
    deadline = time.monotonic() + DASK_WORKER_TIMEOUT_SECONDS
    while not client.nthreads():
        if time.monotonic() > deadline:
            raise _ClusterLostError("has no workers")
        time.sleep(0.2)


def _wait_for_dask_result(client: Client, future: Future) -> Any:
    """Wait without a deadline, because time in the cluster's queue is not the task's fault."""
    while True:
        with suppress(TimeoutError):
            return future.result(timeout=DASK_POLL_INTERVAL_SECONDS)
        _wait_for_dask_workers(client)


def _run_on_dask_worker(
    function: Callable[[Any], Any], argument: Any, limits: dict[str, float]
) -> tuple[str, Any]:
    """Call `function` in a subprocess under `limits`, since Dask cannot interrupt a thread.

    Returns an error message and the value. Dask would log an exception with its arguments.
    """
    if not hasattr(_dask_thread_state, "worker"):
        # A daemon process may not have children, lest they be orphaned. A `Worker` exits with it.
        multiprocessing.current_process().daemon = False
        _dask_thread_state.worker = Worker()
    try:
        return "", _dask_thread_state.worker.run(function, argument, **limits)
    except WorkerError as error:
        return str(error), None


def run_in_threads[Item](
    items: Iterable[Item], function: Callable[[Item], object], thread_count: int
) -> None:
    """Call `function` on each of `items` in `thread_count` threads.

    Unlike `ThreadPoolExecutor.map`, this consumes `items` lazily, and does not block on Ctrl-C.
    """
    iterator, iterator_lock, stop_event = iter(items), threading.Lock(), threading.Event()
    thread_results: SimpleQueue[Exception | None] = SimpleQueue()

    def consume_items() -> None:
        try:
            while not stop_event.is_set():
                with iterator_lock:
                    item = next(iterator, None)
                if item is None:
                    break
                function(item)
            thread_results.put(None)
        except Exception as error:
            thread_results.put(error)

    for _ in range(thread_count):
        threading.Thread(target=consume_items, daemon=True).start()
    try:
        for _ in range(thread_count):
            if error := thread_results.get():
                raise error
    finally:
        stop_event.set()
