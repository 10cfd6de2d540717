"""Working on the next batches while this one is computed."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import torch

from dist_gnn.kernels.threads import limit_threads

Item = TypeVar("Item")
Result = TypeVar("Result")

_AHEAD = 2
_MOST_LANES = 8  # each holds an item in memory


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One a device: each stream has a memory pool of its own."""
    return torch.cuda.Stream(device)


def _ahead(
    pool: ThreadPoolExecutor, work: Callable[[Item], Result], items: Iterable[Item], depth: int = _AHEAD
) -> Iterator[Result]:
    pending = deque[Future[Result]]()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _on_side_stream(
    prepare: Callable[[Item], Result], items: Iterable[Item], device: torch.device
) -> Iterator[Result]:
    stream = _side_stream(device)

    def prepare_fully(item: Item) -> Result:
        result = prepare(item)
        stream.synchronize()
        return result

    # A result is held until the kernels that read it have run, or the side stream would reuse its memory.
    in_use = deque[tuple[torch.cuda.Event, Result]]()
    pool = ThreadPoolExecutor(1, "prefetch", torch.cuda.set_stream, (stream,))
    try:
        for result in _ahead(pool, prepare_fully, items):
            yield result
            in_use.append((torch.cuda.current_stream(device).record_event(), result))
            if len(in_use) > 1:
                in_use.popleft()[0].synchronize()
    finally:
        torch.cuda.current_stream(device).synchronize()


def prefetched(
    prepare: Callable[[Item], Result], items: Iterable[Item], device: torch.device
) -> Iterator[Result]:
    """`map(prepare, items)`, run a little ahead on another thread, for use on this device."""
    if device.type == "cuda":
        return _on_side_stream(prepare, items, device)
    return _ahead(ThreadPoolExecutor(1, "prefetch", limit_threads), prepare, items)


def side_by_side(
    work: Callable[[Item], Result], items: Iterable[Item], ahead: int = _AHEAD
) -> Iterator[Result]:
    """`map(work, items)`, several items at once: one at a time, cores idle between its kernels.

    Each thread may be `ahead` items ahead of the caller.
    """
    cores = torch.get_num_threads()
    lanes = min(max(cores, 2), _MOST_LANES)  # a second one works while the first waits for another machine
    with ThreadPoolExecutor(lanes, "lane", limit_threads, (max(1, cores // lanes),)) as pool:
        yield from _ahead(pool, work, items, ahead * lanes)
