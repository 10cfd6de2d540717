"""Giving each node its rank, and refusing duplicate ids. The ranks of all types are mixed."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import pyarrow as pa

from dist_gnn.errors import UserError, listed
from dist_gnn.store.indexes.hashes import codes_of
from dist_gnn.store.partition.reading.codes import Ranks
from dist_gnn.store.partition.reading.nodes import NodePiece, TypeNodes
from dist_gnn.store.partition.shuffle import order_of
from dist_gnn.store.partition.spill import Spill
from dist_gnn.store.partition.stages import Stages
from dist_gnn.tables.cells.labels import labels_like
from dist_gnn.tables.cells.parsing import refuse
from dist_gnn.tables.cells.splits import hashed_splits
from dist_gnn.tables.cells.values import as_integers, as_keys, as_text, keys_like
from dist_gnn.tables.source import Table


@dataclass(frozen=True)
class _Sorted:
    """One type's nodes, in the order of their codes."""

    rows: np.ndarray  # among its pieces' rows
    codes: np.ndarray
    splits: np.ndarray
    hashes: np.ndarray


def _hash_piece(
    spill: Spill, nodes: TypeNodes, piece: NodePiece
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's code and split, and a hash that is the same whether its id is a number or a text."""
    rows = piece.keys(spill)
    keys = keys_like(rows["id"], nodes.key_type)
    text = keys.cast(pa.string())
    splits = rows["split"].to_numpy().copy()
    if "label" in nodes.roles.names and "split" not in nodes.roles.names:
        splits = hashed_splits(text, labels_like(rows["label"], nodes.label_type))
    codes = codes_of(keys)
    return codes, splits, (codes if keys.type == text.type else codes_of(text))[:, 0].astype(np.uint32)


def _sorted(stages: Stages, nodes: TypeNodes) -> _Sorted:
    nothing = codes_of(pa.array([], nodes.key_type)), np.empty(0, np.int8), np.empty(0, np.uint32)
    columns = zip(nothing, *stages.map(_hash_piece, nodes.pieces, nodes), strict=True)
    codes, splits, hashes = map(np.concatenate, columns)
    del columns
    rows = order_of(codes[:, 0])
    in_order = codes.take(rows, axis=0)
    if (in_order[1:, 0] == in_order[:-1, 0]).any():
        rows = np.lexsort(codes.T[::-1]).astype(np.uint32)
        in_order = codes.take(rows, axis=0)
    return _Sorted(rows, in_order, splits.take(rows), hashes.take(rows))


def _save_ranks(spill: Spill, nodes: TypeNodes, table_name: str, own: _Sorted, ranks: np.ndarray) -> None:
    by_row = np.empty(len(ranks), np.int32)
    by_row[own.rows] = ranks
    for piece, stop in zip(nodes.pieces, accumulate(piece.rows for piece in nodes.pieces), strict=True):
        spill.save(f"ranks-{piece.name}", by_row[stop - piece.rows : stop])
    is_repeat = np.append(False, (own.codes[1:] == own.codes[:-1]).all(axis=1))
    if len(repeated := np.flatnonzero(is_repeat[1:] & ~is_repeat[:-1])):
        raise UserError(
            f"{table_name} has {len(repeated):,} duplicate ids in column {nodes.roles.names['id']!r}: "
            f"{listed(sorted(keys_of(spill, [nodes], ranks[repeated[:6]])))}. Keep one row per node"
            + (" and time." if nodes.roles.time_kind else ".")
        )


def rank_nodes(stages: Stages, types: Sequence[TypeNodes], table_names: Sequence[str]) -> None:
    """Saves each piece's ranks, `types`, `splits` and `hashes` by rank, and each type's `Ranks`."""
    spill = stages.spill
    found = [_sorted(stages, nodes) for nodes in types]
    type_of = np.repeat(np.arange(len(types), dtype=np.int8), [len(nodes) for nodes in types])
    if len(types) > 1:
        type_of = type_of[order_of(np.concatenate([own.codes[:, 0] for own in found]))]
    splits = np.empty(len(type_of), np.int8)
    hashes = np.empty(len(type_of), np.uint32)
    for node_type, own in enumerate(found):
        ranks = np.arange(len(type_of), dtype=np.int32)[type_of == node_type]
        _save_ranks(spill, types[node_type], table_names[node_type], own, ranks)
        Ranks(spill, node_type, len(types) == 1).save(own.codes, ranks)
        splits[ranks] = own.splits
        hashes[ranks] = own.hashes
    spill.save("types", type_of)
    spill.save("splits", splits)
    spill.save("hashes", hashes)


def keys_of(spill: Spill, types: Sequence[TypeNodes], ranks: np.ndarray) -> list[int | str]:
    """A few nodes' ids, for a message."""
    keys: dict[int, int | str] = {}
    for nodes in types:
        for piece in nodes.pieces:
            own = piece.ranks(spill)
            if len(rows := np.flatnonzero(np.isin(own, ranks))):
                found = keys_like(piece.keys(spill)["id"].take(rows), nodes.key_type)
                keys |= dict(zip(own[rows].tolist(), found.to_pylist(), strict=True))
    return [keys[rank] for rank in ranks.tolist()]


def read_assignment(table: Table, spill: Spill, nodes: TypeNodes) -> np.ndarray:
    """Each rank's part, from a table of `id` and `part`."""
    parts = np.full(len(nodes), -1, np.int32)
    id_column, part_column = table.identity
    for chunk in table.chunks([]):
        with chunk.column(part_column) as column:
            given = as_integers(as_text(column)).fill_null(-1).to_numpy()
            refuse((given < 0) | (given >= len(nodes)), lambda _: "must be a part's number, counted from 0.")
        with chunk.column(id_column) as column:
            ranks = Ranks(spill).find(keys_like(as_keys(column), nodes.key_type))
            refuse(ranks < 0, lambda _: "is not in the node table. Remove that row.")
            before = parts[ranks]
            parts[ranks] = given
            is_conflict = (parts[ranks] != given) | ((before >= 0) & (before != given))
            refuse(is_conflict, lambda _: "is given two parts. Keep one.")
    if len(missing := np.flatnonzero(parts < 0)):
        examples = listed(sorted(keys_of(spill, [nodes], missing[:6])))
        raise UserError(f"{table.name} gives no part to {len(missing):,} nodes: {examples}. Add them.")
    return parts
