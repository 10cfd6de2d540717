"""Following links: to the row that a link leads to, and along a path of two links, as if it were one."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from dist_gnn.files.arrays import Arrays
from dist_gnn.store.indexes.outgoing import RelationStep, outgoing, taken
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.sorted_arrays import ranges
from dist_gnn.store.times import scan_edges
from dist_gnn.tables.schema.definition import FOREVER, NO_TIME, LinkPath

_MOST_EDGES = 1 << 18  # in memory at once, unless one row has more


def link_spans(edges: pa.RecordBatch) -> Arrays:
    """When each of a link's edges appeared, and when the link began and ended, named as in `Outgoing`."""
    names = edges.schema.names
    return {
        "times": edges["since"].to_numpy(),
        "begins": edges["time"].to_numpy() if "time" in names else np.full(len(edges), NO_TIME),
        "until": edges["until"].to_numpy() if "until" in names else np.full(len(edges), FOREVER),
    }


def linked_at(stored: StoredGraph, link: int, nodes: np.ndarray, times: np.ndarray) -> Arrays:
    """The `destinations` of these nodes' links at the nodes' times, beside their `rows` in `nodes`."""
    edges = outgoing(stored, RelationStep(link)).edges(nodes)
    if "until" not in edges:
        return edges
    at = times[edges["rows"]]
    return taken(edges, np.flatnonzero((edges["begins"] <= at) & (at < edges["until"])))


def _joined(sources: np.ndarray, destinations: np.ndarray, *steps: Arrays) -> pa.RecordBatch:
    """The paths as edges. A path exists while both of its steps do, and is left out if they never do."""

    def combined(name: str, combine: Any, default: float) -> np.ndarray:
        return combine(*(step.get(name, np.full(len(sources), default)) for step in steps))

    begins, until = combined("begins", np.maximum, NO_TIME), combined("until", np.minimum, FOREVER)
    ends = {"dst": destinations.astype(np.int64), "src": sources.astype(np.int64)}
    times = {"since": combined("times", np.maximum, NO_TIME), "time": begins, "until": until}
    return pa.record_batch(ends | times).filter(begins < until)


def path_edges(stored: StoredGraph, path: LinkPath, nodes: range) -> Iterator[pa.RecordBatch]:
    """An edge from each row at the path's start to each of these nodes at its end, sorted by destination."""
    inward = outgoing(stored, RelationStep(path.first, is_reversed=True))
    for chunk in scan_edges(stored, [], nodes, stored.manifest.metagraph.edge_types_of(path.second)[0]):
        groups = inward.counts(chunk["src"].to_numpy()).cumsum() // _MOST_EDGES
        for start, stop in pairwise([0, *np.flatnonzero(np.diff(groups)) + 1, len(chunk)]):
            second = chunk[start:stop]
            first = inward.edges(second["src"].to_numpy())
            first = taken(first, first["rows"].argsort(kind="stable"))
            second = second.take(first["rows"])
            if len(
                edges := _joined(first["destinations"], second["dst"].to_numpy(), first, link_spans(second))
            ):
                yield edges


def new_path_edges(
    stored: StoredGraph, path: LinkPath, first: pa.RecordBatch, second: pa.RecordBatch | None
) -> pa.RecordBatch:
    """The path's edges that begin with a request's `first` edges. A stored or `second` edge follows."""
    middles = first["dst"].to_numpy()
    onward = outgoing(stored, RelationStep(path.second)).edges(middles)
    rows = first.take(onward["rows"])
    chunks = [_joined(rows["src"].to_numpy(), onward["destinations"], link_spans(rows), onward)]
    if second is not None:
        second = second.sort_by("src")
        starts = second["src"].to_numpy().searchsorted(middles)
        counts = second["src"].to_numpy().searchsorted(middles, side="right") - starts
        rows, second = first.take(np.arange(len(first)).repeat(counts)), second.take(ranges(starts, counts))
        ends = rows["src"].to_numpy(), second["dst"].to_numpy()
        chunks.append(_joined(*ends, link_spans(rows), link_spans(second)))
    return pa.concat_batches(chunks)
