"""Copying scattered rows out of a large table."""

import math

from torch import Tensor

from dist_gnn.kernels.buffers import Buffers

_FEW_BYTES = 1 << 20  # the allocator reuses blocks of this size by itself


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
