"""A linear layer that uses oneDNN for large fp32 products on the CPU, and that accepts narrow rows."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dist_gnn.kernels.dropout import ReluDropout, relu_dropout
from dist_gnn.kernels.narrow import NarrowRows
from dist_gnn.kernels.product import TiledLinear, side_by_side

_LARGE = 1 << 26  # a product is large from this number of multiplications on
_FEWEST_INPUTS = 32  # a product of fewer is bound by memory, and takes about as long


def _sparse_product(indptr: Tensor, places: Tensor, values: Tensor, columns: Tensor) -> Tensor:
    return functional.embedding_bag(
        places, columns, indptr, mode="sum", per_sample_weights=values, include_last_offset=True
    )


class _SparseProduct(torch.autograd.Function):
    """A sparse matrix times dense weights, on the CPU.

    The backward passes of torch and DGL first sort the entries. This one needs no sort, so it is faster.
    """

    @staticmethod
    def forward(ctx: Any, indptr: Tensor, places: Tensor, values: Tensor, columns: Tensor) -> Tensor:
        ctx.save_for_backward(indptr, places, values)
        ctx.shape = columns.shape
        return _sparse_product(indptr, places, values, columns)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        from dist_gnn.kernels.compiled import scatter_rows

        out = torch.zeros(ctx.shape)
        scatter_rows(*(tensor.numpy() for tensor in (*ctx.saved_tensors, gradient.contiguous(), out)))
        return None, None, None, out


def sparse_product(indptr: Tensor, places: Tensor, values: Tensor, columns: Tensor) -> Tensor:
    """A sparse matrix in CSR form times the dense matrix `columns`."""
    if columns.is_cpu and not values.requires_grad:
        return _SparseProduct.apply(indptr, places, values, columns)
    return _sparse_product(indptr, places, values, columns)


def _narrow_linear(x: NarrowRows, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x Wᵀ + b for narrow rows. A category or a word adds its column of W, so no one-hot row is made."""
    dropped = partial(functional.dropout, p=x.dropout)
    numbers, inputs = x.numbers()
    out = linear(dropped(numbers), weight.index_select(1, inputs), bias)
    if x.extras is not None:
        out = out + linear(dropped(x.extras), weight[:, x.format.width :])
    columns = weight.T.contiguous()
    for indptr, places, values in x.entries():
        out = out + sparse_product(indptr, places, dropped(values), columns)
    return out


def linear(x: Tensor | NarrowRows, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x Wᵀ + b, as `torch.nn.functional.linear` gives it. `x` may also be `NarrowRows`."""
    if isinstance(x, NarrowRows):
        return _narrow_linear(x, weight, bias)
    if _is_tiled(x, weight):
        return TiledLinear.apply(torch.is_grad_enabled(), weight, bias, None, x)
    return functional.linear(x, weight, bias)


def linear_of_parts(module: nn.Module, parts: Sequence[Tensor], dropout: float | None = None) -> Tensor:
    """The module's output for the parts side by side. With a `dropout` rate, ReLU and dropout follow."""
    if type(module) is Linear and _is_tiled(parts[0], module.weight):
        activation = None if dropout is None else ReluDropout.draw(dropout)
        return TiledLinear.apply(torch.is_grad_enabled(), module.weight, module.bias, activation, *parts)
    out = module(side_by_side(parts))
    return out if dropout is None else relu_dropout(out, dropout)


def _is_tiled(x: Tensor, weight: Tensor) -> bool:
    is_large = x.dim() == 2 and len(x) * len(weight) * max(weight.shape[1], _FEWEST_INPUTS) >= _LARGE
    return (
        is_large
        and x.is_cpu
        and x.dtype == torch.float32
        and torch.backends.mkldnn.is_available()
        and not _is_autocast()
    )


def _is_autocast() -> bool:
    """Whether CPU autocast is on. This tries a product, because torch's query for it differs by version."""
    return functional.linear(torch.empty(0, 1), torch.empty(1, 1)).dtype != torch.float32


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
