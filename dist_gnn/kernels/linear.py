"""A linear layer whose large fp32 products on the CPU take the faster of torch's routes."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dist_gnn.kernels.aggregate import aggregate
from dist_gnn.kernels.narrow import NarrowRows

_LARGE = 1 << 26  # multiplications


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x Wᵀ + b by oneDNN, which adds the bias in the same pass, and is far quicker than MKL on AMD."""
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight.contiguous(), bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight) = ctx.saved_tensors
        (of_x, of_weight, of_bias) = ctx.needs_input_grad
        return (
            product(gradient, weight.T) if of_x else None,
            (x.T @ gradient).T if of_weight else None,
            gradient.sum(0) if of_bias else None,
        )


def _of_narrow_rows(x: NarrowRows, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A category or a word adds its column of the weights, so no one-hot row is ever made."""
    numbers, inputs = x.numbers()
    out = linear(numbers, weight.index_select(1, inputs), bias)
    columns = weight.T.contiguous()
    for indptr, places, values in x.entries():
        out = out + aggregate(indptr, places, columns, "sum", values)
    return out


def linear(x: Tensor | NarrowRows, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if isinstance(x, NarrowRows):
        return _of_narrow_rows(x, weight, bias)
    is_large = x.is_cpu and x.dtype == torch.float32 and x.dim() == 2 and len(x) * weight.numel() >= _LARGE
    if is_large and torch.backends.mkldnn.is_available() and not _is_autocast():
        return _Linear.apply(x, weight, bias)
    return functional.linear(x, weight, bias)


def _is_autocast() -> bool:
    """Whether CPU autocast is on. It is tested by a product, as torch's own query differs by version."""
    return functional.linear(torch.empty(0, 1), torch.empty(1, 1)).dtype != torch.float32


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
