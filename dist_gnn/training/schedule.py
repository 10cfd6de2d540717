"""Which examples make up each step."""

from collections.abc import Mapping, Sized
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dist_gnn.store.ranges import Ranges
from dist_gnn.workers.worker import Worker


@dataclass(frozen=True)
class Schedule:
    """Every worker shuffles all examples alike, and keeps those that its machine holds."""

    total: int  # examples on all machines
    own: Ranges  # this machine's, among them
    local_rank: int
    local_workers: int
    batch_size: int
    seed: int

    @classmethod
    def agree(cls, examples: Mapping[range, Sized], worker: Worker, batch_size: int, seed: int) -> "Schedule":
        """`examples` are those of each run of nodes on this worker's machine."""
        reports = worker.group.gather({run.start: len(found) for run, found in examples.items() if run})
        counts = sorted({pair for report in reports for pair in report.items()})
        own_starts = {run.start for run in examples if run}
        total = 0
        own = []
        for start, count in counts:
            if start in own_starts:
                own.append(range(total, total + count))
            total += count
        local_workers = worker.workers_per_machine[worker.machine]
        return cls(total, Ranges.of(own), worker.local_rank, local_workers, batch_size, seed)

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
        own = np.concatenate([places[run.start : run.stop] for run in self.own])
        steps = torch.from_numpy(own).long() // self.batch_size
        batches = steps.argsort(stable=True).split(torch.bincount(steps, minlength=self.steps).tolist())
        # Neighbouring examples share neighbours, so a worker takes a run of them.
        return [batch.tensor_split(self.local_workers)[self.local_rank] for batch in batches]
