"""Evaluating a query's expressions for some entities at some times, in bounded memory.

Every value is a float64. A condition is 1 or 0. NaN is a gap, or a condition that is neither true nor false.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa

from dist_gnn.errors import UserError
from dist_gnn.files.scratch import Arrays, digest, joined_arrays
from dist_gnn.loader.examples.queries.query import (
    Aggregate,
    Comparison,
    Events,
    Expression,
    Query,
    QueryColumn,
    values_in,
)
from dist_gnn.store.history import first_known_at_times, has_versions, later_rows
from dist_gnn.store.indexes.far_sums import FarSums, far_digits, near
from dist_gnn.store.indexes.keys import nodes_by_key, places_by_key
from dist_gnn.store.indexes.node_arrays import by_node, key_hashes, mapped_arrays, node_times
from dist_gnn.store.indexes.outgoing import RelationStep, outgoing
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.sorted_arrays import LOW_HALF, NONE, latest_by, ranges, timed_keys, union
from dist_gnn.store.times import scan_edges
from dist_gnn.tables.cells.parsing import read_values
from dist_gnn.tables.cells.times import known_at_times
from dist_gnn.tables.cells.values import as_integers, is_date, is_text, places_among
from dist_gnn.tables.schema.definition import NO_TIME

EVENTUALLY = sys.float_info.max  # a label is made from the values that are known in the end
_MOST_PAIRS = 1 << 16  # of an event and an example, at a time
_ORDERS = {"<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal}

Convert = Callable[[pa.Array], np.ndarray]


def as_numbers(column: pa.Array) -> np.ndarray:
    column = read_values(column, "number", ".") if is_text(column) else column
    column = column.cast(pa.int64()) if is_date(column) else column
    values = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return np.where(values == NO_TIME, np.nan, values)


def _identities(column: pa.Array) -> np.ndarray:
    """A number that equal values share: 53 bits of a hash."""
    return np.where(column.is_valid(), key_hashes(column.cast(pa.string()).fill_null("")) >> 11, np.nan)


def is_among(words: Sequence[float | str], column: pa.Array) -> np.ndarray:
    text = pa.array(words, pa.string())
    choices = pa.concat_arrays([text, as_integers(text).cast(pa.string()).drop_null()])
    return np.where(column.is_valid(), places_among(column.cast(pa.string()), choices).is_valid(), np.nan)


def _link_targets(stored: StoredGraph, relation: int) -> np.ndarray:
    """The node that each node's link leads to, or -1."""

    def pieces(stored: StoredGraph) -> Iterator[Arrays]:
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

    return mapped_arrays(stored, f"link-targets-{relation}", pieces)["targets"]


def node_values(
    stored: StoredGraph, field: QueryColumn, convert: Convert, nodes: np.ndarray, times: np.ndarray | float
) -> np.ndarray:
    """A column of these nodes, as it was known at their times."""
    of = field.node_type
    assert of is not None
    how = (
        (convert.func.__name__, *map(repr, convert.args))
        if isinstance(convert, partial)
        else convert.__name__
    )
    name = f"values-{digest(of, field.name, how)}"
    values = by_node(stored, field.name, [of], convert, np.float64(np.nan), name)[nodes]
    known = (
        first_known_at_times(stored, of, field.known_at)[nodes]
        if field.known_at
        else np.full(len(nodes), NO_TIME)
    )

    def pieces(stored: StoredGraph) -> Iterator[Arrays]:
        found = joined_arrays(
            {
                "keys": timed_keys(rows["node"].to_numpy(), rows["known_from"].to_numpy()),
                "values": convert(rows[field.name]),
                "known": known_at_times(rows[field.known_at])
                if field.known_at
                else np.full(len(rows), NO_TIME),
            }
            for rows in later_rows(stored, of, [field.name, *filter(None, [field.known_at])])
        )
        order = found["keys"].argsort(kind="stable")
        yield {name: array[order] for name, array in found.items()}

    if field.name.startswith("x_") and has_versions(stored, of):
        later = mapped_arrays(stored, f"later-{name}", pieces)
        is_later, places = latest_by(later["keys"], nodes, times)
        values[is_later] = later["values"][places[is_later]]
        known[is_later] = later["known"][places[is_later]]
    return np.where((known <= times) & (nodes >= 0), values, np.nan)


def _edge_columns(aggregate: Aggregate) -> list[str]:
    fields = [aggregate.field, *values_in(aggregate.where)]
    return [each.name for each in fields if isinstance(each, QueryColumn) and each.node_type is None]


def scan_events(
    stored: StoredGraph, events: Events, entities: range, columns: Sequence[str] = ()
) -> Iterator[pa.RecordBatch]:
    """These entities' events: their edges, with `entity` and `at`.

    They come by entity if the graph has them so.
    """
    edge_types = stored.manifest.metagraph.edge_types_of(events.relation)
    direction = stored.manifest.relations[events.relation].direction
    is_mirrored = events.entity_end == "src" and direction != "forward"
    is_sorted = events.entity_end == "dst" or is_mirrored
    nodes = entities if is_sorted else range(stored.manifest.size)
    batches = scan_edges(stored, columns, nodes, edge_types[-1 if is_mirrored else 0])
    for rows in (
        each[start : start + _MOST_PAIRS] for each in batches for start in range(0, len(each), _MOST_PAIRS)
    ):
        rows = rows.rename_columns({"src": "dst", "dst": "src"}) if is_mirrored else rows
        if events.node_type is None:
            times = rows["time" if "time" in rows.schema.names else "since"]
        else:
            times = pa.array(node_times(stored)[rows["src"].to_numpy()])
        yield rows.append_column("entity", rows[events.entity_end]).append_column("at", times)


def _pairs(firsts: np.ndarray, counts: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each event, beside each of the `counts` examples from its first on."""
    total = counts.cumsum()
    cuts = total.searchsorted(np.arange(0, total[-1] if len(total) else 0, _MOST_PAIRS), side="right")
    for start, stop in pairwise([*cuts, len(counts)]):
        yield (
            np.arange(start, stop).repeat(counts[start:stop]),
            ranges(firsts[start:stop], counts[start:stop]),
        )


def _rounded(sums: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Drops the digits that depend on the order of adding, so that 0.1 + 0.2 is 0.3."""
    scale = 10 ** (12 - np.ceil(np.log10(sizes.clip(min=1e-200))))
    return np.where(sums == sums.round(), sums, (sums * scale).round() / scale)


@dataclass(frozen=True)
class RowsAt:
    """Some nodes or edges, each at a time. Entities must be sorted by node and time."""

    stored: StoredGraph
    nodes: np.ndarray
    times: np.ndarray
    edges: pa.RecordBatch | None = None

    def column(self, field: QueryColumn, convert: Convert = as_numbers) -> np.ndarray:
        nodes = self.nodes
        if self.edges is not None and field.node_type is None:
            return convert(self.edges[field.name])
        if self.edges is not None and isinstance(field.via, str):
            nodes = self.edges[field.via].to_numpy()
        elif isinstance(field.via, int):
            nodes = _link_targets(self.stored, field.via)[nodes]
        return node_values(self.stored, field, convert, nodes, self.times)

    def events(self, aggregate: Aggregate) -> Iterator[tuple[np.ndarray, "RowsAt"]]:
        """The events in each entity's window that pass the aggregate's WHERE, beside that entity's row."""
        starts, stops = (
            timed_keys(self.nodes, self.times + end) for end in (aggregate.start, aggregate.stop)
        )
        entities = range(self.nodes[0], self.nodes[-1] + 1) if len(self.nodes) else range(0)
        for edges in scan_events(self.stored, aggregate.events, entities, _edge_columns(aggregate)):
            # An event without a time has always been there, so only an endless window holds it.
            keys = timed_keys(edges["entity"].to_numpy(), edges["at"].to_numpy().clip(min=-EVENTUALLY))
            firsts = stops.searchsorted(keys)
            for chosen, rows in _pairs(firsts, starts.searchsorted(keys) - firsts):
                times = self.times[rows] if aggregate.stop <= 0 else np.full(len(rows), EVENTUALLY)
                own = edges.take(chosen)
                if aggregate.where:
                    passes = (
                        RowsAt(self.stored, own["src"].to_numpy(), times, own).value(aggregate.where) == 1
                    )
                    rows, times, own = rows[passes], times[passes], own.filter(passes)
                yield rows, RowsAt(self.stored, own["src"].to_numpy(), times, own)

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
        found = union(*pairs)
        nodes = nodes_by_key(self.stored, field.node_type)[found & LOW_HALF]
        return np.bincount(found >> 32, minlength=len(self.nodes)), nodes.astype(np.int32)

    def _aggregate(self, aggregate: Aggregate) -> np.ndarray:
        function, field = aggregate.function, aggregate.field
        counts, sums, sizes = np.zeros((3, len(self.nodes)))
        far = FarSums(len(self.nodes))
        extremes = np.full(len(self.nodes), np.nan)
        pairs, waiting = [timed_keys(NONE, 0)], 0  # of an example and a value; the first has no repeats
        is_sorted = aggregate.events.entity_end == "dst" or not self.stored.manifest.directed
        for rows, events in self.events(aggregate):
            values = (
                events.column(field, as_numbers if field.is_numeric else _identities)
                if field
                else np.ones(len(rows))
            )
            rows, values = rows[values == values], values[values == values]
            if function in ("sum", "avg"):
                cells, places, digits = far_digits(values)
                far.add(rows[cells], places, digits)
                values = near(values)
            if function == "count_distinct" and len(rows):
                pairs.append(timed_keys(rows, values))
                waiting += len(rows)
                if waiting < len(pairs[0]):  # sorting them all for each batch would take quadratic time
                    continue
                distinct = union(*pairs)
                done = distinct.real.searchsorted(self.nodes.searchsorted(self.nodes[rows[-1]])) * is_sorted
                np.add.at(counts, distinct[:done].real.astype(int), 1)
                pairs, waiting = [distinct[done:]], 0
            elif function in ("min", "max"):
                (np.fmin if function == "min" else np.fmax).at(extremes, rows, values)
            else:
                for total, terms in ((counts, 1), (sums, values), (sizes, np.abs(values))):
                    np.add.at(total, rows, terms)
        np.add.at(counts, union(*pairs).real.astype(int), 1)
        if function in ("sum", "avg"):
            sums = far.plus(sums)
            sizes = np.maximum(sizes, np.abs(sums))
            return _rounded(sums, sizes) / (1 if function == "sum" else np.where(counts, counts, np.nan))
        return extremes if function in ("min", "max") else counts

    def _compared(self, comparison: Comparison) -> np.ndarray:
        value, operator, literals = comparison.value, comparison.operator, comparison.literals
        if isinstance(value, QueryColumn) and not value.is_numeric and operator in ("in", "null"):
            found = self.column(value, partial(is_among, literals))
            return found if operator == "in" else np.isnan(found) * 1.0
        found = self.value(value)
        if operator == "null":
            return np.isnan(found) * 1.0
        holds = np.isin(found, literals) if operator == "in" else _ORDERS[operator](found, literals[0])
        return np.where(np.isnan(found), np.nan, holds)

    def value(self, expression: Expression) -> np.ndarray:
        if isinstance(expression, QueryColumn):
            return self.column(expression)
        if isinstance(expression, Aggregate):
            return self._aggregate(expression)
        if isinstance(expression, Comparison):
            return self._compared(expression)
        operands = np.nan_to_num([self.value(each) for each in expression.operands], nan=0.5)  # as in SQL
        found = {"and": operands.min(0), "or": operands.max(0), "not": 1 - operands[0]}[expression.operator]
        return np.where(found == 0.5, np.nan, found)


def pass_where(stored: StoredGraph, query: Query, nodes: np.ndarray, times: np.ndarray | None) -> np.ndarray:
    """Which of these sorted entities the query covers at their times."""
    if query.where is None:
        return np.ones(len(nodes), bool)
    times = np.full(len(nodes), EVENTUALLY) if times is None else times
    return RowsAt(stored, nodes.astype(np.int64), times).value(query.where) == 1
