"""Preparing the next batches while this one is computed."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from dist_gnn.kernels.threads import single_threaded

Item = TypeVar("Item")
Result = TypeVar("Result")

_AHEAD = 2


def prefetched(prepare: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map(prepare, items)`, run a little ahead on another thread."""
    pool, pending = ThreadPoolExecutor(1, "prefetch", single_threaded), deque[Future[Result]]()
    try:
        for item in items:
            pending.append(pool.submit(prepare, item))
            if len(pending) > _AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
