"""Naming the rows whose times lie far from all others."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from dist_gnn.errors import shown
from dist_gnn.loader.examples.target import GivenLabels, TargetedGraph
from dist_gnn.store.history import revision_times
from dist_gnn.store.indexes.keys import key_reader
from dist_gnn.store.indexes.node_arrays import node_types
from dist_gnn.store.timeline import Timeline
from dist_gnn.store.times import graph_timeline, table_timeline, timed_tables
from dist_gnn.tables.cells.times import time_text
from dist_gnn.tables.schema.definition import NO_TIME

_NAMED = 5

Rows = Iterator[tuple[np.ndarray, ...]]  # batches of times, and of the node or the two ends that each is of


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
    return [
        f"{what} has {count:,} stray time(s): {'; '.join(named)}{'; …' * (count > _NAMED)}. "
        f"The others lie from {time_text(first, kind)} to {time_text(last, kind)}. Such rows stay, "
        "but they decide neither the examples' times, the splits nor the default time."
    ] * bool(count)


def _of_table(stored: TargetedGraph, name: str, table: str, of: int) -> list[str]:
    own = table_timeline(stored, table, of)
    # A table may be too small to tell by itself.
    first, last = own.usual[0], min(own.usual[1], graph_timeline(stored).usual[1])
    if (first, last) == own.span:
        return []
    columns = ["time", *(["node"] if table == "nodes" else ["src", "dst"])]
    rows = (
        tuple(batch[each].to_numpy() for each in columns)
        for batch in stored.scan(table, columns, type_index=of)
    )
    return _warnings(stored, name, rows, *((first, last) if first <= last else graph_timeline(stored).usual))


def has_late_strays(stored: TargetedGraph) -> bool:
    """Whether the default time leaves any strays out."""
    return bool(stored.manifest.time) and graph_timeline(stored).usual[1] < graph_timeline(stored).span[1]


def stray_warnings(stored: TargetedGraph) -> list[str]:
    """For each table, for the changed values, and for the `labels` table."""
    if not stored.manifest.time:
        return []
    found = [
        each for own, table, of in timed_tables(stored) for each in _of_table(stored, own.name, table, of)
    ]
    if (whole := graph_timeline(stored)).usual != whole.span:
        changes = ((times, nodes) for nodes, times in revision_times(stored))
        found += _warnings(stored, "The history of changed and late values", changes, *whole.usual)
    if isinstance(given := stored.target.labels, GivenLabels) and given.times is not None:
        usual = Timeline.of(stored.manifest.time, [given.times]).usual
        found += _warnings(stored, "`labels`", iter([(given.times, given.nodes)]), *usual)
    return found
