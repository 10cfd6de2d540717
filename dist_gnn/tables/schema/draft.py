"""`dist-gnn schema`: finding the tables of a database or a folder, and writing a draft of their schema."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from dist_gnn.errors import UserError
from dist_gnn.files import Location
from dist_gnn.tables.cells.keys import key_parts
from dist_gnn.tables.databases.copies import copy_of_query
from dist_gnn.tables.databases.sql import Key, is_server, open_database, reading, without_password
from dist_gnn.tables.formats.registry import has_table_suffix
from dist_gnn.tables.schema.definition import plain
from dist_gnn.tables.schema.guesses import Drafts, TableDraft, fill_drafts, is_edge_table, linked_tables
from dist_gnn.tables.schema.profile import Profile
from dist_gnn.tables.source import Source, Table

_HEADING = "# A draft. Check each guess, and leave out any column that is overwritten later, such as a total."


class _Catalog(NamedTuple):
    """The tables of a database or a folder."""

    database: str | None  # as the schema names it
    tables: dict[str, tuple[str, Source]]  # by name: the schema's `table`, and the rows
    keys: list[Key]  # as the database declares them


def _relative(path: Location, base: Location) -> str:
    return os.path.relpath(path.uri, base.uri) if path.is_local and base.is_local else str(path)


def _catalog_of_folder(folder: Location, base: Location) -> _Catalog:
    """A table for each file with a table's suffix, and for each subfolder."""
    entries = {name.partition("/")[0] for name in folder.files() if not name.startswith((".", "_"))}
    tables = {}
    for entry in sorted(entries):
        path = folder / entry
        if has_table_suffix(entry) or ("." not in entry and path.is_folder()):
            tables[entry.partition(".")[0]] = _relative(path, base), path.uri
    return _Catalog(None, tables, [])


def _catalog_of_database(source: str, base: Location, staging: Path) -> _Catalog:
    """A copy in `staging` of each table and view."""
    with open_database(source, base, staging, 2**30) as database, reading(database.name):
        tables = {}
        for name in database.tables():
            rows = copy_of_query(database, name, database.whole_table(name), Location(staging), staging)
            tables[name] = name, rows
        keys = database.keys()
    address = without_password(source) if is_server(source) else _relative(Location(source), base)
    return _Catalog(address, tables, keys)


def _declared_columns(table_name: str, keys: Sequence[Key]) -> list[str]:
    """The table's columns that are in a declared key, or that a foreign key refers to."""
    columns = []
    for key in keys:
        if plain(key.table) == plain(table_name):
            columns += key.columns
        if key.parent and plain(key.parent) == plain(table_name):
            columns += key.parent_columns
    return columns


def _empty_drafts(catalog: _Catalog) -> tuple[dict[str, TableDraft], dict[str, str]]:
    """A draft for each usable table, and the reason why each other table is left out."""
    drafts = {}
    left_out = {}
    for name, (path, rows) in catalog.tables.items():
        try:
            table = Table(rows, name, {})
        except UserError as error:
            left_out[name] = " ".join(str(error).splitlines())
            continue
        has_only_labels = (
            {"id", "label"} <= set(map(plain, table.columns)) <= {"id", "time", "label", "split"}
        )
        if has_only_labels and len(catalog.tables) > 2:
            left_out[name] = "it looks like a table of labels"
        else:
            drafts[name] = TableDraft(Profile(name, table, _declared_columns(name, catalog.keys)), path)
    return drafts, left_out


def _yaml(value: Any) -> str:
    return yaml.safe_dump([value], default_flow_style=True, width=math.inf, allow_unicode=True).strip()[1:-1]


def _line(indent: int, key: str, value: Any, guess: str | None = None) -> str:
    line = f"{' ' * indent}{_yaml(key)}: {_yaml(value)}"
    return f"{line}  # guess: {guess}" if guess else line


def _column_lines(draft: TableDraft) -> Iterator[str]:
    """The lines that node tables and edge tables have in common."""
    for key in ("time", "add_unknown", "categorical", "exclude"):
        if value := getattr(draft, key):
            yield _line(4, key, value, draft.guesses.get(key))


def _node_lines(name: str, draft: TableDraft) -> Iterator[str]:
    yield f"  {_yaml(name)}:"
    yield _line(4, "table", draft.source)
    yield _line(4, "id", key_parts(draft.id) if "," in draft.id else draft.id, draft.guesses.get("id"))
    yield from _column_lines(draft)
    if draft.links:
        yield "    links:"
    for column, parent in draft.links.items():
        yield _line(6, column, parent, draft.guesses.get(f"links.{column}"))


def _edge_lines(name: str, draft: TableDraft) -> Iterator[str]:
    yield f"  {_yaml(name)}:  # guess: each row only joins two others"
    yield _line(4, "table", draft.source)
    for end, (column, parent) in zip(("src", "dst"), draft.links.items(), strict=True):
        yield _line(4, end, {column: parent}, draft.guesses.get(f"links.{column}"))
    yield from _column_lines(draft)


def _schema_lines(database: str | None, drafts: Drafts, left_out: Mapping[str, str]) -> Iterator[str]:
    yield _HEADING
    for name, reason in left_out.items():
        yield f"# Left out {name!r}: {reason}"
    if database:
        line = _line(0, "database", database)
        yield f"{line}  # give the password in PGPASSWORD" if is_server(database) else line
    linked = linked_tables(drafts)
    edge_tables = [name for name, draft in drafts.items() if is_edge_table(draft, linked)]
    yield "nodes:"
    for name, draft in drafts.items():
        if name not in edge_tables:
            yield from _node_lines(name, draft)
    for name in sorted(linked - drafts.keys()):
        yield _line(2, name, {})
    if edge_tables:
        yield "edges:"
    for name in edge_tables:
        yield from _edge_lines(name, drafts[name])


def _summary(name: str, draft: TableDraft) -> dict[str, Any]:
    links = list(draft.links.values())
    return {"table": name, "rows": draft.profile.rows, "id": draft.id, "time": draft.time, "links": links}


def draft_schema(source: str, base: Location, staging: Path) -> tuple[str, dict[str, Any]]:
    """A schema for a database or a folder as YAML, with paths relative to `base`, and a summary of it."""
    if not is_server(source) and Location(source).is_folder():
        catalog = _catalog_of_folder(Location(source), base)
    else:
        catalog = _catalog_of_database(source, base, staging)
    drafts, left_out = _empty_drafts(catalog)
    fill_drafts(drafts, catalog.keys)
    linked = linked_tables(drafts)
    for name in list(drafts):
        if not drafts[name].links and name not in linked:
            del drafts[name]
            left_out[name] = "nothing links it"
    if not drafts:
        raise UserError(f"Found no tables in {source} that refer to each other. Write the schema by hand.")
    lines = list(_schema_lines(catalog.database, drafts, left_out))
    return "\n".join(lines) + "\n", {
        "guesses": sum("# guess" in line for line in lines),
        "left_out": list(left_out),
        "types": [_summary(name, draft) for name, draft in drafts.items()],
    }
