"""Evaluating a query's expressions for some entities at some times, in bounded memory.

Every value is a float64. A condition is 1 or 0. NaN is a null, or a condition that is neither true nor false.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from dist_gnn.errors import UserError
from dist_gnn.files.arrays import Arrays
from dist_gnn.loader.examples.queries.aggregates import Values, aggregated
from dist_gnn.loader.examples.queries.events import events_with_examples, scan_events
from dist_gnn.loader.examples.queries.query import (
    Aggregate,
    Comparison,
    Expression,
    Query,
    QueryColumn,
    values_in,
)
from dist_gnn.store.indexes.keys import nodes_by_key, places_by_key
from dist_gnn.store.indexes.node_arrays import key_hashes, mapped_arrays
from dist_gnn.store.indexes.numbers import Convert, NodeNumbers, as_numbers, is_among
from dist_gnn.store.indexes.outgoing import RelationStep, outgoing
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.sorted_arrays import LOW_HALF, NONE, timed_keys, union

EVENTUALLY = sys.float_info.max  # a label is made from the values that are known in the end
_ORDERS = {"<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal}


def _value_hashes(column: pa.Array) -> np.ndarray:
    """Each value's hash, cut to the 53 bits that a float64 holds, or NaN for a null."""
    return np.where(column.is_valid(), key_hashes(column.cast(pa.string()).fill_null("")) >> 11, np.nan)


def _link_targets(stored: StoredGraph, relation: int) -> np.ndarray:
    """The node that each node's link leads to, or -1."""

    def chunks(stored: StoredGraph) -> Iterator[Arrays]:
        manifest = stored.manifest
        for nodes in (*manifest.parts, manifest.new_nodes):
            targets = np.full(len(nodes), -1, np.int32)
            count = 0
            for rows in stored.scan("edges", ["src"], nodes, manifest.metagraph.edge_types_of(relation)[1]):
                targets[rows["dst"].to_numpy() - nodes.start] = rows["src"].to_numpy()
                count += len(rows)
            if count > np.count_nonzero(targets >= 0):
                raise UserError(
                    f"Some rows have several ids in {manifest.relation_names[relation]}, so a query "
                    "cannot read it as a column."
                )
            yield {"targets": targets}

    return mapped_arrays(stored, f"link-targets-{relation}", chunks)["targets"]


def _edge_columns(aggregate: Aggregate) -> list[str]:
    """The columns of edges that an aggregate reads."""
    fields = [aggregate.field, *values_in(aggregate.where)]
    return [field.name for field in fields if isinstance(field, QueryColumn) and field.node_type is None]


@dataclass(frozen=True)
class RowsAt:
    """Some nodes or edges, each at a time. Entities must be sorted by node and time."""

    stored: StoredGraph
    nodes: np.ndarray
    times: np.ndarray
    edges: pa.RecordBatch | None = None

    def column(self, field: QueryColumn, convert: Convert = as_numbers) -> np.ndarray:
        """Each row's value in a column of its own, or of the row that it refers to."""
        nodes = self.nodes
        if self.edges is not None and field.node_type is None:
            return convert(self.edges[field.name])
        if self.edges is not None and isinstance(field.via, str):
            nodes = self.edges[field.via].to_numpy()
        elif isinstance(field.via, int):
            nodes = _link_targets(self.stored, field.via)[nodes]
        assert field.node_type is not None
        column = NodeNumbers(field.node_type, field.name, field.known_at, convert)
        return column.stored_at(self.stored, nodes, self.times)

    def events(self, aggregate: Aggregate) -> Iterator[tuple[np.ndarray, "RowsAt"]]:
        """The events in each entity's window that pass the aggregate's WHERE.

        Each chunk has the row of each event's entity, and the events.
        """
        starts, stops = (
            timed_keys(self.nodes, self.times + end) for end in (aggregate.start, aggregate.stop)
        )
        entities = range(self.nodes[0], self.nodes[-1] + 1) if len(self.nodes) else range(0)
        for edges in scan_events(self.stored, aggregate.events, entities, _edge_columns(aggregate)):
            # An event without a time has always been there, so only a window from -inf holds it.
            keys = timed_keys(edges["entity"].to_numpy(), edges["at"].to_numpy().clip(min=-EVENTUALLY))
            firsts = stops.searchsorted(keys)
            for chosen, rows in events_with_examples(firsts, starts.searchsorted(keys) - firsts):
                times = self.times[rows] if aggregate.stop <= 0 else np.full(len(rows), EVENTUALLY)
                paired = edges.take(chosen)
                events = RowsAt(self.stored, paired["src"].to_numpy(), times, paired)
                if aggregate.where:
                    passes = events.value(aggregate.where) == 1
                    rows = rows[passes]
                    events = RowsAt(self.stored, events.nodes[passes], times[passes], paired.filter(passes))
                yield rows, events

    def lists(self, aggregate: Aggregate) -> tuple[np.ndarray, np.ndarray]:
        """LIST_DISTINCT: the size of each entity's list, and all lists' nodes. A list is in key order."""
        field = aggregate.field
        assert field and field.node_type is not None and field.via is not None
        places = places_by_key(self.stored, field.node_type)
        pairs = [NONE]
        for rows, events in self.events(aggregate):
            if isinstance(field.via, str):
                assert events.edges is not None
                nodes = events.edges[field.via].to_numpy()
            else:
                links = outgoing(self.stored, RelationStep(field.via)).edges(events.nodes)
                rows, nodes = rows[links["rows"]], links["destinations"]
            pairs.append(union(rows << 32 | places[nodes]))
        distinct = union(*pairs)
        nodes = nodes_by_key(self.stored, field.node_type)[distinct & LOW_HALF]
        return np.bincount(distinct >> 32, minlength=len(self.nodes)), nodes.astype(np.int32)

    def _event_values(self, aggregate: Aggregate) -> Values:
        """The values that an aggregate reduces, beside their entities' rows."""
        field = aggregate.field
        for rows, events in self.events(aggregate):
            if field is None:
                values = np.ones(len(rows))
            else:
                values = events.column(field, as_numbers if field.is_numeric else _value_hashes)
            has_value = ~np.isnan(values)
            if has_value.any():
                yield rows[has_value], values[has_value]

    def _aggregate(self, aggregate: Aggregate) -> np.ndarray:
        is_sorted = aggregate.events.entity_end == "dst" or not self.stored.manifest.directed
        return aggregated(aggregate.function, self._event_values(aggregate), self.nodes, is_sorted)

    def _compared(self, comparison: Comparison) -> np.ndarray:
        value, operator, literals = comparison.value, comparison.operator, comparison.literals
        if isinstance(value, QueryColumn) and not value.is_numeric and operator in ("in", "null"):
            values = self.column(value, partial(is_among, literals))
            return values if operator == "in" else np.isnan(values).astype(float)
        values = self.value(value)
        if operator == "null":
            return np.isnan(values).astype(float)
        holds = np.isin(values, literals) if operator == "in" else _ORDERS[operator](values, literals[0])
        return np.where(np.isnan(values), np.nan, holds)

    def value(self, expression: Expression) -> np.ndarray:
        """Each row's value of an expression, at the row's time."""
        if isinstance(expression, QueryColumn):
            return self.column(expression)
        if isinstance(expression, Aggregate):
            return self._aggregate(expression)
        if isinstance(expression, Comparison):
            return self._compared(expression)
        # With a null as 0.5, the minimum and the maximum are SQL's AND and OR.
        operands = np.nan_to_num([self.value(operand) for operand in expression.operands], nan=0.5)
        truth = {"and": operands.min(0), "or": operands.max(0), "not": 1 - operands[0]}[expression.operator]
        return np.where(truth == 0.5, np.nan, truth)


def pass_where(stored: StoredGraph, query: Query, nodes: np.ndarray, times: np.ndarray | None) -> np.ndarray:
    """A mask of the entities that pass the query's WHERE at their times. `nodes` must be sorted."""
    if query.where is None:
        return np.ones(len(nodes), bool)
    times = np.full(len(nodes), EVENTUALLY) if times is None else times
    return RowsAt(stored, nodes.astype(np.int64), times).value(query.where) == 1
