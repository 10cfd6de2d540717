"""What a shard is made from, and how large it will be."""

import hashlib
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pyarrow as pa

from dist_gnn.store.ranges import Ranges
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.view import View

_LAYOUT_VERSION = 3
INT32_LIMIT = 2**31


class RowEncoder(Protocol):
    @property
    def stored_names(self) -> list[str]: ...
    @property
    def width(self) -> int: ...
    @property
    def halved(self) -> bool: ...
    def model_dump_json(self) -> str: ...
    def encode(self, rows: pa.RecordBatch) -> np.ndarray: ...


def digest(*parts: object) -> str:
    """A key for the scratch folder."""
    return hashlib.sha256(repr((_LAYOUT_VERSION, *parts)).encode()).hexdigest()[:24]


@dataclass(frozen=True)
class ShardSpec:
    stored: StoredGraph
    encoder: RowEncoder
    view: View  # a shard serves two views: this one, and `view.with_all_nodes()`
    edge_width: int  # 0 leaves the edges' features out

    @property
    def all_nodes(self) -> Ranges:
        return Ranges.between(0, self.stored.manifest.nodes)

    @property
    def features_key(self) -> str:
        return digest(self.stored.manifest.fingerprint, self.encoder.model_dump_json())

    @property
    def edges_key(self) -> str:
        return digest(self.stored.manifest.fingerprint, self.view, self.edge_width)

    def index_type(self, nodes: Ranges) -> type[np.signedinteger]:
        """The type of the offsets and sources of these nodes' edges. DGL wants one type for both."""
        edges = self.stored.manifest.edges
        edges = edges if edges < INT32_LIMIT else sum(map(self.stored.edges_at_most, nodes))
        return np.int32 if max(edges, 2 * len(nodes) + 1) < INT32_LIMIT else np.int64

    @property
    def feature_type(self) -> np.dtype:
        return np.dtype(np.float16 if self.encoder.halved else np.float32)

    def features_size(self, nodes: Ranges) -> int:
        return self.feature_type.itemsize * self.encoder.width * len(nodes)

    def edges_size(self, nodes: Ranges) -> int:
        """About how many bytes these nodes' edges take."""
        manifest = self.stored.manifest
        index = np.dtype(self.index_type(nodes)).itemsize
        per_edge = index + 4 * (("weight" in manifest.edge_roles.names) + self.edge_width)
        return int(len(nodes) * (3 * index + 8 + per_edge * manifest.edges / manifest.nodes))
