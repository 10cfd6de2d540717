"""An Iceberg table without its catalog: which metadata is current, and its rows a file at a time."""

import gzip
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import pyarrow as pa

from dist_gnn.errors import UserError, optional
from dist_gnn.files import Location

METADATA = re.compile(r"v?(\d+)[^/]*\.metadata\.json(\.gz)?")


def _content(file: Location) -> bytes:
    content = file.read()
    return gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content


def current_metadata(folder: Location) -> Location:
    """The file with the highest number, unless the folder gives a reason to doubt it.

    A dropped table leaves its files behind, and so does a commit that failed. Only the catalog knows.
    """
    numbers = {name: int(found[1]) for name in folder.files() if (found := METADATA.fullmatch(name))}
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
        ancestors.update(each["metadata-file"].rpartition("/")[2] for each in other.get("metadata-log", ()))
        if name in ancestors:
            continue
        other = json.loads(_content(folder / name))
        is_tie = numbers[name] == numbers[last]
        is_later = other["last-updated-ms"] >= newest["last-updated-ms"]
        if other.get("table-uuid") != newest.get("table-uuid") and (is_tie or is_later):
            raise doubt(f"{last} and {name} belong to two tables, as when one is dropped and made again")
        if is_tie:
            raise doubt(f"{last} and {name} are rivals, as when a commit fails")
    return folder / last


@dataclass(frozen=True)
class _Files:
    """As pyiceberg's `FileIO`. The metadata's paths lack the keys and the endpoint of the user's URI."""

    metadata: Location

    def new_input(self, path: str) -> Any:
        file = Location(re.sub(r"^s3[an]:", "s3:", re.sub(r"^file:/+", "/", path)))
        if file.is_local or self.metadata.is_local:
            system, inside = file.opened
        else:
            parts = urlsplit(path)
            system, inside = self.metadata.opened[0], parts.netloc.partition("@")[0] + parts.path
        return optional("pyiceberg.io.pyarrow", "iceberg", "An Iceberg table").PyArrowFile(
            path, inside, system
        )


def iceberg_reader(file: Location) -> pa.RecordBatchReader:
    """The rows of this metadata's snapshot, the oldest first."""
    tables, arrow = (
        optional(f"pyiceberg.{name}", "iceberg", "An Iceberg table") for name in ("table", "io.pyarrow")
    )
    metadata = tables.metadata.TableMetadataUtil.parse_raw(_content(file).decode())
    files = _Files(file)
    scan = tables.DataScan(metadata, files)
    snapshot = scan.snapshot()
    ages = {
        entry.data_file.file_path: entry.sequence_number or 0
        for manifest in (snapshot.manifests(files) if snapshot else ())
        for entry in manifest.fetch_manifest_entry(files)
    }

    def batches() -> Iterator[pa.RecordBatch]:
        reader = arrow.ArrowScan(metadata, files, scan.projection(), scan.row_filter)
        for task in sorted(scan.plan_files(), key=lambda task: ages[task.file.file_path]):
            yield from reader.to_record_batches([task])  # given all tasks, it would read all ahead

    schema = arrow.schema_to_pyarrow(scan.projection())
    return pa.RecordBatchReader.from_batches(schema, (rows.cast(schema) for rows in batches()))
