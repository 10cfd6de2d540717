"""A graph with new nodes, for one call."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dist_gnn.graph.interface import Graph, Neighbours, NodeTable, Rows
from dist_gnn.kernels.hashing import scramble
from dist_gnn.kernels.relabel import distinct
from dist_gnn.kernels.sample import Draw, spread_over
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
        self.size = base.size + len(additions.features)
        self.device = base.device
        self._base = base
        self._features = additions.features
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

    def _gained_rows(self, nodes: Tensor) -> Tensor:
        rows = torch.searchsorted(self._touched, nodes)
        return torch.where(self._touched[rows] == nodes, rows, len(self._touched) - 1)

    def neighbours(self, nodes: Tensor, draw: Draw) -> Neighbours:
        changed = (nodes >= self._base.size) | (self._gained_rows(nodes) < len(self._touched) - 1)
        pieces = [self._base.neighbours(nodes[~changed], draw), self._with_gains(nodes[changed], draw)]
        return Neighbours.join(pieces).take(changed.byte().argsort(stable=True).argsort())

    def _with_gains(self, nodes: Tensor, draw: Draw) -> Neighbours:
        """Each node's stored edges and then its new ones. Each kind gets its share of the fanout."""
        is_stored = nodes < self._base.size
        both = Neighbours.join([self._base.neighbours(nodes[is_stored], draw), self._gained])
        first_gained = int(is_stored.sum())
        empty_row = len(both.counts) - 1
        old_rows = torch.where(is_stored, is_stored.cumsum(0) - 1, empty_row)
        rows = torch.stack([old_rows, first_gained + self._gained_rows(nodes)], 1)
        totals = both.totals[rows].sum(1)
        counts = draw.counts(totals)
        # A new node's number depends on the rows before it, so it stays out of the draw.
        random = scramble(torch.where(is_stored, nodes, -1).long() - (draw.seed << 31) - 1)
        whole = totals.clamp(min=1)
        gained = (counts * both.totals[rows[:, 1]] + random % whole) // whole
        edges = spread_over(
            offsets(both.counts)[rows.view(-1)],
            both.counts[rows.view(-1)],
            torch.stack([counts - gained, gained], 1).view(-1),
            scramble(random).repeat_interleave(2),
        )
        drawn = both.keeping(edges, counts.int())
        return replace(drawn, totals=totals.int(), degrees=both.degrees[rows].sum(1))

    def degrees(self, nodes: Tensor) -> Tensor:
        is_new = nodes >= self._base.size
        stored = self._base.degrees(torch.where(is_new, 0, nodes)).masked_fill_(is_new, 0)
        return stored + self._gained.degrees[self._gained_rows(nodes)]

    def read(self, table: NodeTable, nodes: Tensor) -> Rows:
        if table.is_temporary:  # a machine has written the new nodes' rows too
            return self._base.read(table, nodes)
        nodes, index = distinct(nodes)
        is_new = nodes >= self._base.size
        features = self._base.read(table, torch.where(is_new, 0, nodes)).values()
        features[is_new] = self._features[nodes[is_new] - self._base.size]
        return Rows(features, index)
