"""Shuman et al., "The Emerging Field of Signal Processing on Graphs", 2013: a polynomial filter.

    H′ = Σ_k L^k H W_k + b,   L = I − D^-1/2 A D^-1/2,   k = 0 … order

H is (nodes, inputs) and H′ is (nodes, outputs). The same filter is stored as Σ_j (I − L)^j H V_j, so
W_k = (−1)^k Σ_j C(j, k) V_j. Learning W itself favours high frequencies, and does worse than no edges.

Each power takes one hop. The terms are carried along and multiplied at the end, when the fewest nodes
are left. Where inputs are wide and nodes do not thin out, the products come first and Clenshaw's
recurrence sums them from the highest down.
"""

import torch
from torch import Tensor, nn

from dist_gnn.config import ModelConfig
from dist_gnn.kernels.block import Block, zero_to_one
from dist_gnn.kernels.linear import Linear, linear
from dist_gnn.models.layer import Layer, Shape, State, scaled


class Polynomial(Layer):
    recurrence = (1, 0)
    """(a, b) in T_k = a M T_(k-1) + b T_(k-2), after T_0 = I and T_1 = M."""

    def __init__(self, shape: Shape, config: ModelConfig) -> None:
        super().__init__(shape, config)
        self.hops = config.order
        self.linear = Linear((self.hops + 1) * shape.inputs, shape.outputs)  # a matrix for each term
        for weight in self.linear.weight.split(shape.inputs, 1):
            nn.init.xavier_uniform_(weight)
        nn.init.zeros_(self.linear.bias)

    def operator(self) -> tuple[Tensor | float, Tensor | float]:
        """(p, q) in M = p I + q D^-1/2 A D^-1/2."""
        return 0.0, 1.0

    def forward(self, h: Tensor, nodes: Tensor) -> Tensor:
        return self.linear(h)

    def send(self, hop: int, state: State, degrees: Tensor, dense: bool) -> State:
        if hop == 0 and dense and self.shape.outputs < self.shape.inputs:
            weights = torch.cat(self.linear.weight.split(self.shape.inputs, 1))
            state = tuple(linear(state[0], weights).split(self.shape.outputs, 1))
        return scaled(state[-1], zero_to_one(degrees).rsqrt()), *state

    def receive(self, hop: int, block: Block, message: Tensor, kept: State) -> State:
        (p, q), (a, b), is_last = self.operator(), self.recurrence, hop + 1 == self.hops
        term = block.sum(message, q * zero_to_one(block.degrees).rsqrt()) + p * kept[-1]
        if message.shape[1] == self.shape.inputs:
            terms = (*kept, a * term + b * kept[-2] if hop else term)
            return (self.linear(torch.cat(terms, 1)),) if is_last else terms
        if is_last:
            return (kept[0] + term + self.linear.bias,)
        return *kept[:-3], kept[-3] + b * kept[-1], kept[-2] + a * term
