"""A shard's arrays, as streams: read from Parquet, or copied from an earlier shard that has those nodes.

| array | shape | holds |
| --- | --- | --- |
| features | (n, width) | encoded rows, in float32 or float16 |
| sources, weights, edge_features | (edges, …) | each node's incoming edges, those that training sees first |
| halves | (2n + 1,) | offsets: row 2v is what training sees of v, and row 2v + 1 the rest |
| indptr | (n + 1,) | every second entry of `halves`: the whole graph |
| training_degrees, degrees | (n,) | weighted in-degrees in the two views |
"""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dist_gnn.store.ranges import Ranges
from dist_gnn.store.shard_spec import ShardSpec
from dist_gnn.store.splits import hidden_nodes, visible_edges

Arrays = dict[str, np.ndarray]

_COPIED_ROWS = 1 << 20


class Run(NamedTuple):
    """Consecutive nodes, and where their arrays come from."""

    nodes: range
    earlier: Arrays | None = None  # None for Parquet
    first_row: int = 0  # in `earlier`

    @property
    def rows(self) -> slice:
        return slice(self.first_row, self.first_row + len(self.nodes))


def feature_arrays(spec: ShardSpec, runs: Sequence[Run]) -> Iterator[Arrays]:
    yield {"features": np.empty((0, spec.encoder.width), spec.feature_type)}
    step = max(1, (8 << 20) // spec.encoder.width)  # one-hot columns can make rows far wider than stored
    for run in runs:
        if run.earlier is not None:
            yield {"features": run.earlier["features"][run.rows]}
            continue
        for batch in spec.stored.scan("nodes", spec.encoder.stored_names, run.nodes):
            for start in range(0, len(batch), step):
                yield {
                    "features": spec.encoder.encode(batch.slice(start, step)).astype(
                        spec.feature_type, copy=False
                    )
                }


def edge_arrays(spec: ShardSpec, runs: Sequence[Run]) -> Iterator[Arrays]:
    index_type = spec.index_type(Ranges.of(run.nodes for run in runs))
    held_out = cache(partial(hidden_nodes, spec.stored, spec.view))
    yield {"halves": np.zeros(1, index_type), "indptr": np.zeros(1, index_type)}
    yield {"sources": np.empty(0, index_type)}
    yield {"training_degrees": np.empty(0, np.float32), "degrees": np.empty(0, np.float32)}
    if "weight" in spec.stored.manifest.edge_roles.names:
        yield {"weights": np.empty(0, np.float32)}
    if spec.edge_width:
        yield {"edge_features": np.empty((0, spec.edge_width), np.float32)}
    edges_so_far = 0
    for run in runs:
        pieces = _read_edges(spec, run.nodes, held_out()) if run.earlier is None else _copy_edges(run)
        for piece in pieces:
            if "sources" in piece:
                piece["sources"] = piece["sources"].astype(index_type)
            if "counts" in piece:  # of each half row
                halves = np.cumsum(piece.pop("counts"), dtype=index_type)
                halves += edges_so_far
                edges_so_far = int(halves[-1])
                piece |= {"halves": halves, "indptr": halves[1::2]}
            yield piece


def _copy_edges(run: Run) -> Iterator[Arrays]:
    earlier = run.earlier
    assert earlier is not None
    halves = earlier["halves"][2 * run.rows.start : 2 * run.rows.stop + 1]
    for start in range(halves[0], halves[-1], _COPIED_ROWS):
        edges = slice(start, min(start + _COPIED_ROWS, halves[-1]))
        yield {
            name: earlier[name][edges] for name in earlier.keys() & {"sources", "weights", "edge_features"}
        }
    yield {name: earlier[name][run.rows] for name in ("training_degrees", "degrees")}
    yield {"counts": np.diff(halves)}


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


def _read_edges(spec: ShardSpec, nodes: range, held_out: np.ndarray) -> Iterator[Arrays]:
    weighted = "weight" in spec.stored.manifest.edge_roles.names
    counts = np.zeros(2 * len(nodes), np.int32)
    degrees = np.zeros(2 * len(nodes), np.float32)
    columns = ["src"]
    if weighted:
        columns.append("weight")
    if spec.edge_width:
        columns.append("features")
    batches = visible_edges(spec.stored, spec.view, columns, nodes)
    for batch in _whole_rows(batch for batch in batches if len(batch)):
        rows = half_rows(batch, nodes.start, held_out)
        order = np.argsort(rows, kind="stable")
        weights = batch["weight"].to_numpy() if weighted else None
        first = rows[order[0]]
        touched = slice(first, rows[order[-1]] + 1)
        counts[touched] = np.bincount(rows - first)
        degrees[touched] = np.bincount(rows - first, weights)
        yield {"sources": batch["src"].to_numpy()[order]}
        if weights is not None:
            yield {"weights": weights[order]}
        if spec.edge_width:
            yield {"edge_features": batch["features"].flatten().to_numpy().reshape(len(batch), -1)[order]}
    yield {"counts": counts, "training_degrees": degrees[::2], "degrees": degrees[::2] + degrees[1::2]}
