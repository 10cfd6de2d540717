"""A graph with new nodes, for one call."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from dist_gnn.graph.clock import ByNode
from dist_gnn.graph.interface import EdgeSource, Neighbours, NodeTable, Rows, RowSource
from dist_gnn.graph.whole import Graph
from dist_gnn.kernels.hashing import scramble
from dist_gnn.kernels.relabel import distinct
from dist_gnn.kernels.sample import Draw, spread_over
from dist_gnn.kernels.segments import offsets, owners, spans
from dist_gnn.kernels.typed import TypedRows


@dataclass(frozen=True)
class NewTimes:
    nodes: ByNode
    edges: Tensor  # since when each exists; a span's edges are sorted by this, and then by `hashes`
    hashes: ByNode  # of the keys


@dataclass(frozen=True)
class Additions:
    """New nodes, numbered on from the stored ones, and distinct directed edges, sorted by span."""

    nodes: TypedRows
    keys: Sequence[tuple[pa.Array, np.ndarray]]  # of each type: its new keys as text, and their nodes
    spans: Tensor  # of each edge: see `span_numbers`
    sources: Tensor
    weights: Tensor | None
    edge_features: Tensor | None
    times: NewTimes | None = None

    def on(self, graph: Graph) -> Graph:
        """For a graph on the host."""
        return Graph(
            _ExtendedEdges(graph.edges, self),
            _ExtendedRows(graph.rows, graph.size, self.nodes),
            extras=graph.extras and graph.extras.with_new_nodes(self.keys),
            clock=replace(graph.clock, node_times=self.times.nodes) if graph.clock and self.times else None,
        )


def span_numbers(nodes: Tensor, edge_types: Tensor | int | None) -> Tensor:
    return nodes.long() << 16 | (0 if edge_types is None else edge_types)


def _some(chosen: Tensor, *columns: Tensor | None) -> list[Tensor | None]:
    return [None if values is None else values[chosen] for values in columns]


def _until(found: Neighbours, until: Tensor) -> Neighbours:
    """From all edges of some spans."""
    assert found.times is not None
    rows = owners(offsets(found.counts), len(found.sources))
    kept = (found.times <= until[rows]).nonzero()[:, 0]
    past = found.keeping(kept, torch.bincount(rows[kept], minlength=len(until)).int())
    degrees = torch.bincount(rows[kept], past.weights, len(until)).float()
    return replace(past, totals=past.counts, degrees=degrees)


class _ExtendedEdges:
    def __init__(self, base: EdgeSource, additions: Additions) -> None:
        self.size = base.size + len(additions.nodes)
        self.device = base.device
        self.metagraph = base.metagraph
        self._base = base
        self._types = additions.nodes.types
        touched, rows, counts = additions.spans.unique_consecutive(return_inverse=True, return_counts=True)
        # A last row without edges stands for every span that gained none.
        self._touched = torch.cat([touched, span_numbers(torch.tensor([self.size]), None)])
        counts = torch.cat([counts, counts.new_zeros(1)]).int()
        degrees = torch.bincount(rows, additions.weights, len(counts)).float()
        self._gained = Neighbours(
            counts,
            counts,
            degrees,
            additions.sources,
            additions.weights,
            additions.edge_features,
            times=additions.times.edges if additions.times else None,
        )
        self._hashes = additions.times.hashes if additions.times else None

    def types(self, nodes: Tensor) -> Tensor:
        is_new = nodes >= self._base.size
        types = self._base.types(torch.where(is_new, 0, nodes))
        types[is_new] = self._types[nodes[is_new] - self._base.size]
        return types

    def _gained_rows(self, nodes: Tensor, edge_types: Tensor | None) -> Tensor:
        numbers = span_numbers(nodes, edge_types)
        rows = torch.searchsorted(self._touched, numbers)
        return torch.where(self._touched[rows] == numbers, rows, len(self._touched) - 1)

    def neighbours(
        self, nodes: Tensor, draw: Draw, edge_types: Tensor | None, until: Tensor | None = None
    ) -> Neighbours:
        changed = (nodes >= self._base.size) | (self._gained_rows(nodes, edge_types) < len(self._touched) - 1)
        pieces = [
            self._base.neighbours(nodes[~changed], draw, *_some(~changed, edge_types, until)),
            self._with_gains(nodes[changed], draw, *_some(changed, edge_types, until)),
        ]
        return Neighbours.join(pieces).take(changed.byte().argsort(stable=True).argsort())

    def _with_gains(
        self, nodes: Tensor, draw: Draw, edge_types: Tensor | None, until: Tensor | None
    ) -> Neighbours:
        """Each span's stored edges and then its new ones. Each kind gets its share of the fanout."""
        is_stored = nodes < self._base.size
        stored = self._base.neighbours(nodes[is_stored], draw, *_some(is_stored, edge_types, until))
        new = self._gained.take(torch.cat([self._gained_rows(nodes, edge_types), torch.tensor([-1])]))
        both = Neighbours.join(
            [stored, new if until is None else _until(new, torch.cat([until, until.new_zeros(1)]))]
        )
        empty_row = len(both.counts) - 1
        old_rows = torch.where(is_stored, is_stored.cumsum(0) - 1, empty_row)
        rows = torch.stack([old_rows, len(stored.counts) + torch.arange(len(nodes))], 1)
        totals = both.totals[rows].sum(1)
        counts = draw.counts(totals)
        starts = offsets(both.counts)[rows.view(-1)]
        if draw.latest:
            edges = self._latest(
                both, spans(starts, both.counts[rows.view(-1)]), both.counts[rows].sum(1), counts
            )
        else:
            # A new node's number depends on the rows before it, so it stays out of the draw.
            random = scramble(torch.where(is_stored, nodes, -1).long() - (draw.seed << 31) - 1)
            whole = totals.clamp(min=1)
            gained = (counts * both.totals[rows[:, 1]] + random % whole) // whole
            shares = torch.stack([counts - gained, gained], 1).view(-1)
            edges = spread_over(
                starts, both.counts[rows.view(-1)], shares, scramble(random).repeat_interleave(2)
            )
        drawn = both.keeping(edges, counts.int())
        return replace(drawn, totals=totals.int(), degrees=both.degrees[rows].sum(1))

    def _latest(self, found: Neighbours, edges: Tensor, sizes: Tensor, counts: Tensor) -> Tensor:
        """The last `counts` of each run of `sizes` edges, in the order that a shard would give them."""
        assert self._hashes is not None and found.times is not None
        indptr = offsets(sizes)
        keys = self._hashes[found.sources[edges].numpy()], found.times[edges], owners(indptr, len(edges))
        return edges[np.lexsort(keys)][spans(indptr[1:] - counts, counts)]

    def degrees(self, nodes: Tensor) -> Tensor:
        is_new = nodes >= self._base.size
        stored = self._base.degrees(torch.where(is_new, 0, nodes)).masked_fill_(is_new, 0)
        return stored + self._gained.degrees[self._gained_rows(nodes, None)]


@dataclass(frozen=True)
class _ExtendedRows:
    base: RowSource
    stored_nodes: int
    new: TypedRows

    def read(self, table: NodeTable, nodes: Tensor) -> Rows:
        if table.is_temporary:  # a machine has written the new nodes' rows too
            return self.base.read(table, nodes)
        nodes, index = distinct(nodes)
        is_new = nodes >= self.stored_nodes
        stored = self.base.read(table, nodes[~is_new]).values()
        new = self.new.tables[table.node_type or 0][self.new.index[nodes[is_new] - self.stored_nodes]]
        places = is_new.byte().argsort(stable=True).argsort().int()
        return Rows(torch.cat([stored, new]), places[index])
