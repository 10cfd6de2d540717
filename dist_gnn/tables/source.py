"""A user's table, wherever it is: a file, a folder, a glob, a URI or an object in memory."""

import difflib
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.errors import UserError, listed, shown, without_secrets
from dist_gnn.tables.beside import Beside, pieces_beside
from dist_gnn.tables.cells.keys import as_key_lists, joined_key, key_part, key_parts
from dist_gnn.tables.cells.parsing import BadValue, refuse
from dist_gnn.tables.cells.values import as_text
from dist_gnn.tables.formats.memory import memory_piece
from dist_gnn.tables.formats.pieces import (
    ROW_NUMBER,
    SAVED_INDEX,
    Copy,
    Expected,
    Piece,
    column_name,
    consecutive_groups,
    second_name,
)
from dist_gnn.tables.formats.registry import data_files, file_pieces
from dist_gnn.tables.schema.definition import plain

Source = Any
"""A path, glob or URI; a pandas DataFrame; or an Arrow table."""


class Selection(NamedTuple):
    """The rows of an edge table that belong to one relation."""

    column: str
    value: str
    values: Sequence[str]  # the values of all relations. Any other value in the column is an error


@dataclass(frozen=True)
class Selected:
    """A table of which only one relation's rows are read."""

    source: Source
    selection: Selection


def relation_values(column: pa.Array) -> pa.Array:
    """A `relation` column as trimmed text. An empty cell is refused."""
    values = pc.utf8_trim_whitespace(as_text(column))
    refuse(values.is_null(), lambda _: "is empty. It names the row's relation.")
    return values


@dataclass(frozen=True)
class Chunk:
    """Some rows of a table, and where they came from."""

    columns: dict[str, pa.Array]
    file: str
    first_row: int
    table: "Table"
    places: np.ndarray | None = None  # each row's distance from `first_row`. None for 0, 1, 2, …

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def describe(self, row: int) -> str:
        """A row's file, number and ids, for a message."""
        values = [
            (name, self.columns[name][row].as_py()) for name in self.table.identity if name in self.columns
        ]
        keys = ", ".join(f"{name} {shown(value)}" for name, value in values if value is not None)
        row = row if self.places is None else int(self.places[row])
        return f"{self.file}, row {self.first_row + row + 1}" + (f" ({keys})" if keys else "")

    @contextmanager
    def column(self, name: str) -> Iterator[pa.Array]:
        """Yields a column to convert. A `BadValue` in the block becomes a `UserError` that names its row."""
        try:
            yield self.columns[name]
        except BadValue as bad:
            flags = f" Or add {bad.flags.format(name)}" if bad.flags and self.table.takes_flags else ""
            raise UserError(f"{self.describe(bad.row)}: column {name!r} {bad.problem}{flags}") from None

    def take(self, rows: np.ndarray) -> "Chunk":
        columns = {name: column.take(rows) for name, column in self.columns.items()}
        return replace(self, columns=columns, places=rows if self.places is None else self.places[rows])

    def exploded(self, link: str) -> tuple[np.ndarray, "Chunk"]:
        """Expands a foreign-key column whose cells may be lists of keys, as pandas' `explode` does.

        Returns the row that each key came from, and a chunk with one row for each key.
        """
        lists = None if self.table.parts(link) else as_key_lists(self.columns[link])
        if lists is None:
            return np.arange(len(self)), self
        rows = np.repeat(np.arange(len(self)), pc.list_value_length(lists).fill_null(0))
        chunk = self.take(rows)
        return rows, replace(chunk, columns=chunk.columns | {link: lists.flatten()})

    def slices(self, rows: int) -> Iterator["Chunk"]:
        for start in range(0, len(self), rows):
            columns = {name: column[start : start + rows] for name, column in self.columns.items()}
            if self.places is None:
                yield Chunk(columns, self.file, self.first_row + start, self.table)
            else:
                yield replace(self, columns=columns, places=self.places[start : start + rows])


def stamp_of(source: Source) -> str:
    """A text that changes whenever the table may have changed. A table in memory always gets a new stamp."""
    if isinstance(source, Beside):
        return stamp_of(source.source) + stamp_of(source.matrix)
    if isinstance(source, Copy) and source.stamp:
        return source.stamp
    if not isinstance(source, str | PathLike):
        return uuid.uuid4().hex
    infos = {str(file): file.info() for file in data_files(str(source)).values()}
    return repr([(name, info.size, info.mtime_ns) for name, info in infos.items()])


def _plain_column_names(piece: Piece) -> set[str]:
    """The names of the columns that a piece can give, normalised by `plain`."""
    return set(map(plain, [*piece.columns, *piece.computed, ROW_NUMBER]))


def _nulls(_first_row: int, length: int) -> pa.Array:
    return pa.nulls(length)


def _composite_key(chunk: Chunk, names: Sequence[str]) -> pa.Array:
    parts = []
    for name in names:
        with chunk.column(name) as column:
            parts.append(key_part(column))
    return joined_key(parts)


def _selected_rows(chunk: Chunk, name: str, selection: Selection) -> Chunk:
    """The rows whose column `name` holds the selected relation. An unknown relation is refused."""
    with chunk.column(name) as column:
        values = relation_values(column)
        refuse(
            pc.invert(pc.is_in(values, pa.array(selection.values))),
            lambda row: (
                f"holds {shown(values[row].as_py())}, which is no relation of the graph. "
                "Mend the cell, or partition again to add the relation."
            ),
        )
    return chunk.take(np.flatnonzero(pc.equal(values, selection.value)))


class Table:
    """A user's table, read in chunks. Column names match in any letter case or spacing, and in any order.

    `required` has the columns that identify a row. It maps each to the flag with which the user can name
    another column, or to "" if there is no flag. `what` names a table in memory, for messages.
    `header` names the columns of text files that have no header.
    """

    def __init__(
        self, source: Source, what: str, required: dict[str, str], header: Sequence[str] | None = None
    ) -> None:
        self._selection = source.selection if isinstance(source, Selected) else None
        source = source.source if isinstance(source, Selected) else source
        matrix = source.matrix if isinstance(source, Beside) else None
        source = source.source if isinstance(source, Beside) else source
        required = {column_name(name): flag for name, flag in required.items()}
        self.takes_flags = any(required.values())
        if isinstance(source, str | PathLike):
            self.name = without_secrets(str(source))
            keys = [part for name in required for part in key_parts(name)]
            self._pieces = list(file_pieces(str(source), Expected(keys, header)))
        else:
            pieces = source.pieces if isinstance(source, Copy) else [source]
            self._pieces = [
                piece if isinstance(piece, Piece) else memory_piece(piece, what) for piece in pieces
            ]
            self.name = self._pieces[0].name
        if not self._pieces:
            raise UserError(f"{self.name} is empty. It needs a header with {listed(required)}, and rows.")
        if matrix is not None:
            self._pieces = pieces_beside(self._pieces, matrix, self.name)
        self._earlier_rows = 0
        self._parts = dict[str, list[str]]()  # the columns of each composite key that `find` has seen
        self._by_plain_name = {ROW_NUMBER: ROW_NUMBER}
        self._types: dict[str, set[pa.DataType | None]] = {ROW_NUMBER: {pa.int64()}}
        for piece in self._pieces:
            self._add_columns(piece)
        never_null = {plain(name) for name, flag in required.items() if flag != "--link-column"}
        for piece in (piece for piece in self._pieces if piece.omits_nulls):
            for name in self._by_plain_name.keys() - _plain_column_names(piece) - never_null:
                piece.computed[name] = _nulls
        self.columns = [
            name for name in self._by_plain_name.values() if name not in (ROW_NUMBER, SAVED_INDEX)
        ]
        self.identity = [self.require(name, flag) for name, flag in required.items()]
        self._require_in_every_file(self.identity)

    def _add_columns(self, piece: Piece) -> None:
        counts = Counter(map(plain, piece.columns))
        if repeated := [name for name, count in counts.items() if count > 1 and name != SAVED_INDEX]:
            raise UserError(f"{piece.name} has more than one column called {listed(repeated)}. Rename them.")
        types = dict(zip(piece.columns, piece.types or [None] * len(piece.columns), strict=True))
        types |= {name: None for name in piece.computed if plain(name) not in counts}
        for name, data_type in types.items():
            self._types.setdefault(self._by_plain_name.setdefault(plain(name), name), set()).add(data_type)

    @property
    def given_header(self) -> tuple[str, ...]:
        """The column names that the user gave for files without a header. Empty if all files have one."""
        return next((tuple(piece.columns) for piece in self._pieces if not piece.has_header), ())

    @property
    def selected_values(self) -> Sequence[str]:
        """All values of the `relation` column, if only one relation's rows are read. Otherwise empty."""
        return self._selection.values if self._selection else ()

    @property
    def stores_row_numbers(self) -> bool:
        """Whether the table has a column called `@row`, which takes the place of the rows' numbers."""
        return any(ROW_NUMBER in piece.columns for piece in self._pieces)

    def types(self, column: str) -> set[pa.DataType]:
        """The column's types in those files that have types."""
        return {
            data_type
            for data_type in self._types[column]
            if data_type is not None and not pa.types.is_null(data_type)
        }

    def is_untyped(self, column: str) -> bool:
        """Whether some file has no type for the column, as in CSV."""
        return None in self._types[column]

    def find(self, name: str) -> str | None:
        """The table's own spelling of a column's name, or None if the table lacks the column.

        `name` may also be a composite key, which lists several columns: "a,b".
        """
        column = self._by_plain_name.get(plain(column_name(name)))
        if column is None and "," in name and all(parts := list(map(self.find, key_parts(name)))):
            column = ",".join(map(str, parts))
            self._parts[column] = list(map(str, parts))
            self._types[column] = {pa.string()}
        return column

    def parts(self, name: str) -> list[str]:
        """The columns of a composite key, such as "a,b". Empty for any other name."""
        return self._parts.get(self.find(name) or "", [])

    def _expand_composite_keys(self, columns: Iterable[str]) -> list[str]:
        """These columns, with each composite key replaced by the columns that make it up."""
        return list(dict.fromkeys(part for name in columns for part in self.parts(name) or [name]))

    def require(self, name: str, flag: str = "") -> str:
        """Like `find`, but raises if the column is missing. The error suggests naming another with `flag`."""
        if (column := self.find(name)) is not None:
            return column
        name = next(part for part in key_parts(name) if self.find(part) is None)
        if twin := next((other for other in self.columns if plain(second_name(other)) == plain(name)), None):
            raise UserError(f"--src-column and --dst-column are both {twin!r}. Name the two ends of an edge.")
        remedy = f"Name the right one with {flag}." if flag else "Add it."
        if flag == "--id-column":
            remedy += (
                f" {SAVED_INDEX} takes the index that pandas saved, and {ROW_NUMBER} counts rows from 0."
            )
        if self._pieces[0].types is None and flag:
            remedy += " If the file has no header, give one with --node-header or --edge-header."
        if nearest := difflib.get_close_matches(name, self.columns, n=1):
            remedy = f"Did you mean {nearest[0]!r}? {remedy}"
        raise UserError(f"{self.name} has no column {name!r}; it has {listed(self.columns, 12)}. {remedy}")

    def is_in_every_file(self, column: str) -> bool:
        return all(plain(column) in _plain_column_names(piece) for piece in self._pieces)

    def _require_in_every_file(self, columns: Sequence[str]) -> None:
        for piece in self._pieces:
            present = _plain_column_names(piece)
            if missing := [
                name for name in self._expand_composite_keys(columns) if plain(name) not in present
            ]:
                remedy = "Give all files the same columns."
                if piece.types is None:
                    unless = ", unless --node-header or --edge-header gives one" if self.takes_flags else ""
                    remedy += f" Each needs its own header{unless}."
                raise UserError(f"{piece.name} lacks {listed(missing)}, which another file has. {remedy}")

    @property
    def rows(self) -> int:
        """The number of rows. For text files, a high estimate."""
        return sum(piece.rows for piece in self._pieces)

    def subtables(self, columns: Sequence[str], rows: int) -> list["Table"]:
        """Divides the table into tables of about `rows` rows, one for each task.

        A text file or a Parquet row group is never divided.
        """
        self._require_in_every_file(columns)
        pieces = [smaller for piece in self._pieces for smaller in piece.divided(rows)]
        if ROW_NUMBER in columns and any(piece.types is None for piece in pieces):
            # A text file's number of rows is unknown until it is read, so one task must number all rows.
            rows = self.rows
        tables = []
        earlier_rows = 0
        for places in consecutive_groups([piece.rows for piece in pieces], rows):
            table = copy(self)
            table._pieces = pieces[places.start : places.stop]
            table._earlier_rows = earlier_rows
            earlier_rows += table.rows
            tables.append(table)
        return tables

    def chunks(self, columns: Sequence[str]) -> Iterator[Chunk]:
        """The rows in order, with `columns` and the columns that identify a row. No chunk is empty."""
        wanted = [*self.identity, *columns]
        if self._selection:
            wanted.append(self.require(self._selection.column))
        composite_keys = list(filter(self.parts, dict.fromkeys(wanted)))
        for chunk in self._stored_chunks(self._expand_composite_keys(wanted)):
            for name in composite_keys:
                chunk.columns[name] = _composite_key(chunk, self.parts(name))
            if self._selection:
                chunk = _selected_rows(chunk, wanted[-1], self._selection)
            if len(chunk):
                yield chunk

    def _stored_chunks(self, wanted: Sequence[str]) -> Iterator[Chunk]:
        earlier_rows = self._earlier_rows
        self._require_in_every_file(wanted)
        for piece in self._pieces:
            places = {plain(name): place for place, name in reversed(list(enumerate(piece.columns)))}
            computed = {plain(name): values for name, values in piece.computed.items()}
            stored = [name for name in wanted if plain(name) in places]
            row = piece.first_row
            for arrays in piece.read([places[plain(name)] for name in stored] or [0]):
                count = len(arrays[0])
                columns = dict(zip(stored, arrays, strict=False))
                for name in wanted:
                    if name == ROW_NUMBER and name not in columns:
                        columns[name] = pa.array(np.arange(count) + earlier_rows)
                    elif name not in columns:
                        columns[name] = computed[plain(name)](row, count)
                if count:
                    yield Chunk(columns, piece.name, row, self)
                row += count
                earlier_rows += count
