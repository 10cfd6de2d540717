"""Sums and maxima over the rows of a CSC matrix: DGL's SpMM, and the same in torch."""

from types import SimpleNamespace
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from dist_gnn.kernels.backend import graph_index, import_dgl, uses_dgl
from dist_gnn.kernels.narrow import NarrowRows
from dist_gnn.kernels.relabel import distinct
from dist_gnn.kernels.segments import owners


def _needs_gradient(*values: Tensor | None) -> bool:
    return any(each is not None and each.requires_grad for each in values)


def aggregate(
    indptr: Tensor,
    indices: Tensor,
    x: Tensor | NarrowRows,
    how: Literal["sum", "max"],
    weights: Tensor | None = None,
) -> Tensor:
    """out[v] = how(weights[e] * x[indices[e]] for e in indptr[v]:indptr[v + 1]), and 0 for an empty row."""
    weights = None if weights is None else weights.to(x.dtype)
    if isinstance(x, NarrowRows):
        if how == "sum" and x.sums_in_place:
            return x.sums(indptr, indices, weights)
        rows, indices = distinct(indices)
        x = x.take(rows).widened()
    if len(indices) == 0:
        return x.new_zeros(len(indptr) - 1, x.shape[1]) + x[:0].sum()  # still a function of x
    with torch.autocast(x.device.type, enabled=False):  # DGL would cast a whole feature table
        if uses_dgl(x.device):
            operation = "copy_lhs" if weights is None else "mul"
            # `gspmm` reads only this field, and a whole DGLGraph takes longer to make than a small sum.
            graph = SimpleNamespace(_graph=graph_index(indptr, indices, len(x)))
            out = import_dgl().ops.gspmm(graph, operation, how, x.contiguous(), weights)
            return out if how == "sum" else torch.where(indptr.diff()[:, None] > 0, out, 0)
        # `embedding_bag` makes no row for each edge. Its gradient sums in the precision of `x`.
        if how == "sum" and (x.dtype == torch.float32 or not _needs_gradient(x, weights)):
            return functional.embedding_bag(
                indices, x, indptr, mode="sum", per_sample_weights=weights, include_last_offset=True
            )
        messages = x.index_select(0, indices)
        messages = messages if weights is None else messages * weights[:, None]
        out = x.new_zeros(len(indptr) - 1, x.shape[1])
        rows = owners(indptr, len(indices))
        if how == "sum":
            wide = torch.promote_types(x.dtype, torch.float32)  # a sum in bf16 stops growing near 256 terms
            return out.to(wide).index_add_(0, rows, messages.to(wide)).to(x.dtype)
        lowest = torch.where(indptr.diff()[:, None] > 0, -torch.inf, out)  # a tie with 0 would share gradient
        return lowest.scatter_reduce(0, rows[:, None].expand_as(messages), messages, "amax")
