"""Monti et al., "Geometric Deep Learning on Graphs and Manifolds Using Mixture Model CNNs", 2017.

    h′_v = W_0 h_v + b + mean_u Σ_k exp(−½ ‖(p_vu − μ_k) ⊙ s_k‖²) W_k h_u
    p_vu = tanh(P [d_u^-1/2, d_v^-1/2] + c)

h is (nodes, inputs) and h′ is (nodes, outputs). There are `model.heads` kernels, and the mean is
weighted by the edges' weights.
"""

import torch
from torch import Tensor, nn

from dist_gnn.config import ModelConfig
from dist_gnn.kernels.block import Block, zero_to_one
from dist_gnn.kernels.linear import Linear
from dist_gnn.models.layer import Layer, Sent, Shape, State


class MoNet(Layer):
    def __init__(self, shape: Shape, config: ModelConfig) -> None:
        super().__init__(shape, config)
        self.own = Linear(shape.inputs, shape.outputs)  # W_0 and b
        self.others = Linear(shape.inputs, config.heads * shape.outputs, bias=False)  # each W_k
        self.coordinates = nn.Linear(2, 2)
        self.centres = nn.Parameter(0.3 * torch.randn(config.heads, 2))
        self.sharpness = nn.Parameter(torch.ones(config.heads, 2))

    def send(self, hop: int, state: State, degrees: Tensor, dense: bool) -> Sent:
        h = state["h"]
        message = torch.cat([self.others(h), zero_to_one(degrees).rsqrt()[:, None]], 1)
        return Sent(message, {"root": self.own(h)})

    def receive(self, hop: int, block: Block, sent: Sent) -> State:
        messages, at_destination = block.ends(sent.message, zero_to_one(block.degrees).rsqrt()[:, None])
        values, at_source = messages.split([self.others.out_features, 1], 1)
        coordinates = self.coordinates(torch.cat([at_source, at_destination], 1)).tanh()
        kernels = (-0.5 * ((coordinates[:, None] - self.centres) * self.sharpness).square().sum(2)).exp()
        by_kernel = values.unflatten(1, (len(self.centres), self.shape.outputs))
        return {"h": sent.kept["root"] + block.by_edge.mean((by_kernel * kernels[:, :, None]).sum(1))}
