"""Atwood and Towsley, "Diffusion-Convolutional Neural Networks", 2016 (`dcnn`), and Li, Yu, Shahabi and
Liu, "Diffusion Convolutional Recurrent Neural Network", 2018 (`dgc`).

    Z_k = ReLU(P^k H W_k),   P = D^-1 A,   k = 0 … order
    dcnn   H′ = [Z_0 ‖ … ‖ Z_order] V + b          dgc   H′ = (Σ_k Z_k) V + b

H is (nodes, inputs), each Z is (nodes, hidden) and H′ is (nodes, outputs). Each power takes one hop.
"""

import torch
from torch import Tensor, nn

from dist_gnn.config import ModelConfig
from dist_gnn.kernels.block import Block
from dist_gnn.kernels.linear import Linear
from dist_gnn.models.layer import Layer, Sent, Shape, State


class DCNN(Layer):
    summed = False  # whether the terms are summed, and not concatenated

    def __init__(self, shape: Shape, config: ModelConfig) -> None:
        super().__init__(shape, config)
        self.hops = config.order
        self.width = config.hidden
        self.steps = Linear(shape.inputs, (self.hops + 1) * self.width, bias=False)  # [W_0; …; W_order]
        self.linear = Linear(self.width * (1 if self.summed else self.hops + 1), shape.outputs)
        for weight in (*self.steps.weight.split(self.width), self.linear.weight):
            nn.init.kaiming_uniform_(weight)

    def _combined(self, terms: list[Tensor]) -> Tensor:
        z = torch.stack(terms, 1).relu()
        return self.linear(z.sum(1) if self.summed else z.flatten(1))

    def forward(self, h: Tensor, nodes: Tensor) -> Tensor:
        return self._combined([self.steps(h)])

    def send(self, hop: int, state: State, degrees: Tensor, dense: bool) -> Sent:
        """Keep the term P^hop H W_hop, which is complete, and send the later terms one more hop."""
        moving = state["moving"] if hop else self.steps(state["h"])
        arrived = {f"term{k}": state[f"term{k}"] for k in range(hop)}
        return Sent(moving[:, self.width :], arrived | {f"term{hop}": moving[:, : self.width]})

    def receive(self, hop: int, block: Block, sent: Sent) -> State:
        moved = block.mean(sent.message)
        if hop + 1 < self.hops:
            return sent.kept | {"moving": moved}
        return {"h": self._combined([*(sent.kept[f"term{k}"] for k in range(self.hops)), moved])}


class DGC(DCNN):
    summed = True
