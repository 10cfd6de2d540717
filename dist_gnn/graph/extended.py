"""A graph with new nodes, for one call."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from dist_gnn.graph.clock import ByNode
from dist_gnn.graph.graph import Graph
from dist_gnn.graph.interface import EdgeSource, Neighbours, NodeTable, Rows, RowSource
from dist_gnn.graph.local import shared
from dist_gnn.kernels.hashing import scramble
from dist_gnn.kernels.records import TypedRows
from dist_gnn.kernels.relabel import distinct
from dist_gnn.kernels.sample import COUNT, Draw, spread_over
from dist_gnn.store.sorted_arrays import ranges


@dataclass(frozen=True)
class NewTimes:
    nodes: ByNode
    edges: np.ndarray  # since when each exists
    hashes: ByNode  # of the keys


@dataclass(frozen=True)
class Additions:
    """New nodes, numbered on from the stored ones, and distinct directed edges, sorted by span."""

    nodes: TypedRows
    keys: Sequence[tuple[pa.Array, np.ndarray]]  # of each type: its new keys as text, and their nodes
    spans: np.ndarray  # of each edge: see `span_numbers`
    sources: np.ndarray
    weights: np.ndarray | None
    edge_features: np.ndarray | None
    times: NewTimes | None = None

    def on(self, graph: Graph) -> Graph:
        """For a graph on the host."""
        return Graph(
            _ExtendedEdges(graph.edges, self),
            _ExtendedRows(graph.rows, graph.size, self.nodes),
            extras=graph.extras and graph.extras.with_new_nodes(self.keys),
            clock=replace(graph.clock, node_times=self.times.nodes) if graph.clock and self.times else None,
        )


def span_numbers(nodes: np.ndarray, edge_types: np.ndarray | int | None) -> np.ndarray:
    return nodes.astype(np.int64) << 16 | (0 if edge_types is None else edge_types)


class _ExtendedEdges:
    """It works in NumPy, which is several times quicker than torch on a request's few nodes."""

    def __init__(self, base: EdgeSource, additions: Additions) -> None:
        self.size = base.size + len(additions.nodes)
        self.device = base.device
        self.metagraph = base.metagraph
        self._base = base
        self._new = additions

    def types(self, nodes: Tensor) -> Tensor:
        is_new = nodes >= self._base.size
        types = self._base.types(torch.where(is_new, 0, nodes))
        types[is_new] = self._new.nodes.types[nodes[is_new] - self._base.size]
        return types

    def _gained(
        self, nodes: np.ndarray, edge_types: Tensor | None, until: Tensor | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The new edges of these spans, and the place of each one's span among them."""
        numbers = span_numbers(nodes, None if edge_types is None else edge_types.numpy())
        starts = self._new.spans.searchsorted(numbers)
        counts = self._new.spans.searchsorted(numbers, "right") - starts
        edges = ranges(starts, counts)
        rows = np.arange(len(nodes)).repeat(counts)
        if until is None or self._new.times is None:
            return edges, rows
        is_past = self._new.times.edges[edges] <= until.numpy()[rows]
        return edges[is_past], rows[is_past]

    def neighbours(
        self, nodes: Tensor, draw: Draw, edge_types: Tensor | None, until: Tensor | None = None
    ) -> Neighbours:
        """Each span's stored edges, and then its new ones."""
        new = self._new
        own = nodes.numpy()
        is_stored = own < self._base.size
        asked = (None if each is None else shared(each.numpy()[is_stored]) for each in (edge_types, until))
        stored = self._base.neighbours(shared(own[is_stored]), draw, *asked)
        gained, gained_rows = self._gained(own, edge_types, until)
        sizes = np.zeros((len(own), 2), np.int64)  # of the two kinds of edge at hand
        sizes[is_stored, 0] = stored.counts.numpy()
        sizes[:, 1] = np.bincount(gained_rows, minlength=len(own))
        totals = sizes[:, 1].astype(np.int32)
        totals[is_stored] += stored.totals.numpy()
        weights = None if new.weights is None else new.weights[gained]
        degrees = np.bincount(gained_rows, weights, len(own)).astype(np.float32)
        degrees[is_stored] += stored.degrees.numpy()
        counts = totals if draw.fanout < 0 else np.minimum(totals, draw.fanout)
        if draw.fanout == 0:
            return replace(stored, counts=shared(counts), totals=shared(totals), degrees=shared(degrees))

        def both(old: Tensor | None, values: np.ndarray | None) -> np.ndarray | None:
            if old is None and values is None:
                return None
            first = np.ones(len(stored.sources), np.float32) if old is None else old.numpy()
            second = np.ones(len(gained), np.float32) if values is None else values[gained]
            return np.concatenate([first, second])

        sources = np.concatenate([stored.sources.numpy(), new.sources[gained]])
        times = None if until is None or new.times is None else both(stored.times, new.times.edges)
        starts = sizes.cumsum(0) - sizes + [0, len(stored.sources)]
        if draw.latest:  # in the order that a shard would give them
            assert new.times is not None and times is not None
            rows = np.concatenate([np.arange(len(own)).repeat(sizes[:, 0]), gained_rows])
            order = np.lexsort([new.times.hashes[sources], times, rows])
            edges = order[ranges(sizes.sum(1).cumsum() - counts, counts)]
        elif counts.sum() < len(sources):
            # Each kind gets its share. A new node's number depends on the rows before it, so it stays out.
            random = scramble(np.where(is_stored, own, -1).astype(np.int64) - (draw.seed << 31) - 1)
            whole = np.maximum(totals, 1)
            share = (counts * sizes[:, 1] + random % whole) // whole
            shares = np.stack([counts - share, share], 1)
            columns = starts, sizes, shares, scramble(random).repeat(2)
            edges = spread_over(*(shared(each.reshape(-1)) for each in columns)).numpy()
        else:
            edges = ranges(starts.reshape(-1), sizes.reshape(-1))
        drawn = [
            None if values is None else shared(values[edges])
            for values in (both(stored.weights, new.weights), both(stored.features, new.edge_features), times)
        ]
        of_spans = shared(counts), shared(totals), shared(degrees)
        return Neighbours(*of_spans, shared(sources[edges]), drawn[0], drawn[1], times=drawn[2])

    def degrees(self, nodes: Tensor) -> Tensor:
        return self.neighbours(nodes, COUNT, None).degrees


@dataclass(frozen=True)
class _ExtendedRows:
    base: RowSource
    stored_nodes: int
    new: TypedRows

    def read(self, table: NodeTable, nodes: Tensor) -> Rows:
        if table.is_temporary:  # a machine has written the new nodes' rows too
            return self.base.read(table, nodes)
        nodes, index = distinct(nodes)
        own = nodes.numpy()
        is_new = own >= self.stored_nodes
        stored = self.base.read(table, shared(own[~is_new])).values()
        rows = self.new.index.numpy()[own[is_new] - self.stored_nodes]
        new = self.new.tables[table.node_type or 0].numpy()[rows]
        places = np.where(is_new, len(stored) + is_new.cumsum(), (~is_new).cumsum()).astype(np.int32) - 1
        return Rows(torch.cat([stored, shared(new)]), shared(places[index.numpy()]))
