"""A relation's edges by either of their ends. The stored files are sorted only by destination."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa

from dist_gnn.files.scratch import Arrays, joined_arrays
from dist_gnn.store.indexes.node_arrays import mapped_arrays
from dist_gnn.store.reader import AnyGraph, StoredGraph
from dist_gnn.store.sorted_arrays import NONE, among, ranges, reversed_pairs
from dist_gnn.store.times import replaced_edges, scan_edges

_SORTED_EDGES = 1 << 24  # in memory at once; each such share takes a pass over the edges


@dataclass(frozen=True)
class RelationStep:
    """One step along a relation. A reversed one goes from its `dst` to its `src`."""

    relation: int
    is_reversed: bool = False


def taken(arrays: Arrays, rows: np.ndarray) -> Arrays:
    return {name: values.take(rows, axis=0) for name, values in arrays.items()}


class Outgoing:
    """The edges of a leg, by their first node. The base's are mapped, and the updates' in memory."""

    def __init__(
        self,
        stored: AnyGraph,
        leg: RelationStep,
        columns: Sequence[str] = (),
        read: Callable[[AnyGraph, pa.RecordBatch], Arrays] = lambda *_: {},
        stale: np.ndarray = NONE,
    ) -> None:
        """`read` makes further arrays from the `columns`. The base's are outdated at `stale` nodes."""
        self._of = stored.manifest.metagraph.edge_types_of(leg.relation)[0]
        self._start, self._end = ("dst", "src") if leg.is_reversed else ("src", "dst")
        self._columns = ["src", *columns]
        self._read: Callable[..., Arrays] = read
        name = "-".join(["edges-by", self._start, str(leg.relation), *columns])
        self._base = dict(mapped_arrays(stored.base, name, self._sorted))
        self._indptr = self._base.pop("indptr")
        replaced, rows = replaced_edges(stored, self._of, self._columns, stale)
        self._replaced = np.sort(reversed_pairs(replaced)) if leg.is_reversed else replaced
        self._new = taken(self._arrays(stored, rows), rows[self._start].to_numpy().argsort(kind="stable"))
        self._new_sources = self._new.pop("sources")

    def _arrays(self, stored: StoredGraph, rows: pa.RecordBatch) -> Arrays:
        return (
            {
                "sources": rows[self._start].to_numpy(),
                "destinations": rows[self._end].to_numpy().astype(np.int32),
            }
            | ({"times": rows["since"].to_numpy()} if stored.manifest.time else {})
            | self._read(stored, rows)
        )

    def _sorted(self, stored: StoredGraph) -> Iterator[Arrays]:
        size = stored.manifest.size
        indptr = np.zeros(size + 1, np.int64)
        for rows in stored.scan("edges", ["src"], type_index=self._of):
            np.add.at(indptr[1:], rows[self._start].to_numpy(), 1)
        yield {"indptr": np.cumsum(indptr, out=indptr)}
        for start, stop in pairwise(
            [*np.searchsorted(indptr, np.arange(0, indptr[-1], _SORTED_EDGES)), size]
        ):
            batches = (
                self._arrays(stored, rows)
                for rows in scan_edges(stored, self._columns, range(size), self._of)
            )
            found = joined_arrays(
                [
                    taken(each, np.flatnonzero((each["sources"] >= start) & (each["sources"] < stop)))
                    for each in batches
                ]
            )
            sources = found.pop("sources")
            yield taken(found, np.lexsort([found.get("times", sources), sources]))

    def _spans(self, sources: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """The starts and sizes of these sources' edges, in the base and among the updates'."""
        old = [self._indptr[(sources + end).clip(max=len(self._indptr) - 1)] for end in (0, 1)]
        new = [self._new_sources.searchsorted(sources + end) for end in (0, 1)]
        return [(starts, stops - starts) for starts, stops in (old, new)]

    def counts(self, sources: np.ndarray) -> np.ndarray:
        """At most how many edges each source has."""
        (_, old), (_, new) = self._spans(sources.astype(np.int64))
        return old + new

    def edges(self, sources: np.ndarray) -> Arrays:
        """The edges' `rows` among these sources, their `destinations`, any `times`, and what `read` gave."""
        sources = sources.astype(np.int64)
        layers = self._base or taken(self._new, NONE), self._new
        old, new = (
            taken(arrays, ranges(starts, sizes)) | {"rows": np.arange(len(sources)).repeat(sizes)}
            for arrays, (starts, sizes) in zip(layers, self._spans(sources), strict=True)
        )
        if not len(self._replaced):
            return old
        pairs = old["destinations"].astype(np.int64) << 32 | sources[old["rows"]]
        return joined_arrays([taken(old, np.flatnonzero(~among(pairs, self._replaced)[0])), new])


def outgoing(stored: StoredGraph, leg: RelationStep) -> Outgoing:
    return stored.remembered(leg, lambda: Outgoing(stored, leg))
