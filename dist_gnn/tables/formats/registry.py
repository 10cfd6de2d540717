"""The formats that a path can lead to, and opening a path as the pieces of a table."""

from collections.abc import Iterator
from functools import partial
from importlib import import_module
from urllib.parse import unquote

import pyarrow as pa

from dist_gnn.errors import UserError, without_secrets
from dist_gnn.files import Location
from dist_gnn.tables.formats import delimited
from dist_gnn.tables.formats.lakes import Lake
from dist_gnn.tables.formats.paths import files_at
from dist_gnn.tables.formats.pieces import Expected, FileFormat, Piece

# Modules of this package. The first that fits a file reads it, and any other file is read as delimited text.
FILE_FORMATS = ("json_lines", "parquet", "delimited")
# Modules for tables that are folders with a log of their own.
LAKE_FORMATS = ("delta", "iceberg")

_file_formats: list[FileFormat] = [import_module(f"{__package__}.{name}").FORMAT for name in FILE_FORMATS]
_lake_finders = [import_module(f"{__package__}.{name}").find_lake for name in LAKE_FORMATS]

_MAGIC_BYTES = 16


def has_table_suffix(name: str) -> bool:
    """Whether a file's name ends in the suffix of a format, with or without a compression's after it."""
    name = name.lower()
    if name.endswith((".gz", ".bz2", ".zst", ".zip")):
        name = name.rpartition(".")[0]
    return any(name.endswith(file_format.suffixes) for file_format in _file_formats)


def lake_at(source: str) -> Lake | None:
    """The Delta Lake or Iceberg table at this path, or None."""
    path = Location(source)
    for find_lake in _lake_finders:
        if lake := find_lake(path):
            return lake
    return None


def data_files(source: str) -> dict[str, Location]:
    """The files of the table at this path or glob, by relative name. A lake's folder counts as one file."""
    return {"": Location(source)} if lake_at(source) else files_at(source)


def _format_of(file: Location) -> FileFormat:
    with file.open() as handle:
        start = handle.read(_MAGIC_BYTES)
    for file_format in _file_formats:
        if file_format.fits(file.name, start):
            return file_format
    return delimited.FORMAT


def _repeated(text: str, _first_row: int, length: int) -> pa.Array:
    return pa.repeat(pa.scalar(None if text == "__HIVE_DEFAULT_PARTITION__" else text, pa.string()), length)


def file_pieces(source: str, expected: Expected) -> Iterator[Piece]:
    """A piece for each file at this path or glob that has any columns."""
    if lake := lake_at(source):
        yield lake.piece(without_secrets(source), expected.keys)
        return
    for relative_path, file in files_at(source).items():
        try:
            piece = _format_of(file).open(file, expected)
        except pa.ArrowException as error:
            raise UserError(f"{file} is damaged: {error}. Export it again.") from error
        if piece is None or not piece.columns:
            continue
        # Hive keeps some columns in folder names: `split=train/part-0.parquet`.
        for folder in relative_path.split("/")[:-1]:
            name, is_pair, value = folder.partition("=")
            if is_pair:
                piece.computed[unquote(name)] = partial(_repeated, unquote(value))
        yield piece
