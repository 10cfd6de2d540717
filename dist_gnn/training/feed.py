"""A worker's supply of mini-batches."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch

from dist_gnn.loader.examples.examples import Examples
from dist_gnn.loader.hosting import HostedShard
from dist_gnn.loader.prefetch import Result, prefetched
from dist_gnn.loader.sampler import MiniBatch, Sampler, derive_seed
from dist_gnn.loader.schedule import Periods, Schedule
from dist_gnn.loader.worker import Group
from dist_gnn.tasks.recommend.candidates import Candidates
from dist_gnn.tasks.task import Task
from dist_gnn.training.outer import Hops


@dataclass(frozen=True)
class Step:
    batch: MiniBatch
    examples: Examples | Candidates
    total: int  # examples on all workers
    seed: int


class Feed:
    """Samples a worker's mini-batches. Every worker must make the same calls, in the same order."""

    def __init__(
        self,
        task: Task,
        hosted: HostedShard,
        train: Mapping[range, Examples],
        training: Hops,
        scoring: Hops,
    ) -> None:
        """`train` maps each range of nodes that this machine owns to its training examples."""
        self.training = training
        self.scoring = scoring
        self._task = task
        self._config = task.config
        self.hosted = hosted
        self._worker = hosted.worker
        self._train = train

    def epoch(
        self, epoch: int, first_step: int = 0, stop: int | None = None
    ) -> tuple[Schedule, Iterator[Step]]:
        config = self._config
        by_run = {}
        for run, train in self._train.items():
            by_run[run], view = self._task.epoch(self.hosted.shard_spec.stored, train, epoch)
        examples = Examples.join(list(by_run.values()))
        sampler = self.training.sampler(self.hosted.graph(view), config.sampling.method == "labor")
        schedule = Schedule.agree(by_run, self._worker, config.train.batch_size, config.seed)
        if len(starts := self._task.periods(self.hosted.shard_spec.stored)):
            schedule = replace(schedule, periods=Periods.agree(by_run, starts, self._worker.group))
        rows = schedule.epoch(epoch)
        complete = self._task.completer(self.hosted.shard_spec.stored, epoch)

        def prepare(step: int) -> Step:
            own = complete(examples[rows[step]], step)
            seed = derive_seed(config.seed, epoch, step, self._worker.position)
            batch = sampler.sample(own.nodes, seed, times=own.node_times)
            return Step(batch, own.to(self._worker.device), schedule.size(step), seed)

        steps = range(schedule.steps)[first_step:stop]
        return schedule, self._prefetched(prepare, steps, sampler, lambda step: step.batch.size)

    def validation(self, examples: Examples) -> Iterator[tuple[MiniBatch, Examples]]:
        """The validation batches, which are sampled with the same seed in every epoch."""
        sampler = self.scoring.sampler(self.hosted.graph(self._task.scoring_view))
        size = max(1, self._config.train.batch_size // self._worker.group.size)

        def prepare(start: int) -> tuple[MiniBatch, Examples]:
            own = self._task.with_history(self.hosted.shard_spec.stored, examples[start : start + size])
            seed = derive_seed(self._config.seed, start, self._worker.position)
            return sampler.sample(own.nodes, seed, times=own.node_times), own.to(self._worker.device)

        starts = range(0, max(1, len(examples)), size)
        return self._prefetched(prepare, starts, sampler, lambda pair: pair[0].size)

    def _prefetched(
        self, prepare: Callable[[int], Result], items: range, sampler: Sampler, size: Callable[[Result], int]
    ) -> Iterator[Result]:
        on_gpu = sampler.graph.edges.device.type == "cuda"
        return prefetched(prepare, items, self._worker.device, self._worker.machines > 1, size, on_gpu)


class Stopwatch:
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
        own = {
            "train_seconds": total,
            "sampling_seconds": self._sampling,
            "fetching_seconds": self._fetching,
            "computing_seconds": total - self._sampling - self._fetching - waiting,
            "waiting_seconds": waiting,
        }
        means = self._group.sum(torch.tensor(list(own.values()), dtype=torch.float64)) / self._group.size
        self._restart()
        return dict(zip(own, means.tolist(), strict=True))
