"""All nodes' keys, for tasks on edges, which meet any node of the graph.

They are files in the scratch folder, built once on each machine and then mapped. So they take no private
memory, and only the pages that are read take any at all.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dist_gnn.store.arrays import open_arrays, write_arrays
from dist_gnn.store.manifest import KEY_INDEX
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.scratch import Scratch

_SCANNED = 1 << 20

Arrays = dict[str, np.ndarray]


def _mapped(stored: StoredGraph, name: str, pieces: Callable[[StoredGraph], Iterator[Arrays]]) -> Arrays:
    key = f"{name}-{stored.manifest.fingerprint}"
    scratch = stored.scratch or Scratch()
    with scratch.kept(
        key, lambda folder: write_arrays(folder, pieces(stored)), 12 * stored.manifest.nodes
    ) as folder:
        return open_arrays(folder)


def _order_arrays(stored: StoredGraph) -> Iterator[Arrays]:
    from pandas.util import hash_array

    for rows in stored.scan("nodes", ["id"]):
        yield {"hashes": hash_array(rows["id"].to_numpy(zero_copy_only=False)).view(np.int64)}
    with stored.parquet(KEY_INDEX) as file:
        for group in range(file.num_row_groups):
            yield {"nodes": file.read_row_group(group, ["node"])["node"].to_numpy().astype(np.int32)}


@dataclass(frozen=True)
class KeyOrder:
    """Random choices that are made through these do not depend on the parts."""

    nodes: np.ndarray  # in the order of their keys
    hashes: np.ndarray  # by node: int64

    @classmethod
    def of(cls, stored: StoredGraph) -> "KeyOrder":
        return cls(**_mapped(stored, "key-order", _order_arrays))

    def spread(self, count: int) -> np.ndarray:
        """At most so many nodes, from all over the graph: those with the lowest hashes."""
        lowest = np.empty(0, np.int32)
        for start in range(0, len(self.hashes), _SCANNED):
            hashes = self.hashes[start : start + _SCANNED]
            top = self.hashes[lowest[-1]] if len(lowest) == count else hashes.max()
            nodes = np.append(lowest, start + np.flatnonzero(hashes <= top)).astype(np.int32)
            lowest = nodes[np.argsort(self.hashes[nodes], kind="stable")[:count]]
        return lowest


def _key_arrays(stored: StoredGraph) -> Iterator[Arrays]:
    letters = 0
    yield {"offsets": np.zeros(1, np.int64)}
    for rows in stored.scan("nodes", ["id"]):
        if pa.types.is_integer(rows["id"].type):
            yield {"numbers": rows["id"].to_numpy()}
            continue
        _, ends, text = rows["id"].buffers()
        offsets = np.frombuffer(ends, np.int32)[rows["id"].offset :][: len(rows) + 1].astype(np.int64)
        yield {"letters": np.frombuffer(text, np.uint8)[offsets[0] : offsets[-1]]}
        yield {"offsets": offsets[1:] - offsets[0] + letters}
        letters += offsets[-1] - offsets[0]


def key_reader(stored: StoredGraph) -> Callable[[pa.Array], pa.Array]:
    """From nodes to their keys."""
    arrays = _mapped(stored, "keys-by-node", _key_arrays)
    if "numbers" in arrays:
        return pa.array(arrays["numbers"]).take
    buffers = [None, *(pa.py_buffer(arrays[name]) for name in ("offsets", "letters"))]
    keys = pa.Array.from_buffers(pa.large_string(), stored.manifest.nodes, buffers)
    return lambda nodes: keys.take(nodes).cast(pa.string())
