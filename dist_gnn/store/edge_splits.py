"""The split of each stored edge."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from dist_gnn.store.changes import pairs_of
from dist_gnn.store.indexes.node_arrays import node_hashes
from dist_gnn.store.old_formats import (
    derived_splits,
    lacks_reverse_splits,
    lacks_splits,
    reverse_split_finder,
)
from dist_gnn.store.reader import StoredGraph, split_codes
from dist_gnn.tables.schema.definition import VAL


def split_columns_of_edges(stored: StoredGraph, edge_type: int) -> list[str]:
    """The columns of an edge type that `stored_edge_splits` needs."""
    return [
        "src",
        *(name for name in ("split", "reverse_split") if name in stored.schema("edges", edge_type).names),
    ]


def _reverse_splits(stored: StoredGraph, rows: pa.RecordBatch) -> np.ndarray | None:
    """The split of each edge's reverse. None if the edge type has no reverse splits."""
    if "reverse_split" in rows.schema.names:
        return split_codes(rows["reverse_split"])
    if not lacks_reverse_splits(stored.manifest):
        return None

    def all_splits() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for chunk in stored.scan("edges", ["src", "split"]):
            yield pairs_of(chunk), split_codes(chunk["split"])

    find = stored.remembered("reverse splits", lambda: reverse_split_finder(all_splits()))
    return find(pairs_of(rows))


def stored_edge_splits(
    stored: StoredGraph, edge_type: int, rows: pa.RecordBatch, both_ways: bool = True
) -> np.ndarray:
    """Each edge's split. With `both_ways`, a directed edge without a time is held out if its reverse is."""
    if lacks_splits(rows):
        return derived_splits(rows, node_hashes(stored))
    splits = split_codes(rows["split"])
    if not both_ways or stored.manifest.is_timed(stored.manifest.edge_types[edge_type].relation):
        return splits
    reverse = _reverse_splits(stored, rows)
    if reverse is None:
        return splits
    return np.where(reverse >= VAL, np.maximum(splits, reverse), splits)
