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


def permuted(numbers: Tensor, total: int, round_keys: Sequence[int]) -> Tensor:
    """Where `numbers` land in a random permutation of `range(total)`, without building all of it.

    A Feistel network permutes the range up to the next square number. A result outside `range(total)` is
    permuted again (cycle walking). `round_keys` has a random number for each round of the network.
    """
    side = math.isqrt(total - 1) + 1
    left = numbers // side
    right = numbers % side
    for key in round_keys:
        left, right = right, (left + scramble(right + (key << 31))) % side
    places = left * side + right
    if (beyond := places >= total).any():
        places[beyond] = permuted(places[beyond], total, round_keys)
    return places


@dataclass(frozen=True)
class Periods:
    """Shuffles the periods, and the examples within each, so that a step has examples of about one time."""

    sizes: np.ndarray  # each period's number of examples, on all machines
    periods: np.ndarray  # the period of each of this machine's examples
    numbers: np.ndarray  # each local example's number within its period, counted over all machines

    @classmethod
    def agree(cls, examples: Mapping[range, Examples], starts: np.ndarray, group: Group) -> "Periods":
        """Number the examples within the periods that begin at `starts`. Every worker calls this."""
        local_periods = {  # by the first node of each range
            nodes.start: starts.searchsorted(some.times.numpy(), side="right") - 1
            for nodes, some in examples.items()
            if some.times is not None and len(some)
        }
        local_counts = {
            first: np.bincount(periods, minlength=len(starts)) for first, periods in local_periods.items()
        }
        all_counts = {
            first: counts for other in group.gather(local_counts) for first, counts in other.items()
        }
        sizes = np.zeros(len(starts), np.int64)
        numbers = [NONE]
        for first, counts in sorted(all_counts.items()):
            if first in local_periods:
                sorted_places = local_periods[first].argsort(kind="stable").argsort()
                numbers.append(ranges(sizes, counts)[sorted_places])
            sizes += counts
        return cls(sizes, np.concatenate([NONE, *local_periods.values()]), np.concatenate(numbers))

    def places(self, random: np.random.Generator) -> Tensor:
        """Where each of this machine's examples comes in the shuffled order of all examples."""
        order = random.permutation(len(self.sizes))
        period_offsets = (self.sizes[order].cumsum() - self.sizes[order])[order.argsort()]
        round_keys = random.integers(2**31, size=_ROUNDS).tolist()
        places = torch.from_numpy(period_offsets[self.periods])
        counts = np.bincount(self.periods, minlength=len(self.sizes))
        rows_by_period = np.split(self.periods.argsort(kind="stable"), counts.cumsum()[:-1])
        for period, rows in enumerate(rows_by_period):
            if len(rows):
                places[rows] += permuted(
                    torch.from_numpy(self.numbers[rows]), int(self.sizes[period]), round_keys
                )
        return places


@dataclass(frozen=True)
class Schedule:
    """Divides an epoch into steps. All workers derive the same shuffled order of all examples."""

    total: int  # the number of examples on all machines
    local: Ranges  # the numbers of this machine's examples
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
        """Number all machines' examples in node order. Every worker calls this.

        `examples` maps each range of nodes that the worker's machine owns to that range's examples.
        """
        reports = worker.group.gather({nodes.start: len(some) for nodes, some in examples.items() if nodes})
        counts = sorted({pair for report in reports for pair in report.items()})
        local_starts = {nodes.start for nodes in examples if nodes}
        total = 0
        local = []
        for start, count in counts:
            if start in local_starts:
                local.append(range(total, total + count))
            total += count
        local_workers = worker.workers_per_machine[worker.machine]
        return cls(total, Ranges.union(local), worker.local_rank, local_workers, batch_size, seed)

    @property
    def steps(self) -> int:
        return max(1, -(-self.total // self.batch_size))

    def size(self, step: int) -> int:
        """The number of examples in a step, over all workers."""
        return min(self.batch_size, self.total - step * self.batch_size)

    def _places(self, epoch: int) -> Tensor:
        """Where each of this machine's examples comes in the epoch's shuffled order."""
        random = np.random.default_rng([self.seed, epoch])
        if self.periods:
            return self.periods.places(random)
        if self.total <= _MAX_SHUFFLED:
            places = np.arange(self.total, dtype=np.min_scalar_type(-self.total - 1))
            random.shuffle(places)
            return torch.from_numpy(
                np.concatenate([places[numbers.start : numbers.stop] for numbers in self.local])
            ).long()
        round_keys = random.integers(2**31, size=_ROUNDS).tolist()
        chunks = (
            chunk
            for numbers in self.local
            for chunk in torch.arange(numbers.start, numbers.stop).split(1 << 16)
        )
        return torch.cat([permuted(chunk, self.total, round_keys) for chunk in chunks])

    def epoch(self, epoch: int) -> list[Tensor]:
        """For each step, this worker's examples, as indices into its machine's examples."""
        steps = self._places(epoch) // self.batch_size
        batches = steps.argsort(stable=True).split(torch.bincount(steps, minlength=self.steps).tolist())
        # Adjacent examples share neighbours, so each worker takes a contiguous slice.
        return [batch.tensor_split(self.local_workers)[self.local_rank] for batch in batches]
