"""`dist-gnn schema`: writing a draft of the schema of a database or a folder."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from dist_gnn.errors import UserError
from dist_gnn.files import Location
from dist_gnn.tables.databases.addresses import is_server, without_password
from dist_gnn.tables.databases.sql import Key, open_database
from dist_gnn.tables.schema.catalog import Catalog, catalog_of_database, catalog_of_folder, one_line, relative
from dist_gnn.tables.schema.definition import plain
from dist_gnn.tables.schema.guesses import fill_drafts, is_edge_table, linked_tables
from dist_gnn.tables.schema.profile import Profile
from dist_gnn.tables.schema.table_draft import Drafts, TableDraft
from dist_gnn.tables.source import Table

_HEADING = "# A draft. Check each guess. To use a column that is excluded, delete its line."


def _declared_columns(table_name: str, keys: Sequence[Key]) -> list[str]:
    """The table's columns that are in a declared key, or that a foreign key refers to."""
    columns = []
    for key in keys:
        if plain(key.table) == plain(table_name):
            columns += key.columns
        if key.parent and plain(key.parent) == plain(table_name):
            columns += key.parent_columns
    return columns


def _empty_drafts(catalog: Catalog) -> tuple[dict[str, TableDraft], dict[str, str]]:
    """A draft for each usable table, and the reason why each other table is left out."""
    drafts = {}
    left_out = dict(catalog.left_out)
    for name, listed in catalog.tables.items():
        try:
            table = Table(listed.rows, name, {})
        except UserError as error:
            left_out[name] = one_line(error)
            continue
        has_only_labels = (
            {"id", "label"} <= set(map(plain, table.columns)) <= {"id", "time", "label", "split"}
        )
        if has_only_labels and len(catalog.tables) > 2:
            left_out[name] = "it looks like a table of labels"
        else:
            drafts[name] = TableDraft(Profile(name, table, _declared_columns(name, catalog.keys)), listed)
    return drafts, left_out


def _yaml(value: Any) -> str:
    """The value on one line."""
    text = yaml.safe_dump([value], default_flow_style=True, width=math.inf, allow_unicode=True).strip()[1:-1]
    return text if text.isprintable() else json.dumps(value)


def _commented(line: str, guess: str | None) -> str:
    return f"{line}  # guess: {' '.join(guess.split())}" if guess else line


def _line(indent: int, key: str, value: Any, guess: str | None = None) -> str:
    return _commented(f"{' ' * indent}{_yaml(key)}: {_yaml(value)}", guess)


def _type_name(table: str) -> str:
    return table.replace("=", "_")  # a type's name comes before = in a flag


def _source_lines(draft: TableDraft) -> Iterator[str]:
    yield from (f"    # {note}" for note in draft.notes)
    if draft.source.sql:
        yield _line(4, "sql", draft.source.sql, draft.source.reason)
    else:
        yield _line(4, "table", draft.source.table)


def _column_lines(draft: TableDraft) -> Iterator[str]:
    """The lines that node tables and edge tables have in common."""
    for key in ("time", "add_unknown", "dates", "categorical"):
        if value := getattr(draft, key):
            yield _line(4, key, value, draft.guesses.get(key))
    if draft.exclude:
        yield "    exclude:"
    for name in filter(draft.exclude.__contains__, draft.profile.columns):
        yield _commented(f"      - {_yaml(name)}", draft.exclude[name])


def _node_lines(name: str, draft: TableDraft) -> Iterator[str]:
    yield f"  {_yaml(_type_name(name))}:"
    yield from _source_lines(draft)
    yield _line(4, "id", draft.profile.table.parts(draft.id) or draft.id, draft.guesses.get("id"))
    yield from _column_lines(draft)
    if draft.links:
        yield "    links:"
    for column, parent in draft.links.items():
        yield _line(6, column, _type_name(parent), draft.guesses.get(f"links.{column}"))


def _edge_lines(name: str, draft: TableDraft) -> Iterator[str]:
    yield f"  {_yaml(_type_name(name))}:  # guess: each row only joins two others"
    yield from _source_lines(draft)
    for end, (column, parent) in zip(("src", "dst"), draft.links.items(), strict=True):
        yield _line(4, end, {column: _type_name(parent)}, draft.guesses.get(f"links.{column}"))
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
    address = None
    if not is_server(source) and Location(source).is_folder():
        catalog = catalog_of_folder(Location(source), base)
    else:
        address = without_password(source) if is_server(source) else relative(Location(source), base)
        with open_database(source, base, staging, 2**30) as database:
            catalog = catalog_of_database(database, staging)
    drafts, left_out = _empty_drafts(catalog)
    fill_drafts(drafts, catalog.keys)
    linked = linked_tables(drafts)
    for name in list(drafts):
        if not drafts[name].links and name not in linked:
            left_out[name] = "; ".join(["nothing links it", *drafts.pop(name).notes])
    if not drafts:
        raise UserError(f"Found no tables in {source} that refer to each other. Write the schema by hand.")
    lines = list(_schema_lines(address, drafts, left_out))
    return "\n".join(lines) + "\n", {
        "guesses": sum("# guess" in line for line in lines),
        "left_out": list(left_out),
        "types": [_summary(name, draft) for name, draft in drafts.items()],
    }
