"""An Iceberg table without its catalog: which metadata is current, and its rows a file at a time."""

import gzip
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import pyarrow as pa

from dist_gnn.errors import UserError, optional
from dist_gnn.files import Location
from dist_gnn.tables.formats.lakes import Lake, reading_lake
from dist_gnn.tables.formats.pieces import Piece, column_name

_METADATA = re.compile(r"v?(\d+)[^/]*\.metadata\.json(\.gz)?")


def _content(file: Location) -> bytes:
    content = file.read()
    return gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content


def _current_metadata(folder: Location) -> Location:
    """The file with the highest number, unless the folder gives a reason to doubt it.

    A dropped table leaves its files behind, and so does a commit that failed. Only the catalog knows.
    """
    numbers = {name: int(match[1]) for name in folder.files() if (match := _METADATA.fullmatch(name))}
    last, *others = sorted(numbers, key=numbers.__getitem__, reverse=True)

    def doubt(reason: str) -> UserError:
        return UserError(
            f"Cannot tell which metadata in {folder} is current: {reason}. "
            "Give the .metadata.json file that your catalog names as the table's metadata_location."
        )

    hint = ((folder / "version-hint.text").read_if_there() or b"").decode().strip()
    if (hinted := re.match(r"v?(\d+)", hint)) and int(hinted[1]) != numbers[last]:
        raise doubt(f"the last is {last}, but version-hint.text says {hint}")
    newest = other = json.loads(_content(folder / last))
    ancestors = set[str]()
    for name in others:
        # Each file lists its last hundred ancestors or so. So few files are read.
        ancestors.update(entry["metadata-file"].rpartition("/")[2] for entry in other.get("metadata-log", ()))
        if name in ancestors:
            continue
        other = json.loads(_content(folder / name))
        is_tie = numbers[name] == numbers[last]
        is_later = other["last-updated-ms"] >= newest["last-updated-ms"]
        if other.get("table-uuid") != newest.get("table-uuid") and (is_tie or is_later):
            raise doubt(f"{last} and {name} belong to two tables, as when one is dropped and made again")
        if is_tie:
            raise doubt(f"{last} and {name} have one number, as when a commit fails")
    return folder / last


@dataclass(frozen=True)
class _Files:
    """Opens files for pyiceberg, with the keys and the endpoint of the user's URI, which its paths lack."""

    metadata: Location

    def new_input(self, path: str) -> Any:
        file = Location(re.sub(r"^s3[an]:", "s3:", re.sub(r"^file:/+", "/", path)))
        if file.is_local or self.metadata.is_local:
            system, inside = file.opened
        else:
            parts = urlsplit(path)
            system, inside = self.metadata.opened[0], parts.netloc.partition("@")[0] + parts.path
        return _pyiceberg("io.pyarrow").PyArrowFile(path, inside, system)


def _pyiceberg(module: str) -> Any:
    return optional(f"pyiceberg.{module}", "iceberg", "An Iceberg table")


class _Scan:
    """The data files of the snapshot that a file of metadata names."""

    def __init__(self, metadata_file: Location) -> None:
        tables, arrow = _pyiceberg("table"), _pyiceberg("io.pyarrow")
        metadata = tables.metadata.TableMetadataUtil.parse_raw(_content(metadata_file).decode())
        self._files = _Files(metadata_file)
        self._scan = tables.DataScan(metadata, self._files)
        self._reader = arrow.ArrowScan(metadata, self._files, self._scan.projection(), self._scan.row_filter)
        self.schema = arrow.schema_to_pyarrow(self._scan.projection())

    def batches(self) -> Iterator[pa.RecordBatch]:
        """The rows, the oldest first."""
        snapshot = self._scan.snapshot()
        if snapshot is None:
            return
        ages = {
            entry.data_file.file_path: entry.sequence_number or 0
            for manifest in snapshot.manifests(self._files)
            for entry in manifest.fetch_manifest_entry(self._files)
        }
        for task in sorted(self._scan.plan_files(), key=lambda task: ages[task.file.file_path]):
            for rows in self._reader.to_record_batches([task]):  # given all tasks, it would read all ahead
                yield rows.cast(self.schema)

    def count_rows(self) -> int:
        """The number of rows, from the manifests. Only a data file that has deletes is read."""
        rows = 0
        for task in self._scan.plan_files():
            if task.delete_files:
                rows += sum(map(len, self._reader.to_record_batches([task])))
            else:
                rows += task.file.record_count
        return rows


class IcebergTable(Lake):
    """An Iceberg table, whose `location` is its current file of metadata."""

    is_ordered = True

    def reader(self) -> pa.RecordBatchReader:
        scan = _Scan(self.location)
        return pa.RecordBatchReader.from_batches(scan.schema, scan.batches())

    def piece(self, name: str, keys: Sequence[str]) -> Piece:
        schema = next(self.batches()).schema
        with reading_lake(self.location):
            rows = _Scan(self.location).count_rows()
        return Piece(name, list(map(column_name, schema.names)), schema.types, self._read, rows)

    def _read(self, places: list[int]) -> Iterator[list[pa.Array]]:
        for rows in self.batches():
            yield [rows.column(place) for place in places]


def find_lake(path: Location) -> Lake | None:
    """The Iceberg table whose folder or file of metadata this is, or None."""
    if _METADATA.fullmatch(path.name):
        return IcebergTable(path)
    folder = path / "metadata"
    if not (path.is_folder() and folder.is_folder() and any(map(_METADATA.fullmatch, folder.files()))):
        return None
    with reading_lake(path):
        return IcebergTable(_current_metadata(folder))
