"""Naming the rows whose times lie far from all others."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from dist_gnn.errors import shown
from dist_gnn.loader.examples.target import GivenLabels, TargetedGraph
from dist_gnn.store.history import revision_times
from dist_gnn.store.indexes.keys import key_reader
from dist_gnn.store.indexes.node_arrays import node_types
from dist_gnn.store.time_spread import TimeSpread
from dist_gnn.store.times import graph_time_spread, table_time_spread, timed_tables
from dist_gnn.tables.cells.times import time_text
from dist_gnn.tables.schema.definition import NO_TIME

_NAMED = 5

Rows = Iterator[tuple[np.ndarray, ...]]  # chunks of (times, nodes), or of (times, sources, destinations)


def _warnings(stored: TargetedGraph, what: str, rows: Rows, first: float, last: float) -> list[str]:
    def key(node: int) -> str:
        return shown(key_reader(stored, int(node_types(stored)[node]))(pa.array([node]))[0].as_py())

    count, named = 0, list[str]()
    kind = stored.manifest.time
    for times, *ends in rows:
        strays = np.flatnonzero((times > NO_TIME) & ((times < first) | (times > last)))
        count += len(strays)
        for row in strays[: _NAMED - len(named)]:
            keys = " to ".join(key(nodes[row]) for nodes in ends)
            named.append(f"{'id' if len(ends) == 1 else 'from'} {keys} at {time_text(times[row], kind)}")
    if not count:
        return []
    if count > _NAMED:
        named.append("…")
    return [
        f"{what} has {count:,} stray time(s): {'; '.join(named)}. "
        f"The others lie from {time_text(first, kind)} to {time_text(last, kind)}. Such rows stay, "
        "but they decide neither the examples' times, the splits nor the default time."
    ]


def _table_warnings(stored: TargetedGraph, name: str, table: str, type_index: int) -> list[str]:
    spread = table_time_spread(stored, table, type_index)
    # A small table has too few rows to show which are strays. So any time after the whole graph's last usual
    # time is a stray too.
    first, last = spread.usual[0], min(spread.usual[1], graph_time_spread(stored).usual[1])
    if (first, last) == spread.full_range:
        return []
    columns = ["time", *(["node"] if table == "nodes" else ["src", "dst"])]
    rows = (
        tuple(batch[name].to_numpy() for name in columns)
        for batch in stored.scan(table, columns, type_index=type_index)
    )
    if first > last:
        first, last = graph_time_spread(stored).usual
    return _warnings(stored, name, rows, first, last)


def has_late_strays(stored: TargetedGraph) -> bool:
    """Whether any stray lies after the graph's last usual time, so that a default prediction misses it."""
    return (
        bool(stored.manifest.time)
        and graph_time_spread(stored).usual[1] < graph_time_spread(stored).full_range[1]
    )


def stray_warnings(stored: TargetedGraph) -> list[str]:
    """A warning for each place with stray times: a table, the changed values, or `labels`."""
    if not stored.manifest.time:
        return []
    warnings = []
    for schema, table, type_index in timed_tables(stored):
        warnings += _table_warnings(stored, schema.name, table, type_index)
    if (whole := graph_time_spread(stored)).usual != whole.full_range:
        changes = ((times, nodes) for nodes, times in revision_times(stored))
        warnings += _warnings(stored, "The history of changed and late values", changes, *whole.usual)
    if isinstance(given := stored.target.labels, GivenLabels) and given.times is not None:
        usual = TimeSpread.from_times(stored.manifest.time, [given.times]).usual
        warnings += _warnings(stored, "`labels`", iter([(given.times, given.nodes)]), *usual)
    return warnings
