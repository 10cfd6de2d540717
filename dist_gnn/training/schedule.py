"""Which examples make up each step."""

import math
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dist_gnn.graph.ranges import Ranges
from dist_gnn.graph.worker import Worker
from dist_gnn.kernels.hashing import scramble

_FEW = 1 << 20  # examples, which every worker can shuffle whole
_ROUNDS = 6


def permuted(numbers: Tensor, total: int, keys: Sequence[int]) -> Tensor:
    """These numbers' places in a random order of all below `total`, found without the others'.

    A Feistel network permutes the next square number. A result past `total` goes through it again.
    """
    side = math.isqrt(total - 1) + 1
    left = numbers // side
    right = numbers % side
    for key in keys:
        left, right = right, (left + scramble(right + (key << 31))) % side
    places = left * side + right
    if (beyond := places >= total).any():
        places[beyond] = permuted(places[beyond], total, keys)
    return places


@dataclass(frozen=True)
class Schedule:
    """Every worker knows the same order of all examples, and finds the places of its machine's in it."""

    total: int  # examples on all machines
    own: Ranges  # this machine's, among them
    local_rank: int
    local_workers: int
    batch_size: int
    seed: int

    @classmethod
    def agree(
        cls,
        examples: Mapping[range, Sized],
        worker: Worker,
        batch_size: int,
        seed: int,
    ) -> "Schedule":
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
        return cls(total, Ranges.from_runs(own), worker.local_rank, local_workers, batch_size, seed)

    @property
    def steps(self) -> int:
        return max(1, -(-self.total // self.batch_size))

    def size(self, step: int) -> int:
        """Over all workers."""
        return min(self.batch_size, self.total - step * self.batch_size)

    def _places(self, epoch: int) -> Tensor:
        random = np.random.default_rng([self.seed, epoch])
        if self.total <= _FEW:
            places = np.arange(self.total, dtype=np.min_scalar_type(-self.total - 1))
            random.shuffle(places)
            return torch.from_numpy(np.concatenate([places[run.start : run.stop] for run in self.own])).long()
        keys = random.integers(2**31, size=_ROUNDS).tolist()
        chunks = (chunk for run in self.own for chunk in torch.arange(run.start, run.stop).split(1 << 16))
        return torch.cat([permuted(chunk, self.total, keys) for chunk in chunks])

    def epoch(self, epoch: int) -> list[Tensor]:
        """For each step, this worker's examples, as places among its machine's."""
        steps = self._places(epoch) // self.batch_size
        batches = steps.argsort(stable=True).split(torch.bincount(steps, minlength=self.steps).tolist())
        # Neighbouring examples share neighbours, so a worker takes a run of them.
        return [batch.tensor_split(self.local_workers)[self.local_rank] for batch in batches]
