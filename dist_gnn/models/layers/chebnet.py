"""Defferrard, Bresson and Vandergheynst, "Convolutional Neural Networks on Graphs with Fast Localized
Spectral Filtering", 2016.

    H′ = Σ_k T_k(L̃) H W_k + b,   L̃ = 2 L / λmax − I,   L = I − D^-1/2 A D^-1/2
    T_0 = I,   T_1 = L̃,   T_k = 2 L̃ T_(k-1) − T_(k-2)

H is (nodes, inputs) and H′ is (nodes, outputs).
"""

import torch
from torch import Tensor

from dist_gnn.config import ModelConfig
from dist_gnn.errors import UserError
from dist_gnn.models.layer import Shape, Spectrum
from dist_gnn.models.layers.polynomial import Polynomial
from dist_gnn.store.manifest import Manifest


class ChebNet(Polynomial):
    lambda_max: Tensor
    recurrence = (2, -1)

    def __init__(self, shape: Shape, config: ModelConfig) -> None:
        super().__init__(shape, config)
        self._setting = config.lambda_max
        self.register_buffer("lambda_max", torch.tensor(2.0))

    def check(self, graph: Manifest) -> None:
        if self._setting == "auto" and graph.directed:
            raise UserError(
                "model.lambda_max=auto needs an undirected graph, but this one is directed. "
                "Set model.lambda_max=2."
            )

    def fit_spectrum(self, spectrum: Spectrum) -> None:
        self.lambda_max.fill_(spectrum.lambda_max if self._setting == "auto" else self._setting)

    def operator(self) -> tuple[Tensor | None, Tensor | float]:
        if self.lambda_max.is_cpu and self.lambda_max == 2:  # a GPU would have to wait for the answer
            return None, -1.0
        return 2 / self.lambda_max - 1, -2 / self.lambda_max
