"""A shard's arrays, as streams: read from Parquet, or copied from an earlier shard that has those nodes.

| array | shape | holds |
| --- | --- | --- |
| features, features_K | (nodes of the type, stored width) | encoded rows, in their `RowFormat` |
| sources, weights, edge_features | (edges, …) | each row's incoming edges, those that training sees first |
| times, weight_sums | (edges,) | with time, which sorts each row: when an edge came, and the weight so far |
| halves | (2 rows + 1,) | offsets: entry 2r starts what training sees of row r, and 2r + 1 the rest |
| indptr | (rows + 1,) | every second entry of `halves`: the whole graph |
| training_degrees, degrees | (rows,) | weighted in-degrees in the two views |
| first_rows | (edge types,) | each edge type has a row for each node of its destination type, from here on |
| type_rows | (nodes,) | a node's place among the shard's nodes of its type; left out if there is one type |
| types | (all nodes of the graph,) | left out if there is one type |
| largest_span | (1,) | no row has more edges |

The last row is empty. It stands for the nodes that an update or a request has added.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.files.scratch import Arrays
from dist_gnn.loader.examples.splits import hidden_nodes, visible_edges
from dist_gnn.loader.shard.ranges import Ranges
from dist_gnn.loader.shard.spec import ShardSpec
from dist_gnn.store.indexes.node_arrays import node_hashes, node_types
from dist_gnn.store.manifest import numbered
from dist_gnn.store.reader import whole_rows
from dist_gnn.store.sorted_arrays import running_sums

_OF_EDGES = {"sources", "weights", "edge_features", "times", "weight_sums"}
_COPIED_ROWS = 1 << 20
_ENCODED_VALUES = 8 << 20  # one-hot columns and text make rows far wider than stored


class Run(NamedTuple):
    """Consecutive nodes, and where their arrays come from."""

    nodes: range
    earlier: Arrays | None = None  # None for Parquet
    before: Ranges = Ranges()  # the nodes that precede them in `earlier`

    def rows(self, types: np.ndarray, node_type: int, first: int = 0) -> slice:
        """The rows of one type's nodes in an array of `earlier`, in which that type starts at `first`."""
        start = first + _count(types, node_type, self.before.runs)
        return slice(start, start + _count(types, node_type, [self.nodes]))


def _count(types: np.ndarray, node_type: int, runs: Sequence[range]) -> int:
    return sum(int(np.count_nonzero(types[run.start : run.stop] == node_type)) for run in runs)


def _type_rows(spec: ShardSpec, types: np.ndarray, runs: Sequence[Run]) -> Iterator[Arrays]:
    if len(spec.encoders) > 1:
        own = np.concatenate([types[:0], *(types[run.nodes.start : run.nodes.stop] for run in runs)])
        rows = np.empty(len(own), np.int32)
        for node_type in range(len(spec.encoders)):
            is_its = own == node_type
            rows[is_its] = np.arange(np.count_nonzero(is_its), dtype=np.int32)
        yield {"type_rows": rows}


def feature_arrays(spec: ShardSpec, runs: Sequence[Run]) -> Iterator[Arrays]:
    types = node_types(spec.stored)
    yield from _type_rows(spec, types, runs)
    for node_type, encoder in enumerate(spec.encoders):
        name = numbered("features", node_type)
        step = max(1, _ENCODED_VALUES // encoder.row_format.stored_width)
        yield {name: encoder.blank(0)}
        for run in runs:
            if run.earlier is not None:
                yield {name: run.earlier[name][run.rows(types, node_type)]}
                continue
            for batch in spec.stored.scan("nodes", encoder.stored_names, run.nodes, node_type):
                for start in range(0, len(batch), step):
                    yield {name: encoder.encode(batch.slice(start, step))}


def edge_arrays(spec: ShardSpec, runs: Sequence[Run]) -> Iterator[Arrays]:
    index_type = spec.index_type(Ranges.from_runs(run.nodes for run in runs))
    types = node_types(spec.stored)
    yield from _type_rows(spec, types, runs)
    if len(spec.encoders) > 1:
        yield {"types": types, "type_rows": np.zeros(1, np.int32)}  # for the nodes that it lacks
    yield {"halves": np.zeros(1, index_type), "indptr": np.zeros(1, index_type)}
    yield {"sources": np.empty(0, index_type)}
    yield {"training_degrees": np.empty(0, np.float32), "degrees": np.empty(0, np.float32)}
    if spec.stored.manifest.weighted:
        yield {"weights": np.empty(0, np.float32)}
    if spec.stored.manifest.time:
        yield {"times": np.empty(0)}
        yield {"weight_sums": np.empty(0, np.float32)} if spec.stored.manifest.weighted else {}
    if spec.edge_width:
        yield {"edge_features": np.empty((0, spec.edge_width), np.float32)}
    edges_so_far = 0
    largest = 0
    empty_row = {"counts": np.zeros(2, np.int32)} | dict.fromkeys(
        ["training_degrees", "degrees"], np.zeros(1, np.float32)
    )
    for piece in chain(_edge_pieces(spec, types, runs), [empty_row]):
        if "sources" in piece:
            piece["sources"] = piece["sources"].astype(index_type)
        if "counts" in piece:  # of each half row
            largest = max(largest, 2 * int(piece["counts"].max(initial=0)))
            halves = np.cumsum(piece.pop("counts"), dtype=index_type)
            halves += edges_so_far
            edges_so_far = int(halves[-1]) if len(halves) else edges_so_far
            piece |= {"halves": halves, "indptr": halves[1::2]}
        yield piece
    yield {"largest_span": np.array([largest])}


def _edge_pieces(spec: ShardSpec, types: np.ndarray, runs: Sequence[Run]) -> Iterator[Arrays]:
    held_out = cache(partial(hidden_nodes, spec.stored, spec.view))
    rows_so_far = 0
    for of, edge_type in enumerate(spec.stored.manifest.edge_types):
        yield {"first_rows": np.array([rows_so_far], np.int64)}
        rows_so_far += _count(types, edge_type.dst, [run.nodes for run in runs])
        for run in runs:
            if run.earlier is None:
                is_end = types[run.nodes.start : run.nodes.stop] == edge_type.dst
                yield from _read_edges(spec, of, run.nodes, is_end, held_out)
            else:
                first = int(run.earlier["first_rows"][of])
                yield from _copy_edges(run.earlier, run.rows(types, edge_type.dst, first))


def _copy_edges(earlier: Arrays, rows: slice) -> Iterator[Arrays]:
    halves = earlier["halves"][2 * rows.start : 2 * rows.stop + 1]
    for start in range(halves[0], halves[-1], _COPIED_ROWS):
        edges = slice(start, min(start + _COPIED_ROWS, halves[-1]))
        yield {name: earlier[name][edges] for name in earlier.keys() & _OF_EDGES}
    yield {name: earlier[name][rows] for name in ("training_degrees", "degrees")}
    yield {"counts": np.diff(halves)}


def half_rows(edges: pa.RecordBatch, first_node: int, held_out: np.ndarray) -> np.ndarray:
    """Each edge's row in `halves`. Twice a node's row may not fit in 32 bits."""
    sources = edges["src"].to_numpy()
    destinations = edges["dst"].to_numpy()
    return 2 * (destinations.astype(np.int64) - first_node) + (held_out[sources] | held_out[destinations])


def _time_order(spec: ShardSpec, edges: pa.RecordBatch, rows: np.ndarray) -> np.ndarray:
    """Ties follow the sources' keys, so the latest neighbours do not depend on the parts."""
    hashes = node_hashes(spec.stored)[edges["src"].to_numpy()]
    keys = pa.record_batch({"row": rows, "time": edges["since"], "hash": hashes})
    return pc.sort_indices(keys, [(name, "ascending") for name in keys.schema.names]).to_numpy()


def _read_edges(
    spec: ShardSpec, of: int, nodes: range, is_end: np.ndarray, held_out: Callable[[], np.ndarray]
) -> Iterator[Arrays]:
    """The edges of one type. `is_end` marks the nodes that have a row for it."""
    manifest = spec.stored.manifest
    relation = manifest.edge_types[of].relation
    columns = spec.edge_columns(of)
    counts = np.zeros((len(nodes), 2), np.int32)
    degrees = np.zeros((len(nodes), 2), np.float32)
    batches = visible_edges(spec.stored, spec.view, columns, nodes, of)
    for batch in whole_rows(batch for batch in batches if len(batch)):
        rows = half_rows(batch, nodes.start, held_out())
        order = _time_order(spec, batch, rows) if manifest.time else np.argsort(rows, kind="stable")
        weights = batch["weight"].to_numpy() if "weight" in columns else None
        first = rows[order[0]]
        touched = slice(first, rows[order[-1]] + 1)
        counts.reshape(-1)[touched] = np.bincount(rows - first)
        degrees.reshape(-1)[touched] = np.bincount(rows - first, weights)
        yield {"sources": batch["src"].to_numpy()[order]}
        if manifest.weighted:
            weights = np.ones(len(batch), np.float32) if weights is None else weights[order]
            yield {"weights": weights}
            yield (
                {"weight_sums": running_sums(rows[order], weights).astype(np.float32)}
                if manifest.time
                else {}
            )
        if manifest.time:
            yield {"times": batch["since"].to_numpy()[order]}
        step = _ENCODED_VALUES // max(1, spec.edge_width) + 1
        for start in range(0, len(batch), step) if spec.edge_width else ():
            yield {"edge_features": spec.edge_features(relation, batch.take(order[start : start + step]))}
    if not is_end.all():
        counts = counts[is_end]
        degrees = degrees[is_end]
    yield {"counts": counts.reshape(-1), "training_degrees": degrees[:, 0], "degrees": np.add(*degrees.T)}
