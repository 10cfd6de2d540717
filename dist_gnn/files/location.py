"""A local path, or a URI that `pyarrow.fs` opens."""

import io
import os
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

import pyarrow as pa
from pyarrow import fs

from dist_gnn.errors import UserError, without_secrets
from dist_gnn.files.drafts import draft_in
from dist_gnn.files.failures import reporting, retried

PathLike = str | os.PathLike[str]

_UPLOAD_BYTES = 80 << 20  # in memory at a time


@lru_cache
def _remote(root: str) -> tuple[fs.FileSystem, str]:
    if root.startswith(("gs:", "gcs:")) and "retry_limit_seconds" not in root:
        root += "&" if "?" in root else "?"
        root += "retry_limit_seconds=1"  # we retry; Arrow would do so in silence for 15 minutes
    try:
        return retried("open", root, lambda: fs.FileSystem.from_uri(root))
    except pa.ArrowException as error:
        raise UserError(f"Cannot open {root}: {error}") from None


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
        self._position = offset + (0, self._position, self._file.size())[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = self._file.size() - self._position
        size = left if size < 0 else min(size, left)
        if size <= 0:
            return b""
        data = retried("read", self._location, lambda: self._file.read_at(size, self._position))
        self._position += len(data)
        return data


class Location:
    """`uri` is absolute, and may hold a secret. As a string, it holds none: print and store only that."""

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
        """With symbolic links followed."""
        return Location(os.path.realpath(self.uri)) if self.is_local else self

    def with_keys_of(self, other: "Location") -> "Location":
        """This location with the other's `key:secret@`, if both are in one bucket."""
        ours = urlsplit(self.uri)
        theirs = urlsplit(str(other))
        if self.is_local or ours._replace(path="") != theirs._replace(path=""):
            return self
        return Location(urlsplit(other.uri)._replace(path=ours.path).geturl())

    @cached_property
    def opened(self) -> tuple[fs.FileSystem, str]:
        """The file system, and the path inside it."""
        if self.is_local:
            return fs.LocalFileSystem(), self.uri
        parts = urlsplit(self.uri)
        system, root = _remote(parts._replace(path="/").geturl())
        return system, root.rstrip("/") + unquote(parts.path).rstrip("/")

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

    def files(self, recursive: bool = True) -> dict[str, fs.FileInfo]:
        """The files in this folder, by relative name. Folders are left out: GCS lists only some of them."""
        system, path = self.opened
        selector = fs.FileSelector(path, allow_not_found=True, recursive=recursive)
        found = sorted(retried("list", self, lambda: system.get_file_info(selector)), key=lambda i: i.path)
        return {info.path[len(path) :].lstrip("/"): info for info in found if info.is_file}

    def open(self) -> pa.NativeFile:
        system, path = self.opened

        def attempt() -> pa.NativeFile:
            file = system.open_input_file(path)
            if file.closed:  # all that Arrow says when GCS fails a download
                raise OSError("Status(UNAVAILABLE): the download did not start")
            return file

        file = retried("read", self, attempt)
        return file if self.is_local else pa.PythonFile(_RemoteFile(file, self), "r")

    def read(self) -> bytes:
        with self.open() as file, reporting("read", self):
            return file.read()

    @contextmanager
    def writing(self, staging: Path | None = None, durable: bool = True) -> Iterator[Path]:
        """A local file to fill, which takes this place only if the block ends well. A link is followed.

        Unless it is `durable`, a power cut may still leave it short.
        """
        target = self.resolved()
        folder = Path(target.uri).parent if self.is_local else staging or Path(tempfile.gettempdir())
        with reporting("write", self), draft_in(folder) as draft:
            yield draft
            target.publish(draft, durable)

    def publish(self, file: Path, durable: bool = True) -> None:
        """Put a local file in this place, whole or not at all."""
        if self.is_local:
            if durable:
                with file.open("rb") as written:
                    os.fsync(written.fileno())
            file.replace(self.uri)
            return
        # Arrow commits a stream however it is left. Ctrl-C reaches only the main thread, not this one.
        with ThreadPoolExecutor(1) as uploader:
            uploader.submit(retried, "write", self, lambda: self._upload(file)).result()

    def _upload(self, file: Path) -> None:
        system, path = self.opened
        self._make_parent()
        with pa.memory_map(str(file)) as source, system.open_output_stream(path, compression=None) as target:
            while piece := source.read_buffer(_UPLOAD_BYTES):
                target.write(piece)
                target.flush()

    def _make_parent(self) -> None:
        system, path = self.opened
        if system.type_name not in ("s3", "gcs"):  # object stores need no folders
            system.create_dir(path.rpartition("/")[0])

    def write(self, data: bytes) -> None:
        with self.writing() as draft:
            draft.write_bytes(data)

    def append(self, data: bytes) -> None:
        if self.is_local:
            with reporting("write", self), open(self.uri, "ab") as file:
                file.write(data)
        else:
            self.write(self.read() + data)  # object stores cannot append

    def move_to(self, target: "Location") -> None:
        """Moves a file. One that is not local passes through memory."""
        if self.is_local:
            with reporting("write", target):
                target._make_parent()
                os.replace(self.uri, target.uri)
        else:
            target.write(self.read())
            self.remove()

    def remove(self) -> None:
        """A file, or a folder with all that it holds."""
        system, path = self.opened

        def attempt() -> None:
            kind = system.get_file_info(path).type
            with suppress(FileNotFoundError):
                if kind != fs.FileType.NotFound:
                    (system.delete_dir if kind == fs.FileType.Directory else system.delete_file)(path)

        retried("remove", self, attempt)

    def remove_files(self, names: Iterable[str]) -> None:
        """These files of this folder, and the folders in it that they leave empty."""
        for name in names:
            (self / name).remove()
            while name := name.rpartition("/")[0]:
                (self / name).remove_if_empty()

    def remove_if_empty(self) -> None:
        if self.is_local:
            with suppress(OSError):
                os.rmdir(self.uri)
        elif not self.files():
            self.remove()
