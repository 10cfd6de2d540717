"""The later versions of rows that a `Delta` brings, for one type. They leave the past as it was."""

from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa

from dist_gnn.store.history import latest_rows, times_in
from dist_gnn.store.indexes.node_arrays import node_times
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.sorted_arrays import NONE, among, union
from dist_gnn.store.updates.delta_nodes import NodeColumns
from dist_gnn.tables.cells.features import sort_keys
from dist_gnn.tables.cells.times import known_at_times, next_time
from dist_gnn.tables.schema.definition import NO_TIME


def _differ(column: pa.Array) -> np.ndarray:
    """Whether each row but the first differs from the row before it."""
    keys = sort_keys([column])
    return (keys[1:] != keys[:-1]).any(axis=1)


class LaterRows:
    def __init__(self, stored: StoredGraph, of: int) -> None:
        self._stored = stored
        self._of = of
        self._roles = stored.manifest.node_types[of].roles
        self._given = list[pa.RecordBatch]()

    def __bool__(self) -> bool:
        return bool(self._given)

    def add(self, nodes: np.ndarray, columns: Mapping[str, pa.Array]) -> None:
        """`columns` has some features, and may have the rows' `time`."""
        times = columns["time"].to_numpy() if "time" in columns else np.full(len(nodes), NO_TIME)
        is_stored = nodes < self._stored.manifest.size
        is_own = np.zeros(len(nodes), bool)  # such a time does not say when the row changed
        is_own[is_stored] = times[is_stored] == node_times(self._stored)[nodes[is_stored]]
        features = {name: values for name, values in columns.items() if name.startswith("x_")}
        rows = pa.record_batch({"node": nodes, "known_from": np.where(is_own, NO_TIME, times)} | features)
        self._given.append(rows.take(times.argsort(kind="stable")))

    def times(self) -> Iterator[np.ndarray]:
        return (times for rows in self._given for _, times in times_in(rows, self._roles))

    def _fill_in(self, latest: pa.RecordBatch, columns: NodeColumns, before: float) -> dict[str, np.ndarray]:
        """Values that nobody can have seen by `before` need no version: their guard says when they are known.

        Returns the nodes that were filled in, for each column.
        """
        filled = dict[str, np.ndarray]()
        for guard in (each.stored_name for each in self._roles.known_at_columns):
            is_first = latest["known_from"].to_numpy() == NO_TIME  # or an earlier version may have been seen
            waiting = latest["node"].to_numpy()[is_first & (known_at_times(latest[guard]) > before)]
            names = [
                each.stored_name
                for each in self._roles.features
                if guard in (each.known_at, each.stored_name)
            ]
            for rows in (rows for rows in self._given if guard in rows.schema.names):
                waiting = np.setdiff1d(
                    waiting, rows["node"].to_numpy()[known_at_times(rows[guard]) <= before]
                )
            for rows in (rows.filter(among(rows["node"].to_numpy(), waiting)[0]) for rows in self._given):
                columns.set(
                    rows["node"].to_numpy(), {name: rows[name] for name in names if name in rows.schema.names}
                )
            filled |= dict.fromkeys(names, waiting)
        return filled

    def resolve(
        self, columns: NodeColumns, before: float, default: float, at: float | None
    ) -> pa.RecordBatch:
        """Whole rows for `history`. A row that changes nothing is left out.

        A stored node's version is known from `at`, or else from its new time, or else from `default`. That is
        always after `before`, the graph's latest time so far.
        """
        manifest = self._stored.manifest
        given = union(*(rows["node"].to_numpy() for rows in self._given))
        old, new = given[given < manifest.size], given[given >= manifest.size]
        pieces, filled = [], {}
        if len(old):
            pieces.append(latest_rows(self._stored, self._of, old))
            filled = self._fill_in(pieces[0], columns, before) if at is None else {}
        names = [each.stored_name for each in self._roles.features]
        first = {
            name: values.take(own.searchsorted(new)) for name in names for own, values in [columns.get(name)]
        }
        pieces += [pa.record_batch({"node": new, "known_from": np.full(len(new), NO_TIME)} | first)] * bool(
            len(new)
        )
        pieces += self._given
        nodes, times = (
            np.concatenate([rows[name].to_numpy() for rows in pieces]) for name in ("node", "known_from")
        )
        is_given = np.arange(len(nodes)) >= len(given)
        is_stored = is_given & (nodes < manifest.size)
        own = np.where(times[is_stored] > NO_TIME, times[is_stored], default) if at is None else at
        earliest = times[old.searchsorted(nodes[is_stored])].clip(min=next_time(before, manifest.time))
        times[is_stored] = np.maximum(own, earliest)

        order = np.lexsort([times, nodes])
        nodes, times, is_given = nodes[order], times[order], is_given[order]
        # Of the rows that become known at one time, only the last is ever seen.
        is_kept = ~is_given | np.append((nodes[1:] != nodes[:-1]) | (times[1:] != times[:-1]), True)
        found = {"node": nodes[is_kept], "known_from": times[is_kept]}
        is_changed = np.zeros(int(is_kept.sum()), bool)
        for name in names:
            has = np.repeat([name in rows.schema.names for rows in pieces], list(map(len, pieces)))
            last = np.maximum.accumulate(np.where(has[order], np.arange(len(order)), 0))
            values = pa.chunked_array(
                [rows[name].cast(pieces[0][name].type) for rows in pieces if name in rows.schema.names]
            )
            found[name] = values.combine_chunks().take((has.cumsum() - 1)[order[last[is_kept]]])
            is_changed[1:] |= _differ(found[name]) & ~among(nodes[is_kept][1:], filled.get(name, NONE))[0]
        return pa.record_batch(found).filter(is_changed & is_given[is_kept])
