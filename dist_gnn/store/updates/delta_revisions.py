"""The revisions that a `Delta` brings for one node type. They never change what was known earlier."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dist_gnn.store.as_of import are_known
from dist_gnn.store.history import latest_rows, times_in
from dist_gnn.store.indexes.node_arrays import node_times
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.sorted_arrays import NONE, among, last_of_each, union
from dist_gnn.store.updates.delta_nodes import NodeColumns
from dist_gnn.tables.cells.features import sort_keys
from dist_gnn.tables.cells.times import known_at_times, next_time
from dist_gnn.tables.schema.definition import NO_TIME


def _differ_from_previous(column: pa.Array) -> np.ndarray:
    """Whether each row differs from the row before it. The first row does not."""
    keys = sort_keys([column])
    return np.append(False, (keys[1:] != keys[:-1]).any(axis=1))


def _carried_forward(chunks: Sequence[pa.RecordBatch], name: str, order: np.ndarray) -> pa.Array:
    """A column of the chunks' rows, in this order. A row whose chunk lacks it gets the value before it."""
    columns = [chunk[name].cast(chunks[0][name].type) for chunk in chunks if name in chunk.schema.names]
    has_value = np.concatenate([np.full(len(chunk), name in chunk.schema.names) for chunk in chunks])
    value_of_row = has_value.cumsum() - 1
    last_with_value = np.maximum.accumulate(np.where(has_value[order], np.arange(len(order)), 0))
    return pa.chunked_array(columns).combine_chunks().take(value_of_row[order[last_with_value]])


@dataclass(frozen=True)
class Dating:
    """When an update's changes to stored rows become known."""

    stored: StoredGraph
    latest: float  # the graph's latest time before the update
    default: float  # its latest time after the update
    at: float | None

    @property
    def undated(self) -> float:
        """When a row that has no time becomes known."""
        wished = self.default if self.at is None else self.at
        return max(wished, next_time(self.latest, self.stored.manifest.time))

    def known_from(self, nodes: np.ndarray, times: np.ndarray, last_changes: np.ndarray) -> np.ndarray:
        """For rows of these nodes with these own `times`: `at`, or else their time, or else `default`.

        That is moved, if need be, to after `latest`, and to no earlier than each node's last change.
        """
        # A row that repeats its node's time does not say when it changed, unless a later row follows it.
        order = np.lexsort([times, nodes])
        is_last = np.zeros(len(nodes), bool)
        is_last[order[last_of_each(nodes[order])]] = True
        is_undated = is_last & ((times == NO_TIME) | (times == node_times(self.stored)[nodes]))
        wished = np.where(is_undated, self.default, times) if self.at is None else self.at
        return np.maximum(wished, last_changes.clip(min=next_time(self.latest, self.stored.manifest.time)))


class NewRevisions:
    """Collects changed rows, which may have only some columns, and makes whole revisions of them."""

    def __init__(self, stored: StoredGraph, node_type: int) -> None:
        self._stored = stored
        self._node_type = node_type
        self._roles = stored.manifest.node_types[node_type].roles
        self._given = list[pa.RecordBatch]()

    def add(self, nodes: np.ndarray, columns: Mapping[str, pa.Array]) -> None:
        """Take changed rows of these nodes. `columns` has some features, and may have the rows' `time`."""
        times = columns["time"].to_numpy() if "time" in columns else np.full(len(nodes), NO_TIME)
        features = {name: values for name, values in columns.items() if name.startswith("x_")}
        rows = pa.record_batch({"node": nodes, "known_from": times} | features)
        self._given.append(rows.take(times.argsort(kind="stable")))

    def times(self) -> Iterator[np.ndarray]:
        """The times at which the given rows say that their values become known."""
        for rows in self._given:
            yield from (times for _, times in times_in(rows, self._roles))

    def _still_unseen(self, current: pa.RecordBatch, known_at: str, latest: float) -> np.ndarray:
        """The nodes whose values under this `known_at` column, old or given, are not known by `latest`."""
        # a node with revisions may have shown an earlier value
        is_first_row = current["known_from"].to_numpy() == NO_TIME
        is_unseen = is_first_row & ~are_known(known_at_times(current[known_at]), latest)
        nodes = current["node"].to_numpy()[is_unseen]
        for rows in self._given:
            if known_at in rows.schema.names:
                is_known = are_known(known_at_times(rows[known_at]), latest)
                nodes = np.setdiff1d(nodes, rows["node"].to_numpy()[is_known])
        return nodes

    def _fill_in(self, current: pa.RecordBatch, columns: NodeColumns, latest: float) -> dict[str, np.ndarray]:
        """Write late values that nobody can have seen yet into the nodes' first rows, in `columns`.

        Such values need no revision, as their `known_at` column hides them until their time.
        Returns the nodes that were filled in, for each column.
        """
        filled_in = dict[str, np.ndarray]()
        for known_at in (column.stored_name for column in self._roles.known_at_columns):
            nodes = self._still_unseen(current, known_at, latest)
            names = [
                feature.stored_name
                for feature in self._roles.features
                if known_at in (feature.known_at, feature.stored_name)
            ]
            for rows in self._given:
                unseen = rows.filter(among(rows["node"].to_numpy(), nodes)[0])
                late_values = {name: unseen[name] for name in names if name in unseen.schema.names}
                columns.set(unseen["node"].to_numpy(), late_values)
            filled_in |= dict.fromkeys(names, nodes)
        return filled_in

    def _first_rows(self, new_nodes: np.ndarray, columns: NodeColumns) -> pa.RecordBatch:
        """The first rows of nodes that the delta adds, in the form of revisions."""
        rows = {"node": new_nodes, "known_from": np.full(len(new_nodes), NO_TIME)}
        for feature in self._roles.features:
            nodes, values = columns.get(feature.stored_name)
            rows[feature.stored_name] = values.take(nodes.searchsorted(new_nodes))
        return pa.record_batch(rows)

    def _dated(self, rows: pa.RecordBatch, current: pa.RecordBatch, dating: Dating) -> pa.RecordBatch:
        """The given rows, with the final `known_from` for each row of a stored node."""
        nodes, times = rows["node"].to_numpy(), rows["known_from"].to_numpy().copy()
        is_stored = nodes < self._stored.manifest.size
        places = current["node"].to_numpy().searchsorted(nodes[is_stored])
        last_changes = current["known_from"].to_numpy()[places]
        times[is_stored] = dating.known_from(nodes[is_stored], times[is_stored], last_changes)
        return rows.set_column(1, "known_from", pa.array(times))

    def _changes(
        self,
        current: Sequence[pa.RecordBatch],
        given: Sequence[pa.RecordBatch],
        filled_in: Mapping[str, np.ndarray],
    ) -> pa.RecordBatch:
        """Lay the given rows over each node's `current` row, in time order. Returns the rows that differ."""
        chunks = [*current, *given]
        nodes = np.concatenate([chunk["node"].to_numpy() for chunk in chunks])
        times = np.concatenate([chunk["known_from"].to_numpy() for chunk in chunks])
        order = np.lexsort([times, nodes])  # it is stable, so a node's current row comes first
        nodes, times = nodes[order], times[order]
        is_given = order >= sum(map(len, current))

        # Of the given rows that become known at one time, only the last is ever seen.
        is_last_at_its_time = np.append((nodes[1:] != nodes[:-1]) | (times[1:] != times[:-1]), True)
        is_seen = ~is_given | is_last_at_its_time
        rows = {"node": nodes[is_seen], "known_from": times[is_seen]}
        is_changed = np.zeros(len(rows["node"]), bool)
        for name in (feature.stored_name for feature in self._roles.features):
            rows[name] = _carried_forward(chunks, name, order).filter(is_seen)
            is_filled_in, _ = among(rows["node"], filled_in.get(name, NONE))
            is_changed |= _differ_from_previous(rows[name]) & ~is_filled_in
        return pa.record_batch(rows).filter(is_changed & is_given[is_seen])

    def resolve(self, columns: NodeColumns, dating: Dating | None, fills_in: bool) -> pa.RecordBatch:
        """Whole rows for the `history` table. A row that changes nothing is left out.

        `dating` is None in a graph without time. `fills_in` lets late values go into first rows.
        """
        nodes = union(*(rows["node"].to_numpy() for rows in self._given))
        is_stored = nodes < self._stored.manifest.size
        current = []
        given = self._given
        filled_in = {}
        if is_stored.any():
            stored_rows = latest_rows(self._stored, self._node_type, nodes[is_stored])
            current.append(stored_rows)
            if dating:
                given = [self._dated(rows, stored_rows, dating) for rows in given]
            if dating and fills_in and dating.at is None:
                filled_in = self._fill_in(stored_rows, columns, dating.latest)
        if not is_stored.all():
            current.append(self._first_rows(nodes[~is_stored], columns))
        return self._changes(current, given, filled_in)
