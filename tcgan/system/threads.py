"""Work that is spread over this machine's cores."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

_MOST_THREADS = 32


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], per_job: int
) -> Iterator[Result]:
    """`function` of each item, in order, and never far ahead of the consumer."""
    workers = min(usable_cores(), _MOST_THREADS)
    items = iter(items)
    pending: deque[Future[list[Result]]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        while job := list(islice(items, per_job)):
            pending.append(pool.submit(list, map(function, job)))
            if len(pending) > 2 * workers:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()
