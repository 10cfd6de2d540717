"""Which machine owns which nodes."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from dist_gnn.store.ranges import Ranges


def even_shares(nodes: int, workers_per_machine: Sequence[int]) -> list[Ranges]:
    """One run for each machine, in order, and in proportion to its workers."""
    total = sum(workers_per_machine)
    bounds = [nodes * workers // total for workers in accumulate(workers_per_machine, initial=0)]
    return [Ranges.between(start, stop) for start, stop in pairwise(bounds)]


def best_places(
    shares: Sequence[Ranges], held: Sequence[Ranges], workers_per_machine: Sequence[int]
) -> list[int]:
    """For each machine, the share that leaves all of them least to build. Only equals trade places."""
    from scipy.optimize import linear_sum_assignment

    kept = np.array([[len(own & share) for share in shares] for own in held], float)
    kept += np.eye(len(shares)) / (2 * len(shares))  # a tie moves nobody
    kept[np.not_equal.outer(workers_per_machine, workers_per_machine)] = -np.inf
    return linear_sum_assignment(kept, maximize=True)[1].tolist()


def keeping_held(shares: Sequence[Ranges], held: Sequence[Ranges]) -> list[Ranges]:
    """Shares of the same sizes, in which each machine keeps what it holds. The rest is dealt out."""
    everything = Ranges.of(run for share in shares for run in share)
    free = everything
    owned = [Ranges()] * len(shares)
    held_of_share = [own & share for own, share in zip(held, shares, strict=True)]
    for wishes in (held_of_share, held, shares, [everything] * len(shares)):
        for machine, wish in enumerate(wishes):
            taken = (wish & free)[: len(shares[machine]) - len(owned[machine])]
            owned[machine] |= taken
            free -= taken
    return owned
