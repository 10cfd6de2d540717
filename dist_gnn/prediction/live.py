"""The graph and the model that answer now, and taking up their successors."""

import gc
import logging
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import pyarrow as pa

from dist_gnn.errors import Outage, UserError
from dist_gnn.files import Location, PathLike
from dist_gnn.kernels.hardware import limit_threads, return_freed_memory
from dist_gnn.prediction.answer import Answerer
from dist_gnn.prediction.jobs import Job
from dist_gnn.prediction.saved import SavedModel
from dist_gnn.store.graph_files import split_version
from dist_gnn.store.manifest import MANIFEST
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.run_folder import MODEL_JSON, RESULT, STATUS, WEIGHTS, RunFiles, RunFolder, read_run
from dist_gnn.store.scratch import Scratch

log = logging.getLogger("dist_gnn")

T = TypeVar("T")

_POLL_SECONDS = 0.25  # four times as long for an object store
_RETRY_SECONDS = 15


class Live:
    """A request takes `answerer` once, and so sees one graph and one model."""

    def __init__(
        self, run: PathLike, graph: PathLike | None = None, fanouts: Sequence[int] | int | None = None
    ) -> None:
        self._run = Location(run)
        self._graph = graph
        self._fanouts = fanouts
        saved = SavedModel.read(self._run)
        self.answerer, self._scratch = self._prepared(saved, saved.graph(graph))
        self.problem: str | None = None  # why a successor was not taken up
        self._retired = list[tuple[weakref.ref[Answerer], Scratch]]()

    def _prepared(self, saved: SavedModel, stored: StoredGraph) -> tuple[Answerer, Scratch]:
        scratch = Scratch()
        answerer = Answerer(Job.of(saved, stored.using(scratch), self._fanouts))
        answerer.warm_up()
        return answerer, scratch

    def _stamps(self) -> list[object]:
        """They change whenever the graph or the model may have."""
        job = self.answerer.job
        graph = (
            job.shard_spec.stored.location if self._graph is None else split_version(Location(self._graph))[0]
        )
        pointers = [graph / MANIFEST, RunFolder(self._run).pointer]
        copies = [self._run / name for name in (MODEL_JSON, WEIGHTS, RESULT)]  # a run may have no pointer
        stamps = [(file.resolved().uri, (info := file.info()).size, info.mtime_ns) for file in copies]
        return [*stamps, *(pointer.read_if_there() for pointer in pointers)]

    def _latest_model(self) -> SavedModel:
        """A run that is being trained writes each better epoch's. Only its last counts."""

        def finished(files: RunFiles) -> SavedModel:
            is_going = files.parsed(STATUS).get("running") and RESULT not in files
            return self.answerer.job.saved if is_going else SavedModel.from_files(files)

        return read_run(self._run, finished)

    def _take_up(self) -> None:
        """Both successors, or else the one that is sound."""
        old = self.answerer.job
        problems = list[str]()

        def tried(attempt: Callable[[], T]) -> T | None:
            try:
                return attempt()
            except Exception as error:  # whatever it is, the old pair still answers
                problems.append(str(error))
                return None

        saved = tried(self._latest_model) or old.saved
        stored = tried(lambda: saved.graph(self._graph)) or old.shard_spec.stored
        seen = {_identity(old.saved, old.shard_spec.stored)}
        for pair in ((saved, stored), (old.saved, stored), (saved, old.shard_spec.stored)):
            if _identity(*pair) in seen:
                continue
            seen.add(_identity(*pair))
            if prepared := tried(lambda: self._prepared(*pair)):  # noqa: B023
                self._retired.append((weakref.ref(self.answerer), self._scratch))
                self.answerer, self._scratch = prepared
                log.info(
                    "Now serving version %(graph_version)d with the model %(model)s.", self.answerer.versions
                )
                break
        problem = next(iter(problems), None)
        if problem and problem != self.problem:
            log.warning("%s The server keeps what it has.", problem)
        self.problem = problem

    def _tidy(self) -> None:
        """Once their last requests are answered, the old pairs' memory and files go."""
        gc.collect()
        for retired in [each for each in self._retired if each[0]() is None]:
            self._retired.remove(retired)
            self._scratch.discard(retired[1].used - self._scratch.used)
        pa.default_memory_pool().release_unused()
        return_freed_memory()

    def follow(self, has_ended: threading.Event) -> None:
        """Files must be still for one poll, so a run that is being copied is not taken half-way."""
        limit_threads()
        is_local = self._run.is_local and self.answerer.job.shard_spec.stored.location.is_local
        taken = seen = None
        retry_at = 0.0
        while not has_ended.wait(_POLL_SECONDS * (1 if is_local else 4)):
            with suppress(UserError, Outage):  # the store will be asked again
                before, seen = seen, self._stamps()
                if seen == before and (seen != taken or (self.problem and time.monotonic() > retry_at)):
                    self._take_up()
                    taken = seen
                    retry_at = time.monotonic() + _RETRY_SECONDS
                if self._retired:
                    self._tidy()


def _identity(saved: SavedModel, stored: StoredGraph) -> tuple[str, str, int]:
    return saved.name, stored.manifest.fingerprint, stored.manifest.latest.number
