"""A user's table, wherever it is: a file, a folder, a glob, a URI or an object in memory."""

import difflib
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
import pyarrow as pa

from dist_gnn.errors import UserError, listed, shown, without_secrets
from dist_gnn.tables.pieces import (
    ROW_NUMBER,
    SAVED_INDEX,
    Piece,
    column_name,
    data_files,
    file_pieces,
    memory_piece,
    runs_of,
    second_name,
)
from dist_gnn.tables.schema import plain
from dist_gnn.tables.spelling import BadValue

Source = Any
"""A path, glob or URI; a pandas DataFrame; or an Arrow table."""


@dataclass(frozen=True)
class Chunk:
    """Some rows of a table, and where they came from."""

    columns: dict[str, pa.Array]
    file: str
    first_row: int
    table: "Table"

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def describe(self, row: int) -> str:
        values = [(name, self.columns[name][row].as_py()) for name in self.table.identity]
        keys = ", ".join(f"{name} {shown(value)}" for name, value in values if value is not None)
        return f"{self.file}, row {self.first_row + row + 1}" + (f" ({keys})" if keys else "")

    @contextmanager
    def column(self, name: str) -> Iterator[pa.Array]:
        """A column to convert; a bad value in it is reported with its place."""
        try:
            yield self.columns[name]
        except BadValue as bad:
            flags = f" Or add {bad.flags.format(name)}" if bad.flags and self.table.takes_flags else ""
            raise UserError(f"{self.describe(bad.row)}: column {name!r} {bad.problem}{flags}") from None

    def slices(self, rows: int) -> Iterator["Chunk"]:
        for start in range(0, len(self), rows):
            columns = {name: column[start : start + rows] for name, column in self.columns.items()}
            yield Chunk(columns, self.file, self.first_row + start, self.table)


def stamp_of(source: Source) -> str:
    """A text that changes whenever the table may have changed. A table in memory always gets a new stamp."""
    if not isinstance(source, str | PathLike):
        return uuid.uuid4().hex
    infos = {str(file): file.info() for file in data_files(str(source)).values()}
    return repr([(name, info.size, info.mtime_ns) for name, info in infos.items()])


def _present(piece: Piece) -> set[str]:
    return set(map(plain, [*piece.columns, *piece.computed, ROW_NUMBER]))


class Table:
    """A user's table, read in chunks. Column names match in any letter case or spacing, and in any order.

    `required` maps the columns that identify a row to the flag that renames each, if there is one.
    `header` names the columns of text files that have no header.
    """

    def __init__(
        self, source: Source, what: str, required: dict[str, str], header: Sequence[str] | None = None
    ) -> None:
        required = {column_name(name): flag for name, flag in required.items()}
        self.takes_flags = any(required.values())
        if isinstance(source, str | PathLike):
            self.name = without_secrets(str(source))
            self._pieces = list(file_pieces(str(source), [*required], header))
        else:
            self._pieces = [source if isinstance(source, Piece) else memory_piece(source, what)]
            self.name = self._pieces[0].name
        if not self._pieces:
            raise UserError(f"{self.name} is empty. It needs a header with {listed(required)}, and rows.")
        self._earlier_rows = 0
        self._by_plain = {ROW_NUMBER: ROW_NUMBER}
        self._types: dict[str, set[pa.DataType | None]] = {ROW_NUMBER: {pa.int64()}}
        for piece in self._pieces:
            self._add_columns(piece)
        self.columns = [name for name in self._by_plain.values() if name not in (ROW_NUMBER, SAVED_INDEX)]
        self.identity = [self.require(name, flag) for name, flag in required.items()]
        self._require_in_every_file(self.identity)

    def _add_columns(self, piece: Piece) -> None:
        counts = Counter(map(plain, piece.columns))
        if twice := [name for name, count in counts.items() if count > 1 and name != SAVED_INDEX]:
            raise UserError(f"{piece.name} has more than one column called {listed(twice)}. Rename them.")
        types = dict(zip(piece.columns, piece.types or [None] * len(piece.columns), strict=True))
        types |= {name: None for name in piece.computed if plain(name) not in counts}
        for name, its_type in types.items():
            self._types.setdefault(self._by_plain.setdefault(plain(name), name), set()).add(its_type)

    @property
    def given_header(self) -> tuple[str, ...]:
        """The columns of its files that have no header, if there are any."""
        return next((tuple(piece.columns) for piece in self._pieces if not piece.has_header), ())

    @property
    def stores_row_numbers(self) -> bool:
        """Whether it has a column called `@row`, which then takes the place of the rows' own numbers."""
        return any(ROW_NUMBER in piece.columns for piece in self._pieces)

    def types(self, column: str) -> set[pa.DataType]:
        """The column's types in those files that have types."""
        return {each for each in self._types[column] if each is not None and not pa.types.is_null(each)}

    def is_untyped(self, column: str) -> bool:
        """Whether some file has no type for the column, as in CSV."""
        return None in self._types[column]

    def find(self, name: str) -> str | None:
        return self._by_plain.get(plain(column_name(name)))

    def require(self, name: str, flag: str = "") -> str:
        if (found := self.find(name)) is not None:
            return found
        if twin := next((each for each in self.columns if plain(second_name(each)) == plain(name)), None):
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
        return all(plain(column) in _present(piece) for piece in self._pieces)

    def _require_in_every_file(self, columns: Sequence[str]) -> None:
        for piece in self._pieces:
            present = _present(piece)
            if missing := [name for name in columns if plain(name) not in present]:
                remedy = "Give all files the same columns."
                if piece.types is None:
                    remedy += " Each needs its own header"
                    remedy += (
                        ", unless --node-header or --edge-header gives one." if self.takes_flags else "."
                    )
                raise UserError(f"{piece.name} lacks {listed(missing)}, which another file has. {remedy}")

    @property
    def rows(self) -> int:
        """The number of rows. For text files, a high estimate."""
        return sum(piece.rows for piece in self._pieces)

    def portions(self, columns: Sequence[str], rows: int) -> list["Table"]:
        """Divides the table into tasks of about `rows` rows. A text file or a row group stays whole."""
        self._require_in_every_file(columns)
        pieces = [each for piece in self._pieces for each in piece.divided(rows)]
        if ROW_NUMBER in columns and any(piece.types is None for piece in pieces):
            rows = self.rows  # text must be read to be counted
        portions = []
        earlier_rows = 0
        for places in runs_of([piece.rows for piece in pieces], rows):
            portion = copy(self)
            portion._pieces = pieces[places.start : places.stop]
            portion._earlier_rows = earlier_rows
            earlier_rows += portion.rows
            portions.append(portion)
        return portions

    def chunks(self, columns: Sequence[str]) -> Iterator[Chunk]:
        wanted = list(dict.fromkeys([*self.identity, *columns]))
        earlier_rows = self._earlier_rows
        self._require_in_every_file(wanted)
        for piece in self._pieces:
            places = {plain(name): place for place, name in reversed(list(enumerate(piece.columns)))}
            computed = {plain(name): values for name, values in piece.computed.items()}
            stored = [name for name in wanted if plain(name) in places]
            row = piece.first_row
            for arrays in piece.read([places[plain(name)] for name in stored] or [0]):
                count = len(arrays[0])
                found = dict(zip(stored, arrays, strict=False))
                for name in wanted:
                    if name == ROW_NUMBER and name not in found:
                        found[name] = pa.array(np.arange(count) + earlier_rows)
                    elif name not in found:
                        found[name] = computed[plain(name)](row, count)
                if count:
                    yield Chunk(found, piece.name, row, self)
                row += count
                earlier_rows += count
