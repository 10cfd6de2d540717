"""Rows of a timed type that share an id. The earliest is the node, and the others are its later versions."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from dist_gnn.store.indexes.hashes import codes_of
from dist_gnn.store.partition.reading.codes import Ranks
from dist_gnn.store.partition.reading.nodes import NodePiece, TypeNodes
from dist_gnn.store.partition.spill import Spill
from dist_gnn.store.partition.stages import Stages
from dist_gnn.tables.cells.values import keys_like
from dist_gnn.tables.rows import check_versions
from dist_gnn.tables.schema.definition import NO_TIME, Roles


def _identities(
    spill: Spill, nodes: TypeNodes, piece: NodePiece
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's code, its time, and a hash of its label."""
    rows = piece.keys(spill)
    codes = codes_of(keys_like(rows["id"], nodes.key_type))
    return codes, rows["time"].fill_null(NO_TIME).to_numpy(), codes_of(rows["label"].fill_null(""))[:, 0]


def _divide(spill: Spill, roles: Roles, item: tuple[NodePiece, np.ndarray]) -> tuple[NodePiece, NodePiece]:
    piece, places = item
    keys = piece.keys(spill)
    rows = pa.record_batch(dict(zip(keys.schema.names, keys.columns, strict=True)) | piece.features(spill))
    later = rows.append_column("place", pa.array(places)).filter(places > 0)
    return (
        NodePiece.saved(spill, f"{piece.name}-first", roles, rows.filter(places == 0)),
        NodePiece.saved(spill, f"{piece.name}-later", roles, later),
    )


def with_versions(stages: Stages, nodes: TypeNodes, table_name: str) -> TypeNodes:
    """Moves the later rows into `versions`.

    Two rows with the same id and time stay, and are refused later.
    """
    if not (nodes.roles.time_kind and nodes.pieces):
        return nodes
    codes, times, labels = map(
        np.concatenate, zip(*stages.map(_identities, nodes.pieces, nodes), strict=True)
    )
    if np.diff(np.sort(codes[:, 0])).all():
        return nodes
    order = np.lexsort([times, *codes.T])
    codes, times, labels = codes[order], times[order], labels[order]
    is_later = (codes[1:] == codes[:-1]).all(axis=1) & (times[1:] > times[:-1])
    check_versions(table_name, nodes.roles, is_later, labels)
    places = np.zeros(len(order), np.uint32)  # 0 for a first row. Otherwise they sort a node's versions
    places[order[1:]] = is_later * np.arange(1, len(order))
    shares = np.split(places, np.cumsum([piece.rows for piece in nodes.pieces])[:-1])
    first, later = zip(
        *stages.map(_divide, list(zip(nodes.pieces, shares, strict=True)), nodes.roles), strict=True
    )
    return replace(
        nodes, pieces=[each for each in first if each.rows], versions=[each for each in later if each.rows]
    )


def _rank(spill: Spill, ranks: Ranks, key_type: pa.DataType, piece: NodePiece) -> None:
    spill.save(f"ranks-{piece.name}", ranks.find(keys_like(piece.keys(spill)["id"], key_type)))


def rank_versions(stages: Stages, types: Sequence[TypeNodes]) -> None:
    for node_type, nodes in enumerate(types):
        list(
            stages.map(_rank, nodes.versions, Ranks(stages.spill, node_type, len(types) == 1), nodes.key_type)
        )
