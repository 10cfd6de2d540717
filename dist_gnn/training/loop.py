"""The training loop. It knows a graph, a task and a group of workers, and nothing of Ray."""

import logging
import math
import time
from contextlib import ExitStack
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from dist_gnn.columns import TEST, TRAIN, VAL
from dist_gnn.config import fanouts_for
from dist_gnn.errors import UserError
from dist_gnn.graph.cache import Demand, open_cache
from dist_gnn.graph.spectrum import Spectrum
from dist_gnn.graph.worker import Mounted, Worker, mount
from dist_gnn.inference.outputs import Inference
from dist_gnn.inference.saved import WEIGHTS
from dist_gnn.kernels.allocator import keep_freed_memory
from dist_gnn.sampling.prefetch import prefetched
from dist_gnn.sampling.sampler import MiniBatch, Sampler, derive_seed
from dist_gnn.tasks.task import Examples
from dist_gnn.training.checkpoints import Checkpoint, latest_checkpoint, save_checkpoint
from dist_gnn.training.learner import Learner
from dist_gnn.training.plan import Plan
from dist_gnn.training.progress import Progress
from dist_gnn.training.schedule import Schedule
from dist_gnn.training.stopwatch import Stopwatch

log = logging.getLogger("dist_gnn")

_SHORTEST_SAVED_EPOCH = 0.25  # seconds


def train(plan: Plan, worker: Worker) -> dict[str, Any]:
    """Every worker calls this, at the start and again after a failure. Each finished epoch is sent."""
    keep_freed_memory()
    with worker.group.together():
        plan.check_reachable()
    with worker.group.together():
        restarts = (
            plan.folder.note_start(worker.group.size, len(worker.teams)) if worker.group.rank == 0 else 0
        )
    with mount(plan.spec, worker) as mounted, ExitStack() as stack, torch.random.fork_rng([]):
        run = Training(plan, mounted, stack)
        run.resume()
        while not run.progress.is_finished(run.config.train):
            run.train_epoch()
            run.close_epoch(run.validate())
        result = run.final_scores() | {
            "best_epoch": run.progress.best_epoch,
            "classes": plan.card.classes,
            "workers": worker.group.size,
            "machines": len(worker.teams),
            "restarts": restarts,
            "epochs": run.progress.epochs,
        }
        with worker.group.together():
            if worker.group.rank == 0:
                plan.folder.note_result(result)
    return result


class Training:
    def __init__(self, plan: Plan, mounted: Mounted, stack: ExitStack) -> None:
        self.plan, self.mounted, self.config = plan, mounted, plan.card.config
        self.worker, self.group = mounted.worker, mounted.worker.group
        self.learner, self.progress = Learner(plan.card, self.worker), Progress()
        self.task, self.model = self.learner.task, self.learner.model
        stored, own = plan.spec.stored, mounted.shard.nodes
        with self.group.together():
            self.examples = self.task.examples(stored, own, [TRAIN])
            self.val, self.test = (
                self.task.examples(stored, self.worker.span(stored.manifest.nodes), [split])
                for split in (VAL, TEST)
            )
        self.schedule = Schedule.agree(
            len(self.examples), self.worker, self.config.train.batch_size, self.config.seed
        )
        fanouts, cache = self._fanouts(self.config.sampling.fanouts), None
        with self.group.together():
            if len(self.worker.teams) > 1 and self.config.sampling.cache:
                demand = Demand(self.examples.nodes, 1 / (self.schedule.steps * self.schedule.seats), fanouts)
                opening = open_cache(
                    mounted.view(training=True),
                    own,
                    self.config.sampling.cache,
                    demand,
                    plan.spec.key(own),
                    plan.spec.encoder.width,
                    self.worker.scratch,
                )
                cache = stack.enter_context(opening)
        reads_table = self.model.reads_table and self.worker.device.type == "cpu"
        self.sampler = Sampler(mounted.view(training=True, cache=cache), fanouts, reads_table)
        val_fanouts = self._fanouts(self.config.sampling.eval_fanouts or fanouts)
        self.val_sampler = Sampler(mounted.view(training=False), val_fanouts, reads_table)
        self.saved_at, self.saved_best = time.monotonic(), 0

    def _fanouts(self, given: list[int] | int | None) -> list[int]:
        return fanouts_for(self.model.hops, given, "sampling.fanouts")

    def resume(self) -> None:
        with self.group.together():
            checkpoint = latest_checkpoint(self.plan.folder.checkpoints)
        if checkpoint is None:
            self.model.load_state_dict(self.plan.first_weights, strict=False)
            self.model.calibrate(
                Spectrum(self.sampler.graph, self.plan.spec.stored.manifest.directed, self.worker)
            )
        else:
            self.learner.restore(checkpoint.tensors)
            self.progress = checkpoint.progress
            log.info("Resuming at epoch %d, step %d.", self.progress.epoch, self.progress.step)
        with self.group.together():
            if self.group.rank == 0:
                self.plan.folder.reset_epochs(self.progress.epochs)
                self._save_best()
        log.info(
            "Training on %s examples with %d worker(s) on %d machine(s), on the %s.",
            f"{self.schedule.total:,}",
            self.group.size,
            len(self.worker.teams),
            "GPU" if self.worker.device.type == "cuda" else "CPU",
        )
        self.saved_at = time.monotonic()

    def train_epoch(self) -> None:
        epoch, steps = self.progress.epoch, self.schedule.steps
        watch = Stopwatch(self.sampler.graph, self.learner, self.worker)
        batches = self.schedule.epoch(epoch)

        def prepare(step: int) -> tuple[MiniBatch, Tensor, int]:
            examples, seed = (
                self.examples[batches[step]],
                derive_seed(self.config.seed, epoch, step, self.worker.position),
            )
            return self.sampler.sample(examples.nodes, seed).to(self.worker.device), examples.targets, seed

        for batch, targets, seed in prefetched(prepare, range(self.progress.step, steps)):
            with watch.step(batch):
                watch.loss += self.learner.step(batch, targets, self.schedule.size(self.progress.step), seed)
                self.progress.step += 1
                log.debug("epoch %d", epoch, extra={"progress": (self.progress.step, steps)})
            if self.progress.step < steps and watch.agree(
                self._since_saved() >= self.config.cluster.checkpoint_seconds
            ):
                self._take_stock(watch)
                with self.group.together():
                    self._save()
        self._take_stock(watch)

    def _take_stock(self, watch: Stopwatch) -> None:
        self.progress.add(**watch.lap())
        if not math.isfinite(self.progress.sums["loss"]):
            raise UserError(
                f"The loss is no longer finite in epoch {self.progress.epoch}. "
                "Lower train.lr or scale the features, and start again with --overwrite."
            )

    def validate(self) -> float | None:
        """Sampled, with the same seed in every epoch."""
        self.model.eval()
        chunks = self.val.nodes.split(max(1, self.config.train.batch_size // self.group.size))

        def prepare(number: int) -> MiniBatch:
            seed = derive_seed(self.config.seed, number, self.worker.position)
            return self.val_sampler.sample(chunks[number], seed).to(self.worker.device)

        with torch.no_grad():
            outputs = [
                self.model(b.blocks, b.features, b.degrees)[0]
                for b in prefetched(prepare, range(len(chunks)))
            ]
        return self._score(torch.cat(outputs).cpu(), self.val)

    def _score(self, outputs: Tensor, examples: Examples) -> float | None:
        return self.task.scores(outputs, examples.targets, self.group, brief=True)[self.task.metric]

    def close_epoch(self, val: float | None) -> None:
        if self.progress.close_epoch(self.schedule.total, val):
            self.learner.best = self.learner.weights()
        entry = self.progress.epochs[-1]
        with self.group.together():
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
        return time.monotonic() - self.saved_at

    def _save(self) -> None:
        if self.group.rank == 0:
            save_checkpoint(self.plan.folder.checkpoints, Checkpoint(self.progress, self.learner.state()))
            self._save_best()
        self.saved_at = time.monotonic()

    def _save_best(self) -> None:
        if self.saved_best != self.progress.best_epoch:
            (self.plan.folder.location / WEIGHTS).write(safetensors.torch.save(self.learner.best))
            self.saved_best = self.progress.best_epoch

    def final_scores(self) -> dict[str, Any]:
        self.model.load_state_dict(self.learner.best)
        fanouts = self._fanouts(self.config.sampling.eval_fanouts or -1)
        inference = Inference(self.model.eval(), self.val_sampler.graph, self.mounted, fanouts)
        (outputs,) = inference.of(torch.cat([self.val.nodes, self.test.nodes]))
        val, test = outputs.split([len(self.val), len(self.test)])
        return {
            "metric": self.task.metric,
            "val": self._score(val, self.val),
            "test": self._score(test, self.test),
        }
