"""Writing a run from its workers. All of them call each method, and only rank 0 writes."""

import time
from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

from dist_gnn.run.checkpoints import Checkpoint, latest_checkpoint, save_checkpoint
from dist_gnn.run.output import Output
from dist_gnn.run.progress import Progress
from dist_gnn.run.saved import write_weights
from dist_gnn.workers.worker import Worker

_SHORTEST_SAVED_EPOCH = 0.25  # seconds


class Saveable(Protocol):
    best: dict[str, Tensor]

    def state(self) -> dict[str, dict[str, Tensor]]: ...


class RunWriter:
    def __init__(self, output: Output, worker: Worker, checkpoint_seconds: float) -> None:
        """Checks that every worker reaches the output, and counts this start."""
        self._output = output
        self._folder = output.folder
        self._worker = worker
        self._checkpoint_seconds = checkpoint_seconds
        self._layout = {"workers": worker.group.size, "machines": worker.machines}
        self._saved_at = time.monotonic()
        self._saved_best_epoch: int | None = None
        with worker.group.together():
            output.check_claim()
        self._restarts = self._write(lambda: self._folder.note_start(self._layout))
        self.is_restart = worker.group.any(bool(self._restarts))

    def _write(self, write: Callable[[], Any]) -> Any:
        """On rank 0, if the output is still ours. The others wait, and share its `UserError`."""
        with self._worker.group.together():
            if self._worker.group.rank == 0:
                self._output.check_claim()
                return write()
        return None

    def latest_checkpoint(self) -> Checkpoint | None:
        with self._worker.group.together():
            return latest_checkpoint(self._folder.checkpoints)

    def rewind(self, progress: Progress, learner: Saveable) -> None:
        """Undo what was written after the checkpoint that training starts from."""

        def write() -> None:
            self._folder.reset_epochs(progress.epochs)
            self._save_best(progress, learner)

        self._write(write)
        self._saved_at = time.monotonic()

    @property
    def wants_checkpoint(self) -> bool:
        """This worker's vote. Clocks differ, so workers must agree before they call `checkpoint`."""
        is_due = time.monotonic() - self._saved_at >= self._checkpoint_seconds
        return is_due and self._worker.group.rank == 0

    def checkpoint(self, progress: Progress, learner: Saveable) -> None:
        self._write(lambda: self._save(progress, learner))

    def end_epoch(self, progress: Progress, learner: Saveable, is_last: bool) -> None:
        """A checkpoint, and the epoch's entry in the logs and for `on_epoch`."""

        def write() -> None:
            if is_last or time.monotonic() - self._saved_at >= _SHORTEST_SAVED_EPOCH:
                self._save(progress, learner)
            self._folder.add_epoch(progress.epochs[-1])
            self._worker.send(progress.epochs[-1])

        self._write(write)

    def finish(
        self, progress: Progress, weights: dict[str, Tensor], scores: dict[str, Any]
    ) -> dict[str, Any]:
        """Returns the run's result."""
        result = scores | self._layout | {"restarts": self._restarts, "epochs": progress.epochs}

        def write() -> None:
            write_weights(self._folder.location, weights)
            self._folder.note_result(result)

        self._write(write)
        return result

    def _save(self, progress: Progress, learner: Saveable) -> None:
        save_checkpoint(self._folder.checkpoints, Checkpoint(progress, learner.state()))
        self._save_best(progress, learner)
        self._saved_at = time.monotonic()

    def _save_best(self, progress: Progress, learner: Saveable) -> None:
        if learner.best and self._saved_best_epoch != progress.best_epoch:
            write_weights(self._folder.location, learner.best)
            self._saved_best_epoch = progress.best_epoch
