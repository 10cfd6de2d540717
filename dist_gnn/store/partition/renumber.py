"""Numbering the nodes by part and community, and sorting their rows and edges into that order."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa

from dist_gnn.store.partition.clustering.adjacency import Adjacency, PositionRange
from dist_gnn.store.partition.reading.edges import entry_bytes
from dist_gnn.store.partition.reading.graphs import placed
from dist_gnn.store.partition.reading.nodes import NodeChunk, TypeNodes, bare_rows
from dist_gnn.store.partition.shuffle import BucketFile, Shuffle, order_of, packed, unpacked, write_buckets
from dist_gnn.store.partition.spill import Spill
from dist_gnn.store.partition.stages import ArrowType, Stages
from dist_gnn.tables.cells.labels import labels_like
from dist_gnn.tables.cells.values import keys_like
from dist_gnn.tables.schema.definition import TRAIN, VAL, EdgeType, Roles


@dataclass(frozen=True)
class Numbering:
    bounds: list[int]  # part p holds the nodes from bounds[p] up to bounds[p + 1]
    training_nodes: list[int]


def number_nodes(spill: Spill, parts: np.ndarray, has_graphs: bool) -> Numbering:
    """Gives each node its final number. Saves `numbers` by position, and the `node-` arrays by number."""
    communities = spill.load("communities", np.int32)
    positions = order_of(packed(parts, communities))
    numbers = np.empty(len(positions), np.int32)
    numbers[positions] = np.arange(len(positions), dtype=np.int32)
    spill.save("numbers", numbers)
    spill.save("node-hashes", spill.load("hashes", np.uint32).take(positions))
    spill.save("node-types", spill.load("types", np.int8).take(positions))
    splits = spill.load("splits", np.int8)
    spill.save("node-held-out", splits.take(positions) >= VAL)
    if has_graphs:
        spill.save_rows("placed-graphs", placed(spill.load_rows("graphs"), communities.take(positions)))
    sizes = np.bincount(parts)
    training = np.bincount(parts[splits == TRAIN], minlength=len(sizes))
    return Numbering([0, *sizes.cumsum().tolist()], training.tolist())


@dataclass(frozen=True)
class Sorted:
    """Rows in buckets, each of which lies in one part."""

    shuffle: Shuffle
    row_type: ArrowType  # a struct type with a field for each column


@dataclass(frozen=True)
class SortedRows:
    nodes: list[Sorted]  # by type
    edges: list[Sorted]
    history: dict[int, Sorted]  # by node type, only for the types that have revisions


def _bucket_nodes(
    spill: Spill, nodes: TypeNodes, cuts: list[int], chunk: NodeChunk
) -> tuple[BucketFile, pa.Schema]:
    positions = chunk.positions(spill)
    keys = chunk.keys(spill)
    columns = {
        "node": packed(spill.mapped("numbers", np.int32).take(positions), 0),
        "id": keys_like(keys["id"], nodes.key_type),
        "label": labels_like(keys["label"], nodes.label_type),
        "split": spill.mapped("splits", np.int8).take(positions),
    }
    if "graph" in nodes.roles.names:
        columns["graph"] = keys["graph"]
    if "time" in nodes.roles.names:
        columns["time"] = spill.mapped("times", np.float64).take(positions)
    rows = pa.record_batch(columns | chunk.features(spill))
    return write_buckets(spill, f"sorted-nodes-{chunk.name}", rows, cuts), rows.schema


def _bucket_revisions(spill: Spill, cuts: list[int], chunk: NodeChunk) -> tuple[BucketFile, pa.Schema]:
    keys = chunk.keys(spill)
    order = packed(spill.mapped("numbers", np.int32).take(chunk.positions(spill)), keys["place"].to_numpy())
    rows = pa.record_batch({"node": order, "known_from": keys["time"]} | chunk.features(spill))
    return write_buckets(spill, f"sorted-history-{chunk.name}", rows, cuts), rows.schema


def _numbered_edges(spill: Spill, relation: int, share: PositionRange) -> pa.RecordBatch:
    """One relation's merged entries in a bucket, with final node numbers in their `ends`."""
    numbers = spill.mapped("numbers", np.int32)
    rows = spill.load_rows(f"columns-{relation}-{share.bucket}")
    if "ends" in rows.schema.names:
        positions, low = unpacked(rows["ends"].to_numpy())
        return rows.set_column(0, "ends", pa.array(packed(numbers[positions], numbers[low >> 1])))
    indptr, neighbours = share.rows(spill)
    ends = packed(numbers[share.start : share.stop].repeat(np.diff(indptr)), numbers[neighbours])
    return pa.record_batch([ends, *rows.columns], ["ends", *rows.schema.names])


def _bucket_edges(
    spill: Spill, cuts: list[int], type_index: int, edge_type: EdgeType, share: PositionRange
) -> tuple[BucketFile, pa.Schema]:
    rows = _numbered_edges(spill, edge_type.relation, share)
    if "is_mirror" in rows.schema.names:
        rows = rows.filter(np.asarray(rows["is_mirror"]) == edge_type.is_reversed).drop_columns("is_mirror")
    return write_buckets(spill, f"sorted-edges-{type_index}-{share.bucket}", rows, cuts), rows.schema


def _cuts(bytes_so_far: np.ndarray, bounds: list[int], size: int) -> list[int]:
    """Cuts each part into buckets of about equal bytes.

    A bucket exceeds `size` only if one node has very many edges.
    """
    cuts = set(bounds)
    for start, stop in pairwise(bytes_so_far[bounds].tolist()):
        marks = np.linspace(start, stop, 2 + (stop - start) // size)[1:-1].astype(np.int64)
        cuts.update(np.searchsorted(bytes_so_far, marks).tolist())
    return sorted(cuts)


def _sorted(spill: Spill, name: str, cuts: list[int], written: list[tuple[BucketFile, pa.Schema]]) -> Sorted:
    return Sorted(
        Shuffle.from_files(spill, name, cuts, [file for file, _ in written]), pa.struct(written[0][1])
    )


def _sort_nodes(stages: Stages, node_type: int, nodes: TypeNodes, cuts: list[int]) -> Sorted:
    chunks = nodes.chunks
    if not chunks:  # a type without nodes still needs files with the right columns, so make an empty chunk
        name = f"{node_type}-none"
        stages.spill.save(f"positions-{name}", np.empty(0, np.int32))
        chunks = [
            NodeChunk.saved(
                stages.spill, name, nodes.roles, bare_rows(nodes.roles, pa.array([], pa.string()))
            )
        ]
    return _sorted(
        stages.spill, f"sorted-nodes-{node_type}", cuts, list(stages.map(_bucket_nodes, chunks, nodes, cuts))
    )


def _node_cuts(stages: Stages, types: Sequence[TypeNodes], numbering: Numbering) -> list[int]:
    """The cuts between the buckets of nodes' rows and revisions."""
    spill = stages.spill
    bytes_so_far = np.zeros(numbering.bounds[-1] + 1, np.int64)
    np.take([nodes.row_bytes for nodes in types], spill.load("node-types", np.int8), out=bytes_so_far[1:])
    for nodes in types:
        for chunk in nodes.revisions:
            revised = spill.mapped("numbers", np.int32).take(chunk.positions(spill))
            np.add.at(bytes_so_far[1:], revised, nodes.row_bytes)
    np.cumsum(bytes_so_far, out=bytes_so_far)
    return _cuts(bytes_so_far, numbering.bounds, stages.chunk_bytes(int(bytes_so_far[-1])))


def _edge_cuts(
    stages: Stages, edge_roles: Sequence[Roles], adjacency: Adjacency, numbering: Numbering
) -> list[int]:
    """The cuts between the buckets of edges."""
    spill = stages.spill
    bytes_so_far = np.zeros(adjacency.nodes + 1, np.int64)
    bytes_so_far[1:][spill.load("numbers", np.int32)] = adjacency.degrees(spill) * max(
        map(entry_bytes, edge_roles)
    )
    np.cumsum(bytes_so_far, out=bytes_so_far)
    return _cuts(bytes_so_far, numbering.bounds, stages.chunk_bytes(int(bytes_so_far[-1])))


def sort_rows(
    stages: Stages,
    types: Sequence[TypeNodes],
    edge_roles: Sequence[Roles],
    edge_types: Sequence[EdgeType],
    adjacency: Adjacency,
    numbering: Numbering,
) -> SortedRows:
    """Writes all nodes, edges and revisions into buckets by their final node numbers."""
    node_cuts = _node_cuts(stages, types, numbering)
    edge_cuts = _edge_cuts(stages, edge_roles, adjacency, numbering)
    nodes = [_sort_nodes(stages, node_type, rows, node_cuts) for node_type, rows in enumerate(types)]
    shares = adjacency.ranges(0, adjacency.nodes)
    edges = []
    for type_index, edge_type in enumerate(edge_types):
        written = list(stages.map(_bucket_edges, shares, edge_cuts, type_index, edge_type))
        edges.append(_sorted(stages.spill, f"sorted-edges-{type_index}", edge_cuts, written))
    history = {}
    for node_type, rows in enumerate(types):
        if rows.revisions:
            written = list(stages.map(_bucket_revisions, rows.revisions, node_cuts))
            history[node_type] = _sorted(stages.spill, f"sorted-history-{node_type}", node_cuts, written)
    return SortedRows(nodes, edges, history)
