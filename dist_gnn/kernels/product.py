"""A large fp32 product on the CPU, with ReLU and dropout, in tiles that stay in the cache."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dist_gnn.kernels.buffers import step_matrix
from dist_gnn.kernels.dropout import ReluDropout
from dist_gnn.kernels.hardware import has_slow_mkl
from dist_gnn.kernels.tiles import for_tiles


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x Wᵀ + b by oneDNN, which adds the bias in the same pass, and is far quicker than MKL on AMD."""
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")


def transposed_product(x: Tensor, gradient: Tensor) -> Tensor:
    """xᵀ g. oneDNN needs a transposed copy of x, which pays only where MKL is slow."""
    return product(x.T, gradient.contiguous().T) if has_slow_mkl() else x.T @ gradient


def side_by_side(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), 1)


class TiledLinear(torch.autograd.Function):
    """activation([parts side by side] Wᵀ + b). Only the result is ever written to memory as a whole."""

    @staticmethod
    def forward(
        ctx: Any,
        is_training: bool,
        weight: Tensor,
        bias: Tensor | None,
        activation: ReluDropout | None,
        *parts: Tensor,
    ) -> Tensor:
        out = (step_matrix if is_training else weight.new_empty)(len(parts[0]), len(weight))
        weight = weight.contiguous()

        def fill(tile: slice) -> None:
            values = product(side_by_side([part[tile] for part in parts]), weight, bias)
            if activation is None:
                out[tile] = values
            else:
                activation.write(values, out[tile], tile.start * len(weight))

        for_tiles(fill, len(out))
        ctx.activation = activation
        ctx.save_for_backward(weight, None if activation is None else out, *parts)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, out, *parts = ctx.saved_tensors
        _, needs_weight, needs_bias, _, *needs_parts = ctx.needs_input_grad
        widths = [part.shape[1] for part in parts]
        of_parts = step_matrix(len(gradient), sum(widths)) if any(needs_parts) else None
        transposed = weight.T.contiguous()

        def on_tile(tile: slice) -> tuple[Tensor, Tensor]:
            rows = gradient[tile] if out is None else ctx.activation.gradient(gradient[tile], out[tile])
            if of_parts is not None:
                of_parts[tile] = product(rows, transposed)
            return transposed_product(side_by_side([part[tile] for part in parts]), rows), rows.sum(0)

        totals = [torch.zeros_like(transposed), weight.new_zeros(len(weight))]
        # The tiles' sums are added in order, so that a step repeats exactly.
        for_tiles(on_tile, len(gradient), partial(torch._foreach_add_, totals))
        return (
            None,
            totals[0].T if needs_weight else None,
            totals[1] if needs_bias else None,
            None,
            *([None] * len(parts) if of_parts is None else of_parts.split(widths, 1)),
        )
