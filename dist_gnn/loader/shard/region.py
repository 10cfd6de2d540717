"""Several files of rows, and room for more rows, as one table in memory.

A kernel then aggregates a machine's own rows, its cached rows and freshly fetched rows without a copy.
"""

import ctypes
import math
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from dist_gnn.kernels.paging import read_at_random

_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0x40
_MOST_SPARE_BYTES = 1 << 38  # addresses only: a page takes memory once it is written

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]


def _map_at(address: int, path: Path) -> None:
    """Map a file, read-only, over the memory at this address."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        flags = mmap.MAP_SHARED | _MAP_FIXED
        if size and _libc.mmap(address, size, mmap.PROT_READ, flags, file.fileno(), 0) != address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))


def aligned_rows(rows: int, row_bytes: int) -> int:
    """How many of a region's rows a file takes. The next file must start on both a page and a row."""
    step = math.lcm(row_bytes, mmap.PAGESIZE) // row_bytes
    return -(-rows // step) * step


class Region:
    """One table whose rows are those of `files`, mapped in order, followed by writable spare rows."""

    def __init__(
        self, files: Sequence[Path], width: int, spare_rows: int, dtype: DTypeLike = np.float32
    ) -> None:
        row_bytes = np.dtype(dtype).itemsize * width
        self.starts = [0]  # the first row of each file, and then of the spare rows
        for path in files:
            self.starts.append(self.starts[-1] + aligned_rows(path.stat().st_size // row_bytes, row_bytes))
        rows = min(self.starts[-1] + min(spare_rows, _MOST_SPARE_BYTES // row_bytes), 2**31 - 1)
        memory = mmap.mmap(-1, rows * row_bytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
        self._table = np.frombuffer(memory, dtype).reshape(rows, width)
        for path, start in zip(files, self.starts, strict=False):
            _map_at(self._table.ctypes.data + start * row_bytes, path)
        read_at_random(self._table[: self.starts[1]])  # the other files are small, or all their rows are hot
        self._lent = set[range]()
        self._lock = threading.Lock()

    def lend(self, count: int) -> tuple[Tensor, range]:
        """The whole table as a tensor, and a range of `count` spare rows in it.

        The spare rows are reserved for the caller until that tensor is freed.
        """
        with self._lock:
            start = self.starts[-1]
            for lent in sorted(self._lent.copy(), key=lambda rows: rows.start):
                if start + count > lent.start:  # the lowest gap that fits, so that few pages are ever touched
                    start = lent.stop
            rows = range(start, start + count)
            if rows.stop > len(self._table):
                raise MemoryError("There is no room for the rows of other machines. Use smaller batches.")
            view = self._table.view()
            if rows:
                self._lent.add(rows)
                weakref.finalize(view, self._lent.discard, rows)
        return torch.from_numpy(view), rows
