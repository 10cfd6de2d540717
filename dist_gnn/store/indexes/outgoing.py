"""A relation's edges by either of their ends. The stored files are sorted only by destination."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa

from dist_gnn.files.arrays import Arrays, joined_arrays
from dist_gnn.store.indexes.node_arrays import mapped_arrays
from dist_gnn.store.reader import AnyGraph, StoredGraph
from dist_gnn.store.sorted_arrays import NONE, among, ranges, reversed_pairs
from dist_gnn.store.times import replaced_edges, scan_edges, time_columns

# edges that are sorted in memory at once; each such group takes a pass over all edges
_SORTED_EDGES = 1 << 24


@dataclass(frozen=True)
class RelationStep:
    """One step along a relation. A reversed one goes from its `dst` to its `src`."""

    relation: int
    is_reversed: bool = False


def taken(arrays: Arrays, rows: np.ndarray) -> Arrays:
    """These rows of each array."""
    return {name: values.take(rows, axis=0) for name, values in arrays.items()}


class Outgoing:
    """The edges of one `RelationStep`, looked up by the node that the step starts from.

    The base's edges are memory-mapped, and the edges from updates are in memory.
    """

    def __init__(
        self,
        stored: AnyGraph,
        step: RelationStep,
        columns: Sequence[str] = (),
        read: Callable[[AnyGraph, pa.RecordBatch], Arrays] = lambda *_: {},
        stale: np.ndarray = NONE,
    ) -> None:
        """`read` makes further arrays from the edges' `columns`.

        At the `stale` nodes, the base's arrays are out of date, so those nodes' edges are read again.
        """
        self._edge_type = stored.manifest.metagraph.edge_types_of(step.relation)[0]
        self._start, self._end = ("dst", "src") if step.is_reversed else ("src", "dst")
        self._columns = ["src", *columns]
        self._read: Callable[..., Arrays] = read
        times = time_columns(stored, self._edge_type)
        name = "-".join(["edges-by", self._start, str(step.relation), *times, *columns])
        self._base = dict(mapped_arrays(stored.base, name, self._sorted))
        self._indptr = self._base.pop("indptr")
        replaced, rows = replaced_edges(stored, self._edge_type, self._columns, stale)
        self._replaced = np.sort(reversed_pairs(replaced)) if step.is_reversed else replaced
        self._new = taken(self._arrays(stored, rows), rows[self._start].to_numpy().argsort(kind="stable"))
        self._new_sources = self._new.pop("sources")

    def _arrays(self, stored: StoredGraph, rows: pa.RecordBatch) -> Arrays:
        arrays = {
            "sources": rows[self._start].to_numpy(),
            "destinations": rows[self._end].to_numpy().astype(np.int32),
        }
        if stored.manifest.time:
            arrays["times"] = rows["since"].to_numpy()
        if "until" in rows.schema.names:
            arrays |= {"begins": rows["time"].to_numpy(), "until": rows["until"].to_numpy()}
        return arrays | self._read(stored, rows)

    def _sorted(self, stored: StoredGraph) -> Iterator[Arrays]:
        """`indptr`, and then the edges' arrays by source and time, for one range of sources at a time."""
        size = stored.manifest.size
        indptr = np.zeros(size + 1, np.int64)
        for rows in stored.scan("edges", ["src"], type_index=self._edge_type):
            np.add.at(indptr[1:], rows[self._start].to_numpy(), 1)
        yield {"indptr": np.cumsum(indptr, out=indptr)}
        cuts = np.searchsorted(indptr, np.arange(0, indptr[-1], _SORTED_EDGES))
        for start, stop in pairwise([*cuts, size]):
            chunks = []
            for rows in scan_edges(stored, self._columns, range(size), self._edge_type):
                chunk = self._arrays(stored, rows)
                is_in_range = (chunk["sources"] >= start) & (chunk["sources"] < stop)
                chunks.append(taken(chunk, np.flatnonzero(is_in_range)))
            edges = joined_arrays(chunks)
            del chunks
            sources = edges.pop("sources")
            yield taken(edges, np.lexsort([edges.get("times", sources), sources]))

    def _edge_ranges(self, sources: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """The starts and sizes of these sources' edges: in the base, and then in the updates."""
        old = [self._indptr[(sources + end).clip(max=len(self._indptr) - 1)] for end in (0, 1)]
        new = [self._new_sources.searchsorted(sources + end) for end in (0, 1)]
        return [(starts, stops - starts) for starts, stops in (old, new)]

    def counts(self, sources: np.ndarray) -> np.ndarray:
        """An upper bound on the number of edges of each source."""
        (_, old), (_, new) = self._edge_ranges(sources.astype(np.int64))
        return old + new

    def edges(self, sources: np.ndarray) -> Arrays:
        """These sources' edges, as named arrays.

        They are `rows` (each edge's index into `sources`), `destinations`, `times` if the graph has time,
        `begins` and `until` if the link has a history, and the arrays that `read` made.
        """
        sources = sources.astype(np.int64)
        layers = self._base or taken(self._new, NONE), self._new
        old, new = (
            taken(arrays, ranges(starts, sizes)) | {"rows": np.arange(len(sources)).repeat(sizes)}
            for arrays, (starts, sizes) in zip(layers, self._edge_ranges(sources), strict=True)
        )
        if not len(self._replaced):
            return old
        pairs = old["destinations"].astype(np.int64) << 32 | sources[old["rows"]]
        return joined_arrays([taken(old, np.flatnonzero(~among(pairs, self._replaced)[0])), new])


def outgoing(stored: StoredGraph, step: RelationStep) -> Outgoing:
    """The edges of this step, indexed once for each opened graph."""
    return stored.remembered(step, lambda: Outgoing(stored, step))
