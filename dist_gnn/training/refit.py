"""`train.refit`: a second training, from the start, on all labelled examples.

Nothing is left to validate on. So it repeats the first training's epochs up to the best one, at their
learning rates, and keeps the temperature and the threshold that the first training fitted.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from dist_gnn.loader.worker import Worker
from dist_gnn.run.spec import CALIBRATION
from dist_gnn.training.epochs import train_epoch
from dist_gnn.training.planning.plan import Plan
from dist_gnn.training.recording.checkpoints import Checkpoint
from dist_gnn.training.recording.progress import Progress
from dist_gnn.training.recording.writer import RunWriter
from dist_gnn.training.setup import LoadedGraph, loaded_graph, training_parts

log = logging.getLogger("dist_gnn")


@dataclass(frozen=True)
class Refit:
    plan: Plan
    loaded: LoadedGraph

    def train(
        self, writer: RunWriter, first: Checkpoint, first_weights: dict[str, Tensor]
    ) -> tuple[dict[str, Tensor], dict[str, int]]:
        """Returns the final weights, and the `refit` entry of `result.json`.

        `first` is where the first training ended.
        """
        rates = [entry["lr"] for entry in first.progress.epochs[: max(1, first.progress.best_epoch)]]
        progress = first.refit.progress if first.refit else Progress()
        log.info("Training again on all labelled examples, for %d epoch(s).", len(rates))
        self._serve_shard_again()
        with training_parts(self.plan, self.loaded, first.refit, scores=False) as parts:
            checkpoint = partial(writer.checkpoint_refit, first, progress, parts.learner)
            for lr in rates[len(progress.epochs) :]:
                count = train_epoch(parts, progress, lr, writer, checkpoint)
                progress.close_epoch(count, None, None, self.plan.model_spec.config.train)
                log.info("refit %s", progress.last_epoch_line(""))
                checkpoint()
            with parts.learner.averaged():
                parts.evaluator.fit_task()
                weights = parts.network.weights()
        calibration = {name: first_weights[name] for name in CALIBRATION if name in first_weights}
        return weights | calibration, {"epochs": len(rates)}

    def _serve_shard_again(self) -> None:
        """Make each worker's server answer from the refit's shard. So far it served the first one."""
        hosted = self.loaded.hosted
        worker = hosted.worker
        if worker.machines > 1 and worker.serve:
            worker.serve(hosted.shard, worker.scratch)
            worker.group.barrier()


@contextmanager
def prepared_refit(plan: Plan, worker: Worker, is_restart: bool) -> Iterator[Refit | None]:
    """The run's refit, or None if it has none. Every worker calls this.

    It reads the stored graph now, because --compact may erase that version before the refit begins.
    """
    model_spec = plan.model_spec
    if not model_spec.config.train.refit:
        yield None
        return
    shard_spec = model_spec.shard_spec(plan.shard_spec.stored, model_spec.task().training_view)
    with loaded_graph(model_spec, shard_spec, worker, is_restart) as loaded:
        yield Refit(plan, loaded)
