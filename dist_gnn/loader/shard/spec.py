"""What a shard is made from, and how large it will be."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import pyarrow as pa

from dist_gnn.files.scratch import digest
from dist_gnn.kernels.row_format import RowFormat
from dist_gnn.loader.examples.target import TargetedGraph, View
from dist_gnn.loader.features.encoder import Encoder
from dist_gnn.loader.shard.ranges import Ranges
from dist_gnn.loader.sources import NodeTable, feature_tables

INT32_LIMIT = 2**31


def relation_columns(encoders: Sequence[Encoder | None]) -> list[range]:
    """Each relation's columns of the edge features, which have one width for all relations."""
    bounds = list(accumulate((encoder.width if encoder else 0 for encoder in encoders), initial=0))
    return list(map(range, bounds, bounds[1:]))


@dataclass(frozen=True)
class ShardSpec:
    stored: TargetedGraph
    encoders: Sequence[Encoder]  # by node type
    view: View  # a shard serves two views: this one, and `view.with_all_nodes()`
    edge_encoders: Sequence[Encoder | None]  # by relation; None leaves its features out
    serves_training: bool = True  # otherwise only `view.with_all_nodes()` will be asked for

    @property
    def base(self) -> "ShardSpec":
        """The same spec for the graph as it was before any updates."""
        return replace(self, stored=self.stored.base)

    @property
    def hides_nodes(self) -> bool:
        """Whether a view that hides nodes will be asked for."""
        return self.serves_training and self.view.hides_nodes

    def edge_columns(self, edge_type: int) -> list[str]:
        """The stored columns of an edge type that a shard keeps."""
        relation = self.stored.manifest.edge_types[edge_type].relation
        has_weights = "weight" in self.stored.manifest.relations[relation].roles.names
        encoder = self.edge_encoders[relation]
        columns = ["src"]
        if has_weights:
            columns.append("weight")
        if encoder:
            columns += encoder.stored_names
        return columns

    @property
    def all_nodes(self) -> Ranges:
        return Ranges.between(0, self.stored.manifest.size)

    @property
    def edge_width(self) -> int:
        return relation_columns(self.edge_encoders)[-1].stop

    def edge_features(self, relation: int, rows: pa.RecordBatch) -> np.ndarray:
        """Encode a relation's stored columns, in the width that all relations share."""
        features = np.zeros((len(rows), self.edge_width), np.float32)
        if encoder := self.edge_encoders[relation]:
            columns = relation_columns(self.edge_encoders)[relation]
            features[:, columns.start : columns.stop] = encoder.encode(rows)
        return features

    @property
    def formats(self) -> dict[NodeTable, RowFormat]:
        """The format of each feature table whose rows are narrow."""
        tables = zip(feature_tables(self.stored.manifest.metagraph), self.encoders, strict=True)
        return {table: encoder.row_format for table, encoder in tables if encoder.row_format.is_narrow}

    def _key(self, *details: object) -> str:
        """A key in the scratch folder. It starts with the base's fingerprint, which --compact looks for."""
        return f"{self.stored.manifest.base.fingerprint}-{digest(*details)}"

    @property
    def features_key(self) -> str:
        return self._key(*(encoder.model_dump_json() for encoder in self.encoders))

    @property
    def edges_key(self) -> str:
        encoders = [encoder.model_dump_json() if encoder else None for encoder in self.edge_encoders]
        return self._key(self.view, self.stored.target.key_for(self.view), *encoders)

    def index_type(self, nodes: Ranges) -> type[np.signedinteger]:
        """The type of the offsets and sources of these nodes' edges. DGL wants one type for both."""
        manifest = self.stored.manifest
        edges = manifest.edges if manifest.edges < INT32_LIMIT else sum(map(self.stored.edges_at_most, nodes))
        rows = sum(
            min(len(nodes), manifest.nodes_by_type[edge_type.dst]) for edge_type in manifest.edge_types
        )
        return np.int32 if max(edges, 2 * rows + 3) < INT32_LIMIT else np.int64

    def features_size(self, nodes: Ranges) -> int:
        """About how many bytes these nodes' features take."""
        manifest = self.stored.manifest
        counts = zip(manifest.nodes_by_type, self.encoders, strict=True)
        total = sum(count * encoder.row_format.row_bytes for count, encoder in counts)
        return total * len(nodes) // manifest.size

    def edges_size(self, nodes: Ranges) -> int:
        """About how many bytes these nodes' edges take."""
        manifest = self.stored.manifest
        index = np.dtype(self.index_type(nodes)).itemsize
        rows = sum(manifest.nodes_by_type[edge_type.dst] for edge_type in manifest.edge_types)
        per_edge = index + 4 * self.edge_width
        if manifest.weighted:
            per_edge += 4
        if manifest.time:
            per_edge += 12 if manifest.weighted else 8  # its time, and the weight so far
        return (rows * (3 * index + 8) + per_edge * manifest.edges) * len(nodes) // manifest.size
