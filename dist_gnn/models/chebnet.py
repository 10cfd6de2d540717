"""Defferrard, Bresson and Vandergheynst, "Convolutional Neural Networks on Graphs with Fast Localized
Spectral Filtering", 2016.

    H′ = Σ_k T_k(L̃) H W_k + b,   L̃ = 2 L / λmax − I,   L = I − D^-1/2 A D^-1/2
    T_0 = I,   T_1 = L̃,   T_k = 2 L̃ T_(k-1) − T_(k-2)

H is (nodes, inputs) and H′ is (nodes, outputs). Each term takes one hop. The terms are carried
along and multiplied once, at the end, when the fewest nodes are left.
"""

import torch
from torch import Tensor, nn

from dist_gnn.config import ModelConfig
from dist_gnn.graph.spectrum import Spectrum
from dist_gnn.kernels.block import Block, at_least_one
from dist_gnn.models.layer import Layer, State


class ChebNet(Layer):
    lambda_max: Tensor

    def __init__(self, inputs: int, outputs: int, config: ModelConfig) -> None:
        super().__init__(inputs, outputs, config)
        self.order, self._asked = config.order, config.lambda_max
        self.linear = nn.Linear((self.order + 1) * inputs, outputs)  # [W_0 … W_order]
        for weight in self.linear.weight.split(inputs, 1):
            nn.init.xavier_uniform_(weight)
        nn.init.zeros_(self.linear.bias)
        self.register_buffer("lambda_max", torch.tensor(2.0))

    @staticmethod
    def hops(config: ModelConfig) -> int:
        return config.order

    def calibrate(self, spectrum: Spectrum) -> None:
        self.lambda_max.fill_(spectrum.lambda_max if self._asked == "auto" else self._asked)

    def forward(self, *terms: Tensor) -> Tensor:
        return self.linear(torch.cat(terms, 1))

    def send(self, hop: int, state: State, degrees: Tensor, dense: bool) -> State:
        return state[-1] * at_least_one(degrees).rsqrt()[:, None].to(state[-1].dtype), *state

    def receive(self, hop: int, block: Block, message: Tensor, kept: State) -> State:
        stretch = 2 / self.lambda_max
        scales = (stretch * at_least_one(block.degrees).rsqrt())[:, None].to(message.dtype)
        term = (stretch - 1) * kept[-1] - scales * block.sum(message)
        terms = (*kept, 2 * term - kept[-2] if hop else term)
        return terms if hop + 1 < self.order else (self(*terms),)
