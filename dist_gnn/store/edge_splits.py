"""The split of each stored edge."""

import numpy as np
import pyarrow as pa

from dist_gnn.store.changes import pairs_of
from dist_gnn.store.indexes.node_arrays import node_hashes
from dist_gnn.store.old_formats import hashed_splits_of_format_1, lacks_reverse_splits, reverse_split_finder
from dist_gnn.store.reader import StoredGraph, split_codes
from dist_gnn.tables.schema.definition import VAL


def split_columns_of_edges(stored: StoredGraph, of: int) -> list[str]:
    """The columns of an edge type that `stored_edge_splits` needs."""
    return ["src", *(name for name in ("split", "reverse_split") if name in stored.schema("edges", of).names)]


def stored_edge_splits(
    stored: StoredGraph, of: int, rows: pa.RecordBatch, both_ways: bool = True
) -> np.ndarray:
    """Each edge's split. With `both_ways`, a directed edge without a time is held out if its reverse is."""
    if "split" not in rows.schema.names:
        return hashed_splits_of_format_1(
            *(node_hashes(stored)[rows[end].to_numpy()] for end in ("src", "dst"))
        )
    splits = split_codes(rows["split"])
    if stored.manifest.is_timed(stored.manifest.edge_types[of].relation):
        return splits
    if both_ways and lacks_reverse_splits(stored.manifest):
        edges = (
            (pairs_of(each), split_codes(each["split"])) for each in stored.scan("edges", ["src", "split"])
        )
        reverse = stored.remembered("reverse splits", lambda: reverse_split_finder(edges))(pairs_of(rows))
    elif both_ways and "reverse_split" in rows.schema.names:
        reverse = split_codes(rows["reverse_split"])
    else:
        return splits
    return np.where(reverse >= VAL, np.maximum(splits, reverse), splits)
