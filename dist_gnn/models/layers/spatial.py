"""The general spatial convolution, as in Schlichtkrull et al., "Modeling Relational Data with Graph
Convolutional Networks", 2018, with one relation.

    h′_i = h_i W_0 + b + Σ_j w_ij h_j W_1 / c_ij

    mean   c = n_i, the neighbour count      symmetric   c = √(d_i d_j)
    none   c = 1                             learned     c = n_i / σ(a·h_i + e·h_j + f)

h is (nodes, inputs) and h′ is (nodes, outputs).
"""

import torch
from torch import Tensor

from dist_gnn.config import ModelConfig
from dist_gnn.kernels.block import Block, zero_to_one
from dist_gnn.kernels.linear import Linear
from dist_gnn.models.layer import Layer, Sent, Shape, State, scaled


class Spatial(Layer):
    def __init__(self, shape: Shape, config: ModelConfig) -> None:
        super().__init__(shape, config)
        self.norm = config.norm
        width = shape.outputs
        if self.norm == "learned":
            width += 1  # a last column for a·h or e·h
        self.own = Linear(shape.inputs, width)  # W_0 and b
        self.others = Linear(shape.inputs, width, bias=False)  # W_1

    def send(self, hop: int, state: State, degrees: Tensor, dense: bool) -> Sent:
        message = self.others(state["h"])
        if self.norm == "symmetric":
            message = scaled(message, zero_to_one(degrees).rsqrt())
        return Sent(message, state)

    def receive(self, hop: int, block: Block, sent: Sent) -> State:
        root = self.own(sent.kept["h"])
        per_neighbour = 1 / zero_to_one(block.totals)
        if self.norm == "learned":
            messages, at_destination = block.ends(sent.message, root[:, -1:])
            gated = messages[:, :-1] * torch.sigmoid(messages[:, -1:] + at_destination)
            return {"h": root[:, :-1] + block.by_edge.sum(gated, per_neighbour)}
        factors: dict[str, Tensor | float] = {
            "mean": per_neighbour,
            "symmetric": zero_to_one(block.degrees).rsqrt(),
            "none": 1.0,
        }
        return {"h": root + block.sum(sent.message, factors[self.norm])}
