"""`dist-gnn schema`: a draft from a database's declared keys, or else from names and values."""

import math
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from dist_gnn.errors import UserError
from dist_gnn.files import Location
from dist_gnn.tables.cells.keys import key_parts
from dist_gnn.tables.databases.copies import copy_of_query
from dist_gnn.tables.databases.sql import Key, is_server, open_database, reading, without_password
from dist_gnn.tables.formats.pieces import ROW_NUMBER
from dist_gnn.tables.schema.definition import MAX_CATEGORIES, plain
from dist_gnn.tables.schema.profile import ID_LIKE_NAME, Column, Profile, ends_edge, stem
from dist_gnn.tables.source import Source, Table

_BIRTH = re.compile(r"(?i)birth|born|^dob$")
_LATEST = re.compile(r"(?i)(^|_)(updat|modif|last|latest|final|delet|death)")
_OVERWRITTEN = re.compile(_LATEST.pattern + r"|clos|cancel|expir|churn|(^|_)(end|due|until)")
_FIRST = re.compile(r"(?i)creat|^(date|time|timestamp|datetime|day|ts)$|timestamp|sched|order|start")
_CLOCKS = (
    "timestamp",
    "time",
    "ts",
    "day",
    "week",
    "month",
    "year",
    "season",
)  # as numbers, the finest first
_LEAST_SHARED = 0.8  # of a text column's values, for a link that no name suggests
_MOST_CATEGORIES = 200  # of an id that no table lists. With more, each id becomes a node


@dataclass
class _Draft:
    """One table's keys in the schema, and the reason for each guess."""

    profile: Profile
    source: str
    id: str = ROW_NUMBER
    links: dict[str, str] = field(default_factory=dict)
    time: str | None = None
    guesses: dict[str, str] = field(default_factory=dict)  # by key
    add_unknown: bool = False
    categorical: list[str] = field(default_factory=list)
    exclude: list[str] = field(default_factory=list)

    def free(self) -> dict[str, Column]:
        """The columns that have no role yet."""
        used = {part for name in (self.id, *self.links, self.time or "") for part in key_parts(name)}
        return {name: own for name, own in self.profile.columns.items() if name not in used}


def _tables(
    source: str, base: Location, staging: Path
) -> tuple[str | None, dict[str, tuple[str, Source]], list[Key]]:
    """The database as the schema names it; each table's name there and its rows; and the declared keys."""

    def relative(path: Location) -> str:
        return os.path.relpath(path.uri, base.uri) if path.is_local and base.is_local else str(path)

    if not is_server(source) and (folder := Location(source)).is_folder():
        entries = sorted(
            {name.partition("/")[0] for name in folder.files() if not name.startswith((".", "_"))}
        )
        is_table = re.compile(r"(?i)^[^.]*$|\.(parquet|csv|tsv|jsonl|ndjson)(\.(gz|bz2|zst|zip))?$").search
        paths = {name.partition(".")[0]: folder / name for name in filter(is_table, entries)}
        paths = {name: path for name, path in paths.items() if "." in path.name or path.is_folder()}
        return None, {name: (relative(path), path.uri) for name, path in paths.items()}, []
    with open_database(source, base, staging, 2**30) as database, reading(database.name):
        tables = {
            name: (
                name,
                copy_of_query(database, name, database.whole_table(name), Location(staging), staging),
            )
            for name in database.tables()
        }
        return (
            without_password(source) if is_server(source) else relative(Location(source)),
            tables,
            database.keys(),
        )


def _add_declared(drafts: Mapping[str, _Draft], keys: Sequence[Key]) -> None:
    by_plain = {plain(name): own for name, own in drafts.items()}
    for key in sorted(keys, key=lambda key: key.parent is not None):
        own, parent = by_plain.get(plain(key.table)), by_plain.get(plain(key.parent or ""))
        if own is None:
            continue
        columns = list(map(own.profile.table.require, key.columns))
        if key.parent is None:
            own.id = ",".join(columns)
        elif parent:
            theirs = list(map(parent.profile.table.require, key.parent_columns)) or key_parts(parent.id)
            if sorted(theirs) != sorted(key_parts(parent.id)) and parent.profile.name not in _linked(drafts):
                parent.id = ",".join(theirs)  # a unique column, which is what other tables refer to
            if sorted(theirs) == sorted(key_parts(parent.id)):
                order = map(theirs.index, key_parts(parent.id))
                own.links[",".join(columns[place] for place in order)] = parent.profile.name


def _linked(drafts: Mapping[str, _Draft]) -> set[str]:
    return {name for own in drafts.values() for name in own.links.values()}


def _likeness(own: _Draft, name: str, other: _Draft) -> float:
    """How strongly a column suggests a link to another table. 0 means no link."""
    column, key = own.profile.columns[name], other.profile.columns.get(other.id)
    if key is None or not (share := column.share_in(key)):
        return 0
    stems = {stem(other.id), stem(other.profile.name)} - {""}
    if name == own.id:  # one row for each of the other table's
        return share * (stem(name) == stem(other.profile.name) != stem(own.profile.name))
    is_named = stem(name) in stems or (ID_LIKE_NAME.search(name) and stem(name).endswith(tuple(stems)))
    if is_named:
        return 1 + share + (stem(name) == stem(other.profile.name))
    is_word = key.kind == "category" and own is not other
    return share * (share >= _LEAST_SHARED and (is_word or ends_edge(name)))


def _guess_links(drafts: Mapping[str, _Draft]) -> None:
    for own in drafts.values():
        for name in [*own.free(), *{own.id} & own.profile.columns.keys() - own.links.keys()]:
            strength, other = max((_likeness(own, name, other), table) for table, other in drafts.items())
            if strength:
                own.links[name] = other
                own.guesses[f"links.{name}"] = f"its name or its values match the ids of {other!r}"


def _allow_unknown(drafts: Mapping[str, _Draft]) -> None:
    """SQLite does not enforce foreign keys, and neither does a folder."""
    for own, name, other in ((each, *link) for each in drafts.values() for link in each.links.items()):
        columns = zip(key_parts(name), key_parts(drafts[other].id), strict=True)
        for ours, theirs in ((own.profile.columns[a], drafts[other].profile.columns[b]) for a, b in columns):
            if len(ours.hashes) and (ours.share_in(theirs) < 1 or not ours.is_whole):
                drafts[other].add_unknown = True
                drafts[other].guesses["add_unknown"] = f"{own.profile.name!r} names ids that this table lacks"


def _time_columns(own: _Draft, kind: str) -> list[str]:
    """The columns that may say when a row came, the likeliest first."""
    columns = {
        name: column
        for name, column in own.profile.columns.items()
        if column.kind == kind and not column.is_mixed and 2 * column.filled > own.profile.rows
        if name not in (own.id, *own.links) and not (_BIRTH.search(name) or _OVERWRITTEN.search(name))
    }
    if kind == "number":
        return [name for clock in _CLOCKS for name in columns if stem(name) == stem(clock)]
    return sorted(columns, key=lambda name: (-columns[name].filled, not _FIRST.search(name)))


def _guess_times(drafts: Mapping[str, _Draft]) -> None:
    events = [own for own in drafts.values() if own.links] or drafts.values()
    has_clocks = any(_time_columns(own, "number") for own in events)
    kind = "number" if has_clocks and not any(_time_columns(own, "date") for own in events) else "date"
    for own in drafts.values():
        names = _time_columns(own, kind)
        if names and (kind == "date" or any(names[0] in each.profile.columns for each in events)):
            own.time = names[0]
            own.guesses["time"] = "this column says when the row came"
    for own in [*drafts.values()] * len(drafts):  # a row of an event, such as an order's line, has its time
        for name, other in own.links.items():
            if own.time is None and drafts[other].time and drafts[other].links:
                own.time = name
                own.guesses["time"] = f"a row came with the row of {other!r} that it links to"


def _guess_columns(own: _Draft, has_times: bool, names: Collection[str]) -> None:
    is_event = bool(own.links)
    for name, column in own.free().items():
        is_many = not column.is_whole or len(column.hashes) > MAX_CATEGORIES
        is_id = bool(ID_LIKE_NAME.search(name)) and 0 < len(column.hashes) < column.filled
        if is_id and stem(name) and (len(column.hashes) > _MOST_CATEGORIES or not is_event):
            own.links[name] = f"{stem(name)}_id" if stem(name) in names else stem(name)
            own.guesses[f"links.{name}"] = "an id that no table lists"
        elif column.kind is None or (column.kind == "category" and is_many) or (column.is_mixed and is_many):
            own.exclude.append(name)
        elif has_times and not _BIRTH.search(name) and (column.kind == "date" or _LATEST.search(name)):
            own.exclude.append(name)
            own.guesses["exclude"] = "no use as features, or may be filled in later. See known_at"
        elif is_id or column.is_mixed:
            own.categorical.append(name)
        elif ID_LIKE_NAME.search(name):
            own.exclude.append(name)
    own.guesses.setdefault("exclude", "no use as features. Put language under `text` instead")
    own.guesses["categorical"] = "codes, not amounts"


def _yaml(value: Any) -> str:
    return yaml.safe_dump([value], default_flow_style=True, width=math.inf, allow_unicode=True).strip()[1:-1]


def _lines(name: str, own: _Draft, is_edges: bool) -> Iterator[str]:
    def line(indent: int, key: str, value: Any, reason: str | None) -> str:
        return f"{' ' * indent}{_yaml(key)}: {_yaml(value)}" + (f"  # guess: {reason}" if reason else "")

    yield f"  {_yaml(name)}:" + "  # guess: each row only joins two others" * is_edges
    yield line(4, "table", own.source, None)
    for end, (column, other) in zip(("src", "dst"), own.links.items(), strict=False) if is_edges else ():
        yield line(4, end, {column: other}, own.guesses.get(f"links.{column}"))
    keys = {"id": not is_edges and (key_parts(own.id) if "," in own.id else own.id), "time": own.time}
    keys |= {key: getattr(own, key) for key in ("add_unknown", "categorical", "exclude")}
    yield from (line(4, key, value, own.guesses.get(key)) for key, value in keys.items() if value)
    if own.links and not is_edges:
        yield "    links:"
        yield from (
            line(6, column, other, own.guesses.get(f"links.{column}")) for column, other in own.links.items()
        )


def draft_schema(source: str, base: Location, staging: Path) -> tuple[str, dict[str, Any]]:
    """The draft's text, with paths relative to `base`, and a summary of it."""
    database, tables, keys = _tables(source, base, staging)
    drafts, left_out = {}, {}
    for name, (path, rows) in tables.items():
        try:
            table = Table(rows, name, {})
        except UserError as error:
            left_out[name] = " ".join(str(error).splitlines())
            continue
        if {"id", "label"} <= set(map(plain, table.columns)) <= {"id", "time", "label", "split"} and len(
            tables
        ) > 2:
            left_out[name] = "it looks like a table of labels"
            continue
        declared = [column for key in keys if plain(key.table) == plain(name) for column in key.columns]
        declared += [
            column for key in keys if plain(key.parent or "") == plain(name) for column in key.parent_columns
        ]
        drafts[name] = _Draft(Profile(name, table, declared), path)
    _add_declared(drafts, keys)
    for own in (own for own in drafts.values() if own.id == ROW_NUMBER):
        own.id = own.profile.guessed_key() or ROW_NUMBER
        own.guesses["id"] = (
            "no column is a key, so rows are numbered" if own.id == ROW_NUMBER else "each row has its own"
        )
    if not any(key.parent for key in keys):
        _guess_links(drafts)
    _allow_unknown(drafts)
    _guess_times(drafts)
    for own in drafts.values():
        _guess_columns(own, any(each.time for each in drafts.values()), drafts)
    linked = _linked(drafts)
    left_out |= {
        name: "nothing links it" for name, own in drafts.items() if not (own.links or name in linked)
    }
    drafts = {name: own for name, own in drafts.items() if name not in left_out}
    if not drafts:
        raise UserError(f"Found no tables in {source} that refer to each other. Write the schema by hand.")
    edges = [
        name
        for name, own in drafts.items()
        if len(own.links) == 2 and name not in linked and own.time not in own.links
        if set(map(plain, own.free())) <= {"weight"}
        and not any(own.profile.columns[part].has_lists for link in own.links for part in key_parts(link))
        if all(
            own.profile.columns[part].filled == own.profile.rows
            for link in own.links
            for part in key_parts(link)
        )
    ]
    lines = [
        "# A draft. Check each guess, and leave out any column that is overwritten later, such as a total."
    ]
    lines += [f"# Left out {name!r}: {reason}" for name, reason in left_out.items()]
    if database:
        lines.append(
            f"database: {_yaml(database)}" + "  # give the password in PGPASSWORD" * is_server(database)
        )
    lines += [
        "nodes:",
        *(line for name, own in drafts.items() if name not in edges for line in _lines(name, own, False)),
    ]
    lines += [f"  {_yaml(name)}: {{}}" for name in sorted(linked - drafts.keys())]
    lines += ["edges:"] * bool(edges) + [line for name in edges for line in _lines(name, drafts[name], True)]
    types = [
        {
            "table": name,
            "rows": own.profile.rows,
            "id": own.id,
            "time": own.time,
            "links": list(own.links.values()),
        }
        for name, own in drafts.items()
    ]
    return "\n".join(lines) + "\n", {
        "guesses": sum("# guess" in line for line in lines),
        "left_out": list(left_out),
        "types": types,
    }
