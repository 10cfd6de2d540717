"""What every format gives the reader: a `Piece`, which is one file of a table, or a table in memory."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dist_gnn.files import Location
from dist_gnn.tables.schema.definition import plain

# Columns that are used only when asked for.
ROW_NUMBER = "@row"
SAVED_INDEX = "@index"
_UNNAMED = re.compile(r"|unnamed:_\d+|__index_level_\d+__")
BATCH_BYTES = 32 << 20  # about how much a reader yields at once

Computed = Callable[[int, int], pa.Array]
"""A column's values, from the number of the first row and a length."""

Reader = Callable[[list[int]], Iterator[list[pa.Array]]]
"""From the positions of some columns to batches of those columns."""


@lru_cache(1024)
def column_name(name: str) -> str:
    """A column's name, or `@index` for the nameless index that pandas saves."""
    return SAVED_INDEX if _UNNAMED.fullmatch(plain(name)) else name


@dataclass(frozen=True)
class Piece:
    """One file of a table, or a table in memory: its columns, and a function that reads them."""

    name: str  # for messages
    columns: list[str]
    types: list[pa.DataType] | None  # None for a text file
    read: Reader
    rows: int  # for a text file, a high estimate
    computed: dict[str, Computed] = field(default_factory=dict)  # columns that the piece does not store
    has_header: bool = True
    divide: Callable[[int], Iterable[tuple[Reader, int]]] | None = None  # into about so many rows each
    first_row: int = 0  # in its file
    omits_nulls: bool = False  # whether it may lack a column only because all its values are null

    def divided(self, rows: int) -> Iterator["Piece"]:
        """The piece as smaller pieces of about `rows` rows, or whole if its format cannot divide it."""
        if self.divide is None or self.rows <= rows:
            yield replace(self, divide=None)
            return
        first_row = 0
        for read, count in self.divide(rows):
            yield replace(self, read=read, rows=count, divide=None, first_row=first_row)
            first_row += count


class Expected(NamedTuple):
    """What the caller knows of a file's columns. Only a format that must find its header needs this."""

    keys: Sequence[str]  # the columns that identify a row
    header: Sequence[str] | None  # the column names of a file that has no header


@dataclass(frozen=True)
class FileFormat:
    """A kind of file that holds a table. Each module in `registry.FILE_FORMATS` has one, called `FORMAT`."""

    suffixes: tuple[str, ...]  # in lower case, such as ".parquet"
    open: Callable[[Location, Expected], Piece | None]  # None for an empty file
    # From a file's name and first bytes. Without this test, the suffixes decide.
    recognises: Callable[[str, bytes], bool] | None = None

    def fits(self, name: str, start: bytes) -> bool:
        """Whether a file with this name and these first bytes is in this format."""
        return self.recognises(name, start) if self.recognises else name.lower().endswith(self.suffixes)


@dataclass(frozen=True)
class Copy:
    """A table of a database or a lake, as it was copied to files; or a table of an OGB download."""

    pieces: list[Piece] = field(repr=False)
    stamp: str | None = None  # changes whenever the rows may have changed. None if there is no telling


def consecutive_groups(sizes: Sequence[int], most: int) -> Iterator[range]:
    """Groups neighbouring items so that each group's sizes add up to `most` or less.

    A larger item is a group by itself.
    """
    start = 0
    total = 0
    for place, size in enumerate(sizes):
        if total + size > most and place > start:
            yield range(start, place)
            start = place
            total = 0
        total += size
    yield range(start, len(sizes))


def _range_values(start: int, step: int, first_row: int, length: int) -> pa.Array:
    return pa.array(start + step * np.arange(first_row, first_row + length))


def range_index(schema: pa.Schema) -> dict[str, Computed]:
    """The index that pandas saved as a range in the metadata, such as 0, 1, 2, …, as a computed column."""
    indices = (schema.pandas_metadata or {}).get("index_columns", [])
    return {
        column_name(str(index["name"] or "")): partial(_range_values, index["start"], index["step"])
        for index in indices
        if isinstance(index, dict)
    }


def second_name(name: str) -> str:
    """The name of the second of two columns with one name, as in pandas. An edge's ends may share a name."""
    return f"{name}.1"
