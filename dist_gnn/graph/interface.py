"""What sampling and prediction need of a graph. Nodes are int32 tensors of global numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from dist_gnn.kernels.block import Block
from dist_gnn.kernels.relabel import distinct
from dist_gnn.kernels.segments import offsets, spans


@dataclass(frozen=True)
class Neighbours:
    """Incoming edges of some nodes, grouped by node."""

    counts: Tensor  # (nodes,) edges given here
    totals: Tensor  # (nodes,) visible edges, given or not
    degrees: Tensor  # (nodes,) the weight of all visible edges
    sources: Tensor  # (edges,)
    weights: Tensor | None = None  # (edges,); None when all are 1

    def keeping(self, edges: Tensor, counts: Tensor, rows: Tensor | slice = slice(None)) -> "Neighbours":
        weights = None if self.weights is None else self.weights.index_select(0, edges)
        return Neighbours(
            counts, self.totals[rows], self.degrees[rows], self.sources.index_select(0, edges), weights
        )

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
        columns = (
            torch.cat([getattr(p, name) for p in pieces])
            for name in ("counts", "totals", "degrees", "sources")
        )
        return Neighbours(*columns, weights=weights)  # type: ignore[misc]

    def block(self, indices: Tensor, own_rows: Tensor | None = None) -> Block:
        """These edges as a block, with the sources found at `indices`."""
        return Block(offsets(self.counts).int(), indices, self.totals, self.degrees, self.weights, own_rows)


@dataclass(frozen=True)
class Rows:
    """The i-th node asked for is row `index[i]` of each table."""

    tables: tuple[Tensor, ...]
    index: Tensor
    gathered: bool  # whether the tables hold only rows that were asked for, or are a whole shard's

    def narrowed(self) -> "Rows":
        if self.gathered:
            return self
        rows, index = distinct(self.index)
        return Rows(tuple(table.index_select(0, rows) for table in self.tables), index, gathered=True)

    def values(self, table: int = 0) -> Tensor:
        return self.tables[table].index_select(0, self.index)


class StateTable(NamedTuple):
    """Per-node float32 values in the machines' scratch folders, each holding its own nodes' rows."""

    job: str
    name: str
    width: int


class Graph(Protocol):
    @property
    def size(self) -> int:
        """The number of nodes."""

    @property
    def remote_bytes(self) -> int:
        """How much has been fetched from other machines so far."""

    def neighbours(self, nodes: Tensor, fanout: int, seed: int = 0) -> Neighbours:
        """Up to `fanout` incoming edges of each node, drawn uniformly; -1 takes all, and 0 only counts."""

    def read(self, nodes: Tensor, state: StateTable | None = None) -> Rows:
        """Features and degrees, or else one table of state. Nodes may repeat."""
