"""When nodes and edges came. An edge exists from the latest of its own time and its ends'."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dist_gnn.files.scratch import Arrays
from dist_gnn.store.changes import changed_edges, changed_values, find_edges, pairs_of, removed_nodes
from dist_gnn.store.history import revision_times, times_in, updated_rows
from dist_gnn.store.indexes.keys import nodes_by_key
from dist_gnn.store.indexes.node_arrays import mapped_arrays, node_times, node_types
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.sorted_arrays import NONE, among, union
from dist_gnn.store.timeline import Timeline
from dist_gnn.tables.schema.definition import DAY, NO_TIME, NodeType, Relation, TimeKind

Times = Callable[[StoredGraph], Iterator[np.ndarray]]

_PIECE = 1 << 20


def in_time_order(stored: StoredGraph, node_type: int) -> tuple[np.ndarray, np.ndarray]:
    """One type's nodes, and their times. Ties are in the order of the keys."""

    def pieces(stored: StoredGraph) -> Iterator[Arrays]:
        nodes = nodes_by_key(stored, node_type)
        times = node_times(stored)[nodes]
        order = times.argsort(kind="stable")
        yield {"nodes": nodes[order], "times": times[order]}

    arrays = mapped_arrays(stored, f"time-order-{node_type}", pieces)
    return arrays["nodes"], arrays["times"]


def time_columns(stored: StoredGraph, of: int) -> list[str]:
    """The columns of an edge type that `with_since` needs."""
    manifest = stored.manifest
    has_own = "time" in manifest.relations[manifest.edge_types[of].relation].roles.names
    return ["src", *["time"] * has_own] if manifest.time else []


def with_since(rows: pa.RecordBatch, times: Any) -> pa.RecordBatch:
    """Adds the column `since`, which says when each edge began to exist. `times` has each node's."""
    since = np.maximum(times[rows["src"].to_numpy()], times[rows["dst"].to_numpy()])
    return rows.append_column(
        "since", pa.array(np.maximum(since, rows["time"]) if "time" in rows.schema.names else since)
    )


def scan_edges(
    stored: StoredGraph, columns: Sequence[str], nodes: range, of: int
) -> Iterator[pa.RecordBatch]:
    """`stored.scan`, with the column `since` if the graph has time."""
    batches = stored.scan("edges", [*time_columns(stored, of), *columns], nodes, of)
    return (with_since(rows, node_times(stored)) for rows in batches) if stored.manifest.time else batches


def replaced_edges(
    stored: StoredGraph, of: int, columns: Sequence[str], nodes: np.ndarray = NONE
) -> tuple[np.ndarray, pa.RecordBatch]:
    """The pairs whose rows in the base are out of date, sorted; and the rows that replace them.

    These are the pairs that updates touched, and all edges of `nodes` and of the nodes whose time changed.
    """
    columns = list(dict.fromkeys(["dst", "src", *time_columns(stored, of), *columns]))
    manifest = stored.manifest
    for node_type in np.flatnonzero(manifest.timed_types).tolist():
        given, _ = changed_values(stored, node_type, "time")
        given = given[given < manifest.base.size]
        nodes = union(nodes, given[node_times(stored)[given] != node_times(stored.base)[given]])
    nodes = nodes[~among(nodes, removed_nodes(stored))[0]]
    types = node_types(stored)[nodes]
    edge_type = manifest.edge_types[of]
    touched, rows = changed_edges(stored, of, columns)
    others = find_edges(
        stored, of, columns, into=nodes[types == edge_type.dst], out_of=nodes[types == edge_type.src]
    )
    if len(others := others.filter(~among(pairs_of(others), touched)[0])):
        touched, rows = union(touched, pairs_of(others)), pa.concat_batches([rows, others])
    return touched, with_since(rows, node_times(stored)) if manifest.time else rows


def timed_tables(stored: StoredGraph) -> list[tuple[NodeType | Relation, str, int]]:
    """Each type and relation with a column of times, and its table and number for `scan`."""
    manifest = stored.manifest
    found: list[tuple[NodeType | Relation, str, int]] = [
        (own, "nodes", of) for of, own in enumerate(manifest.node_types)
    ]
    found += [
        (own, "edges", manifest.metagraph.edge_types_of(number)[0])
        for number, own in enumerate(manifest.relations)
    ]
    return [each for each in found if "time" in each[0].roles.names]


def _own_times(stored: StoredGraph) -> Iterator[np.ndarray]:
    for _, table, of in timed_tables(stored):
        yield from (rows["time"].to_numpy() for rows in stored.scan(table, ["time"], type_index=of))
    yield from (times for _, times in revision_times(stored))


def first_and_last(pieces: Iterable[np.ndarray]) -> tuple[float, float]:
    """The earliest and the latest of these times. If none is a time, infinity and NO_TIME."""
    first, last = np.inf, NO_TIME
    for times in pieces:
        first, last = times.min(initial=first, where=times > NO_TIME), times.max(initial=last)
    return float(first), float(last)


def _changed_times(stored: StoredGraph) -> Iterator[np.ndarray]:
    for _, table, of in timed_tables(stored):
        if table == "nodes":
            yield node_times(stored)[changed_values(stored, of, "time")[0]]
        else:
            yield changed_edges(stored, of, ["time"])[1]["time"].to_numpy()
    for of, own in enumerate(stored.manifest.node_types):
        guards = [each.stored_name for each in own.roles.known_at_columns]
        batches = [updated_rows(stored, of, guards)]
        for name in guards:
            nodes, values = changed_values(stored, of, name)
            batches.append(pa.record_batch({"node": nodes, name: values}).filter(stored.are_alive()[nodes]))
        yield from (times for rows in batches for _, times in times_in(rows, own.roles))


def _kept(stored: StoredGraph, name: str, make: Callable[[StoredGraph], Timeline]) -> Timeline:
    def opened() -> Timeline:
        arrays = mapped_arrays(stored, f"timeline-{name}", lambda own: iter([{"all": make(own).stretches.T}]))
        return Timeline(stored.manifest.time, arrays["all"].T)

    return stored.remembered(("timeline", name), opened)


def kept_timeline(stored: StoredGraph, name: str, times: Times) -> Timeline:
    """The timeline of these times. Each machine scans them once."""
    return _kept(stored, name, lambda stored: Timeline.of(stored.manifest.time, times(stored)))


def table_timeline(stored: StoredGraph, table: str, of: int) -> Timeline:
    """Of one of the `timed_tables`."""
    return kept_timeline(
        stored,
        f"{table}-{of}",
        lambda own: (rows["time"].to_numpy() for rows in own.scan(table, ["time"], type_index=of)),
    )


def graph_timeline(stored: StoredGraph) -> Timeline:
    """Of all the graph's times. Before its last time, it may still hold rows that an update removed."""

    def make(stored: StoredGraph) -> Timeline:
        if stored.manifest.is_updated:
            new = Timeline.of(stored.manifest.time, _changed_times(stored))
            both = graph_timeline(stored.base) + new
            if new.span[1] == both.span[1] == both.usual[1]:  # the usual case: no removed row can matter
                return both
        return Timeline.of(stored.manifest.time, _own_times(stored))

    return _kept(stored, "graph", make)


def time_range(stored: StoredGraph) -> tuple[float, float]:
    """The graph's first and last time, without its strays."""
    return graph_timeline(stored).usual


def end_of_today(kind: TimeKind | None, now: float | None = None) -> float:
    """The last microsecond of today, in UTC. Times that are numbers have no today, so they get infinity."""
    now = time.time() * 1e6 if now is None else now
    return (now // DAY + 1) * DAY - 1 if kind == "date" else np.inf


def past_timeline(
    stored: StoredGraph, name: str, times: Times, now: float | None = None, new: Sequence[np.ndarray] = ()
) -> Timeline:
    """The `kept_timeline` and the `new` times, up to today. Rows that are dated ahead have not happened yet.

    If all but strays are after today, as in made-up data, none is left out.
    """
    kind = stored.manifest.time
    limit = end_of_today(kind, now)

    def until_today() -> Timeline:
        # They are mapped, so that a server has them tomorrow, when the files may be gone.
        kept = mapped_arrays(
            stored, f"times-{name}", lambda stored: ({"times": piece} for piece in times(stored))
        )["times"]
        pieces = (kept[start : start + _PIECE] for start in range(0, len(kept), _PIECE))
        return Timeline.of(kind, (piece[piece <= limit] for piece in pieces))

    whole = past = kept_timeline(stored, name, times)
    if whole.span[1] > limit:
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
    graph_timeline(stored)  # it has a shortcut after updates
    return past_timeline(stored, "graph", _own_times, now, list(new)).usual


def latest_time(stored: StoredGraph, now: float | None = None, new: Iterable[np.ndarray] = ()) -> float:
    return past_time_range(stored, now, new)[1]
