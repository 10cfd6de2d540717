"""The one way to commit: files that never change, and one small file, the pointer, that names them.

A writer reads the pointer, writes new files under new names, and then replaces the pointer, but only if it is
still what the writer read. So if two writers race, only one wins, and a killed writer leaves either the old
state or the new one. Readers never write.

Each new file's name holds a tag that says which snapshot of the pointer its writer read. Once the pointer has
changed, that writer can no longer commit. So `sweep` can tell abandoned files from those of a live writer.
"""

import hashlib
import re
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from dist_gnn.errors import Conflict, Outage, UserError
from dist_gnn.files.location import Location
from dist_gnn.files.mounts import refuse_mounted_bucket
from dist_gnn.files.ownership import unshared_output

T = TypeVar("T")

TAG = "[0-9a-f]{16}"
PROBE = re.compile(rf"\.probe-{TAG}")
_checked_stores = set[str]()


@dataclass(frozen=True)
class Snapshot:
    """What a pointer held when it was read. Each commit's content must be unique, so changes are seen."""

    pointer: Location
    content: bytes | None  # None before the first commit

    @classmethod
    def read(cls, pointer: Location) -> "Snapshot":
        return cls(pointer, pointer.read_if_there())

    @property
    def folder(self) -> Location:
        return self.pointer.parent

    def is_current(self) -> bool:
        return self.pointer.read_if_there() == self.content

    @cached_property
    def _tag_prefix(self) -> str:
        return hashlib.sha256(self.content or b"").hexdigest()[:8]

    def tag(self, writer: str | None = None) -> str:
        """A tag for the file names of the next commit. Processes with the same `writer` get the same tag."""
        return self._tag_prefix + (writer or uuid.uuid4().hex)[:8]

    def has_tagged(self, name: str) -> bool:
        """Whether a file's writer read this snapshot, and so may still commit."""
        return re.search(rf"\b{self._tag_prefix}[0-9a-f]{{8}}\b", name) is not None

    def check_store(self) -> None:
        """Refuse a place in which a commit would not be safe."""
        if self.folder.is_local:
            return refuse_mounted_bucket(self.folder.uri)
        bucket = re.sub(r"(://[^/?]*)[^?]*", r"\1", self.folder.uri)
        if bucket not in _checked_stores:
            self.folder.store.check_conditions(f".probe-{self.tag()}")
            _checked_stores.add(bucket)

    def commit(self, content: bytes) -> "Snapshot":
        """Replaces the pointer's content, and returns the new snapshot.

        Raises `Conflict` if another writer was first. After an `Outage`, the commit may still land.
        """
        self.check_store()
        try:
            if self.pointer.swap(self.content, content):
                return Snapshot(self.pointer, content)
        except Outage:
            if self.is_current():
                raise
        if self.pointer.read_if_there() == content:  # it landed, but the store's answer was lost
            return Snapshot(self.pointer, content)
        raise self.conflict()

    def conflict(self) -> Conflict:
        return Conflict(f"Another command has changed {self.folder} meanwhile. Run this one again.")


def read_whole(pointer: Location, read: Callable[[Snapshot], T]) -> T:
    """Call `read(snapshot)`, and retry if a commit removed its files. An error seen twice is raised."""
    last_error = None
    while True:
        snapshot = Snapshot.read(pointer)
        try:
            result = read(snapshot)
        except UserError as error:
            if str(error) == last_error or snapshot.is_current():
                raise
            last_error = str(error)
        else:
            # Without a pointer, files may change during a read. So read again if a first commit has landed.
            if snapshot.content is not None or snapshot.is_current():
                return result


def sweep(pointer: Location, unused: Callable[[Snapshot, Collection[str]], Collection[str]]) -> None:
    """Remove the files that were replaced, and the files of writers that lost a race or were killed.

    `unused(snapshot, names)` picks the names that are ours and that the snapshot does not list.
    """
    names = list(pointer.parent.files())  # list first, so that no listed file is newer than the snapshot
    snapshot = Snapshot.read(pointer)
    drafts = re.compile(rf"\.{re.escape(pointer.name)}\..*\.draft")
    garbage = {*unused(snapshot, names), *filter(PROBE.fullmatch, names), *filter(drafts.fullmatch, names)}
    pointer.parent.remove_files(sorted(name for name in garbage if not snapshot.has_tagged(name)))


@contextmanager
def probing(folder: Location) -> Iterator[Location]:
    """Yield an empty file for other machines to look for. Then remove it, and `folder` if that is new."""
    is_new = not folder.exists()
    probe = folder / f".probe-{uuid.uuid4().hex[:16]}"
    Snapshot(probe, None).check_store()
    probe.write(b"")
    try:
        yield probe
    finally:
        with suppress(UserError, Outage):
            probe.remove()
            if is_new:
                folder.remove_if_empty()


def check_probe(probe: Location) -> None:
    """Checks, on another machine, that it sees the driver's probe and can write to that folder."""
    if not probe.exists():
        raise unshared_output(probe.parent)
    probe.write(b"")
