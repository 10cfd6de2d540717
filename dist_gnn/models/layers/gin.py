"""Xu, Hu, Leskovec and Jegelka, "How Powerful are Graph Neural Networks?", 2019.

    h′_v = W_2 ReLU(W_1 ((1 + ε) h_v + Σ_u w_vu h_u) + b_1) + b_2,   with ε learned

h is (nodes, inputs) and h′ is (nodes, outputs).
"""

import torch
from torch import nn

from dist_gnn.config import ModelConfig
from dist_gnn.kernels.block import Block
from dist_gnn.kernels.linear import Linear
from dist_gnn.models.layer import Layer, Sent, Shape, State


class GIN(Layer):
    reads_table = True

    def __init__(self, shape: Shape, config: ModelConfig) -> None:
        super().__init__(shape, config)
        self.epsilon = nn.Parameter(torch.zeros(1))
        self.first = Linear(shape.inputs, config.hidden)
        self.second = Linear(config.hidden, shape.outputs)

    def receive(self, hop: int, block: Block, sent: Sent) -> State:
        total = (1 + self.epsilon) * block.own(sent.message) + block.sum(sent.message)
        return {"h": self.second(self.first(total).relu())}
