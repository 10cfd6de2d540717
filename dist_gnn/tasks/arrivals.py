"""The new nodes of one call. They are numbered on from the stored ones, as they come."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from dist_gnn.kernels.records import TypedRows
from dist_gnn.store.key_index import KeyIndex
from dist_gnn.store.keys import key_hashes
from dist_gnn.tables.encoder import Encoder
from dist_gnn.tables.features import gaps
from dist_gnn.tables.schema import NO_TIME
from dist_gnn.tables.values import keys_like


class Arrivals:
    def __init__(self, stored_nodes: int, indices: Sequence[KeyIndex], encoders: Sequence[Encoder]) -> None:
        self.first = stored_nodes
        self.count = 0
        self.times = np.empty(0)
        self._indices = indices
        self._encoders = encoders
        self._keys = [[pa.array([], pa.string())] for _ in indices]  # by type, in pieces
        self._nodes = [[np.empty(0, np.int64)] for _ in indices]
        self._features = [[np.empty((0, encoder.width), np.float32)] for encoder in encoders]

    def _comparable(self, node_type: int, keys: pa.Array) -> pa.Array:
        """Text in which 7 and 7.0 are one id, if the type's ids are numbers."""
        typed = keys_like(keys, self._indices[node_type].type)
        text = typed.cast(pa.string())
        return pc.coalesce(text, keys.cast(pa.string())) if typed.null_count else text

    def of_type(self, node_type: int) -> tuple[pa.Array, np.ndarray]:
        """The new keys, as text, and their nodes."""
        return pa.concat_arrays(self._keys[node_type]), np.concatenate(self._nodes[node_type])

    def stored(self, node_type: int, keys: pa.Array) -> np.ndarray:
        index = self._indices[node_type]
        return index.find(keys_like(keys, index.type))

    def find(self, node_type: int, keys: pa.Array) -> np.ndarray:
        """The stored or new node of each key, or -1."""
        found = self.stored(node_type, keys)
        if self.count and (found < 0).any():
            known, nodes = self.of_type(node_type)
            places = pc.index_in(self._comparable(node_type, keys), known).fill_null(-1).to_numpy()
            found[places >= 0] = nodes[places[places >= 0]]
        return found

    def add(
        self,
        node_type: int,
        keys: pa.Array,
        columns: dict[str, pa.Array],
        times: np.ndarray | float = NO_TIME,
    ) -> np.ndarray:
        """`columns` are the features in stored form. Returns the nodes."""
        nodes = self.first + self.count + np.arange(len(keys))
        self.count += len(keys)
        self.times = np.append(self.times, np.broadcast_to(times, len(keys)))
        self._keys[node_type].append(self._comparable(node_type, keys))
        self._nodes[node_type].append(nodes)
        self._features[node_type].append(
            self._encoders[node_type].encode(pa.record_batch({"id": keys} | columns))
        )
        return nodes

    def add_bare(self, node_type: int, keys: pa.Array) -> None:
        """Nodes without features. Their keys may repeat."""
        keys = self._comparable(node_type, keys).unique()
        features = self._encoders[node_type].features
        self.add(node_type, keys, {each.stored_name: gaps(each, len(keys)) for each in features})

    def hashes(self) -> np.ndarray:
        """Those that their keys would have if they were stored."""
        hashes = np.empty(self.count, np.int64)
        for node_type, index in enumerate(self._indices):
            keys, nodes = self.of_type(node_type)
            typed = keys_like(keys, index.type)
            hashes[nodes - self.first] = key_hashes(keys if typed.null_count else typed)
        return hashes

    def rows(self) -> TypedRows:
        types = np.empty(self.count, np.int8)
        index = np.empty(self.count, np.int32)
        for node_type, pieces in enumerate(self._nodes):
            places = np.concatenate(pieces) - self.first
            types[places] = node_type
            index[places] = np.arange(len(places))
        tables = [torch.from_numpy(np.concatenate(pieces)) for pieces in self._features]
        return TypedRows(tables, torch.from_numpy(types), torch.from_numpy(index))
