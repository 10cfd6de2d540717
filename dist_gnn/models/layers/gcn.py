"""Kipf and Welling, "Semi-Supervised Classification with Graph Convolutional Networks", 2017.

    H′ = D̃^-1/2 Ã D̃^-1/2 H W + b,   Ã = A + I       (or D̃^-1 Ã, or Ã, by `model.norm`)

H is (nodes, inputs) and H′ is (nodes, outputs). D̃ comes from the whole visible graph.
"""

import torch
from torch import Tensor, nn

from dist_gnn.config import ModelConfig
from dist_gnn.errors import UserError
from dist_gnn.kernels.block import Block
from dist_gnn.kernels.linear import Linear, linear
from dist_gnn.models.layer import Layer, Sent, Shape, State, scaled

# For each norm: the power of the source's degree, and the power of the destination's.
_POWERS = {"symmetric": (-0.5, -0.5), "mean": (0.0, -1.0), "none": (0.0, 0.0)}


class GCN(Layer):
    aggregates_first = True
    takes_narrow_rows = True

    def __init__(self, shape: Shape, config: ModelConfig) -> None:
        super().__init__(shape, config)
        if config.norm not in _POWERS:
            raise UserError(
                f"gcn has no model.norm={config.norm}. Choose from {list(_POWERS)}, or use spatial."
            )
        self.linear = Linear(shape.inputs, shape.outputs)
        nn.init.xavier_uniform_(self.linear.weight)
        nn.init.zeros_(self.linear.bias)
        self.source_power, self.destination_power = _POWERS[config.norm]
        self.reads_table = self.source_power == 0

    def send(self, hop: int, state: State, degrees: Tensor, dense: bool) -> Sent:
        h = state["h"]
        projected = dense and self.shape.outputs < self.shape.inputs
        if projected:
            h = linear(h, self.linear.weight)
        if self.source_power:
            h = scaled(h, (degrees + 1).pow(self.source_power))
        return Sent(h, projected=projected)

    def receive(self, hop: int, block: Block, sent: Sent) -> State:
        factors = (block.degrees + 1).pow(self.destination_power)
        if block.pairs_pay(sent.message):
            total = torch.add(*block.own_and_sum(sent.message, factors, factors))
        else:
            total = block.sum(sent.message, factors)
            total.addcmul_(block.own(sent.message), factors[:, None].to(total.dtype))  # the self-loop
        return {"h": total + self.linear.bias} if sent.projected else {"sum": total}
