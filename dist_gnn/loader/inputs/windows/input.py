"""Windows as an `Input`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor

from dist_gnn.errors import UserError
from dist_gnn.loader.examples.target import TargetedGraph, View
from dist_gnn.loader.features.quantiles import BinEdges, shifted
from dist_gnn.loader.graph import Graph
from dist_gnn.loader.inputs.input import EdgesByType, Input, InputReader, OpenedGraph, Reach, TrainingData
from dist_gnn.loader.inputs.windows.fitting import fitted_windows
from dist_gnn.loader.inputs.windows.sums import (
    PrefixSums,
    RelationWindows,
    Totals,
    request_prefix_sums,
    stored_prefix_sums,
    totals,
    without_stored_times,
)
from dist_gnn.store.indexes.outgoing import RelationStep, outgoing
from dist_gnn.store.manifest import Manifest
from dist_gnn.store.updates.delta import Delta
from dist_gnn.tables.schema.definition import TimeKind

# For each relation with windows: the prefix sums over a request's edges, or None if it has no such edges.
NewSums = Sequence[PrefixSums | None]


class Windows(Input):
    reads = "neighbours"

    relations: list[RelationWindows]
    time_kind: TimeKind

    def reach(self) -> Reach:
        return "two hops" if any(relation.through is not None for relation in self.relations) else self.reads

    @classmethod
    def fit(cls, data: TrainingData) -> Self | None:
        relations = fitted_windows(data)
        time_kind = data.stored.manifest.time
        return cls(relations=relations, time_kind=time_kind) if relations and time_kind else None

    def names(self, node_type: int) -> list[tuple[str, int]]:
        return [
            (title, 1)
            for relation in self.relations
            if relation.node_type == node_type
            for title in relation.titles(self.time_kind)
        ]

    def bins(self, node_type: int) -> BinEdges:
        bins, start = BinEdges(), 0
        for relation in self.relations:
            if relation.node_type == node_type:
                bins |= shifted(relation.bins, start)
                start += len(relation.titles(self.time_kind))
        return bins

    def open(self, graph: OpenedGraph) -> "WindowReader":
        return self.open_views(graph.stored, graph.views)

    def open_views(self, stored: TargetedGraph, views: Sequence[View]) -> "WindowReader":
        """Map the prefix sums over the edges that each view shows. The reader starts on the first view."""
        sums_by_view = {
            view.hides_nodes: [stored_prefix_sums(stored, view, relation) for relation in self.relations]
            for view in views
        }
        for relation in self.relations:
            if relation.through is not None:  # indexed now, so that a request needs none of the graph's files
                outgoing(stored, RelationStep(relation.through))
        return WindowReader(self, sums_by_view, views[0].hides_nodes, [None] * len(self.relations))

    def relations_read(self, manifest: Manifest) -> list[int]:
        return [manifest.edge_types[relation.edge_type].relation for relation in self.relations]

    def read_new_rows(self, delta: Delta, edges: EdgesByType) -> NewSums:
        for summed in (summed for relation in self.relations for summed in relation.columns):
            changed = None if summed.node_type is None else delta.changed_columns.get(summed.node_type)
            if summed.feature and changed and {summed.feature.stored_name, summed.feature.known_at} & changed:
                raise UserError(
                    f"The model's windows add up {summed.feature.name!r}, so a call cannot change it in a "
                    "stored row. Leave that column out, give a new row, or use `update`."
                )
        return request_prefix_sums(self.relations, delta, edges)


@dataclass(frozen=True)
class WindowReader(InputReader):
    fitted: Windows
    stored_sums: Mapping[bool, Sequence[PrefixSums]]  # by whether the view hides nodes, and then by relation
    hides_nodes: bool
    new_sums: NewSums

    def for_view(self, view: View) -> InputReader:
        return replace(self, hides_nodes=view.hides_nodes)

    def with_new_rows(self, new_rows: NewSums) -> InputReader:
        relations = zip(self.fitted.relations, self.stored_sums[self.hides_nodes], new_rows, strict=True)
        new_sums = [
            without_stored_times(relation, stored, new) if new else None
            for relation, stored, new in relations
        ]
        return replace(self, new_sums=new_sums)

    def _totals(
        self, graph: Graph, node_type: int, nodes: Tensor, at: Tensor
    ) -> Iterator[tuple[RelationWindows, Totals]]:
        assert graph.clock
        arrays = nodes.cpu().numpy(), at.cpu().numpy(), graph.clock.horizon(at).cpu().numpy()
        relations = zip(self.fitted.relations, self.stored_sums[self.hides_nodes], self.new_sums, strict=True)
        for relation, stored, new in relations:
            if relation.node_type == node_type:
                yield relation, totals(relation, [stored, new] if new else [stored], *arrays)

    def columns(self, graph: Graph, node_type: int, nodes: Tensor) -> list[Tensor]:
        at = graph.times_for(nodes)
        assert graph.clock and at is not None
        return [
            relation.inputs(sums, at, graph.clock)
            for relation, sums in self._totals(graph, node_type, nodes, at)
        ]

    def explained_values(self, graph: Graph, node_type: int, node: Tensor) -> dict[str, Any]:
        at = graph.times_for(node)
        assert at is not None
        time_kind = self.fitted.time_kind
        values = {}
        for relation, sums in self._totals(graph, node_type, node, at):
            numbers = relation.values(sums, float(at[0]), time_kind).tolist()
            for title, number in zip(relation.titles(time_kind), numbers, strict=True):
                values[title] = None if math.isnan(number) else round(number, 6)
        return values
