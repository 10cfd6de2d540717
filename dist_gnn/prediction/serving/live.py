"""The `Predictor` that answers requests now, and its replacement when the graph or the model changes."""

import gc
import logging
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any, TypeVar

import pyarrow as pa
import torch

from dist_gnn.errors import Outage, UserError
from dist_gnn.files import Location, PathLike
from dist_gnn.files.scratch import Scratch
from dist_gnn.kernels.backend import uses_dgl
from dist_gnn.kernels.hardware import limit_threads, return_freed_memory
from dist_gnn.loader.remote.service import ShardRole
from dist_gnn.prediction.predictor import Predictor
from dist_gnn.run.folder import MODEL_JSON, RESULT, STATUS, WEIGHTS, RunFiles, RunFolder, read_run
from dist_gnn.run.saved import SavedModel
from dist_gnn.store.graph_files import split_version
from dist_gnn.store.manifest import MANIFEST
from dist_gnn.store.reader import StoredGraph

log = logging.getLogger("dist_gnn")

T = TypeVar("T")

_POLL_SECONDS = 0.02
_STORE_POLL_SECONDS = 1  # for an object store
_STILL_SECONDS = 0.25  # for so long, the files of a run that is being copied must not change
_RETRY_SECONDS = 15
_LINGER_SECONDS = 15


def versions_of(predictor: Predictor) -> dict[str, Any]:
    return {"graph_version": predictor.stored.manifest.latest.number, "model": predictor.saved.name}


def spare_libraries_from_collection() -> None:
    """Call this before making a `Live`. A full collection would stall all requests for a quarter second."""
    for module in ("pandas", "dist_gnn.kernels.compiled"):
        import_module(module)
    uses_dgl(torch.device("cpu"))
    gc.freeze()


class Live:
    """Holds the current predictor. A request takes it once, and so sees one graph and one model."""

    def __init__(
        self,
        run: PathLike,
        graph: PathLike | None = None,
        fanouts: Sequence[int] | int | None = None,
        role: ShardRole | None = None,
    ) -> None:
        self.role = role
        self._run = Location(run)
        self._graph = graph
        self._fanouts = fanouts
        saved = SavedModel.read(self._run)
        self.predictor, self._scratch = self._prepared(saved, saved.graph(graph))
        self.problem: str | None = None  # why a successor was not taken up
        self._retired = list[tuple[weakref.ref[Predictor], Scratch]]()

    def _prepared(self, saved: SavedModel, stored: StoredGraph) -> tuple[Predictor, Scratch]:
        scratch = Scratch()
        predictor = Predictor.on_graph(saved, stored.using(scratch), self._fanouts).resident(self.role)
        predictor.warm_up()
        return predictor, scratch

    def _stamps(self) -> tuple[object, object]:
        """Two values that change whenever the graph, or the model, may have changed."""
        graph = (
            self.predictor.stored.location if self._graph is None else split_version(Location(self._graph))[0]
        )

        def stamp(file: Location) -> object:
            return file.resolved().uri, (info := file.info()).size, info.mtime_ns

        copies = [self._run / name for name in (MODEL_JSON, WEIGHTS, RESULT)]  # a run may have no pointer
        return (graph / MANIFEST).read_if_there(), [
            *map(stamp, copies),
            RunFolder(self._run).pointer.read_if_there(),
        ]

    def _latest_model(self) -> SavedModel:
        """The run's final model. While the run is being trained, the model that is served stays."""

        def finished(files: RunFiles) -> SavedModel:
            is_going = files.parsed(STATUS).get("running") and RESULT not in files
            return self.predictor.saved if is_going else SavedModel.from_files(files)

        return read_run(self._run, finished)

    def _awaits_other_shards(self, successor: Predictor, stamps: tuple[object, object]) -> bool:
        """Wait until all shards have the successor. False if the graph or the run changes again first."""
        while not successor.reaches_all_shards():
            if self._stamps() != stamps:
                return False
            time.sleep(_STILL_SECONDS)
        if self.role:  # the others switch a moment later, and until then they read the old shard
            timer = threading.Timer(_LINGER_SECONDS, lambda _: None, [self.predictor])
            timer.daemon = True
            timer.start()
        return True

    def _take_up(self, reads_run: bool, stamps: tuple[object, object]) -> None:
        """Switch to the new graph and the new model. If one of them is refused, switch to the other alone."""
        old = self.predictor
        problems = list[str]()

        def tried(attempt: Callable[[], T]) -> T | None:
            try:
                return attempt()
            except Exception as error:  # whatever it is, the old pair still answers
                problems.append(str(error))
                return None

        saved = (tried(self._latest_model) if reads_run else None) or old.saved
        stored = tried(lambda: saved.graph(self._graph)) or old.stored
        seen = {_identity(old.saved, old.stored)}
        for pair in ((saved, stored), (old.saved, stored), (saved, old.stored)):
            if _identity(*pair) in seen:
                continue
            seen.add(_identity(*pair))
            if prepared := tried(lambda: self._prepared(*pair)):  # noqa: B023
                if not self._awaits_other_shards(prepared[0], stamps):
                    self._retired.append((weakref.ref(prepared[0]), prepared[1]))
                    break
                self._retired.append((weakref.ref(self.predictor), self._scratch))
                self.predictor, self._scratch = prepared
                log.info(
                    "Now serving version %(graph_version)d with the model %(model)s.",
                    versions_of(self.predictor),
                )
                break
        problem = next(iter(problems), None)
        if problem and problem != self.problem:
            log.warning("%s The server keeps what it has.", problem)
        self.problem = problem

    def _tidy(self) -> None:
        """Free the memory and files of replaced predictors, once their last requests are answered."""
        gc.collect()
        for retired in [each for each in self._retired if each[0]() is None]:
            self._retired.remove(retired)
            self._scratch.discard(retired[1].used - self._scratch.used)
        pa.default_memory_pool().release_unused()
        return_freed_memory()

    def follow(self, has_ended: threading.Event, only_to_catch_up: bool = False) -> None:
        """Watch for changes. A new version is taken at once, but a run only when its files are still.

        A shard that replaces a lost one opens the latest graph and model, so the others must catch up.
        """
        limit_threads()
        is_local = self._run.is_local and self.predictor.stored.location.is_local
        taken: tuple[object, object] = None, None
        run = None
        still_at = retry_at = tidy_at = 0.0
        while not has_ended.wait(_POLL_SECONDS if is_local and not only_to_catch_up else _STORE_POLL_SECONDS):
            with suppress(UserError, Outage):  # the store will be asked again
                now = time.monotonic()
                seen = self._stamps()
                if seen[1] != run:
                    run, still_at = seen[1], now + _STILL_SECONDS
                is_due = seen != taken or (self.problem and now > retry_at)
                if (
                    is_due
                    and now >= still_at
                    and not (only_to_catch_up and self.predictor.reaches_all_shards())
                ):
                    self._take_up(run != taken[1] or bool(self.problem), seen)
                    taken, retry_at = seen, time.monotonic() + _RETRY_SECONDS
                if self._retired and now > tidy_at:
                    self._tidy()
                    tidy_at = now + _STILL_SECONDS


def _identity(saved: SavedModel, stored: StoredGraph) -> tuple[str, str, int]:
    return saved.name, stored.manifest.fingerprint, stored.manifest.latest.number
