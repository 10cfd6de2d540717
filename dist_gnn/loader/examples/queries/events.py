"""Reading the events that a query's aggregates count: the edges or linked rows of each entity."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa

from dist_gnn.loader.examples.queries.query import Events
from dist_gnn.store.indexes.node_arrays import node_times
from dist_gnn.store.indexes.paths import path_edges
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.sorted_arrays import ranges
from dist_gnn.store.times import scan_edges
from dist_gnn.tables.schema.definition import LinkPath

_MOST_PAIRS = 1 << 16  # (event, example) pairs that are in memory at once


def scan_events(
    stored: StoredGraph, events: Events, entities: range, columns: Sequence[str] = ()
) -> Iterator[pa.RecordBatch]:
    """These entities' events, as edges with two more columns: the `entity`, and the time, `at`.

    If the stored edges are sorted by entity, so are the events. Otherwise `entities` is ignored, and the
    events of all entities are yielded.
    """
    edge_types = stored.manifest.metagraph.edge_types_of(events.relation)
    direction = stored.manifest.relations[events.relation].direction
    is_mirrored = events.entity_end == "src" and direction != "forward"
    is_sorted = events.entity_end == "dst" or is_mirrored
    nodes = entities if is_sorted else range(stored.manifest.size)
    if events.through is None:
        chunks = scan_edges(stored, columns, nodes, edge_types[-1 if is_mirrored else 0])
    else:
        chunks = path_edges(stored, LinkPath(events.relation, events.through), nodes)
    for chunk in chunks:
        if is_mirrored:
            chunk = chunk.rename_columns({"src": "dst", "dst": "src"})
        for start in range(0, len(chunk), _MOST_PAIRS):
            rows = chunk[start : start + _MOST_PAIRS]
            if events.node_type is None:
                times = rows["time" if "time" in rows.schema.names else "since"]
            else:
                times = pa.array(node_times(stored)[rows["src"].to_numpy()])
            yield rows.append_column("entity", rows[events.entity_end]).append_column("at", times)


def events_with_examples(firsts: np.ndarray, counts: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Pairs of an event's row and an example's row, in chunks.

    Event i is paired with `counts[i]` examples, from example `firsts[i]` on.
    """
    total = counts.cumsum()
    cuts = total.searchsorted(np.arange(0, total[-1] if len(total) else 0, _MOST_PAIRS), side="right")
    for start, stop in pairwise([*cuts, len(counts)]):
        yield (
            np.arange(start, stop).repeat(counts[start:stop]),
            ranges(firsts[start:stop], counts[start:stop]),
        )
