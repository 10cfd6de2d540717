"""Finding the tables of a database or a folder, for a draft."""

import glob
import os
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from dist_gnn.errors import UserError
from dist_gnn.files import Location
from dist_gnn.tables.databases.copies import copy_of_query
from dist_gnn.tables.databases.sql import Database, Key, quoted, reading
from dist_gnn.tables.formats.registry import has_table_suffix
from dist_gnn.tables.schema.definition import plain
from dist_gnn.tables.source import Source, Table

_NUMBERED = "0123456789.-_"


@dataclass
class Listed:
    """One table: its rows, and the keys that name it in a schema."""

    rows: Source
    table: str | None = None
    sql: str | None = None
    reason: str | None = None  # for `sql`


@dataclass
class Catalog:
    tables: dict[str, Listed] = field(default_factory=dict)
    keys: list[Key] = field(default_factory=list)  # as the database declares them
    left_out: dict[str, str] = field(default_factory=dict)  # the reason, by name


def relative(path: Location, base: Location) -> str:
    return os.path.relpath(path.uri, base.uri) if path.is_local and base.is_local else str(path)


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())


def _are_one_table(folder: Location, stem: str, entries: list[str]) -> bool:
    """Whether files such as visits.2023.csv and visits.2024.csv differ by a number, and share columns."""
    endings = {entry.removeprefix(stem).lstrip(_NUMBERED) for entry in entries}
    if len(endings) > 1 or glob.escape(stem) != stem:
        return False
    try:
        return (
            len({frozenset(map(plain, Table((folder / entry).uri, entry, {}).columns)) for entry in entries})
            == 1
        )
    except UserError:
        return False


def catalog_of_folder(folder: Location, base: Location) -> Catalog:
    """A table for each file with a table's suffix, and for each subfolder."""
    catalog = Catalog()
    by_stem = defaultdict[str, list[str]](list)
    for entry in sorted(
        {name.partition("/")[0] for name in folder.files() if not name.startswith((".", "_"))}
    ):
        if has_table_suffix(entry) or (folder / entry).is_folder():
            by_stem[entry.partition(".")[0]].append(entry)
        else:
            catalog.left_out[entry] = "its name does not end as a table's does"
    for stem, entries in by_stem.items():
        paths = {stem: entries[0]} if len(entries) == 1 else dict(zip(entries, entries, strict=True))
        if len(entries) > 1 and _are_one_table(folder, stem, entries):
            paths = {stem: f"{stem}.*{entries[0].removeprefix(stem).lstrip(_NUMBERED)}"}
        for name, path in paths.items():
            catalog.tables[name] = Listed((folder / path).uri, relative(folder / path, base))
    return catalog


def _referenced(key: Key, keys: list[Key]) -> list[str]:
    """The parent's columns that a foreign key refers to."""
    primary = (
        other.columns
        for other in keys
        if other.parent is None and plain(other.table) == plain(str(key.parent))
    )
    return key.parent_columns or next(primary, [])


def _parent_ids(keys: list[Key]) -> dict[str, list[str]]:
    """The id of each table that foreign keys refer to: the columns that they all use, or its key."""
    used = defaultdict[str, dict[frozenset[str], list[str]]](dict)
    for key in keys:
        if key.parent:
            used[plain(key.parent)][frozenset(map(plain, _referenced(key, keys)))] = _referenced(key, keys)
    primary = {plain(key.table): key.columns for key in keys if key.parent is None}
    first = {parent: next(iter(choices.values())) for parent, choices in used.items()}
    return {
        parent: primary.get(parent, ids) if len(used[parent]) > 1 else ids for parent, ids in first.items()
    }


def _matching(key: Key, referenced: list[str]) -> str:
    """SQL that joins a row `t` to its parent `p`. The parent comes first, so that its collation counts."""
    return " AND ".join(
        f"p.{quoted(theirs)} = t.{quoted(ours)}" for ours, theirs in zip(key.columns, referenced, strict=True)
    )


def _joins_loosely(database: Database, key: Key, referenced: list[str]) -> bool:
    """Whether the database joins some row to a parent whose key is spelled otherwise, as under NOCASE."""
    differs = " OR ".join(
        database.differs(f"p.{quoted(theirs)}", f"t.{quoted(ours)}")
        for ours, theirs in zip(key.columns, referenced, strict=True)
    )
    tables = (database.table_in_sql(str(name)) for name in (key.table, key.parent))
    sql = (
        "SELECT 1 FROM {} t JOIN {} p ON ".format(*tables)
        + f"{_matching(key, referenced)} WHERE {differs} LIMIT 1"
    )
    return any(map(len, database.batches(sql)))


def _resolved(database: Database, name: str, keys: list[Key]) -> tuple[str | None, list[Key]]:
    """The table's foreign keys, as their parents' ids; and the query for its rows, if that needs one."""
    ids, table = _parent_ids(keys), database.table_in_sql(name)
    columns = {column: f"t.{quoted(column)}" for column in database.columns(name)}
    own_names = {plain(column): column for column in columns}
    before = dict(columns)
    resolved = []
    for key in (key for key in keys if key.parent and plain(key.table) == plain(name)):
        referenced, parent_ids = _referenced(key, keys), ids[plain(str(key.parent))]
        if database.table_called(str(key.parent)) is None or len(referenced) != len(key.columns):
            resolved.append(key)
            continue
        look_up = f"FROM {database.table_in_sql(str(key.parent))} p WHERE {_matching(key, referenced)}"
        if set(map(plain, referenced)) != set(map(plain, parent_ids)):
            added = {f"{'_'.join(key.columns)}_{column}": column for column in parent_ids}
            columns |= {new: f"(SELECT p.{quoted(column)} {look_up})" for new, column in added.items()}
            key = key._replace(columns=list(added), parent_columns=parent_ids)
        elif _joins_loosely(database, key, referenced):
            for ours, theirs in zip(key.columns, referenced, strict=True):
                columns[own_names[plain(ours)]] = (
                    f"coalesce((SELECT p.{quoted(theirs)} {look_up}), t.{quoted(ours)})"
                )
        resolved.append(key)
    if columns == before:
        return None, resolved
    items = (
        value if value == before.get(column) else f"{value} AS {quoted(column)}"
        for column, value in columns.items()
    )
    return f"SELECT {', '.join(items)} FROM {table} t", resolved


def catalog_of_database(database: Database, staging: Path) -> Catalog:
    """A copy in `staging` of each table. Views are copied only if there is nothing else."""
    with reading(database.name):
        tables, views, keys = database.tables(), database.views(), database.keys()
        catalog = Catalog(keys=[key for key in keys if key.parent is None])
        catalog.left_out = dict.fromkeys(database.written_tables(), "dist-gnn wrote it")
    if tables.keys() - views - catalog.left_out.keys():
        catalog.left_out |= dict.fromkeys(sorted(views), "it is a view, and may repeat a table's rows")
    for name in (name for name in tables if name not in catalog.left_out):
        try:
            with reading("it cannot be read"), database.recovering():
                sql, foreign_keys = _resolved(database, name, keys)
                query = sql or database.whole_table(name)
                listed = Listed(copy_of_query(database, name, query, Location(staging), staging), name)
        except UserError as error:
            catalog.left_out[name] = one_line(error)
            continue
        if sql or "/" in name:  # a `table` with a slash would be a file
            listed.table, listed.sql = None, query
            listed.reason = "the database's own join finds the id of each row's parent" if sql else None
        catalog.tables[name] = listed
        catalog.keys += foreign_keys
    return catalog
