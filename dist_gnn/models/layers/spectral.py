"""Bruna, Zaremba, Szlam and LeCun, "Spectral Networks and Locally Connected Networks on Graphs", 2014.

    h′_j = U diag(θ_j) Uᵀ (H W)_j + b_j,   for each output column j

H is (nodes, inputs), θ is (k, hidden) and H′ is (nodes, hidden).
U is (nodes, k): the lowest eigenvectors of L = I − D^-1/2 A D^-1/2. There are `model.layers` such filters,
and a dense layer reads the last. The model keeps U and Uᵀ X, so it works only on the graph it was trained on.
The eigenvectors of a repeated eigenvalue are arbitrary, so they share their θ. If only some of them are among
the lowest k, they are all left out.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from dist_gnn.config import ModelConfig
from dist_gnn.errors import UserError
from dist_gnn.kernels.dropout import relu_dropout
from dist_gnn.models.layer import Dense, Layer, Shape, Spectrum
from dist_gnn.store.manifest import Manifest

MAX_NODES = 10_000


class Spectral(Layer):
    hops = 0
    tied_to_graph = True
    basis: Tensor  # U
    spectrum: Tensor  # Uᵀ X
    groups: Tensor  # each eigenvector's row of θ, which equal eigenvalues share
    rows: Tensor | None  # each node's row of the basis, if that is not its number

    def __init__(self, shape: Shape, config: ModelConfig) -> None:
        super().__init__(shape, config)
        self.count = config.eigenvectors
        self.dropout = config.dropout
        widths = [shape.inputs, *[shape.outputs] * config.layers]
        self.mixes = nn.ModuleList(nn.Linear(*pair, bias=False) for pair in pairwise(widths))
        self.theta = nn.Parameter(torch.ones(config.layers, self.count, shape.outputs))
        # Not 0, where ReLU has its kink.
        self.bias = nn.Parameter(torch.full((config.layers, shape.outputs), 0.01))
        self.register_buffer("basis", torch.empty(0, self.count))
        self.register_buffer("rows", None, persistent=False)
        self.register_buffer("groups", torch.arange(self.count))
        self.register_buffer("spectrum", torch.empty(self.count, shape.inputs))

    @classmethod
    def stack(cls, shape: Shape, config: ModelConfig) -> list[Layer]:
        if config.number_bins:
            raise UserError("spectral reads the features as they are. Leave model.number_bins out.")
        return [
            cls(Shape(shape.inputs, config.hidden, last=False), config),
            Dense(shape._replace(inputs=config.hidden), config),
        ]

    def check(self, graph: Manifest) -> None:
        if graph.time:
            raise UserError(
                "spectral would leak in a graph with time: its eigenvectors come from later edges too. "
                "Use chebnet."
            )
        if not graph.is_plain:
            raise UserError(
                "The spectral model takes one type of node and one undirected relation. Use chebnet."
            )
        if graph.directed or graph.nodes > MAX_NODES:
            direction = " and is directed" if graph.directed else ""
            raise UserError(
                "The spectral model decomposes the whole Laplacian, so it needs an undirected graph of "
                f"at most {MAX_NODES:,} nodes; this one has {graph.nodes:,}{direction}. Use chebnet."
            )
        if self.count >= graph.nodes:
            raise UserError(
                f"model.eigenvectors is {self.count}, but there are {graph.nodes} nodes. "
                "Lower model.eigenvectors."
            )

    def fit_spectrum(self, spectrum: Spectrum) -> None:
        values, basis, features = spectrum.fourier_features(self.count, self.rows)
        groups = (values.diff(prepend=values[:1]) > 1e-6).cumsum(0)
        if not groups[-1]:
            raise UserError(
                f"The graph has over {self.count} components, each with the eigenvalue 0. "
                "Raise model.eigenvectors."
            )
        self.basis = (basis * (groups[:-1] < groups[-1])).to(self.theta.device)
        self.groups.copy_(groups[:-1])
        self.spectrum.copy_(features)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        self.basis = torch.empty_like(state.get(f"{prefix}basis", self.basis), device=self.theta.device)
        super()._load_from_state_dict(state, prefix, *rest)

    def forward(self, h: Tensor, nodes: Tensor) -> Tensor:
        spectrum = self.spectrum
        for layer, mix in enumerate(self.mixes):
            if layer:
                spectrum = self.basis.T @ relu_dropout(h, self.dropout if self.training else 0)
            h = self.basis @ (self.theta[layer, self.groups] * mix(spectrum)) + self.bias[layer]
        return h.index_select(0, nodes if self.rows is None else self.rows[nodes])
