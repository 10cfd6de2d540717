"""What follows a layer: a residual connection or a gate, LayerNorm, ReLU and dropout."""

import torch
from torch import Tensor, nn

from dist_gnn.config import ModelConfig
from dist_gnn.kernels.dropout import relu_dropout
from dist_gnn.kernels.linear import Linear
from dist_gnn.models.layer import Layer


class AfterLayer(nn.Module):
    """Residual: h′ + P h. Gate: g ⊙ h′ + (1 − g) ⊙ P h, g = σ(G [h′ ‖ P h]). P = I where widths agree.

    With `identity`, the sum comes last: dropout(ReLU(LayerNorm(h′))) + P h.
    h is (nodes, inputs). h′, the layer's output, is (nodes, outputs).
    """

    def __init__(self, layer: Layer, config: ModelConfig) -> None:
        super().__init__()
        inputs, outputs = layer.shape[:2]
        self.last = layer.shape.last
        self.skips = bool(config.residual or config.gate)
        self.adds_last = config.residual == "identity" and not (config.gate or self.last)
        self.passes_input = layer.passes_input
        self.needs_input = self.skips or (self.passes_input and not self.last)
        self.dropout = config.dropout
        self.project: nn.Module = nn.Identity()
        if self.skips and inputs != outputs:
            self.project = Linear(inputs, outputs, bias=False)
        self.gate = Linear(2 * outputs, outputs) if config.gate else None
        self.norm = nn.LayerNorm(outputs) if config.layer_norm and not self.last else nn.Identity()
        self.only_activates = not (self.last or self.needs_input or config.layer_norm)
        """Whether this is just ReLU and dropout, which a product can apply as it goes."""

    @property
    def rate(self) -> float:
        """The dropout rate at present."""
        return self.dropout if self.training else 0

    def forward(self, out: Tensor, h: Tensor) -> Tensor:
        """The next layer's input, from this layer's output `out` and its input `h`.

        `h` is read only if `needs_input`.
        """
        if self.gate is not None:
            skip = self.project(h)
            out = skip + self.gate(torch.cat([out, skip], 1)).sigmoid() * (out - skip)
        elif self.skips and not self.adds_last:
            out = out + self.project(h)
        if self.last:
            return out
        out = relu_dropout(self.norm(out), self.rate)
        if self.adds_last:
            out = out + self.project(h)
        return torch.cat([h, out], 1) if self.passes_input else out
