"""Reading and checking the node table.

A node's `rank` is its place in the order of keys. Everything up to the final numbering uses ranks,
so the order of the input's rows and files cannot change the graph.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
from duckdb import DuckDBPyConnection

from dist_gnn.columns import NO_SPLIT, TEST, TRAIN, VAL, Roles, plain
from dist_gnn.errors import UserError, listed
from dist_gnn.ingest.options import RESERVED, Reading, assign_roles
from dist_gnn.tables.features import converted, describe_features
from dist_gnn.tables.labels import LabelType, labels_like
from dist_gnn.tables.source import Table
from dist_gnn.tables.values import as_integers, as_keys, as_splits, as_text

log = logging.getLogger("dist_gnn")

MAX_NODES = 2**31 - 2
HASHED_SPLIT = f"""CASE WHEN NOT labelled THEN {NO_SPLIT} ELSE
    [{TRAIN}, {TRAIN}, {TRAIN}, {VAL}, {TEST}][(md5_number_lower(key::VARCHAR) % 5)::INT + 1] END"""


@dataclass(frozen=True)
class Nodes:
    """The database now holds `keys(key, rank)`."""

    roles: Roles
    key_type: pa.DataType
    label_type: pa.DataType
    spool: Path  # the checked rows, in the input's order, with ids and labels as text
    ranks: np.ndarray  # by input row
    splits: np.ndarray  # by rank
    graphs: np.ndarray | None  # by rank: which of the `graph` column's values

    def __len__(self) -> int:
        return len(self.ranks)


def spooled(path: Path) -> Iterator[pa.RecordBatch]:
    with pa.OSFile(str(path)) as file:
        yield from pa.ipc.open_stream(file)


def node_roles(table: Table, reading: Reading) -> Roles:
    picked = [table.require(name, "--features") for name in reading.features or ()]
    excluded = [table.require(name, "--exclude") for name in reading.exclude]
    categorical = [table.require(name, "--categorical") for name in reading.categorical]
    names = assign_roles(table, reading.node_names, [*picked, *excluded])
    if clash := [name for name in picked if name == names.get("label")]:
        raise UserError(f"The label {listed(clash)} cannot be a feature too. Take it out of --features.")
    # With another column as the id or label, one that is called so is still no feature.
    free = [name for name in table.columns if name not in names.values()]
    free = [
        name for name in free if name in categorical or plain(name) not in (*RESERVED, *reading.node_names)
    ]
    if reading.features is None:
        ready = [name for name in free if plain(name) == "features" and name not in excluded]
        picked = [*ready, *categorical] if ready else free
    picked = sorted({name for name in picked if name not in excluded}, key=plain)
    spellings = {"number": reading.decimal, "date": reading.dates}
    features = describe_features(table, picked, categorical, spellings, reading.halved)
    if not features:
        log.warning("%s has no feature columns, so every node gets a constant feature.", table.name)
    return Roles(names, tuple(features))


def _checked_rows(table: Table, roles: Roles, labels: LabelType) -> Iterator[pa.RecordBatch]:
    readers = {
        "id": lambda c: as_keys(c).cast(pa.string()),
        "label": labels.watch,
        "split": as_splits,
        "graph": as_text,
    }
    for chunk in table.chunks([*roles.names.values(), *(feature.name for feature in roles.features)]):
        columns = {
            "label": pa.nulls(len(chunk), pa.string()),
            "split": np.full(len(chunk), NO_SPLIT, np.int8),
        }
        for role, name in roles.names.items():
            with chunk.column(name) as column:
                columns[role] = readers[role](column)
        yield pa.record_batch(columns | {f.stored_name: converted(chunk, f.name, f) for f in roles.features})


def _is_total(rows: pa.RecordBatch) -> bool:
    """A spreadsheet's sum below numeric ids."""
    others = as_integers(rows["id"][:-1])
    return plain(rows["id"][-1].as_py()) in (
        "total",
        "totals",
        "grand_total",
        "sum",
    ) and others.null_count == 0 < len(others)


def read_nodes(table: Table, roles: Roles, database: DuckDBPyConnection, folder: Path) -> Nodes:
    labels = LabelType(table.is_untyped(roles.names.get("label", "")))
    batches = _checked_rows(table, roles, labels)
    if (first := next(batches, None)) is None:
        raise UserError(f"{table.name} has no rows. A graph needs at least one node.")
    spool, count = folder / "nodes.arrow", 0
    sample = next(table.chunks([])).columns[roles.names["id"]]
    integral = table.is_untyped(roles.names["id"]) or pa.types.is_integer(as_keys(sample).type)
    with pa.ipc.new_stream(str(spool), first.schema) as writer:
        for batch in chain([first], batches):
            writer.write_batch(batch)
            integral = integral and as_integers(batch["id"]).null_count == 0
            count += len(batch)
    if table.is_untyped(roles.names["id"]) and _is_total(batch):
        raise UserError(
            f"The last row of {table.name}, {batch['id'][-1].as_py()!r}, looks like a total. Remove it."
        )
    if count > MAX_NODES:
        raise UserError(f"{table.name} has {count:,} rows; a graph holds at most {MAX_NODES:,} nodes.")
    key_type = pa.int64() if integral else pa.string()
    _stage_keys(database, spool, key_type, labels.type)
    _refuse_duplicates(table, database)

    split = "split" if "split" in roles.names else HASHED_SPLIT
    group = "dense_rank() OVER (ORDER BY graph) - 1" if "graph" in roles.names else "0"
    ranks, splits, graphs = np.empty(count, np.int32), np.empty(count, np.int8), np.zeros(count, np.int32)
    for batch in database.sql(f"SELECT row, rank, {split}, {group} FROM keys").to_arrow_reader(1 << 20):
        row, rank, its_split, its_graph = (column.to_numpy() for column in batch.columns)
        ranks[row], splits[rank], graphs[rank] = rank, its_split, its_graph
    return Nodes(
        roles, key_type, labels.type, spool, ranks, splits, graphs if "graph" in roles.names else None
    )


def _stage_keys(
    database: DuckDBPyConnection, spool: Path, key_type: pa.DataType, label_type: pa.DataType
) -> None:
    schema = pa.schema(
        {"row": pa.int32(), "key": key_type, "split": pa.int8(), "labelled": pa.bool_(), "graph": pa.string()}
    )

    def rows() -> Iterator[pa.RecordBatch]:
        start = 0
        for batch in spooled(spool):
            keys = as_integers(batch["id"]) if pa.types.is_integer(key_type) else batch["id"]
            graphs = batch["graph"] if "graph" in batch.schema.names else pa.nulls(len(batch), pa.string())
            labelled = labels_like(batch["label"], label_type).is_valid()
            places = np.arange(start, start + len(batch), dtype=np.int32)
            yield pa.record_batch([places, keys, batch["split"], labelled, graphs], schema=schema)
            start += len(batch)

    database.register("node_rows", pa.RecordBatchReader.from_batches(schema, rows()))
    database.execute(
        "CREATE TABLE keys AS SELECT *, (row_number() OVER (ORDER BY key) - 1)::INT rank FROM node_rows"
    )


def _refuse_duplicates(table: Table, database: DuckDBPyConnection) -> None:
    query = "SELECT key, count(*) OVER () FROM keys GROUP BY key HAVING count(*) > 1 ORDER BY key LIMIT 6"
    if repeats := database.sql(query).fetchall():
        raise UserError(
            f"{table.name} has {repeats[0][1]:,} duplicate ids in column {table.identity[0]!r}: "
            f"{listed(key for key, _ in repeats)}. Keep one row per node."
        )
