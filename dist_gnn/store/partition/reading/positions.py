"""Giving each node its position (see `codes.py`), and refusing duplicate ids.

All node types share one range of positions, in which they are interleaved.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import pyarrow as pa

from dist_gnn.errors import UserError, listed
from dist_gnn.store.indexes.hashes import codes_of
from dist_gnn.store.partition.reading.codes import PositionIndex
from dist_gnn.store.partition.reading.nodes import NodeChunk, TypeNodes
from dist_gnn.store.partition.shuffle import order_of
from dist_gnn.store.partition.spill import Spill
from dist_gnn.store.partition.stages import Stages
from dist_gnn.store.row_checks import duplicate_ids_error
from dist_gnn.tables.cells.labels import labels_like
from dist_gnn.tables.cells.parsing import refuse
from dist_gnn.tables.cells.splits import hashed_splits
from dist_gnn.tables.cells.values import as_integers, as_keys, as_text, keys_like
from dist_gnn.tables.source import Table


@dataclass(frozen=True)
class _Sorted:
    """One type's nodes, in the order of their codes."""

    rows: np.ndarray  # each node's row in the type's concatenated chunks
    codes: np.ndarray
    splits: np.ndarray
    hashes: np.ndarray


def _hash_chunk(
    spill: Spill, nodes: TypeNodes, chunk: NodeChunk
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's code and split, and a hash that is the same whether its id is a number or a text."""
    rows = chunk.keys(spill)
    keys = keys_like(rows["id"], nodes.key_type)
    text = keys.cast(pa.string())
    splits = rows["split"].to_numpy().copy()
    if "label" in nodes.roles.names and "split" not in nodes.roles.names:
        splits = hashed_splits(text, labels_like(rows["label"], nodes.label_type))
    codes = codes_of(keys)
    return codes, splits, (codes if keys.type == text.type else codes_of(text))[:, 0].astype(np.uint32)


def _sorted(stages: Stages, nodes: TypeNodes) -> _Sorted:
    nothing = codes_of(pa.array([], nodes.key_type)), np.empty(0, np.int8), np.empty(0, np.uint32)
    columns = zip(nothing, *stages.map(_hash_chunk, nodes.chunks, nodes), strict=True)
    codes, splits, hashes = map(np.concatenate, columns)
    del columns
    rows = order_of(codes[:, 0])
    in_order = codes.take(rows, axis=0)
    if (in_order[1:, 0] == in_order[:-1, 0]).any():
        rows = np.lexsort(codes.T[::-1]).astype(np.uint32)
        in_order = codes.take(rows, axis=0)
    return _Sorted(rows, in_order, splits.take(rows), hashes.take(rows))


def _save_positions(
    spill: Spill, nodes: TypeNodes, table_name: str, by_code: _Sorted, positions: np.ndarray
) -> None:
    """Saves the positions of each chunk's rows, and refuses duplicate ids."""
    by_row = np.empty(len(positions), np.int32)
    by_row[by_code.rows] = positions
    for chunk, stop in zip(nodes.chunks, accumulate(chunk.rows for chunk in nodes.chunks), strict=True):
        spill.save(f"positions-{chunk.name}", by_row[stop - chunk.rows : stop])
    is_repeat = np.append(False, (by_code.codes[1:] == by_code.codes[:-1]).all(axis=1))
    if len(repeated := np.flatnonzero(is_repeat[1:] & ~is_repeat[:-1])):
        examples = keys_of(spill, [nodes], positions[repeated[:6]])
        raise duplicate_ids_error(
            table_name, nodes.roles, len(repeated), examples, bool(nodes.roles.time_kind)
        )


def position_nodes(stages: Stages, types: Sequence[TypeNodes], table_names: Sequence[str]) -> None:
    """Saves each chunk's positions and each type's `PositionIndex`.

    It also saves the nodes' `types`, `splits` and `hashes`, by position.
    """
    spill = stages.spill
    sorted_types = [_sorted(stages, nodes) for nodes in types]
    node_types = np.repeat(np.arange(len(types), dtype=np.int8), [len(nodes) for nodes in types])
    if len(types) > 1:
        node_types = node_types[order_of(np.concatenate([by_code.codes[:, 0] for by_code in sorted_types]))]
    splits = np.empty(len(node_types), np.int8)
    hashes = np.empty(len(node_types), np.uint32)
    for node_type, by_code in enumerate(sorted_types):
        positions = np.arange(len(node_types), dtype=np.int32)[node_types == node_type]
        _save_positions(spill, types[node_type], table_names[node_type], by_code, positions)
        PositionIndex(spill, node_type, len(types) == 1).save(by_code.codes, positions)
        splits[positions] = by_code.splits
        hashes[positions] = by_code.hashes
    spill.save("types", node_types)
    spill.save("splits", splits)
    spill.save("hashes", hashes)


def keys_of(spill: Spill, types: Sequence[TypeNodes], positions: np.ndarray) -> list[int | str]:
    """A few nodes' ids, for a message."""
    keys: dict[int, int | str] = {}
    for nodes in types:
        for chunk in nodes.chunks:
            chunk_positions = chunk.positions(spill)
            if len(rows := np.flatnonzero(np.isin(chunk_positions, positions))):
                chunk_keys = keys_like(chunk.keys(spill)["id"].take(rows), nodes.key_type)
                keys |= dict(zip(chunk_positions[rows].tolist(), chunk_keys.to_pylist(), strict=True))
    return [keys[position] for position in positions.tolist()]


def read_assignment(table: Table, spill: Spill, nodes: TypeNodes) -> np.ndarray:
    """Each position's part, from a table of `id` and `part`."""
    parts = np.full(len(nodes), -1, np.int32)
    id_column, part_column = table.identity
    for chunk in table.chunks([]):
        with chunk.column(part_column) as column:
            given = as_integers(as_text(column)).fill_null(-1).to_numpy()
            refuse((given < 0) | (given >= len(nodes)), lambda _: "must be a part's number, counted from 0.")
        with chunk.column(id_column) as column:
            positions = PositionIndex(spill).find(keys_like(as_keys(column), nodes.key_type))
            refuse(positions < 0, lambda _: "is not in the node table. Remove that row.")
            before = parts[positions]
            parts[positions] = given
            is_conflict = (parts[positions] != given) | ((before >= 0) & (before != given))
            refuse(is_conflict, lambda _: "is given two parts. Keep one.")
    if len(missing := np.flatnonzero(parts < 0)):
        examples = listed(sorted(keys_of(spill, [nodes], missing[:6])))
        raise UserError(f"{table.name} gives no part to {len(missing):,} nodes: {examples}. Add them.")
    return parts
