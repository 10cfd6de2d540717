"""From the user's keys to nodes, and back.

The base's sorted keys are memory-mapped from the scratch folder, and the keys from updates are in memory. So
once a server has opened an index, it no longer needs the stored files.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.files.arrays import Arrays
from dist_gnn.store.changes import changed_values, new_nodes, removed_nodes
from dist_gnn.store.indexes.node_arrays import mapped_arrays, node_hashes
from dist_gnn.store.manifest import key_file
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.sorted_arrays import NONE, among
from dist_gnn.store.writer import DataFolder

GROUP_ROWS = 16_384
_SCANNED = 1 << 20


def write_index(
    folder: DataFolder, node_type: int, groups: Iterable[pa.Table], key_type: pa.DataType, staging: Path
) -> None:
    """Store tables of `id` and `node`, sorted by `id`, each as a row group."""
    with folder.parquet(
        key_file(node_type), pa.schema({"id": key_type, "node": pa.int64()}), staging
    ) as file:
        for group in groups:
            file.write_table(group)


def _sorted_keys(node_type: int, stored: StoredGraph) -> Iterator[Arrays]:
    """The base's keys in order, as `numbers` or as `letters` with `offsets`, beside their `nodes`."""
    letters = 0
    yield {"offsets": np.zeros(1, np.int64), "letters": np.empty(0, np.uint8)}
    yield {"nodes": np.empty(0, np.int32), "numbers": np.empty(0, np.int64)}
    stored.verify_file(key_file(node_type))
    with stored.parquet(key_file(node_type)) as file:
        for rows in file.iter_batches(16 * GROUP_ROWS):
            yield {"nodes": rows["node"].to_numpy().astype(np.int32)}
            if pa.types.is_integer(rows["id"].type):
                yield {"numbers": rows["id"].to_numpy()}
                continue
            offsets, text = _as_bytes(rows["id"])
            yield {"letters": text[offsets[0] : offsets[-1]], "offsets": offsets[1:] - offsets[0] + letters}
            letters += offsets[-1] - offsets[0]


def _as_bytes(text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    _, ends, letters = text.buffers()
    offsets = np.frombuffer(ends, np.int32, len(text) + 1, 4 * text.offset).astype(np.int64)
    return offsets, np.frombuffer(letters or b"", np.uint8)


class KeyIndex:
    """Finds the nodes of one type by their keys."""

    def __init__(self, stored: StoredGraph, node_type: int) -> None:
        self.type = stored.manifest.node_types[node_type].arrow_key_type
        self._base = mapped_arrays(stored.base, f"keys-{node_type}", partial(_sorted_keys, node_type))
        self._removed = removed_nodes(stored)
        new = pa.record_batch({"node": NONE, "id": pa.array([], self.type)})
        if stored.manifest.is_updated:
            added = new_nodes(stored, ["node", "id"], node_type, stored.manifest.new_nodes)
            new = next(added, new).sort_by("id")
        self._new_keys = new["id"].to_numpy(zero_copy_only=False)
        self._new_nodes = new["node"].to_numpy()

    @property
    def largest(self) -> int:
        """The largest integer key, or -1 if there is none."""
        return int(max([-1, *self._base["numbers"][-1:], *self._new_keys[-1:]]))

    def _search(self, keys: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        """Each key's insertion point among the base's sorted keys, and whether it is among them."""
        base = self._base
        if self.type != pa.int64():
            from dist_gnn.store.indexes.hashes import search_texts  # numba is slow to import

            return search_texts(base["offsets"], base["letters"], *_as_bytes(keys))
        wanted = keys.to_numpy()
        places = base["numbers"].searchsorted(wanted)
        if not len(base["numbers"]):
            return places, np.zeros(len(wanted), bool)
        return places, base["numbers"].take(places, mode="clip") == wanted

    def find(self, keys: pa.Array) -> np.ndarray:
        """The node of each key, or -1. The keys have the index's type, and may be null."""
        nodes = np.full(len(keys), -1, np.int64)
        if keys.null_count:
            if keys.null_count < len(keys):
                nodes[np.asarray(keys.is_valid())] = self.find(keys.drop_null())
            return nodes
        places, is_there = self._search(keys)
        nodes[is_there] = self._base["nodes"][places[is_there]]
        if len(self._removed):
            nodes[among(nodes, self._removed)[0]] = -1
        if len(self._new_nodes):
            is_new, rows = among(keys.to_numpy(zero_copy_only=False), self._new_keys)
            nodes[is_new] = self._new_nodes[rows[is_new]]
        return nodes

    def in_key_order(self) -> np.ndarray:
        """The type's nodes, in the order of their keys."""
        nodes = self._base["nodes"]
        if len(self._new_nodes):
            nodes = np.insert(nodes, self._search(pa.array(self._new_keys, self.type))[0], self._new_nodes)
        return nodes[~np.isin(nodes, self._removed)] if len(self._removed) else nodes

    def base_keys(self, places: pa.Array) -> pa.Array:
        """The keys at these places of the base's order."""
        if self.type == pa.int64():
            return pa.array(self._base["numbers"]).take(places)
        buffers = [None, *(pa.py_buffer(self._base[name]) for name in ("offsets", "letters"))]
        return (
            pa.Array.from_buffers(pa.large_string(), len(self._base["nodes"]), buffers)
            .take(places)
            .cast(self.type)
        )


def key_index(stored: StoredGraph, node_type: int) -> KeyIndex:
    return stored.remembered(("index", node_type), lambda: KeyIndex(stored, node_type))


def nodes_by_key(stored: StoredGraph, node_type: int) -> np.ndarray:
    """One type's nodes, in the order of their keys."""
    if not stored.manifest.is_updated:
        return key_index(stored, node_type).in_key_order()
    return mapped_arrays(
        stored,
        f"key-order-{node_type}",
        lambda _: iter([{"nodes": key_index(stored, node_type).in_key_order()}]),
    )["nodes"]


def places_by_key(stored: StoredGraph, node_type: int) -> np.ndarray:
    """Each node's place in `nodes_by_key`, or -1."""

    def chunks(stored: StoredGraph) -> Iterator[Arrays]:
        places = np.full(stored.manifest.size, -1, np.int32)
        places[nodes_by_key(stored, node_type)] = np.arange(stored.manifest.nodes_by_type[node_type])
        yield {"places": places}

    return mapped_arrays(stored, f"key-places-{node_type}", chunks)["places"]


def sample_of_nodes(stored: StoredGraph, node_type: int, count: int) -> np.ndarray:
    """Up to `count` nodes of one type, from all over the graph: the nodes with the lowest hashes."""
    everyone, hashes = nodes_by_key(stored, node_type), node_hashes(stored)
    lowest = np.empty(0, np.int32)
    for start in range(0, len(everyone), _SCANNED):
        nodes = everyone[start : start + _SCANNED]
        if len(lowest) == count:
            nodes = nodes[hashes[nodes] <= hashes[lowest[-1]]]
        nodes = np.append(lowest, nodes)
        lowest = nodes[np.argsort(hashes[nodes], kind="stable")[:count]]
    return lowest


def key_reader(stored: StoredGraph, node_type: int = 0) -> Callable[[pa.Array], pa.Array]:
    """A function from nodes of one type to their keys."""
    index = key_index(stored, node_type)
    places = places_by_key(stored.base, node_type)
    new, new_keys = changed_values(stored, node_type, "id")

    def read(nodes: pa.Array) -> pa.Array:
        numbers = np.asarray(nodes)
        is_new = numbers >= len(places)
        keys = index.base_keys(pa.array(places.take(numbers, mode="clip"), mask=is_new))
        if not is_new.any():
            return keys
        return pc.coalesce(keys, new_keys.take(pa.array(new.searchsorted(numbers), mask=~is_new)))

    return read
