"""Copying scattered rows out of a large table."""

import math
import weakref
from collections import deque

import numpy as np
import torch
from torch import Tensor

_FEW_BYTES = 1 << 20  # the allocator reuses blocks of this size by itself
_MOST_SPARE_BUFFERS = 4


class Buffers:
    """Memory for one batch's rows after another. A buffer is used again once nothing refers to its tensor.

    By default, the allocator gives large blocks back to the operating system. Faulting their pages in again
    then takes several times as long as copying the rows.
    """

    def __init__(self) -> None:
        self._spare = deque[np.ndarray](maxlen=_MOST_SPARE_BUFFERS)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """As `torch.empty`. Any thread may call it."""
        size = math.prod(shape) * dtype.itemsize
        try:
            buffer = self._spare.pop()
        except IndexError:
            buffer = None
        if buffer is None or len(buffer) < size:
            # A power of two fits the gap that an earlier buffer left. Unwritten pages take no memory.
            buffer = np.empty(1 << size.bit_length(), np.uint8)
        lent = buffer[:size]
        weakref.finalize(lent, _give_back, weakref.ref(self._spare), buffer)
        return torch.from_numpy(lent).view(dtype).view(shape)


def _give_back(spare: "weakref.ref[deque[np.ndarray]]", buffer: np.ndarray) -> None:
    """The reference is weak, so that a batch that the user keeps does not keep the spare buffers too."""
    if (buffers := spare()) is not None:
        buffers.append(buffer)


def gather(table: Tensor, index: Tensor, buffers: Buffers | None = None) -> Tensor:
    """`table[index]`. With `buffers`, a large result on the host goes into one of them."""
    row_bytes = math.prod(table.shape[1:]) * table.element_size()
    is_large = index.shape[0] * row_bytes > _FEW_BYTES
    if buffers is None or not (is_large and table.is_cpu and table.is_contiguous()):
        return table.index_select(0, index)
    from dist_gnn.kernels import compiled

    out = buffers.empty((len(index), *table.shape[1:]), table.dtype)
    compiled.copy_rows(table.data_ptr(), len(table), row_bytes, index.contiguous().numpy(), out.data_ptr())
    return out
