"""When nodes and edges came. An edge exists from the latest of its own time and its ends'."""

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dist_gnn.store.changes import changed_edges, changed_values, find_edges, pairs_of, removed_nodes
from dist_gnn.store.history import revision_times, times_in, updated_rows
from dist_gnn.store.key_index import nodes_by_key
from dist_gnn.store.node_arrays import mapped_arrays, node_times, node_types
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.scratch import Arrays
from dist_gnn.store.sorted_arrays import NONE, among, union
from dist_gnn.tables.schema import DAY, NO_TIME, NodeType, Relation, TimeKind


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
        (own, "edges", manifest.metagraph.of_relation(number)[0])
        for number, own in enumerate(manifest.relations)
    ]
    return [each for each in found if "time" in each[0].roles.names]


def _own_times(stored: StoredGraph) -> Iterator[np.ndarray]:
    for _, table, of in timed_tables(stored):
        yield from (rows["time"].to_numpy() for rows in stored.scan(table, ["time"], of=of))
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
        guards = [each.stored_name for each in own.roles.guards]
        batches = [updated_rows(stored, of, guards)]
        for name in guards:
            nodes, values = changed_values(stored, of, name)
            batches.append(pa.record_batch({"node": nodes, name: values}).filter(stored.are_alive()[nodes]))
        yield from (times for rows in batches for _, times in times_in(rows, own.roles))


def time_span(stored: StoredGraph) -> tuple[float, float]:
    """The graph's first and last time. The first may be that of a row which an update removed."""

    def pieces(stored: StoredGraph) -> Iterator[Arrays]:
        if stored.manifest.is_updated:
            old, new = time_span(stored.base), first_and_last(_changed_times(stored))
            if new[1] >= old[1]:  # the usual case; otherwise an update may have removed the last row
                yield {"span": np.array([min(old[0], new[0]), new[1]])}
                return
        yield {"span": np.array(first_and_last(_own_times(stored)))}

    first, last = mapped_arrays(stored, "time-span", pieces)["span"].tolist()
    return first, last


def _distinct_times(stored: StoredGraph) -> np.ndarray:
    """All the graph's times. They are mapped, so that a server has them when the files are gone."""

    def pieces(stored: StoredGraph) -> Iterator[Arrays]:
        return ({"times": np.unique(times)} for times in _own_times(stored))

    return mapped_arrays(stored, "own-times", pieces)["times"]


def end_of_today(kind: TimeKind | None, now: float | None = None) -> float:
    """The last microsecond of today, in UTC. Times that are numbers have no today, so they get infinity."""
    now = time.time() * 1e6 if now is None else now
    return (now // DAY + 1) * DAY - 1 if kind == "date" else np.inf


def latest_among(pieces: Iterable[np.ndarray], limit: float) -> float:
    """The latest time that is not after `limit`, so that a date such as 9999-12-31 moves nobody's prediction.

    If all are after it, as in made-up data, the latest of all.
    """
    past = overall = NO_TIME
    for times in pieces:
        past = times.max(initial=past, where=times <= limit)
        overall = times.max(initial=overall)
    return float(past if past > NO_TIME else overall)


def latest_time(stored: StoredGraph, now: float | None = None) -> float:
    """The graph's latest time that is not after today."""
    limit = end_of_today(stored.manifest.time, now)
    last = time_span(stored)[1]
    if last <= limit:
        return last
    return stored.remembered(("latest", limit), lambda: latest_among([_distinct_times(stored)], limit))
