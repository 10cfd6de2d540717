"""Numbering the nodes by part and community, and sorting their rows and edges into that order."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa

from dist_gnn.store.partition.clustering.adjacency import Adjacency, Span
from dist_gnn.store.partition.reading.edges import entry_bytes
from dist_gnn.store.partition.reading.graphs import placed
from dist_gnn.store.partition.reading.nodes import NodePiece, TypeNodes, bare_rows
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
    """Gives each node its final number. Saves `numbers` by rank, and the `node-` arrays in the new order."""
    communities = spill.load("communities", np.int32)
    ranks = order_of(packed(parts, communities))
    numbers = np.empty(len(ranks), np.int32)
    numbers[ranks] = np.arange(len(ranks), dtype=np.int32)
    spill.save("numbers", numbers)
    spill.save("node-hashes", spill.load("hashes", np.uint32).take(ranks))
    spill.save("node-types", spill.load("types", np.int8).take(ranks))
    splits = spill.load("splits", np.int8)
    spill.save("node-held-out", splits.take(ranks) >= VAL)
    if has_graphs:
        spill.save_rows("placed-graphs", placed(spill.load_rows("graphs"), communities.take(ranks)))
    sizes = np.bincount(parts)
    training = np.bincount(parts[splits == TRAIN], minlength=len(sizes))
    return Numbering([0, *sizes.cumsum().tolist()], training.tolist())


@dataclass(frozen=True)
class Sorted:
    """Rows in buckets, none of which spans two parts."""

    shuffle: Shuffle
    row_type: ArrowType  # a struct of the columns


@dataclass(frozen=True)
class SortedRows:
    nodes: list[Sorted]  # by type
    edges: list[Sorted]
    history: dict[int, Sorted]  # of the types that have later versions


def _bucket_nodes(
    spill: Spill, nodes: TypeNodes, cuts: list[int], piece: NodePiece
) -> tuple[BucketFile, pa.Schema]:
    ranks = piece.ranks(spill)
    keys = piece.keys(spill)
    columns = {
        "node": packed(spill.mapped("numbers", np.int32).take(ranks), 0),
        "id": keys_like(keys["id"], nodes.key_type),
        "label": labels_like(keys["label"], nodes.label_type),
        "split": spill.mapped("splits", np.int8).take(ranks),
    }
    columns |= {"graph": keys["graph"]} if "graph" in nodes.roles.names else {}
    columns |= {"time": spill.mapped("times", np.float64).take(ranks)} if "time" in nodes.roles.names else {}
    rows = pa.record_batch(columns | piece.features(spill))
    return write_buckets(spill, f"sorted-nodes-{piece.name}", rows, cuts), rows.schema


def _bucket_versions(spill: Spill, cuts: list[int], piece: NodePiece) -> tuple[BucketFile, pa.Schema]:
    keys = piece.keys(spill)
    order = packed(spill.mapped("numbers", np.int32).take(piece.ranks(spill)), keys["place"].to_numpy())
    rows = pa.record_batch({"node": order, "known_from": keys["time"]} | piece.features(spill))
    return write_buckets(spill, f"sorted-history-{piece.name}", rows, cuts), rows.schema


def _numbered_edges(spill: Spill, relation: int, span: Span) -> pa.RecordBatch:
    numbers = spill.mapped("numbers", np.int32)
    rows = spill.load_rows(f"columns-{relation}-{span.bucket}")
    if "ends" in rows.schema.names:
        ranks, low = unpacked(rows["ends"].to_numpy())
        return rows.set_column(0, "ends", pa.array(packed(numbers[ranks], numbers[low >> 1])))
    indptr, neighbours = span.rows(spill)
    ends = packed(numbers[span.start : span.stop].repeat(np.diff(indptr)), numbers[neighbours])
    return pa.record_batch([ends, *rows.columns], ["ends", *rows.schema.names])


def _bucket_edges(
    spill: Spill, cuts: list[int], of: int, edge_type: EdgeType, span: Span
) -> tuple[BucketFile, pa.Schema]:
    rows = _numbered_edges(spill, edge_type.relation, span)
    if "is_mirror" in rows.schema.names:
        rows = rows.filter(np.asarray(rows["is_mirror"]) == edge_type.is_reversed).drop_columns("is_mirror")
    return write_buckets(spill, f"sorted-edges-{of}-{span.bucket}", rows, cuts), rows.schema


def _cuts(bytes_so_far: np.ndarray, bounds: list[int], size: int) -> list[int]:
    """Cuts each part into buckets of about equal bytes. Only a hub's edges can take a bucket over `size`."""
    cuts = set(bounds)
    for start, stop in pairwise(bytes_so_far[bounds].tolist()):
        marks = np.linspace(start, stop, 2 + (stop - start) // size)[1:-1].astype(np.int64)
        cuts.update(np.searchsorted(bytes_so_far, marks).tolist())
    return sorted(cuts)


def _sorted(spill: Spill, name: str, cuts: list[int], found: list[tuple[BucketFile, pa.Schema]]) -> Sorted:
    return Sorted(Shuffle.from_pieces(spill, name, cuts, [file for file, _ in found]), pa.struct(found[0][1]))


def _sort_nodes(stages: Stages, node_type: int, nodes: TypeNodes, cuts: list[int]) -> Sorted:
    pieces = nodes.pieces
    if not pieces:  # its files still need their columns
        name = f"{node_type}-none"
        stages.spill.save(f"ranks-{name}", np.empty(0, np.int32))
        pieces = [
            NodePiece.saved(
                stages.spill, name, nodes.roles, bare_rows(nodes.roles, pa.array([], pa.string()))
            )
        ]
    return _sorted(
        stages.spill, f"sorted-nodes-{node_type}", cuts, list(stages.map(_bucket_nodes, pieces, nodes, cuts))
    )


def sort_rows(
    stages: Stages,
    types: Sequence[TypeNodes],
    edge_roles: Sequence[Roles],
    edge_types: Sequence[EdgeType],
    adjacency: Adjacency,
    numbering: Numbering,
) -> SortedRows:
    spill = stages.spill
    so_far = np.zeros(adjacency.nodes + 1, np.int64)
    np.take([nodes.row_bytes for nodes in types], spill.load("node-types", np.int8), out=so_far[1:])
    for nodes, piece in ((own, each) for own in types for each in own.versions):
        np.add.at(so_far[1:], spill.mapped("numbers", np.int32).take(piece.ranks(spill)), nodes.row_bytes)
    np.cumsum(so_far, out=so_far)
    node_cuts = _cuts(so_far, numbering.bounds, stages.piece_bytes(int(so_far[-1])))
    so_far[1:][spill.load("numbers", np.int32)] = adjacency.degrees(spill) * max(map(entry_bytes, edge_roles))
    np.cumsum(so_far, out=so_far)
    cuts = _cuts(so_far, numbering.bounds, stages.piece_bytes(int(so_far[-1])))
    del so_far
    spans = adjacency.spans(0, adjacency.nodes)
    return SortedRows(
        [_sort_nodes(stages, node_type, nodes, node_cuts) for node_type, nodes in enumerate(types)],
        [
            _sorted(
                spill, f"sorted-edges-{of}", cuts, list(stages.map(_bucket_edges, spans, cuts, of, edge_type))
            )
            for of, edge_type in enumerate(edge_types)
        ],
        {
            of: _sorted(
                spill,
                f"sorted-history-{of}",
                node_cuts,
                list(stages.map(_bucket_versions, own.versions, node_cuts)),
            )
            for of, own in enumerate(types)
            if own.versions
        },
    )
