"""A graph made of edges and rows, each of which may lie on this machine, on others or on a device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from dist_gnn.kernels.block import Block
from dist_gnn.kernels.buffers import Buffers
from dist_gnn.kernels.narrow import NarrowRows, widened
from dist_gnn.kernels.records import Spans, TypedRows, by_type, to_device
from dist_gnn.kernels.row_format import RowFormat
from dist_gnn.kernels.sampling.neighbours import COUNT, Draw
from dist_gnn.kernels.sampling.relabel import distinct
from dist_gnn.kernels.segments import offsets, owners
from dist_gnn.loader.clock import Clock
from dist_gnn.loader.features.history import History
from dist_gnn.loader.inputs.input import InputReader
from dist_gnn.loader.sources import (
    FEATURES,
    EdgeSource,
    Neighbours,
    NodeRows,
    NodeTable,
    RowSource,
    feature_tables,
)

_HOST = torch.device("cpu")

Inputs = Tensor | NarrowRows | TypedRows


@dataclass(frozen=True)
class Graph:
    """One `View` of a stored graph. It looks up two things: a node's neighbours, and a node's row."""

    edges: EdgeSource
    rows: RowSource
    formats: Mapping[NodeTable, RowFormat]  # the format of each table whose rows are narrow
    # The device of the methods' arguments and results. Rows stay on the device where `rows` has them.
    device: torch.device = _HOST
    # Extra inputs; the method `inputs` appends their columns to the features.
    extras: Sequence[InputReader] = ()
    clock: Clock | None = None  # if the graph has times
    at: Tensor | None = None  # one time for all nodes, or one for each node of the next call
    histories: Sequence[History | None] = ()  # by node type, if the graph has times
    buffers: Mapping[NodeTable, Buffers] = field(default_factory=dict)  # for rows that are copied out

    @property
    def size(self) -> int:
        """The number of nodes."""
        return self.edges.size

    def types(self, nodes: Tensor) -> Tensor:
        """Each node's type."""
        return to_device(self.edges.types(to_device(nodes, self.edges.device)), self.device)

    # Time

    def as_of(self, at: Tensor | None) -> "Graph":
        """The graph without the edges that came after `at`. Ages then count up to `at`."""
        return self if at is None or self.clock is None else replace(self, at=at)

    def times_for(self, nodes: Tensor) -> Tensor | None:
        """The time as of which each of these nodes is read, or None in a graph without time."""
        return None if self.at is None else self.at.to(nodes.device).expand(len(nodes))

    def _for_subset(self, places: Tensor) -> "Graph":
        """The graph for a call on only the nodes at these places of the current call, each at its time."""
        if self.at is None or not self.at.dim():
            return self
        return self.as_of(self.at[places.to(self.at.device)])

    # Edges

    def neighbours(self, nodes: Tensor, draw: Draw) -> Neighbours:
        """Some or all incoming edges of each node. The fanout applies to each edge type separately."""
        nodes = nodes.to(self.edges.device)
        if self.edges.metagraph.is_plain:
            neighbours = self._span_neighbours(nodes, draw, None)
        else:
            neighbours = self._typed_neighbours(nodes, draw)
        return neighbours if self.edges.device == self.device else neighbours.to(self.device)

    def _span_neighbours(self, nodes: Tensor, draw: Draw, edge_types: Tensor | None) -> Neighbours:
        """Draw from one span of each node. With time, the edges come with their ages."""
        if self.clock is None or (at := self.times_for(nodes)) is None:
            return self.edges.neighbours(nodes, draw, edge_types)
        draw = draw._replace(latest=self.clock.draws_latest)
        neighbours = self.edges.neighbours(nodes, draw, edge_types, self.clock.horizon(at))
        times = neighbours.times
        if edge_types is not None:
            times = self.clock.times_for_ages(nodes, edge_types, neighbours)
        assert times is not None
        at_by_edge = at.repeat_interleave(neighbours.counts, output_size=len(times))
        return replace(neighbours, times=None, ages=self.clock.ages(at_by_edge, times))

    @cached_property
    def _incoming(self) -> tuple[Tensor, Tensor]:
        """The edge types that end at each node type, as offsets and values."""
        incoming = self.edges.metagraph.incoming
        indptr = offsets(torch.tensor([len(edge_types) for edge_types in incoming]))
        values = [edge_type for edge_types in incoming for edge_type in edge_types]
        return indptr, torch.tensor(values, dtype=torch.int32)

    def _typed_neighbours(self, nodes: Tensor, draw: Draw) -> Neighbours:
        """Draw from all spans of all nodes in one call, and then add up each node's spans."""
        node_types = self.edges.types(nodes)
        type_indptr, incoming = self._incoming
        span_indptr = offsets(type_indptr.diff()[node_types.long()])
        span_owners = owners(span_indptr, int(span_indptr[-1]))
        shifts = type_indptr[node_types.long()] - span_indptr[:-1]
        edge_types = incoming[shifts[span_owners] + torch.arange(len(span_owners), device=nodes.device)]
        span_nodes = nodes.index_select(0, span_owners)
        by_span = self._for_subset(span_owners)._span_neighbours(span_nodes, draw, edge_types)
        counts, totals, degrees = (
            values.new_zeros(len(nodes)).index_add_(0, span_owners, values)
            for values in (by_span.counts, by_span.totals, by_span.degrees)
        )
        spans = Spans(node_types, span_indptr[:-1], span_owners, by_span.counts, by_span.totals, edge_types)
        return replace(by_span, counts=counts, totals=totals, degrees=degrees, spans=spans)

    def draws_over(self, limit: int, nodes: Tensor, draw: Draw) -> bool:
        """Whether `neighbours` would give more than `limit` edges. It counts them only if it must."""
        most_per_span = self.edges.largest_span if draw.fanout < 0 else draw.fanout
        if most_per_span * nodes.shape[0] * len(self.edges.metagraph.edge_types) <= limit:
            return False
        counted = self.neighbours(nodes, COUNT)
        return int(draw.counts((counted.spans or counted).totals).sum()) > limit

    def degrees(self, nodes: Tensor) -> Tensor:
        """Weighted in-degrees, over all edge types."""
        if self.clock or not self.edges.metagraph.is_plain:
            return self.neighbours(nodes, COUNT).degrees
        return to_device(self.edges.degrees(to_device(nodes, self.edges.device)), self.device)

    def degrees_by_edge_type(self, node_type: int, nodes: Tensor) -> Tensor:
        """Weighted in-degrees of nodes of one type, with a column for each edge type that ends there."""
        if self.edges.metagraph.is_plain:
            return self.degrees(nodes)[:, None]
        incoming = torch.tensor(self.edges.metagraph.incoming[node_type], dtype=torch.int32)
        places = torch.arange(len(nodes)).repeat_interleave(len(incoming))
        edge_types = incoming.repeat(len(nodes))
        counted = self._for_subset(places)._span_neighbours(nodes.cpu()[places], COUNT, edge_types)
        return counted.degrees.view(len(nodes), len(incoming))

    # Rows

    def read(self, table: NodeTable, nodes: Tensor) -> NodeRows:
        """Where these nodes' rows lie. Nothing is copied that is already on this machine."""
        return self.rows.read(table, nodes)

    def values(self, table: NodeTable, nodes: Tensor) -> Tensor:
        """These nodes' rows in float32."""
        assert not self._is_typed(table), "each node type has a table of its own: use `features`"
        return widened(self._copied(table, nodes))

    def features(self, node_type: int, nodes: Tensor) -> Tensor:
        """The features of nodes of one type, in float32, as known at each node's time, without extras."""
        stored = self.values(feature_tables(self.edges.metagraph)[node_type], nodes)
        return replace(self, extras=())._with_extras(stored, node_type, nodes)

    def inputs(self, table: NodeTable, nodes: Tensor) -> Inputs:
        """These nodes' rows, copied out. Features come as they were known `at` the time, with the extras."""
        if self._is_typed(table):
            return self._typed_rows(nodes, gathers=True)
        rows = self._copied(table, nodes)
        if table != FEATURES or not (self.extras or self.histories):
            return rows
        if isinstance(rows, NarrowRows) and rows.format.is_sparse and not any(self.histories):
            no_columns = rows.table[:, :0].float()  # the features stay narrow, and the extras go beside them
            return replace(rows, extras=self._with_extras(no_columns, 0, nodes))
        return self._with_extras(widened(rows), 0, nodes)

    def block_on_table(self, table: NodeTable, nodes: Tensor, neighbours: Neighbours) -> tuple[Block, Inputs]:
        """A block whose indices point straight into `table`, and that table. No row is copied out."""
        assert not self.extras or table != FEATURES
        all_nodes = torch.cat([nodes, neighbours.sources])
        if self._is_typed(table):
            sources = torch.arange(len(nodes), len(all_nodes), dtype=torch.int32, device=self.device)
            return neighbours.block(sources), self._typed_rows(all_nodes, gathers=False)
        rows = self.read(table, all_nodes)
        # A step widens the whole table to float32, so give it only the rows that it reads.
        if table in self.formats and rows.table.is_cuda:
            used_rows, index = distinct(rows.index)
            rows = NodeRows(NodeRows(rows.table, used_rows).values(), index)
        index = to_device(rows.index, self.device)
        block = neighbours.block(index[len(nodes) :], own_rows=index[: len(nodes)])
        return block, self._in_format(table, rows.table)

    def _copied(self, table: NodeTable, nodes: Tensor) -> Tensor | NarrowRows:
        return self._in_format(table, self.read(table, nodes).values(self.buffers.get(table)))

    def _in_format(self, table: NodeTable, rows: Tensor) -> Tensor | NarrowRows:
        return NarrowRows(rows, self.formats[table]) if table in self.formats else rows

    def _is_typed(self, table: NodeTable) -> bool:
        return table == FEATURES and self.edges.metagraph.node_types > 1

    def _with_extras(self, features: Tensor, node_type: int, nodes: Tensor) -> Tensor:
        if self.histories and (history := self.histories[node_type]):
            at = self.times_for(nodes)
            assert at is not None
            features = history.as_of(features, nodes, at)
        columns = [matrix for extra in self.extras for matrix in extra.columns(self, node_type, nodes)]
        return torch.cat([features, *to_device(columns, features.device)], 1) if columns else features

    def _typed_rows(self, nodes: Tensor, gathers: bool) -> TypedRows:
        """The features of nodes of several types. With `gathers`, they are copied out and get the extras."""
        node_types = self.types(nodes)
        tables = feature_tables(self.edges.metagraph)
        places_by_type, order = by_type(node_types, len(tables))
        rows_by_type = []
        for node_type, (table, places) in enumerate(zip(tables, places_by_type, strict=True)):
            typed_nodes = nodes.index_select(0, places)
            if gathers:
                features = self.values(table, typed_nodes)
                features = self._for_subset(places)._with_extras(features, node_type, typed_nodes)
                index = torch.arange(len(typed_nodes), dtype=torch.int32, device=self.device)
                rows_by_type.append(NodeRows(features, index))
            elif table in self.formats:
                typed_nodes, index = distinct(typed_nodes)
                rows_by_type.append(NodeRows(self.values(table, typed_nodes), index))
            else:
                rows_by_type.append(self.read(table, typed_nodes))
        index = torch.cat([to_device(rows.index, self.device) for rows in rows_by_type])
        return TypedRows([rows.table for rows in rows_by_type], node_types, index.index_select(0, order))
