"""Finding nodes by the user's keys."""

import json
import threading
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dist_gnn.errors import Damaged
from dist_gnn.store.changes import new_nodes, removed_nodes
from dist_gnn.store.manifest import key_file
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.scratch import Scratch
from dist_gnn.store.sorted_arrays import NONE, among
from dist_gnn.store.writer import DataFolder

GROUP_ROWS = 16_384
_CACHE_BYTES = 1 << 30
_TOPS = "last_keys"  # of each row group; Parquet's own statistics leave out long text


def write_index(
    folder: DataFolder, node_type: int, groups: Iterable[pa.Table], key_type: pa.DataType, staging: Path
) -> None:
    """Store tables of `id` and `node`, sorted by `id`, each as a row group."""
    tops = []
    with folder.parquet(
        key_file(node_type), pa.schema({"id": key_type, "node": pa.int64()}), staging
    ) as file:
        for group in groups:
            file.write_table(group)
            tops.append(group["id"][-1].as_py())
        file.add_key_value_metadata({_TOPS: json.dumps(tops)})


def _new_keys(stored: StoredGraph, node_type: int) -> tuple[np.ndarray, np.ndarray]:
    """The keys that updates added and did not remove, sorted; and their nodes."""
    for rows in (
        new_nodes(stored, ["node", "id"], node_type, stored.manifest.new_nodes)
        if stored.manifest.is_updated
        else ()
    ):
        rows = rows.sort_by("id")
        return rows["id"].to_numpy(zero_copy_only=False), rows["node"].to_numpy()
    return NONE, NONE


def in_key_order(stored: StoredGraph, node_type: int) -> Iterator[np.ndarray]:
    """One type's nodes, in at least one piece."""
    keys, new = _new_keys(stored, node_type)
    done = 0
    with stored.parquet(key_file(node_type)) as file:
        for rows in file.iter_batches(1 << 20, columns=["node", *["id"] * bool(len(new))]):
            nodes = rows["node"].to_numpy()
            if len(new):
                old = rows["id"].to_numpy(zero_copy_only=False)
                own = slice(done, done := int(np.searchsorted(keys, old[-1])))
                nodes = np.insert(nodes, np.searchsorted(old, keys[own]), new[own])
            yield nodes[~np.isin(nodes, removed_nodes(stored))]
    yield new[done:]


class KeyIndex:
    """Reads only the row groups of the sorted index that can hold the keys asked for.

    It reads from its own copy in the scratch folder, so it outlives the graph's replacement, and an outage.
    """

    def __init__(self, stored: StoredGraph, node_type: int) -> None:
        scratch = stored.scratch or Scratch()
        self._lock = threading.Lock()
        self._name = name = key_file(node_type)
        size = stored.manifest.base.files[name].size
        key = f"keys-{stored.manifest.base.fingerprint}-{node_type}"
        with scratch.kept(key, lambda folder: stored.copy(name, folder / "keys"), size) as folder:
            self._file = pq.ParquetFile(pa.OSFile(str(folder / "keys")), page_checksum_verification=True)
        footer = self._file.metadata
        self.type = stored.manifest.node_types[node_type].arrow_key_type
        key_bytes = 12 if pa.types.is_integer(self.type) else 80  # a text key is a Python object
        group_bytes = key_bytes * GROUP_ROWS + (footer.num_rows and footer.row_group(0).total_byte_size)
        self._group = lru_cache(max(1, _CACHE_BYTES // group_bytes))(self._read_group)
        tops = json.loads(footer.metadata[_TOPS.encode()])
        self._tops = pa.array(tops, self.type).to_numpy(zero_copy_only=False)
        self._removed = removed_nodes(stored)
        self._new_keys, self._new_nodes = _new_keys(stored, node_type)

    @property
    def largest(self) -> int:
        """Of integer keys; -1 if there are none."""
        return int(max([-1, *self._tops[-1:], *self._new_keys[-1:]]))

    def _read_group(self, group: int) -> tuple[np.ndarray, np.ndarray]:
        try:
            with self._lock:
                rows = self._file.read_row_group(group, use_threads=False)
        except (OSError, pa.ArrowException) as error:
            raise Damaged(f"The scratch folder's copy of {self._name} is damaged. Start again.") from error
        return rows["id"].to_numpy(), rows["node"].to_numpy().astype(np.int32)

    def find(self, keys: pa.Array) -> np.ndarray:
        """The node of each key, or -1. The keys have the index's type, and may be null."""
        nodes = np.full(len(keys), -1, np.int64)
        places = np.flatnonzero(keys.is_valid()) if keys.null_count else np.arange(len(keys))
        wanted = (keys.drop_null() if keys.null_count else keys).to_numpy(zero_copy_only=False)
        groups = self._tops.searchsorted(wanted)
        order = groups.argsort(kind="stable")
        starts = groups[order].searchsorted(np.arange(len(self._tops) + 1))
        for group in (starts[1:] > starts[:-1]).nonzero()[0].tolist():
            chosen = order[starts[group] : starts[group + 1]]
            held, their_nodes = self._group(group)
            rows = held.searchsorted(wanted[chosen])
            nodes[places[chosen]] = np.where(held[rows] == wanted[chosen], their_nodes[rows], -1)
        if len(self._removed):
            nodes[among(nodes, self._removed)[0]] = -1
        if len(self._new_nodes):
            is_new, rows = among(wanted, self._new_keys)
            nodes[places[is_new]] = self._new_nodes[rows[is_new]]
        return nodes


def key_index(stored: StoredGraph, node_type: int) -> KeyIndex:
    return stored.remembered(("index", node_type), lambda: KeyIndex(stored, node_type))
