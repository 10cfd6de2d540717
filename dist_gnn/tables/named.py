"""Which type or relation each of a command's tables is for, as in `--nodes user=users.csv`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

from dist_gnn.errors import UserError, listed, suggestion
from dist_gnn.files import Location
from dist_gnn.tables.formats.json_rows import JsonRows
from dist_gnn.tables.formats.pieces import Copy
from dist_gnn.tables.schema.definition import Schema
from dist_gnn.tables.source import Selected, Selection, Source

Named = list[tuple[int, Source]]
"""Tables, each with the number of its type or relation."""


def _is_table(value: Any) -> bool:
    """Whether a mapping's value is a whole table, and not one column."""
    has_rows = isinstance(value, list) and bool(value) and isinstance(value[0], Mapping)
    return (
        has_rows or isinstance(value, str | PathLike | Mapping | JsonRows | Copy) or hasattr(value, "columns")
    )


def _is_empty_list(table: Any) -> bool:
    return isinstance(table, list) and not table


def _pairs(given: Any, names: Sequence[str]) -> list[tuple[str | None, Source]]:
    if isinstance(given, Mapping) and (given.keys() <= set(names) or any(map(_is_table, given.values()))):
        return [
            (name, table) for name, table in given.items() if table is not None and not _is_empty_list(table)
        ]
    if isinstance(given, list | tuple) and all(isinstance(each, str | PathLike) for each in given):
        return [pair for each in given for pair in _pairs(each, names)]
    if isinstance(given, str):
        name, is_pair, path = given.partition("=")
        is_misspelt = is_pair and "/" not in name and not Location(given.partition("/")[0]).exists()
        if (is_pair and name in names) or (is_misspelt and not set(name) & set("*?[")):
            return [(name, path)]
    return [] if given is None else [(None, given)]


def by_name(given: Any, flag: str, names: Sequence[str], default: int | None) -> Named:
    """Reads a flag's value: a table, `NAME=TABLE`, a list of such paths, or a mapping of names to tables.

    A table without a name is for the type or relation numbered `default`.
    """
    kind = "type" if "nodes" in flag else "relation"
    found = []
    for name, table in _pairs(given, names):
        if name is None and default is None:
            raise UserError(f"Say which {kind} {flag} holds, by name: one of {listed(names, 20)}.")
        if name is not None and name not in names:
            raise UserError(f"{flag} has the unknown name {name!r}. {suggestion(str(name), names)}")
        found.append((default or 0, table) if name is None else (names.index(name), table))
    return found


def edges_by_name(given: Any, flag: str, schema: Schema, default: int | None) -> Named:
    """`by_name`, for edges.

    A table that a `relation` column divides also has a name, and goes to all its relations.
    """
    shared = defaultdict[str, dict[int, tuple[str, str]]](dict)
    for number, own in enumerate(schema.relations):
        if own.shared_table:
            shared[own.shared_table[0]][number] = own.shared_table[1:]
    names = [*schema.relation_names, *shared]
    if len(shared) == 1 and all(own.is_link or own.shared_table for own in schema.relations):
        default = len(names) - 1
    found: Named = []
    for number, source in by_name(given, flag, names, default):
        relations = shared[names[number]] if number >= len(schema.relations) else {}
        values = [value for _, value in relations.values()]
        found += [(each, Selected(source, Selection(*own, values))) for each, own in relations.items()] or [
            (number, source)
        ]
    return found
