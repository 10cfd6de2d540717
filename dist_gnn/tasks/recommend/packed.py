"""A pair packed into one int64: the source's row in some list of sources, and then the destination.

Packed pairs sort by row and then by destination, so NumPy's sorting and set functions apply to them.
"""

import numpy as np

from dist_gnn.store.sorted_arrays import LOW_HALF


def packed(rows: np.ndarray, destinations: np.ndarray) -> np.ndarray:
    return rows.astype(np.int64) << 32 | destinations


def source_rows(pairs: np.ndarray) -> np.ndarray:
    return pairs >> 32


def destination_nodes(pairs: np.ndarray) -> np.ndarray:
    return pairs & LOW_HALF


def self_pairs(sources: np.ndarray) -> np.ndarray:
    """Each source, paired with itself as the destination."""
    return packed(np.arange(len(sources)), sources)


def shifted(pairs: np.ndarray, rows: int) -> np.ndarray:
    """The same pairs, with `rows` added to each source's row."""
    return pairs + (int(rows) << 32)


def within(pairs: np.ndarray, rows: slice) -> np.ndarray:
    """The pairs of a slice of the sources, with rows counted from its start. `pairs` are sorted by row."""
    first, stop = pairs.searchsorted([int(rows.start) << 32, int(rows.stop) << 32])
    return shifted(pairs[first:stop], -rows.start)
