"""Telling the user each column's role, and warning of the roles that look like a mistake."""

import logging
from collections.abc import Mapping
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.errors import listed
from dist_gnn.tables.cells.splits import split_columns
from dist_gnn.tables.cells.times import kind_of
from dist_gnn.tables.cells.values import as_integers, as_text, decoded, is_text
from dist_gnn.tables.rows import TIME_LIKE_NAME, used_columns
from dist_gnn.tables.schema.definition import Roles
from dist_gnn.tables.schema.file import TableSchema
from dist_gnn.tables.schema.profile import ID_LIKE_NAME
from dist_gnn.tables.source import Table

log = logging.getLogger("dist_gnn")

_GLANCED_ROWS = 1000


def role_flag(role: str, is_edges: bool) -> str:
    """The flag that names the column for a role."""
    return "--edge-time-column" if is_edges and role == "time" else f"--{role}-column"


def _is_language(column: pa.Array) -> bool:
    """Whether the column looks like free text: most values have several words, and most are distinct."""
    column = decoded(column).drop_null()
    if not is_text(column) or 2 * len(column.unique()) <= len(column):
        return False
    return 2 * pc.match_substring_regex(column, r"\pL\pL\W*\s\W*\pL\pL").true_count > len(column)


def _is_like_an_id(name: str, column: pa.Array) -> bool:
    """Whether the column holds whole numbers under a name like `user_id`, or row numbers under any name."""
    text = as_text(column).drop_null()
    numbers = as_integers(text).drop_null().to_numpy()
    if 2 * len(numbers) <= len(text):
        return False
    return bool(ID_LIKE_NAME.search(name)) or (len(numbers) >= 50 and set(np.diff(numbers)) == {1})


def _warn_of_unused_times(table: Table, roles: Roles, unread: Mapping[str, pa.Array]) -> None:
    kinds = {name: kind_of(decoded(column[:_GLANCED_ROWS]).drop_null()) for name, column in unread.items()}
    times = [name for name, kind in kinds.items() if kind == "date" or (kind and TIME_LIKE_NAME.search(name))]
    times += [
        feature.name
        for feature in roles.inputs
        if feature.kind == "date" and TIME_LIKE_NAME.search(feature.name)
    ]
    if times:
        log.warning(
            "%s: %s looks like a time, but is not used as one, so a model may see the future. "
            "Name it with %s, or `time` in a schema.",
            table.name,
            listed(times),
            role_flag("time", "src" in roles.names),
        )


def describe_roles(
    table: Table, schema: TableSchema, roles: Roles, links: list[str], judged: list[str]
) -> None:
    """Prints the columns' roles, and warns of any role that the first rows put in doubt."""
    groups = {role: [name] for role, name in roles.names.items()}
    groups |= {"split": split_columns(table, roles.names.get("split")), "link": links}
    for feature in roles.features:
        kind = f"list of {feature.width}" if feature.kind == "list" else feature.kind
        if feature.known_at:
            kind += ", known later"
        groups.setdefault("known_at" if feature.is_guard else f"feature ({kind})", []).append(feature.name)
    relation_column = getattr(schema, "relation", None)
    groups["relation"] = [table.require(relation_column)] if relation_column else []
    used = {*used_columns(table, roles), *links, *groups["relation"], *chain(*map(table.parts, links))}
    groups["unused"] = [name for name in table.columns if name not in used]
    lines = [f"  {role}: {listed(names, 30)}" for role, names in groups.items() if names]
    log.info("\n".join([f"Columns of {table.name}", *lines]))

    numbers = (
        [] if schema.features else [feature.name for feature in roles.inputs if feature.kind == "number"]
    )
    unread = [name for name in groups["unused"] if name not in judged and table.is_in_every_file(name)]
    first = next(table.chunks([*numbers, *unread]), None) if numbers or unread else None
    if "time" not in roles.names:
        _warn_of_unused_times(table, roles, {name: first.columns[name] for name in unread} if first else {})
    if first is None:
        return
    if ids := [name for name in numbers if _is_like_an_id(name, first.columns[name][:_GLANCED_ROWS])]:
        log.warning(
            "%s: %s looks like an id, but is read as a number and becomes a feature. Leave it out with "
            "--exclude, or use --categorical. If it refers to other rows, make it one of a schema's `links`.",
            table.name,
            listed(ids),
        )
    if texts := [name for name in unread if _is_language(first.columns[name][:_GLANCED_ROWS])]:
        log.warning("%s: %s is left out. --text would read it as language.", table.name, listed(texts))
