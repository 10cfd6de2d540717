"""ReLU and dropout in one pass."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional


class _ReluDropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rate: float) -> Tensor:
        from dist_gnn.kernels import compiled

        step, start = torch.randint(2**32, (2,)).tolist()
        bits = x.detach().view(torch.int32 if x.dtype == torch.float32 else torch.int16).view(-1).numpy()
        compiled.relu_dropout(bits, np.uint32(rate * 2**32), np.uint32(step | 1), np.uint32(start))
        ctx.scale = 1 / (1 - rate)
        ctx.mark_dirty(x.mul_(ctx.scale))
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # What was dropped is zero in the output, so no mask needs keeping.
        return torch.ops.aten.threshold_backward(gradient, ctx.saved_tensors[0], 0).mul_(ctx.scale), None


def relu_dropout(x: Tensor, rate: float) -> Tensor:
    """dropout(relu(x)), which may overwrite `x`. Torch's own draws take a third of a step on the CPU."""
    if rate == 0:
        return x.relu_()
    if x.is_cuda:
        return functional.dropout(x.relu_(), rate)
    return _ReluDropout.apply(x.contiguous(), rate)
