"""The rule for a node's values as of a time, for features, queries, windows and updates alike.

1. The row that counts is the node's latest revision up to that time, or else its first row.
2. In that row, a value with a `known_at` column is null until the time in that column.

`history.py` reads the stored revisions.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dist_gnn.files.arrays import Arrays
from dist_gnn.store.sorted_arrays import NONE, latest_by, timed_keys
from dist_gnn.tables.cells.times import known_at_times


def are_known(known_at: np.ndarray, times: np.ndarray | float) -> np.ndarray:
    """Whether each value is known by its entry in `times`. `known_at` says when each becomes known."""
    return known_at <= times


def index_revisions(
    chunks: Iterable[pa.RecordBatch],
    encode: Callable[[pa.RecordBatch], np.ndarray],
    no_values: np.ndarray,
    known_at_columns: Sequence[str],
) -> Iterator[Arrays]:
    """An index of revisions for `look_up`, in chunks to write or to join.

    `encode` gives the values of a chunk's rows, and `no_values` is its result for no rows. The index has:
    - `values` and `known_at_N`, with a row for each revision;
    - `keys`, the revisions' sorted `timed_keys`, and `rows`, the row of each key.
    """
    yield {"values": no_values} | {
        f"known_at_{number}": np.empty(0) for number in range(len(known_at_columns))
    }
    chunk_keys = [timed_keys(NONE, 0)]
    for chunk in chunks:
        chunk_keys.append(timed_keys(chunk["node"].to_numpy(), chunk["known_from"].to_numpy()))
        yield {"values": encode(chunk)}
        for number, name in enumerate(known_at_columns):
            yield {f"known_at_{number}": known_at_times(chunk[name])}
    keys = np.concatenate(chunk_keys)
    order = keys.argsort(kind="stable")
    yield {"keys": keys[order], "rows": order}


class AsOf(NamedTuple):
    """How some nodes' values at their times differ from the nodes' first rows."""

    revised: list[tuple[np.ndarray, np.ndarray]]  # places among the nodes and their values, to apply in order
    are_known: list[np.ndarray]  # a mask over the nodes for each `known_at` column


def look_up(
    nodes: np.ndarray,
    times: np.ndarray | float,
    first_known_at: Sequence[np.ndarray],
    indexes: Sequence[Arrays],
) -> AsOf:
    """Find the revision that holds for each node at its time, and which late values are known by then."""
    revised = []
    for index in indexes:
        is_revised, places = latest_by(index["keys"], nodes, times)
        rows = index["rows"][places[is_revised]]
        revised.append((np.flatnonzero(is_revised), index["values"][rows]))
        for number, known_at in enumerate(first_known_at):
            known_at[is_revised] = index[f"known_at_{number}"][rows]
    return AsOf(revised, [are_known(known_at, times) for known_at in first_known_at])
