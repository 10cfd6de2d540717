"""Running partitioning's stages: their tasks, their progress, and resuming after a killed command."""

import json
import logging
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Annotated, Any, TypeVar, get_type_hints

import pyarrow as pa
from pydantic import PlainSerializer, PlainValidator, TypeAdapter

from dist_gnn.errors import UserError
from dist_gnn.events import Advanced, announce
from dist_gnn.files import Location
from dist_gnn.files.scratch import Scratch, digest
from dist_gnn.pool import Pool
from dist_gnn.store.partition.spill import Spill

log = logging.getLogger("dist_gnn")

T = TypeVar("T")

STAGES = (
    "reading nodes",
    "joining edges",
    "merging edges",
    "finding communities",
    "choosing parts",
    "sorting rows",
    "writing files",
)
SHARED_SPILL = ".dist-gnn-spill"
LEAST_CHUNK = 4 << 20  # bytes
_COPIES = 6  # how many copies of its chunk a task may hold at once
_RECORD = "stages.json"


def _type_from(text: Any) -> pa.DataType:
    return pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(text)))[0].type if isinstance(text, str) else text


ArrowType = Annotated[
    pa.DataType,
    PlainValidator(_type_from),
    PlainSerializer(lambda kind: pa.schema([("", kind)]).serialize().hex().decode(), str),
]
"""An Arrow type that can be part of a stage's result, which is saved as JSON."""


class Stages:
    """Runs the stages of one command on a pool of tasks, and records each finished stage in the spill."""

    def __init__(self, pool: Pool, spill: Spill, memory: int, job_key: str) -> None:
        """`memory` is per task. An earlier command's stages are reused if it had the same `job_key`."""
        self.spill = spill
        self.memory = memory
        self._pool = pool
        self._job_key = job_key
        self._activity = ""
        self._maps = ExitStack()  # a failed stage's tasks must end before their files are removed
        self._results: dict[str, Any] = {}
        sizes = spill.sizes()
        kept: dict[str, int] = {}
        with suppress(ValueError, KeyError):
            record = json.loads((spill.location / _RECORD).read_if_there() or b"{}")
            if record["job_key"] == job_key and record["paths"].items() <= sizes.items():
                self._results = record["results"]
                kept = record["paths"]
        spill.inherited.update({name: folder for folder, name in (path.split("/") for path in kept)})
        # Remove an earlier command's claim first. If that command is still running and finds a file missing
        # while it holds its claim, it removes the whole spill.
        claims = {path for path in sizes if path.endswith(spill.claim.name)}
        spill.location.remove_files(claims)
        spill.location.remove_files(sizes.keys() - {*claims, *kept, _RECORD})
        spill.claim.write(b"")

    def chunk_bytes(self, total: int) -> int:
        """How many of `total` bytes one task should take. No result may depend on this size."""
        return min(max(total // max(16, 4 * self._pool.size), LEAST_CHUNK), self.memory // _COPIES)

    def map(self, function: Callable[..., T], items: Sequence[Any], *shared: Any) -> Iterator[T]:
        """`function(spill, *shared, item)` for each item, in order."""
        task = partial(_claimed, function, self.spill, *shared)
        results = self._maps.enter_context(closing(self._pool.map(task, items)))
        for done, result in enumerate(results, 1):
            announce(Advanced(self._activity, done, len(items)))
            yield result

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        self._activity = _title(name)
        started = time.perf_counter()
        with self._maps:
            yield
        pa.default_memory_pool().release_unused()
        log.info("%s took %.1f s", _title(name), time.perf_counter() - started)

    def run(self, name: str, stage: Callable[..., T], *arguments: Any, uses_up: tuple[str, ...] = ()) -> T:
        """Runs a stage, unless it is done already. Then removes the files with a prefix in `uses_up`."""
        form = TypeAdapter(get_type_hints(stage)["return"])
        if name in self._results:
            log.info("%s was done before", _title(name))
            return form.validate_python(self._results[name])
        with self.timed(name):
            result = stage(self, *arguments)
            self._results[name] = form.dump_python(result, mode="json")
            spill = self.spill
            _check_claim(spill)
            sizes = spill.sizes()
            names = {path.rpartition("/")[2] for path in sizes}
            present = [name for name in names if spill.path(name) in sizes and not name.startswith(".")]
            used = [name for name in present if name.startswith(uses_up)]
            paths = {spill.path(name): sizes[spill.path(name)] for name in {*present} - {*used}}
            record = {"job_key": self._job_key, "paths": paths, "results": self._results}
            (spill.location / _RECORD).write(json.dumps(record).encode())
            self.remove(used)
        return result

    def remove(self, files: Sequence[str]) -> None:
        """Removes files in parallel, because removing a large file or a file in an object store is slow."""
        shares = [files[start :: self._pool.size] for start in range(min(self._pool.size, len(files)))]
        list(self._pool.map(self.spill.remove, shares))


def _title(name: str) -> str:
    return f"[{STAGES.index(name) + 1}/{len(STAGES)}] {name}"


def _check_claim(spill: Spill) -> None:
    if not spill.claim.exists():
        raise UserError(
            f"Not every machine can reach {spill.location}, or another `partition` or --compact has taken "
            "it over. Give each graph its own --out on a shared file system, or a URI such as s3://bucket/graph."
        )


def _claimed(function: Callable[..., T], spill: Spill, *arguments: Any) -> T:
    _check_claim(spill)
    return function(spill, *arguments)


@contextmanager
def open_spill(out: Location, scratch: str | None, is_shared: bool) -> Iterator[Spill]:
    """Opens the spill folder: in `out` if workers share it, and otherwise in the scratch folder.

    The spill is removed after success or a user's mistake. After any other failure it stays, so that the
    next command can resume.
    """
    with ExitStack() as stack:
        if is_shared:
            location = out / SHARED_SPILL
            if not out.exists():
                stack.callback(out.remove_if_empty)
        else:
            location = Location(stack.enter_context(Scratch(scratch).lasting(f"spill-{digest(str(out))}")))
        spill = Spill(location, scratch, f"launch-{uuid.uuid4().hex}")

        def remove() -> None:
            spill.remove([])  # removes no file, but closes the memory maps
            if spill.claim.exists():
                location.remove()
            # with a record, the command that took over may be using our files
            elif not (location / _RECORD).exists():
                (location / spill.launch).remove()
            location.remove_if_empty()

        try:
            yield spill
        except UserError:
            remove()
            raise
        remove()
        if not is_shared:
            (out / SHARED_SPILL).remove()  # left if an earlier command that had workers was interrupted
