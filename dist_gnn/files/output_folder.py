"""A folder that one command at a time writes for a long while: a run, or predictions.

Its pointer (see `snapshot.py`) holds a `Listing`, which says who is writing, and where each file lies. A
second command takes the folder over by committing a listing with itself as the writer.

Users' programs look for some files under fixed names, so each commit also copies those files to those names.
dist-gnn itself reads only what the listing names.
"""

import re
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import ClassVar, TypeVar

from pydantic import BaseModel, field_validator

from dist_gnn.errors import Conflict, Damaged, Outage, UserError
from dist_gnn.files.location import Location
from dist_gnn.files.ownership import unshared_output
from dist_gnn.files.snapshot import Snapshot, read_whole, sweep

T = TypeVar("T")

FORMAT = 3

Files = dict[str, str]
"""From a file's name, such as `result.json`, to its path in the folder."""


class Listing(BaseModel):
    """What an output folder's pointer holds: who is writing, and where each file lies."""

    format: int = FORMAT
    commit: str = ""  # random, so that no two commits have the same content
    claims: int = 0  # how many commands have written here
    writer: str | None = None  # the command that is writing, or that was killed while writing
    files: Files = {}
    successor: Files = {}  # unfinished work that is to replace `files`

    @field_validator("files", "successor")
    @classmethod
    def _inside_the_folder(cls, files: Files) -> Files:
        if any(component in ("", "..") for path in files.values() for component in path.split("/")):
            raise ValueError("a path leads out of the folder")
        return files

    @property
    def paths(self) -> set[str]:
        return {*self.files.values(), *self.successor.values()}


@dataclass(frozen=True)
class OutputFolder:
    """A folder with a `Listing` as its pointer. A subclass says which files its command writes."""

    location: Location

    COMMAND: ClassVar[str]
    POINTER: ClassVar[str]
    OUR_FILES: ClassVar[re.Pattern[str]]
    """The paths that a sweep may remove."""
    COPIED: ClassVar[tuple[str, ...]]
    """The files that are also copied to their fixed names. The last one marks the work as finished."""

    @property
    def pointer(self) -> Location:
        return self.location / self.POINTER

    def listing_without_pointer(self) -> Listing:
        """The listing of a folder that has no pointer yet."""
        return Listing()

    def listing_in(self, snapshot: Snapshot) -> Listing:
        """The listing that a snapshot of the pointer holds. A damaged or newer listing is refused."""
        if snapshot.content is None:
            return self.listing_without_pointer()
        try:
            listing = Listing.model_validate_json(snapshot.content)
            if listing.format > FORMAT:
                raise UserError(f"{self.location} has the newer format {listing.format}. Upgrade dist-gnn.")
            if listing.model_fields_set != Listing.model_fields.keys():
                raise ValueError("a field is missing")
        except ValueError as error:
            raise Damaged(
                f"{self.pointer} is damaged, or is another program's. Restore it, or choose another folder."
            ) from error
        return listing

    def read(self, read: Callable[[Listing], T]) -> T:
        """Calls `read` with one commit's listing, and again if a later commit removed its files."""
        return read_whole(self.pointer, lambda snapshot: read(self.listing_in(snapshot)))

    def listing(self) -> Listing:
        return self.read(lambda listing: listing)

    def check_store(self) -> None:
        """Refuses a store in which a commit would not be safe. Call it before starting workers."""
        Snapshot(self.pointer, None).check_store()

    def in_use(self, listing: Listing) -> set[str]:
        """The paths that a sweep must keep."""
        return listing.paths

    def _is_ours(self, name: str) -> bool:
        is_draft_of_copy = name.endswith(".draft") and any(
            name.startswith(f".{copy}.") for copy in self.COPIED
        )
        return is_draft_of_copy or bool(self.OUR_FILES.fullmatch(name))

    def sweep(self) -> None:
        """Removes the command's files that the listing no longer names."""

        def unused(snapshot: Snapshot, names: Collection[str]) -> Collection[str]:
            if snapshot.content is None:
                return ()
            return set(filter(self._is_ours, names)) - self.in_use(self.listing_in(snapshot))

        sweep(self.pointer, unused)

    def copies_to_make(self, listing: Listing) -> Iterable[str]:
        """The names of the files that should have a copy under a fixed name."""
        return self.COPIED

    def copy_out(self, changed: Collection[str] | None = None, since: Snapshot | None = None) -> None:
        """Bring the copies under fixed names up to date.

        With `changed`, copy only those files of the commit `since`. A slow writer's copy may land after a
        later commit, so this reads the pointer again after copying, and starts over if the pointer has moved.
        """
        while (snapshot := since or Snapshot.read(self.pointer)).content is not None:
            try:
                self._copy(self.listing_in(snapshot), changed)
            except UserError:
                if snapshot.is_current():
                    raise
            if snapshot.is_current():
                return
            changed = since = None

    def _copy(self, listing: Listing, changed: Collection[str] | None) -> None:
        """Renews or removes each stale copy. Without `changed`, it compares contents to find stale ones."""

        def is_stale(name: str) -> bool:
            if changed is not None:
                return name in changed
            wanted = (self.location / listing.files[name]).read_if_there() if name in listing.files else None
            if wanted is None and name in listing.files:
                return False  # the listed file is lost, so keep its copy, which may be all that is left
            return (self.location / name).read_if_there() != wanted

        if not (stale := list(filter(is_stale, self.copies_to_make(listing)))):
            return
        marker = self.COPIED[-1]
        unlisted = [name for name in stale if name not in listing.files]
        # The marker says that the work is finished. Remove it first and copy it last, so that it never
        # stands beside a mix of old and new copies.
        self.location.remove_files(dict.fromkeys([marker, *unlisted]))
        for name in dict.fromkeys([*stale, marker]):
            if name in listing.files:
                (self.location / listing.files[name]).copy_to(self.location / name)

    def tidy(self) -> None:
        """Finish what a killed writer left undone. It changes nothing if there is nothing to do."""
        self.copy_out()
        self.sweep()

    def _claim(self, begin: Callable[["Claim"], Listing]) -> "Claim":
        """Commit a new claim. Retries whenever the present owner commits first."""
        while True:
            claim = Claim(self, Snapshot.read(self.pointer))
            try:
                claim.commit(begin(claim).model_copy(update={"writer": claim.writer, "claims": claim.number}))
                return claim
            except UserError:
                if claim.snapshot.is_current():
                    raise

    @contextmanager
    def claimed(self, begin: Callable[["Claim"], Listing]) -> Iterator["Claim"]:
        """Take the folder over. `begin` gives the first listing, and may write files for it."""
        claim = None
        try:
            claim = self._claim(begin)
            self.tidy()
            yield claim
        finally:
            with suppress(UserError, Outage):
                if claim:
                    claim.rejoin()
                    claim.commit(claim.listing.model_copy(update={"writer": None}))
            with suppress(UserError, Outage):
                self.tidy()


class Claim:
    """One command's right to write to a folder. The driver makes it, and sends it to the workers."""

    def __init__(self, folder: OutputFolder, snapshot: Snapshot) -> None:
        self.folder = folder
        self.snapshot = snapshot  # the pointer as this process last saw it
        self.listing = folder.listing_in(snapshot)
        self.writer = uuid.uuid4().hex
        self.number = self.listing.claims + 1

    def _latest(self) -> tuple[Snapshot, Listing]:
        """The latest commit. Raises if this command no longer holds the folder."""
        snapshot = Snapshot.read(self.folder.pointer)
        listing = self.folder.listing_in(snapshot) if snapshot.content else Listing()
        if listing.claims < self.number:
            raise unshared_output(self.folder.location)
        if listing.writer != self.writer:
            raise Conflict(
                f"Another `{self.folder.COMMAND}` has taken over the output {self.folder.location}, "
                "so this one stops. Give each its own folder."
            )
        return snapshot, listing

    def rejoin(self) -> None:
        """Go on from the command's latest commit, which another of its processes may have made."""
        self.snapshot, self.listing = self._latest()

    def check(self) -> None:
        """Raises if another process has committed since this process last committed or rejoined."""
        if not self.snapshot.is_current():
            self._latest()
            raise Outage(f"An earlier attempt of this command wrote to {self.folder.location} too late.")

    @contextmanager
    def writing(self) -> Iterator[None]:
        """If a write in the block fails, first check whether another command has taken the folder over.

        A new owner deletes our files, so the takeover would be the real cause to report.
        """
        try:
            yield
        except UserError:
            self.check()
            raise

    def commit(self, listing: Listing) -> None:
        """Writes `listing` to the pointer, updates the copies, and removes the files no longer listed."""
        before = self.listing
        listing = listing.model_copy(update={"commit": uuid.uuid4().hex})
        self.snapshot = self.snapshot.commit(listing.model_dump_json(indent=1).encode())
        self.listing = listing
        names = before.files.keys() | listing.files.keys()
        changed = {name for name in names if before.files.get(name) != listing.files.get(name)}
        self.folder.copy_out(changed, self.snapshot)
        replaced = filter(self.folder.OUR_FILES.fullmatch, sorted(before.paths - listing.paths))
        self.folder.location.remove_files(replaced)
