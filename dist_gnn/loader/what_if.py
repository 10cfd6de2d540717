"""What a request changes in the stored graph, beyond adding to it: some rows, and edges that it hides."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from dist_gnn.kernels.sampling.added_edges import TYPE_BITS
from dist_gnn.kernels.sampling.neighbours import ALL, COUNT, Draw
from dist_gnn.kernels.sampling.relabel import distinct
from dist_gnn.kernels.segments import offsets
from dist_gnn.loader.overlay import NO_SPAN, AddedEdges, OverlayEdges
from dist_gnn.loader.shard.local import shared
from dist_gnn.loader.sources import EdgeSource, Neighbours, NodeRows, NodeTable, RowSource
from dist_gnn.store.sorted_arrays import among, running_sums


@dataclass(frozen=True)
class ChangedRows:
    """A `RowSource` in which some stored nodes have other rows."""

    below: RowSource
    changed: Mapping[int, tuple[np.ndarray, Tensor]]  # by node type: sorted nodes, and their encoded rows

    def read(self, table: NodeTable, nodes: Tensor) -> NodeRows:
        if table.is_temporary or (node_type := table.node_type or 0) not in self.changed:
            return self.below.read(table, nodes)
        changed_nodes, changed_rows = self.changed[node_type]
        distinct_nodes, index = distinct(nodes)
        is_changed, places = among(distinct_nodes.numpy(), changed_nodes)
        rows = self.below.read(table, distinct_nodes).values()
        rows[shared(is_changed)] = changed_rows[shared(places[is_changed])]
        return NodeRows(rows, index)


class _Emptied:
    """An `EdgeSource` in which some spans have no edges. They are numbered as in `AddedEdges.spans`."""

    def __init__(self, below: EdgeSource, spans: Tensor) -> None:
        self.size, self.device, self.metagraph = below.size, below.device, below.metagraph
        self.largest_span, self.types = below.largest_span, below.types
        self._below = below
        self._spans = spans

    def neighbours(
        self, nodes: Tensor, draw: Draw, edge_types: Tensor | None, until: Tensor | None = None
    ) -> Neighbours:
        found = self._below.neighbours(nodes, draw, edge_types, until)
        spans = nodes.long() << TYPE_BITS | (0 if edge_types is None else edge_types)
        stays = ~torch.isin(spans, self._spans)
        kept = found.keeping(stays.repeat_interleave(found.counts).nonzero()[:, 0], found.counts * stays)
        return replace(kept, totals=found.totals * stays, degrees=found.degrees * stays)

    def degrees(self, nodes: Tensor) -> Tensor:
        return self.neighbours(nodes, COUNT, None).degrees


def _all_edges(
    edges: EdgeSource, edge_type: int, nodes: np.ndarray, has_time: bool = False
) -> tuple[Neighbours, np.ndarray]:
    """All edges of one type into these nodes, and each edge's pair."""
    edge_types = None if edges.metagraph.is_plain else torch.full([len(nodes)], edge_type, dtype=torch.int32)
    until = (
        torch.full([len(nodes)], torch.finfo(torch.float64).max, dtype=torch.float64) if has_time else None
    )
    found = edges.neighbours(shared(nodes.astype(np.int32)), ALL, edge_types, until)
    return found, nodes.repeat(found.counts.numpy()) << 32 | found.sources.numpy()


def may_be_stored(edges: EdgeSource, edge_type: int, pairs: np.ndarray, times: np.ndarray | None) -> bool:
    """Whether some of these edges may repeat a stored one. The shard answers, so no file is read."""
    found, stored_pairs = _all_edges(edges, edge_type, np.unique(pairs >> 32), times is not None)
    if times is not None and found.times is not None:
        stored_pairs = stored_pairs[found.times.numpy() >= times.min()]
    return bool(among(stored_pairs, np.sort(pairs))[0].any())


def without_edges(edges: EdgeSource, hidden: Mapping[int, np.ndarray]) -> EdgeSource:
    """A graph without time, less the `hidden` pairs of each edge type.

    Each span that loses an edge is emptied, and its other edges are laid over it again.
    """
    for edge_type, pairs in hidden.items():
        nodes = np.unique(pairs >> 32)
        found, stored_pairs = _all_edges(edges, edge_type, nodes)
        stays = ~np.isin(stored_pairs, pairs)
        owners = stored_pairs[stays] >> 32
        counts = shared(np.bincount(nodes.searchsorted(owners), minlength=len(nodes) + 1))
        kept = found.keeping(shared(np.flatnonzero(stays)), counts[:-1])
        spans, weight_sums = nodes << TYPE_BITS | edge_type, None
        if kept.weights is not None:
            weight_sums = shared(np.append(0, running_sums(owners, kept.weights.numpy())))
        others = AddedEdges(
            new_types=torch.empty(0, dtype=torch.int8),
            spans=shared(np.append(spans, NO_SPAN)),
            indptr=offsets(counts).long(),
            sources=kept.sources,
            weights=kept.weights,
            weight_sums=weight_sums,
            features=kept.features,
        )
        edges = OverlayEdges(_Emptied(edges, shared(spans)), others)
    return edges
