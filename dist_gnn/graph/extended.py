"""A graph with new nodes, for one call."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dist_gnn.graph.interface import Graph, Neighbours, Rows, StateTable
from dist_gnn.kernels.relabel import distinct
from dist_gnn.kernels.sample import ALL, COUNT, Draw, draw_edges
from dist_gnn.kernels.segments import offsets


@dataclass(frozen=True)
class Additions:
    """New nodes, numbered on from the stored ones, and distinct directed edges, sorted by destination."""

    features: Tensor
    destinations: Tensor
    sources: Tensor
    weights: Tensor | None
    edge_features: Tensor | None


class ExtendedGraph:
    def __init__(self, base: Graph, additions: Additions) -> None:
        self.size, self.device = base.size + len(additions.features), base.device
        self._base, self._features = base, additions.features
        touched, rows, counts = additions.destinations.unique_consecutive(
            return_inverse=True, return_counts=True
        )
        # A last row without edges stands for every node that gained none.
        self._touched = torch.cat([touched, touched.new_tensor([self.size])])
        counts = torch.cat([counts, counts.new_zeros(1)]).int()
        degrees = torch.bincount(rows, additions.weights, len(counts)).float()
        self._gained = Neighbours(
            counts, counts, degrees, additions.sources, additions.weights, additions.edge_features
        )

    @property
    def remote_bytes(self) -> int:
        return self._base.remote_bytes

    def _gained_rows(self, nodes: Tensor) -> Tensor:
        rows = torch.searchsorted(self._touched, nodes)
        return torch.where(self._touched[rows] == nodes, rows, len(self._touched) - 1)

    def neighbours(self, nodes: Tensor, draw: Draw) -> Neighbours:
        changed = (nodes >= self._base.size) | (self._gained_rows(nodes) < len(self._touched) - 1)
        whole = self._with_gains(nodes[changed], ALL if draw.fanout else COUNT)
        indptr, rows = offsets(whole.counts).int(), torch.arange(len(whole.counts))
        edges, counts = draw_edges(indptr, whole.sources, self.size, rows, draw.apart(2**20))
        pieces = [self._base.neighbours(nodes[~changed], draw), whole.keeping(edges, draw.counts(counts))]
        return Neighbours.join(pieces).take(changed.byte().argsort(stable=True).argsort())

    def _with_gains(self, nodes: Tensor, draw: Draw) -> Neighbours:
        """Each node's stored edges followed by its new ones."""
        stored = nodes < self._base.size
        old = self._base.neighbours(nodes[stored], draw)
        new = self._gained.take(torch.cat([self._gained_rows(nodes), torch.tensor([len(self._touched) - 1])]))
        count = len(old.counts)
        old_rows = torch.where(stored, stored.cumsum(0) - 1, count + len(nodes))
        pairs = Neighbours.join([old, new]).take(
            torch.stack([old_rows, count + torch.arange(len(nodes))], 1).view(-1)
        )
        counts, totals, degrees = (t[0::2] + t[1::2] for t in (pairs.counts, pairs.totals, pairs.degrees))
        return Neighbours(counts, totals, degrees, pairs.sources, pairs.weights, pairs.features)

    def read(self, nodes: Tensor, state: StateTable | None = None) -> Rows:
        if state is not None:  # the last machine's state tables have the new nodes' rows too
            return self._base.read(nodes, state)
        nodes, index = distinct(nodes)
        is_new = nodes >= self._base.size
        stored = self._base.read(torch.where(is_new, 0, nodes))
        features, degrees = stored.values(0), stored.values(1).masked_fill_(is_new, 0)
        features[is_new] = self._features[nodes[is_new] - self._base.size]
        return Rows(
            (features, degrees + self._gained.degrees[self._gained_rows(nodes)]), index, gathered=True
        )
