"""Sets of nodes that are a few ranges of consecutive numbers, and dividing them among machines."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np


@dataclass(frozen=True)
class Ranges:
    """A set of nodes. A node's row is its place in the set, in ascending order."""

    ranges: tuple[range, ...] = ()  # ascending, not empty, and not touching

    @classmethod
    def union(cls, ranges: Iterable[range]) -> "Ranges":
        """The union of these ranges, which may overlap and come in any order."""
        merged = list[range]()
        for nodes in sorted(filter(None, ranges), key=lambda nodes: nodes.start):
            if merged and nodes.start <= merged[-1].stop:
                merged[-1] = range(merged[-1].start, max(merged[-1].stop, nodes.stop))
            else:
                merged.append(nodes)
        return cls(tuple(merged))

    @classmethod
    def between(cls, start: int, stop: int) -> "Ranges":
        return cls.union([range(start, stop)])

    def __len__(self) -> int:
        return sum(map(len, self.ranges))

    def __iter__(self) -> Iterator[range]:
        """The ranges. An empty set gives one empty range, so that a reader learns its arrays' shapes."""
        return iter(self.ranges or [range(0)])

    def __or__(self, other: "Ranges") -> "Ranges":
        return Ranges.union(self.ranges + other.ranges)

    def __and__(self, other: "Ranges") -> "Ranges":
        return Ranges.union(range(max(a.start, b.start), min(a.stop, b.stop)) for a in self for b in other)

    def __sub__(self, other: "Ranges") -> "Ranges":
        starts = [0, *(nodes.stop for nodes in other)]
        stops = [*(nodes.start for nodes in other), max(nodes.stop for nodes in self)]
        return self & Ranges.union(map(range, starts, stops))

    def __getitem__(self, rows: slice) -> "Ranges":
        """The nodes at these rows."""
        start, stop, _ = rows.indices(len(self))
        return Ranges.union(
            nodes[max(0, start - row) : max(0, stop - row)] for nodes, row in self.with_rows()
        )

    def with_rows(self) -> Iterator[tuple[range, int]]:
        """Each range, and the row of its first node."""
        row = 0
        for nodes in self:
            yield nodes, row
            row += len(nodes)

    def row(self, node: int) -> int:
        """How many nodes of the set come before `node`."""
        return len(self & Ranges.between(0, node))

    @property
    def key(self) -> str:
        """A short hash of the set, for the name of a folder."""
        return hashlib.sha256(repr(self.ranges).encode()).hexdigest()[:12]


def even_shares(nodes: range, workers_per_machine: Sequence[int]) -> list[Ranges]:
    """One range for each machine, in order, and in proportion to its workers."""
    total = sum(workers_per_machine)
    bounds = [
        nodes.start + len(nodes) * workers // total for workers in accumulate(workers_per_machine, initial=0)
    ]
    return [Ranges.between(start, stop) for start, stop in pairwise(bounds)]


def best_places(
    shares: Sequence[Ranges], held: Sequence[Ranges], workers_per_machine: Sequence[int]
) -> list[int]:
    """For each machine, the index of the share to take, so that the fewest nodes must be built anew.

    `held` has the nodes of each machine's earlier shards. Two machines swap shares only if they have the same
    number of workers.
    """
    from scipy.optimize import linear_sum_assignment

    kept = np.array([[len(held_nodes & share) for share in shares] for held_nodes in held], float)
    kept += np.eye(len(shares)) / (2 * len(shares))  # a tie moves nobody
    kept[np.not_equal.outer(workers_per_machine, workers_per_machine)] = -np.inf
    return linear_sum_assignment(kept, maximize=True)[1].tolist()


def keeping_held(shares: Sequence[Ranges], held: Sequence[Ranges]) -> list[Ranges]:
    """Shares of the same sizes, in which each machine keeps what it holds. The rest is shared out."""
    everything = Ranges.union(nodes for share in shares for nodes in share)
    free = everything
    owned = [Ranges()] * len(shares)
    held_of_share = [held_nodes & share for held_nodes, share in zip(held, shares, strict=True)]
    # In each round, every machine takes the free nodes that it wishes for, until its share is full.
    for wishes in (held_of_share, held, shares, [everything] * len(shares)):
        for machine, wish in enumerate(wishes):
            taken = (wish & free)[: len(shares[machine]) - len(owned[machine])]
            owned[machine] |= taken
            free -= taken
    return owned
