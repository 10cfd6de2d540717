"""The `Predictor` that answers requests now, and its replacement when the graph or the model changes."""

import gc
import logging
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple, TypeVar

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
_STILL_SECONDS = 0.25  # a run may be being copied, so its files must be unchanged for this long
_RETRY_SECONDS = 15
_LINGER_SECONDS = 15


class _Stamps(NamedTuple):
    """Values that change whenever the graph, or the run, may have changed."""

    graph: object = None
    run: object = None


def versions_of(predictor: Predictor) -> dict[str, Any]:
    """The graph's version and the model's name, as /health and each answer's headers give them."""
    return {"graph_version": predictor.stored.manifest.latest.number, "model": predictor.saved.name}


def spare_libraries_from_collection() -> None:
    """Import the large libraries, and hide all objects so far from the garbage collector.

    Call this before making a `Live`. Otherwise a full collection would scan the libraries' objects, and stall
    all requests for a quarter of a second.
    """
    for module in ("pandas", "dist_gnn.kernels.compiled"):
        import_module(module)
    uses_dgl(torch.device("cpu"))
    gc.freeze()


class Live:
    """Holds the current predictor. A request reads it only once, and so sees one graph and one model."""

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
        self.problem: str | None = None  # why a new graph or model was refused
        self._retired = list[tuple[weakref.ref[Predictor], Scratch]]()

    def _prepared(self, saved: SavedModel, stored: StoredGraph) -> tuple[Predictor, Scratch]:
        """A predictor that is ready to answer, and the `Scratch` that knows which files it uses."""
        scratch = Scratch()
        predictor = Predictor.on_graph(saved, stored.using(scratch), self._fanouts).resident(self.role)
        predictor.warm_up()
        return predictor, scratch

    def _stamps(self) -> _Stamps:
        if self._graph is None:
            graph = self.predictor.stored.location
        else:
            graph, _ = split_version(Location(self._graph))

        def stamp(file: Location) -> object:
            uri = file.resolved().uri
            info = file.info()
            return uri, info.size, info.mtime_ns

        manifest = (graph / MANIFEST).read_if_there()
        # A run may have no pointer, so its files are watched too.
        run_files = [stamp(self._run / name) for name in (MODEL_JSON, WEIGHTS, RESULT)]
        return _Stamps(manifest, [*run_files, RunFolder(self._run).pointer.read_if_there()])

    def _latest_model(self) -> SavedModel:
        """The run's final model. While the run is being trained, the model that is served stays."""

        def finished(files: RunFiles) -> SavedModel:
            is_going = files.parsed(STATUS).get("running") and RESULT not in files
            return self.predictor.saved if is_going else SavedModel.from_files(files)

        return read_run(self._run, finished)

    def _awaits_other_shards(self, successor: Predictor, stamps: _Stamps) -> bool:
        """Wait until all shards have the successor. False if the graph or the run changes again first."""
        while not successor.reaches_all_shards():
            if self._stamps() != stamps:
                return False
            time.sleep(_STILL_SECONDS)
        if self.role:  # other shards switch a moment later, so the timer keeps the old shard alive for them
            timer = threading.Timer(_LINGER_SECONDS, lambda _: None, [self.predictor])
            timer.daemon = True
            timer.start()
        return True

    def _take_up(self, reads_run: bool, stamps: _Stamps) -> None:
        """Switch to the new graph and the new model. If one of them is refused, switch to the other alone."""
        old = self.predictor
        problems = list[str]()

        def tried(attempt: Callable[[], T]) -> T | None:
            try:
                return attempt()
            except Exception as error:  # whatever it is, the old pair still answers
                problems.append(str(error))
                return None

        saved = old.saved
        if reads_run:
            saved = tried(self._latest_model) or old.saved
        stored = tried(lambda: saved.graph(self._graph)) or old.stored
        seen = {_identity(old.saved, old.stored)}
        for pair in ((saved, stored), (old.saved, stored), (saved, old.stored)):
            if _identity(*pair) in seen:
                continue
            seen.add(_identity(*pair))
            if prepared := tried(lambda: self._prepared(*pair)):  # noqa: B023
                successor, scratch = prepared
                if not self._awaits_other_shards(successor, stamps):
                    self._retired.append((weakref.ref(successor), scratch))
                    break
                self._retired.append((weakref.ref(self.predictor), self._scratch))
                self.predictor, self._scratch = successor, scratch
                log.info(
                    "Now serving version %(graph_version)d with the model %(model)s.",
                    versions_of(self.predictor),
                )
                break
        problem = next(iter(problems), None)
        if problem and problem != self.problem:
            log.warning("%s The server keeps its current model and graph.", problem)
        self.problem = problem

    def _tidy(self) -> None:
        """Free the memory and files of replaced predictors, once their last requests are answered."""
        gc.collect()
        for reference, scratch in self._retired.copy():
            if reference() is None:
                self._retired.remove((reference, scratch))
                self._scratch.discard(scratch.used - self._scratch.used)
        pa.default_memory_pool().release_unused()
        return_freed_memory()

    def follow(self, has_ended: threading.Event, only_to_catch_up: bool = False) -> None:
        """Watch for changes. A new graph version is served at once, and a run once its files stop changing.

        With `only_to_catch_up`, it switches only when another shard cannot be reached. That happens when a
        lost shard is replaced, because the replacement opens the latest graph and model.
        """
        limit_threads()
        is_local = self._run.is_local and self.predictor.stored.location.is_local
        poll_seconds = _POLL_SECONDS if is_local and not only_to_catch_up else _STORE_POLL_SECONDS
        taken = _Stamps()
        run_stamp = None
        still_at = retry_at = tidy_at = 0.0
        while not has_ended.wait(poll_seconds):
            with suppress(UserError, Outage):  # the store will be asked again
                now = time.monotonic()
                seen = self._stamps()
                if seen.run != run_stamp:
                    run_stamp, still_at = seen.run, now + _STILL_SECONDS
                wants_retry = self.problem and now > retry_at
                is_due = (seen != taken or wants_retry) and now >= still_at
                if is_due and not (only_to_catch_up and self.predictor.reaches_all_shards()):
                    self._take_up(seen.run != taken.run or bool(self.problem), seen)
                    taken, retry_at = seen, time.monotonic() + _RETRY_SECONDS
                if self._retired and now > tidy_at:
                    self._tidy()
                    tidy_at = now + _STILL_SECONDS


def _identity(saved: SavedModel, stored: StoredGraph) -> tuple[str, str, int]:
    return saved.name, stored.manifest.fingerprint, stored.manifest.latest.number
