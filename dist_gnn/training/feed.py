"""A worker's supply of mini-batches."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from dist_gnn.columns import TEST, TRAIN, VAL
from dist_gnn.config import Config, fanouts_for
from dist_gnn.graph.batch import MiniBatch
from dist_gnn.graph.device import Placement
from dist_gnn.graph.remote import Cache
from dist_gnn.run.network import Network
from dist_gnn.sampling.prefetch import prefetched
from dist_gnn.sampling.sampler import Sampler, derive_seed
from dist_gnn.tasks.examples import Examples
from dist_gnn.training.cache import SamplingLoad, as_cache, open_cache, own_visit_rates
from dist_gnn.training.schedule import Schedule
from dist_gnn.workers.hosting import HostedShard

log = logging.getLogger("dist_gnn")


@dataclass(frozen=True)
class Step:
    batch: MiniBatch
    examples: Examples
    total: int  # examples on all workers
    seed: int


class Feed:
    """Every worker makes one, and asks it for the same things in the same order."""

    def __init__(self, config: Config, network: Network, hosted: HostedShard, stack: ExitStack) -> None:
        self._config, self._task, self._hosted, self._worker = config, network.task, hosted, hosted.worker
        stored, group, hops = hosted.shard_spec.stored, hosted.worker.group, network.model.hops
        with group.together():
            self.train = self._task.examples(stored, hosted.shard.nodes, [TRAIN])
            span = self._worker.span(stored.manifest.nodes)
            self.val, self.test = (
                self._task.for_scoring(stored, self._task.examples(stored, span, [s])) for s in (VAL, TEST)
            )
        self._fanouts = fanouts_for(hops, config.sampling.fanouts, "sampling.fanouts")
        self._val_fanouts = fanouts_for(
            hops, config.sampling.eval_fanouts or self._fanouts, "sampling.eval_fanouts"
        )
        schedule = self._schedule(self.train)
        load = SamplingLoad(self.train.nodes, 1 / (schedule.steps * schedule.local_workers), self._fanouts)
        with group.together():
            placed = self._place(load)
            self.graph = hosted.view(True, self._cache(load, placed, stack), placed)
        self._whole, self._reads_table = hosted.view(False, None, placed), network.model.reads_table

    def _place(self, load: SamplingLoad) -> Placement | None:
        shard, share, device = self._hosted.shard, self._config.cluster.gpu_features, self._worker.device
        if device.type == "cpu" and share == "auto":
            return None
        heat = partial(own_visit_rates, self._hosted, load)
        placed = Placement.choose(
            shard, self._worker.scratch, device, None if share == "auto" else share, heat
        )
        log.info(
            "On the device: %.0f%% of the features, %s the edges.",
            100 * placed.share,
            "and" if placed.structure else "but not",
        )
        return placed

    def _cache(self, load: SamplingLoad, placed: Placement | None, stack: ExitStack) -> Cache | None:
        if len(self._worker.workers_per_machine) == 1 or not self._config.sampling.cache:
            return None
        arrays = stack.enter_context(open_cache(self._hosted, self._config.sampling.cache, load))
        return as_cache(
            arrays,
            self._hosted.shard.graph_nodes,
            self._worker.device,
            placed is None or (placed.share == 1 and arrays["features"].nbytes <= placed.room),
        )

    def _schedule(self, examples: Examples) -> Schedule:
        return Schedule.agree(len(examples), self._worker, self._config.train.batch_size, self._config.seed)

    def epoch(
        self, epoch: int, first_step: int = 0, stop: int | None = None
    ) -> tuple[Schedule, Iterator[Step]]:
        examples, graph = self._task.epoch(self._hosted.shard_spec.stored, self.train, self.graph, epoch)
        sampler = Sampler(graph, self._fanouts, self._reads_table, self._config.sampling.method == "labor")
        schedule, device = self._schedule(examples), self._worker.device
        rows = schedule.epoch(epoch)

        def prepare(step: int) -> Step:
            own, seed = (
                examples[rows[step]],
                derive_seed(self._config.seed, epoch, step, self._worker.position),
            )
            return Step(sampler.sample(own.nodes, seed), own.to(device), schedule.size(step), seed)

        return schedule, prefetched(prepare, range(schedule.steps)[first_step:stop], device)

    def validation(self) -> Iterator[tuple[MiniBatch, Examples]]:
        """Sampled, with the same seed in every epoch."""
        sampler, size = (
            Sampler(self._whole, self._val_fanouts, self._reads_table),
            max(1, self._config.train.batch_size // self._worker.group.size),
        )

        def prepare(start: int) -> tuple[MiniBatch, Examples]:
            own, seed = (
                self.val[start : start + size],
                derive_seed(self._config.seed, start, self._worker.position),
            )
            return sampler.sample(own.nodes, seed), own.to(self._worker.device)

        return prefetched(prepare, range(0, max(1, len(self.val)), size), self._worker.device)
