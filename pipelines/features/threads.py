"""Threads for feature extraction, within the limit that a worker sets in SimpleITK."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import SimpleITK as sitk
from threadpoolctl import ThreadpoolController

# Finding the loaded libraries takes milliseconds. NumPy's BLAS is loaded by now.
_BLAS_LIBRARIES = ThreadpoolController().select(user_api="blas").lib_controllers


type Planner[Result] = Callable[[], Sequence[Callable[[], Result]]]


def run_planned_tasks[Result](planners: Sequence[Planner[Result]]) -> list[list[Result]]:
    """Return the results of each planner's tasks, which start as soon as that planner returns."""
    thread_count = sitk.ProcessObject.GetGlobalDefaultNumberOfThreads()
    executor = _get_executor(os.getpid(), thread_count)
    with _limit_blas_threads():
        if len(planners) == 1:
            return [_share_tasks(planners[0](), executor, thread_count)]
        plans = list(executor.map(lambda planner: [*map(executor.submit, planner())], planners))
        # One wait avoids waking this thread, which takes the GIL, after every task.
        wait([future for futures in plans for future in futures])
    return [[future.result() for future in futures] for futures in plans]


@contextlib.contextmanager
def _limit_blas_threads() -> Iterator[None]:
    """Keep BLAS from starting threads, without the 0.1 ms overhead of threadpoolctl's `limit`."""
    thread_counts = [(library, library.get_num_threads()) for library in _BLAS_LIBRARIES]
    for library in _BLAS_LIBRARIES:
        library.set_num_threads(1)
    try:
        yield
    finally:
        for library, thread_count in thread_counts:
            library.set_num_threads(thread_count)


@functools.lru_cache(maxsize=1)
def _get_executor(process_id: int, thread_count: int) -> ThreadPoolExecutor:
    """Reuse threads between regions. A forked process has none, so `process_id` is in the key."""
    return ThreadPoolExecutor(thread_count, thread_name_prefix="feature-extraction")


def _share_tasks[Result](
    tasks: Sequence[Callable[[], Result]], executor: ThreadPoolExecutor, thread_count: int
) -> list[Result]:
    """Run `tasks` in the calling thread too, as a small task is shorter than a thread's wake-up."""
    pending, results = enumerate(tasks), dict[int, Result]()

    def run_pending() -> None:
        for index, task in pending:
            results[index] = task()

    futures = [executor.submit(run_pending) for _ in range(min(thread_count, len(tasks)) - 1)]
    run_pending()
    for future in futures:
        future.result()
    return [results[index] for index in range(len(tasks))]
