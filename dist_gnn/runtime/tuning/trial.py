"""One trial: a run that is stopped from outside, so it never scores the test split."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from pydantic import BaseModel

from dist_gnn.config import Config, TrainConfig
from dist_gnn.errors import UserError
from dist_gnn.events import Advanced, announce, listening
from dist_gnn.failures import Failure
from dist_gnn.files import Location
from dist_gnn.run.folder import STATUS, read_run
from dist_gnn.runtime.training import planned, run_plan
from dist_gnn.tasks.objectives.objective import LOWER_IS_BETTER
from dist_gnn.training.recording.logs import logged_epochs
from dist_gnn.training.recording.progress import Progress

log = logging.getLogger("dist_gnn")

FINISHED, DROPPED, PAUSED = "finished", "dropped", "out of time"
_LEAST_EPOCHS = 4  # before a trial can be dropped
_LEAST_STEPS = 100
_RECORD_SECONDS = 5


class Trial(BaseModel):
    """What is kept of a trial. Its run is kept only while it is the best."""

    number: int
    parent: int | None = None  # the trial whose settings it changes
    change: str
    step: int = -1  # the change's place among `moves.steps`
    settings: dict[str, Any]  # those that differ from the given config
    sign: int = 1  # -1 if a lower score is better
    val: float | None = None
    epochs: int = 0
    seconds: float = 0
    ended: str | None = None
    failures: list[str] = []  # that made its workers start again, in its last job
    clock: float = 0  # the seconds that the whole search had taken when this was written


class _StopError(Exception):
    pass


@contextmanager
def quiet(level: int = logging.ERROR) -> Iterator[None]:
    """Inside this block, dist-gnn logs nothing below `level`."""
    before = log.level
    log.setLevel(max(level, before))
    try:
        yield
    finally:
        log.setLevel(before)


def endless(config: Config) -> Config:
    """The config of a trial's run, which is stopped from outside. A cosine still needs its last epoch."""
    epochs = config.train.epochs if config.train.schedule == "cosine" else 10**9
    return config.changed({"train.epochs": epochs, "train.patience": None, "train.refit": False})


def is_hopeless(scores: Sequence[float], record: float) -> bool:
    """Whether a trial would miss the record even if the later half of its epochs brought their gain again."""
    best = max(scores)
    return 2 * best - max(scores[: len(scores) // 2]) < record


@dataclass
class TrialJob:
    """A trial and its limits. It may be sent to another machine."""

    trial: Trial
    config: Config  # its `output` is the trial's own run
    leader: Trial | None  # the best of the other trials
    seconds: float  # the most that it may take now
    began: float  # as `time.time()`: when the search would have begun, had it never been interrupted
    deadline: float

    def save(self) -> None:
        self.trial.clock = time.time() - self.began
        Location(f"{self.config.output}.json").write(self.trial.model_dump_json().encode())

    def _judge(self, epochs: list[dict[str, Any]], settings: TrainConfig) -> None:
        """Note the trial's best score, and stop the trial if it has finished or is hopeless."""
        trial = self.trial
        if epochs[-1]["val"] is None:
            raise UserError(
                "`tune` chooses by validation score, and there is none. Give some examples the split 'val'."
            )
        scores = [trial.sign * entry["val"] for entry in epochs]
        trial.val, trial.epochs = trial.sign * max(scores), len(epochs)
        progress = Progress(epochs=epochs, best_epoch=1 + scores.index(max(scores)))
        if progress.reason_to_stop(settings):
            raise _StopError(FINISHED)
        if self.leader and self.leader.val is not None:
            # Deep stacks start slowly, so a trial gets half of the epochs that the leader took.
            is_early = len(epochs) < max(_LEAST_EPOCHS, self.leader.epochs / 2)
            is_early |= sum(entry["steps"] for entry in epochs) < _LEAST_STEPS
            if not is_early and is_hopeless(scores, trial.sign * self.leader.val):
                raise _StopError(DROPPED)

    def _failures_since(self, start: float) -> list[str]:
        """Why the trial's workers restarted after `start`. The search reports this, as a trial is quiet."""
        status = read_run(Location(self.config.output), lambda files: files.parsed(STATUS))
        failures = (Failure(**fields) for fields in status.get("restart_causes", ()))
        return [
            str(failure)
            for failure in failures
            if failure.traceback and datetime.fromisoformat(failure.time).timestamp() > start
        ]

    def run(self) -> Trial:
        """Train, or go on training, until the trial has finished, is dropped or is out of time."""
        trial = self.trial
        started = time.time()
        outside = copy_context()  # has the caller's listener, which shows the search's progress
        before = trial.seconds
        epochs = logged_epochs(Location(self.config.output))

        def on_step(_: Advanced) -> None:
            now = time.time()
            trial.seconds = before + now - started
            if now - self.began > trial.clock + _RECORD_SECONDS:
                self.save()
            activity = f"trial {trial.number}, epoch {trial.epochs + 1}; seconds"
            outside.run(announce, Advanced(activity, int(now - self.began), int(self.deadline - self.began)))
            if now > self.deadline or (now > started + self.seconds and (trial.epochs or trial.parent)):
                raise _StopError(PAUSED)

        def on_epoch(entry: dict[str, Any]) -> None:
            epochs[entry["epoch"] - 1 :] = [entry]
            self._judge(epochs, settings)

        trial.ended = None
        self.save()
        try:
            with (
                quiet(logging.ERROR if trial.parent or trial.epochs else logging.WARNING),
                listening(on_step),
            ):
                plan = planned(endless(self.config), overwrite=False)
                metric = plan.model_spec.config.train.metric
                settings = self.config.train.model_copy(update={"metric": metric})
                trial.sign = -1 if metric in LOWER_IS_BETTER else 1
                self._judge(run_plan(plan, on_epoch)["epochs"], settings)  # a cosine had no epoch left
        except _StopError as stop:
            trial.ended = str(stop)
        except UserError as error:
            if trial.parent is None:
                raise
            trial.val, trial.ended = None, f"failed: {error}"
        trial.failures = self._failures_since(started)
        trial.seconds = before + time.time() - started
        self.save()
        return trial
