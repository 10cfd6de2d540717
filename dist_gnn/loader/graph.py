"""A graph made of edges and rows, each of which may lie on this machine, on others or on a device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from dist_gnn.kernels.block import Block
from dist_gnn.kernels.narrow import NarrowRows, widened
from dist_gnn.kernels.records import Spans, TypedRows, by_type, to_device
from dist_gnn.kernels.row_format import RowFormat
from dist_gnn.kernels.sampling.neighbours import COUNT, Draw
from dist_gnn.kernels.sampling.relabel import distinct
from dist_gnn.kernels.segments import offsets, owners
from dist_gnn.loader.features.history import History
from dist_gnn.loader.inputs.clock import Clock
from dist_gnn.loader.inputs.extras import ExtraInputs
from dist_gnn.loader.inputs.windows.sums import Windows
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
    """What sampling and prediction need of one `View`."""

    edges: EdgeSource
    rows: RowSource
    formats: Mapping[NodeTable, RowFormat]  # of the tables whose rows are narrow
    device: torch.device = _HOST  # of its arguments and answers, except that rows are where `rows` has them
    extras: ExtraInputs | None = None  # `inputs` appends them to the features
    clock: Clock | None = None  # if it has times
    at: Tensor | None = None  # one time for all nodes, or one for each that a call names
    histories: Sequence[History | None] = ()  # by type, if it has times
    windows: Windows | None = None

    def as_of(self, at: Tensor | None) -> "Graph":
        """Later edges are gone, and ages count up to then."""
        return self if at is None or self.clock is None else replace(self, at=at)

    def _at(self, nodes: Tensor) -> Tensor | None:
        return None if self.at is None else self.at.to(nodes.device).expand(len(nodes))

    def _for_some(self, places: Tensor) -> "Graph":
        """The graph for a call on only some of the current call's nodes, each with its own time."""
        if self.at is None or not self.at.dim():
            return self
        return self.as_of(self.at[places.to(self.at.device)])

    def _of_spans(self, nodes: Tensor, draw: Draw, edge_types: Tensor | None) -> Neighbours:
        if self.clock is None or (at := self._at(nodes)) is None:
            return self.edges.neighbours(nodes, draw, edge_types)
        draw = draw._replace(latest=self.clock.draws_latest)
        found = self.edges.neighbours(nodes, draw, edge_types, self.clock.horizon(at))
        assert found.times is not None
        of_edges = at.repeat_interleave(found.counts, output_size=len(found.times))
        return replace(found, times=None, ages=self.clock.ages(of_edges, found.times))

    @property
    def size(self) -> int:
        """The number of nodes."""
        return self.edges.size

    def types(self, nodes: Tensor) -> Tensor:
        return to_device(self.edges.types(to_device(nodes, self.edges.device)), self.device)

    def neighbours(self, nodes: Tensor, draw: Draw) -> Neighbours:
        """Some or all incoming edges of each node. The fanout holds for each edge type."""
        nodes = nodes.to(self.edges.device)
        if self.edges.metagraph.is_plain:
            found = self._of_spans(nodes, draw, None)
        else:
            found = self._of_all_spans(nodes, draw)
        return found if self.edges.device == self.device else found.to(self.device)

    @cached_property
    def _incoming(self) -> tuple[Tensor, Tensor]:
        """The edge types that end at each node type, as offsets and values."""
        incoming = self.edges.metagraph.incoming
        indptr = offsets(torch.tensor([len(own) for own in incoming]))
        values = torch.tensor([of for own in incoming for of in own], dtype=torch.int32)
        return indptr, values

    def _of_all_spans(self, nodes: Tensor, draw: Draw) -> Neighbours:
        types = self.edges.types(nodes)
        starts, incoming = self._incoming
        firsts = offsets(starts.diff()[types.long()])
        places = owners(firsts, int(firsts[-1]))
        shifts = starts[types.long()] - firsts[:-1]
        edge_types = incoming[shifts[places] + torch.arange(len(places), device=nodes.device)]
        found = self._for_some(places)._of_spans(nodes.index_select(0, places), draw, edge_types)
        counts, totals, degrees = (
            values.new_zeros(len(nodes)).index_add_(0, places, values)
            for values in (found.counts, found.totals, found.degrees)
        )
        spans = Spans(types, firsts[:-1], places, found.counts, found.totals, edge_types)
        return replace(found, counts=counts, totals=totals, degrees=degrees, spans=spans)

    def draws_over(self, most: int, nodes: Tensor, draw: Draw) -> bool:
        """Whether `neighbours` would give more than so many edges. It counts them only if it must."""
        each = self.edges.largest_span if draw.fanout < 0 else draw.fanout
        if each * nodes.shape[0] * len(self.edges.metagraph.edge_types) <= most:
            return False
        found = self.neighbours(nodes, COUNT)
        return int(draw.counts((found.spans or found).totals).sum()) > most

    def degrees(self, nodes: Tensor) -> Tensor:
        """Weighted in-degrees, over all edge types."""
        if self.clock or not self.edges.metagraph.is_plain:
            return self.neighbours(nodes, COUNT).degrees
        return to_device(self.edges.degrees(to_device(nodes, self.edges.device)), self.device)

    def read(self, table: NodeTable, nodes: Tensor) -> NodeRows:
        return self.rows.read(table, nodes)

    def _in_format(self, table: NodeTable, rows: Tensor) -> Tensor | NarrowRows:
        return NarrowRows(rows, self.formats[table]) if table in self.formats else rows

    def values(self, table: NodeTable, nodes: Tensor) -> Tensor:
        """These nodes' rows in float32."""
        return widened(self._in_format(table, self.read(table, nodes).values()))

    def _is_typed(self, table: NodeTable) -> bool:
        return table == FEATURES and self.edges.metagraph.node_types > 1

    def _with_extras(self, features: Tensor, node_type: int, nodes: Tensor) -> Tensor:
        at = self._at(nodes)
        if self.histories and (history := self.histories[node_type]):
            assert at is not None
            features = history.as_of(features, nodes, at)
        if self.extras is None:
            return features
        columns = []
        if self.clock and self.clock.timed_types[node_type]:
            assert at is not None
            columns.append(self.clock.node_inputs(node_type, nodes, at))
        if self.clock and self.windows and at is not None:
            columns += [
                own.inputs(found, at, self.clock)
                for own, found in self.windows.of(node_type, nodes, at, self.clock)
            ]
        if self.extras.has_degrees:
            columns.append(self._span_degrees(node_type, nodes).log1p())
        columns += self.extras.learned(node_type, nodes)
        return torch.cat([features, *to_device(columns, features.device)], 1) if columns else features

    def _span_degrees(self, node_type: int, nodes: Tensor) -> Tensor:
        """A column for each edge type that ends at their type."""
        if self.edges.metagraph.is_plain:
            return self.degrees(nodes)[:, None]
        incoming = torch.tensor(self.edges.metagraph.incoming[node_type], dtype=torch.int32)
        places = torch.arange(len(nodes)).repeat_interleave(len(incoming))
        found = self._for_some(places)._of_spans(nodes.cpu()[places], COUNT, incoming.repeat(len(nodes)))
        return found.degrees.view(len(nodes), len(incoming))

    def _typed_rows(self, nodes: Tensor, gathers: bool) -> TypedRows:
        types = self.types(nodes)
        tables = feature_tables(self.edges.metagraph)
        shares, places = by_type(types, len(tables))
        found = []
        for node_type, (table, share) in enumerate(zip(tables, shares, strict=True)):
            own = nodes.index_select(0, share)
            if gathers:
                values = self._for_some(share)._with_extras(self.values(table, own), node_type, own)
                found.append(NodeRows(values, torch.arange(len(own), dtype=torch.int32, device=self.device)))
            elif table in self.formats:
                own, index = distinct(own)
                found.append(NodeRows(self.values(table, own), index))
            else:
                found.append(self.read(table, own))
        return TypedRows(
            [rows.table for rows in found],
            types,
            torch.cat([to_device(rows.index, self.device) for rows in found]).index_select(0, places),
        )

    def inputs(self, table: NodeTable, nodes: Tensor) -> Inputs:
        """These nodes' rows, copied out."""
        if self._is_typed(table):
            return self._typed_rows(nodes, True)
        rows = self._in_format(table, self.read(table, nodes).values())
        if table != FEATURES or not (self.extras or self.histories):
            return rows
        if isinstance(rows, NarrowRows) and rows.format.is_sparse and not any(self.histories):
            return replace(rows, extras=self._with_extras(rows.table[:, :0].float(), 0, nodes))
        return self._with_extras(widened(rows), 0, nodes)

    def block_on_table(self, table: NodeTable, nodes: Tensor, found: Neighbours) -> tuple[Block, Inputs]:
        """The block of these nodes' edges, and its sources' rows where they lie, without extra inputs."""
        assert self.extras is None or table != FEATURES
        both = torch.cat([nodes, found.sources])
        if self._is_typed(table):
            sources = torch.arange(len(nodes), len(both), dtype=torch.int32, device=self.device)
            return found.block(sources), self._typed_rows(both, False)
        rows = self.read(table, both)
        if table in self.formats and rows.table.is_cuda:  # a step widens these, so it must know which
            read, index = distinct(rows.index)
            rows = NodeRows(NodeRows(rows.table, read).values(), index)
        index = to_device(rows.index, self.device)
        block = found.block(index[len(nodes) :], own_rows=index[: len(nodes)])
        return block, self._in_format(table, rows.table)
