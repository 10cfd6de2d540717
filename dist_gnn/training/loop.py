"""The training loop. Every worker runs it, at the start and again after a failure."""

import logging
from typing import Any

from dist_gnn.events import Advanced, announce
from dist_gnn.run.checkpoints import Checkpoint
from dist_gnn.run.progress import Progress
from dist_gnn.run.writer import RunWriter
from dist_gnn.tasks.objectives.objective import ERRORS
from dist_gnn.training.plan import Plan
from dist_gnn.training.setup import Parts, set_up
from dist_gnn.training.stopwatch import Stopwatch
from dist_gnn.workers.worker import Worker

log = logging.getLogger("dist_gnn")


def train(plan: Plan, worker: Worker) -> dict[str, Any]:
    config = plan.model_spec.config
    writer = RunWriter(plan.output, worker, config.cluster.checkpoint_seconds)
    checkpoint = writer.latest_checkpoint()
    with set_up(plan, worker, checkpoint, writer.is_restart) as parts:
        metric = parts.network.task.metric
        progress = _resume(checkpoint, parts, writer)
        log.info("Training with %s.", worker.layout)
        while not progress.is_finished(config.train):
            count = _train_epoch(parts, progress, writer)
            val = parts.evaluator.validate()
            is_best = progress.close_epoch(count, val, lower_is_better=metric in ERRORS)
            if is_best:
                parts.learner.keep_as_best()
            log.info("%s", progress.last_epoch_line(metric))
            writer.end_epoch(progress, parts.learner, is_last=progress.is_finished(config.train))
        parts.network.load_state_dict(parts.learner.best)
        scores = parts.evaluator.conclude()
        scores |= {"best_epoch": progress.best_epoch, "classes": plan.model_spec.labels.classes}
        return writer.finish(progress, parts.network.weights(), scores)


def _train_epoch(parts: Parts, progress: Progress, writer: RunWriter) -> int:
    """The steps that are left of the current epoch. Returns its number of examples."""
    stopwatch = Stopwatch(parts.hosted.worker.group)
    parts.hosted.machines.traffic.take()  # forget what set-up and validation fetched
    schedule, steps = parts.feed.epoch(progress.epoch, progress.step)
    for step in stopwatch.timing(steps):
        is_due = parts.learner.step(step, vote=writer.wants_checkpoint)
        progress.step += 1
        announce(Advanced(f"epoch {progress.epoch}", progress.step, schedule.steps))
        if is_due and progress.step < schedule.steps:
            _add_up(parts, progress, stopwatch)
            writer.checkpoint(progress, parts.learner)
    _add_up(parts, progress, stopwatch)
    return schedule.total


def _add_up(parts: Parts, progress: Progress, stopwatch: Stopwatch) -> None:
    """Add to the epoch's sums. Each figure covers all workers, since the last call."""
    progress.add(loss=parts.learner.take_loss(), **stopwatch.lap())
    progress.add(remote_bytes=parts.hosted.worker.group.total(parts.hosted.machines.traffic.take()))


def _resume(checkpoint: Checkpoint | None, parts: Parts, writer: RunWriter) -> Progress:
    progress = checkpoint.progress if checkpoint else Progress()
    if checkpoint:
        log.info("Resuming at epoch %d, step %d.", progress.epoch, progress.step)
    writer.rewind(progress, parts.learner)
    return progress
