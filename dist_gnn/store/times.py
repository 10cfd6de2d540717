"""When nodes and edges began to exist. For an edge, that is the latest of its own and its ends' times."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dist_gnn.files.arrays import Arrays
from dist_gnn.store.changes import changed_edges, changed_values, find_edges, pairs_of, removed_nodes
from dist_gnn.store.history import revision_times, revisions_from_updates, times_in
from dist_gnn.store.indexes.keys import nodes_by_key
from dist_gnn.store.indexes.node_arrays import mapped_arrays, node_times, node_types
from dist_gnn.store.links import ended_in_base, link_changes
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.sorted_arrays import NONE, among, union
from dist_gnn.store.time_spread import TimeSpread
from dist_gnn.tables.schema.definition import DAY, NO_TIME, NodeType, Relation, TimeKind

Times = Callable[[StoredGraph], Iterator[np.ndarray]]

_CHUNK_ROWS = 1 << 20


def in_time_order(stored: StoredGraph, node_type: int) -> tuple[np.ndarray, np.ndarray]:
    """One type's nodes, and their times. Ties are in the order of the keys."""

    def arrays_in_order(stored: StoredGraph) -> Iterator[Arrays]:
        nodes = nodes_by_key(stored, node_type)
        times = node_times(stored)[nodes]
        order = times.argsort(kind="stable")
        yield {"nodes": nodes[order], "times": times[order]}

    arrays = mapped_arrays(stored, f"time-order-{node_type}", arrays_in_order)
    return arrays["nodes"], arrays["times"]


def time_columns(stored: StoredGraph, edge_type: int) -> list[str]:
    """The columns of an edge type that say when an edge exists."""
    manifest = stored.manifest
    if not manifest.time:
        return []
    roles = manifest.relations[manifest.edge_types[edge_type].relation].roles
    if roles.has_history:
        return ["src", "time", "until"]
    return ["src", "time"] if "time" in roles.names else ["src"]


def with_since(rows: pa.RecordBatch, times: Any) -> pa.RecordBatch:
    """Adds the column `since`, which says when each edge began to exist. `times` has each node's time."""
    since = np.maximum(times[rows["src"].to_numpy()], times[rows["dst"].to_numpy()])
    if "time" in rows.schema.names:
        since = np.maximum(since, rows["time"])
    return rows.append_column("since", pa.array(since))


def scan_edges(
    stored: StoredGraph, columns: Sequence[str], nodes: range, edge_type: int
) -> Iterator[pa.RecordBatch]:
    """`stored.scan`, with the column `since` if the graph has time."""
    chunks = stored.scan("edges", [*time_columns(stored, edge_type), *columns], nodes, edge_type)
    return (with_since(rows, node_times(stored)) for rows in chunks) if stored.manifest.time else chunks


def replaced_edges(
    stored: StoredGraph, edge_type: int, columns: Sequence[str], nodes: np.ndarray = NONE
) -> tuple[np.ndarray, pa.RecordBatch]:
    """The pairs whose rows in the base are out of date, sorted; and the rows that replace them.

    These are the pairs that updates touched, and all edges of `nodes` and of the nodes whose time changed.
    They also include the links that have ended, because the base's indexes hold only edges that never end.
    """
    columns = list(dict.fromkeys(["dst", "src", *time_columns(stored, edge_type), *columns]))
    manifest = stored.manifest
    for node_type in np.flatnonzero(manifest.timed_types).tolist():
        given, _ = changed_values(stored, node_type, "time")
        given = given[given < manifest.base.size]
        nodes = union(nodes, given[node_times(stored)[given] != node_times(stored.base)[given]])
    nodes = nodes[~among(nodes, removed_nodes(stored))[0]]
    types = node_types(stored)[nodes]
    ends = manifest.edge_types[edge_type]
    touched, rows = changed_edges(stored, edge_type, columns)
    into, out_of = nodes[types == ends.dst], nodes[types == ends.src]
    others = find_edges(stored, edge_type, columns, ended_in_base(stored, edge_type), into, out_of)
    if len(others := others.filter(~among(pairs_of(others), touched)[0])):
        touched, rows = union(touched, pairs_of(others)), pa.concat_batches([rows, others])
    return touched, with_since(rows, node_times(stored)) if manifest.time else rows


def timed_tables(stored: StoredGraph) -> list[tuple[NodeType | Relation, str, int]]:
    """Each node type and relation that has a column of times, with its table and type index for `scan`."""
    manifest = stored.manifest
    tables = list[tuple[NodeType | Relation, str, int]]()
    for node_type, definition in enumerate(manifest.node_types):
        if "time" in definition.roles.names:
            tables.append((definition, "nodes", node_type))
    for number, relation in enumerate(manifest.relations):
        if "time" in relation.roles.names:
            tables.append((relation, "edges", manifest.metagraph.edge_types_of(number)[0]))
    return tables


def _all_times(stored: StoredGraph) -> Iterator[np.ndarray]:
    for _, table, type_index in timed_tables(stored):
        yield from (rows["time"].to_numpy() for rows in stored.scan(table, ["time"], type_index=type_index))
    yield from (times for _, times in revision_times(stored))


def first_and_last(chunks: Iterable[np.ndarray]) -> tuple[float, float]:
    """The earliest and the latest of these times. If all are NO_TIME, infinity and NO_TIME."""
    first, last = np.inf, NO_TIME
    for times in chunks:
        first, last = times.min(initial=first, where=times > NO_TIME), times.max(initial=last)
    return float(first), float(last)


def _changed_times(stored: StoredGraph) -> Iterator[np.ndarray]:
    """The times that updates brought."""
    yield from (times for _, times in link_changes(stored, only_updates=True))
    for _, table, type_index in timed_tables(stored):
        if table == "nodes":
            yield node_times(stored)[changed_values(stored, type_index, "time")[0]]
        else:
            yield changed_edges(stored, type_index, ["time"])[1]["time"].to_numpy()
    for node_type, definition in enumerate(stored.manifest.node_types):
        known_at_columns = [column.stored_name for column in definition.roles.known_at_columns]
        chunks = [revisions_from_updates(stored, node_type, known_at_columns)]
        for name in known_at_columns:
            nodes, values = changed_values(stored, node_type, name)
            chunks.append(pa.record_batch({"node": nodes, name: values}).filter(stored.are_alive()[nodes]))
        for rows in chunks:
            yield from (times for _, times in times_in(rows, definition.roles))


def _cached_spread(stored: StoredGraph, name: str, make: Callable[[StoredGraph], TimeSpread]) -> TimeSpread:
    """The spread that `make` gives, which each machine makes once and keeps in its scratch folder."""

    def opened() -> TimeSpread:
        arrays = mapped_arrays(
            stored, f"timeline-{name}", lambda graph: iter([{"all": make(graph).stretches.T}])
        )
        return TimeSpread(stored.manifest.time, arrays["all"].T)

    return stored.remembered(("timeline", name), opened)


def kept_time_spread(stored: StoredGraph, name: str, times: Times) -> TimeSpread:
    """The spread of these times. Each machine scans them once."""
    return _cached_spread(
        stored, name, lambda stored: TimeSpread.from_times(stored.manifest.time, times(stored))
    )


def table_time_spread(stored: StoredGraph, table: str, type_index: int) -> TimeSpread:
    """The spread of the times in one of the `timed_tables`."""
    return kept_time_spread(
        stored,
        f"{table}-{type_index}",
        lambda graph: (
            rows["time"].to_numpy() for rows in graph.scan(table, ["time"], type_index=type_index)
        ),
    )


def graph_time_spread(stored: StoredGraph) -> TimeSpread:
    """The spread of all the graph's times. It may still count removed rows, but its last time is exact."""

    def make(stored: StoredGraph) -> TimeSpread:
        if stored.manifest.is_updated:
            new = TimeSpread.from_times(stored.manifest.time, _changed_times(stored))
            both = graph_time_spread(stored.base) + new
            if (
                new.full_range[1] == both.full_range[1] == both.usual[1]
            ):  # the usual case: no removed row can matter
                return both
        return TimeSpread.from_times(stored.manifest.time, _all_times(stored))

    return _cached_spread(stored, "graph", make)


def time_range(stored: StoredGraph) -> tuple[float, float]:
    """The graph's first and last time, without its strays."""
    return graph_time_spread(stored).usual


def end_of_today(kind: TimeKind | None, now: float | None = None) -> float:
    """The last microsecond of today, in UTC. Times that are numbers have no today, so they get infinity."""
    now = time.time() * 1e6 if now is None else now
    return (now // DAY + 1) * DAY - 1 if kind == "date" else np.inf


def past_time_spread(
    stored: StoredGraph, name: str, times: Times, now: float | None = None, new: Sequence[np.ndarray] = ()
) -> TimeSpread:
    """The spread of these `times` and the `new` ones, up to today. Rows dated ahead have not happened yet.

    If all rows except strays are dated after today, as in made-up data, no row is left out.
    """
    kind = stored.manifest.time
    limit = end_of_today(kind, now)

    def until_today() -> TimeSpread:
        # The times are copied to the scratch folder. A server needs them again tomorrow, when the graph's
        # files may be gone.
        kept = mapped_arrays(
            stored, f"times-{name}", lambda stored: ({"times": chunk} for chunk in times(stored))
        )["times"]
        chunks = (kept[start : start + _CHUNK_ROWS] for start in range(0, len(kept), _CHUNK_ROWS))
        return TimeSpread.from_times(kind, (chunk[chunk <= limit] for chunk in chunks))

    whole = past = kept_time_spread(stored, name, times)
    if whole.full_range[1] > limit:
        past = stored.remembered(("past", name, limit), until_today)
    added = np.concatenate([np.empty(0), *new])
    if past is whole and (added <= limit).all():
        return whole.with_times([added])
    whole = whole.with_times([added])
    return whole if whole.usual[0] > limit else past.with_times([added[added <= limit]])


def past_time_range(
    stored: StoredGraph, now: float | None = None, new: Iterable[np.ndarray] = ()
) -> tuple[float, float]:
    """The first and last time of the graph and of these `new` rows. Strays and the future are left out."""
    # caches the spread for the next line, usually without a full scan after updates
    graph_time_spread(stored)
    return past_time_spread(stored, "graph", _all_times, now, list(new)).usual


def latest_time(stored: StoredGraph, now: float | None = None, new: Iterable[np.ndarray] = ()) -> float:
    """The last time of the graph and of these `new` rows. Strays and the future are left out."""
    return past_time_range(stored, now, new)[1]
