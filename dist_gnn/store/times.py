"""When nodes and edges came. An edge exists from the latest of its own time and its ends'."""

import time
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from dist_gnn.store.keys import KeyOrder, mapped_arrays
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.scratch import Arrays
from dist_gnn.tables.schema import DAY, NO_TIME, TimeKind


def _time_arrays(stored: StoredGraph) -> Iterator[Arrays]:
    for part in map(range, stored.manifest.bounds, stored.manifest.bounds[1:]):
        times = np.full(len(part), NO_TIME)
        for of in np.flatnonzero(stored.manifest.timed_types).tolist():
            for rows in stored.scan("nodes", ["time"], part, of):
                times[rows["node"].to_numpy() - part.start] = rows["time"].to_numpy()
        yield {"times": times}


def node_times(stored: StoredGraph) -> np.ndarray:
    if not any(stored.manifest.timed_types):
        return np.broadcast_to(NO_TIME, stored.manifest.nodes)
    return mapped_arrays(stored, "times", _time_arrays)["times"]


def in_time_order(stored: StoredGraph, node_type: int) -> tuple[np.ndarray, np.ndarray]:
    """One type's nodes, and their times. Ties are in the order of the keys."""

    def pieces(stored: StoredGraph) -> Iterator[Arrays]:
        nodes = KeyOrder.of(stored, node_type).nodes
        times = node_times(stored)[nodes]
        order = times.argsort(kind="stable")
        yield {"nodes": nodes[order], "times": times[order]}

    arrays = mapped_arrays(stored, f"time-order-{node_type}", pieces)
    return arrays["nodes"], arrays["times"]


def scan_edges(
    stored: StoredGraph, columns: Sequence[str], nodes: range, of: int
) -> Iterator[pa.RecordBatch]:
    """`stored.scan`. In a graph with time, the column `since` says when each edge began to exist."""
    manifest = stored.manifest
    if not manifest.time:
        yield from stored.scan("edges", columns, nodes, of)
        return
    own = ["time"] * ("time" in manifest.relations[manifest.edge_types[of].relation].roles.names)
    times = node_times(stored)
    for rows in stored.scan("edges", ["src", *own, *columns], nodes, of):
        since = np.maximum(times[rows["src"].to_numpy()], times[rows["dst"].to_numpy()])
        yield rows.append_column("since", pa.array(np.maximum(since, rows["time"]) if own else since))


def _span(batches: Iterator[pa.RecordBatch]) -> np.ndarray:
    span = np.array([[np.inf, NO_TIME]])
    for times in (rows["time"].to_numpy() for rows in batches):
        span[0] = times.min(initial=span[0, 0], where=times > NO_TIME), times.max(initial=span[0, 1])
    return span


def _span_arrays(stored: StoredGraph) -> Iterator[Arrays]:
    manifest = stored.manifest
    for of, is_timed in enumerate(manifest.timed_types):
        yield {"types": _span(stored.scan("nodes", ["time"], of=of) if is_timed else iter([]))}
    for number, relation in enumerate(manifest.relations):
        batches = stored.scan("edges", ["time"], of=manifest.metagraph.of_relation(number)[0])
        yield {"relations": _span(batches if "time" in relation.roles.names else iter([]))}


def time_spans(stored: StoredGraph) -> Arrays:
    """The first and last own time of each of the `types` and `relations`. The last may be NO_TIME."""
    return mapped_arrays(stored, "time-spans", _span_arrays)


def _own_times(stored: StoredGraph) -> Iterator[np.ndarray]:
    """Of all rows that have a column for them."""
    manifest = stored.manifest
    tables = [("nodes", of) for of, is_timed in enumerate(manifest.timed_types) if is_timed]
    for number, relation in enumerate(manifest.relations):
        tables += [("edges", manifest.metagraph.of_relation(number)[0])] * ("time" in relation.roles.names)
    return (rows["time"].to_numpy() for table, of in tables for rows in stored.scan(table, ["time"], of=of))


def _distinct_times(stored: StoredGraph) -> np.ndarray:
    """Mapped, so that a server still has them tomorrow, when the graph's files may be gone."""

    def pieces(stored: StoredGraph) -> Iterator[Arrays]:
        return ({"times": np.unique(times)} for times in _own_times(stored))

    return mapped_arrays(stored, "own-times", pieces)["times"]


def end_of_today(kind: TimeKind | None, now: float | None = None) -> float:
    """In UTC. `now` is in microseconds since 1970. Times that are numbers have no today."""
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
    last = max(float(spans[:, 1].max()) for spans in time_spans(stored).values())
    if last <= limit:
        return last
    return stored.remembered(("latest", limit), lambda: latest_among([_distinct_times(stored)], limit))


def earliest_time(stored: StoredGraph) -> float:
    return min(float(spans[:, 0].min()) for spans in time_spans(stored).values())
