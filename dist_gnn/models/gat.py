"""Veličković et al., "Graph Attention Networks", 2018.

    h′_v = ‖_heads Σ_u α_vu W h_u + b,   α_v· = softmax(LeakyReLU(a·W h_v + c·W h_u)) over u in N(v) ∪ {v}

h is (nodes, inputs) and h′ is (nodes, outputs). The last layer averages its heads. The softmax is over
the drawn neighbours, edge weights are not used, and α takes the model's dropout.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from dist_gnn.config import ModelConfig
from dist_gnn.errors import UserError
from dist_gnn.kernels.block import Block
from dist_gnn.kernels.linear import Linear
from dist_gnn.models.layer import Layer, Shape, State


class GAT(Layer):
    def __init__(self, shape: Shape, config: ModelConfig) -> None:
        super().__init__(shape, config)
        if not shape.last and shape.outputs % config.heads:
            raise UserError(
                f"model.heads={config.heads} must divide model.hidden={config.hidden}. Change one."
            )
        self.heads, self.dropout = config.heads, config.dropout
        self.width = shape.outputs if shape.last else shape.outputs // self.heads
        self.linear = Linear(shape.inputs, self.heads * self.width, bias=False)
        self.attention = nn.Parameter(torch.empty(2, self.heads, self.width))  # c, then a
        self.bias = nn.Parameter(torch.zeros(shape.outputs))
        for weight in (self.linear.weight, *self.attention):
            nn.init.xavier_uniform_(weight.data)

    def send(self, hop: int, state: State, degrees: Tensor, dense: bool) -> State:
        z = self.linear(state[0])
        as_source, as_destination = torch.einsum(
            "nhw,khw->knh", z.unflatten(1, (self.heads, self.width)), self.attention
        )
        return torch.cat([z, as_source], 1), as_destination

    def receive(self, hop: int, block: Block, message: Tensor, kept: State) -> State:
        sizes = [self.heads * self.width, self.heads]
        sent, at_destination = block.ends(message, kept[0])
        (others, at_source), (own, at_self) = sent.split(sizes, 1), block.own(message).split(sizes, 1)
        edges, loops = (
            functional.leaky_relu(s.float(), 0.2) for s in (at_source + at_destination, at_self + kept[0])
        )
        top = loops.detach().scatter_reduce(
            0, block.destinations[:, None].expand_as(edges), edges.detach(), "amax"
        )
        edges, loops = (edges - top[block.destinations]).exp(), (loops - top).exp()

        def weighed(z: Tensor, shares: Tensor) -> Tensor:
            shares = functional.dropout(shares, self.dropout, self.training)
            return (z.unflatten(1, (self.heads, self.width)) * shares[:, :, None].to(z.dtype)).flatten(1)

        sums = (block.reduce(weighed(others, edges), "sum") + weighed(own, loops)).unflatten(
            1, (self.heads, self.width)
        )
        heads = sums / (block.reduce(edges, "sum") + loops)[:, :, None]
        return ((heads.mean(1) if self.shape.last else heads.flatten(1)) + self.bias,)
