"""How to read a node table and an edge table."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from dist_gnn.columns import Roles
from dist_gnn.errors import UserError
from dist_gnn.tables.masks import mask_columns, split_columns
from dist_gnn.tables.source import Table

MAX_PARTS = 4096
RESERVED = ("time", "type")
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
LEAST_TASK_MEMORY = 100 * 10**6
_LEAST_MEMORY = 2 * LEAST_TASK_MEMORY


@dataclass(frozen=True)
class Reading:
    """The arguments of `partition` that say what its input means."""

    node_names: dict[str, str | None]  # by role; None takes the column called like the role, if there is one
    edge_names: dict[str, str | None]
    features: Sequence[str] | None
    exclude: Sequence[str]
    categorical: Sequence[str]
    decimal: str | None
    dates: str | None
    halved: bool

    @property
    def spellings(self) -> dict[str, str]:
        """The decimal mark and the order of dates, if the user gave them."""
        return {kind: given for kind, given in {"number": self.decimal, "date": self.dates}.items() if given}


@dataclass(frozen=True)
class Tables:
    nodes: Table
    edges: Table
    graphs: Table | None
    assignment: Table | None


@dataclass(frozen=True)
class Options:
    """All that changes the graph, apart from the tables."""

    reading: Reading
    parts: int | None
    directed: bool
    merge: Literal["max", "sum"]
    drop_unknown: bool


def assign_roles(
    table: Table, names: dict[str, str | None], spoken_for: Sequence[str] = ()
) -> dict[str, str]:
    """The table's column for each role that it has."""
    chosen = {role: table.require(name, f"--{role}-column") for role, name in names.items() if name}
    taken = {*chosen.values(), *(table.find(name) for name in spoken_for)}
    found = {role: chosen.get(role) or table.find(role) for role in names}
    if not found["split"]:
        found["split"] = next((name for name in mask_columns(table) if name not in taken), None)
    return {role: name for role, name in found.items() if name and (role in chosen or name not in taken)}


def used_columns(table: Table, roles: Roles) -> list[str]:
    splits = split_columns(table, roles.names.get("split"))
    return [*roles.names.values(), *splits, *(feature.name for feature in roles.features)]


def parse_memory(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmgt]?)(i?)b?", text.strip().lower())
    if match is None:
        raise UserError(f"--memory {text} is not a size. Write it as 500MB or 2GB.")
    number, unit, binary = match.groups()
    size = int(float(number) * (1024 ** list(_UNITS).index(unit) if binary else _UNITS[unit]))
    if size < _LEAST_MEMORY:
        raise UserError(f"--memory {text} is too little. Give at least 200MB.")
    return size
