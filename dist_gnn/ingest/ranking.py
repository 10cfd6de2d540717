"""Giving each node its rank, and refusing duplicate ids."""

import duckdb
import numpy as np
import pyarrow as pa

from dist_gnn.columns import NO_SPLIT, TEST, TRAIN, VAL
from dist_gnn.errors import UserError, listed
from dist_gnn.ingest.codes import Ranks, codes_of
from dist_gnn.ingest.nodes import NodePiece, Nodes
from dist_gnn.ingest.shuffle import order_of
from dist_gnn.ingest.spill import Spill
from dist_gnn.ingest.stages import Stages
from dist_gnn.tables.labels import labels_like
from dist_gnn.tables.source import Table
from dist_gnn.tables.values import keys_like

_HASHED_SPLITS = np.array([TRAIN, TRAIN, TRAIN, VAL, TEST], np.int8)


def hashed_splits(keys: pa.Array, labels: pa.Array) -> np.ndarray:
    """60/20/20 of those with a label, by their ids as text."""
    with duckdb.connect(config={"threads": 1}) as database:
        fifths = database.from_arrow(pa.table({"key": keys})).select("(md5_number_lower(key) % 5)::INT fifth")
        return np.where(labels.is_valid(), _HASHED_SPLITS[fifths.fetchnumpy()["fifth"]], np.int8(NO_SPLIT))


def _describe(spill: Spill, nodes: Nodes, piece: NodePiece) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's code and split, and a hash that is the same whether its id is a number or a text."""
    rows = piece.keys(spill)
    keys = keys_like(rows["id"], nodes.key_type)
    text = keys.cast(pa.string())
    if "split" in nodes.roles.names:
        splits = rows["split"].to_numpy().copy()
    else:
        splits = hashed_splits(text, labels_like(rows["label"], nodes.label_type))
    return codes_of(keys), splits, codes_of(text)[:, 0].astype(np.uint32)


def rank_nodes(stages: Stages, table: Table, nodes: Nodes) -> None:
    """Saves `ranks` by row, `splits` and `hashes` by rank, and the `Ranks`."""
    spill = stages.spill
    codes, splits, hashes = map(np.concatenate, zip(*stages.map(_describe, nodes.pieces, nodes), strict=True))
    rows = order_of(codes[:, 0])
    in_order = codes.take(rows, axis=0)
    if (in_order[1:, 0] == in_order[:-1, 0]).any():
        rows = np.lexsort(codes.T[::-1]).astype(np.uint32)
        in_order = codes.take(rows, axis=0)
    del codes
    ranks = np.empty(len(rows), np.int32)
    ranks[rows] = np.arange(len(rows), dtype=np.int32)
    spill.save("ranks", ranks)
    is_repeat = np.append(False, (in_order[1:] == in_order[:-1]).all(axis=1))
    if len(repeated := np.flatnonzero(is_repeat[1:] & ~is_repeat[:-1])):
        raise UserError(
            f"{table.name} has {len(repeated):,} duplicate ids in column {table.identity[0]!r}: "
            f"{listed(sorted(keys_of(spill, nodes, repeated[:6])))}. Keep one row per node."
        )
    Ranks(spill).save(in_order)
    spill.save("splits", splits.take(rows))
    spill.save("hashes", hashes.take(rows))


def keys_of(spill: Spill, nodes: Nodes, ranks: np.ndarray) -> list[int | str]:
    """A few nodes' ids, for a message."""
    keys: dict[int, int | str] = {}
    for piece in nodes.pieces:
        own = piece.ranks(spill)
        if len(rows := np.flatnonzero(np.isin(own, ranks))):
            found = keys_like(piece.keys(spill)["id"].take(rows), nodes.key_type)
            keys |= dict(zip(own[rows].tolist(), found.to_pylist(), strict=True))
    return [keys[rank] for rank in ranks.tolist()]
