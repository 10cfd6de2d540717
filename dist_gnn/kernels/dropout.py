"""ReLU and dropout in one pass."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional


def _bits(x: Tensor) -> np.ndarray:
    """The tensor's memory as a flat array of integers, since NumPy has no bfloat16."""
    return x.detach().view(torch.int32 if x.dtype == torch.float32 else torch.int16).view(-1).numpy()


class ReluDropout(NamedTuple):
    """One draw of dropout(relu(x)) on the CPU. The mask is a hash of each value's place, and is never stored.

    Torch's random numbers would take a third of a training step.
    """

    rate: float
    step: int = 1
    start: int = 0

    @classmethod
    def draw(cls, rate: float) -> "ReluDropout":
        return cls(rate, *torch.randint(2**32, (2,)).tolist()) if rate else cls(0)

    @property
    def scale(self) -> np.float32:
        return np.float32(1 / (1 - self.rate))

    def write(self, x: Tensor, out: Tensor, first: int = 0) -> None:
        """Write the result to `out`, which may be `x`. `first` is the place of x's first value."""
        if not self.rate:
            torch.clamp_min(x, 0, out=out)
            return
        from dist_gnn.kernels import compiled

        step = self.step | 1
        hashing = (
            np.uint32(self.rate * 2**32),
            np.uint32(step),
            np.uint32((self.start + first * step) % 2**32),
        )
        compiled.relu_dropout(_bits(x), _bits(out), self.scale, *hashing)

    def gradient(self, gradient: Tensor, out: Tensor) -> Tensor:
        """The gradient of the input, from that of the output. What was dropped is 0 in `out`."""
        # With α = 0, ELU's gradient is the scale where the output is positive and 0 elsewhere, in one pass.
        return torch.ops.aten.elu_backward(gradient, 0, float(self.scale), 1, True, out)


class _InPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, activation: ReluDropout) -> Tensor:
        activation.write(x, x)
        ctx.activation = activation
        ctx.mark_dirty(x)
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.activation.gradient(gradient, ctx.saved_tensors[0]), None


def relu_dropout(x: Tensor, rate: float) -> Tensor:
    """dropout(relu(x)), which may overwrite `x`."""
    if rate == 0:
        return x.relu_()
    if x.is_cuda:
        return functional.dropout(x.relu_(), rate)
    return _InPlace.apply(x.contiguous(), ReluDropout.draw(rate))
