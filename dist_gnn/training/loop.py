"""The training loop. It knows a graph, a task and a group of workers, and nothing of Ray."""

import logging
import math
import time
from contextlib import ExitStack
from typing import Any

import torch

from dist_gnn.errors import UserError
from dist_gnn.kernels.allocator import keep_freed_memory
from dist_gnn.run.checkpoints import Checkpoint, latest_checkpoint, save_checkpoint
from dist_gnn.run.progress import Progress
from dist_gnn.run.saved import write_weights
from dist_gnn.tasks.objectives.objective import ERRORS
from dist_gnn.training.conclusion import conclude
from dist_gnn.training.feed import Feed
from dist_gnn.training.learner import Learner
from dist_gnn.training.plan import Plan
from dist_gnn.training.stopwatch import Stopwatch
from dist_gnn.workers.hosting import HostedShard, host_shard
from dist_gnn.workers.worker import Worker

log = logging.getLogger("dist_gnn")

_SHORTEST_SAVED_EPOCH = 0.25  # seconds


def train(plan: Plan, worker: Worker) -> dict[str, Any]:
    """Every worker calls this, at the start and again after a failure. Each finished epoch is sent."""
    keep_freed_memory()
    group, layout = worker.group, {"workers": worker.group.size, "machines": len(worker.workers_per_machine)}
    with group.together():
        plan.check_reachable()
    with group.together():
        restarts = plan.folder.note_start(layout) if group.rank == 0 else 0
    with host_shard(plan.shard_spec, worker) as hosted, ExitStack() as stack, torch.random.fork_rng([]):
        run = Training(plan, hosted, stack)
        run.resume()
        log.info(
            "Training with %d worker(s) on %d machine(s), on %s.",
            *layout.values(),
            worker.device.type.upper(),
        )
        while not run.progress.is_finished(run.config.train):
            examples = run.train_epoch()
            run.close_epoch(examples, run.validate())
        run.network.load_state_dict(run.learner.best)
        result = conclude(run.network, hosted, run.feed.val, run.feed.test)
        result |= {"best_epoch": run.progress.best_epoch, "classes": plan.model_spec.labels.classes}
        result |= layout | {"restarts": restarts, "epochs": run.progress.epochs}
        with group.together():
            if group.rank == 0:
                plan.check_reachable()
                write_weights(plan.folder.location, run.network.weights())
                plan.folder.note_result(result)
    return result


class Training:
    def __init__(self, plan: Plan, hosted: HostedShard, stack: ExitStack) -> None:
        self.plan, self.config, self.worker, self.group = (
            plan,
            plan.model_spec.config,
            hosted.worker,
            hosted.worker.group,
        )
        self.learner, self.progress = Learner(plan.model_spec, hosted), Progress()
        self.network, self.task = self.learner.network, self.learner.network.task
        self.feed = Feed(self.config, self.network, hosted, stack)
        self._saved_at, self._saved_best = time.monotonic(), 0

    def resume(self) -> None:
        with self.group.together():
            checkpoint = latest_checkpoint(self.plan.folder.checkpoints)
        if checkpoint is None:
            self.learner.begin(self.plan.first_weights)
        else:
            self.learner.restore(checkpoint.tensors)
            self.progress = checkpoint.progress
            log.info("Resuming at epoch %d, step %d.", self.progress.epoch, self.progress.step)
        with self.group.together():
            if self.group.rank == 0:
                self.plan.folder.reset_epochs(self.progress.epochs)
                self._save_best()
        self._saved_at = time.monotonic()

    def train_epoch(self) -> int:
        """Returns the epoch's number of examples."""
        watch = Stopwatch(self.feed.graph, self.learner, self.worker)
        schedule, steps = self.feed.epoch(self.progress.epoch, self.progress.step)
        for step in steps:
            with watch.step(step.batch):
                watch.loss += self.learner.step(step)
                self.progress.step += 1
                log.debug(
                    "epoch %d", self.progress.epoch, extra={"progress": (self.progress.step, schedule.steps)}
                )
            is_due = self._since_saved() >= self.config.cluster.checkpoint_seconds
            if self.progress.step < schedule.steps and watch.agree(is_due):
                self._take_stock(watch)
                with self.group.together():
                    self._save()
        self._take_stock(watch)
        return schedule.total

    def _take_stock(self, watch: Stopwatch) -> None:
        self.progress.add(**watch.lap())
        if not math.isfinite(self.progress.sums["loss"]):
            raise UserError(
                f"The loss is no longer finite in epoch {self.progress.epoch}. "
                "Lower train.lr or scale the features, and start again with --overwrite."
            )

    def validate(self) -> float | None:
        self.network.eval()
        with torch.no_grad():
            outputs = torch.cat([self.network(batch, examples) for batch, examples in self.feed.validation()])
        return self.task.scores(outputs, self.feed.val, self.group, brief=True)["score"]

    def close_epoch(self, examples: int, val: float | None) -> None:
        if self.progress.close_epoch(examples, val, lower_is_better=self.task.metric in ERRORS):
            self.learner.best = self.network.weights()
        entry = self.progress.epochs[-1]
        with self.group.together():
            if self.group.rank == 0:
                self.plan.check_reachable()
            if self._since_saved() >= _SHORTEST_SAVED_EPOCH or self.progress.is_finished(self.config.train):
                self._save()
            if self.group.rank == 0:
                self.plan.folder.add_epoch(entry)
                shown = "" if val is None else f"  val {self.task.metric} {val:.4f}"
                log.info(
                    "epoch %d  loss %.4f%s  %.2f s",
                    entry["epoch"],
                    entry["loss"],
                    shown,
                    entry["train_seconds"],
                )
                self.worker.send(entry)

    def _since_saved(self) -> float:
        return time.monotonic() - self._saved_at

    def _save(self) -> None:
        if self.group.rank == 0:
            self.plan.check_reachable()
            save_checkpoint(self.plan.folder.checkpoints, Checkpoint(self.progress, self.learner.state()))
            self._save_best()
        self._saved_at = time.monotonic()

    def _save_best(self) -> None:
        if self._saved_best != self.progress.best_epoch:
            write_weights(self.plan.folder.location, self.learner.best)
            self._saved_best = self.progress.best_epoch
