"""Kipf and Welling, "Semi-Supervised Classification with Graph Convolutional Networks", 2017.

    H′ = D̃^-1/2 Ã D̃^-1/2 H W + b,   Ã = A + I       (or D̃^-1 Ã, or Ã, by `model.norm`)

H is (nodes, inputs) and H′ is (nodes, outputs). D̃ comes from the whole visible graph.
"""

from torch import Tensor, nn
from torch.nn import functional

from dist_gnn.config import ModelConfig
from dist_gnn.kernels.block import Block
from dist_gnn.models.layer import Layer, State

_POWERS = {
    "symmetric": (-0.5, -0.5),
    "mean": (0.0, -1.0),
    "none": (0.0, 0.0),
}  # at the source, at the destination


class GCN(Layer):
    def __init__(self, inputs: int, outputs: int, config: ModelConfig) -> None:
        super().__init__(inputs, outputs, config)
        self.linear = nn.Linear(inputs, outputs)
        nn.init.xavier_uniform_(self.linear.weight)
        nn.init.zeros_(self.linear.bias)
        self.source_power, self.destination_power = _POWERS[config.norm]
        self.reads_table = self.source_power == 0

    def send(self, hop: int, state: State, degrees: Tensor, dense: bool) -> State:
        (h,) = state
        if dense and self.linear.out_features < self.linear.in_features:
            h = functional.linear(h, self.linear.weight)
        return (h * (degrees[:, None] + 1).pow(self.source_power).to(h.dtype) if self.source_power else h,)

    def receive(self, hop: int, block: Block, message: Tensor, kept: State) -> State:
        total = block.sum(message) + block.own(message)
        total = total * (block.degrees[:, None] + 1).pow(self.destination_power).to(total.dtype)
        return (
            self.linear(total) if total.shape[1] == self.linear.in_features else total + self.linear.bias,
        )
