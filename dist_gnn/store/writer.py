"""Writing a stored graph."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from dist_gnn.errors import UserError, listed
from dist_gnn.files import Location
from dist_gnn.store.manifest import MANIFEST, Checksum, Manifest

_NUMBERS = ("node", "dst", "src")


class GraphWriter:
    """Checks the destination at once, and touches it only from `clear` on."""

    def __init__(self, location: Location, overwrite: bool) -> None:
        self.location = location
        self.files: dict[str, Checksum] = {}
        if location.exists() and not location.is_folder():
            raise UserError(f"{location} is a file. Give --out a new or empty folder.")
        entries = location.entries()
        self._old = [n for n, i in entries.items() if re.fullmatch(r"part-\d{5,}|index", n) and not i.is_file]
        if foreign := [n for n in entries if n not in (*self._old, MANIFEST) and not n.startswith(".")]:
            raise UserError(f"{location} holds other files ({listed(foreign)}). Give --out a new folder.")
        if MANIFEST in entries and not overwrite:
            raise UserError(f"{location} already holds a graph. Add --overwrite to replace it.")

    def clear(self) -> None:
        for name in (MANIFEST, *self._old):
            (self.location / name).remove()

    @contextmanager
    def parquet(self, name: str, schema: pa.Schema, staging: Path) -> Iterator[pq.ParquetWriter]:
        """A file whose first column is the one that it is sorted by."""
        with (self.location / name).writing(staging) as draft:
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
        (self.location / MANIFEST).write(manifest.model_dump_json(indent=1).encode())
