"""A machine's range of nodes, streamed from Parquet into memory-mapped arrays.

| array | shape | holds |
| --- | --- | --- |
| features | (n, width) | encoded rows |
| sources, weights, edge_features | (edges, …) | each node's incoming edges, those that training sees first |
| halves | (2n + 1,) | offsets: row 2v is what training sees of v, and row 2v + 1 the rest |
| indptr | (n + 1,) | every second entry of `halves`: the whole graph |
| training_degrees, degrees | (n,) | weighted in-degrees in the two views |
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Protocol

import numpy as np
import pyarrow as pa

from dist_gnn.store.arrays import open_arrays, write_arrays
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.scratch import Scratch
from dist_gnn.store.splits import hidden_nodes, visible_edges
from dist_gnn.store.view import View

_LAYOUT_VERSION = 1
INT32_LIMIT = 2**31


class RowEncoder(Protocol):
    @property
    def stored_names(self) -> list[str]: ...
    @property
    def width(self) -> int: ...
    def model_dump_json(self) -> str: ...
    def encode(self, rows: pa.RecordBatch) -> np.ndarray: ...


@dataclass(frozen=True)
class ShardSpec:
    stored: StoredGraph
    encoder: RowEncoder
    view: View  # a shard serves two views: this one, and `view.with_all_nodes()`
    edge_width: int  # 0 leaves the edges' features out

    def key(self, nodes: range) -> str:
        parts = (_LAYOUT_VERSION, self.stored.manifest.fingerprint, self.encoder.model_dump_json())
        return hashlib.sha256(repr((*parts, self.view, self.edge_width, nodes)).encode()).hexdigest()[:24]

    def index_type(self, nodes: range) -> type[np.signedinteger]:
        """The type of the shard's offsets and sources. DGL wants one type for both."""
        edges = self.stored.manifest.edges
        edges = edges if edges < INT32_LIMIT else self.stored.edges_at_most(nodes)
        return np.int32 if max(edges, 2 * len(nodes) + 1) < INT32_LIMIT else np.int64

    def size(self, nodes: range) -> int:
        """About how many bytes the shard of these nodes takes."""
        manifest = self.stored.manifest
        index = np.dtype(self.index_type(nodes)).itemsize
        per_edge = index + 4 * (("weight" in manifest.edge_roles.names) + self.edge_width)
        per_node = 4 * self.encoder.width + 3 * index + 8
        return int(len(nodes) * (per_node + per_edge * manifest.edges / manifest.nodes))


@dataclass(frozen=True)
class Shard:
    folder: Path
    nodes: range
    graph_nodes: int
    arrays: dict[str, np.ndarray]

    @classmethod
    def at(cls, folder: Path, nodes: range, graph_nodes: int) -> "Shard":
        return cls(folder, nodes, graph_nodes, open_arrays(folder))


@contextmanager
def open_shard(spec: ShardSpec, nodes: range, scratch: Scratch) -> Iterator[Shard]:
    """The shard of these nodes, built unless an earlier run left it."""

    def build(folder: Path) -> None:
        spec.stored.verify(nodes)
        write_arrays(folder, chain(_features(spec, nodes), _structure(spec, nodes)))

    with scratch.kept(spec.key(nodes), build, spec.size(nodes)) as folder:
        yield Shard.at(folder, nodes, spec.stored.manifest.nodes)


def _features(spec: ShardSpec, nodes: range) -> Iterator[dict[str, np.ndarray]]:
    yield {"features": np.empty((0, spec.encoder.width), np.float32)}
    step = max(1, (8 << 20) // spec.encoder.width)  # one-hot columns can make rows far wider than stored
    for batch in spec.stored.scan("nodes", spec.encoder.stored_names, nodes):
        for start in range(0, len(batch), step):
            yield {"features": spec.encoder.encode(batch.slice(start, step))}


def _whole_rows(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """The same edges, cut so that no node's edges span two batches."""
    tail = None
    for batch in batches:
        batch = batch if tail is None else pa.concat_batches([tail, batch])
        destinations = batch["dst"].to_numpy()
        cut = np.searchsorted(destinations, destinations[-1])
        tail = batch.slice(cut)
        if cut:
            yield batch.slice(0, cut)
    if tail is not None:
        yield tail


def half_rows(edges: pa.RecordBatch, first_node: int, held_out: np.ndarray) -> np.ndarray:
    """Each edge's row in `halves`. Twice a node's row may not fit in 32 bits."""
    sources = edges["src"].to_numpy()
    destinations = edges["dst"].to_numpy()
    return 2 * (destinations.astype(np.int64) - first_node) + (held_out[sources] | held_out[destinations])


def _structure(spec: ShardSpec, nodes: range) -> Iterator[dict[str, np.ndarray]]:
    manifest = spec.stored.manifest
    index_type = spec.index_type(nodes)
    weighted = "weight" in manifest.edge_roles.names
    held_out = hidden_nodes(spec.stored, spec.view)
    halves = np.zeros(2 * len(nodes) + 1, index_type)
    degrees = np.zeros(2 * len(nodes), np.float32)
    yield {"sources": np.empty(0, index_type)} | ({"weights": np.empty(0, np.float32)} if weighted else {})
    if spec.edge_width:
        yield {"edge_features": np.empty((0, spec.edge_width), np.float32)}
    columns = ["src"]
    if weighted:
        columns.append("weight")
    if spec.edge_width:
        columns.append("features")
    batches = visible_edges(spec.stored, spec.view, columns, nodes)
    for batch in _whole_rows(batch for batch in batches if len(batch)):
        sources = batch["src"].to_numpy()
        rows = half_rows(batch, nodes.start, held_out)
        order = np.argsort(rows, kind="stable")
        weights = batch["weight"].to_numpy() if weighted else None
        first = rows[order[0]]
        counts = np.bincount(rows - first)
        halves[first + 1 : first + 1 + len(counts)] = counts
        degrees[first : first + len(counts)] = np.bincount(rows - first, weights)
        yield {"sources": sources[order].astype(index_type)}
        if weights is not None:
            yield {"weights": weights[order]}
        if spec.edge_width:
            yield {"edge_features": batch["features"].flatten().to_numpy().reshape(len(batch), -1)[order]}
    np.cumsum(halves, out=halves)
    yield {"halves": halves, "indptr": halves[::2]}
    yield {"training_degrees": degrees[::2], "degrees": degrees[::2] + degrees[1::2]}
