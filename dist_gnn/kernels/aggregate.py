"""Sums and maxima over the rows of a CSC matrix: DGL's SpMM, and the same in torch."""

from types import SimpleNamespace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dist_gnn.kernels.backend import graph_index, import_dgl, uses_dgl
from dist_gnn.kernels.buffers import step_matrix
from dist_gnn.kernels.narrow import NarrowRows
from dist_gnn.kernels.sampling.relabel import distinct
from dist_gnn.kernels.tiles import for_tiles


def _needs_gradient(*values: Tensor | None) -> bool:
    return any(tensor is not None and tensor.requires_grad for tensor in values)


class _Sums(torch.autograd.Function):
    """`sums` in float32 on the CPU. Its gradient takes one pass, where DGL's takes four."""

    @staticmethod
    def forward(
        ctx: Any, indptr: Tensor, indices: Tensor, x: Tensor, weights: Tensor | None, factors: Tensor
    ) -> Tensor:
        ctx.save_for_backward(indptr, indices, factors.new_empty(0) if weights is None else weights, factors)
        ctx.sources = len(x)
        return sums(indptr, indices, x.detach(), weights, factors)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        from dist_gnn.kernels import compiled

        arrays = (tensor.contiguous().numpy() for tensor in ctx.saved_tensors)
        indptr, *entries = compiled.transposed(*arrays, ctx.sources)
        table, ones = gradient.contiguous().numpy(), np.ones(gradient.shape[1], np.float32)
        out = step_matrix(ctx.sources, gradient.shape[1])

        def fill(tile: slice) -> None:
            compiled.sum_rows(
                table, 0, indptr[tile.start : tile.stop + 1], *entries, False, ones, out.numpy()[tile], 0
            )

        for_tiles(fill, len(out))
        return None, None, out, None, None


def sums(
    indptr: Tensor, indices: Tensor, x: Tensor | NarrowRows, weights: Tensor | None, factors: Tensor
) -> Tensor:
    """`aggregate`'s sums, each times its factor."""
    is_learned = isinstance(x, Tensor) and x.requires_grad and not _needs_gradient(weights, factors)
    if is_learned and x.dtype == torch.float32 and indices.is_cpu and len(indices):
        return _Sums.apply(indptr, indices, x, None if weights is None else weights.float(), factors.float())
    return aggregate(indptr, indices, x, "sum", weights).mul_(factors[:, None].to(x.dtype))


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
