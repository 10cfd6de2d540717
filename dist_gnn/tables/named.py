"""The tables that come after `partition`: which type or relation each is for, and opening them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np
import pyarrow as pa

from dist_gnn.errors import UserError, listed, suggestion
from dist_gnn.files import Location
from dist_gnn.tables.evidence import spelling_of_new_rows
from dist_gnn.tables.features import converted
from dist_gnn.tables.pieces import ROW_NUMBER, SAVED_INDEX
from dist_gnn.tables.schema import Feature, Roles, TimeKind, plain
from dist_gnn.tables.source import Chunk, Source, Table
from dist_gnn.tables.times import read_times

Named = list[tuple[int, Source]]
"""Tables, each with the number of its type or relation."""


def _is_table(value: Any) -> bool:
    """As opposed to a column."""
    has_rows = isinstance(value, list) and bool(value) and isinstance(value[0], Mapping)
    return has_rows or isinstance(value, str | PathLike | Mapping) or hasattr(value, "columns")


def _pairs(given: Any, names: Sequence[str]) -> list[tuple[str | None, Source]]:
    if isinstance(given, Mapping) and (given.keys() <= set(names) or any(map(_is_table, given.values()))):
        return [(name, table) for name, table in given.items() if table is not None]
    if isinstance(given, list | tuple) and all(isinstance(each, str | PathLike) for each in given):
        return [pair for each in given for pair in _pairs(each, names)]
    if isinstance(given, str):
        name, is_pair, path = given.partition("=")
        is_misspelt = is_pair and "/" not in name and not Location(given.partition("/")[0]).exists()
        if (is_pair and name in names) or (is_misspelt and not set(name) & set("*?[")):
            return [(name, path)]
    return [] if given is None else [(None, given)]


def by_name(given: Any, flag: str, names: Sequence[str], default: int | None) -> Named:
    """From a table, `NAME=TABLE`, a list of those paths, or a mapping. A bare table is the `default`."""
    kind = "type" if "nodes" in flag else "relation"
    found = []
    for name, table in _pairs(given, names):
        if name is None and default is None:
            raise UserError(f"Say which {kind} {flag} holds, by name: one of {listed(names, 20)}.")
        if name is not None and name not in names:
            raise UserError(f"{flag} has the unknown name {name!r}. {suggestion(str(name), names)}")
        found.append((default or 0, table) if name is None else (names.index(name), table))
    return found


def open_table(
    source: Source, what: str, roles: Sequence[str], stored: Roles, links: Sequence[str] = ()
) -> Table:
    """With the `stored` table's names for these roles, or else with the roles' own."""
    own = [stored.names[role] for role in roles]
    if ROW_NUMBER in own:
        names = [list(roles)]
    elif own[0] == SAVED_INDEX:
        names = [list(roles), own]
    else:
        names = [own, list(roles)]
    unlabelled = [name for name in stored.header if name not in map(stored.names.get, ("label", "split"))]
    errors = []
    for header in [stored.header, unlabelled, None] if stored.header else [None]:
        for required in names:
            try:
                return Table(source, what, dict.fromkeys([*required, *links], ""), header)
            except UserError as error:
                errors.append(error)
    raise errors[0]


def spelling_in(table: Table, column: str, kind: str, known: str | None, roles: Roles) -> str | None:
    return known if known and kind in roles.flagged else spelling_of_new_rows(table, column, kind, known)


def feature_columns(table: Table, features: Sequence[Feature], roles: Roles) -> dict[str, Feature]:
    """The column of each feature, with its spelling in this table."""
    columns = {table.require(each.name): each for each in features}
    return {
        name: replace(each, spelling=spelling_in(table, name, each.kind, each.spelling, roles))
        for name, each in columns.items()
    }


def stored_form(chunk: Chunk, columns: dict[str, Feature]) -> dict[str, pa.Array]:
    return {feature.stored_name: converted(chunk, name, feature) for name, feature in columns.items()}


def weight_column(table: Table, roles: Roles, is_link: bool) -> str | None:
    weight = table.find(roles.names.get("weight", "weight")) or table.find("weight")
    is_spoken_for = is_link or plain(weight or "") in [plain(each.name) for each in roles.features]
    return None if is_spoken_for and "weight" not in roles.names else weight


def time_reader(
    table: Table, roles: Roles, kind: TimeKind | None
) -> tuple[list[str], Callable[[Chunk], np.ndarray]]:
    """The table's column of times, if it has one and there is a `kind`; and a function that reads it."""
    name = (table.find(roles.names.get("time", "time")) or table.find("time")) if kind else None
    spelling = roles.time_spelling
    if name and kind:
        spelling = spelling_in(table, name, kind, spelling, roles)
    return [name] if name else [], lambda chunk: read_times(chunk, name, kind, spelling)
