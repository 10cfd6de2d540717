"""Writing a stored graph."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from dist_gnn.errors import UserError, listed
from dist_gnn.files import Location
from dist_gnn.files.successor import SUCCESSOR, finish_promotion, preparing, promote
from dist_gnn.store.manifest import MANIFEST, Checksum, Manifest

_NUMBERS = ("node", "dst", "src")
_FIRST_COLUMNS = {
    r"part-\d{5,}/nodes\.parquet": ["node", "id", "label", "split"],
    r"part-\d{5,}/edges\.parquet": ["dst", "src"],
    r"index/keys\.parquet": ["id", "node"],
    r"index/graphs\.parquet": ["node", "nodes", "id", "label", "split"],
}


def _is_as_we_write(folder: Location, name: str) -> bool:
    for pattern, columns in _FIRST_COLUMNS.items():
        if re.fullmatch(pattern, name):
            with suppress(OSError, pa.ArrowException), (folder / name).open() as file:
                return pq.read_schema(file).names[: len(columns)] == columns
    return False


def _listed_files(folder: Location) -> set[str]:
    """A manifest of ours, and the files that it names."""
    with suppress(ValueError):
        if (folder / MANIFEST).info().is_file:
            return {MANIFEST, *Manifest.model_validate_json((folder / MANIFEST).read()).files}
    return set()


def is_graph_file(file: Location) -> bool:
    return file.name in _listed_files(file.parent) or (
        f"{file.parent.name}/{file.name}" in _listed_files(file.parent.parent)
    )


class GraphWriter:
    """Checks the destination at once, and touches it only in `writing`."""

    def __init__(self, location: Location, overwrite: bool) -> None:
        self.location = location
        self._overwrite = overwrite
        self.files: dict[str, Checksum] = {}
        if location.exists() and not location.is_folder():
            raise UserError(f"{location} is a file. Give --out a new or empty folder.")
        self._old_files()
        # An object store cannot move large files, so there the old graph goes first.
        self._folder = location / SUCCESSOR if location.is_local else location

    def _old_files(self) -> list[str]:
        """What an earlier `partition` wrote here, finished or not. Any other file is refused."""
        finish_promotion(self.location)
        present = [name for name in self.location.files() if "/." not in f"/{name}"]
        ours = _listed_files(self.location)
        if not ours:
            ours = {name for name in present if _is_as_we_write(self.location, name)}
            ours |= {MANIFEST} if ours else set()  # a damaged one
        if foreign := [name for name in present if name not in ours]:
            raise UserError(
                f"{self.location} holds other files ({listed(foreign)}). Give --out a new folder."
            )
        if MANIFEST in present and not self._overwrite:
            raise UserError(f"{self.location} already holds a graph. Add --overwrite to replace it.")
        return sorted(present, key=lambda name: name != MANIFEST)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Write the files and the manifest inside this. They then replace the old graph."""
        if not self.location.is_local:
            self.location.remove_files(self._old_files())
            yield
            return
        with preparing(self.location):
            yield
            promote(self.location, MANIFEST, self._old_files())

    @contextmanager
    def parquet(self, name: str, schema: pa.Schema, staging: Path) -> Iterator[pq.ParquetWriter]:
        """A file whose first column is the one that it is sorted by."""
        with (self._folder / name).writing(staging) as draft:
            with pq.ParquetWriter(
                draft,
                schema,
                compression="snappy",
                use_dictionary=[f.name for f in schema if pa.types.is_string(f.type) and f.name != "id"],
                column_encoding={n: "DELTA_BINARY_PACKED" for n in _NUMBERS if n in schema.names},
                write_statistics=schema.names[:1],
                write_page_checksum=True,
            ) as writer:
                yield writer
            with draft.open("rb") as file:
                self.files[name] = Checksum.of(file)

    def finish(self, manifest: Manifest) -> None:
        (self._folder / MANIFEST).write(manifest.model_dump_json(indent=1).encode())
