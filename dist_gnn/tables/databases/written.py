"""Writing predictions to a table of SQLite, DuckDB or PostgreSQL, in one transaction."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dist_gnn.errors import UserError
from dist_gnn.files import Location
from dist_gnn.files.scratch import digest
from dist_gnn.tables.cells.values import decoded, is_list
from dist_gnn.tables.databases.addresses import is_server
from dist_gnn.tables.databases.sql import (
    WRITTEN_MARK,
    Database,
    DuckDB,
    PostgreSQL,
    SQLite,
    open_for_writing,
    quoted,
    reading,
)
from dist_gnn.tables.output import with_named_scores

_BATCH_ROWS = 1 << 14
_MOST_NAMED_SCORES = 100
_LONGEST_NAME = 63  # bytes. PostgreSQL would cut a longer name short, in silence


def _sql_type(kind: pa.DataType, database: Database) -> str:
    is_sqlite = isinstance(database, SQLite)
    if is_list(pa.nulls(0, kind)):
        return "TEXT" if is_sqlite else f"{_sql_type(kind.value_type, database)}[]"
    if pa.types.is_integer(kind):
        return "BIGINT"
    if pa.types.is_floating(kind):
        return "DOUBLE PRECISION"
    if pa.types.is_timestamp(kind):
        return "TIMESTAMP"
    return "BOOLEAN" if pa.types.is_boolean(kind) else "TEXT"


def _for_sqlite(column: pa.Array) -> list[Any]:
    """SQLite has no lists and no times. It gets JSON, and the text that its date functions read."""
    if is_list(column):
        return [json.dumps(value) for value in column.to_pylist()]
    if pa.types.is_timestamp(column.type):
        return [value and value.isoformat(" ") for value in column.to_pylist()]
    return column.to_pylist()


def _insert(database: Database, table: str, rows: pa.RecordBatch) -> None:
    connection = database.connection
    if isinstance(database, DuckDB):
        connection.register("dist_gnn_rows", pa.table(rows))
        connection.execute(f"INSERT INTO {table} SELECT * FROM dist_gnn_rows")
    elif isinstance(database, PostgreSQL):
        with connection.cursor().copy(f"COPY {table} FROM STDIN") as copy:
            for row in zip(*(column.to_pylist() for column in rows.columns), strict=True):
                copy.write_row(row)
    else:
        marks = ", ".join("?" * rows.num_columns)
        connection.executemany(
            f"INSERT INTO {table} VALUES ({marks})", zip(*map(_for_sqlite, rows.columns), strict=True)
        )


class DatabaseWriter:
    """Has the methods of `TableWriter`. The rows wait in a file, so that the transaction is short."""

    def __init__(self, address: str, table: str, metadata: dict[str, str]) -> None:
        if not table.strip() or "\0" in table or len(table.encode()) > _LONGEST_NAME:
            raise UserError(f"--table needs a name of 1 to {_LONGEST_NAME} bytes.")
        self._address = address if is_server(address) else Location(address).uri
        self._table = table
        self._metadata = metadata
        self._file: pq.ParquetWriter | None = None
        self.rows = 0

    def _existing(self, database: Database) -> str | None:
        """The database's name for the table, if it exists. Refuses a table that dist-gnn did not write."""
        name = database.table_in_place_of(self._table)
        if name is not None and name not in database.written_tables():
            raise UserError(
                f"It already has {name!r}, which dist-gnn did not write. "
                "Choose another --table, or drop that one."
            )
        return name

    @contextmanager
    def _transaction(self) -> Iterator[Database]:
        with open_for_writing(self._address) as database, reading(database.name):
            yield database

    @contextmanager
    def writing(self, scratch: Path) -> Iterator[None]:
        """The rows written in this block replace the table when the block ends. If it fails, none do."""
        with self._transaction() as database:  # so that a mistake shows before the work is done
            self._existing(database)
        self._path = scratch / "predictions.parquet"
        try:
            yield
        finally:
            if self._file:
                self._file.close()
        with self._transaction() as database:
            self._replace(database)
            database.connection.execute("COMMIT")

    def _replace(self, database: Database) -> None:
        """A table with the right columns is only emptied, so its grants, indexes and views stay."""
        name, execute = self._existing(database), database.connection.execute
        table = database.tables()[name] if name else ""
        if self._file is None:  # no worker had an example
            if table:
                execute(f"DELETE FROM {table}")
            return
        with closing(pq.ParquetFile(self._path)) as file:
            columns = ", ".join(
                f"{quoted(field.name)} {_sql_type(field.type, database)}" for field in file.schema_arrow
            )
            mark = f"{WRITTEN_MARK} {digest(columns)}"
            if name and database.written_tables()[name] == mark:
                execute(f"DELETE FROM {table}")
            else:
                if table:
                    execute(f"DROP TABLE {table}")
                table = table or database.new_table(self._table)
                execute(f"CREATE TABLE {table} (/* {mark} */ {columns})")
                if not isinstance(database, SQLite):  # which keeps the comment above
                    execute(f"COMMENT ON TABLE {table} IS '{mark}'")
            for rows in file.iter_batches(_BATCH_ROWS):
                _insert(database, table, rows)

    def write(self, rows: pa.Table) -> None:
        classes = json.loads(self._metadata["classes"])
        names = {f"score_{name}".casefold() for name in classes}
        if len(names) == len(classes) <= _MOST_NAMED_SCORES and all(
            len(name.encode()) <= _LONGEST_NAME for name in names
        ):
            rows = with_named_scores(rows, classes)
        rows = pa.table([decoded(column.combine_chunks()) for column in rows.columns], rows.column_names)
        rows = rows.append_column("model", pa.repeat(self._metadata["model"], len(rows)))
        rows = rows.append_column("graph_version", pa.repeat(int(self._metadata["graph_version"]), len(rows)))
        self._file = self._file or pq.ParquetWriter(self._path, rows.schema)
        self._file.write_table(rows)
        self.rows += len(rows)
