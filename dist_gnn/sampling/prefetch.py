"""Preparing the next batches while this one is computed."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import torch

from dist_gnn.kernels.threads import single_threaded

Item = TypeVar("Item")
Result = TypeVar("Result")

_AHEAD = 2
_side_stream = cache(torch.cuda.Stream)  # one a device: each stream has a memory pool of its own


def _ahead(
    prepare: Callable[[Item], Result], items: Iterable[Item], setup: Callable[[], None]
) -> Iterator[Result]:
    pool, pending = ThreadPoolExecutor(1, "prefetch", setup), deque[Future[Result]]()
    try:
        for item in items:
            pending.append(pool.submit(prepare, item))
            if len(pending) > _AHEAD:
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
    try:
        for result in _ahead(prepare_fully, items, lambda: torch.cuda.set_stream(stream)):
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
    return _ahead(prepare, items, single_threaded)
