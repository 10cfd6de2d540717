"""Edges and nodes laid over a graph: those that updates added, and then those of one request.

A node's neighbours are its span in the graph below, followed by its span in the overlay.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from dist_gnn.files.scratch import Arrays
from dist_gnn.kernels.records import Tensors, TypedRows
from dist_gnn.kernels.sampling.added_edges import TYPE_BITS, added_spans, mixed_draw
from dist_gnn.kernels.sampling.neighbours import COUNT, Draw
from dist_gnn.kernels.sampling.relabel import distinct
from dist_gnn.kernels.segments import ends_until, offsets, owners, spans
from dist_gnn.loader.graph import Graph
from dist_gnn.loader.inputs.windows.sums import PrefixSums
from dist_gnn.loader.shard.local import shared
from dist_gnn.loader.shard.spec import ShardSpec
from dist_gnn.loader.sources import EdgeSource, Neighbours, NodeRows, NodeTable, RowSource
from dist_gnn.store.sorted_arrays import NONE, running_sums

_NO_SPAN = 2**62


@dataclass(frozen=True)
class AddedEdges(Tensors):
    """Directed edges as compressed rows. Only the spans that have an edge have a row."""

    new_types: Tensor  # of the nodes that the graph below lacks
    spans: Tensor  # ascending; a last one stands for all others, and has no edges
    indptr: Tensor
    sources: Tensor
    weights: Tensor | None = None
    weight_sums: Tensor | None = None  # float64: a 0, and then each span's weight up to each edge
    features: Tensor | None = None
    times: Tensor | None = None  # since when each exists; they sort each span

    def ends(self) -> tuple[Tensor, Tensor]:
        """Each edge's destination and edge type."""
        numbers = self.spans.repeat_interleave(self.indptr.diff())
        return numbers >> TYPE_BITS, numbers & (1 << TYPE_BITS) - 1


def added_arrays(spec: ShardSpec, edges: Sequence[tuple[int, pa.RecordBatch]], hashes: Any) -> Arrays:
    """The arrays of `AddedEdges`, from each edge type's rows in stored form. `hashes` has each node's."""
    manifest = spec.stored.manifest

    def column(name: str, dtype: type) -> np.ndarray:
        pieces: Iterable[np.ndarray] = (
            rows[name].to_numpy() if name in rows.schema.names else np.ones(len(rows), dtype)
            for _, rows in edges
        )
        return np.concatenate([np.empty(0, dtype), *pieces])

    numbers = np.concatenate([NONE, *(rows["dst"].to_numpy() << TYPE_BITS | of for of, rows in edges)])
    columns = {"sources": column("src", np.int64).astype(np.int32)}
    if manifest.weighted:
        columns["weights"] = column("weight", np.float32)
    if spec.edge_width:
        features = (spec.edge_features(manifest.edge_types[of].relation, rows) for of, rows in edges)
        columns["features"] = np.concatenate([np.empty((0, spec.edge_width), np.float32), *features])
    keys = [columns["sources"], numbers]
    if manifest.time:  # in the order that a shard has
        columns["times"] = column("since", np.float64)
        keys = [hashes[columns["sources"]], columns["times"], numbers]
    is_sorted = not manifest.time and (np.diff(numbers) >= 0).all() and len(edges) == 1
    order = slice(None) if is_sorted else np.lexsort(keys)
    columns = {name: values[order] for name, values in columns.items()}
    if manifest.weighted:
        columns["weight_sums"] = np.append(0, running_sums(numbers[order], columns["weights"]))
    numbers = np.append(numbers[order], _NO_SPAN)
    firsts = np.flatnonzero(numbers != np.append(-1, numbers[:-1]))
    return columns | {"spans": numbers[firsts], "indptr": np.append(firsts, firsts[-1])}


class OverlayEdges:
    def __init__(self, below: EdgeSource, added: AddedEdges, hashes: Any = None) -> None:
        """`hashes` has each node's, if the graph has time."""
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
        mixed = mixed_draw(below.counts, below.totals, starts, stops, nodes, self._below.size, draw)

        def both(old: Tensor | None, new: Tensor | None) -> Any:
            if old is None or new is None:
                return None
            return torch.cat([old, new.index_select(0, mixed.added)]).index_select(0, mixed.order)

        sums = added.weight_sums
        found = Neighbours(
            mixed.counts,
            mixed.totals,
            mixed.totals.float()
            if sums is None
            else below.degrees + (sums[stops] * (stops > starts)).float(),
            both(below.sources, added.sources),
            both(below.weights, added.weights),
            both(below.features, added.features),
            times=both(below.times, added.times),
        )
        return (
            self._latest(found, draw, mixed.counts > below.counts) if draw.latest and draw.fanout else found
        )

    def _latest(self, found: Neighbours, draw: Draw, are_mixed: Tensor) -> Neighbours:
        """Each span's latest edges. Ties follow the sources' hashes, as in a shard."""
        assert found.times is not None
        indptr = offsets(found.counts)
        order = torch.arange(len(found.sources), device=self.device)
        rows = owners(indptr, len(order))
        edges = are_mixed[rows].nonzero()[:, 0]
        sources, times, own = (each[edges].cpu().numpy() for each in (found.sources, found.times, rows))
        order[edges] = edges[shared(np.lexsort([self._hashes[sources], times, own])).to(self.device)]
        counts = draw.counts(found.totals)
        return found.keeping(order[spans(indptr[1:] - counts, counts)], counts)

    def degrees(self, nodes: Tensor) -> Tensor:
        return self.neighbours(nodes, COUNT, None).degrees


@dataclass(frozen=True)
class _NewRows:
    """A request's rows, beside the stored ones."""

    below: RowSource
    first_new: int
    new: TypedRows

    def read(self, table: NodeTable, nodes: Tensor) -> NodeRows:
        if table.is_temporary:  # a machine has written the new nodes' rows too
            return self.below.read(table, nodes)
        nodes, index = distinct(nodes)
        own = nodes.numpy()
        is_new = own >= self.first_new
        stored = self.below.read(table, shared(own[~is_new])).values()
        new = self.new.tables[table.node_type or 0].numpy()[
            self.new.index.numpy()[own[is_new] - self.first_new]
        ]
        places = np.where(is_new, len(stored) + is_new.cumsum(), (~is_new).cumsum()).astype(np.int32) - 1
        return NodeRows(torch.cat([stored, shared(new)]), shared(places[index.numpy()]))


@dataclass(frozen=True)
class Additions:
    """A request's new nodes and edges. They are on the host."""

    rows: TypedRows
    keys: Sequence[tuple[pa.Array, np.ndarray]]  # of each type: its new keys as text, and their nodes
    edges: AddedEdges
    times: np.ndarray  # of the new nodes, as are the hashes
    hashes: np.ndarray
    known_at_columns: Sequence[
        Sequence[np.ndarray]
    ]  # of each type: the new nodes' times in each of its guards
    versions: Mapping[int, pa.RecordBatch]  # later ones, by type
    ledgers: Sequence[PrefixSums | None]  # for each of the model's windows

    def over(self, graph: Graph) -> Graph:
        clock = graph.clock and graph.clock.with_new_nodes(self.times, self.hashes)
        return Graph(
            OverlayEdges(graph.edges, self.edges, clock and clock.hashes),
            _NewRows(graph.rows, graph.size, self.rows),
            graph.formats,
            extras=graph.extras and graph.extras.with_new_nodes(self.keys),
            clock=clock,
            windows=graph.windows and graph.windows.with_new_edges(self.ledgers),
            histories=[
                each and each.with_new_rows(self.known_at_columns[of], self.versions.get(of))
                for of, each in enumerate(graph.histories)
            ],
        )
