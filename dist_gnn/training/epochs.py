"""Taking the steps of one epoch, and adding up their loss and their time."""

import time
from collections.abc import Callable, Iterable, Iterator

import torch

from dist_gnn.events import Advanced, announce
from dist_gnn.loader.batches import Step
from dist_gnn.loader.worker import Group
from dist_gnn.training.recording.progress import Progress
from dist_gnn.training.recording.writer import RunWriter
from dist_gnn.training.setup import TrainingParts


class _Stopwatch:
    """Divides training's seconds into sampling, fetching, computing and waiting for other workers."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._restart()

    def _restart(self) -> None:
        self._started = time.perf_counter()
        self._waited_before = self._group.waiting_seconds
        self._sampling = 0.0
        self._fetching = 0.0

    def timing(self, steps: Iterable[Step]) -> Iterator[Step]:
        """Yield `steps`, and time the wait for each. Sampling that overlaps computing is not counted."""
        asked_at = time.perf_counter()
        for step in steps:
            waited = time.perf_counter() - asked_at
            share = step.batch.sampling_seconds / (step.batch.sampling_seconds + step.batch.fetching_seconds)
            self._sampling += waited * share
            self._fetching += waited * (1 - share)
            yield step
            asked_at = time.perf_counter()

    def lap(self) -> dict[str, float]:
        """The seconds since the last lap, as means over the workers. Every worker calls this."""
        total = time.perf_counter() - self._started
        waiting = self._group.waiting_seconds - self._waited_before
        seconds = {
            "train_seconds": total,
            "sampling_seconds": self._sampling,
            "fetching_seconds": self._fetching,
            "computing_seconds": total - self._sampling - self._fetching - waiting,
            "waiting_seconds": waiting,
        }
        means = self._group.sum(torch.tensor(list(seconds.values()), dtype=torch.float64)) / self._group.size
        self._restart()
        return dict(zip(seconds, means.tolist(), strict=True))


def train_epoch(
    parts: TrainingParts, progress: Progress, lr: float, writer: RunWriter, checkpoint: Callable[[], None]
) -> int:
    """Take the current epoch's remaining steps. Returns the number of examples in the whole epoch."""
    parts.learner.set_lr(lr)
    stopwatch = _Stopwatch(parts.hosted.worker.group)
    parts.hosted.machines.traffic.take()  # forget what set-up and validation fetched
    schedule, steps = parts.feed.epoch(progress.epoch, progress.step)
    for step in stopwatch.timing(steps):
        is_checkpoint_due = parts.learner.step(step, vote=writer.wants_checkpoint)
        progress.step += 1
        announce(Advanced(f"epoch {progress.epoch}", progress.step, schedule.steps))
        if is_checkpoint_due and progress.step < schedule.steps:
            _synchronise(parts, progress, stopwatch)
            checkpoint()
    _synchronise(parts, progress, stopwatch)
    return schedule.total


def _synchronise(parts: TrainingParts, progress: Progress, stopwatch: _Stopwatch) -> None:
    """Add all workers' loss, seconds and fetched bytes since the last call to the epoch's sums.

    Afterwards all workers have the same model, so any of them may score or save it.
    """
    parts.learner.agree_on_buffers()
    progress.add(loss=parts.learner.take_loss(), **stopwatch.lap())
    progress.add(remote_bytes=parts.hosted.worker.group.total(parts.hosted.machines.traffic.take()))
