"""What sampling and prediction need of a graph. Nodes are int32 tensors of global numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from dist_gnn.kernels.block import Block
from dist_gnn.kernels.records import Tensors
from dist_gnn.kernels.relabel import distinct
from dist_gnn.kernels.sample import Draw
from dist_gnn.kernels.segments import offsets, spans


@dataclass(frozen=True)
class Neighbours(Tensors):
    """Incoming edges of some nodes, grouped by node."""

    counts: Tensor  # (nodes,) edges given here
    totals: Tensor  # (nodes,) visible edges, given or not
    degrees: Tensor  # (nodes,) the weight of all visible edges
    sources: Tensor  # (edges,)
    weights: Tensor | None = None  # (edges,); None when all are 1
    features: Tensor | None = None  # (edges, width); None unless the model reads them

    def keeping(self, edges: Tensor, counts: Tensor, rows: Tensor | slice = slice(None)) -> "Neighbours":
        """Only these edges, of which each of the nodes at `rows` has `counts`."""
        sources, weights, features = (
            None if values is None else values.index_select(0, edges)
            for values in (self.sources, self.weights, self.features)
        )
        assert sources is not None
        return Neighbours(counts, self.totals[rows], self.degrees[rows], sources, weights, features)

    def take(self, rows: Tensor) -> "Neighbours":
        counts = self.counts[rows]
        return self.keeping(spans(offsets(self.counts)[rows], counts), counts, rows)

    @staticmethod
    def join(pieces: Sequence["Neighbours"]) -> "Neighbours":
        weights = None
        if any(piece.weights is not None for piece in pieces):
            ones = [piece.degrees.new_ones(len(piece.sources)) for piece in pieces]
            weights = torch.cat(
                [one if p.weights is None else p.weights for p, one in zip(pieces, ones, strict=True)]
            )
        features = [piece.features for piece in pieces if piece.features is not None]
        counts, totals, degrees, sources = (
            torch.cat([getattr(piece, name) for piece in pieces])
            for name in ("counts", "totals", "degrees", "sources")
        )
        return Neighbours(
            counts, totals, degrees, sources, weights, torch.cat(features) if features else None
        )

    def block(self, indices: Tensor, own_rows: Tensor | None = None) -> Block:
        """These edges as a block, with the sources found at `indices`."""
        indptr = offsets(self.counts).int()
        return Block(indptr, indices, self.totals, self.degrees, self.weights, self.features, own_rows)


@dataclass(frozen=True)
class Rows:
    """The i-th node that was asked for has the row `table[index[i]]`. The table may be a whole shard's."""

    table: Tensor
    index: Tensor

    def as_stored(self) -> Tensor:
        """In float16, if the table is."""
        return self.table.index_select(0, self.index)

    def values(self) -> Tensor:
        return self.as_stored().float()

    def in_float32(self) -> "Rows":
        """Kernels cannot aggregate a table of float16, so its rows are gathered and widened, each once."""
        if self.table.dtype == torch.float32:
            return self
        rows, index = distinct(self.index)
        return Rows(Rows(self.table, rows).values(), index)


class NodeTable(NamedTuple):
    """Names a table with a row of floats per node. Each machine holds the rows of its own nodes."""

    name: str
    key: str = ""  # of its entry in the scratch folder; the shard's features have none
    width: int = 0
    is_temporary: bool = False  # it lasts for one pass over the graph
    is_halved: bool = False  # float16; the shard's features follow their encoder


FEATURES = NodeTable("features")


class Graph(Protocol):
    """One `View` of a graph."""

    @property
    def size(self) -> int:
        """The number of nodes."""

    @property
    def device(self) -> torch.device:
        """Where its arguments and answers are."""

    def neighbours(self, nodes: Tensor, draw: Draw) -> Neighbours:
        """Some or all incoming edges of each node."""

    def degrees(self, nodes: Tensor) -> Tensor:
        """Weighted in-degrees."""

    def read(self, table: NodeTable, nodes: Tensor) -> Rows:
        """Nodes may repeat."""
