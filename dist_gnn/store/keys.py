"""All nodes' types and keys, for those who meet any node of the graph.

They are files in the scratch folder, built once on each machine and then mapped. So they take no private
memory, and only the pages that are read take any at all.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from dist_gnn.store.key_index import in_key_order
from dist_gnn.store.manifest import TYPE_INDEX, numbered
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.scratch import Arrays, Scratch, open_arrays, write_arrays

_SCANNED = 1 << 20


def mapped_arrays(
    stored: StoredGraph, name: str, pieces: Callable[[StoredGraph], Iterator[Arrays]]
) -> Arrays:
    def opened() -> Arrays:
        key = f"{stored.manifest.fingerprint}-{name}"
        scratch = stored.scratch or Scratch()
        with scratch.kept(
            key, lambda folder: write_arrays(folder, pieces(stored)), 12 * stored.manifest.nodes
        ) as folder:
            return open_arrays(folder)

    return stored.remembered(name, opened)


def _type_arrays(stored: StoredGraph) -> Iterator[Arrays]:
    if stored.manifest.is_updated:
        types = np.empty(stored.manifest.nodes, np.int8)
        for of in range(len(stored.manifest.node_types)):
            for rows in stored.scan("nodes", [], of=of):
                types[rows["node"].to_numpy()] = of
        yield {"types": types}
        return
    with stored.parquet(TYPE_INDEX) as file:
        yield from ({"types": rows["type"].to_numpy()} for rows in file.iter_batches(_SCANNED))


def node_types(stored: StoredGraph) -> np.ndarray:
    """Each node's type, as int8."""
    if len(stored.manifest.node_types) == 1:
        return np.broadcast_to(np.int8(0), stored.manifest.nodes)
    return mapped_arrays(stored, "types", _type_arrays)["types"]


def key_hashes(keys: pa.Array) -> np.ndarray:
    from pandas.util import hash_array

    return hash_array(keys.to_numpy(zero_copy_only=False)).view(np.int64)


def _order_arrays(stored: StoredGraph) -> Iterator[Arrays]:
    types = range(len(stored.manifest.node_types))
    for part in map(range, stored.manifest.bounds, stored.manifest.bounds[1:]):
        hashes = np.zeros(len(part), np.int64)
        for rows in (rows for of in types for rows in stored.scan("nodes", ["id"], part, of)):
            hashes[rows["node"].to_numpy() - part.start] = key_hashes(rows["id"])
        yield {"hashes": hashes}
    for of in types:
        yield from ({numbered("nodes", of): nodes.astype(np.int32)} for nodes in in_key_order(stored, of))


@dataclass(frozen=True)
class KeyOrder:
    """Random choices that are made through these do not depend on the parts."""

    nodes: np.ndarray  # those of one type, in the order of their keys
    hashes: np.ndarray  # by node, of all types: int64

    @classmethod
    def of(cls, stored: StoredGraph, node_type: int = 0) -> "KeyOrder":
        arrays = mapped_arrays(stored, "key-order", _order_arrays)
        return cls(arrays[numbered("nodes", node_type)], arrays["hashes"])

    def spread(self, count: int) -> np.ndarray:
        """At most so many of the type's nodes, from all over the graph: those with the lowest hashes."""
        lowest = np.empty(0, np.int32)
        for start in range(0, len(self.nodes), _SCANNED):
            nodes = self.nodes[start : start + _SCANNED]
            if len(lowest) == count:
                nodes = nodes[self.hashes[nodes] <= self.hashes[lowest[-1]]]
            nodes = np.append(lowest, nodes)
            lowest = nodes[np.argsort(self.hashes[nodes], kind="stable")[:count]]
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
    """From nodes of one type to their keys."""
    arrays = mapped_arrays(stored, f"keys-of-type-{node_type}", partial(_key_arrays, node_type))
    known = arrays["nodes"]

    def rows(nodes: pa.Array) -> pa.Array | np.ndarray:
        is_only_type = len(known) == stored.manifest.nodes
        return nodes if is_only_type else np.searchsorted(known, np.asarray(nodes, np.int32))

    if stored.manifest.node_types[node_type].key_type == "integer":
        return lambda nodes: pa.array(arrays["numbers"]).take(rows(nodes))
    buffers = [None, *(pa.py_buffer(arrays[name]) for name in ("offsets", "letters"))]
    keys = pa.Array.from_buffers(pa.large_string(), len(known), buffers)
    return lambda nodes: keys.take(rows(nodes)).cast(pa.string())
