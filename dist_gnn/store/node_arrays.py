"""Arrays with an entry for each node: its type, its key, its key's hash and its time.

They are files in the scratch folder, built once on each machine and then mapped, so they take no private
memory. After an update they are copied from the base's, with the changes written in.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.store.changes import changed_values, removed_nodes
from dist_gnn.store.key_index import in_key_order
from dist_gnn.store.manifest import TYPE_INDEX
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.scratch import Arrays, Scratch, open_arrays, write_arrays
from dist_gnn.tables.schema import NO_TIME

_SCANNED = 1 << 20


def mapped_arrays(
    stored: StoredGraph, name: str, pieces: Callable[[StoredGraph], Iterator[Arrays]]
) -> Arrays:
    def opened() -> Arrays:
        key = f"{stored.manifest.base.fingerprint}-{name}"
        key = stored.versioned(key) if stored.manifest.is_updated else key
        scratch = stored.scratch or Scratch()
        with scratch.kept(
            key, lambda folder: write_arrays(folder, pieces(stored)), 12 * stored.manifest.size
        ) as folder:
            return open_arrays(folder)

    return stored.remembered(name, opened)


def _by_node(
    stored: StoredGraph,
    column: str,
    types: Sequence[int],
    values: Callable[[pa.Array], np.ndarray],
    gap: np.generic,
    name: str,
) -> np.ndarray:
    """`values(column)` for the nodes of these types, and `gap` for all others."""

    def of_base(stored: StoredGraph) -> Iterator[Arrays]:
        for part in stored.manifest.parts:
            found = np.full(len(part), gap)
            for of in types:
                for rows in stored.scan("nodes", [column], part, of):
                    found[rows["node"].to_numpy() - part.start] = values(rows[column])
            yield {name: found}

    def patched(stored: StoredGraph) -> Iterator[Arrays]:
        base = mapped_arrays(stored.base, name, of_base)[name]
        found = np.concatenate([base, np.full(len(stored.manifest.new_nodes), gap)])
        for of in types:
            nodes, changed = changed_values(stored, of, column)
            found[nodes] = values(changed)
        if column == "time":
            found[removed_nodes(stored)] = gap
        yield {name: found}

    return mapped_arrays(stored, name, patched if stored.manifest.is_updated else of_base)[name]


def node_types(stored: StoredGraph) -> np.ndarray:
    """As int8. A removed node keeps its type."""
    count = len(stored.manifest.node_types)
    if count == 1:
        return np.broadcast_to(np.int8(0), stored.manifest.size)

    def pieces(stored: StoredGraph) -> Iterator[Arrays]:
        with stored.parquet(TYPE_INDEX) as file:
            yield from ({"types": rows["type"].to_numpy()} for rows in file.iter_batches(_SCANNED))
        new = np.zeros(len(stored.manifest.new_nodes), np.int8)
        for of in range(count) if len(new) else ():
            new[changed_values(stored, of, "id")[0] - stored.manifest.base.size] = of
        yield {"types": new}

    return mapped_arrays(stored, "types", pieces)["types"]


def node_times(stored: StoredGraph) -> np.ndarray:
    """NO_TIME for a node that has always existed, and for a removed one."""
    timed = np.flatnonzero(stored.manifest.timed_types).tolist()
    if not timed:
        return np.broadcast_to(NO_TIME, stored.manifest.size)
    return _by_node(stored, "time", timed, np.asarray, np.float64(NO_TIME), "node-times")


def key_hashes(keys: pa.Array) -> np.ndarray:
    from pandas.util import hash_array

    return hash_array(keys.to_numpy(zero_copy_only=False)).view(np.int64)


def node_hashes(stored: StoredGraph) -> np.ndarray:
    """A hash of each node's key. Random choices that are made from these do not depend on the parts."""
    types = range(len(stored.manifest.node_types))
    return _by_node(stored, "id", types, key_hashes, np.int64(0), "hashes")


def nodes_by_key(stored: StoredGraph, node_type: int) -> np.ndarray:
    """One type's nodes, in the order of their keys."""

    def pieces(stored: StoredGraph) -> Iterator[Arrays]:
        return ({"nodes": nodes.astype(np.int32)} for nodes in in_key_order(stored, node_type))

    return mapped_arrays(stored, f"key-order-{node_type}", pieces)["nodes"]


def places_by_key(stored: StoredGraph, node_type: int) -> np.ndarray:
    """Each node's place in `nodes_by_key`, or -1."""

    def pieces(stored: StoredGraph) -> Iterator[Arrays]:
        places = np.full(stored.manifest.size, -1, np.int32)
        places[nodes_by_key(stored, node_type)] = np.arange(stored.manifest.nodes_by_type[node_type])
        yield {"places": places}

    return mapped_arrays(stored, f"key-places-{node_type}", pieces)["places"]


def sample_of_nodes(stored: StoredGraph, node_type: int, count: int) -> np.ndarray:
    """At most so many of a type's nodes, from all over the graph: those with the lowest hashes."""
    everyone, hashes = nodes_by_key(stored, node_type), node_hashes(stored)
    lowest = np.empty(0, np.int32)
    for start in range(0, len(everyone), _SCANNED):
        nodes = everyone[start : start + _SCANNED]
        if len(lowest) == count:
            nodes = nodes[hashes[nodes] <= hashes[lowest[-1]]]
        nodes = np.append(lowest, nodes)
        lowest = nodes[np.argsort(hashes[nodes], kind="stable")[:count]]
    return lowest


def _key_arrays(node_type: int, stored: StoredGraph) -> Iterator[Arrays]:
    letters = 0
    yield {"offsets": np.zeros(1, np.int64), "letters": np.empty(0, np.uint8)}
    yield {"nodes": np.empty(0, np.int32), "numbers": np.empty(0, np.int64)}
    for rows in stored.scan("nodes", ["id"], of=node_type):
        yield {"nodes": rows["node"].to_numpy().astype(np.int32)}
        if pa.types.is_integer(rows["id"].type):
            yield {"numbers": rows["id"].to_numpy()}
            continue
        _, ends, text = rows["id"].buffers()
        offsets = np.frombuffer(ends, np.int32)[rows["id"].offset :][: len(rows) + 1].astype(np.int64)
        yield {"letters": np.frombuffer(text, np.uint8)[offsets[0] : offsets[-1]]}
        yield {"offsets": offsets[1:] - offsets[0] + letters}
        letters += offsets[-1] - offsets[0]


def key_reader(stored: StoredGraph, node_type: int = 0) -> Callable[[pa.Array], pa.Array]:
    """A function from nodes of one type to their keys."""
    arrays = mapped_arrays(stored.base, f"keys-of-type-{node_type}", partial(_key_arrays, node_type))
    known = arrays["nodes"]
    key_type = stored.manifest.node_types[node_type].arrow_key_type
    first_new = stored.manifest.base.size
    if pa.types.is_integer(key_type):
        keys = pa.array(arrays["numbers"])
    else:
        buffers = [None, *(pa.py_buffer(arrays[name]) for name in ("offsets", "letters"))]
        keys = pa.Array.from_buffers(pa.large_string(), len(known), buffers)
    new, new_keys = changed_values(stored, node_type, "id")

    def read(nodes: pa.Array) -> pa.Array:
        own = np.asarray(nodes, np.int32)
        rows = own if len(known) == first_new else known.searchsorted(own)
        found = keys.take(pa.array(rows, mask=own >= first_new)).cast(key_type)
        if found.null_count:
            found = pc.coalesce(found, new_keys.take(pa.array(new.searchsorted(own), mask=own < first_new)))
        return found

    return read
