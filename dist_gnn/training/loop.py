"""The training loop. Every worker runs it, at the start and again after a failure."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from dist_gnn.events import Advanced, announce
from dist_gnn.kernels.hardware import return_freed_memory
from dist_gnn.loader.worker import Worker
from dist_gnn.run.spec import CALIBRATION
from dist_gnn.training.feed import Stopwatch
from dist_gnn.training.planning.plan import Plan
from dist_gnn.training.recording.checkpoints import Checkpoint
from dist_gnn.training.recording.output import OpenRun
from dist_gnn.training.recording.progress import Progress, is_better
from dist_gnn.training.recording.writer import RunWriter
from dist_gnn.training.setup import SetUp, TrainingParts, prepared_refit, set_up

log = logging.getLogger("dist_gnn")


def train(plan: Plan, run: OpenRun, worker: Worker) -> dict[str, Any]:
    config = plan.model_spec.config
    with (
        RunWriter(run, worker, config.cluster.checkpoint_seconds) as writer,
        prepared_refit(plan, worker, writer.is_restart) as set_up_refit,
    ):
        checkpoint = writer.checkpoint_found
        with set_up(plan, worker, checkpoint, writer.is_restart) as parts:
            progress = checkpoint.progress if checkpoint else _begin(plan, parts)
            if checkpoint:
                log.info("Resuming at epoch %d, step %d.", progress.epoch, progress.step)
            writer.rewind(progress, parts.learner)
            log.info("Training with %s.", worker.layout)
            if not progress.reason_to_stop(config.train):
                checkpoint = None  # more epochs outdate any refit that it holds
            reason = _train_until_done(parts, progress, writer)
            if config.train.refit:
                checkpoint = checkpoint or Checkpoint(progress, parts.learner.state())
            scores = _final_scores(parts, progress) | {
                "stopped": plan.stopped or reason,
                "hidden": _describe_hidden(plan, parts),
                "classes": plan.model_spec.labels.classes,
                "warnings": plan.model_spec.warnings,
            }
            weights = parts.network.weights()
        if set_up_refit and checkpoint:
            weights, scores["refit"] = _refit(plan, set_up_refit, writer, checkpoint, weights)
        return writer.finish(progress, weights, scores)


def _train_until_done(parts: TrainingParts, progress: Progress, writer: RunWriter) -> str:
    """Returns why it stopped."""
    settings, learner = parts.network.task.config.train, parts.learner
    while not (reason := progress.reason_to_stop(settings)):
        learner.set_lr(progress.lr(settings))
        count = _train_epoch(parts, progress, writer, partial(writer.checkpoint, progress, learner))
        with learner.averaged():
            if progress.close_epoch(count, *parts.evaluator.validate(), settings):
                learner.keep_as_best()
        if progress.epochs[-1]["train_seconds"] > 1:  # the heap fragments, and refilling it takes less
            return_freed_memory()
        log.info("%s", progress.last_epoch_line(parts.network.task.metric))
        writer.end_epoch(progress, learner, is_last=bool(progress.reason_to_stop(settings)))
    log.info("Stopped: %s.", reason)
    return reason


def _refit(
    plan: Plan, set_up_refit: SetUp, writer: RunWriter, scored: Checkpoint, best: dict[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, int]]:
    """Train again from the start, on all labelled examples. Returns the weights, and what was done.

    Nothing is left to validate on. So it repeats the epochs up to the best one, at their learning rates,
    and keeps the temperature and the threshold of the `best` weights.
    """
    rates = [entry["lr"] for entry in scored.progress.epochs[: max(1, scored.progress.best_epoch)]]
    progress = scored.refit.progress if scored.refit else Progress()
    log.info("Training again on all labelled examples, for %d epoch(s).", len(rates))
    with set_up_refit(scored.refit) as parts:
        save = partial(writer.checkpoint_refit, scored, progress, parts.learner)
        for lr in rates[len(progress.epochs) :]:
            parts.learner.set_lr(lr)
            count = _train_epoch(parts, progress, writer, save)
            progress.close_epoch(count, None, None, plan.model_spec.config.train)
            log.info("refit %s", progress.last_epoch_line(""))
            save()
        with parts.learner.averaged():
            parts.evaluator.fit_task()
            weights = parts.network.weights() | {name: best[name] for name in CALIBRATION if name in best}
    return weights, {"epochs": len(rates)}


def _describe_hidden(plan: Plan, parts: TrainingParts) -> str:
    """What training did not see, in words."""
    task = parts.network.task
    if task.objective.labels.has_times:
        return "each example's future"
    if plan.model_spec.held_out_up_to is not None:
        return "some held-out nodes, and only those are scored"
    if task.training_view.hides_nodes or task.training_view.hides_held_out_edges:
        return f"all held-out {task.trains_on}"
    return "only the held-out labels"


def _final_scores(parts: TrainingParts, progress: Progress) -> dict[str, Any]:
    """Load the weights that the run keeps, and return their final scores.

    These are the best epoch's weights. A fine-tuned run keeps its starting weights instead, unless the best
    epoch beats them. Both are scored again for this, because validation during training was sampled.
    """

    def scored(weights: dict[str, Tensor], epoch: int) -> dict[str, Any]:
        parts.network.load_state_dict(weights)
        return parts.evaluator.conclude() | {"best_epoch": epoch}

    learner = parts.learner
    if progress.start_val is None:
        return scored(learner.best, progress.best_epoch)
    start = scored(learner.start, 0)
    weights = parts.network.weights()
    best = scored(learner.best, progress.best_epoch) if progress.best_epoch else start
    if not is_better(best["val"], start["val"], parts.network.task.config.train):
        log.warning("No epoch beat the starting model on validation, so this run keeps that one.")
        parts.network.load_state_dict(weights)
        best = start
    return best | {"start_val": start["val"]}


def _train_epoch(
    parts: TrainingParts, progress: Progress, writer: RunWriter, checkpoint: Callable[[], None]
) -> int:
    """Take the current epoch's remaining steps. Returns the number of examples in the whole epoch."""
    stopwatch = Stopwatch(parts.hosted.worker.group)
    parts.hosted.machines.traffic.take()  # forget what set-up and validation fetched
    schedule, steps = parts.feed.epoch(progress.epoch, progress.step)
    for step in stopwatch.timing(steps):
        is_due = parts.learner.step(step, vote=writer.wants_checkpoint)
        progress.step += 1
        announce(Advanced(f"epoch {progress.epoch}", progress.step, schedule.steps))
        if is_due and progress.step < schedule.steps:
            _settle(parts, progress, stopwatch)
            checkpoint()
    _settle(parts, progress, stopwatch)
    return schedule.total


def _settle(parts: TrainingParts, progress: Progress, stopwatch: Stopwatch) -> None:
    """Add all workers' loss, seconds and fetched bytes since the last call to the epoch's sums.

    Afterwards all workers have the same model, so any of them may score or save it.
    """
    parts.learner.agree_on_buffers()
    progress.add(loss=parts.learner.take_loss(), **stopwatch.lap())
    progress.add(remote_bytes=parts.hosted.worker.group.total(parts.hosted.machines.traffic.take()))


def _begin(plan: Plan, parts: TrainingParts) -> Progress:
    progress = Progress(start_val=parts.evaluator.validate()[0] if plan.first_weights else None)
    if progress.start_val is not None:
        log.info("The starting model has val %s %.4f.", parts.network.task.metric, progress.start_val)
        parts.learner.keep_as_best()
        parts.learner.start = parts.learner.best
    return progress
