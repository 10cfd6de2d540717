"""The target relation's edges by source. The stored files are sorted by destination."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pyarrow as pa

from dist_gnn.store.node_arrays import mapped_arrays
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.scratch import Arrays, joined_arrays
from dist_gnn.store.sorted_arrays import NONE, among, ranges
from dist_gnn.store.splits import are_links, edge_splits, nodes_seen_otherwise, split_columns_of_edges
from dist_gnn.store.target import View
from dist_gnn.store.times import replaced_edges, scan_edges

_SORTED_EDGES = 1 << 24  # in memory at once; each such share takes a pass over the edges


def _columns(stored: StoredGraph) -> list[str]:
    has_labels = "label" in stored.target_relation.roles.names
    return [*split_columns_of_edges(stored, stored.target_edge_type), *["label"] * has_labels]


def _arrays(stored: StoredGraph, rows: pa.RecordBatch) -> Arrays:
    return {
        "sources": rows["src"].to_numpy(),
        "destinations": rows["dst"].to_numpy().astype(np.int32),
        "splits": edge_splits(stored, stored.target_edge_type, rows),
        "are_links": are_links(rows),
    } | ({"times": rows["since"].to_numpy()} if stored.manifest.time else {})


def _taken(arrays: Arrays, rows: np.ndarray) -> Arrays:
    return {name: values[rows] for name, values in arrays.items()}


def _by_source(stored: StoredGraph) -> Iterator[Arrays]:
    of = stored.target_edge_type
    size = stored.manifest.size
    indptr = np.zeros(size + 1, np.int64)
    for rows in stored.scan("edges", ["src"], of=of):
        np.add.at(indptr[1:], rows["src"].to_numpy(), 1)
    yield {"indptr": np.cumsum(indptr, out=indptr)}
    for start, stop in pairwise([*np.searchsorted(indptr, np.arange(0, indptr[-1], _SORTED_EDGES)), size]):
        batches = (_arrays(stored, rows) for rows in scan_edges(stored, _columns(stored), range(size), of))
        found = joined_arrays(
            [_taken(each, (each["sources"] >= start) & (each["sources"] < stop)) for each in batches]
        )
        yield _taken(found, found.pop("sources").argsort(kind="stable"))


class Outgoing:
    """The base's edges are mapped, and the updates' are in memory."""

    def __init__(self, stored: StoredGraph) -> None:
        self._split_times = (
            stored.target.split_times if stored.manifest.is_timed(stored.target.relation) else None
        )
        stored = stored.targeting(replace(stored.target, split_times=None))
        self._base = dict(mapped_arrays(stored.base, f"outgoing-{stored.target.relation}", _by_source))
        self._indptr = self._base.pop("indptr")
        moved = (
            nodes_seen_otherwise(stored, View(hides_held_out_edges=True))
            if stored.manifest.is_updated
            else NONE
        )
        self._replaced, rows = replaced_edges(stored, stored.target_edge_type, _columns(stored), moved)
        self._new = _taken(_arrays(stored, rows), rows["src"].to_numpy().argsort(kind="stable"))
        self._new_sources = self._new.pop("sources")

    def edges(self, sources: np.ndarray) -> Arrays:
        """The edges' `rows` among these sources, `destinations`, `splits`, `are_links` and any `times`."""
        sources = sources.astype(np.int64)
        old_starts, old_stops = (
            self._indptr[(sources + end).clip(max=len(self._indptr) - 1)] for end in (0, 1)
        )
        new_starts, new_stops = (self._new_sources.searchsorted(sources + end) for end in (0, 1))
        old, new = (
            _taken(arrays, ranges(starts, stops - starts))
            | {"rows": np.arange(len(sources)).repeat(stops - starts)}
            for arrays, starts, stops in (
                (self._base or _taken(self._new, NONE), old_starts, old_stops),
                (self._new, new_starts, new_stops),
            )
        )
        is_replaced, _ = among(
            old["destinations"].astype(np.int64) << 32 | sources[old["rows"]], self._replaced
        )
        edges = joined_arrays([_taken(old, ~is_replaced), new])
        if self._split_times:
            edges["splits"] = np.searchsorted(self._split_times, edges["times"], side="right").astype(np.int8)
        return edges


def outgoing(stored: StoredGraph) -> Outgoing:
    key = "outgoing edges", stored.target.relation, stored.target.split_times
    return stored.remembered(key, lambda: Outgoing(stored))
