"""Large blocks of memory that are used again and again."""

import math
import weakref
from collections import deque

import numpy as np
import torch
from torch import Tensor

_MOST_SPARE_BUFFERS = 4
_LARGE_VALUES = 1 << 23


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

    def clear(self) -> None:
        self._spare.clear()


def _give_back(spare: "weakref.ref[deque[np.ndarray]]", buffer: np.ndarray) -> None:
    """The reference is weak, so that a batch that the user keeps does not keep the spare buffers too."""
    if (buffers := spare()) is not None:
        buffers.append(buffer)


STEP_BUFFERS = Buffers()
"""For a training step's largest tensors. In the heap, small blocks would split theirs, and it would grow."""


def step_matrix(rows: int, columns: int) -> Tensor:
    """An uninitialised float32 matrix on the CPU, for a training step."""
    if rows * columns < _LARGE_VALUES:
        return torch.empty(rows, columns, dtype=torch.float32)
    return STEP_BUFFERS.empty((rows, columns), torch.float32).detach()  # autograd must not see a view
