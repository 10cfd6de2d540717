"""Writing a stored graph: its files go to a new folder, and one write of the manifest then switches to it."""

import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from dist_gnn.errors import UserError, listed
from dist_gnn.files import Location
from dist_gnn.files.drafts import DRAFT
from dist_gnn.files.locks import sole_writer
from dist_gnn.files.turns import taking_turns
from dist_gnn.store.manifest import DATA_FOLDER, MANIFEST, Checksum, Manifest

_NUMBERS = ("node", "dst", "src")
_DATA_FILE = re.compile(rf"{DATA_FOLDER}/(part-\d+|index|changes)/(\w+\.parquet|{DRAFT.pattern})")
_FORMAT_1_COLUMNS = {
    r"part-\d{5,}/nodes\.parquet": ["node", "id", "label", "split"],
    r"part-\d{5,}/edges\.parquet": ["dst", "src"],
    r"index/keys\.parquet": ["id", "node"],
    r"index/graphs\.parquet": ["node", "nodes", "id", "label", "split"],
}


def _is_as_we_write(folder: Location, name: str, has_manifest: bool) -> bool:
    """Beside a sound manifest, an unlisted file that only looks like format 1's is someone else's."""
    for pattern, columns in _FORMAT_1_COLUMNS.items():
        if re.fullmatch(pattern, name) and not has_manifest:
            with suppress(OSError, pa.ArrowException), (folder / name).open() as file:
                return pq.read_schema(file).names[: len(columns)] == columns
    return bool(_DATA_FILE.fullmatch(name))


def _listed_files(folder: Location) -> set[str]:
    """A manifest of ours, and the files that it names."""
    with suppress(ValueError):
        if (folder / MANIFEST).info().is_file:
            return {MANIFEST, *Manifest.model_validate_json((folder / MANIFEST).read()).paths}
    return set()


def is_graph_file(file: Location) -> bool:
    name = file.name
    for _ in range(3):
        file = file.parent
        if name in _listed_files(file):
            return True
        name = f"{file.name}/{name}"
    return False


@dataclass(frozen=True)
class DataFolder:
    """Where a version's files are written, by any process."""

    location: Location
    written: dict[str, Checksum] = field(default_factory=dict)  # through this object

    @contextmanager
    def parquet(self, name: str, schema: pa.Schema, staging: Path) -> Iterator[pq.ParquetWriter]:
        """A file whose first column is the one that it is sorted by."""
        words = [f.name for f in schema if pa.types.is_string(f.type) or pa.types.is_dictionary(f.type)]
        with (self.location / name).writing(staging) as draft:
            with pq.ParquetWriter(
                draft,
                schema,
                compression="snappy",
                use_dictionary=[name for name in words if name != "id"],
                column_encoding={n: "DELTA_BINARY_PACKED" for n in _NUMBERS if n in schema.names},
                write_statistics=schema.names[:1],
                write_page_checksum=True,
            ) as writer:
                yield writer
            with draft.open("rb") as file:
                self.written[name] = Checksum.of(file)


class GraphWriter:
    """Checks the destination at once, and touches it only in `writing`."""

    def __init__(self, location: Location, overwrite: bool) -> None:
        self.location = location
        self._overwrite = overwrite
        if location.exists() and not location.is_folder():
            raise UserError(f"{location} is a file. Give --out a new or empty folder.")
        self._old_files()

    def _locked(self) -> AbstractContextManager[None]:
        return sole_writer(self.location)

    def _old_files(self) -> list[str]:
        """What an earlier `partition` wrote here, finished or not. Any other file is refused."""
        found = self.location.files()
        present = [name for name in found if "/." not in f"/{name}" or _DATA_FILE.fullmatch(name)]
        named = _listed_files(self.location)
        ours = named | {
            name
            for name in present
            if name not in named and _is_as_we_write(self.location, name, bool(named))
        }
        ours |= {MANIFEST} if ours else set()  # it may be damaged
        if foreign := [name for name in present if name not in ours]:
            raise UserError(
                f"{self.location} holds other files ({listed(foreign)}). Give --out a new folder."
            )
        if MANIFEST in present and not self._overwrite:
            raise UserError(f"{self.location} already holds a graph. Add --overwrite to replace it.")
        return [name for name in present if name != MANIFEST]

    @contextmanager
    def writing(self, launch: str) -> Iterator[Location]:
        """A new folder for the files. Call `finish` inside this, or they are removed again."""
        folder = self.location / f"data-{hashlib.sha256(launch.encode()).hexdigest()[:16]}"
        with self._locked():
            live = _listed_files(self.location)
            old = self._old_files()
            self._earlier = [name for name in old if name in live]
            self.location.remove_files(name for name in old if name not in live)
            try:
                yield folder
            except BaseException:
                with suppress(Exception):
                    if not any(name.startswith(folder.name) for name in _listed_files(self.location)):
                        folder.remove()
                raise

    def finish(self, manifest: Manifest) -> None:
        found = self.location.files()
        if any(name not in found or found[name].size != file.size for name, file in manifest.paths.items()):
            raise UserError(
                f"Another command has removed the new files in {self.location}. Run one at a time."
            )
        kept = manifest.paths
        (self.location / MANIFEST).write(manifest.model_dump_json(indent=1).encode())
        self.location.remove_files(name for name in self._earlier if name not in kept)


class VersionWriter(GraphWriter):
    """Writes the next version of a graph. It comes from `sole_updater`."""

    def __init__(self, location: Location, check_turn: Callable[[], None]) -> None:
        self.location = location
        self._check_turn = check_turn
        self._manifest = (location / MANIFEST).read()

    def _locked(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _old_files(self) -> list[str]:
        """Other people's files are left alone."""
        named = _listed_files(self.location) - {MANIFEST}
        return [name for name in self.location.files() if name in named or _DATA_FILE.fullmatch(name)]

    def finish(self, manifest: Manifest) -> None:
        self._check_turn()
        if (self.location / MANIFEST).read() != self._manifest:
            raise UserError(f"Another command has changed {self.location} meanwhile. Run this one again.")
        super().finish(manifest)
        self._manifest = (self.location / MANIFEST).read()


@contextmanager
def sole_updater(location: Location) -> Iterator[VersionWriter]:
    """Open the graph inside this, and it stays the latest."""
    with sole_writer(location), taking_turns(location) as check_turn:
        yield VersionWriter(location, check_turn)
