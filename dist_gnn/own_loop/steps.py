"""Dividing an epoch into steps, and each step evenly among the ranks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dist_gnn.errors import UserError
from dist_gnn.loader.schedule import Schedule
from dist_gnn.loader.shard.ranges import Ranges


def step_count(total: int, batch_size: int, ranks: int, drops_last: bool = False) -> int:
    """The number of steps. Last examples that are too few to give each rank one join the step before."""
    if batch_size < ranks:
        raise UserError(f"batch_size is {batch_size} over all ranks, and there are {ranks} ranks. Raise it.")
    if drops_last:
        return total // batch_size
    if 0 < total < ranks:
        raise UserError(
            f"The loader has {total} example(s), which leaves some of the {ranks} ranks without a batch. "
            "Make it with divided=False, which gives every rank all examples."
        )
    full_steps, rest = divmod(total, batch_size)
    return full_steps + 1 if rest >= ranks else full_steps


def rows_by_step(
    total: int, batch_size: int, ranks: int, shuffle: tuple[int, int] | None, drops_last: bool = False
) -> list[Tensor]:
    """Each step's examples, over all ranks. `shuffle` has the seed and the epoch, if they are shuffled."""
    count = step_count(total, batch_size, ranks, drops_last)
    if not count:
        return []
    if shuffle:
        seed, epoch = shuffle
        steps = Schedule(total, Ranges.between(0, total), 0, 1, batch_size, seed).epoch(epoch)
    else:
        steps = list(torch.arange(total, dtype=torch.int32).split(batch_size))
    if drops_last:
        return steps[:count]
    return [*steps[: count - 1], torch.cat(steps[count - 1 :])]


@dataclass(frozen=True)
class Ranks:
    """The ranks that divide each step among them."""

    rank: int
    machines: Sequence[int]  # by rank

    @property
    def size(self) -> int:
        return len(self.machines)

    def share(self, rows: Tensor) -> Tensor:
        """This rank's slice of a step. In the order of the ranks, the slices keep the order of `rows`."""
        return rows.tensor_split(self.size)[self.rank]

    def nearest_share(self, rows: Tensor, owners: Tensor) -> Tensor:
        """This rank's share of a step, with as many of its machine's examples as an even division allows.

        `owners` has the machine that holds each example's node.
        """
        places = np.sort(np.arange(len(rows)) % self.size)  # the rank that each place of the step goes to
        place_machines = np.asarray(self.machines)[places]
        ranks = np.full(len(rows), -1)
        is_free = np.ones(len(rows), bool)
        for machine in set(self.machines):
            held, room = np.flatnonzero(owners.numpy() == machine), np.flatnonzero(place_machines == machine)
            count = min(len(held), len(room))
            ranks[held[:count]] = places[room[:count]]
            is_free[room[:count]] = False
        ranks[ranks < 0] = places[is_free]
        return rows[torch.from_numpy(ranks == self.rank)]
