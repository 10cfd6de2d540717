"""Arrays with an entry for each node: its type, its key's hash and its time.

They are files in the scratch folder, built once on each machine and then mapped, so they take no private
memory. After an update, the base's arrays are copied, and the changes are written into the copies.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from dist_gnn.files.arrays import Arrays, open_arrays, write_arrays
from dist_gnn.files.scratch import Scratch
from dist_gnn.store.changes import changed_values, removed_nodes
from dist_gnn.store.manifest import TYPE_INDEX
from dist_gnn.store.reader import AnyGraph, StoredGraph
from dist_gnn.tables.schema.definition import NO_TIME

_SCANNED = 1 << 20


def mapped_arrays(stored: AnyGraph, name: str, chunks: Callable[[AnyGraph], Iterator[Arrays]]) -> Arrays:
    """Arrays that are derived from the graph. Each machine writes the `chunks` once, and then maps them."""

    def opened() -> Arrays:
        key = f"{stored.manifest.base.fingerprint}-{name}"
        if stored.manifest.is_updated:
            key = stored.versioned(key)
        scratch = stored.scratch or Scratch()
        with scratch.kept(
            key, lambda folder: write_arrays(folder, chunks(stored)), 12 * stored.manifest.size
        ) as folder:
            return open_arrays(folder)

    return stored.remembered(name, opened)


def by_node(
    stored: StoredGraph,
    column: str,
    types: Sequence[int],
    values: Callable[[pa.Array], np.ndarray],
    default: np.generic,
    name: str,
) -> np.ndarray:
    """`values(column)` for the nodes of these types, and `default` for all others."""

    def from_base(stored: StoredGraph) -> Iterator[Arrays]:
        for part in stored.manifest.parts:
            array = np.full(len(part), default)
            for node_type in types:
                for rows in stored.scan("nodes", [column], part, node_type):
                    array[rows["node"].to_numpy() - part.start] = values(rows[column])
            yield {name: array}

    def patched(stored: StoredGraph) -> Iterator[Arrays]:
        base = mapped_arrays(stored.base, name, from_base)[name]
        array = np.concatenate([base, np.full(len(stored.manifest.new_nodes), default)])
        for node_type in types:
            nodes, changed = changed_values(stored, node_type, column)
            array[nodes] = values(changed)
        if column == "time":
            array[removed_nodes(stored)] = default
        yield {name: array}

    return mapped_arrays(stored, name, patched if stored.manifest.is_updated else from_base)[name]


def node_types(stored: StoredGraph) -> np.ndarray:
    """Each node's type, as int8. A removed node keeps its type."""
    count = len(stored.manifest.node_types)
    if count == 1:
        return np.broadcast_to(np.int8(0), stored.manifest.size)

    def chunks(stored: StoredGraph) -> Iterator[Arrays]:
        with stored.parquet(TYPE_INDEX) as file:
            yield from ({"types": rows["type"].to_numpy()} for rows in file.iter_batches(_SCANNED))
        new = np.zeros(len(stored.manifest.new_nodes), np.int8)
        if len(new):
            for node_type in range(count):
                new[changed_values(stored, node_type, "id")[0] - stored.manifest.base.size] = node_type
        yield {"types": new}

    return mapped_arrays(stored, "types", chunks)["types"]


def node_times(stored: StoredGraph) -> np.ndarray:
    """Each node's time. It is NO_TIME for a node that has always existed, and for a removed one."""
    timed = np.flatnonzero(stored.manifest.timed_types).tolist()
    if not timed:
        return np.broadcast_to(NO_TIME, stored.manifest.size)
    return by_node(stored, "time", timed, np.asarray, np.float64(NO_TIME), "node-times")


def key_hashes(keys: pa.Array) -> np.ndarray:
    from pandas.util import hash_array

    return hash_array(keys.to_numpy(zero_copy_only=False)).view(np.int64)


def node_hashes(stored: StoredGraph) -> np.ndarray:
    """A hash of each node's key. Random choices based on these hashes do not depend on the partitioning."""
    types = range(len(stored.manifest.node_types))
    return by_node(stored, "id", types, key_hashes, np.int64(0), "hashes")
