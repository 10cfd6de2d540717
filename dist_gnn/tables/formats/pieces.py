"""The pieces of a table: its files, or one object in memory."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import lru_cache, partial
from itertools import chain
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dist_gnn.errors import Missing, UserError, without_secrets
from dist_gnn.files import Location
from dist_gnn.tables.formats.delimited import first_lines, is_quoted, read_cells
from dist_gnn.tables.formats.header import find_layout
from dist_gnn.tables.formats.json_lines import is_json_lines, json_schema, read_json
from dist_gnn.tables.formats.lakes import Lake, lake_at
from dist_gnn.tables.schema.definition import plain

# Columns that are used only when asked for.
ROW_NUMBER = "@row"
SAVED_INDEX = "@index"
_UNNAMED = re.compile(r"|unnamed:_\d+|__index_level_\d+__")
_BATCH_VALUES = 4 << 20
_BATCH_BYTES = 32 << 20
_PLAIN_LINE_BYTES = 8  # a low guess, from which a text file's rows are estimated
_COMPRESSED_LINE_BYTES = 3
_TABLE_LOGS = {
    "Delta Lake": re.compile(r"(^|/)_delta_log/"),
    "Hudi": re.compile(r"(^|/)\.hoodie/"),
    "Iceberg": re.compile(r"(^|/)metadata/[^/]*\.metadata\.json(\.gz)?$"),
}

Computed = Callable[[int, int], pa.Array]
"""A column's values, from the number of the first row and a length."""

Reader = Callable[[list[int]], Iterator[list[pa.Array]]]
"""Gives batches of the columns at these places."""


@lru_cache(1024)
def column_name(name: str) -> str:
    return SAVED_INDEX if _UNNAMED.fullmatch(plain(name)) else name


@dataclass(frozen=True)
class Piece:
    name: str
    columns: list[str]
    types: list[pa.DataType] | None  # None for a text file
    read: Reader
    rows: int  # for a text file, a high estimate
    computed: dict[str, Computed] = field(default_factory=dict)  # columns that the piece does not store
    has_header: bool = True
    divide: Callable[[int], Iterable[tuple[Reader, int]]] | None = None  # into runs of about so many rows
    first_row: int = 0  # in its file

    def divided(self, rows: int) -> Iterator["Piece"]:
        if self.divide is None or self.rows <= rows:
            yield replace(self, divide=None)
            return
        first_row = 0
        for read, count in self.divide(rows):
            yield replace(self, read=read, rows=count, divide=None, first_row=first_row)
            first_row += count


@dataclass(frozen=True)
class Copy:
    """A table of a database or a lake, as it was copied to files."""

    pieces: list[Piece]


def runs_of(sizes: Sequence[int], most: int) -> Iterator[range]:
    """Groups consecutive places into runs of at most `most` in size. A larger item is a run alone."""
    start = 0
    total = 0
    for place, size in enumerate(sizes):
        if total + size > most and place > start:
            yield range(start, place)
            start = place
            total = 0
        total += size
    yield range(start, len(sizes))


def _glob_matches(name: str, pattern: list[str]) -> bool:
    """Whether the pattern matches the file, or a folder above it."""
    if not pattern or not name:
        return not pattern
    head, _, rest = name.partition("/")
    if pattern[0] == "**":
        return _glob_matches(name, pattern[1:]) or _glob_matches(rest, pattern)
    return fnmatchcase(head, pattern[0]) and _glob_matches(rest, pattern[1:])


def _refuse_table_formats(source: str, folder: Location, names: Iterable[str]) -> None:
    """Refuses Delta Lake, Hudi and Iceberg tables, whose Parquet files also keep removed rows.

    `folder` may be one partition of such a table, so the folders above it are checked too.
    """
    folders = [folder]
    while "=" in folders[-1].name or folders[-1].name == "data":
        folders.append(folders[-1].parent)
    log_files = (
        f"{log}/{name}"
        for log in ("_delta_log", ".hoodie", "metadata")
        for root in folders[-2:]
        if (root / log).is_folder()
        for name in (root / log).files()
    )
    for name in chain(names, log_files):
        for kind, pattern in _TABLE_LOGS.items():
            if pattern.search(name):
                remedy = (
                    "Export its current rows as plain Parquet"
                    if kind == "Hudi"
                    else "Give the table's own folder"
                )
                raise UserError(
                    f"{source} is in a {kind} table ({name}), whose files also keep removed rows. {remedy}."
                )


def data_files(source: str) -> dict[str, Location]:
    """The data files at a path, by relative name. Names that begin with _ or a dot are skipped."""
    root = Location(source)
    pattern = []
    if lake_at(source):
        return {"": root}
    if root.exists() and not root.is_folder():
        if root.name.endswith(".parquet"):
            _refuse_table_formats(source, root.parent, ())
        return {"": root}
    if not root.exists():
        path, mark, query = (root.uri, "", "") if root.is_local else root.uri.partition("?")
        steps = path.split("/")
        first_glob = next((i for i, step in enumerate(steps) if re.search(r"[*?\[]", step)), None)
        if first_glob is None:
            raise Missing(f"{source} does not exist. Check the path.")
        root = Location("/".join(steps[:first_glob]) + "/" + mark + query)
        pattern = steps[first_glob:]
    present = root.files()
    files = {
        name: root / name
        for name, info in present.items()
        if info.size and _glob_matches(name, pattern) and not re.search(r"(^|/)[_.]", name)
    }
    top_folders = {name.partition("/")[0] for name in files}
    _refuse_table_formats(source, root, (name for name in present if name.partition("/")[0] in top_folders))
    if not files:
        raise Missing(f"There are no data files at {source}. Check the path.")
    return files


def _range_values(start: int, step: int, first_row: int, length: int) -> pa.Array:
    return pa.array(start + step * np.arange(first_row, first_row + length))


def _range_index(schema: pa.Schema) -> dict[str, Computed]:
    """The index that pandas saved as a range in the metadata, such as 0, 1, 2, …, as a computed column."""
    indices = (schema.pandas_metadata or {}).get("index_columns", [])
    return {
        column_name(str(index["name"] or "")): partial(_range_values, index["start"], index["step"])
        for index in indices
        if isinstance(index, dict)
    }


def _batch_rows(parquet: pq.ParquetFile, groups: range, columns: list[str]) -> int:
    """How many rows to read at once. The metadata hides a dictionary's size, so we also measure some rows."""
    rows = 1 << 20
    for group in map(parquet.metadata.row_group, groups):
        values = sum(group.column(i).num_values for i in range(group.num_columns))
        share = min(_BATCH_VALUES / max(1, values), 2 * _BATCH_BYTES / max(1, group.total_byte_size))
        if group.num_rows:
            rows = min(rows, int(share * group.num_rows))
    first = next(parquet.iter_batches(256, groups, columns))
    return max(256, min(rows, _BATCH_BYTES * len(first) // max(1, first.nbytes)))


@contextmanager
def _opened_parquet(file: Location) -> Iterator[pq.ParquetFile]:
    try:
        with file.open() as handle:
            # In nanoseconds, Spark's dates after 2262 would wrap around.
            yield pq.ParquetFile(
                handle, buffer_size=1 << 20, pre_buffer=False, coerce_int96_timestamp_unit="us"
            )
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"{file} is a damaged Parquet file: {error}. Export it again.") from error


def _read_groups(file: Location, groups: range, places: list[int]) -> Iterator[list[pa.Array]]:
    with _opened_parquet(file) as parquet:
        names = parquet.schema_arrow.names
        wanted = [names[place] for place in places]
        if any(parquet.metadata.row_group(group).num_rows for group in groups):
            for batch in parquet.iter_batches(_batch_rows(parquet, groups, wanted), groups, wanted):
                yield [batch[name] for name in wanted]


def parquet_piece(file: Location) -> Piece:
    with _opened_parquet(file) as parquet:
        schema = parquet.schema_arrow
        sizes = [parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups)]

    def divide(rows: int) -> Iterator[tuple[Reader, int]]:
        for groups in runs_of(sizes, rows):
            yield partial(_read_groups, file, groups), sum(sizes[groups.start : groups.stop])

    names = list(map(column_name, schema.names))
    read = partial(_read_groups, file, range(len(sizes)))
    return Piece(str(file), names, schema.types, read, sum(sizes), _range_index(schema), divide=divide)


def second_name(name: str) -> str:
    """The name of the second of two columns with one name, as in pandas. An edge's ends may share a name."""
    return f"{name}.1"


def _text_piece(file: Location, required: Sequence[str], header: Sequence[str] | None) -> Piece | None:
    second_names = [name for name in required if name in map(second_name, required)]
    named = [name for name in required if name not in (ROW_NUMBER, SAVED_INDEX, *second_names)]
    if (layout := find_layout(first_lines(file), str(file), named, header)) is None:
        return None
    layout = replace(layout, is_quoted=is_quoted(file, layout))
    names = list(map(column_name, layout.names))
    for place, name in enumerate(names):
        if name in names[:place] and plain(second_name(name)) in map(plain, second_names):
            names[place] = second_name(name)
    ids = [place for place, name in enumerate(names) if plain(name) in map(plain, required)]

    def read(places: list[int]) -> Iterator[list[pa.Array]]:
        for columns in read_cells(file, layout, ids):
            yield [columns[place] for place in places]

    is_compressed = file.name.endswith((".gz", ".bz2", ".zst", ".zip"))
    rows = file.info().size // (_COMPRESSED_LINE_BYTES if is_compressed else _PLAIN_LINE_BYTES)
    return Piece(str(file), names, None, read, rows, has_header=layout.has_header)


def _constant(text: str, _first_row: int, length: int) -> pa.Array:
    return pa.repeat(pa.scalar(None if text == "__HIVE_DEFAULT_PARTITION__" else text, pa.string()), length)


def _read_lake(lake: Lake, places: list[int]) -> Iterator[list[pa.Array]]:
    return ([rows.column(place) for place in places] for rows in lake.batches())


def _lake_piece(lake: Lake, name: str, required: Sequence[str]) -> Piece:
    """For a table that was not copied first, as a schema's tables are."""
    batches = lake.batches()
    schema = next(batches).schema
    if not lake.is_delta:
        names = list(map(column_name, schema.names))
        return Piece(name, names, schema.types, partial(_read_lake, lake), sum(map(len, batches)))
    if ROW_NUMBER in required and ROW_NUMBER not in schema.names:
        raise UserError(
            f"{name} is a Delta table, whose rows have no order to count. Give it a column of ids."
        )
    return memory_piece(pa.Table.from_batches(batches, schema), name)  # so that each pass has the same order


def file_pieces(source: str, required: Sequence[str], header: Sequence[str] | None) -> Iterator[Piece]:
    if lake := lake_at(source):
        yield _lake_piece(lake, without_secrets(source), required)
        return
    for relative_path, file in data_files(source).items():
        with file.open() as handle:
            is_parquet = handle.read(4) == b"PAR1" or file.name.endswith(".parquet")
        if is_json_lines(file):
            schema, rows = json_schema(file)
            piece: Piece | None = Piece(
                str(file), schema.names, schema.types, partial(read_json, file, schema), rows
            )
        else:
            piece = parquet_piece(file) if is_parquet else _text_piece(file, required, header)
        if piece is None or not piece.columns:
            continue
        # Hive keeps some columns in folder names: `split=train/part-0.parquet`.
        for folder in relative_path.split("/")[:-1]:
            name, is_pair, value = folder.partition("=")
            if is_pair:
                piece.computed[unquote(name)] = partial(_constant, unquote(value))
        yield piece


@dataclass(frozen=True)
class _Slice:
    table: pa.Table

    def __call__(self, places: list[int]) -> Iterator[list[pa.Array]]:
        rows = max(256, _BATCH_BYTES * len(self.table) // max(1, self.table.nbytes))
        for batch in self.table.select(places).to_batches(rows):
            yield batch.columns

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles only the slice's rows. By default, Arrow would send the whole table to a worker."""
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, self.table.schema) as stream:
            stream.write_table(self.table)
        return _unpickle_slice, (sink.getvalue(),)


def _unpickle_slice(stream: pa.Buffer) -> _Slice:
    return _Slice(pa.ipc.open_stream(stream).read_all())


def memory_piece(source: Any, name: str) -> Piece:
    if isinstance(source, list) and not (source and isinstance(source[0], Mapping)):
        raise UserError(f"Cannot read {name}: a list needs at least one row, as a dict by column name.")
    try:
        if isinstance(source, list):  # of rows
            source = pa.Table.from_struct_array(pa.array(source))
        table = pa.Table.from_pandas(source) if hasattr(source, "iloc") else pa.table(source)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise UserError(f"Cannot read {name}: {error}. Give each column values of one type.") from error

    def divide(rows: int) -> Iterator[tuple[Reader, int]]:
        for start in range(0, len(table), rows):
            yield _Slice(table.slice(start, rows)), min(rows, len(table) - start)

    names = list(map(column_name, table.column_names))
    return Piece(
        name, names, table.schema.types, _Slice(table), len(table), _range_index(table.schema), divide=divide
    )
