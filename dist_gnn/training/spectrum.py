"""The Laplacian's spectrum, from products that the workers share."""

from collections.abc import Iterator
from functools import cached_property

import torch
from scipy.linalg import eigh, eigvalsh_tridiagonal
from torch import Tensor

from dist_gnn.graph.interface import FEATURES, Graph, Neighbours
from dist_gnn.graph.local import nodes_in
from dist_gnn.kernels.block import zero_to_one
from dist_gnn.kernels.sample import ALL, COUNT, Draw
from dist_gnn.workers.hosting import HostedShard

_LANCZOS_STEPS = 300


class SharedSpectrum:
    """The spectrum of L = I − D^-1/2 A D^-1/2. Every worker must ask for the same, in the same order."""

    def __init__(self, graph: Graph, hosted: HostedShard) -> None:
        self._graph = graph
        self._worker = hosted.worker
        self._share = hosted.share

    def _own_rows(self, draw: Draw) -> Iterator[tuple[Tensor, Neighbours]]:
        for nodes in nodes_in(self._share).split(16_384):
            yield nodes, self._graph.neighbours(nodes, draw)

    @cached_property
    def _scales(self) -> Tensor:
        degrees = torch.zeros(self._graph.size, dtype=torch.float64)
        for nodes, found in self._own_rows(COUNT):
            degrees[nodes] = found.degrees.double()
        return zero_to_one(self._worker.group.sum(degrees)).rsqrt()

    def _laplacian_times(self, vector: Tensor) -> Tensor:
        scaled = (vector * self._scales)[:, None]
        sums = torch.zeros_like(vector)
        for nodes, found in self._own_rows(ALL):
            sums[nodes] = found.block(found.sources).sum(scaled)[:, 0]
        return vector - self._scales * self._worker.group.sum(sums)

    @cached_property
    def lambda_max(self) -> float:
        """By Lanczos's method, which keeps three vectors."""
        vector = torch.randn(
            self._graph.size, dtype=torch.float64, generator=torch.Generator().manual_seed(0)
        )
        vector = vector / vector.norm()
        before = torch.zeros_like(vector)
        diagonal = []
        beside = [0.0]
        estimates = []
        for _ in range(_LANCZOS_STEPS):
            product = self._laplacian_times(vector) - beside[-1] * before
            diagonal.append(float(product @ vector))
            product -= diagonal[-1] * vector
            estimates.append(float(eigvalsh_tridiagonal(diagonal, beside[1:])[-1]))
            beside.append(float(product.norm()))
            if beside[-1] < 1e-9 or (len(estimates) > 10 and estimates[-1] - estimates[-10] < 1e-6):
                break
            before = vector
            vector = product / beside[-1]
        return estimates[-1]

    def fourier_features(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """The lowest eigenvalues and one more, their eigenvectors U, and Uᵀ X, from the whole matrix."""
        found = None
        nodes = torch.arange(self._graph.size, dtype=torch.int32)
        if self._worker.group.rank == 0:
            edges = self._graph.neighbours(nodes, ALL)
            ends = nodes.repeat_interleave(edges.counts), edges.sources
            scales = zero_to_one(edges.degrees).double().rsqrt()
            laplacian = torch.eye(len(nodes)).double()
            laplacian[ends] = (
                -scales[ends[0]] * scales[ends[1]] * (1 if edges.weights is None else edges.weights)
            )
            values, vectors = eigh(laplacian, subset_by_index=[0, count], overwrite_a=True)
            basis = torch.from_numpy(vectors[:, :count]).float().contiguous()
            found = torch.from_numpy(values), basis, basis.T @ self._graph.read(FEATURES, nodes).values()
        return next(result for result in self._worker.group.gather(found) if result)
