"""Reading SQLite, DuckDB and PostgreSQL. A connection is read-only, and sees one snapshot."""

import re
import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import duckdb
import pyarrow as pa

from dist_gnn.errors import UserError, optional, suggestion
from dist_gnn.files import Location
from dist_gnn.tables.databases.duckdb_connection import connect
from dist_gnn.tables.formats.lakes import with_empty_first
from dist_gnn.tables.formats.python_values import as_array
from dist_gnn.tables.schema.definition import plain

_BATCH_BYTES = 4 << 20  # in Arrow. As Python's objects, the rows take about ten times that
_POSTGRESQL = re.compile(r"(?i)^postgres(ql)?(\+\w+)?://")


class Key(NamedTuple):
    """A primary key, or a foreign key if it has a `parent`."""

    table: str
    columns: list[str]
    parent: str | None
    parent_columns: list[str]  # empty stands for the parent's primary key


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


class Database:
    """An open database. Each subclass knows how its kind lists tables and keys."""

    def __init__(self, name: str, connection: Any) -> None:
        self.name = name
        self.connection = connection
        self.mixed = set[str]()  # the last query's columns that hold both text and numbers

    def tables(self) -> dict[str, str]:
        """How SQL writes each table and view, by its name."""
        raise NotImplementedError

    def keys(self) -> list[Key]:
        """The declared primary and foreign keys."""
        raise NotImplementedError

    def _cursor(self) -> Any:
        return self.connection.cursor()

    def batches(self, sql: str) -> Iterator[pa.RecordBatch]:
        """The query's rows, in at least one batch. The batches' types may differ."""
        types = defaultdict[str, set[type]](set)
        count = 256
        with closing(self._cursor()) as cursor:
            cursor.execute(sql)
            if cursor.description is None:
                raise UserError("It gives no rows. Write a SELECT.")
            names = [column[0] for column in cursor.description]
            while rows := cursor.fetchmany(count):
                columns = list(map(list, zip(*rows, strict=True)))
                for name, values in zip(names, columns, strict=True):
                    types[name].update(map(type, values))
                batch = pa.record_batch([as_array(values, is_number=True) for values in columns], names)
                yield batch
                count = max(1, min(4 * count, _BATCH_BYTES * len(rows) // max(1, batch.nbytes)))
        self.mixed = {
            name for name, value_types in types.items() if str in value_types and value_types & {int, float}
        }
        if not types:
            yield pa.record_batch([pa.nulls(0)] * len(names), names)

    def in_order(self, sql: str) -> str:
        """The query, sorted if its rows could otherwise come in another order each time."""
        return sql

    def whole_table(self, name: str) -> str:
        """A query for all of a table. The name in the query comes from the database, never from the user."""
        tables = self.tables()
        matches = [name] if name in tables else [table for table in tables if plain(table) == plain(name)]
        if not matches:
            raise UserError(f"{self.name} has no table {name!r}. {suggestion(name, tables)}")
        return f"SELECT * FROM {tables[matches[0]]}"


class SQLite(Database):
    def tables(self) -> dict[str, str]:
        sql = "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*'"
        return {name: _quoted(name) for (name,) in self.connection.execute(sql)}

    def keys(self) -> list[Key]:
        keys = []
        for table in self.tables():
            sql = "SELECT name FROM pragma_table_info(?) WHERE pk ORDER BY pk"
            if primary := [name for (name,) in self.connection.execute(sql, [table])]:
                keys.append(Key(table, primary, None, []))
            sql = 'SELECT id, "table", "from", "to" FROM pragma_foreign_key_list(?) ORDER BY id DESC, seq'
            for (_, parent), rows in groupby(self.connection.execute(sql, [table]), lambda row: row[:2]):
                *_, columns, parent_columns = zip(*rows, strict=True)
                keys.append(Key(table, list(columns), parent, list(filter(None, parent_columns))))
        return keys


class PostgreSQL(Database):
    _NAME = (
        "(SELECT CASE WHEN pg_table_is_visible(oid) THEN relname::text"
        " ELSE relnamespace::regnamespace || '.' || relname END FROM pg_class WHERE oid = {})"
    )
    _COLUMNS = (
        "ARRAY(SELECT attname::text FROM unnest({}) WITH ORDINALITY AS k(number, place)"
        " JOIN pg_attribute ON attrelid = {} AND attnum = number ORDER BY place)"
    )

    def _cursor(self) -> Any:
        return self.connection.cursor("rows")  # with a name, the server keeps the rows until they are fetched

    def in_order(self, sql: str) -> str:
        code = re.sub(r"""(?s)'[^']*'|"[^"]*"|--[^\n]*|/\*.*?\*/""", lambda text: " " * len(text[0]), sql)
        for order_by in re.finditer(r"(?i)\border\s+by\b", code):
            if code.count("(", 0, order_by.start()) == code.count(")", 0, order_by.start()):
                return sql
        # As text, since some types have no order, such as json.
        return f'SELECT * FROM ({sql[: len(code.partition(";")[0])]}\n) "@" ORDER BY "@"::text COLLATE "C"'

    def tables(self) -> dict[str, str]:
        sql = (
            f"SELECT {self._NAME.format('c.oid')}, c.oid::regclass::text FROM pg_class c"
            " WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND NOT relispartition AND "
            "has_table_privilege(oid, 'SELECT')"
            " AND relnamespace::regnamespace::text !~ '^(pg_|information_schema$)' ORDER BY 1"
        )
        return dict(self.connection.execute(sql).fetchall())

    def keys(self) -> list[Key]:
        ends = (
            f"{self._NAME.format(table)}, {self._COLUMNS.format(columns, table)}"
            for table, columns in [("conrelid", "conkey"), ("confrelid", "confkey")]
        )
        sql = f"SELECT {', '.join(ends)} FROM pg_constraint"
        sql += " WHERE contype IN ('p', 'f') AND conparentid = 0 ORDER BY conkey"
        return [Key(*row) for row in self.connection.execute(sql)]


class DuckDB(Database):
    _NAME = "CASE WHEN {0} = 'main' THEN {1} ELSE {0} || '.' || {1} END"

    def tables(self) -> dict[str, str]:
        name = self._NAME.format("table_schema", "table_name")
        rows = self.connection.sql(f"SELECT {name}, table_schema, table_name FROM information_schema.tables")
        return {name: ".".join(map(_quoted, path)) for name, *path in rows.fetchall()}

    def keys(self) -> list[Key]:
        child, parent = (
            self._NAME.format("schema_name", table) for table in ("table_name", "referenced_table")
        )
        rows = self.connection.sql(
            f"SELECT {child}, constraint_column_names, {parent}, referenced_column_names FROM "
            "duckdb_constraints()"
            " WHERE constraint_type IN ('PRIMARY KEY', 'FOREIGN KEY')"
        )
        return [Key(*row) for row in rows.fetchall()]

    def batches(self, sql: str) -> Iterator[pa.RecordBatch]:
        statements = self.connection.extract_statements(sql)
        if [statement.type for statement in statements] != [
            duckdb.StatementType.SELECT
        ]:  # COPY could write a file
            raise UserError("It must be one SELECT.")
        return with_empty_first(self.connection.sql(statements[0]).to_arrow_reader(1 << 14))


def is_server(database: str) -> bool:
    return bool(_POSTGRESQL.match(database))


def without_password(database: str) -> str:
    """A server's URL as it may be stored: with the user's name, but without the password."""
    url = re.sub(r"(://[^:/@]*):.*@", r"\1@", database)
    return re.sub(r"(?<=[?&])password=[^&]*&?", "", url).rstrip("?&")


@contextmanager
def _postgresql(url: str) -> Iterator[Database]:
    psycopg = optional("psycopg", "postgres", "PostgreSQL")
    name = without_password(url)

    class Number(psycopg.adapt.Loader):  # type: ignore[name-defined]
        def load(self, data: bytes) -> int | float:
            text = bytes(data)
            return int(text) if text.lstrip(b"-").isdigit() else float(text)

    # The password never passes through the URL, since libpq would quote a malformed one in its errors.
    given = re.search(r"://[^:/@]*:(.*)@|[?&]password=([^&]*)", url)
    password = given and unquote(given[1] or given[2] or "")
    try:
        connection = psycopg.connect(
            _POSTGRESQL.sub("postgresql://", name), password=password, connect_timeout=30
        )
    except psycopg.Error as error:
        cause = str(error).strip().splitlines()[0]
        raise UserError(
            f"Cannot connect to {name}: {cause}. A password can be given in PGPASSWORD."
        ) from None
    with closing(connection):
        connection.read_only = True
        connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        connection.adapters.register_loader("numeric", Number)
        for kind in ("uuid", "time", "timetz", "interval", "json", "jsonb", "inet", "cidr"):
            connection.adapters.register_loader(kind, psycopg.types.string.TextLoader)
        connection.execute("SET TIME ZONE 'UTC'; SET DateStyle = 'ISO'")
        yield PostgreSQL(name, connection)


@contextmanager
def _sqlite(file: Location) -> Iterator[Database]:
    uri = f"{Path(file.uri).as_uri()}?mode=ro"
    with closing(sqlite3.connect(uri, uri=True, isolation_level=None)) as connection:
        connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)  # ATTACH and VACUUM INTO make files even so
        connection.execute("PRAGMA query_only = true")
        connection.execute("BEGIN")
        yield SQLite(str(file), connection)


@contextmanager
def _duckdb(file: Location | None, folder: Location, staging: Path, memory: int) -> Iterator[Database]:
    with connect(staging, memory, file.uri if file else None) as connection:
        connection.execute("SET file_search_path = ?", [folder.uri])
        connection.execute("SET lock_configuration = true")  # a SELECT can turn on logs, which are files
        connection.execute("BEGIN")
        yield DuckDB(str(file or "the files"), connection)


def open_database(
    database: str | None, folder: Location, staging: Path, memory: int
) -> AbstractContextManager[Database]:
    """Opens a server's URL or a database file. Without either, DuckDB reads the files in `folder`."""
    if not database:
        return _duckdb(None, folder, staging, memory)
    if is_server(database):
        return _postgresql(database)
    file = Location(database)
    if not (file.is_local and file.info().is_file):
        raise UserError(f"{file} is neither a postgresql:// URL nor a local SQLite or DuckDB file.")
    with file.open() as handle:
        start = handle.read(16)
    if start.startswith(b"SQLite format 3"):
        return _sqlite(file)
    if start[8:12] == b"DUCK":
        return _duckdb(file, folder, staging, memory)
    raise UserError(f"{file} is neither a SQLite nor a DuckDB file. Check the path.")


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Reports a database's own errors as the user's."""
    try:
        yield
    except Exception as error:
        library = type(error).__module__.partition(".")[0].lstrip("_")
        if not (
            isinstance(error, UserError | pa.ArrowException) or library in ("sqlite3", "psycopg", "duckdb")
        ):
            raise
        raise UserError(f"{what}: {' '.join(str(error).strip().splitlines()[:2])}") from None
