"""A shard's arrays, as streams: read from Parquet, or copied from an earlier shard that has those nodes.

| array | shape | holds |
| --- | --- | --- |
| features, features_K | (nodes of the type, stored width) | encoded rows, in their `RowFormat` |
| sources, weights, edge_features | (edges, …) | each row's incoming edges, those that training sees first |
| times, weight_sums | (edges,) | each edge's time, which sorts its row, and the row's weight up to it |
| `SPLIT_INDPTR` | (2 rows + 1,) | entry 2r starts what training sees of row r, and 2r + 1 the rest |
| indptr | (rows + 1,) | every second entry of `SPLIT_INDPTR`: the whole graph |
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

from dist_gnn.files.arrays import Arrays
from dist_gnn.loader.examples.splits import hidden_nodes, visible_edges
from dist_gnn.loader.shard.ranges import Ranges
from dist_gnn.loader.shard.shard import SPLIT_INDPTR
from dist_gnn.loader.shard.spec import ShardSpec
from dist_gnn.store.indexes.node_arrays import node_hashes, node_types
from dist_gnn.store.manifest import numbered
from dist_gnn.store.reader import whole_rows
from dist_gnn.store.sorted_arrays import running_sums

_PER_EDGE = {"sources", "weights", "edge_features", "times", "weight_sums"}
_COPIED_ROWS = 1 << 20
_ENCODED_VALUES = 8 << 20  # one-hot columns and text make rows far wider than stored


class SourcedRange(NamedTuple):
    """Consecutive nodes, and where their arrays come from."""

    nodes: range
    earlier: Arrays | None = None  # the arrays of an earlier shard with these nodes, or None to read Parquet
    before: Ranges = Ranges()  # the nodes that precede `nodes` in `earlier`

    def rows(self, types: np.ndarray, node_type: int, first: int = 0) -> slice:
        """The rows of one type's nodes in an array of `earlier`, in which that type starts at `first`."""
        start = first + _count(types, node_type, self.before.ranges)
        return slice(start, start + _count(types, node_type, [self.nodes]))


def _count(types: np.ndarray, node_type: int, ranges: Sequence[range]) -> int:
    """How many nodes in these ranges have the type."""
    return sum(int(np.count_nonzero(types[nodes.start : nodes.stop] == node_type)) for nodes in ranges)


def _type_rows(spec: ShardSpec, types: np.ndarray, ranges: Sequence[SourcedRange]) -> Iterator[Arrays]:
    if len(spec.encoders) > 1:
        shard_types = np.concatenate(
            [types[:0], *(types[sourced.nodes.start : sourced.nodes.stop] for sourced in ranges)]
        )
        rows = np.empty(len(shard_types), np.int32)
        for node_type in range(len(spec.encoders)):
            has_type = shard_types == node_type
            rows[has_type] = np.arange(np.count_nonzero(has_type), dtype=np.int32)
        yield {"type_rows": rows}


def feature_arrays(spec: ShardSpec, ranges: Sequence[SourcedRange]) -> Iterator[Arrays]:
    """The feature arrays of these nodes, in chunks for `write_arrays` to append."""
    types = node_types(spec.stored)
    yield from _type_rows(spec, types, ranges)
    for node_type, encoder in enumerate(spec.encoders):
        name = numbered("features", node_type)
        step = max(1, _ENCODED_VALUES // encoder.row_format.stored_width)
        yield {name: encoder.blank(0)}
        for sourced in ranges:
            if sourced.earlier is not None:
                yield {name: sourced.earlier[name][sourced.rows(types, node_type)]}
                continue
            for batch in spec.stored.scan("nodes", encoder.stored_names, sourced.nodes, node_type):
                for start in range(0, len(batch), step):
                    yield {name: encoder.encode(batch.slice(start, step))}


def _empty_edge_arrays(spec: ShardSpec, index_type: type[np.signedinteger]) -> Arrays:
    """The start of each edge array, which gives the array its type even if no edge follows."""
    manifest = spec.stored.manifest
    arrays: Arrays = {
        SPLIT_INDPTR: np.zeros(1, index_type),
        "indptr": np.zeros(1, index_type),
        "sources": np.empty(0, index_type),
        "training_degrees": np.empty(0, np.float32),
        "degrees": np.empty(0, np.float32),
    }
    if manifest.weighted:
        arrays["weights"] = np.empty(0, np.float32)
    if manifest.time:
        arrays["times"] = np.empty(0)
    if manifest.time and manifest.weighted:
        arrays["weight_sums"] = np.empty(0, np.float32)
    if spec.edge_width:
        arrays["edge_features"] = np.empty((0, spec.edge_width), np.float32)
    return arrays


def edge_arrays(spec: ShardSpec, ranges: Sequence[SourcedRange]) -> Iterator[Arrays]:
    """The arrays of the edges into these nodes, in chunks for `write_arrays` to append."""
    index_type = spec.index_type(Ranges.union(sourced.nodes for sourced in ranges))
    types = node_types(spec.stored)
    yield from _type_rows(spec, types, ranges)
    if len(spec.encoders) > 1:
        yield {"types": types, "type_rows": np.zeros(1, np.int32)}  # one more row, for nodes added later
    yield _empty_edge_arrays(spec, index_type)
    edges_so_far = 0
    largest_span = 0
    no_degree = np.zeros(1, np.float32)
    empty_row = {"counts": np.zeros(2, np.int32), "training_degrees": no_degree, "degrees": no_degree}
    for chunk in chain(_edge_chunks(spec, types, ranges), [empty_row]):
        if "sources" in chunk:
            chunk["sources"] = chunk["sources"].astype(index_type)
        if "counts" in chunk:
            counts = chunk.pop("counts")
            # An upper bound, because a span is the sum of two counts.
            largest_span = max(largest_span, 2 * int(counts.max(initial=0)))
            split_indptr = np.cumsum(counts, dtype=index_type)
            split_indptr += edges_so_far
            if len(split_indptr):
                edges_so_far = int(split_indptr[-1])
            chunk |= {SPLIT_INDPTR: split_indptr, "indptr": split_indptr[1::2]}
        yield chunk
    yield {"largest_span": np.array([largest_span])}


def _edge_chunks(spec: ShardSpec, types: np.ndarray, ranges: Sequence[SourcedRange]) -> Iterator[Arrays]:
    """Chunks of the edge arrays, by edge type and then by node.

    In place of offsets they have `counts`: for each span, the number of edges that training sees, and the
    number of other edges.
    """
    held_out = cache(partial(hidden_nodes, spec.stored, spec.view))
    rows_so_far = 0
    for type_index, edge_type in enumerate(spec.stored.manifest.edge_types):
        yield {"first_rows": np.array([rows_so_far], np.int64)}
        rows_so_far += _count(types, edge_type.dst, [sourced.nodes for sourced in ranges])
        for sourced in ranges:
            if sourced.earlier is None:
                is_destination = types[sourced.nodes.start : sourced.nodes.stop] == edge_type.dst
                yield from _read_edges(spec, type_index, sourced.nodes, is_destination, held_out)
            else:
                first = int(sourced.earlier["first_rows"][type_index])
                yield from _copy_edges(sourced.earlier, sourced.rows(types, edge_type.dst, first))


def _copy_edges(earlier: Arrays, rows: slice) -> Iterator[Arrays]:
    """The chunks for these rows of an earlier shard's edge arrays."""
    split_indptr = earlier[SPLIT_INDPTR][2 * rows.start : 2 * rows.stop + 1]
    for start in range(split_indptr[0], split_indptr[-1], _COPIED_ROWS):
        edges = slice(start, min(start + _COPIED_ROWS, split_indptr[-1]))
        yield {name: earlier[name][edges] for name in earlier.keys() & _PER_EDGE}
    yield {name: earlier[name][rows] for name in ("training_degrees", "degrees")}
    yield {"counts": np.diff(split_indptr)}


def split_rows(edges: pa.RecordBatch, first_node: int, held_out: np.ndarray) -> np.ndarray:
    """Each edge's row in `SPLIT_INDPTR`, as int64: twice a node's row may not fit in 32 bits."""
    sources = edges["src"].to_numpy()
    destinations = edges["dst"].to_numpy()
    return 2 * (destinations.astype(np.int64) - first_node) + (held_out[sources] | held_out[destinations])


def _time_order(spec: ShardSpec, edges: pa.RecordBatch, rows: np.ndarray) -> np.ndarray:
    """The order that sorts edges by row, and then by time.

    A hash of the source's key breaks ties, so the latest neighbours do not depend on the partitioning.
    """
    hashes = node_hashes(spec.stored)[edges["src"].to_numpy()]
    keys = pa.record_batch({"row": rows, "time": edges["since"], "hash": hashes})
    return pc.sort_indices(keys, [(name, "ascending") for name in keys.schema.names]).to_numpy()


def _read_edges(
    spec: ShardSpec,
    edge_type: int,
    nodes: range,
    is_destination: np.ndarray,
    held_out: Callable[[], np.ndarray],
) -> Iterator[Arrays]:
    """The chunks for one edge type, read from Parquet. `is_destination` marks the nodes with a row."""
    manifest = spec.stored.manifest
    relation = manifest.edge_types[edge_type].relation
    columns = spec.edge_columns(edge_type)
    counts = np.zeros((len(nodes), 2), np.int32)
    degrees = np.zeros((len(nodes), 2), np.float32)
    batches = visible_edges(spec.stored, spec.view, columns, nodes, edge_type)
    for batch in whole_rows(batch for batch in batches if len(batch)):
        rows = split_rows(batch, nodes.start, held_out())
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
            if manifest.time:
                yield {"weight_sums": running_sums(rows[order], weights).astype(np.float32)}
        if manifest.time:
            yield {"times": batch["since"].to_numpy()[order]}
        if spec.edge_width:
            step = _ENCODED_VALUES // spec.edge_width + 1
            for start in range(0, len(batch), step):
                edges = batch.take(order[start : start + step])
                yield {"edge_features": spec.edge_features(relation, edges)}
    if not is_destination.all():
        counts = counts[is_destination]
        degrees = degrees[is_destination]
    yield {"counts": counts.reshape(-1), "training_degrees": degrees[:, 0], "degrees": np.add(*degrees.T)}
