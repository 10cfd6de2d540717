"""A worker's supply of mini-batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dist_gnn.graph.batch import MiniBatch
from dist_gnn.run.network import Network
from dist_gnn.sampling.prefetch import prefetched
from dist_gnn.sampling.sampler import Sampler, derive_seed
from dist_gnn.tasks.examples import Examples
from dist_gnn.training.schedule import Schedule
from dist_gnn.workers.hosting import HostedShard


@dataclass(frozen=True)
class Step:
    batch: MiniBatch
    examples: Examples
    total: int  # examples on all workers
    seed: int


class Feed:
    """Every worker makes one, and asks it for the same things in the same order."""

    def __init__(
        self, network: Network, hosted: HostedShard, train: Examples, fanouts: Sequence[int]
    ) -> None:
        """`train` holds the training examples of this worker's machine."""
        self._task = network.task
        self._config = network.task.config
        self._reads_table = network.model.reads_table
        self._hosted = hosted
        self._worker = hosted.worker
        self._train = train
        self._fanouts = fanouts

    def epoch(
        self, epoch: int, first_step: int = 0, stop: int | None = None
    ) -> tuple[Schedule, Iterator[Step]]:
        config = self._config
        examples, view = self._task.epoch(self._hosted.shard_spec.stored, self._train, epoch)
        labor = config.sampling.method == "labor"
        sampler = Sampler(self._hosted.graph(view), self._fanouts, self._reads_table, labor)
        schedule = Schedule.agree(len(examples), self._worker, config.train.batch_size, config.seed)
        rows = schedule.epoch(epoch)

        def prepare(step: int) -> Step:
            own = examples[rows[step]]
            seed = derive_seed(config.seed, epoch, step, self._worker.position)
            batch = sampler.sample(own.nodes, seed)
            return Step(batch, own.to(self._worker.device), schedule.size(step), seed)

        return schedule, prefetched(prepare, range(schedule.steps)[first_step:stop], self._worker.device)

    def validation(self, examples: Examples) -> Iterator[tuple[MiniBatch, Examples]]:
        """Sampled with the same seed in every epoch."""
        fanouts = self._config.sampling.eval_fanouts or self._fanouts
        assert not isinstance(fanouts, int), "a plan has a fanout for each hop"
        sampler = Sampler(self._hosted.graph(self._task.scoring_view), fanouts, self._reads_table)
        size = max(1, self._config.train.batch_size // self._worker.group.size)

        def prepare(start: int) -> tuple[MiniBatch, Examples]:
            own = examples[start : start + size]
            seed = derive_seed(self._config.seed, start, self._worker.position)
            return sampler.sample(own.nodes, seed), own.to(self._worker.device)

        return prefetched(prepare, range(0, max(1, len(examples)), size), self._worker.device)
