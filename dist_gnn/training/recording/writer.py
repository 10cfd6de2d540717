"""Writing a run from its workers. All of them call each method, and only rank 0 writes.

Rank 0 writes on a thread of its own, so that no worker waits for the store. One write is under way at a time.
"""

import json
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from dist_gnn.loader.worker import Worker
from dist_gnn.run.folder import DISTRIBUTIONS, LOGS, RESULT, STATUS, WEIGHTS
from dist_gnn.run.saved import encoded_weights
from dist_gnn.training.learner import Learner
from dist_gnn.training.recording.checkpoints import Checkpoint, encoded, latest_checkpoint, superseded
from dist_gnn.training.recording.logs import Logs
from dist_gnn.training.recording.output import OpenRun
from dist_gnn.training.recording.progress import Progress
from dist_gnn.training.recording.restarts import restarts_so_far

_SHORTEST_SAVED_EPOCH = 0.25  # seconds


def _json(content: dict[str, Any]) -> bytes:
    return json.dumps(content, indent=1).encode()


class RunWriter(ExitStack):
    def __init__(self, run: OpenRun, worker: Worker, checkpoint_seconds: float) -> None:
        """Checks that every worker reaches the output, and counts this start."""
        super().__init__()
        self._run = run
        self._worker = worker
        self._checkpoint_seconds = checkpoint_seconds
        self._saved_at = time.monotonic()
        self._saved_best_epoch: int | None = None
        self._thread = ThreadPoolExecutor(1, "run-writer")
        self._under_way: Future[None] = self._thread.submit(lambda: None)
        with worker.group.together():
            run.claim.rejoin()
            with run.claim.writing():
                before = run.files.parsed(STATUS)
                self.checkpoint_found = latest_checkpoint(run.files)
        restarts = restarts_so_far(before, worker.failures)
        self.is_restart = bool(restarts["restarts"])
        self._status = {"workers": worker.group.size, "machines": worker.machines} | restarts
        status = {STATUS: _json({"running": True} | self._status)}
        self._write(lambda: partial(run.commit, status, (RESULT, DISTRIBUTIONS, *LOGS)), waits=True)

    def __exit__(self, *exception: Any) -> bool | None:
        self._thread.shutdown()  # before the logs are closed
        return super().__exit__(*exception)

    def _write(self, prepare: Callable[[], Callable[[], None]], waits: bool = False) -> None:
        """On rank 0, `prepare` copies what is needed, and returns a function that writes the copy.

        All workers raise the errors of the previous write. If this one `waits`, they raise its errors too.
        """

        def if_still_ours(write: Callable[[], None]) -> None:
            self._run.claim.check()
            with self._run.claim.writing():
                write()

        with self._worker.group.together():
            if self._worker.group.rank == 0:
                self._under_way.result()
                self._under_way = self._thread.submit(if_still_ours, prepare())
                if waits:
                    self._under_way.result()

    def rewind(self, progress: Progress, learner: Learner) -> None:
        """Undo what was written after the checkpoint that training starts from."""

        def write() -> None:
            self._logs = Logs(self._run.logs_folder, progress.epochs, self)
            if best := self._new_best(progress, learner):
                self._run.commit(best)

        self._write(lambda: write, waits=True)
        self._saved_at = time.monotonic()

    @property
    def wants_checkpoint(self) -> bool:
        """This worker's vote. Clocks differ, so workers must agree before they call `checkpoint`."""
        is_due = time.monotonic() - self._saved_at >= self._checkpoint_seconds
        return is_due and self._worker.group.rank == 0

    def checkpoint(self, progress: Progress, learner: Learner) -> None:
        self._write(lambda: self._saving(progress, learner))

    def checkpoint_refit(self, scored: Checkpoint, progress: Progress, learner: Learner) -> None:
        """Checkpoint the refit. The first training, `scored`, is kept too, so that it can get more epochs."""

        def prepare() -> Callable[[], None]:
            if time.monotonic() - self._saved_at < min(_SHORTEST_SAVED_EPOCH, self._checkpoint_seconds):
                return lambda: None
            return self._committing(replace(scored, refit=Checkpoint(progress, learner.state())), {})

        self._write(prepare)

    def end_epoch(self, progress: Progress, learner: Learner, is_last: bool) -> None:
        """Log the epoch and send it to `on_epoch`. Checkpoint too, unless one was saved a moment ago."""

        def prepare() -> Callable[[], None]:
            is_due = is_last or time.monotonic() - self._saved_at >= _SHORTEST_SAVED_EPOCH
            return self._saving(progress, learner) if is_due else lambda: None

        self._write(lambda: partial(self._logs.add, progress.epochs[-1]), waits=True)
        self._write(prepare)
        with self._worker.group.together():
            if self._worker.group.rank == 0:
                self._worker.send(progress.epochs[-1])

    def finish(
        self,
        progress: Progress,
        weights: dict[str, Tensor],
        scores: dict[str, Any],
        distributions: bytes | None,
    ) -> dict[str, Any]:
        """Commit the final weights, the logs and the result. Returns the result."""
        result = scores | self._status | {"epochs": progress.epochs}

        def write() -> None:
            status = {"running": False} | self._status
            ending = {WEIGHTS: encoded_weights(weights), STATUS: _json(status), RESULT: _json(result)}
            ending |= {DISTRIBUTIONS: distributions} if distributions else {}
            self._run.commit(self._logs.contents | ending)

        self._write(lambda: write, waits=True)
        return result

    def _saving(self, progress: Progress, learner: Learner) -> Callable[[], None]:
        return self._committing(Checkpoint(progress, learner.state()), self._new_best(progress, learner))

    def _committing(self, checkpoint: Checkpoint, others: dict[str, bytes]) -> Callable[[], None]:
        name, data = encoded(checkpoint)
        self._saved_at = time.monotonic()
        return partial(self._run.commit, {name: data} | others, superseded(self._run.files, name))

    def _new_best(self, progress: Progress, learner: Learner) -> dict[str, bytes]:
        """The file of the best weights, unless it is saved already."""
        if not learner.best or self._saved_best_epoch == progress.best_epoch:
            return {}
        self._saved_best_epoch = progress.best_epoch
        return {WEIGHTS: encoded_weights(learner.best)}
