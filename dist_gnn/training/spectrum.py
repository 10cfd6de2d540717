"""The Laplacian's spectrum, computed by all workers together."""

import uuid
from collections.abc import Callable
from functools import cached_property

import torch
from scipy.linalg import eigh, eigvalsh_tridiagonal
from torch import Tensor

from dist_gnn.kernels.block import zero_to_one
from dist_gnn.kernels.hashing import scramble
from dist_gnn.kernels.sampling.neighbours import ALL
from dist_gnn.loader.graph import Graph
from dist_gnn.loader.hosting import HostedShard
from dist_gnn.loader.shard.local import nodes_in
from dist_gnn.loader.sources import FEATURES, NodeTable
from dist_gnn.store.changes import removed_nodes

_LANCZOS_STEPS = 300
_CHUNK = 16_384


class SharedSpectrum:
    """The spectrum of L = I − D^-1/2 A D^-1/2. Every worker must make the same calls, in the same order."""

    def __init__(self, graph: Graph, hosted: HostedShard) -> None:
        self._graph = graph
        self._worker = hosted.worker
        self._local = hosted.local
        self._removed = torch.from_numpy(removed_nodes(hosted.shard_spec.stored))
        self._nodes = nodes_in(hosted.share)

    def _dot(self, one: Tensor, other: Tensor) -> float:
        return float(self._worker.group.sum(one @ other))

    def _adjacency_times(self, table: NodeTable, vector: Tensor) -> Tensor:
        """Multiply A by a vector, of which each worker holds the entries of its own nodes."""
        group = self._worker.group
        with group.together():
            self._local.write(table, self._nodes, vector[:, None])
        sums = []
        with group.together():
            for nodes in self._nodes.split(_CHUNK):
                block, values = self._graph.block_on_table(table, nodes, self._graph.neighbours(nodes, ALL))
                assert isinstance(values, Tensor)
                sums.append(block.sum(values)[:, 0])
        return torch.cat(sums)

    @cached_property
    def lambda_max(self) -> float:
        table = NodeTable("vector", self._worker.group.gather(uuid.uuid4().hex)[0], 1, is_temporary=True)
        scales = zero_to_one(self._graph.degrees(self._nodes)).double().rsqrt()
        with self._worker.scratch.temporary(self._local.entry(table.key)):
            return self._lanczos(
                lambda vector: vector - scales * self._adjacency_times(table, vector * scales)
            )

    def _lanczos(self, multiply: Callable[[Tensor], Tensor]) -> float:
        """The largest eigenvalue of the operator `multiply`. Only three vectors are in memory at once."""
        vector = scramble(self._nodes.long() + 1).double() - 2**30
        vector /= self._dot(vector, vector) ** 0.5
        before = torch.zeros_like(vector)
        diagonal = []
        off_diagonal = [0.0]
        estimates = []
        for _ in range(_LANCZOS_STEPS):
            product = multiply(vector) - off_diagonal[-1] * before
            diagonal.append(self._dot(product, vector))
            product -= diagonal[-1] * vector
            estimates.append(float(eigvalsh_tridiagonal(diagonal, off_diagonal[1:])[-1]))
            off_diagonal.append(self._dot(product, product) ** 0.5)
            if off_diagonal[-1] < 1e-6 or (len(estimates) > 10 and estimates[-1] - estimates[-10] < 1e-6):
                break
            before = vector
            vector = product / off_diagonal[-1]
        return estimates[-1]

    def fourier_features(self, count: int, rows: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """The `count` + 1 lowest eigenvalues, the first `count` eigenvectors U, and Uᵀ X.

        `rows` has each node's row of U. Removed nodes have none.
        """
        spectrum = None
        rows = torch.arange(self._graph.size) if rows is None else rows.cpu()
        is_alive = ~torch.isin(torch.arange(len(rows)), self._removed)
        nodes = torch.arange(self._graph.size, dtype=torch.int32)[is_alive]
        nodes = nodes[rows[nodes].argsort()]
        if self._worker.group.rank == 0:
            edges = self._graph.neighbours(nodes, ALL)
            ends = rows[nodes].repeat_interleave(edges.counts), rows[edges.sources]
            scales = zero_to_one(edges.degrees).double().rsqrt()
            laplacian = torch.eye(len(nodes)).double()
            laplacian[ends] = (
                -scales[ends[0]] * scales[ends[1]] * (1 if edges.weights is None else edges.weights)
            )
            values, vectors = eigh(laplacian, subset_by_index=[0, count], overwrite_a=True)
            basis = torch.from_numpy(vectors[:, :count]).float().contiguous()
            spectrum = torch.from_numpy(values), basis, basis.T @ self._graph.values(FEATURES, nodes)
        return next(result for result in self._worker.group.gather(spectrum) if result)
