"""Writing a stored graph. Its files go to a new folder, and the manifest is the pointer that commits them."""

import json
import logging
import re
import time
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from dist_gnn.errors import Outage, UserError
from dist_gnn.files import Location
from dist_gnn.files.ownership import refuse_file, refuse_foreign_files
from dist_gnn.files.snapshot import Snapshot, sweep
from dist_gnn.store.manifest import DATA_FOLDER, MANIFEST, UNFINISHED, Checksum, Manifest
from dist_gnn.store.old_formats import (
    current_manifest,
    is_left_over,
    note_left_overs,
)

log = logging.getLogger("dist_gnn")

_NUMBERS = ("node", "dst", "src")
_DATA_FILE = re.compile(rf"{DATA_FOLDER}/(part-\d+|index|changes)/(\w+\.parquet|\..+\.draft)")


def _manifest_in(content: bytes | None) -> Manifest | None:
    """The manifest in these bytes, or None if it is damaged or is not a dist-gnn manifest."""
    with suppress(ValueError, KeyError, TypeError):
        return current_manifest(json.loads(content or b""))
    return None


def _is_before_first_graph(snapshot: Snapshot) -> bool:
    return snapshot.content is None or snapshot.content.startswith(UNFINISHED)


def _unused(snapshot: Snapshot, manifest: Manifest | None, names: Collection[str]) -> list[str]:
    """The files that we wrote, and that the manifest does not name."""
    in_use = manifest.paths if manifest else {}
    return [
        name
        for name in names
        if name not in in_use
        if _DATA_FILE.fullmatch(name) or is_left_over(manifest, snapshot.folder, name)
    ]


def is_graph_file(file: Location) -> bool:
    """Whether a file belongs to a stored graph, whose manifest is at most three folders above it."""
    name = file.name
    for _ in range(3):
        file = file.parent
        manifest = _manifest_in((file / MANIFEST).read_if_there())
        if manifest and name in (MANIFEST, *manifest.paths):
            return True
        name = f"{file.name}/{name}"
    return False


@dataclass(frozen=True)
class DataFolder:
    """Where a version's files are written, by any process."""

    location: Location
    written: dict[str, Checksum] = field(default_factory=dict)  # the files written through this object

    @contextmanager
    def parquet(self, name: str, schema: pa.Schema, staging: Path) -> Iterator[pq.ParquetWriter]:
        """Write a Parquet file. The caller must sort the rows by the first column."""
        words = [
            column.name
            for column in schema
            if pa.types.is_string(column.type) or pa.types.is_dictionary(column.type)
        ]
        with (self.location / name).writing(staging) as draft:
            with pq.ParquetWriter(
                draft,
                schema,
                compression="snappy",
                use_dictionary=[name for name in words if name != "id"],
                column_encoding={
                    number_column: "DELTA_BINARY_PACKED"
                    for number_column in _NUMBERS
                    if number_column in schema.names
                },
                write_statistics=schema.names[:1],
                write_page_checksum=True,
            ) as writer:
                yield writer
            with draft.open("rb") as file:
                self.written[name] = Checksum.from_file(file)


class GraphWriter:
    """Makes one commit of a graph.

    If two writers have read the same manifest, the first to finish wins, and the other gets a `Conflict`.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        snapshot.check_store()
        self.location = snapshot.folder
        self._snapshot = snapshot
        self._may_have_landed = False

    @classmethod
    def for_partition(cls, location: Location, overwrite: bool) -> "GraphWriter":
        """Refuses a folder that holds anything but an earlier `partition`'s files, finished or not."""
        refuse_file(location)
        snapshot = Snapshot.read(location / MANIFEST)
        manifest = _manifest_in(snapshot.content)

        def our_files(present: list[str]) -> set[str]:
            ours = set(_unused(snapshot, manifest, present))
            if manifest:
                ours.update(manifest.paths)
            if ours or _is_before_first_graph(snapshot):
                ours.add(MANIFEST)  # it may be damaged
            return ours

        refuse_foreign_files(location, our_files)
        if not (overwrite or _is_before_first_graph(snapshot)):
            raise UserError(f"{location} already holds a graph. Add --overwrite to replace it.")
        return cls(snapshot)

    def make_room(self) -> None:
        """Remove what an earlier try wrote, so that the disk has room for a whole graph.

        The earlier try may still be running. So this first makes a commit that changes nothing, after which
        that try can no longer commit.
        """
        snapshot = self._snapshot
        if not any(map(snapshot.has_tagged, self.location.files())):
            return
        nonce = uuid.uuid4().hex
        if _is_before_first_graph(snapshot):
            self._snapshot = snapshot.commit(UNFINISHED + f'"{nonce}"}}'.encode())
        elif _manifest_in(snapshot.content):
            content = json.loads(snapshot.content or b"") | {"commit": nonce}
            self._snapshot = snapshot.commit(json.dumps(content, indent=1).encode())
        self.sweep()

    @contextmanager
    def writing(self) -> Iterator[Location]:
        """A new folder for the files. If the block raises before `commit`, the folder is removed."""
        if not self._snapshot.is_current():
            raise self._snapshot.conflict()
        folder = self.location / f"data-{self._snapshot.tag()}"
        try:
            yield folder
        except BaseException as error:
            with suppress(UserError, Outage):
                if not self._may_have_landed:
                    folder.remove()
                self.sweep()
            # If another writer won, it removed our files, which can cause any error. So report the conflict.
            if isinstance(error, UserError) and not self._snapshot.is_current():
                raise self._snapshot.conflict() from None
            raise

    def commit(self, manifest: Manifest) -> None:
        """Stamp the manifest's latest version, make the manifest current, and remove unused files."""
        stamps = {
            "made_at": time.time() * 1e6 if manifest.time == "date" else None,
            "fingerprint": manifest.content_hash(),
        }
        manifest = manifest.with_versions(
            [*manifest.versions[:-1], manifest.latest.model_copy(update=stamps)]
        )
        old = manifest if manifest.is_updated else _manifest_in(self._snapshot.content)
        note_left_overs(manifest, old, self.location)
        self._may_have_landed = True
        self._snapshot = self._snapshot.commit(manifest.model_dump_json().encode())
        try:
            self.sweep()
        except (UserError, Outage) as error:
            log.warning("The graph is written. Old files are left for the next update to remove. %s", error)

    def sweep(self) -> None:
        def unused(snapshot: Snapshot, names: Collection[str]) -> Collection[str]:
            """The files to remove. If the manifest is damaged, no file is known to be unused."""
            manifest = _manifest_in(snapshot.content)
            is_known = manifest or (snapshot.content or b"").startswith(UNFINISHED)
            return _unused(snapshot, manifest, names) if is_known else ()

        sweep(self._snapshot.pointer, unused)
