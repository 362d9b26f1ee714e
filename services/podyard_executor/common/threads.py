"""Spreading work over a few threads. NumPy, xxHash, sockets and TensorStore release the GIL."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

#: Enough to use most of a large host's memory bandwidth, and to leave it cores for reading data.
MOST_THREADS = min(os.cpu_count() or 1, 8)
#: Fewer bytes than this are not worth starting a thread for.
_BYTES_PER_THREAD = 2**22
#: These threads mostly wait for storage, so there are as many on any host.
_REQUESTS_AT_ONCE = 8


def map_in_threads(
    function: Callable[[T], R], items: Sequence[T], nbytes: int, most: int = MOST_THREADS
) -> list[R]:
    """The result of `function` for each item. `nbytes` is the size of all the work together.

    No thread is left when it returns or raises, so the process stays safe to fork.
    """
    count = min(most, len(items), nbytes // _BYTES_PER_THREAD)
    if count <= 1:
        return [function(item) for item in items]
    results: dict[int, R] = {}
    remaining = iter(range(len(items)))

    def work() -> None:
        try:
            for index in remaining:
                results[index] = function(items[index])
        finally:
            list(remaining)  # After an error, the other threads find nothing more to do.

    with ThreadPoolExecutor(count - 1) as pool:
        helpers = [pool.submit(work) for _ in range(count - 1)]
        work()
    for helper in helpers:
        helper.result()
    return [results[index] for index in range(len(items))]


def map_requests(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """The result for each item, with several requests to storage under way at once."""
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(function, items))
