"""The Laplacian's spectrum, from products that the workers share."""

from collections.abc import Iterator
from functools import cached_property

import torch
from scipy.linalg import eigvalsh_tridiagonal
from torch import Tensor

from dist_gnn.errors import UserError
from dist_gnn.graph.interface import Graph, Neighbours
from dist_gnn.graph.worker import Worker
from dist_gnn.kernels.block import at_least_one

_LANCZOS_STEPS = 300


class Spectrum:
    """Of L = I − D^-1/2 A D^-1/2. Every worker must ask for the same things, in the same order."""

    def __init__(self, graph: Graph, directed: bool, worker: Worker) -> None:
        self._graph, self._directed, self._worker = graph, directed, worker

    def _own_rows(self, fanout: int) -> Iterator[tuple[Tensor, Neighbours]]:
        span = self._worker.span(self._graph.size)
        for nodes in torch.arange(span.start, span.stop, dtype=torch.int32).split(16_384):
            yield nodes, self._graph.neighbours(nodes, fanout)

    @cached_property
    def _scales(self) -> Tensor:
        degrees = torch.zeros(self._graph.size, dtype=torch.float64)
        for nodes, found in self._own_rows(0):
            degrees[nodes] = found.degrees.double()
        return at_least_one(self._worker.group.sum(degrees)).rsqrt()

    def _laplacian_times(self, vector: Tensor) -> Tensor:
        scaled, sums = (vector * self._scales)[:, None], torch.zeros_like(vector)
        for nodes, found in self._own_rows(-1):
            sums[nodes] = found.block(found.sources).sum(scaled)[:, 0]
        return vector - self._scales * self._worker.group.sum(sums)

    @cached_property
    def lambda_max(self) -> float:
        """By Lanczos's method, which keeps three vectors."""
        if self._directed:
            raise UserError(
                "λmax can be computed only for an undirected graph. Give model.lambda_max a number."
            )
        vector = torch.randn(
            self._graph.size, dtype=torch.float64, generator=torch.Generator().manual_seed(0)
        )
        vector, before = vector / vector.norm(), torch.zeros_like(vector)
        diagonal, beside, estimates = [], [0.0], []
        for _ in range(_LANCZOS_STEPS):
            product = self._laplacian_times(vector) - beside[-1] * before
            diagonal.append(float(product @ vector))
            product -= diagonal[-1] * vector
            estimates.append(float(eigvalsh_tridiagonal(diagonal, beside[1:])[-1]))
            beside.append(float(product.norm()))
            if beside[-1] < 1e-9 or (len(estimates) > 10 and estimates[-1] - estimates[-10] < 1e-6):
                break
            vector, before = product / beside[-1], vector
        return estimates[-1]
