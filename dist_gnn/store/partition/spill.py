"""The files that partitioning's stages hand to each other, in a folder that every worker reaches."""

import fcntl
import shutil
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from dist_gnn.files import Location, reporting
from dist_gnn.files.arrays import mapped
from dist_gnn.files.scratch import Scratch, digest
from dist_gnn.pool import Threads, stop_if_abandoned

_REQUESTS = 8


@dataclass(frozen=True)
class Spill:
    location: Location
    scratch: str | None  # each machine's own folder
    launch: str  # this command's own subfolder, so that an earlier command that still runs cannot interfere
    inherited: dict[str, str] = field(default_factory=dict)  # the folders of files that earlier commands made

    def path(self, name: str) -> str:
        return f"{self.inherited.get(name, self.launch)}/{name}"

    @property
    def claim(self) -> Location:
        """A file that exists until another command takes the spill over."""
        return self.location / self.path(".claim")

    @contextmanager
    def writing(self, name: str) -> Iterator[BinaryIO]:
        stop_if_abandoned()
        with ExitStack() as stack:
            staging = (
                None if self.location.is_local else stack.enter_context(Scratch(self.scratch).temporary())
            )
            draft = stack.enter_context((self.location / self.path(name)).writing(staging, durable=False))
            # not "wb", because ext4 flushes a truncated file on closing
            yield stack.enter_context(draft.open("r+b"))

    @contextmanager
    def _opened(self, name: str) -> Iterator[pa.NativeFile]:
        stop_if_abandoned()
        source = self.location / self.path(name)
        with source.open() as file, reporting("read", source):
            yield file

    def read(self, name: str, start: int = 0, stop: int | None = None) -> pa.Buffer:
        with self._opened(name) as file:
            file.seek(start)
            return file.read_buffer((file.size() if stop is None else stop) - start)

    def read_all(self, byte_ranges: Sequence[tuple[str, int, int]]) -> Iterator[pa.Buffer]:
        """Reads these byte ranges. From an object store, several are read at once."""
        map_over = map if self.location.is_local else Threads(_REQUESTS).map
        return map_over(lambda byte_range: self.read(*byte_range), byte_ranges)

    def save(self, name: str, array: np.ndarray) -> None:
        with self.writing(name) as file:
            file.write(np.ascontiguousarray(array).reshape(-1).data)

    def load(self, name: str, dtype: DTypeLike, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Some of an array's values, read-only."""
        size = np.dtype(dtype).itemsize
        values = np.frombuffer(self.read(name, size * start, None if stop is None else size * stop), dtype)
        # or numba would compile each function twice, for writable and read-only arrays
        values.flags.writeable = False
        return values

    def mapped(self, name: str, dtype: DTypeLike) -> np.ndarray:
        """A whole array, for look-ups. A machine's tasks share one copy, outside their private memory."""
        return _mapped(self.location.uri, self.scratch, self.launch, self.path(name), np.dtype(dtype))

    def save_rows(self, name: str, rows: pa.RecordBatch | pa.Table) -> None:
        with self.writing(name) as file, pa.ipc.new_stream(file, rows.schema) as stream:
            stream.write(rows)

    def load_rows(self, name: str) -> pa.RecordBatch:
        return joined(pa.ipc.open_stream(self.read(name)))

    def sizes(self) -> dict[str, int]:
        """The size of each file in the spill, by path."""
        return {name: info.size for name, info in self.location.files().items()}

    def remove(self, names: Iterable[str]) -> None:
        self.location.remove_files(map(self.path, names))
        _mapped.cache_clear()  # a removed file keeps its disk space while it is mapped


def joined(batches: Iterable[pa.RecordBatch]) -> pa.RecordBatch:
    first, *others = batches
    return pa.concat_batches([first, *others]) if others else first


@lru_cache(6)  # a join maps three arrays for each of an edge's two ends
def _mapped(uri: str, scratch: str | None, launch: str, name: str, dtype: np.dtype) -> np.ndarray:
    source = Location(uri) / name
    if source.is_local:
        with reporting("read", source):
            array = mapped(Path(source.uri), dtype)
    else:
        with ExitStack() as stack:
            space = Scratch(scratch)
            folder = stack.enter_context(space.temporary(digest(launch, name)))
            with space.reporting(), open(folder / "draft", "ab") as draft:
                fcntl.flock(draft, fcntl.LOCK_EX)
                if not (folder / "copy").exists():
                    draft.truncate(0)
                    with source.open() as file:
                        shutil.copyfileobj(file, draft, 16 << 20)
                    draft.flush()
                    (folder / "draft").rename(folder / "copy")
            array = mapped(folder / "copy", dtype)
            weakref.finalize(array, stack.pop_all().close)
    array.flags.writeable = False
    return array
