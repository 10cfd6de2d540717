"""Edges and nodes laid over a graph: those that updates added, and then those of one request.

A node's neighbours are its span in the graph below, followed by its span in the overlay.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from dist_gnn.files.arrays import Arrays
from dist_gnn.kernels.records import Tensors, TypedRows
from dist_gnn.kernels.sampling.added_edges import TYPE_BITS, added_spans, mixed_draw
from dist_gnn.kernels.sampling.neighbours import COUNT, Draw
from dist_gnn.kernels.sampling.relabel import distinct
from dist_gnn.kernels.segments import ends_until, offsets, owners, spans
from dist_gnn.loader.features.history import History
from dist_gnn.loader.graph import Graph
from dist_gnn.loader.shard.local import shared
from dist_gnn.loader.shard.spec import ShardSpec
from dist_gnn.loader.sources import EdgeSource, Neighbours, NodeRows, NodeTable, RowSource
from dist_gnn.store.sorted_arrays import NONE, running_sums
from dist_gnn.tables.schema.definition import FOREVER

NO_SPAN = 2**62


@dataclass(frozen=True)
class AddedEdges(Tensors):
    """Directed edges as compressed rows. Only the spans that have an edge have a row."""

    new_types: Tensor  # the type of each node that the graph below lacks
    # Each row's span, as node << TYPE_BITS | edge type, ascending. The last row is empty, and stands for all
    # unlisted spans.
    spans: Tensor
    indptr: Tensor
    sources: Tensor
    weights: Tensor | None = None
    weight_sums: Tensor | None = None  # float64: a 0, and then each span's weight up to each edge
    features: Tensor | None = None
    times: Tensor | None = None  # the time from which each edge exists; each span is sorted by it
    # Only if some link has ended:
    until: Tensor | None = None  # the time at which each edge ends
    ended_before: Tensor | None = None  # the number of edges before each place that ever end

    def ends(self) -> tuple[Tensor, Tensor]:
        """Each edge's destination and edge type."""
        numbers = self.spans.repeat_interleave(self.indptr.diff())
        return numbers >> TYPE_BITS, numbers & (1 << TYPE_BITS) - 1


def added_arrays(spec: ShardSpec, edges: Sequence[tuple[int, pa.RecordBatch]], hashes: Any) -> Arrays:
    """The arrays of `AddedEdges`, from each edge type's rows in stored form.

    `hashes` has the hash of each node's key, if the graph has time.
    """
    manifest = spec.stored.manifest

    def column(name: str, dtype: type, default: float = 1) -> np.ndarray:
        chunks: Iterable[np.ndarray] = (
            rows[name].to_numpy() if name in rows.schema.names else np.full(len(rows), default, dtype)
            for _, rows in edges
        )
        return np.concatenate([np.empty(0, dtype), *chunks])

    numbers = np.concatenate(
        [NONE, *(rows["dst"].to_numpy() << TYPE_BITS | edge_type for edge_type, rows in edges)]
    )
    columns = {"sources": column("src", np.int64).astype(np.int32)}
    if manifest.weighted:
        columns["weights"] = column("weight", np.float32)
    if spec.edge_width:
        features = (
            spec.edge_features(manifest.edge_types[edge_type].relation, rows) for edge_type, rows in edges
        )
        columns["features"] = np.concatenate([np.empty((0, spec.edge_width), np.float32), *features])
    keys = [columns["sources"], numbers]
    if manifest.time:  # in the order that a shard has
        columns["times"] = column("since", np.float64)
        keys = [hashes[columns["sources"]], columns["times"], numbers]
        if (until := column("until", np.float64, FOREVER)).min(initial=FOREVER) < FOREVER:
            columns["until"] = until
    is_sorted = not manifest.time and (np.diff(numbers) >= 0).all() and len(edges) == 1
    order = slice(None) if is_sorted else np.lexsort(keys)
    columns = {name: values[order] for name, values in columns.items()}
    if "until" in columns:
        columns["ended_before"] = np.append(0, (columns["until"] < FOREVER).cumsum())
    if manifest.weighted:
        columns["weight_sums"] = np.append(0, running_sums(numbers[order], columns["weights"]))
    numbers = np.append(numbers[order], NO_SPAN)
    firsts = np.flatnonzero(numbers != np.append(-1, numbers[:-1]))
    return columns | {"spans": numbers[firsts], "indptr": np.append(firsts, firsts[-1])}


@dataclass(frozen=True)
class _Alive:
    """Spans of added edges, without the links that have ended.

    A span with such links is listed anew in `listed`, and is numbered as if that list followed the edges.
    """

    starts: Tensor
    stops: Tensor
    ended: Tensor | int = 0  # how many edges each span has lost. A link's weight is 1
    listed: Tensor | None = None
    first_listed: int = 0

    @classmethod
    def among(cls, added: AddedEdges, starts: Tensor, stops: Tensor, at: Tensor | None) -> "_Alive":
        if added.until is None or added.ended_before is None:
            return cls(starts, stops)
        may_end = added.ended_before[stops] > added.ended_before[starts]
        counts = (stops - starts) * may_end
        places = spans(starts, counts)
        rows = owners(offsets(counts), len(places))
        is_alive = added.until[places] == FOREVER if at is None else added.until[places] > at[rows]
        alive = torch.bincount(rows[is_alive], minlength=len(starts))
        bounds = offsets(alive) + len(added.sources)
        starts, stops = torch.where(may_end, bounds[:-1], starts), torch.where(may_end, bounds[1:], stops)
        return cls(starts, stops, counts - alive, places[is_alive], len(added.sources))

    def true_places(self, places: Tensor) -> Tensor:
        if self.listed is None:
            return places
        is_listed = places >= self.first_listed
        return places.masked_scatter(is_listed, self.listed[places[is_listed] - self.first_listed])


class OverlayEdges:
    """An `EdgeSource` that has the edges of another, and the added ones."""

    def __init__(self, below: EdgeSource, added: AddedEdges, hashes: Any = None) -> None:
        """`hashes` has the hash of each node's key, if the graph has time."""
        self.size = below.size + len(added.new_types)
        self.device = below.device
        self.metagraph = below.metagraph
        self._below = below
        self._added = added
        self._hashes = hashes

    @property
    def largest_span(self) -> int:
        return self._below.largest_span + self._added.sources.shape[0]

    def types(self, nodes: Tensor) -> Tensor:
        first = self._below.size
        types = self._below.types(nodes.clamp(max=first - 1))
        if first == self.size:
            return types
        return torch.where(
            nodes < first, types, self._added.new_types.index_select(0, (nodes - first).clamp_(min=0))
        )

    def neighbours(
        self, nodes: Tensor, draw: Draw, edge_types: Tensor | None, until: Tensor | None = None
    ) -> Neighbours:
        added = self._added
        below = self._below.neighbours(nodes, draw, edge_types, until)
        starts, stops = added_spans(added.spans, added.indptr, nodes, edge_types)
        if until is not None and added.times is not None:
            stops = ends_until(added.times, starts, stops, until)
        alive = _Alive.among(added, starts, stops, until)
        mixed = mixed_draw(
            below.counts, below.totals, alive.starts, alive.stops, nodes, self._below.size, draw
        )
        places = alive.true_places(mixed.added)

        def merged(old: Tensor | None, new: Tensor | None) -> Any:
            if old is None or new is None:
                return None
            return torch.cat([old, new.index_select(0, places)]).index_select(0, mixed.order)

        if added.weight_sums is None:
            degrees = mixed.totals.float()
        else:
            degrees = below.degrees + (added.weight_sums[stops] * (stops > starts) - alive.ended).float()
        neighbours = Neighbours(
            mixed.counts,
            mixed.totals,
            degrees,
            merged(below.sources, added.sources),
            merged(below.weights, added.weights),
            merged(below.features, added.features),
            times=merged(below.times, added.times),
        )
        if draw.latest and draw.fanout:
            return self._latest(neighbours, draw, mixed.counts > below.counts)
        return neighbours

    def _latest(self, neighbours: Neighbours, draw: Draw, are_mixed: Tensor) -> Neighbours:
        """The latest edges of each span. Only the spans that `are_mixed` need sorting.

        Edges with the same time are ordered by their sources' hashes, as in a shard.
        """
        assert neighbours.times is not None
        indptr = offsets(neighbours.counts)
        order = torch.arange(len(neighbours.sources), device=self.device)
        rows = owners(indptr, len(order))
        edges = are_mixed[rows].nonzero()[:, 0]
        sources, times, span_rows = (
            values[edges].cpu().numpy() for values in (neighbours.sources, neighbours.times, rows)
        )
        order[edges] = edges[shared(np.lexsort([self._hashes[sources], times, span_rows])).to(self.device)]
        counts = draw.counts(neighbours.totals)
        return neighbours.keeping(order[spans(indptr[1:] - counts, counts)], counts)

    def degrees(self, nodes: Tensor) -> Tensor:
        return self.neighbours(nodes, COUNT, None).degrees


@dataclass(frozen=True)
class _NewRows:
    """A `RowSource` that has the stored rows and a request's new rows."""

    below: RowSource
    first_new: int
    new: TypedRows

    def read(self, table: NodeTable, nodes: Tensor) -> NodeRows:
        if table.is_temporary:  # a machine has written the new nodes' rows too
            return self.below.read(table, nodes)
        distinct_nodes, index = distinct(nodes)
        numbers = distinct_nodes.numpy()
        is_new = numbers >= self.first_new
        stored_rows = self.below.read(table, shared(numbers[~is_new])).values()
        new_table = self.new.tables[table.node_type or 0].numpy()
        new_rows = new_table[self.new.index.numpy()[numbers[is_new] - self.first_new]]
        places = np.where(is_new, len(stored_rows) + is_new.cumsum(), (~is_new).cumsum()).astype(np.int32) - 1
        return NodeRows(torch.cat([stored_rows, shared(new_rows)]), shared(places[index.numpy()]))


@dataclass(frozen=True)
class Additions:
    """A request's new nodes and edges, and its changes to stored ones. They are on the host."""

    rows: TypedRows
    keys: Sequence[tuple[pa.Array, np.ndarray]]  # by node type: the new keys as text, and their nodes
    edges: AddedEdges
    times: np.ndarray  # each new node's time
    hashes: np.ndarray  # the hash of each new node's key
    known_at: Sequence[Sequence[np.ndarray]]  # by node type and `known_at` column: the new nodes' times
    revisions: Mapping[int, pa.RecordBatch]  # by node type: later rows for the same ids
    for_inputs: Sequence[Any]  # for each of the model's inputs: what its `read_new_rows` returned
    # With time: a history without revisions for each revised type, in case the graph has none for it.
    blank_histories: Mapping[int, History] = field(default_factory=dict)
    # Without time: the changed nodes and their rows, by node type; and the pairs that go, by edge type.
    changed: Mapping[int, tuple[np.ndarray, Tensor]] = field(default_factory=dict)
    hidden: Mapping[int, np.ndarray] = field(default_factory=dict)

    def over(self, graph: Graph) -> Graph:
        """The graph with these nodes and edges laid over it."""
        clock = graph.clock and graph.clock.with_new_nodes(
            self.times, self.hashes, self.edges.until is not None
        )
        edges, rows = graph.edges, graph.rows
        if self.hidden or self.changed:
            from dist_gnn.loader.what_if import ChangedRows, without_edges

            edges, rows = without_edges(edges, self.hidden), ChangedRows(rows, self.changed)
        histories = [history or self.blank_histories.get(of) for of, history in enumerate(graph.histories)]
        extras = zip(graph.extras, self.for_inputs, strict=True)
        return Graph(
            OverlayEdges(edges, self.edges, clock and clock.hashes),
            _NewRows(rows, graph.size, self.rows),
            graph.formats,
            extras=[extra.with_new_rows(new_rows) for extra, new_rows in extras],
            clock=clock,
            histories=[
                history and history.with_new_rows(self.known_at[node_type], self.revisions.get(node_type))
                for node_type, history in enumerate(histories)
            ],
        )
