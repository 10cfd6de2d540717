"""A user's table, wherever it is: a file, a folder, a glob, a URI or an object in memory."""

import re
import shutil
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from os import PathLike
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from dist_gnn.columns import plain
from dist_gnn.errors import UserError, listed
from dist_gnn.files import Location, reporting
from dist_gnn.tables.spelling import BadValue

Source = Any
"""A path, glob or URI; a pandas DataFrame; or an Arrow table."""

_SAVED_INDEX = re.compile(r"|unnamed:_\d+|__index_level_\d+__")
_BATCH_VALUES = 4 << 20


@dataclass(frozen=True)
class Chunk:
    """Some rows of a table, and where they came from."""

    columns: dict[str, pa.Array]
    file: str
    first_row: int
    identity: Sequence[str]  # the columns that tell a user which row is meant

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def describe(self, row: int) -> str:
        values = [(name, self.columns[name][row].as_py()) for name in self.identity if name in self.columns]
        keys = ", ".join(f"{name} {value!r}" for name, value in values if value is not None)
        return f"{self.file}, row {self.first_row + row + 1}" + (f" ({keys})" if keys else "")

    @contextmanager
    def column(self, name: str) -> Iterator[pa.Array]:
        """A column to convert; a bad value in it is reported with its place."""
        try:
            yield self.columns[name]
        except BadValue as bad:
            raise UserError(f"{self.describe(bad.row)}: column {name!r} {bad.problem}") from None


@dataclass(frozen=True)
class _Piece:
    name: str
    columns: list[str]
    read: Callable[[list[int]], Iterator[list[pa.Array]]]  # batches of the columns at these places
    is_text: bool = False


def _glob_matches(name: str, pattern: list[str]) -> bool:
    """Whether the pattern matches the file, or a folder above it."""
    if not pattern or not name:
        return not pattern
    head, _, rest = name.partition("/")
    if pattern[0] == "**":
        return _glob_matches(name, pattern[1:]) or _glob_matches(rest, pattern)
    return fnmatchcase(head, pattern[0]) and _glob_matches(rest, pattern[1:])


def data_files(source: str) -> dict[str, Location]:
    """The data files at a path, by their name below it. Spark's marker files begin with _ or a dot."""
    root, pattern = Location(source), []
    if root.exists() and not root.is_folder():
        return {"": root}
    if not root.exists():
        path, mark, query = (root.uri, "", "") if root.is_local else root.uri.partition("?")
        steps = path.split("/")
        wild = next((i for i, step in enumerate(steps) if re.search(r"[*?\[]", step)), None)
        if wild is None:
            raise UserError(f"{source} does not exist. Check the path.")
        root, pattern = Location("/".join(steps[:wild]) + "/" + mark + query), steps[wild:]
    files = {
        name: root / name
        for name, info in root.files().items()
        if info.size and _glob_matches(name, pattern)
        if not any(step.startswith(("_", ".")) for step in name.split("/"))
    }
    if not files:
        raise UserError(f"There are no data files at {source}. Check the path.")
    return files


def _parquet_piece(file: Location) -> _Piece:
    @contextmanager
    def opened() -> Iterator[pq.ParquetFile]:
        try:
            with file.open() as handle:
                yield pq.ParquetFile(handle, buffer_size=1 << 20, pre_buffer=False)
        except (OSError, pa.ArrowException) as error:
            raise UserError(f"{file} is a damaged Parquet file: {error}. Export it again.") from error

    with opened() as parquet:
        names = parquet.schema_arrow.names

    def read(places: list[int]) -> Iterator[list[pa.Array]]:
        wanted = [names[place] for place in places]
        with opened() as parquet:
            if parquet.metadata.num_rows == 0:
                return
            group = parquet.metadata.row_group(0)
            values = sum(group.column(i).num_values for i in range(group.num_columns))
            rows = max(256, min(1 << 20, _BATCH_VALUES * max(1, group.num_rows) // max(1, values)))
            for batch in parquet.iter_batches(rows, columns=wanted):
                yield [batch[name] for name in wanted]

    return _Piece(str(file), names, read)


def _text_piece(
    file: Location, required: Sequence[str], header: Sequence[str] | None, folder: Path
) -> _Piece:
    from dist_gnn.tables.delimited import find_layout, read_rows

    path = Path(file.uri) if file.is_local else folder / f"{uuid.uuid4().hex}{Path(file.name).suffix}"
    if not file.is_local:
        with file.open() as remote, reporting("download", file), path.open("wb") as local:
            shutil.copyfileobj(remote, local, 8 << 20)
    layout = find_layout(path, str(file), required, header)

    def read(places: list[int]) -> Iterator[list[pa.Array]]:
        for columns in read_rows(path, str(file), layout, folder) if layout else ():
            yield [columns[place] for place in places]

    return _Piece(str(file), layout.names if layout else [], read, is_text=True)


def _memory_piece(source: Any, name: str) -> _Piece:
    try:
        table = pa.Table.from_pandas(source) if hasattr(source, "iloc") else pa.table(source)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise UserError(f"Cannot read {name}: {error}. Give each column values of one type.") from error

    def read(places: list[int]) -> Iterator[list[pa.Array]]:
        rows = max(256, (32 << 20) * len(table) // max(1, table.nbytes))
        for batch in table.select(places).to_batches(rows):
            yield batch.columns

    return _Piece(name, table.column_names, read)


def _with_folder_columns(piece: _Piece, below: str) -> _Piece:
    """Hive keeps some columns in folder names: `split=train/part-0.parquet`."""
    pairs = [step.split("=", 1) for step in below.split("/")[:-1] if "=" in step]
    extra = {unquote(name): unquote(value) for name, value in pairs if unquote(name) not in piece.columns}
    values = [
        pa.scalar(None if v == "__HIVE_DEFAULT_PARTITION__" else v, pa.string()) for v in extra.values()
    ]
    own = len(piece.columns)

    def read(places: list[int]) -> Iterator[list[pa.Array]]:
        for columns in piece.read([place for place in places if place < own] or [0]):
            stored = iter(columns)
            yield [next(stored) if p < own else pa.repeat(values[p - own], len(columns[0])) for p in places]

    return _Piece(piece.name, [*piece.columns, *extra], read, piece.is_text) if extra else piece


class Table:
    """Columns are found whatever their letter case or spacing, and in any order in each file.

    `required` maps the columns that identify a row to the flag that renames each. `folder` takes
    downloads; tables in memory need none.
    """

    def __init__(
        self,
        source: Source,
        what: str,
        required: dict[str, str],
        folder: Path,
        header: Sequence[str] | None = None,
    ) -> None:
        self._pieces = []
        self._untyped: set[str] = set()
        if isinstance(source, str | PathLike):
            self.name = str(source)
            for below, file in data_files(str(source)).items():
                with file.open() as handle:
                    is_parquet = handle.read(4) == b"PAR1" or file.name.endswith(".parquet")
                piece = _parquet_piece(file) if is_parquet else _text_piece(file, [*required], header, folder)
                if piece.columns:
                    self._pieces.append(_with_folder_columns(piece, below))
                    self._untyped |= set(
                        self._pieces[-1].columns[0 if piece.is_text else len(piece.columns) :]
                    )
        else:
            self.name = f"the {what} table"
            self._pieces.append(_memory_piece(source, self.name))
        if not self._pieces:
            raise UserError(f"{self.name} is empty. It needs a header with {listed(required)}, and rows.")
        self.columns = [name for name in self._pieces[0].columns if not _SAVED_INDEX.fullmatch(plain(name))]
        self._by_plain = {plain(name): name for name in self.columns}
        self.identity = [self.require(name, flag) for name, flag in required.items()]
        if twice := [name for name, count in Counter(map(plain, self.columns)).items() if count > 1]:
            raise UserError(f"{self.name} has more than one column called {listed(twice)}. Rename them.")

    def is_untyped(self, column: str) -> bool:
        """Whether the column comes as text whatever it holds."""
        return column in self._untyped

    def find(self, name: str) -> str | None:
        return self._by_plain.get(plain(name))

    def require(self, name: str, flag: str = "") -> str:
        if (found := self.find(name)) is not None:
            return found
        remedy = f"Name the right one with {flag}." if flag else "Add it."
        if self._pieces[0].is_text and flag:
            remedy += " If the file has no header, give one with --node-header or --edge-header."
        raise UserError(f"{self.name} has no column {name!r}; it has {listed(self.columns, 12)}. {remedy}")

    def chunks(self, columns: Sequence[str]) -> Iterator[Chunk]:
        wanted = list(dict.fromkeys([*self.identity, *columns]))
        for piece in self._pieces:
            places = {plain(name): place for place, name in enumerate(piece.columns)}
            if missing := [name for name in wanted if plain(name) not in places]:
                raise UserError(f"{piece.name} lacks {listed(missing)}. Give all files the same columns.")
            row = 0
            for arrays in piece.read([places[plain(name)] for name in wanted]):
                if len(arrays[0]):
                    yield Chunk(dict(zip(wanted, arrays, strict=True)), piece.name, row, self.identity)
                row += len(arrays[0])
