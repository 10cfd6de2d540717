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
from dist_gnn.loader.examples.queries.aggregates import Values, aggregated
from dist_gnn.loader.examples.queries.events import events_with_examples, scan_events
from dist_gnn.loader.examples.queries.query import (
    Aggregate,
    Arithmetic,
    Comparison,
    Expression,
    Query,
    QueryColumn,
    Value,
    shifted,
    values_in,
)
from dist_gnn.store.indexes.keys import nodes_by_key, places_by_key
from dist_gnn.store.indexes.node_arrays import key_hashes
from dist_gnn.store.indexes.numbers import Convert, NodeNumbers, as_numbers, is_among
from dist_gnn.store.indexes.paths import linked_at
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.sorted_arrays import LOW_HALF, NONE, timed_keys, union

EVENTUALLY = sys.float_info.max  # a label is made from the values that are known in the end
_ORDERS = {"<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal}
_OPERATIONS = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "differs": np.subtract}


def _value_hashes(column: pa.Array) -> np.ndarray:
    """Each value's hash, cut to the 53 bits that a float64 holds, or NaN for a null."""
    return np.where(column.is_valid(), key_hashes(column.cast(pa.string()).fill_null("")) >> 11, np.nan)


def _link_targets(stored: StoredGraph, link: int, nodes: np.ndarray, times: np.ndarray) -> np.ndarray:
    """The node that each node's link leads to at its time, or -1."""
    edges = linked_at(stored, link, nodes, times)
    targets = np.full(len(nodes), -1, np.int32)
    targets[edges["rows"]] = edges["destinations"]
    if len(edges["rows"]) > np.count_nonzero(targets >= 0):
        raise UserError(
            f"Some rows have several ids in {stored.manifest.relation_names[link]}, so a query "
            "cannot read it as a column."
        )
    return targets


def _edge_columns(aggregate: Aggregate) -> list[str]:
    """The columns of edges that an aggregate reads."""
    fields = [*values_in(aggregate.field), *values_in(aggregate.where)]
    return [field.name for field in fields if isinstance(field, QueryColumn) and field.node_type is None]


@dataclass(frozen=True)
class RowsAt:
    """Some nodes or edges, each at a time. Entities must be sorted by node and time."""

    stored: StoredGraph
    nodes: np.ndarray
    times: np.ndarray
    edges: pa.RecordBatch | None = None
    link_times: np.ndarray | None = None  # as of when links are followed, if not at `times`

    def filtered(self, mask: np.ndarray) -> "RowsAt":
        """Some of these events."""
        assert self.edges is not None and self.link_times is not None
        return RowsAt(
            self.stored, self.nodes[mask], self.times[mask], self.edges.filter(mask), self.link_times[mask]
        )

    def column(self, field: QueryColumn, convert: Convert = as_numbers) -> np.ndarray:
        """Each row's value in a column of its own, or of the row that it refers to."""
        nodes = self.nodes
        if self.edges is not None and field.node_type is None:
            return convert(self.edges[field.name])
        if self.edges is not None and isinstance(field.via, str):
            nodes = self.edges[field.via].to_numpy()
        elif isinstance(field.via, int):
            times = self.times if self.link_times is None else self.link_times
            nodes = _link_targets(self.stored, field.via, nodes, times)
        assert field.node_type is not None
        column = NodeNumbers(field.node_type, field.name, field.known_at, convert)
        return column.stored_at(self.stored, nodes, self.times)

    def events(self, aggregate: Aggregate) -> Iterator[tuple[np.ndarray, "RowsAt"]]:
        """The events in each entity's window that pass the aggregate's WHERE.

        Each chunk has the row of each event's entity, and the events. Links are as they were when the window
        closed, or at the entity's time if that is later. So no later change of a link alters a label.
        """
        opens, closes = (
            shifted(self.times, end, self.stored.manifest.time) for end in (aggregate.start, aggregate.stop)
        )
        # Months put two times out of order if both come to a shorter month's last day. Such windows are
        # widened until they are in order, and each event is then checked against the true one.
        opening, closing = (timed_keys(self.nodes, times) for times in (opens, closes))
        starts, stops = np.minimum.accumulate(opening[::-1])[::-1].copy(), np.maximum.accumulate(closing)
        is_widened = (starts != opening).any() or (stops != closing).any()
        link_times = np.maximum(self.times, closes)
        entities = range(self.nodes[0], self.nodes[-1] + 1) if len(self.nodes) else range(0)
        for edges in scan_events(self.stored, aggregate.events, entities, _edge_columns(aggregate)):
            # An event without a time has always been there, so only a window from -inf holds it.
            keys = timed_keys(edges["entity"].to_numpy(), edges["at"].to_numpy().clip(min=-EVENTUALLY))
            firsts = stops.searchsorted(keys)
            for chosen, rows in events_with_examples(firsts, starts.searchsorted(keys) - firsts):
                if is_widened:
                    is_inside = (opening[rows] < keys[chosen]) & (keys[chosen] <= closing[rows])
                    chosen, rows = chosen[is_inside], rows[is_inside]
                times = self.times[rows] if aggregate.stop <= 0 else np.full(len(rows), EVENTUALLY)
                paired = edges.take(chosen)
                at = link_times[rows]
                events = RowsAt(self.stored, paired["src"].to_numpy(), times, paired, at)
                if "until" in paired.schema.names:
                    is_linked = (paired["time"].to_numpy() <= at) & (at < paired["until"].to_numpy())
                    rows, events = rows[is_linked], events.filtered(is_linked)
                if aggregate.where:
                    passes = events.value(aggregate.where) == 1
                    rows, events = rows[passes], events.filtered(passes)
                yield rows, events

    def lists(self, aggregate: Aggregate) -> tuple[np.ndarray, np.ndarray]:
        """LIST_DISTINCT: the size of each entity's list, and all lists' nodes. A list is in key order."""
        field = aggregate.field
        assert isinstance(field, QueryColumn) and field.node_type is not None and field.via is not None
        places = places_by_key(self.stored, field.node_type)
        pairs = [NONE]
        for rows, events in self.events(aggregate):
            if isinstance(field.via, str):
                assert events.edges is not None
                nodes = events.edges[field.via].to_numpy()
            else:
                assert events.link_times is not None
                links = linked_at(self.stored, field.via, events.nodes, events.link_times)
                rows, nodes = rows[links["rows"]], links["destinations"]
            pairs.append(union(rows << 32 | places[nodes]))
        distinct = union(*pairs)
        nodes = nodes_by_key(self.stored, field.node_type)[distinct & LOW_HALF]
        return np.bincount(distinct >> 32, minlength=len(self.nodes)), nodes.astype(np.int32)

    def _distinguished(self, value: Value) -> np.ndarray:
        """Each row's value, with a hash in place of text."""
        is_text = isinstance(value, QueryColumn) and not value.is_numeric
        return self.column(value, _value_hashes) if is_text else self.value(value)  # type: ignore[arg-type]

    def _computed(self, arithmetic: Arithmetic) -> np.ndarray:
        """As in SQL, a null gives a null. So does a division by zero."""
        read = self._distinguished if arithmetic.operator == "differs" else self.value
        with np.errstate(all="ignore"):
            values = _OPERATIONS[arithmetic.operator](*map(read, arithmetic.operands))
        return np.where(np.isfinite(values), values, np.nan)

    def _event_values(self, aggregate: Aggregate) -> Values:
        """The values that an aggregate reduces, beside their entities' rows."""
        field = aggregate.field
        for rows, events in self.events(aggregate):
            values = np.ones(len(rows)) if field is None else events._distinguished(field)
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
        if isinstance(expression, float):
            return np.full(len(self.nodes), expression)
        if isinstance(expression, QueryColumn):
            return self.column(expression)
        if isinstance(expression, Arithmetic):
            return self._computed(expression)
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
