"""Turning a user's table into checked and typed rows. Every table is read through this module.

`convert` types a chunk of any table, in `partition` and later. `RowReader` reads the tables that come after
`partition`: updates, requests, `labels`, `--ids` and `--pairs`. It finds their columns by the graph's schema.

A column's role is what it is used for, such as `id`, `label` or `time`. A link is a foreign-key column.
"""

import logging
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.errors import UserError, listed
from dist_gnn.tables.cells.features import as_feature
from dist_gnn.tables.cells.keys import key_parts
from dist_gnn.tables.cells.labels import label_text
from dist_gnn.tables.cells.splits import mask_columns, read_splits, split_columns
from dist_gnn.tables.cells.times import as_times, first_values, kind_of, refuse_other_units, time_range_of
from dist_gnn.tables.cells.values import (
    as_integers,
    as_keys,
    as_text,
    as_weights,
    decoded,
    is_list,
    is_text,
    link_keys,
)
from dist_gnn.tables.formats.json_rows import JsonField, JsonRows
from dist_gnn.tables.formats.pieces import ROW_NUMBER, SAVED_INDEX
from dist_gnn.tables.schema.definition import NO_TIME, NodeType, Relation, Roles, Schema, plain
from dist_gnn.tables.schema.evidence import format_of_new_rows
from dist_gnn.tables.source import Chunk, Selected, Source, Table

log = logging.getLogger("dist_gnn")

TIME_LIKE_NAME = re.compile(r"(?i)(^|[\W_])(time|timestamp|date|datetime|day|ts|created|at|as_?of|cutoff)$")
_KEY_ROLES = ("id", "src", "dst")

LabelText = Callable[[pa.Array], pa.Array]
"""A function that turns a column of labels into text."""


Keep = Callable[[int, int, Callable[[], "Rows"]], np.ndarray]
"""Chooses the rows of a piece of a table to keep, by their places in the piece.

It gets the number of the piece's first row, the piece's length, and a function that converts the piece.
"""
_KEPT_FROM = 1 << 17  # the most rows of such a piece


def link_role(relation: int) -> str:
    """The name of this relation's foreign key in the dict that `convert` returns."""
    return f"link_{relation}"


def used_columns(table: Table, roles: Roles) -> list[str]:
    """The table's columns that must be read for these roles and features."""
    splits = split_columns(table, roles.names.get("split"))
    parts = [part for name in roles.names.values() for part in table.parts(name)]
    return [*roles.names.values(), *parts, *splits, *(feature.name for feature in roles.features)]


def convert(
    chunk: Chunk, roles: Roles, labels: LabelText = as_text, allows_empty_ends: bool = False
) -> dict[str, pa.Array]:
    """Converts a chunk's columns to their stored types. Each is named by its role or stored name.

    Ids are int64 or text, labels are text, and splits are codes.
    """
    columns = {}
    for role, name in roles.names.items():
        with chunk.column(name) as column:
            if role in _KEY_ROLES:
                columns[role] = as_keys(column, allows_empty_ends and role != "id")
            elif role.startswith("link"):
                columns[role] = label_text(column) if is_list(column) else link_keys(column)
            elif role == "split":
                columns[role] = pa.array(read_splits(chunk, name))
            elif role == "weight":
                columns[role] = pa.array(as_weights(column, roles.decimal))
            elif role == "time" and roles.time_kind:
                columns[role] = pa.array(as_times(column, roles.time_kind, roles.time_spelling))
            elif role == "time":  # the column is empty
                columns[role] = pa.array(np.full(len(column), NO_TIME))
            else:
                columns[role] = labels(column) if role == "label" else as_text(column)
    for feature in roles.features:
        with chunk.column(feature.name) as column:
            columns[feature.stored_name] = as_feature(column, feature)
    return columns


def find_loosely(find: Callable[[pa.Array], np.ndarray], keys: pa.Array) -> np.ndarray:
    """The result of `find` for the ids that edges or links name, with -1 for an unknown id.

    An unknown id is tried again without the spaces around it, because nodes' ids are trimmed when they are
    read from a text file.
    """
    nodes = find(keys)
    if is_text(keys) and len(missing := np.flatnonzero(nodes < 0)):
        nodes[missing] = find(pc.utf8_trim_whitespace(keys.take(missing)))
    return nodes


def unlisted_keys(named: pa.Array, known: pa.Array) -> pa.Array:
    """The distinct `named` ids that are not `known`, and so need new nodes.

    An id with spaces around it needs no node if the trimmed id is in `known` or `named`.
    """
    keys = named.unique().drop_null()
    keys = keys.filter(pc.invert(pc.is_in(keys, known)))
    if not is_text(keys):
        return keys
    trimmed = pc.utf8_trim_whitespace(keys)
    if trimmed.equals(keys):
        return keys
    return keys.filter(
        pc.or_(pc.equal(trimmed, keys), pc.invert(pc.is_in(trimmed, pa.concat_arrays([keys, known]))))
    )


def null_word_warning(words: Collection[str], type_name: str) -> str:
    return (
        f"{listed(sorted(words))} is a {type_name} like any other. If it means none, leave those cells empty."
    )


def total_warnings(table: Table, last_id: str, others_are_numbers: bool) -> list[str]:
    """Refuses or warns of a last row that looks like a spreadsheet's total."""
    word = last_id
    if table.parts(table.identity[0]):  # a composite key, such as ["Total",7]
        word = last_id.strip("[]").partition(",")[0].strip('"')
    if plain(word).rstrip(":") not in ("total", "totals", "grand_total", "sum"):
        return []
    message = f"The last row of {table.name}, {last_id!r}, looks like a total."
    if others_are_numbers and table.is_untyped(table.identity[0]):
        raise UserError(f"{message} Remove the row.")
    return [f"{message} It becomes a node unless you remove it."]


def check_revisions(table_name: str, roles: Roles, is_later: np.ndarray, labels: np.ndarray) -> None:
    """Refuses a node whose revisions differ in their label.

    The rows are sorted by id and time. For each row but the first, `is_later` says whether the row before it
    has the same id.
    """
    if (is_later & (labels[1:] != labels[:-1])).any():
        column = roles.names["label"]
        raise UserError(
            f"In {table_name}, rows with the same id differ in {column!r}. They are revisions of one node, "
            f"which has one label. Give the rows the same label. "
            f"Or partition with --exclude {column}, "
            "and give id, time and label as the config's `labels`."
        )


def joined(arrays: Sequence[pa.Array]) -> pa.Array:
    """Concatenates the chunks of a column. If their types differ, all become text."""
    if len(arrays) == 1:
        return arrays[0]
    is_mixed = len({array.type for array in arrays}) > 1
    return pa.concat_arrays([as_text(array) for array in arrays] if is_mixed else arrays)


@dataclass(frozen=True)
class Rows:
    """A whole table in memory, with its columns as `convert` gives them."""

    table: Table
    roles: Roles  # with this table's own names and formats
    chunks: list[Chunk]
    columns: dict[str, pa.Array]

    def __len__(self) -> int:
        return sum(map(len, self.chunks))

    @property
    def name(self) -> str:
        return self.table.name

    @property
    def is_numbered(self) -> bool:
        """Whether the table's ids are only its rows' numbers, counted from 0."""
        return self.roles.names.get("id") == ROW_NUMBER and not self.table.stores_row_numbers

    def describe(self, row: int) -> str:
        """A row's file, number and ids, for a message."""
        for chunk in self.chunks:
            if row < len(chunk):
                return chunk.describe(row)
            row -= len(chunk)
        raise IndexError(row)

    def take(self, rows: np.ndarray) -> "Rows":
        """The rows at these ascending places."""
        starts = list(accumulate(map(len, self.chunks), initial=0))
        by_chunk = np.split(rows, rows.searchsorted(starts[1:-1]))
        pieces = zip(self.chunks, by_chunk, starts, strict=False)
        chunks = [chunk.take(places - start) for chunk, places, start in pieces if len(places)]
        return replace(
            self, chunks=chunks, columns={name: values.take(rows) for name, values in self.columns.items()}
        )

    def exploded(self, link: str) -> tuple[np.ndarray, "Rows"]:
        """Expands a link whose cells may be lists of keys, as pandas' `explode` does.

        Returns the row that each key came from, and a table with one row for each key.
        """
        name = self.roles.names[link]
        exploded = [chunk.exploded(name) for chunk in self.chunks]
        chunks = [chunk for _, chunk in exploded]
        if all(new is old for new, old in zip(chunks, self.chunks, strict=True)):
            return np.arange(len(self)), self
        starts = accumulate(map(len, self.chunks), initial=0)
        rows = np.concatenate(
            [in_chunk + start for (in_chunk, _), start in zip(exploded, starts, strict=False)]
        )
        keys = joined([convert(chunk, Roles({link: name}))[link] for chunk in chunks])
        return rows, replace(self, chunks=chunks, columns={link: keys})

    def refuse(self, role: str, is_wrong: np.ndarray, problem: str) -> None:
        """If any row `is_wrong`, raises a `UserError` with the first one, the role's column and `problem`."""
        if is_wrong.any():
            place = self.describe(int(is_wrong.argmax()))
            raise UserError(f"{place}: column {self.roles.names[role]!r} {problem}")

    def as_written(self, role: str, prefers_integers: bool) -> pa.Array:
        """A role's column as the user wrote it, for copying into the output.

        With `prefers_integers`, a text file's column becomes integers if all its values are whole numbers.
        """
        name = self.roles.names[role]
        column = self.columns[role]
        if role == "time" and self.chunks:
            column = joined([decoded(chunk.columns[name]) for chunk in self.chunks])
        if prefers_integers and is_text(column) and (role == "time" or self.table.is_untyped(name)):
            integers = as_integers(column)
            return integers if integers.null_count == column.null_count else column
        return column


def _open_table(source: Source, what: str, keys: Sequence[str], stored: Roles) -> Table:
    """Opens a table that comes after `partition`.

    Its key columns may have the names that the schema stores, or be called `id`, `src` and `dst`.
    """
    stored_names = [stored.names.get(role, role) for role in keys]
    choices = [stored_names, list(keys)]
    if stored_names[0] in (ROW_NUMBER, SAVED_INDEX):
        # Row numbers would match any table, so look for a column `id` first. But if the partitioned table
        # had an `id` column that was not its key, this table's `id` is not the key either.
        choices = [stored_names] if "id" in map(plain, stored.unused) else [list(keys), stored_names]
    label_columns = stored.names.get("label"), stored.names.get("split")
    unlabelled = [name for name in stored.header if name not in label_columns]
    headers: list[Sequence[str] | None] = [stored.header, unlabelled, None] if stored.header else [None]
    errors = []
    for header in headers:
        for names in choices:
            try:
                return Table(source, what, dict.fromkeys(names, ""), header)
            except UserError as error:
                errors.append(error)
    raise errors[0]


def _format_of_column(
    table: Table, column: str | None, kind: str | None, known: str | None, roles: Roles
) -> str | None:
    """The format in which to parse a new table's column. A `known` format that came from a flag is kept."""
    if column is None or kind is None or (known and kind in roles.flagged):
        return known
    return format_of_new_rows(table, column, kind, known)


def _role_names(role: str, stored: Roles) -> tuple[str, ...]:
    """The names that a role's column may have: its stored name, and the name of the role itself.

    The role's own name is left out if the partitioned table already had a column of that name.
    """
    name = stored.names.get(role)
    if name is not None and role.startswith("link"):
        return (name,)
    taken = [*(feature.name for feature in stored.features), *stored.names.values()]
    if role != "label":
        taken += stored.unused
    stored_name = () if name is None or name == SAVED_INDEX else (name,)
    return stored_name if plain(role) in map(plain, taken) else (*stored_name, role)


def _match_columns(table: Table, stored: Roles, keys: Sequence[str], others: Sequence[str]) -> Roles:
    """The roles and features that this table has, with the table's own column names and formats."""
    names = dict(zip(keys, table.identity, strict=True))
    for role in others:
        choices = _role_names(role, stored)
        if role == "label":  # a column called `label` wins over the stored name
            choices = choices[::-1]
        present = [name for name in map(table.find, choices) if name]
        if role == "split":
            present += mask_columns(table)
        if present:
            names[role] = present[0]
    features = tuple(
        replace(
            feature,
            name=name,
            spelling=_format_of_column(table, name, feature.kind, feature.spelling, stored),
        )
        for feature in stored.features
        if (name := table.find(feature.name))
    )
    return replace(
        stored,
        names=names,
        features=features,
        decimal=_format_of_column(table, names.get("weight"), "number", stored.decimal, stored),
        time_spelling=_format_of_column(
            table, names.get("time"), stored.time_kind, stored.time_spelling, stored
        ),
    )


def _json_fields(
    stored: Roles, keys: Sequence[str], others: Sequence[str], optional: Collection[str]
) -> list[JsonField]:
    """The fields to take from rows that came as JSON: the roles `keys` and `others`, and all features."""

    def role_field(role: str) -> JsonField:
        is_number = role == "weight" or (role == "time" and stored.time_kind == "number")
        names = _role_names(role, stored) or ((role,) if role in keys else ())
        return JsonField(
            names, is_number, is_optional=role in optional, default=1 if role == "weight" else None
        )

    features = [
        JsonField(
            (feature.name,), feature.kind == "number", is_optional=bool(feature.known_at or feature.is_guard)
        )
        for feature in stored.features
    ]
    fields = [role_field(role) for role in (*keys, *others)] + features
    composite_keys = [name for field in fields for name in field.names if "," in name]
    parts = [JsonField((part,)) for name in composite_keys for part in key_parts(name)]
    return [field for field in (*parts, *fields) if field.names]


@dataclass(frozen=True)
class RowReader:
    """Reads the tables that come after `partition`. A `Delta` then checks for the columns that it needs."""

    schema: Schema
    time_range: Callable[[], tuple[float, float]]  # the graph's first and last time
    drops_unknown: bool = False
    keep: Keep | None = None  # with this, only some rows of a table are ever in memory

    def _read(
        self,
        source: Source,
        what: str,
        stored: Roles,
        keys: Sequence[str],
        others: Sequence[str],
        labels: Callable[[Table, str], LabelText] | None = None,
        optional: Collection[str] = (),
    ) -> Rows:
        """Reads a whole table. The roles in `keys` are required, and the roles in `others` are optional."""
        what = f"the {what} table"
        selection = None
        if isinstance(source, Selected):
            source, selection = source.source, source.selection
        if isinstance(source, list) and source and isinstance(source[0], Mapping):
            source = JsonRows(what, source)
        if isinstance(source, JsonRows):
            fields = _json_fields(stored, keys, others, ["label", "split", "weight", *optional])
            if selection:
                fields.append(JsonField((selection.column,)))
            source = source.piece(fields)
        table = _open_table(Selected(source, selection) if selection else source, what, keys, stored)
        roles = _match_columns(table, stored, keys, others)
        read = labels(table, roles.names["label"]) if labels and "label" in roles.names else as_text
        used = used_columns(table, roles)
        allows_empty_ends = self.drops_unknown and "weight" in others  # true of edges, but not of pairs
        no_rows = Chunk(dict.fromkeys(used, pa.nulls(0)), table.name, 0, table)

        def converted(chunks: list[Chunk]) -> Rows:
            by_chunk = [convert(chunk, roles, read, allows_empty_ends) for chunk in chunks or [no_rows]]
            columns = {name: joined([by_role[name] for by_role in by_chunk]) for name in by_chunk[0]}
            return Rows(table, roles, chunks, columns)

        def kept(keep: Keep) -> Iterator[Chunk]:
            first = 0
            for chunk in table.chunks(used):
                for piece in chunk.slices(_KEPT_FROM):
                    if len(places := keep(first, len(piece), partial(converted, [piece]))):
                        yield piece.take(places)
                    first += len(piece)

        rows = converted(list(kept(self.keep) if self.keep else table.chunks(used)))
        columns = rows.columns
        if "time" in columns and roles.time_kind == "number":
            time_range = time_range_of(columns["time"].to_numpy())
            refuse_other_units({table.name: time_range, "the graph": self.time_range()})
        return rows

    def _with_time_format(self, stored: Roles) -> Roles:
        """`stored` with the graph's kind of time, and with the graph's time format if it has none itself."""
        format_source = stored if stored.time_spelling else self.schema.time_roles
        return replace(
            stored,
            time_kind=self.schema.time,
            time_spelling=format_source.time_spelling,
            flagged=stored.flagged or format_source.flagged,
        )

    def nodes(
        self,
        node_type: int,
        source: Source,
        roles: Sequence[str] = (),
        labels: Callable[[Table, str], LabelText] | None = None,
    ) -> Rows:
        """Reads nodes' ids, times, links and features. `roles` may add "label", "split" and "graph"."""
        definition = self.schema.node_types[node_type]
        links = {link_role(relation): name for relation, name in self.schema.links(node_type).items()}
        has_time = definition.roles.names.get("time") not in (None, *links.values())
        stored = self._with_time_format(definition.roles) if has_time else definition.roles
        stored = replace(stored, names=stored.names | links)
        others = [*roles, "time", *links] if has_time else [*roles, *links]
        return self._read(source, definition.name, stored, ["id"], others, labels)

    def edges(
        self,
        relation: int,
        source: Source,
        roles: Sequence[str] = (),
        labels: Callable[[Table, str], LabelText] | None = None,
    ) -> Rows:
        """Reads edges' ends, times, weights and features. `roles` may add "label" and "split"."""
        definition = self.schema.relations[relation]
        has_time = "time" in definition.roles.names
        stored = self._with_time_format(definition.roles) if has_time else definition.roles
        others = [*roles, "time"] if has_time else [*roles]
        if not definition.is_link:
            others.append("weight")
        return self._read(source, definition.name, stored, ["src", "dst"], others, labels)

    def keys(self, definition: NodeType | Relation, source: Source, with_times: bool = False) -> Rows:
        """Reads the ids or pairs that a table lists, such as the nodes or edges to remove."""
        keys = ["id"] if isinstance(definition, NodeType) else ["src", "dst"]
        has_time = with_times and "time" in definition.roles.names
        stored = replace(self._with_time_format(definition.roles), features=(), unused=())
        rows = self._read(
            source, definition.name, stored, keys, ["time"] if has_time else [], optional=["time"]
        )
        if rows.is_numbered:
            rows.table.require("id")
        return rows

    def examples(
        self,
        definition: NodeType | Relation,
        source: Source,
        what: str,
        with_times: bool = True,
        with_features: bool = False,
        labels: Callable[[Table, str], LabelText] | None = None,
    ) -> Rows:
        """Reads the ids or pairs to predict or train on, with their times if there is a column `time`."""
        keys = ["id"] if isinstance(definition, NodeType) else ["src", "dst"]
        kept = [*keys, "label"] if isinstance(definition, NodeType) else [*keys, "time"]
        stored = replace(
            self._with_time_format(definition.roles),
            names={role: name for role, name in definition.roles.names.items() if role in kept},
            features=definition.roles.features if with_features else (),
            header=() if labels else definition.roles.header,
            unused=(),
        )
        with_times = with_times and bool(self.schema.time)
        others = ["label", "split"] if labels else []
        if with_times:
            others.append("time")
        rows = self._read(source, what, stored, keys, others, labels, optional=["time"])
        if rows.is_numbered:
            rows.table.require("id")
        if with_times and "time" not in rows.columns:
            self._refuse_unread_times(rows, definition.roles)
        return rows

    def _refuse_unread_times(self, rows: Rows, stored: Roles) -> None:
        """Refuses an unused column that looks like times. Examples without times would see their future."""
        features = [feature.name for feature in stored.features]
        used = used_columns(rows.table, rows.roles)
        known = set(map(plain, [*stored.names.values(), *stored.unused, *features, *used]))
        for name in rows.table.columns:
            if plain(name) in known or not rows.table.is_in_every_file(name):
                continue
            kind = kind_of(first_values(rows.table, name))
            if kind == self.schema.time == "date" or (kind and TIME_LIKE_NAME.search(name)):
                raise UserError(
                    f"{rows.name}: column {name!r} looks like the examples' times, but only a column called "
                    f"'time' is read as times. Rename {name!r} to 'time', or leave the column out."
                )
