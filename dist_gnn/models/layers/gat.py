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
from dist_gnn.models.layer import Layer, Sent, Shape, State


class GAT(Layer):
    def __init__(self, shape: Shape, config: ModelConfig) -> None:
        super().__init__(shape, config)
        if not shape.last and shape.outputs % config.heads:
            raise UserError(
                f"model.heads={config.heads} must divide model.hidden={config.hidden}. Change either setting."
            )
        self.heads = config.heads
        self.dropout = config.dropout
        self.width = shape.outputs if shape.last else shape.outputs // self.heads
        self.linear = Linear(shape.inputs, self.heads * self.width, bias=False)
        # The vector that scores an edge's source, and then the vector that scores its destination.
        self.attention = nn.Parameter(torch.empty(2, self.heads, self.width))
        self.bias = nn.Parameter(torch.zeros(shape.outputs))
        for weight in (self.linear.weight, *self.attention):
            nn.init.xavier_uniform_(weight.data)

    def send(self, hop: int, state: State, degrees: Tensor, dense: bool) -> Sent:
        z = self.linear(state["h"])
        as_source, as_destination = torch.einsum("nhw,khw->knh", self._by_head(z), self.attention)
        return Sent(torch.cat([z, as_source], 1), {"score": as_destination})

    def receive(self, hop: int, block: Block, sent: Sent) -> State:
        sizes = [self.heads * self.width, self.heads]
        messages, at_destination = block.ends(sent.message, sent.kept["score"])
        neighbours, at_source = messages.split(sizes, 1)
        root, at_self = block.own(sent.message).split(sizes, 1)
        edge_scores = functional.leaky_relu((at_source + at_destination).float(), 0.2)
        loop_scores = functional.leaky_relu((at_self + sent.kept["score"]).float(), 0.2)
        # A softmax over each node's edges and its self-loop, shifted by their highest score.
        rows = block.destinations[:, None].expand_as(edge_scores)
        top = loop_scores.detach().scatter_reduce(0, rows, edge_scores.detach(), "amax")
        edge_weights = (edge_scores - top[block.destinations]).exp()
        loop_weights = (loop_scores - top).exp()
        sums = block.plain_sum(self._weighted(neighbours, edge_weights)) + self._weighted(root, loop_weights)
        heads = self._by_head(sums) / (block.plain_sum(edge_weights) + loop_weights)[:, :, None]
        return {"h": (heads.mean(1) if self.shape.last else heads.flatten(1)) + self.bias}

    def _by_head(self, z: Tensor) -> Tensor:
        return z.unflatten(1, (self.heads, self.width))

    def _weighted(self, z: Tensor, attention: Tensor) -> Tensor:
        """Each head's columns of `z` times that head's attention, after dropout."""
        attention = functional.dropout(attention, self.dropout, self.training)
        return (self._by_head(z) * attention[:, :, None].to(z.dtype)).flatten(1)
