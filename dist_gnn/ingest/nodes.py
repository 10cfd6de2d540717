"""Reading and checking the node table.

A node's `rank` is its place in the order of keys. Everything up to the final numbering uses ranks,
so the order of the input's rows and files cannot change the graph.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from duckdb import DuckDBPyConnection

from dist_gnn.columns import NO_SPLIT, TEST, TRAIN, VAL, Roles, plain
from dist_gnn.errors import UserError, listed
from dist_gnn.ingest.options import RESERVED, Reading, assign_roles
from dist_gnn.tables.evidence import gather_evidence, usual_spelling
from dist_gnn.tables.features import converted, describe_features
from dist_gnn.tables.labels import LabelReader, labels_like
from dist_gnn.tables.masks import MASKS, read_splits, split_columns
from dist_gnn.tables.outliers import Magnitudes
from dist_gnn.tables.source import Table
from dist_gnn.tables.types import is_text
from dist_gnn.tables.values import as_integers, as_keys, as_text

log = logging.getLogger("dist_gnn")

MAX_NODES = 2**31 - 2
_CHUNK_VALUES = 8 << 20
HASHED_SPLIT = f"""CASE WHEN NOT labelled THEN {NO_SPLIT} ELSE
    [{TRAIN}, {TRAIN}, {TRAIN}, {VAL}, {TEST}][(md5_number_lower(key::VARCHAR) % 5)::INT + 1] END"""


@dataclass(frozen=True)
class Nodes:
    """The database now holds `keys(key, rank)`."""

    roles: Roles
    key_type: pa.DataType
    label_type: pa.DataType
    spool: Path  # the checked rows, in the input's order, with ids and labels as text
    text_bytes: int  # of a row, on average
    ranks: np.ndarray  # by input row
    splits: np.ndarray  # by rank
    graphs: np.ndarray | None  # by rank: which of the `graph` column's values

    def __len__(self) -> int:
        return len(self.ranks)


def spooled(path: Path) -> Iterator[pa.RecordBatch]:
    with pa.OSFile(str(path)) as file:
        yield from pa.ipc.open_stream(file)


def _feature_columns(table: Table, reading: Reading) -> tuple[dict[str, str], list[str]]:
    """The columns that have a role, and those that may be features."""
    picked = [table.require(name, "--features") for name in reading.features or ()]
    excluded = [table.require(name, "--exclude") for name in reading.exclude]
    categorical = [table.require(name, "--categorical") for name in reading.categorical]
    names = assign_roles(table, reading.node_names, [*picked, *excluded])
    if clash := [name for name in picked if name == names.get("label")]:
        raise UserError(f"The label {listed(clash)} cannot be a feature too. Take it out of --features.")
    # With another column as the id or label, one that is called so is still no feature.
    reserved = {*RESERVED, *MASKS, *reading.node_names}
    free = [name for name in table.columns if name not in names.values()]
    free = [name for name in free if name in categorical or plain(name) not in reserved]
    if reading.features is None:
        ready = [name for name in free if plain(name) == "features" and name not in excluded]
        picked = [*ready, *categorical] if ready else free
    return names, sorted({name for name in picked if name not in excluded}, key=plain)


def node_roles(table: Table, reading: Reading) -> tuple[Roles, LabelReader | None]:
    """Decides each column's kind and spelling, from all its values."""
    names, columns = _feature_columns(table, reading)
    label = names.get("label")
    written_label = [label] if label and table.is_untyped(label) else []
    evidence = gather_evidence(table, [*columns, *written_label], closely=written_label)
    features = describe_features(
        table,
        {name: evidence[name] for name in columns},
        named=[table.require(name) for name in reading.features or ()],
        categorical=[table.require(name) for name in reading.categorical],
        halved=reading.halved,
    )
    if not features:
        log.warning("%s has no feature columns, so every node gets a constant feature.", table.name)

    def spelling(name: str | None, kind: str) -> str | None:
        own = evidence[name].spellings.get(kind) if name in evidence else None
        alike = [evidence[feature.name] for feature in features if feature.kind == kind]
        return reading.spellings.get(kind) or own or usual_spelling(alike, kind)

    spelled = tuple(replace(feature, spelling=spelling(feature.name, feature.kind)) for feature in features)
    roles = Roles(names, spelled, table.given_header, tuple(reading.spellings), spelling(label, "number"))
    return roles, LabelReader(table, label, roles.decimal, evidence.get(label)) if label else None


def _checked_rows(table: Table, roles: Roles, labels: LabelReader | None) -> Iterator[pa.RecordBatch]:
    readers = {"id": lambda column: as_keys(column).cast(pa.string()), "graph": as_text}
    readers |= {"label": labels.read} if labels else {}
    wanted = [*roles.names.values(), *split_columns(table, roles.names.get("split"))]
    rows = max(16, _CHUNK_VALUES // (1 + sum(feature.width for feature in roles.features)))
    for read in table.chunks([*wanted, *(feature.name for feature in roles.features)]):
        for chunk in read.slices(rows):  # sparse vectors grow
            columns = {
                "label": pa.nulls(len(chunk), pa.string()),
                "split": np.full(len(chunk), NO_SPLIT, np.int8),
            }
            for role, name in roles.names.items():
                with chunk.column(name) as column:
                    columns[role] = read_splits(chunk, name) if role == "split" else readers[role](column)
            features = {each.stored_name: converted(chunk, each.name, each) for each in roles.features}
            yield pa.record_batch(columns | features)


def _check_for_total(table: Table, last_id: str, others_are_numbers: bool) -> None:
    """A spreadsheet's closing sum."""
    if plain(last_id).rstrip(":") in ("total", "totals", "grand_total", "sum"):
        message = f"The last row of {table.name}, {last_id!r}, looks like a total."
        if others_are_numbers:
            raise UserError(f"{message} Remove it.")
        log.warning("%s It becomes a node unless you remove it.", message)


def _may_be_integers(table: Table, column: str) -> bool:
    """Ids that are typed as text stay text."""
    return all(pa.types.is_integer(as_keys(pa.nulls(0, kind)).type) for kind in table.types(column))


def read_nodes(
    table: Table, roles: Roles, labels: LabelReader | None, database: DuckDBPyConnection, folder: Path
) -> Nodes:
    batches = _checked_rows(table, roles, labels)
    if (first := next(batches, None)) is None:
        raise UserError(f"{table.name} has no rows. A graph needs at least one node.")
    spool = folder / "nodes.arrow"
    count = 0
    text_ids = 0
    text_bytes = 0
    magnitudes = [Magnitudes(feature) for feature in roles.features if feature.kind == "number"]
    with pa.ipc.new_stream(str(spool), first.schema) as writer:
        for batch in chain([first], batches):
            writer.write_batch(batch)
            count += len(batch)
            text_ids += as_integers(batch["id"]).null_count if text_ids < 2 else 0
            text_bytes += sum(pc.sum(pc.binary_length(c)).as_py() or 0 for c in batch.columns if is_text(c))
            for each in magnitudes:
                each.add(batch[each.feature.stored_name])
    _check_for_total(
        table, batch["id"][-1].as_py(), table.is_untyped(roles.names["id"]) and text_ids == 1 < count
    )
    label_type = labels.finish() if labels else pa.string()
    for warning in chain(labels.warnings() if labels else (), *(each.warnings() for each in magnitudes)):
        log.warning("%s", warning)
    if count > MAX_NODES:
        raise UserError(f"{table.name} has {count:,} rows; a graph holds at most {MAX_NODES:,} nodes.")
    key_type = pa.int64() if not text_ids and _may_be_integers(table, roles.names["id"]) else pa.string()
    _stage_keys(database, spool, key_type, label_type)
    _refuse_duplicates(table, database)

    split = "split" if "split" in roles.names else HASHED_SPLIT
    group = "dense_rank() OVER (ORDER BY graph) - 1" if "graph" in roles.names else "0"
    ranks = np.empty(count, np.int32)
    splits = np.empty(count, np.int8)
    graphs = np.zeros(count, np.int32)
    for batch in database.sql(f"SELECT row, rank, {split}, {group} FROM keys").to_arrow_reader(1 << 20):
        row, rank, its_split, its_graph = (column.to_numpy() for column in batch.columns)
        ranks[row] = rank
        splits[rank] = its_split
        graphs[rank] = its_graph
    return Nodes(
        roles,
        key_type,
        label_type,
        spool,
        text_bytes // count,
        ranks,
        splits,
        graphs if "graph" in roles.names else None,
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
