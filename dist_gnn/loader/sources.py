"""What a graph reads from: an `EdgeSource` and a `RowSource`. Nodes are int32 tensors of global numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from dist_gnn.kernels.block import Block
from dist_gnn.kernels.buffers import Buffers
from dist_gnn.kernels.gather import gather
from dist_gnn.kernels.records import Spans, Tensors, to_device
from dist_gnn.kernels.sampling.neighbours import Draw
from dist_gnn.kernels.segments import offsets, spans
from dist_gnn.store.manifest import numbered
from dist_gnn.tables.schema.definition import Metagraph


@dataclass(frozen=True)
class Neighbours(Tensors):
    """Incoming edges of some nodes, grouped by node. From an `EdgeSource`, each node stands for one span."""

    counts: Tensor  # (nodes,) the number of edges that were drawn
    totals: Tensor  # (nodes,) the number of visible edges, drawn or not
    degrees: Tensor  # (nodes,) the weight of all visible edges
    sources: Tensor  # (edges,)
    weights: Tensor | None = None  # (edges,); None when all are 1
    features: Tensor | None = None  # (edges, width); None unless the model reads them
    spans: Spans | None = None  # from a `Graph` that is not plain
    times: Tensor | None = None  # (edges,) float64: from an `EdgeSource` that was given `until`
    ages: Tensor | None = None  # (edges,): from a `Graph`, in place of `times`

    def keeping(self, edges: Tensor, counts: Tensor, rows: Tensor | slice = slice(None)) -> "Neighbours":
        """Only the nodes at `rows`, and only the edges at `edges`. `counts` says how many each node keeps."""

        def kept(values: Tensor | None) -> Tensor | None:
            return None if values is None else values.index_select(0, edges)

        return Neighbours(
            counts,
            self.totals[rows],
            self.degrees[rows],
            self.sources.index_select(0, edges),
            kept(self.weights),
            kept(self.features),
            times=kept(self.times),
        )

    def take(self, rows: Tensor) -> "Neighbours":
        """The nodes at `rows`, with all their edges."""
        counts = self.counts[rows]
        return self.keeping(spans(offsets(self.counts)[rows], counts), counts, rows)

    def _weights_or_ones(self) -> Tensor:
        return self.degrees.new_ones(len(self.sources)) if self.weights is None else self.weights

    @staticmethod
    def join(chunks: Sequence["Neighbours"]) -> "Neighbours":
        """The nodes and edges of all chunks, one after another."""
        fields: dict[str, Any] = {
            name: torch.cat([getattr(chunk, name) for chunk in chunks])
            for name in ("counts", "totals", "degrees", "sources", "features", "times")
            if getattr(chunks[0], name) is not None
        }
        if any(chunk.weights is not None for chunk in chunks):
            fields["weights"] = torch.cat([chunk._weights_or_ones() for chunk in chunks])
        return Neighbours(**fields)

    def block(self, indices: Tensor, own_rows: Tensor | None = None) -> Block:
        """These edges as a block, with the sources found at `indices`."""
        indptr = offsets(self.counts).int()
        return Block(
            indptr,
            indices,
            self.totals,
            self.degrees,
            self.weights,
            self.features,
            own_rows,
            self.spans,
            self.ages,
        )


@dataclass(frozen=True)
class NodeRows:
    """The i-th node that was asked for has the row `table[index[i]]`. The table may be a whole shard's.

    The table may lie on a GPU while the index lies on the host.
    """

    table: Tensor
    index: Tensor

    def values(self, buffers: Buffers | None = None) -> Tensor:
        """The rows, copied out as they are stored."""
        return gather(self.table, to_device(self.index, self.table.device), buffers)


class NodeTable(NamedTuple):
    """Names a table with a row per node. Each machine holds the rows of its own nodes."""

    name: str
    key: str = ""  # names the table's entry in the scratch folder; empty for the shard's features
    width: int = 0  # as stored
    is_temporary: bool = False  # it lasts for one pass over the graph
    dtype: str = "float32"  # as stored; the shard knows the width and dtype of its features
    node_type: int | None = None  # if only the nodes of one type have rows in it


FEATURES = NodeTable("features")
"""The features of a graph with one node type. To `Graph.inputs`, it also means those of all types."""


def feature_tables(metagraph: Metagraph) -> list[NodeTable]:
    """The table of features of each node type."""
    if metagraph.node_types == 1:
        return [FEATURES]
    return [
        NodeTable(numbered("features", node_type), node_type=node_type)
        for node_type in range(metagraph.node_types)
    ]


class EdgeSource(Protocol):
    """One `View` of a graph's edges. A span is a node's incoming edges of one type."""

    size: int  # the number of nodes
    device: torch.device  # where its arguments and answers are
    metagraph: Metagraph

    @property
    def largest_span(self) -> int:
        """An upper bound on the number of edges in a span."""

    def types(self, nodes: Tensor) -> Tensor:
        """Each node's type, as int8."""

    def neighbours(
        self, nodes: Tensor, draw: Draw, edge_types: Tensor | None, until: Tensor | None = None
    ) -> Neighbours:
        """Some or all edges of each span. A plain graph needs no `edge_types`.

        A node whose number is `size` or more has no edges.
        `until` has a time for each span. Later edges are then left out, also from the totals and degrees.
        """

    def degrees(self, nodes: Tensor) -> Tensor:
        """Weighted in-degrees, in a plain graph."""


class RowSource(Protocol):
    def read(self, table: NodeTable, nodes: Tensor) -> NodeRows:
        """Where the rows of these nodes lie. Nodes may repeat."""
