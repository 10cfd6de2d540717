"""Sums and maxima over the rows of a CSC matrix: DGL's SpMM, and the same in torch."""

from types import SimpleNamespace
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from dist_gnn.kernels.backend import graph_index, import_dgl, uses_dgl
from dist_gnn.kernels.narrow import NarrowRows
from dist_gnn.kernels.sampling.relabel import distinct


def _needs_gradient(*values: Tensor | None) -> bool:
    return any(tensor is not None and tensor.requires_grad for tensor in values)


def aggregate(
    indptr: Tensor,
    indices: Tensor,
    x: Tensor | NarrowRows,
    how: Literal["sum", "max"],
    weights: Tensor | None = None,
) -> Tensor:
    """out[v] = how(weights[e] * x[indices[e]] for e in indptr[v]:indptr[v + 1]), and 0 for an empty row.

    Only a sum takes `weights`.
    """
    weights = None if weights is None else weights.to(x.dtype)
    if isinstance(x, NarrowRows):
        if how == "sum" and x.sums_in_place:
            return x.sums(indptr, indices, weights)
        if len(x) > len(indices) + len(indptr):  # a whole shard's table, so widen only the rows that are read
            rows, indices = distinct(indices)
            x = x.take(rows)
        x = x.widened()
    if len(indices) == 0:
        # the added 0 keeps x in the autograd graph
        return x.new_zeros(len(indptr) - 1, x.shape[1]) + x[:0].sum()
    with torch.autocast(x.device.type, enabled=False):  # or DGL would cast a whole feature table
        if uses_dgl(x.device):
            operation = "copy_lhs" if weights is None else "mul"
            # `gspmm` reads only this field, and a whole DGLGraph takes longer to make than a small sum.
            graph = SimpleNamespace(_graph=graph_index(indptr, indices, len(x)))
            out = import_dgl().ops.gspmm(graph, operation, how, x.contiguous(), weights)
            return out if how == "sum" else torch.where(indptr.diff()[:, None] > 0, out, 0)
        # Unlike a gather, `embedding_bag` makes no row for each edge. A gradient in bf16 would stop growing
        # near 256 terms, so the sum is in float32 when a gradient is needed.
        wide = torch.promote_types(x.dtype, torch.float32) if _needs_gradient(x, weights) else x.dtype
        weights = None if weights is None else weights.to(wide)
        return functional.embedding_bag(
            indices, x.to(wide), indptr, mode=how, per_sample_weights=weights, include_last_offset=True
        ).to(x.dtype)
