"""Which examples make up each step."""

import math
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dist_gnn.kernels.hashing import scramble
from dist_gnn.loader.examples.examples import Examples
from dist_gnn.loader.shard.ranges import Ranges
from dist_gnn.loader.worker import Group, Worker
from dist_gnn.store.sorted_arrays import NONE, ranges

_MAX_SHUFFLED = 1 << 20  # up to this many examples, each worker shuffles them all
_ROUNDS = 6


def permuted(numbers: Tensor, total: int, keys: Sequence[int]) -> Tensor:
    """Where `numbers` land in a random permutation of `range(total)`, without building all of it.

    A Feistel network permutes the range up to the next square number. A result outside `range(total)` is
    permuted again (cycle walking).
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
class Periods:
    """Shuffles the periods, and the examples within each, so that a step has examples of about one time."""

    sizes: np.ndarray  # of each period, on all machines
    own: np.ndarray  # the period of each of this machine's examples
    numbers: np.ndarray  # of those examples within their periods

    @classmethod
    def agree(cls, examples: Mapping[range, Examples], starts: np.ndarray, group: Group) -> "Periods":
        """Every worker calls this. `starts` has the periods' first times."""
        by_run = {
            run.start: starts.searchsorted(found.times.numpy(), side="right") - 1
            for run, found in examples.items()
            if found.times is not None and len(found)
        }
        reports = group.gather({run: np.bincount(own, minlength=len(starts)) for run, own in by_run.items()})
        sizes, numbers = np.zeros(len(starts), np.int64), [NONE]
        for run, counts in sorted({run: own for report in reports for run, own in report.items()}.items()):
            if run in by_run:
                numbers.append(ranges(sizes, counts)[by_run[run].argsort(kind="stable").argsort()])
            sizes += counts
        return cls(sizes, np.concatenate([NONE, *by_run.values()]), np.concatenate(numbers))

    def places(self, random: np.random.Generator) -> Tensor:
        order = random.permutation(len(self.sizes))
        firsts = (self.sizes[order].cumsum() - self.sizes[order])[order.argsort()]
        keys = random.integers(2**31, size=_ROUNDS).tolist()
        places = torch.from_numpy(firsts[self.own])
        counts = np.bincount(self.own, minlength=len(self.sizes))
        for period, rows in enumerate(np.split(self.own.argsort(kind="stable"), counts.cumsum()[:-1])):
            if len(rows):
                places[rows] += permuted(torch.from_numpy(self.numbers[rows]), int(self.sizes[period]), keys)
        return places


@dataclass(frozen=True)
class Schedule:
    """Divides an epoch into steps. All workers derive the same shuffled order of all examples."""

    total: int  # examples on all machines
    own: Ranges  # the numbers of this machine's examples
    local_rank: int
    local_workers: int
    batch_size: int
    seed: int
    periods: Periods | None = None

    @classmethod
    def agree(
        cls,
        examples: Mapping[range, Sized],
        worker: Worker,
        batch_size: int,
        seed: int,
    ) -> "Schedule":
        """Every worker calls this, with the examples of each range of nodes that its machine owns."""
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
        """The number of examples in a step, over all workers."""
        return min(self.batch_size, self.total - step * self.batch_size)

    def _places(self, epoch: int) -> Tensor:
        random = np.random.default_rng([self.seed, epoch])
        if self.periods:
            return self.periods.places(random)
        if self.total <= _MAX_SHUFFLED:
            places = np.arange(self.total, dtype=np.min_scalar_type(-self.total - 1))
            random.shuffle(places)
            return torch.from_numpy(np.concatenate([places[run.start : run.stop] for run in self.own])).long()
        keys = random.integers(2**31, size=_ROUNDS).tolist()
        chunks = (chunk for run in self.own for chunk in torch.arange(run.start, run.stop).split(1 << 16))
        return torch.cat([permuted(chunk, self.total, keys) for chunk in chunks])

    def epoch(self, epoch: int) -> list[Tensor]:
        """For each step, this worker's examples, as indices into its machine's examples."""
        steps = self._places(epoch) // self.batch_size
        batches = steps.argsort(stable=True).split(torch.bincount(steps, minlength=self.steps).tolist())
        # Adjacent examples share neighbours, so each worker takes a contiguous slice.
        return [batch.tensor_split(self.local_workers)[self.local_rank] for batch in batches]
