"""A local path, or a URI that `pyarrow.fs` opens.

A local file is written as a draft: a hidden file beside the target, which is then renamed to the target.
"""

import io
import os
import random
import shutil
import tempfile
import time
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote, urlsplit

import pyarrow as pa
from pyarrow import fs

from dist_gnn.errors import Conflict, UserError, without_secrets
from dist_gnn.files.outages import reporting, retried

if TYPE_CHECKING:
    from dist_gnn.files.object_store import ObjectStore

PathLike = str | os.PathLike[str]

_UPLOAD_BYTES = 80 << 20  # the most that an upload holds in memory at a time
_ATTEMPTS = 20


@lru_cache
def _remote(root: str) -> tuple[fs.FileSystem, str]:
    """The file system of a bucket's URI, and the bucket's path inside it."""
    if root.startswith(("gs:", "gcs:")) and "retry_limit_seconds" not in root:
        root += "&" if "?" in root else "?"
        root += "retry_limit_seconds=1"  # we retry; Arrow would do so in silence for 15 minutes
    try:
        return retried("open", root, lambda: fs.FileSystem.from_uri(root))
    except pa.ArrowException as error:
        raise UserError(f"Cannot open {root}: {error}") from None


def _write_draft(data: bytes, draft: Path) -> None:
    with draft.open("r+b") as file:  # a draft that another writer removed must not be made again
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _sync_folder(path: str) -> None:
    """Flush a folder to disk, so that a rename in it survives a power cut."""
    handle = os.open(path, os.O_RDONLY)
    try:
        with suppress(OSError):  # network file systems flush by themselves, and some refuse the call
            os.fsync(handle)
    finally:
        os.close(handle)


class _Changed(Exception):
    """The file has changed since this process last looked at it."""


class _RemoteFile(io.RawIOBase):
    """An object in a store. Each read is retried."""

    def __init__(self, file: pa.NativeFile, location: "Location") -> None:
        self._file = file
        self._location = location
        self._position = 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._file.size()}
        self._position = origins[whence] + offset
        return self._position

    def _read(self, size: int) -> bytes:
        try:
            return self._file.read_at(size, self._position)
        except OSError:
            # If S3's "not found" reply is longer than the bytes asked for, Arrow reports an outage instead.
            # So check whether the object is still there.
            system, path = self._location.opened
            if system.get_file_info(path).size != self._file.size():
                raise FileNotFoundError("it was removed or replaced meanwhile") from None
            raise

    def read(self, size: int = -1) -> bytes:
        left = self._file.size() - self._position
        size = left if size < 0 else min(size, left)
        if size <= 0:
            return b""
        data = retried("read", self._location, lambda: self._read(size))
        self._position += len(data)
        return data


class Location:
    """A path or URI. `uri` may hold a secret, so print and store only `str(location)`, which hides it."""

    def __init__(self, where: "PathLike | Location") -> None:
        text = where.uri if isinstance(where, Location) else str(where)
        if text.startswith("file://"):
            text = unquote(urlsplit(text).path)
        self.is_local: bool = "://" not in text
        self.uri: str = os.path.abspath(os.path.expanduser(text)) if self.is_local else text

    def __str__(self) -> str:
        return without_secrets(self.uri)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Location, (self.uri,)  # each machine finds its own credentials

    def __truediv__(self, name: str) -> "Location":
        if self.is_local:
            return Location(os.path.join(self.uri, name))
        parts = urlsplit(self.uri)
        return Location(parts._replace(path=f"{parts.path.rstrip('/')}/{quote(name, safe='/=')}").geturl())

    @property
    def parent(self) -> "Location":
        if self.is_local:
            return Location(os.path.dirname(self.uri))
        parts = urlsplit(self.uri)
        return Location(parts._replace(path=parts.path.rstrip("/").rpartition("/")[0]).geturl())

    def resolved(self) -> "Location":
        """This location with symbolic links followed."""
        return Location(os.path.realpath(self.uri)) if self.is_local else self

    def with_keys_of(self, other: "Location") -> "Location":
        """This location with the other's `key:secret@`, if both are in one bucket."""
        own_parts = urlsplit(self.uri)
        other_parts = urlsplit(str(other))
        if self.is_local or own_parts._replace(path="") != other_parts._replace(path=""):
            return self
        return Location(urlsplit(other.uri)._replace(path=own_parts.path).geturl())

    @cached_property
    def opened(self) -> tuple[fs.FileSystem, str]:
        """The file system, and the path inside it."""
        if self.is_local:
            return fs.LocalFileSystem(), self.uri
        parts = urlsplit(self.uri)
        # An Azure URI may name its container in the path. Arrow needs the container, so keep it in the root.
        container = "/".join(parts.path.split("/")[:2]) if parts.scheme in ("abfs", "abfss") else ""
        system, root = _remote(parts._replace(path=container or "/").geturl())
        return system, root.rstrip("/") + unquote(parts.path.removeprefix(container)).rstrip("/")

    @property
    def name(self) -> str:
        return self.opened[1].rpartition("/")[2]

    def info(self) -> fs.FileInfo:
        system, path = self.opened
        return retried("reach", self, lambda: system.get_file_info(path))

    def exists(self) -> bool:
        return self.info().type != fs.FileType.NotFound

    def is_folder(self) -> bool:
        return self.info().type == fs.FileType.Directory

    def files(self) -> dict[str, fs.FileInfo]:
        """All files in this folder, by relative name. Folders are left out: GCS lists only some of them."""
        system, path = self.opened
        selector = fs.FileSelector(path, allow_not_found=True, recursive=True)
        infos = sorted(
            retried("list", self, lambda: system.get_file_info(selector)), key=lambda entry: entry.path
        )
        return {info.path[len(path) :].lstrip("/"): info for info in infos if info.is_file}

    def open(self) -> pa.NativeFile:
        """The file, open for reading. On a store, each read is retried during an outage."""
        system, path = self.opened

        def attempt() -> pa.NativeFile:
            file = system.open_input_file(path)
            if file.closed:  # Arrow gives no other sign that GCS failed a download
                raise OSError("Status(UNAVAILABLE): the download did not start")
            return file

        file = retried("read", self, attempt)
        return file if self.is_local else pa.PythonFile(_RemoteFile(file, self), "r")

    def read(self) -> bytes:
        def attempt() -> bytes:
            with self.open() as file:
                return file.read()

        return retried("read", self, attempt)

    def read_if_there(self) -> bytes | None:
        """The content of a small file, or None if it is missing. Others may replace the file meanwhile."""
        system, path = self.opened

        def attempt() -> bytes | None:
            if self.is_local:
                with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
                    return Path(path).read_bytes()
                return None
            # Arrow fetches the size and then the bytes, so retry if the file changed in between.
            while (info := system.get_file_info(path)).is_file:
                with suppress(_Changed):
                    return self._read_sized(info.size)
            return None

        return retried("read", self, attempt)

    def _read_sized(self, size: int) -> bytes:
        """The object's content. Raises `_Changed` unless it had this size throughout."""
        try:
            content = self.read()
        except UserError:
            if self.info().size == size:
                raise
            raise _Changed from None
        if not len(content) == size == self.info().size:
            raise _Changed
        return content

    @property
    def store(self) -> "ObjectStore":
        """The `ObjectStore` for this folder, which must not be local."""
        from dist_gnn.files.object_store import ObjectStore

        return ObjectStore(self.uri, getattr(self.opened[0], "region", None))

    def storage_options(self) -> tuple[str, dict[str, str]]:
        """A plain URI, and its keys, endpoint and region as options, for `deltalake`."""
        from dist_gnn.files.object_store import storage_options

        if self.is_local:
            return self.uri, {}
        return storage_options(self.uri, getattr(self.opened[0], "region", None))

    @contextmanager
    def _draft(self) -> Iterator[Path]:
        """Yield an empty draft beside this local file. The draft replaces the file if the block succeeds.

        Other drafts of this file are removed, which cleans up after a killed writer and stops a live writer.
        """
        folder = Path(self.uri).parent
        prefix = f".{self.name[-40:]}.{zlib.crc32(os.fsencode(self.name)):08x}."
        draft = folder / f"{prefix}{uuid.uuid4().hex[:16]}.draft"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            draft.touch()
            for name in os.listdir(folder):
                if name.startswith(prefix) and name != draft.name:
                    (folder / name).unlink(missing_ok=True)
            yield draft
            draft.replace(self.uri)
        except FileNotFoundError as error:
            if draft.exists() or error.filename is None or not str(draft).startswith(str(error.filename)):
                raise
            raise Conflict(f"Another command is writing {self}. Run one at a time.") from None
        finally:
            draft.unlink(missing_ok=True)

    @contextmanager
    def writing(self, staging: Path | None = None, durable: bool = True) -> Iterator[Path]:
        """Yield a local file to fill. It replaces this location if the block succeeds.

        A symbolic link is followed. Without `durable`, a power cut may still leave the file truncated.
        """
        with reporting("write", self):
            if not self.is_local:
                with tempfile.NamedTemporaryFile(dir=staging) as file:
                    yield Path(file.name)
                    self.upload(Path(file.name))
                return
            with self.resolved()._draft() as draft, draft.open("rb") as written:
                yield draft
                if not draft.exists() or not os.path.samestat(draft.stat(), os.fstat(written.fileno())):
                    raise Conflict(f"Another command is writing {self}. Run one at a time.")
                if durable:
                    os.fsync(written.fileno())

    def upload(self, source: Path | bytes) -> None:
        """Upload to an object store, whole or not at all."""
        # Arrow commits even an interrupted stream, so upload on a thread that Ctrl-C does not reach.
        with ThreadPoolExecutor(1) as uploader:
            uploader.submit(retried, "write", self, lambda: self._upload(source)).result()

    def _upload(self, source: Path | bytes) -> None:
        system, path = self.opened
        self._make_parent()
        file = pa.BufferReader(source) if isinstance(source, bytes) else pa.memory_map(str(source))
        with file, system.open_output_stream(path, compression=None) as target:
            while block := file.read_buffer(_UPLOAD_BYTES):
                target.write(block)
                target.flush()

    def _make_parent(self) -> None:
        system, path = self.opened
        if system.type_name not in ("s3", "gcs", "abfs"):  # object stores need no folders
            system.create_dir(path.rpartition("/")[0])

    def write(self, data: bytes) -> None:
        """Write the file, whole or not at all. Of two writers, the later one wins."""
        if self.is_local:
            self.resolved()._replace(partial(_write_draft, data))
        else:
            self.upload(data)

    def _replace(self, fill: Callable[[Path], None]) -> None:
        """Replace the file with a draft that `fill` writes. Retries if another writer removes the draft."""
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                with reporting("write", self), self._draft() as draft:
                    fill(draft)
                return
            except Conflict:
                if attempt == _ATTEMPTS:
                    raise
                time.sleep(random.SystemRandom().uniform(0, 0.01 * attempt))

    def swap(self, old: bytes | None, new: bytes) -> bool:
        """Write `new`, if the file still holds `old`. None stands for no file.

        On a disk, a writer makes its draft, removes the others' drafts, compares, and renames. So when
        two writers overlap, at least one sees the other's draft. That writer either removes the draft before
        it is renamed, or finds the new content and gives up. This needs only an atomic rename, which NFS has.
        """
        if not self.is_local:
            return self.parent.store.swap(self.name, old, new)

        def fill(draft: Path) -> None:
            _write_draft(new, draft)
            if self.read_if_there() != old:
                raise _Changed

        try:
            self._replace(fill)
        except _Changed:
            return False
        with reporting("write", self):
            _sync_folder(self.parent.uri)
        return True

    def copy_to(self, target: "Location") -> None:
        """Copy the file, whole or not at all. On a disk, the copy is a hard link where possible."""

        def link(draft: Path) -> None:
            draft.unlink()
            try:
                os.link(self.uri, draft)
            except OSError:
                shutil.copyfile(self.uri, draft)

        if self.is_local:
            target._replace(link)
        else:
            target.write(self.read())

    def remove(self) -> None:
        """Remove a file, or a folder with all that it holds."""
        if self.is_folder():
            self.remove_files(self.files())
            self.remove_if_empty()
        else:
            self.parent.remove_files([self.name])

    def remove_files(self, names: Iterable[str]) -> None:
        """Remove these files from this folder, and any subfolders that they leave empty."""
        if not self.is_local:
            if names := list(names):
                self.store.remove(names)
            return
        for name in names:
            with reporting("remove", self / name):
                Path(self.uri, name).unlink(missing_ok=True)
            while name := name.rpartition("/")[0]:
                (self / name).remove_if_empty()

    def remove_if_empty(self) -> None:
        """Remove this folder if it is empty. On an object store, which has no folders, do nothing."""
        if self.is_local:
            with suppress(OSError):
                os.rmdir(self.uri)
