"""A parallel map with bounded memory."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

MAX_THREADS = 16  # each may hold a full-size decoded image


def get_thread_count() -> int:
    """Return the number of worker threads: one per available core, up to `MAX_THREADS`."""
    return min(MAX_THREADS, os.process_cpu_count() or 1)


def map_in_threads[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Map `function` over `items` in order. Few tasks are queued, so memory is bounded and Ctrl-C is prompt."""
    with ThreadPoolExecutor(worker_count := get_thread_count()) as pool:
        yield from pool.map(function, items, buffersize=4 * worker_count)
