"""A graph made of edges and rows, each of which may lie on this machine, on others or on a device."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from dist_gnn.graph.extras import ExtraInputs
from dist_gnn.graph.interface import (
    FEATURES,
    EdgeSource,
    Neighbours,
    NodeTable,
    Rows,
    RowSource,
    feature_tables,
)
from dist_gnn.kernels.block import Block
from dist_gnn.kernels.sample import COUNT, Draw
from dist_gnn.kernels.segments import offsets, owners
from dist_gnn.kernels.typed import Spans, TypedRows, by_type

_HOST = torch.device("cpu")


@dataclass(frozen=True)
class Graph:
    """What sampling and prediction need of one `View`."""

    edges: EdgeSource
    rows: RowSource
    device: torch.device = _HOST  # of its arguments and answers; the edges may have stayed on the host
    extras: ExtraInputs | None = None  # `inputs` appends them to the features

    @property
    def size(self) -> int:
        """The number of nodes."""
        return self.edges.size

    def types(self, nodes: Tensor) -> Tensor:
        return self.edges.types(nodes.to(self.edges.device)).to(self.device)

    def neighbours(self, nodes: Tensor, draw: Draw) -> Neighbours:
        """Some or all incoming edges of each node. The fanout holds for each edge type."""
        nodes = nodes.to(self.edges.device)
        if self.edges.metagraph.is_plain:
            return self.edges.neighbours(nodes, draw, None).to(self.device)
        return self._of_all_spans(nodes, draw).to(self.device)

    @cached_property
    def _incoming(self) -> tuple[Tensor, Tensor]:
        """The edge types that end at each node type, as offsets and values."""
        incoming = self.edges.metagraph.incoming
        indptr = offsets(torch.tensor([len(own) for own in incoming]))
        values = torch.tensor([of for own in incoming for of in own], dtype=torch.int32)
        return indptr.to(self.edges.device), values.to(self.edges.device)

    def _of_all_spans(self, nodes: Tensor, draw: Draw) -> Neighbours:
        types = self.edges.types(nodes)
        starts, incoming = self._incoming
        firsts = offsets(starts.diff()[types.long()])
        places = owners(firsts, int(firsts[-1]))
        shifts = starts[types.long()] - firsts[:-1]
        edge_types = incoming[shifts[places] + torch.arange(len(places), device=nodes.device)]
        found = self.edges.neighbours(nodes[places], draw, edge_types)
        counts, totals, degrees = (
            values.new_zeros(len(nodes)).index_add_(0, places, values)
            for values in (found.counts, found.totals, found.degrees)
        )
        spans = Spans(types, firsts[:-1], places, found.counts, found.totals)
        return replace(found, counts=counts, totals=totals, degrees=degrees, spans=spans)

    def drawn_edges(self, nodes: Tensor, draw: Draw) -> int:
        """How many `neighbours` would give."""
        found = self.neighbours(nodes, COUNT)
        return int(draw.counts((found.spans or found).totals).sum())

    def degrees(self, nodes: Tensor) -> Tensor:
        """Weighted in-degrees, over all edge types."""
        if not self.edges.metagraph.is_plain:
            return self.neighbours(nodes, COUNT).degrees
        return self.edges.degrees(nodes.to(self.edges.device)).to(self.device)

    def read(self, table: NodeTable, nodes: Tensor) -> Rows:
        return self.rows.read(table, nodes)

    def _is_typed(self, table: NodeTable) -> bool:
        return table == FEATURES and self.edges.metagraph.node_types > 1

    def _with_extras(self, features: Tensor, node_type: int, nodes: Tensor) -> Tensor:
        return (
            features if self.extras is None else self.extras.appended(features, self.edges, node_type, nodes)
        )

    def _typed_rows(self, nodes: Tensor, gathers: bool) -> TypedRows:
        types = self.types(nodes)
        tables = feature_tables(self.edges.metagraph)
        shares, places = by_type(types, len(tables))
        found = []
        for node_type, (table, share) in enumerate(zip(tables, shares, strict=True)):
            own = nodes[share]
            rows = self.read(table, own).gathered() if gathers else self.read(table, own).in_float32()
            found.append(replace(rows, table=self._with_extras(rows.table, node_type, own)))
        return TypedRows(
            [rows.table for rows in found], types, torch.cat([rows.index for rows in found])[places]
        )

    def inputs(self, table: NodeTable, nodes: Tensor) -> Tensor | TypedRows:
        """These nodes' rows, copied out."""
        if self._is_typed(table):
            return self._typed_rows(nodes, True)
        values = self.read(table, nodes).values()
        return self._with_extras(values, 0, nodes) if table == FEATURES else values

    def block_on_table(
        self, table: NodeTable, nodes: Tensor, found: Neighbours
    ) -> tuple[Block, Tensor | TypedRows]:
        """The block of these nodes' edges, and its sources' rows where they lie, without extra inputs."""
        assert self.extras is None or table != FEATURES
        both = torch.cat([nodes, found.sources])
        if self._is_typed(table):
            sources = torch.arange(len(nodes), len(both), dtype=torch.int32, device=self.device)
            return found.block(sources), self._typed_rows(both, False)
        rows = self.read(table, both).in_float32()
        return found.block(rows.index[len(nodes) :], own_rows=rows.index[: len(nodes)]), rows.table
