"""SQLite, DuckDB and PostgreSQL. A connection for reading is read-only, and sees one snapshot."""

import re
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from datetime import datetime
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import duckdb
import pyarrow as pa

from dist_gnn.errors import UserError, optional, suggestion
from dist_gnn.files import Location
from dist_gnn.tables.databases.addresses import POSTGRESQL, is_database, is_server, without_password
from dist_gnn.tables.databases.duckdb_connection import connect
from dist_gnn.tables.formats.lakes import with_empty_first
from dist_gnn.tables.formats.python_values import as_array
from dist_gnn.tables.schema.definition import plain

WRITTEN_MARK = "Predictions by dist-gnn:"  # starts the comment on a table that `predict` wrote
_BATCH_BYTES = 4 << 20  # in Arrow. As Python's objects, the rows take about ten times that
_BUSY_SECONDS = 60


class Key(NamedTuple):
    """A primary key, or a foreign key if it has a `parent`."""

    table: str
    columns: list[str]
    parent: str | None
    parent_columns: list[str]  # empty stands for the parent's primary key


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


class Database:
    """An open database. Each subclass knows how its kind lists tables and keys."""

    DEFAULT_SCHEMA = "main"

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

    def views(self) -> set[str]:
        """The names of the views among `tables`."""
        raise NotImplementedError

    def _comments(self) -> dict[str, str]:
        """The comment on each table that has one."""
        raise NotImplementedError

    def written_tables(self) -> dict[str, str]:
        """The tables that `predict` wrote, and the mark on each."""
        return {
            name: comment for name, comment in self._comments().items() if comment.startswith(WRITTEN_MARK)
        }

    def differs(self, one: str, other: str) -> str:
        """SQL that tells whether two keys that the database takes for equal are spelled differently."""
        return f'CAST({one} AS text) COLLATE "C" <> CAST({other} AS text) COLLATE "C"'

    def recovering(self) -> AbstractContextManager[object]:
        """After an error in this block, the snapshot can still be read."""
        return nullcontext()

    def new_table(self, name: str) -> str:
        """How SQL writes a table to create. The name may begin with one of the database's schemas."""
        schema, _, table = name.partition(".")
        schemas = self.connection.execute("SELECT schema_name FROM information_schema.schemata").fetchall()
        return f"{quoted(schema)}.{quoted(table)}" if table and (schema,) in schemas else quoted(name)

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

    def table_called(self, name: str, fold: Callable[[str], str] = plain) -> str | None:
        """The database's own name for a table, whatever the differences that `fold` removes, or None."""
        tables = self.tables()
        names = fold(name), fold(name).removeprefix(f"{self.DEFAULT_SCHEMA}.")
        return name if name in tables else next((table for table in tables if fold(table) in names), None)

    def table_in_place_of(self, name: str) -> str | None:
        """The table or view that a new table of this name would have to replace."""
        return self.table_called(name, str.lower)

    def table_in_sql(self, name: str) -> str:
        """How SQL writes a table. That text comes from the database, never from the user."""
        if (table := self.table_called(name)) is None:
            raise UserError(f"{self.name} has no table {name!r}. {suggestion(name, self.tables())}")
        return self.tables()[table]

    def whole_table(self, name: str) -> str:
        return f"SELECT * FROM {self.table_in_sql(name)}"

    def columns(self, name: str) -> list[str]:
        return [
            column[0] for column in self.connection.execute(f"{self.whole_table(name)} LIMIT 0").description
        ]


class SQLite(Database):
    def tables(self) -> dict[str, str]:
        sql = "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*'"
        return {name: quoted(name) for (name,) in self.connection.execute(sql)}

    def views(self) -> set[str]:
        return {
            name for (name,) in self.connection.execute("SELECT name FROM sqlite_master WHERE type = 'view'")
        }

    def _comments(self) -> dict[str, str]:
        tables = self.connection.execute("SELECT name, sql FROM sqlite_master WHERE type = 'table'")
        first_comment = re.compile(r'CREATE TABLE "(?:[^"]|"")*" \(/\* ([^*]*) \*/')
        return {name: found[1] for name, sql in tables if (found := first_comment.match(sql))}

    def differs(self, one: str, other: str) -> str:
        return f"CAST({one} AS text) COLLATE BINARY <> CAST({other} AS text)"

    def new_table(self, name: str) -> str:
        return quoted(name)

    def keys(self) -> list[Key]:
        keys = []
        plain_tables = "SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage"  # no virtual ones
        for (table,) in self.connection.execute(plain_tables).fetchall():
            sql = "SELECT name FROM pragma_table_info(?) WHERE pk ORDER BY pk"
            if primary := [name for (name,) in self.connection.execute(sql, [table])]:
                keys.append(Key(table, primary, None, []))
            sql = 'SELECT id, "table", "from", "to" FROM pragma_foreign_key_list(?) ORDER BY id DESC, seq'
            for (_, parent), rows in groupby(self.connection.execute(sql, [table]), lambda row: row[:2]):
                *_, columns, parent_columns = zip(*rows, strict=True)
                keys.append(Key(table, list(columns), parent, list(filter(None, parent_columns))))
        return keys


class PostgreSQL(Database):
    DEFAULT_SCHEMA = "public"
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

    def views(self) -> set[str]:
        sql = f"SELECT {self._NAME.format('c.oid')} FROM pg_class c WHERE relkind IN ('v', 'm')"
        return {name for (name,) in self.connection.execute(sql)} & self.tables().keys()

    def _comments(self) -> dict[str, str]:
        sql = f"SELECT {self._NAME.format('objoid')}, description FROM pg_description"
        return dict(self.connection.execute(f"{sql} WHERE classoid = 'pg_class'::regclass AND objsubid = 0"))

    def table_in_place_of(self, name: str) -> str | None:
        sql = f"SELECT {self._NAME.format('to_regclass(%s)')}"
        (found,) = self.connection.execute(sql, [self.new_table(name)]).fetchone()
        return found if found in self.tables() else super().table_in_place_of(name)

    def recovering(self) -> AbstractContextManager[object]:
        return self.connection.transaction()

    def keys(self) -> list[Key]:
        """A partition's keys count as those of its whole table."""
        ends = (
            f"{self._NAME.format(f'coalesce(pg_partition_root({table}), {table})')}, "
            f"{self._COLUMNS.format(columns, table)}"
            for table, columns in [("conrelid", "conkey"), ("confrelid", "confkey")]
        )
        sql = f"SELECT {', '.join(ends)} FROM pg_constraint"
        sql += " WHERE contype IN ('p', 'f') AND conparentid = 0 ORDER BY conkey"
        return list({repr(row): Key(*row) for row in self.connection.execute(sql)}.values())


class DuckDB(Database):
    _NAME = "CASE WHEN {0} = 'main' THEN {1} ELSE {0} || '.' || {1} END"

    def tables(self) -> dict[str, str]:
        name = self._NAME.format("table_schema", "table_name")
        rows = self.connection.sql(f"SELECT {name}, table_schema, table_name FROM information_schema.tables")
        return {name: ".".join(map(quoted, path)) for name, *path in rows.fetchall()}

    def views(self) -> set[str]:
        name = self._NAME.format("schema_name", "view_name")
        return {
            name
            for (name,) in self.connection.sql(
                f"SELECT {name} FROM duckdb_views() WHERE NOT internal"
            ).fetchall()
        }

    def _comments(self) -> dict[str, str]:
        name = self._NAME.format("schema_name", "table_name")
        return dict(
            self.connection.sql(
                f"SELECT {name}, comment FROM duckdb_tables() WHERE comment IS NOT NULL"
            ).fetchall()
        )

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


def _read_as_values(psycopg: Any, connection: Any) -> None:
    """Makes PostgreSQL's own types come as numbers, text and times."""

    def register(kind: str, load: Callable[[bytes], Any]) -> None:
        methods = {"load": lambda _, data: load(bytes(data))}
        connection.adapters.register_loader(kind, type(kind, (psycopg.adapt.Loader,), methods))

    def digits(money: bytes) -> int:
        return int(re.sub(rb"\D", b"", money)) * (-1 if re.search(rb"[-(]", money) else 1)

    def time_or_null(text: bytes) -> datetime | None:
        """Null for infinity, and for the years that Python lacks."""
        with suppress(ValueError):
            return datetime.fromisoformat(text.decode())
        return None

    one = digits(connection.execute("SELECT 1::money::text").fetchone()[0].encode())  # by the locale
    register("money", lambda text: digits(text) / one)
    register("numeric", lambda text: int(text) if text.lstrip(b"-").isdigit() else float(text))
    register("bpchar", lambda text: text.rstrip(b" ").decode())  # PostgreSQL ignores the padding too
    for kind in ("date", "timestamp", "timestamptz"):
        register(kind, time_or_null)
    for kind in ("uuid", "time", "timetz", "interval", "json", "jsonb", "inet", "cidr"):
        connection.adapters.register_loader(kind, psycopg.types.string.TextLoader)


@contextmanager
def _postgresql(url: str, writes: bool = False) -> Iterator[Database]:
    psycopg = optional("psycopg", "postgres", "PostgreSQL")
    name = without_password(url)
    # The password never passes through the URL, since libpq would quote a malformed one in its errors.
    given = re.search(r"://[^:/@]*:(.*)@|[?&]password=([^&]*)", url)
    password = given and unquote(given[1] or given[2] or "")
    try:
        connection = psycopg.connect(
            POSTGRESQL.sub("postgresql://", name),
            password=password,
            connect_timeout=30,
            client_encoding="utf8",
        )
    except psycopg.Error as error:
        cause = str(error).strip().splitlines()[0]
        raise UserError(
            f"Cannot connect to {name}: {cause}. A password can be given in PGPASSWORD."
        ) from None
    with closing(connection):
        if not writes:
            connection.read_only = True
            connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        connection.execute("SET TIME ZONE 'UTC'; SET DateStyle = 'ISO'")
        if writes:  # so that two writers take turns, and the second sees the first one's rows
            connection.execute("SELECT pg_advisory_xact_lock(hashtext('dist-gnn predictions'))")
        _read_as_values(psycopg, connection)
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
    return _sqlite(file) if _is_sqlite(file) else _duckdb(file, folder, staging, memory)


def _is_sqlite(file: Location) -> bool:
    """Whether a database file is SQLite's. Otherwise it is DuckDB's."""
    if not (file.is_local and file.info().is_file):
        raise UserError(f"{file} is neither a postgresql:// URL nor a local SQLite or DuckDB file.")
    with file.open() as handle:
        start = handle.read(16)
    if not (start.startswith(b"SQLite format 3") or start[8:12] == b"DUCK"):
        raise UserError(f"{file} is neither a SQLite nor a DuckDB file. Check the path.")
    return start.startswith(b"SQLite")


@contextmanager
def open_for_writing(database: str) -> Iterator[Database]:
    """Opens a database in a transaction, which is undone unless the block commits. A new file is created."""
    if is_server(database):
        with _postgresql(database, writes=True) as server:
            yield server
        return
    file = Location(database)
    is_new = file.is_local and not (file.exists() and file.info().size != 0)
    if is_new and not is_database(file.name):
        raise UserError(f"--table needs a database, and {file} is none. Name a new one .sqlite or .duckdb.")
    is_sqlite = not file.name.lower().endswith((".duckdb", ".ddb")) if is_new else _is_sqlite(file)
    with ExitStack() as stack:
        with reading(str(file)):
            connection: Any = (
                sqlite3.connect(file.uri, _BUSY_SECONDS, isolation_level=None)
                if is_sqlite
                else duckdb.connect(file.uri)
            )
            stack.callback(connection.close)
            connection.execute("BEGIN IMMEDIATE" if is_sqlite else "BEGIN")
        yield (SQLite if is_sqlite else DuckDB)(str(file), connection)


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
