"""Working on the next batches while this one is computed."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import torch

from dist_gnn.kernels.hardware import limit_threads

Item = TypeVar("Item")
Result = TypeVar("Result")

_AHEAD = 2
_CORES_PER_THREAD = 4  # for a CPU worker, because about a quarter of its work is sampling
_MOST_THREADS = 8  # where all cores are used, because each thread holds a chunk or a batch in memory
_GPU_THREADS = 2  # if a GPU samples, threads only launch kernels, so more would just contend for the GIL
_STREAMS = 4  # few, because each CUDA stream keeps its own pool of memory
_HOST_BYTES = 2 << 30  # the most host memory for batches that are ready or under way
_SHARE_OF_GPU = 0.1  # the share of a GPU's memory for batches that are ready or under way


@cache
def _side_stream(device: torch.device, number: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _ahead(
    pool: ThreadPoolExecutor,
    work: Callable[[Item], Result],
    items: Iterable[Item],
    most: int,
    how_many_fit: Callable[[Result], float] = lambda _: math.inf,
) -> Iterator[Result]:
    """`map(work, items)` on the pool, up to `most` items ahead of the caller.

    `how_many_fit` says how many results of a given one's size fit in memory. That lowers the limit.
    """
    pending = deque[Future[Result]]()
    depth = 1  # until a result shows its size
    fitting = math.inf
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            while len(pending) > depth:
                result = pending.popleft().result()
                fitting = min(fitting, how_many_fit(result))
                depth = max(1, int(min(most, fitting)))
                yield result
                del result
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _on_side_streams(
    prepare: Callable[[Item], Result],
    items: Iterable[Item],
    device: torch.device,
    threads: int,
    size: Callable[[Result], int],
) -> Iterator[Result]:
    streams = [_side_stream(device, thread % _STREAMS) for thread in range(threads)]

    def start_thread() -> None:
        limit_threads()
        torch.cuda.set_stream(streams.pop())

    def prepare_fully(item: Item) -> Result:
        result = prepare(item)
        torch.cuda.current_stream(device).synchronize()
        return result

    # A result is held until the kernels that read it have run, or its side stream would reuse its memory.
    in_use = deque[tuple[torch.cuda.Event, Result]]()
    pool = ThreadPoolExecutor(threads, "prefetch", start_thread)
    try:
        room = _SHARE_OF_GPU * torch.cuda.mem_get_info(device)[1]
        for result in _ahead(
            pool, prepare_fully, items, max(_AHEAD, threads), lambda result: room / size(result)
        ):
            yield result
            in_use.append((torch.cuda.current_stream(device).record_event(), result))
            if len(in_use) > 1:
                in_use.popleft()[0].synchronize()
    finally:
        torch.cuda.current_stream(device).synchronize()


def prefetched(
    prepare: Callable[[Item], Result],
    items: Iterable[Item],
    device: torch.device,
    is_remote: bool,
    size: Callable[[Result], int],
    samples_on_gpu: bool = False,
    on_all_cores: bool = False,
) -> Iterator[Result]:
    """`map(prepare, items)`, run ahead on other threads, for use on this device.

    If `prepare` waits for other machines (`is_remote`), several items are under way,
    so that their round trips overlap.
    `size` gives a result's bytes, which bound how many are under way.
    A CPU leaves most cores to the caller's step, unless `on_all_cores`.
    """
    cores = torch.get_num_threads()
    fewest = 2 if is_remote else 1
    if device.type == "cuda":
        threads = _GPU_THREADS if samples_on_gpu else max(cores, fewest)
        return _on_side_streams(prepare, items, device, threads, size)
    threads = max(min(cores, _MOST_THREADS) if on_all_cores else 0, cores // _CORES_PER_THREAD, fewest)
    pool = ThreadPoolExecutor(threads, "prefetch", limit_threads)
    return _ahead(pool, prepare, items, max(_AHEAD, threads), lambda result: _HOST_BYTES / size(result))


def side_by_side(
    work: Callable[[Item], Result], items: Iterable[Item], ahead: int = _AHEAD
) -> Iterator[Result]:
    """`map(work, items)`, on several threads. With one thread, cores would idle between kernels.

    Each thread may be `ahead` items ahead of the caller.
    """
    cores = torch.get_num_threads()
    # At least two threads, so that one works while the other waits for another machine.
    threads = min(max(cores, 2), _MOST_THREADS)
    with ThreadPoolExecutor(threads, "lane", limit_threads, (max(1, cores // threads),)) as pool:
        yield from _ahead(pool, work, items, ahead * threads)
