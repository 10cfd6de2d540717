"""Which type or relation each of a command's tables is for, as in `--nodes user=users.csv`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

from dist_gnn.errors import UserError, listed, suggestion
from dist_gnn.files import Location
from dist_gnn.tables.beside import Beside
from dist_gnn.tables.formats.json_rows import JsonRows
from dist_gnn.tables.formats.pieces import Copy
from dist_gnn.tables.schema.definition import Schema
from dist_gnn.tables.source import Selected, Selection, Source

Named = list[tuple[int, Source]]
"""Tables, each with the number of its type or relation."""


def _is_table(value: Any) -> bool:
    """Whether a value of the user's mapping is a whole table, and not one column of a table."""
    has_rows = isinstance(value, list) and bool(value) and isinstance(value[0], Mapping)
    is_source = isinstance(value, str | PathLike | Mapping | JsonRows | Copy | Beside)
    return has_rows or is_source or hasattr(value, "columns")


def _is_empty_list(table: Any) -> bool:
    return isinstance(table, list) and not table


def _first_component_exists(path: str) -> bool:
    return Location(path.partition("/")[0]).exists()


def _named_tables(given: Any, names: Sequence[str]) -> list[tuple[str | None, Source]]:
    """The (name, table) pairs in a flag's value. The name is None if the user gave none."""
    if isinstance(given, Mapping) and (given.keys() <= set(names) or any(map(_is_table, given.values()))):
        return [
            (name, table) for name, table in given.items() if table is not None and not _is_empty_list(table)
        ]
    if isinstance(given, list | tuple) and all(isinstance(item, str | PathLike) for item in given):
        return [pair for item in given for pair in _named_tables(item, names)]
    if isinstance(given, str):
        name, is_pair, path = given.partition("=")
        # Split at "=" even for an unknown name, so that `by_name` reports the name. But do not split
        # text that may be a path or a glob, such as `day=1/*.csv`.
        if is_pair and (name in names or not (set(name) & set("/*?[") or _first_component_exists(given))):
            return [(name, path)]
    return [] if given is None else [(None, given)]


def by_name(given: Any, flag: str, names: Sequence[str], default: int | None) -> Named:
    """Reads a flag's value: a table, `NAME=TABLE`, a list of such paths, or a mapping of names to tables.

    A table without a name is for the type or relation numbered `default`.
    """
    kind = "type" if "nodes" in flag else "relation"
    tables = []
    for name, table in _named_tables(given, names):
        if name is None and default is None:
            raise UserError(f"Say which {kind} {flag} holds, by name: one of {listed(names, 20)}.")
        if name is not None and name not in names:
            raise UserError(f"{flag} has the unknown name {name!r}. {suggestion(str(name), names)}")
        number = (default or 0) if name is None else names.index(name)
        tables.append((number, table))
    return tables


def edges_by_name(given: Any, flag: str, schema: Schema, default: int | None) -> Named:
    """Reads a flag's tables of edges, each with the number of its relation.

    One table may hold several relations, told apart by its `relation` column. Given under that table's
    name, it is listed once for each relation, and each entry selects only that relation's rows.
    """
    # For each table name and relation number: the column and the value that select the relation's rows.
    shared_tables = defaultdict[str, dict[int, tuple[str, str]]](dict)
    for number, relation in enumerate(schema.relations):
        if relation.shared_table:
            table_name, column, value = relation.shared_table
            shared_tables[table_name][number] = column, value
    names = [*schema.relation_names, *shared_tables]
    if len(shared_tables) == 1 and all(
        relation.is_link or relation.shared_table for relation in schema.relations
    ):
        default = len(names) - 1
    tables: Named = []
    for number, source in by_name(given, flag, names, default):
        if number < len(schema.relations):
            tables.append((number, source))
            continue
        relations = shared_tables[names[number]]
        values = [value for _, value in relations.values()]
        for relation_number, (column, value) in relations.items():
            tables.append((relation_number, Selected(source, Selection(column, value, values))))
    return tables
