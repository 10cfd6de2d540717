"""Reading scattered rows of a memory-mapped file that may not be in memory.

Left to itself, the kernel reads hundreds of kilobytes around each missing row, and the reader waits for each
in turn. Here it is told to read only the row's page, and gets all of a batch's pages to read at once.
"""

import ctypes
import mmap

import numpy as np
from numba import njit, types
from torch import Tensor

_PAGE = mmap.PAGESIZE
_WILLNEED = mmap.MADV_WILLNEED
_POPULATE_READ = 22  # Linux 5.14 has it. Where it fails, the first reader of a page waits for it.
_RUN = 32 * _PAGE  # the kernel shortens longer requests
_FEW_ROWS = 32  # these cost less to wait for than to look up

_madvise = types.ExternalFunction("madvise", types.int32(types.int64, types.int64, types.int32))
_mincore = types.ExternalFunction("mincore", types.int32(types.int64, types.int64, types.uint64))


def read_at_random(values: np.ndarray) -> np.ndarray:
    """Turn off reading ahead in a mapped array. Its readers should then call `page_in`."""
    start = values.ctypes.data
    if values.size and start % _PAGE == 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(values.nbytes), mmap.MADV_RANDOM)
    return values


@njit(cache=True, nogil=True)
def _misses_any(address: int, row_bytes: int, starts: np.ndarray) -> bool:
    """Tries only a few of the rows, since a batch that is all in memory must not get slower."""
    flag = np.ones(1, np.uint8)
    for row in starts[:: max(min(len(starts) // 8, 64), len(starts) // 128, 1)]:
        if (
            _mincore((address + row_bytes * row) // _PAGE * _PAGE, 1, flag.ctypes.data) == 0
            and not flag[0] & 1
        ):
            return True
    return False


@njit(cache=True, nogil=True)
def _advise(firsts: np.ndarray, ends: np.ndarray, advice: int) -> None:
    """The byte ranges are sorted by their first. Those that touch are joined."""
    start = end = 0
    for i in range(len(firsts) + 1):
        if i == len(firsts) or firsts[i] // _PAGE > (end - 1) // _PAGE + 1:
            for piece in range(start, end, _RUN):
                _madvise(piece, min(_RUN, end - piece), advice)
            start = firsts[min(i, len(firsts) - 1)] // _PAGE * _PAGE
        if i < len(firsts):
            end = max(end, ends[i])


def _load(values: Tensor, starts: np.ndarray, stops: np.ndarray) -> None:
    order = starts.argsort()
    row_bytes = values.stride(0) * values.element_size()
    firsts, ends = (values.data_ptr() + row_bytes * each[order].astype(np.int64) for each in (starts, stops))
    for advice in (_WILLNEED, _POPULATE_READ):
        _advise(firsts, ends, advice)


def page_in(values: Tensor, starts: Tensor, counts: Tensor | int = 1) -> None:
    """Bring `counts` rows from each of `starts` into memory, unless they seem to be there."""
    if not values.is_cpu or starts.shape[0] < _FEW_ROWS:
        return
    rows = starts.numpy()
    if _misses_any(values.data_ptr(), values.stride(0) * values.element_size(), rows):
        _load(values, rows, (starts + counts).numpy())


def page_in_run(values: Tensor, rows: slice = slice(None)) -> Tensor:
    """Bring consecutive rows into memory, and return them."""
    run = values[rows]
    if run.is_cpu and run.nbytes > _FEW_ROWS * _PAGE:
        pages = np.arange(0, run.nbytes, _PAGE)
        if _misses_any(run.data_ptr(), 1, pages):
            _load(run, np.zeros(1, np.int64), np.array([len(run)]))
    return run
