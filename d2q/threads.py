"""Thread pool helpers for image I/O. Image codecs release the GIL, so threads run in parallel."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from d2q.progress import track_progress

MAX_THREADS = 8  # each may hold a whole decoded scene


def get_cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def get_thread_count() -> int:
    return min(get_cpu_count(), MAX_THREADS)


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], description: str
) -> list[Result]:
    """Return `function(item)` for each item, in order. An exception or Ctrl-C cancels the pending calls."""
    pool = ThreadPoolExecutor(get_thread_count())
    try:
        return list(track_progress(pool.map(function, items), description, len(items)))
    finally:
        pool.shutdown(cancel_futures=True)
