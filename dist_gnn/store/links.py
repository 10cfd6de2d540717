"""The history of links. In a graph with time, a changed link ends its old edge when its new edge begins.

A link's edge has two times: `time`, at which it began, and `until`, at which it ended. A row's first link
began at NO_TIME, and its current link lasts until `FOREVER`. The files have these columns only where some
link has changed, and `GraphFiles` fills them in elsewhere.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from dist_gnn.store.changes import changed_edges, pairs_of
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.sorted_arrays import NONE, timed_keys, union
from dist_gnn.tables.schema.definition import FOREVER, NO_TIME


def next_change(changes: np.ndarray, nodes: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Each node's first change after its time, or FOREVER. `changes` are sorted `timed_keys`."""
    if not len(changes):
        return np.full(len(nodes), FOREVER)
    places = changes.searchsorted(timed_keys(nodes, times), side="right")
    later = changes.take(places, mode="clip")
    return np.where((places < len(changes)) & (later.real == nodes), later.imag, FOREVER)


def change_times(edges: pa.RecordBatch) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The rows whose link began or ended with one of these edges, and the times of that."""
    for name in ("time", "until"):
        times = edges[name].to_numpy()
        is_change = (times > NO_TIME) & (times < FOREVER)
        yield edges["src"].to_numpy()[is_change], times[is_change]


def link_changes(stored: StoredGraph, only_updates: bool = False) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """All nodes and times at which a link changes."""
    columns = ["src", "time", "until"]
    for number, relation in enumerate(stored.manifest.relations):
        if not relation.roles.has_history:
            continue
        edge_type = stored.manifest.metagraph.edge_types_of(number)[0]
        if only_updates or not stored.base_has("until", edge_type):
            yield from change_times(changed_edges(stored, edge_type, columns)[1])
            continue
        for edges in stored.scan("edges", columns, type_index=edge_type):
            yield from change_times(edges)


def ended_in_base(stored: StoredGraph, edge_type: int) -> np.ndarray:
    """The pairs that have an ended edge in the base, sorted."""
    if not (stored.manifest.time and stored.base_has("until", edge_type)):
        return NONE
    chunks = stored.base.scan("edges", ["src", "until"], type_index=edge_type)
    return union(NONE, *(pairs_of(edges)[edges["until"].to_numpy() < FOREVER] for edges in chunks))
