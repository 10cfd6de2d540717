"""Which examples make up each step."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dist_gnn.workers.worker import Worker


@dataclass(frozen=True)
class Schedule:
    """Every worker shuffles all examples alike, and keeps those that its machine holds."""

    total: int  # examples on all machines
    own: range  # this machine's, among them
    local_rank: int
    local_workers: int
    batch_size: int
    seed: int

    @classmethod
    def agree(cls, count: int, worker: Worker, batch_size: int, seed: int) -> "Schedule":
        """`count` is the number of examples on this worker's machine."""
        counts = dict(worker.group.gather((worker.machine, count)))
        first = sum(counts[machine] for machine in range(worker.machine))
        local_workers = worker.workers_per_machine[worker.machine]
        return cls(
            sum(counts.values()),
            range(first, first + count),
            worker.local_rank,
            local_workers,
            batch_size,
            seed,
        )

    @property
    def steps(self) -> int:
        return max(1, -(-self.total // self.batch_size))

    def size(self, step: int) -> int:
        """Over all workers."""
        return min(self.batch_size, self.total - step * self.batch_size)

    def epoch(self, epoch: int) -> list[Tensor]:
        """For each step, this worker's examples, as places among its machine's."""
        places = np.arange(self.total, dtype=np.min_scalar_type(-self.total - 1))
        np.random.default_rng([self.seed, epoch]).shuffle(places)
        steps = torch.from_numpy(places[self.own.start : self.own.stop]).long() // self.batch_size
        batches = steps.argsort(stable=True).split(torch.bincount(steps, minlength=self.steps).tolist())
        # Neighbouring examples share neighbours, so a worker takes a run of them.
        return [batch.tensor_split(self.local_workers)[self.local_rank] for batch in batches]
