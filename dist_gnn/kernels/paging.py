"""Reading scattered rows of a memory-mapped file that may not be in memory.

By default, the OS reads hundreds of kilobytes around each missing row, and the reader waits for one row after
another. Here the OS is told to read only each row's page, and is asked for all of a batch's pages at once.
"""

import ctypes
import mmap

import numpy as np
from numba import njit, types
from torch import Tensor

_PAGE = mmap.PAGESIZE
_WILLNEED = mmap.MADV_WILLNEED
_POPULATE_READ = 22  # since Linux 5.14. Where it fails, each page is waited for when it is first read
_LONGEST_ADVICE = 32 * _PAGE  # the OS shortens longer requests
_FEW_ROWS = 32  # waiting for so few rows costs less than checking whether they are in memory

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
    """Whether a sample of the rows has one that is not in memory. Checking all rows would be slow."""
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
    """Call `madvise` on byte ranges that are sorted by their first byte. Ranges that touch are joined."""
    start = end = 0
    for i in range(len(firsts) + 1):
        if i == len(firsts) or firsts[i] // _PAGE > (end - 1) // _PAGE + 1:
            for address in range(start, end, _LONGEST_ADVICE):
                _madvise(address, min(_LONGEST_ADVICE, end - address), advice)
            start = firsts[min(i, len(firsts) - 1)] // _PAGE * _PAGE
        if i < len(firsts):
            end = max(end, ends[i])


def _load(values: Tensor, starts: np.ndarray, stops: np.ndarray) -> None:
    """Ask for the pages of all these ranges of rows at once, and then wait for them."""
    order = starts.argsort()
    row_bytes = values.stride(0) * values.element_size()
    firsts = values.data_ptr() + row_bytes * starts[order].astype(np.int64)
    ends = values.data_ptr() + row_bytes * stops[order].astype(np.int64)
    for advice in (_WILLNEED, _POPULATE_READ):
        _advise(firsts, ends, advice)


def page_in(values: Tensor, starts: Tensor, counts: Tensor | int = 1) -> None:
    """Bring `counts` rows from each of `starts` into memory, unless they seem to be there."""
    if not values.is_cpu or starts.shape[0] < _FEW_ROWS:
        return
    rows = starts.numpy()
    if _misses_any(values.data_ptr(), values.stride(0) * values.element_size(), rows):
        _load(values, rows, (starts + counts).numpy())


def page_in_range(values: Tensor, rows: slice = slice(None)) -> Tensor:
    """Bring consecutive rows into memory, and return them."""
    consecutive = values[rows]
    if consecutive.is_cpu and consecutive.nbytes > _FEW_ROWS * _PAGE:
        pages = np.arange(0, consecutive.nbytes, _PAGE)
        if _misses_any(consecutive.data_ptr(), 1, pages):
            _load(consecutive, np.zeros(1, np.int64), np.array([len(consecutive)]))
    return consecutive
