"""ReLU and dropout in one pass."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional


def _bits(x: Tensor) -> np.ndarray:
    """The tensor's memory as a flat array of integers, since NumPy has no bfloat16."""
    return x.detach().view(torch.int32 if x.dtype == torch.float32 else torch.int16).view(-1).numpy()


class _ReluDropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rate: float) -> Tensor:
        from dist_gnn.kernels import compiled

        step, start = torch.randint(2**32, (2,)).tolist()
        ctx.scale = np.float32(1 / (1 - rate))
        compiled.relu_dropout(
            _bits(x), ctx.scale, np.uint32(rate * 2**32), np.uint32(step | 1), np.uint32(start)
        )
        ctx.mark_dirty(x)
        ctx.save_for_backward(x)  # what was dropped is zero here, so no mask needs keeping
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # With α = 0, ELU's gradient is the scale where the output is positive and 0 elsewhere, in one pass.
        return torch.ops.aten.elu_backward(gradient, 0, float(ctx.scale), 1, True, ctx.saved_tensors[0]), None


def relu_dropout(x: Tensor, rate: float) -> Tensor:
    """dropout(relu(x)), which may overwrite `x`.

    On the CPU, torch's random numbers would take a third of a training step, so the mask comes from a hash.
    """
    if rate == 0:
        return x.relu_()
    if x.is_cuda:
        return functional.dropout(x.relu_(), rate)
    return _ReluDropout.apply(x.contiguous(), rate)
