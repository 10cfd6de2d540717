"""Paths and URIs behind one small interface, with whole-or-nothing writes."""

import errno
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

import pyarrow as pa
from pyarrow import fs

from dist_gnn.errors import UserError

PathLike = str | os.PathLike[str]


@lru_cache
def _remote(root: str) -> tuple[fs.FileSystem, str]:
    try:
        return fs.FileSystem.from_uri(root)
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"Cannot open {root}: {error}") from error


@contextmanager
def reporting(action: str, where: object) -> Iterator[None]:
    """Turn a failure of the file system into an error that says what could not be done."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        advice = "Free some space there, or choose another place." if full else "Check the path and access."
        raise UserError(f"Cannot {action} {where}: {error.strerror or error}. {advice}") from error


class Location:
    """An absolute local path, or a URI that `pyarrow.fs` opens."""

    def __init__(self, where: "PathLike | Location") -> None:
        text = str(where)
        if text.startswith("file://"):
            text = unquote(urlsplit(text).path)
        self.is_local = "://" not in text
        self.uri = os.path.abspath(os.path.expanduser(text)) if self.is_local else text

    def __str__(self) -> str:
        return self.uri

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Location, (self.uri,)  # each machine finds its own credentials

    def __truediv__(self, name: str) -> "Location":
        if self.is_local:
            return Location(os.path.join(self.uri, name))
        parts = urlsplit(self.uri)
        return Location(parts._replace(path=f"{parts.path.rstrip('/')}/{quote(name, safe='/=')}").geturl())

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
        with reporting("reach", self):
            return system.get_file_info(path)

    def exists(self) -> bool:
        return self.info().type != fs.FileType.NotFound

    def is_folder(self) -> bool:
        return self.info().type == fs.FileType.Directory

    def entries(self, recursive: bool = False) -> dict[str, fs.FileInfo]:
        """What this folder holds, by relative name; nothing if it is missing."""
        system, path = self.opened
        with reporting("list", self):
            found = system.get_file_info(fs.FileSelector(path, allow_not_found=True, recursive=recursive))
        return {info.path[len(path) :].lstrip("/"): info for info in sorted(found, key=lambda i: i.path)}

    def open(self) -> pa.NativeFile:
        system, path = self.opened
        with reporting("read", self):
            return system.open_input_file(path)

    def read(self) -> bytes:
        with self.open() as file, reporting("read", self):
            return file.read()

    @contextmanager
    def writing(self, staging: Path | None = None) -> Iterator[Path]:
        """A local file to fill, which takes this place only if the block ends well."""
        folder = Path(self.uri).parent if self.is_local else staging or Path(tempfile.gettempdir())
        draft = folder / f".{uuid.uuid4().hex}.draft"
        try:
            with reporting("write", self):
                folder.mkdir(parents=True, exist_ok=True)
                yield draft
                self._publish(draft)
        finally:
            with suppress(OSError):
                draft.unlink()

    def _publish(self, draft: Path) -> None:
        system, path = self.opened
        with draft.open("rb") as source:
            if self.is_local:
                os.fsync(source.fileno())
                draft.replace(path)
                return
            if system.type_name not in ("s3", "gcs"):  # object stores need no folders
                system.create_dir(path.rpartition("/")[0])
            with system.open_output_stream(path, compression=None) as target:
                shutil.copyfileobj(source, target, 8 << 20)

    def write(self, data: bytes) -> None:
        with self.writing() as draft:
            draft.write_bytes(data)

    def append(self, data: bytes) -> None:
        if self.is_local:
            with reporting("write", self), open(self.uri, "ab") as file:
                file.write(data)
        else:
            self.write(self.read() + data)  # object stores cannot append

    def remove(self) -> None:
        system, path = self.opened
        with reporting("remove", self):
            if self.is_folder():
                system.delete_dir(path)
            elif self.exists():
                system.delete_file(path)
