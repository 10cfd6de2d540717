"""A table's splits: from a `split` column, from masks as DGL and PyG save them, or from its ids."""

import numpy as np
import pyarrow as pa

from dist_gnn.tables.cells.parsing import refuse
from dist_gnn.tables.cells.values import SPLIT_WORDS, as_kind, as_splits
from dist_gnn.tables.schema.definition import NO_SPLIT, TEST, TRAIN, VAL, plain
from dist_gnn.tables.source import Chunk, Table

MASKS = {f"{word}_mask": code for word, code in SPLIT_WORDS.items()}
_HASHED_SPLITS = np.array([TRAIN, TRAIN, TRAIN, VAL, TEST], np.int8)


def hashed_splits(keys: pa.Array, labels: pa.Array) -> np.ndarray:
    """Splits the labelled rows 60/20/20, by a hash of their ids as text."""
    from dist_gnn.tables.databases.duckdb_connection import connect

    with connect() as database:
        fifths = database.from_arrow(pa.table({"key": keys})).select("(md5_number_lower(key) % 5)::INT fifth")
        return np.where(labels.is_valid(), _HASHED_SPLITS[fifths.fetchnumpy()["fifth"]], np.int8(NO_SPLIT))


def mask_columns(table: Table) -> list[str]:
    """The table's columns with names such as `train_mask`."""
    return [name for name in table.columns if plain(name) in MASKS]


def split_columns(table: Table, name: str | None) -> list[str]:
    """The columns that hold the split. If `name` is a mask, all masks are read."""
    if name is None:
        return []
    return mask_columns(table) if plain(name) in MASKS else [name]


def read_splits(chunk: Chunk, name: str) -> np.ndarray:
    """Each row's split as a code, from the column `name`, or from all masks if `name` is a mask."""
    if plain(name) not in MASKS:
        with chunk.column(name) as column:
            return as_splits(column)
    splits = np.full(len(chunk), NO_SPLIT, np.int8)
    for mask in mask_columns(chunk.table):
        with chunk.column(mask) as column:
            chosen = np.asarray(as_kind(column, "boolean", None).fill_null(False))
            refuse(chosen & (splits != NO_SPLIT), lambda _: "is set, and so is another mask. Keep one.")
        splits[chosen] = MASKS[plain(mask)]
    return splits
