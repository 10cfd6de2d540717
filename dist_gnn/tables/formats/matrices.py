"""Matrices of numbers that are read some rows at a time: `.npy` and `.npz` files, bare CSV, and arrays."""

import math
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np
from numpy.lib import format as npy

from dist_gnn.errors import Missing, UserError, listed
from dist_gnn.files import Location
from dist_gnn.files.scratch import Scratch
from dist_gnn.tables.formats.pieces import BATCH_BYTES

_MOST_STREAMS = 4  # a matrix that is stored column by column is unpacked if it has more columns than this


class Matrix(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def rows(self) -> int: ...

    @property
    def width(self) -> int: ...

    def batches(self, rows: range, size: int) -> Iterator[np.ndarray]:
        """These rows, `size` at a time. Each batch has two dimensions."""


def batch_rows(width: int) -> int:
    """How many rows of this many numbers to read at once."""
    return max(1, BATCH_BYTES // (8 * max(1, width)))


def all_batches(matrix: Matrix) -> Iterator[np.ndarray]:
    return matrix.batches(range(matrix.rows), batch_rows(matrix.width))


def _steps(rows: range, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, rows.stop)) for start in rows[::size])


def _check_array(name: str, dtype: np.dtype, shape: tuple[int, ...]) -> None:
    if dtype.kind not in "biuf":
        raise UserError(f"{name} holds values of type {dtype}. Save a matrix of numbers, such as float32.")
    if len(shape) not in (1, 2) or 0 in shape[1:]:
        raise UserError(f"{name} has the shape {shape}. Give a matrix, with some numbers in each row.")


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, ValueError, OverflowError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"Cannot read {name}: {error}. Save or download it again.") from error


def _require(file: Location) -> None:
    if not file.info().is_file:
        raise Missing(f"{file} does not exist. Check the path.")


@dataclass(frozen=True)
class ArrayMatrix:
    """A NumPy array, which may be memory-mapped."""

    name: str
    values: np.ndarray

    def __post_init__(self) -> None:
        _check_array(self.name, self.values.dtype, self.values.shape)

    @property
    def rows(self) -> int:
        return len(self.values)

    @property
    def width(self) -> int:
        return math.prod(self.values.shape[1:])

    def batches(self, rows: range, size: int) -> Iterator[np.ndarray]:
        return (self.values[step].reshape(-1, self.width) for step in _steps(rows, size))


def archive_members(file: Location) -> list[str]:
    """The names of the arrays in a `.npz` file."""
    _require(file)
    with _reading(str(file)), file.open() as raw:
        return [name.removesuffix(".npy") for name in zipfile.ZipFile(raw).namelist()]


@contextmanager
def _opened(file: Location, member: str | None) -> Iterator[IO[bytes]]:
    with file.open() as raw:
        if member is None:
            yield raw
        else:
            with zipfile.ZipFile(raw) as archive, archive.open(f"{member}.npy") as stream:
                yield stream


@dataclass(frozen=True)
class NpyMatrix:
    """A `.npy` file, or one `member` of a `.npz` file. Arrays of objects are refused, and never unpickled."""

    name: str
    file: Location
    member: str | None
    rows: int
    width: int
    dtype: np.dtype
    is_by_column: bool  # whether each column's values lie together
    offset: int  # the size of the header

    @classmethod
    def open(cls, file: Location, member: str | None = None) -> "NpyMatrix":
        """Reads only the header."""
        _require(file)
        if member is not None and member not in (members := archive_members(file)):
            raise UserError(f"{file} has no array {member!r}; it has {listed(members)}. Download it again.")
        name = str(file) if member is None else f"{member} of {file}"
        with _reading(name), _opened(file, member) as stream:
            is_first_version = npy.read_magic(stream) == (1, 0)
            read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
            shape, is_by_column, dtype = read_header(stream)
            offset = stream.tell()
        _check_array(name, dtype, shape)
        if member is None and file.info().size < offset + math.prod(shape) * dtype.itemsize:
            raise UserError(f"{file} is too short for its shape, {shape}. Save or copy it again.")
        return cls(name, file, member, shape[0], math.prod(shape[1:]), dtype, is_by_column, offset)

    def transposed(self) -> "NpyMatrix":
        return replace(self, rows=self.width, width=self.rows, is_by_column=not self.is_by_column)

    def batches(self, rows: range, size: int) -> Iterator[np.ndarray]:
        with _reading(self.name):
            if self.member is None and self.file.is_local:
                yield from self._mapped(Path(self.file.opened[1]), rows, size)
            elif self.is_by_column and self.width > _MOST_STREAMS:
                with Scratch().temporary() as staging:
                    with _opened(self.file, self.member) as stream, (staging / "matrix").open("wb") as copy:
                        shutil.copyfileobj(stream, copy, BATCH_BYTES)
                    yield from self._mapped(staging / "matrix", rows, size)
            else:
                yield from self._streamed(rows, size)

    def _mapped(self, path: Path, rows: range, size: int) -> Iterator[np.ndarray]:
        order: Any = "F" if self.is_by_column else "C"
        for step in _steps(rows, size):
            # Each batch has a new mapping, so that the pages of earlier batches leave the process.
            yield np.memmap(path, self.dtype, "r", self.offset, (self.rows, self.width), order)[step]

    def _streamed(self, rows: range, size: int) -> Iterator[np.ndarray]:
        """Reads forwards only, with one stream for all columns or one for each."""
        count, width = (self.width, 1) if self.is_by_column else (1, self.width)
        row_bytes = width * self.dtype.itemsize
        with ExitStack() as stack:
            streams = [stack.enter_context(_opened(self.file, self.member)) for _ in range(count)]
            for column, stream in enumerate(streams):
                stream.seek(self.offset + (column * self.rows + rows.start) * row_bytes)
            for step in _steps(rows, size):
                length = step.stop - step.start
                buffers = (stream.read(length * row_bytes) for stream in streams)
                yield np.hstack([np.frombuffer(data, self.dtype).reshape(length, width) for data in buffers])


def csv_batches(file: Location, dtype: type, size: int) -> Iterator[np.ndarray]:
    """The rows of a gzipped CSV file without a header, `size` at a time. An empty cell is NaN."""
    import pandas as pd

    _require(file)
    with _reading(str(file)), file.open() as raw:
        options = {"header": None, "compression": "gzip", "skip_blank_lines": False}
        try:
            frames = pd.read_csv(raw, dtype=dtype, chunksize=size, **options)
        except pd.errors.EmptyDataError:
            return
        with frames:
            yield from (frame.to_numpy() for frame in frames)


@dataclass(frozen=True)
class CsvMatrix:
    """A gzipped CSV file of numbers without a header. Its number of rows is checked as it is read."""

    file: Location
    dtype: type
    rows: int
    width: int

    @classmethod
    def open(cls, file: Location, dtype: type, rows: int) -> "CsvMatrix":
        first = next(csv_batches(file, dtype, 1), None)
        return cls(file, dtype, rows, 0 if first is None else first.shape[1])

    @property
    def name(self) -> str:
        return str(self.file)

    def batches(self, rows: range, size: int) -> Iterator[np.ndarray]:
        assert rows == range(self.rows), "a compressed file is read from its start to its end"
        count = 0
        for batch in csv_batches(self.file, self.dtype, size):
            count += len(batch)
            if count == self.rows or (count < self.rows and len(batch) == size):
                yield batch
        if count != self.rows:
            raise UserError(f"{self.file} has {count:,} rows instead of {self.rows:,}. Download it again.")
