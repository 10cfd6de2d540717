"""Scarselli et al., "The Graph Neural Network Model", 2009.

    h_v ← tanh(U x_v + b + mean_u (V x_u + W h_u)),   from h = 0

x is (nodes, inputs) and h is (nodes, hidden); a dense layer reads the last state. Rows of W are scaled
to absolute sums of at most μ, so this is a contraction, and no value moves more than μ^(t-1) in step t.
It runs until that bound is under `model.tolerance`, or for `model.max_hops`. Stopping on the observed
movement instead would make a node's output depend on its batch.
"""

import math

import torch
from torch import Tensor, nn

from dist_gnn.config import ModelConfig
from dist_gnn.kernels.block import Block
from dist_gnn.kernels.linear import Linear, linear
from dist_gnn.models.layer import Dense, Layer, Sent, Shape, State

CONTRACTION = 0.5  # μ


class FixedPoint(Layer):
    def __init__(self, shape: Shape, config: ModelConfig) -> None:
        super().__init__(shape, config)
        self.hops = min(config.max_hops, 2 + int(math.log(config.tolerance, CONTRACTION)))
        self.own = Linear(shape.inputs, shape.outputs)  # U and b
        self.others = Linear(shape.inputs, shape.outputs, bias=False)  # V
        self.state = nn.Linear(shape.outputs, shape.outputs, bias=False)  # W

    @classmethod
    def stack(cls, shape: Shape, config: ModelConfig) -> list[Layer]:
        return [
            cls(Shape(shape.inputs, config.hidden, last=False), config),
            Dense(shape._replace(inputs=config.hidden), config),
        ]

    def send(self, hop: int, state: State, degrees: Tensor, dense: bool) -> Sent:
        if hop == 0:
            constants = {"neighbour": self.others(state["h"]), "root": self.own(state["h"])}
            return Sent(constants["neighbour"], constants)
        excess = (self.state.weight.abs().sum(1, keepdim=True) / CONTRACTION).clamp(min=1)
        message = state["neighbour"] + linear(state["h"], self.state.weight / excess)
        return Sent(message, {"neighbour": state["neighbour"], "root": state["root"]})

    def receive(self, hop: int, block: Block, sent: Sent) -> State:
        h = torch.tanh(sent.kept["root"] + block.mean(sent.message))
        if hop + 1 == self.hops:
            return {"h": h.clone()}  # a copy, because ReLU works in place and tanh's gradient needs `h`
        return sent.kept | {"h": h}
