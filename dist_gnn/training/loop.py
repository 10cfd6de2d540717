"""The training loop. Every worker runs it, at the start and again after a failure."""

import logging
from functools import partial
from typing import Any

from torch import Tensor

from dist_gnn.kernels.backend import has_dgl
from dist_gnn.kernels.hardware import return_freed_memory
from dist_gnn.loader.worker import Worker
from dist_gnn.training.distributions import Distributions, SampleScores
from dist_gnn.training.epochs import train_epoch
from dist_gnn.training.planning.plan import Plan
from dist_gnn.training.recording.checkpoints import Checkpoint
from dist_gnn.training.recording.output import OpenRun
from dist_gnn.training.recording.progress import Progress, is_better
from dist_gnn.training.recording.writer import RunWriter
from dist_gnn.training.refit import prepared_refit
from dist_gnn.training.setup import TrainingParts, set_up

log = logging.getLogger("dist_gnn")


def train(plan: Plan, run: OpenRun, worker: Worker) -> dict[str, Any]:
    """Train the planned run from its latest checkpoint to the end. Returns the run's result."""
    config = plan.model_spec.config
    with (
        RunWriter(run, worker, config.cluster.checkpoint_seconds) as writer,
        prepared_refit(plan, worker, writer.is_restart) as refit,
    ):
        checkpoint = writer.checkpoint_found
        with set_up(plan, worker, checkpoint, writer.is_restart) as parts:
            progress = checkpoint.progress if checkpoint else _begin(plan, parts)
            if checkpoint:
                log.info("Resuming at epoch %d, step %d.", progress.epoch, progress.step)
            writer.rewind(progress, parts.learner)
            log.info("Training with %s.", worker.layout)
            if not has_dgl():
                log.info("DGL is not installed, so torch's kernels are in use.")
            if not progress.reason_to_stop(config.train):
                checkpoint = None  # training goes on, so any refit in the checkpoint is out of date
            reason = _train_until_done(parts, progress, writer)
            if refit:
                checkpoint = checkpoint or Checkpoint(progress, parts.learner.state())
            sample = Distributions(
                plan.model_spec, parts.hosted, parts.network.task, parts.feed.train.values()
            )
            scores, sample_scores = _final_scores(parts, progress, sample)
            distributions = sample.encoded(sample_scores)
            scores |= {
                "stopped": plan.stopped or reason,
                "hidden": _describe_hidden(plan, parts),
                "classes": plan.model_spec.labels.classes,
                "warnings": plan.model_spec.warnings,
            }
            weights = parts.network.weights()
        if refit and checkpoint:
            weights, scores["refit"] = refit.train(writer, checkpoint, weights)
        return writer.finish(progress, weights, scores, distributions)


def _train_until_done(parts: TrainingParts, progress: Progress, writer: RunWriter) -> str:
    """Train and validate, an epoch at a time. Returns the reason for stopping."""
    settings, learner = parts.network.task.config.train, parts.learner
    while not (reason := progress.reason_to_stop(settings)):
        checkpoint = partial(writer.checkpoint, progress, learner)
        count = train_epoch(parts, progress, progress.lr(settings), writer, checkpoint)
        with learner.averaged():
            if progress.close_epoch(count, *parts.evaluator.validate(), settings):
                learner.keep_as_best()
        if progress.epochs[-1]["train_seconds"] > 10:  # a long epoch fragments the heap
            return_freed_memory()
        log.info("%s", progress.last_epoch_line(parts.network.task.metric))
        writer.end_epoch(progress, learner, is_last=bool(progress.reason_to_stop(settings)))
    log.info("Stopped: %s.", reason)
    return reason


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


def _final_scores(
    parts: TrainingParts, progress: Progress, sample: Distributions
) -> tuple[dict[str, Any], SampleScores]:
    """Load the weights that the run keeps, and return their final scores.

    These are the best epoch's weights. A fine-tuned run keeps its starting weights instead, unless the best
    epoch beats them. Both are scored again for this, because validation during training was sampled.
    """

    def scored(weights: dict[str, Tensor], epoch: int) -> tuple[dict[str, Any], SampleScores]:
        parts.network.load_state_dict(weights)
        scores, sample_scores = parts.evaluator.conclude(sample)
        return scores | {"best_epoch": epoch}, sample_scores

    learner = parts.learner
    if progress.start_val is None:
        return scored(learner.best, progress.best_epoch)
    start = scored(learner.start, 0)
    weights = parts.network.weights()
    best = scored(learner.best, progress.best_epoch) if progress.best_epoch else start
    if not is_better(best[0]["val"], start[0]["val"], parts.network.task.config.train):
        log.warning("No epoch beat the starting model on validation, so this run keeps the starting model.")
        parts.network.load_state_dict(weights)
        best = start
    return best[0] | {"start_val": start[0]["val"]}, best[1]


def _begin(plan: Plan, parts: TrainingParts) -> Progress:
    """The progress of a run without a checkpoint. Inherited weights are scored first, as the ones to beat."""
    progress = Progress(start_val=parts.evaluator.validate()[0] if plan.first_weights else None)
    if progress.start_val is not None:
        log.info("The starting model has val %s %.4f.", parts.network.task.metric, progress.start_val)
        parts.learner.keep_as_best()
        parts.learner.start = parts.learner.best
    return progress
