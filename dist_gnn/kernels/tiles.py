"""Working through a tall matrix in tiles of rows, so that several passes over a tile hit the CPU's cache.

Each thread takes the next tile when it is free. So a core that is busy sampling delays nobody, whereas
a kernel of torch's would give it an equal share and wait for it.
"""

import threading
from collections import deque
from collections.abc import Callable
from typing import TypeVar

import torch

from dist_gnn.kernels.hardware import on_all_threads

Result = TypeVar("Result")

TILE_ROWS = 1024
_TILES_PER_THREAD = 2  # with fewer, the threads would finish far apart
_THREADS_PER_GIL = 4  # more threads get larger tiles, or they would queue to start their kernels


def for_tiles(
    work: Callable[[slice], Result],
    rows: int,
    collect: Callable[[Result], object] = lambda _: None,
) -> None:
    """Call `work(tile)` for each tile, without autograd. `collect` gets the results one by one, in order.

    A short matrix is one tile, whose kernels use all threads.
    """
    threads = torch.get_num_threads()
    tile_rows = TILE_ROWS * max(1, threads // _THREADS_PER_GIL)
    if rows < _TILES_PER_THREAD * threads * tile_rows:
        with torch.no_grad():
            collect(work(slice(0, rows)))
        return
    waiting = iter(range(0, rows, tile_rows))
    uncollected = deque(range(0, rows, tile_rows))
    results = dict[int, Result]()
    collecting = threading.Lock()
    is_inference = torch.is_inference_mode_enabled()

    def take_tiles() -> None:
        with torch.inference_mode(is_inference), torch.no_grad():
            for start in waiting:
                results[start] = work(slice(start, min(start + tile_rows, rows)))
                with collecting:
                    while uncollected and uncollected[0] in results:
                        collect(results.pop(uncollected.popleft()))

    on_all_threads(take_tiles)
