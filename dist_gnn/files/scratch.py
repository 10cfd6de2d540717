"""A machine's folder of shards and temporary files, shared safely between its processes.

Each subfolder is an entry. A process holds a shared lock on each entry that it uses, and an entry that nobody
has locked is idle. Locks die with their process, so a sweep can tell what a killed run left behind from what
a live run needs.
"""

import fcntl
import hashlib
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from dist_gnn.files import reporting

# The most idle entries to keep. A graph of many types has dozens of small ones, which must not evict a shard.
IDLE_ENTRIES = 64
IDLE_SHARE_OF_DISK = 0.1
_KEPT = "kept-"
_TEMPORARY = "temporary-"
# A folder of empty files. An entry whose key contains one of their names is removed as soon as it is idle.
_ERASED = ".dist-gnn-erased"
_MARK = ".dist-gnn"  # a file in each of our entries, to tell them from other people's folders


def _is_ours(entry: Path) -> bool:
    return (entry / _MARK).exists()


def _fingerprint(folder: Path) -> str:
    """A fingerprint of the sizes and times of the folder's files. Any write to a file changes it."""
    stats = {path.name: path.stat() for path in sorted(folder.iterdir())}
    return repr([(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items()])


def _size(folder: str | Path) -> int:
    return sum(_size(entry.path) if entry.is_dir() else entry.stat().st_size for entry in os.scandir(folder))


def _is_sealed(entry: Path) -> bool:
    """Whether the entry is finished, and none of its files has been touched since."""
    ready = entry / "ready"
    seal = entry / "seal"
    return ready.exists() and seal.exists() and seal.read_bytes() == _fingerprint(ready).encode()


@contextmanager
def _locked(folder: Path, mode: int) -> Iterator[None]:
    handle = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(handle, mode)
        yield
    finally:
        os.close(handle)


def scratch_folder(given: str | os.PathLike[str] | None = None) -> Path:
    """The folder given, or else DIST_GNN_SCRATCH, or else the user's cache."""
    return Path(given or os.environ.get("DIST_GNN_SCRATCH") or "~/.cache/dist-gnn").expanduser().absolute()


class Scratch:
    """A machine's scratch folder. Each entry is a subfolder: temporary, or kept under a key for reuse."""

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        self.root = scratch_folder(folder)
        self.used = set[str]()  # the keys that this object's `kept` was called with
        with self.reporting():
            self.root.mkdir(parents=True, exist_ok=True)

    @contextmanager
    def reporting(self) -> Iterator[None]:
        with reporting("write to the scratch folder (cluster.scratch or --scratch)", self.root):
            yield

    @contextmanager
    def _holding(self, folder: Path) -> Iterator[None]:
        """Makes an entry if it is missing, and keeps sweeps from removing it during the block."""
        with self.reporting(), _locked(self.root, fcntl.LOCK_EX):  # no sweep between making and locking
            folder.mkdir(exist_ok=True)
            handle = os.open(folder, os.O_RDONLY)
            fcntl.flock(handle, fcntl.LOCK_SH)
            (folder / _MARK).touch()
            folder.touch()
        try:
            yield
        finally:
            os.close(handle)
            if any(word.name in folder.name for word in self._erased_words()):
                self.sweep()

    def _erased_words(self) -> list[Path]:
        return list(self.root.glob(f"{_ERASED}/*"))

    def path_of_temporary(self, name: str) -> Path:
        return self.root / f"{_TEMPORARY}{name}"

    @contextmanager
    def temporary(self, name: str | None = None) -> Iterator[Path]:
        """Yields a folder that is removed once no process uses it. Equal names share one folder."""
        folder = self.path_of_temporary(name or uuid.uuid4().hex)
        try:
            with self._holding(folder):
                self.sweep()
                yield folder
        finally:
            self.sweep()

    @contextmanager
    def alone(self, name: str, refusal: Exception) -> Iterator[None]:
        """Lets one command at a time into the block. In any other command, raises `refusal`."""
        with self.temporary(name) as folder, open(folder / "lock", "w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise refusal from None
            yield

    def path_of_kept(self, key: str) -> Path:
        return self.root / f"{_KEPT}{key}" / "ready"

    @contextmanager
    def finished(self, *prefixes: str) -> Iterator[list[Path]]:
        """Yields the finished folders whose keys begin with one of `prefixes`. Sweeps skip them meanwhile."""
        with ExitStack() as stack:
            folders = []
            with self.reporting(), _locked(self.root, fcntl.LOCK_EX):
                for entry in sorted(
                    path for prefix in prefixes for path in self.root.glob(f"{_KEPT}{prefix}*")
                ):
                    with suppress(FileNotFoundError):  # it is being built again
                        if _is_sealed(entry):
                            stack.enter_context(_locked(entry, fcntl.LOCK_SH))
                            folders.append(entry / "ready")
            yield folders

    def makes_room(self, size: int) -> bool:
        """Evicts idle entries to free `size` bytes, and returns whether that many bytes are now free."""
        with self.reporting():
            self.sweep(size)
            return shutil.disk_usage(self.root).free >= size

    @contextmanager
    def kept(
        self, key: str, build: Callable[[Path], object], size: int, spares: Sequence[str] = ()
    ) -> Iterator[Path]:
        """Yields the cached folder of this key. The first process to ask calls `build`, and the others wait.

        The folder is built again if any of its files has changed since it was built. Idle entries are evicted
        to free `size` bytes for it. Entries whose keys begin with one of `spares` are evicted only if it
        would not fit otherwise. A key `NAME@VERSION…` also evicts the entries of NAME's other versions.
        """
        self.used.add(key)
        ready = self.path_of_kept(key)
        entry = ready.parent
        with self._holding(entry):
            with self.reporting(), open(entry / "builder", "w") as builder:
                fcntl.flock(builder, fcntl.LOCK_EX)
                if not _is_sealed(entry):
                    self._build(key, build, size, spares)
            yield ready

    def _build(self, key: str, build: Callable[[Path], object], size: int, spares: Sequence[str]) -> None:
        """Makes room for an entry, builds it in a draft, and records its fingerprint in the file `seal`."""
        ready = self.path_of_kept(key)
        draft = ready.parent / "draft"
        shutil.rmtree(ready, ignore_errors=True)
        shutil.rmtree(draft, ignore_errors=True)
        self.discard_other_versions(key)
        with self.finished(*spares):
            fits = self.makes_room(size)
        if not fits:
            self.sweep(size)
        draft.mkdir()
        try:
            build(draft)
            for path in filter(Path.is_file, draft.iterdir()):
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            draft.rename(ready)
            (ready.parent / "seal").write_bytes(_fingerprint(ready).encode())
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    @contextmanager
    def lasting(self, key: str) -> Iterator[Path]:
        """Yields a folder that the caller fills and removes.

        If the caller leaves it behind, it outlasts the process, until it is evicted like any idle entry.
        """
        folder = self.path_of_kept(key)
        try:
            with self._holding(folder.parent):
                yield folder
        finally:
            self.sweep()

    def kept_keys(self) -> list[str]:
        return [entry.name.removeprefix(_KEPT) for entry in self.root.glob(f"{_KEPT}*") if _is_ours(entry)]

    def discard(self, keys: Iterable[str]) -> None:
        """Remove these entries, unless someone is using them."""
        with self.reporting(), _locked(self.root, fcntl.LOCK_EX):
            for entry in (self.path_of_kept(key).parent for key in keys):
                with (
                    suppress(BlockingIOError, FileNotFoundError),
                    _locked(entry, fcntl.LOCK_EX | fcntl.LOCK_NB),
                ):
                    shutil.rmtree(entry)

    def erase(self, words: Iterable[str]) -> None:
        """Remove the entries whose keys contain one of `words`. An entry in use is removed once idle."""
        with self.reporting():
            with _locked(self.root, fcntl.LOCK_EX):
                (self.root / _ERASED).mkdir(exist_ok=True)
                keys = " ".join(self.kept_keys())
                for word in words:
                    if word in keys:
                        (self.root / _ERASED / word).touch()
            self.sweep()

    def discard_other_versions(self, key: str) -> None:
        """For a key `NAME@VERSION-…`, removes the idle entries of NAME's other versions."""
        name, is_versioned, rest = key.partition("@")
        if is_versioned:
            same_version = f"{name}@{rest.partition('-')[0]}"
            same_name = [other for other in self.kept_keys() if other.startswith(f"{name}@")]
            self.discard(other for other in same_name if not other.startswith(same_version))

    def sweep(self, room: int = 0) -> None:
        """Removes unused temporary entries, and then evicts idle entries, oldest first.

        Eviction stops once the idle entries are within their limits, and `room` bytes are free.
        """
        with _locked(self.root, fcntl.LOCK_EX):
            entries = [*self.root.glob(f"{_TEMPORARY}*"), *self.root.glob(f"{_KEPT}*")]
            idle = []
            erased = self._erased_words()
            for entry in sorted(filter(_is_ours, entries), key=lambda path: path.stat().st_mtime):
                with suppress(BlockingIOError), _locked(entry, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    if (entry / "ready").exists() and not any(word.name in entry.name for word in erased):
                        idle.append((entry, _size(entry / "ready") if room else 0))
                    else:
                        shutil.rmtree(entry)
            keys = " ".join(self.kept_keys()) if erased else ""
            for word in erased:
                if word.name not in keys:
                    word.unlink()
            while idle:
                disk = shutil.disk_usage(self.root)
                # The limit on size applies only when a new entry needs room, so that one large shard
                # stays cached after its run ends.
                too_large = room > 0 and sum(size for _, size in idle) > IDLE_SHARE_OF_DISK * disk.total
                if len(idle) <= IDLE_ENTRIES and disk.free >= room and not too_large:
                    break
                shutil.rmtree(idle.pop(0)[0])


_LAYOUT_VERSION = 8


def digest(*parts: object) -> str:
    """A key for the scratch folder: a hash of these values."""
    return hashlib.sha256(repr((_LAYOUT_VERSION, *parts)).encode()).hexdigest()[:24]
