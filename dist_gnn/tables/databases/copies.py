"""Copying a schema's databases and lake tables to Parquet, so that every pass sees the same rows."""

import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dist_gnn.errors import UserError, without_secrets
from dist_gnn.files import Location
from dist_gnn.tables.cells.values import decoded
from dist_gnn.tables.databases.duckdb_connection import connect
from dist_gnn.tables.databases.sql import Database, open_database, reading
from dist_gnn.tables.formats.lakes import with_empty_first
from dist_gnn.tables.formats.parquet import parquet_piece
from dist_gnn.tables.formats.pieces import ROW_NUMBER, Copy, Piece
from dist_gnn.tables.formats.registry import lake_at
from dist_gnn.tables.schema.file import SchemaFile

SHARED_COPIES = ".dist-gnn-copies"  # in a graph's folder, while workers partition it


def _storable(rows: pa.RecordBatch) -> pa.RecordBatch:
    """Parquet has no intervals, so they become seconds."""
    columns = [decoded(column) if pa.types.is_interval(column.type) else column for column in rows.columns]
    return (
        pa.record_batch(columns, rows.schema.names)
        if any(map(pa.types.is_interval, rows.schema.types))
        else rows
    )


def copy_of(name: str, batches: Iterable[pa.RecordBatch], folder: Location, staging: Path) -> Copy:
    """Writes the batches to Parquet. A new file begins wherever the batches' types change."""
    pieces = list[Piece]()
    for schema, same in groupby(map(_storable, batches), lambda rows: rows.schema):
        file = folder / f"{uuid.uuid4().hex}.parquet"
        with file.writing(staging, durable=False) as draft, pq.ParquetWriter(draft, schema) as writer:
            for rows in same:
                writer.write_batch(rows)
        first_row = sum(piece.rows for piece in pieces)
        pieces.append(replace(parquet_piece(file), name=name, first_row=first_row))
    return Copy(pieces)


def copy_of_query(database: Database, name: str, sql: str, folder: Location, staging: Path) -> Copy:
    """Writes a query's rows to Parquet.

    A column of both text and numbers, as SQLite allows, is read later as a text file's column would be.
    """
    copy = copy_of(name, database.batches(sql), folder, staging)

    def untyped(piece: Piece) -> Piece:
        types = zip(piece.columns, piece.types or (), strict=True)
        return replace(piece, types=[None if column in database.mixed else kind for column, kind in types])

    return Copy(list(map(untyped, copy.pieces)))


def _sorted(batches: Iterator[pa.RecordBatch], staging: Path, memory: int) -> Iterator[pa.RecordBatch]:
    """The rows sorted by all their columns. The first batch must be empty."""
    schema = next(batches).schema
    with connect(staging, memory) as database:
        rows = database.from_arrow(pa.RecordBatchReader.from_batches(schema, batches)).order("ALL")
        yield from with_empty_first(rows.to_arrow_reader(1 << 14).cast(schema))


def _refuse_references(schema: SchemaFile, type_name: str) -> None:
    """Refuses links and edges to a type whose rows are numbered in an order that no other table can know."""
    keys = [
        f"nodes.{name}.links" for name, nodes in schema.nodes.items() if type_name in nodes.links.values()
    ]
    for name, edges in schema.edges.items():
        for end in (edges.src, edges.dst):
            if end is None or type_name in (end.values() if isinstance(end, dict) else [end]):
                keys.append(f"edges.{name}")
    if keys:
        raise UserError(
            f"The ids of {type_name} are {ROW_NUMBER}, but its table has no order of rows, so the numbers in "
            f"{keys[0]} would name the wrong nodes. "
            f"Give {type_name} a column of ids, or use `sql` with ORDER BY."
        )


@contextmanager
def copied(
    schema: SchemaFile, staging: Path, memory: int, shared: Location | None = None
) -> Iterator[SchemaFile]:
    """Yields the schema with a Parquet copy in place of each query, database table and lake table.

    The copies lie in `shared` if other machines must read them, and otherwise in `staging`.
    """
    folder = shared or Location(staging)
    sections: dict[str, dict[str, Any]] = {"nodes": dict(schema.nodes), "edges": dict(schema.edges)}
    with ExitStack() as cleanup:
        with ExitStack() as connections:

            @cache
            def database() -> Database:
                return connections.enter_context(
                    open_database(schema.database, schema.folder, staging, memory)
                )

            @cache
            def table_of(
                key: str, table: str | None, sql: str | None, numbered_type: str | None
            ) -> Copy | str | None:
                """A copy of the table, or its path if it needs none.

                `numbered_type` names the type whose ids count these rows. Rows without an order get one.
                """
                lake = None if sql or schema.is_in_database(table) else lake_at(str(table))
                if not (lake or sql or schema.is_in_database(table)):
                    return table
                if shared:
                    cleanup.callback(folder.remove)
                if lake:
                    batches = lake.batches()
                    if numbered_type and not lake.is_ordered:
                        _refuse_references(schema, numbered_type)
                        batches = _sorted(batches, staging, memory)
                    return copy_of(without_secrets(str(table)), batches, folder, staging)
                source = database()
                with reading(key or f"The table {table!r}"):
                    query = sql or source.whole_table(str(table))
                    if numbered_type and (in_order := source.in_order(query)) != query:
                        _refuse_references(schema, numbered_type)
                        query = in_order
                    return copy_of_query(source, key or f"{table} in {source.name}", query, folder, staging)

            for section, tables in sections.items():
                for name, entry in tables.items():
                    if entry.sql or isinstance(entry.table, str | os.PathLike):
                        key = f"{section}.{name}.sql" if entry.sql else ""
                        numbered_type = name if section == "nodes" and entry.id == ROW_NUMBER else None
                        path = str(entry.table) if entry.table else None
                        table = table_of(key, path, entry.sql, numbered_type)
                        tables[name] = entry.model_copy(update={"table": table})
        yield schema.model_copy(update=sections)
