"""Threads for array operations that release the GIL, within SimpleITK's thread limit."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import SimpleITK as sitk

_THREAD_PREFIX = "imaging"


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    """Apply `function` to `items`; inside one of these threads, do so serially."""
    thread_count = min(sitk.ProcessObject.GetGlobalDefaultNumberOfThreads(), len(items))
    if thread_count <= 1 or threading.current_thread().name.startswith(_THREAD_PREFIX):
        return [function(item) for item in items]
    with ThreadPoolExecutor(thread_count, thread_name_prefix=_THREAD_PREFIX) as executor:
        return list(executor.map(function, items))
