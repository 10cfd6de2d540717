"""Sets of nodes that are a few runs of consecutive numbers."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np


@dataclass(frozen=True)
class Ranges:
    """A set of nodes. A node's row is its place in the set, in ascending order."""

    runs: tuple[range, ...] = ()  # ascending, not empty, and not touching

    @classmethod
    def from_runs(cls, runs: Iterable[range]) -> "Ranges":
        merged = list[range]()
        for run in sorted(filter(None, runs), key=lambda run: run.start):
            if merged and run.start <= merged[-1].stop:
                merged[-1] = range(merged[-1].start, max(merged[-1].stop, run.stop))
            else:
                merged.append(run)
        return cls(tuple(merged))

    @classmethod
    def between(cls, start: int, stop: int) -> "Ranges":
        return cls.from_runs([range(start, stop)])

    def __len__(self) -> int:
        return sum(map(len, self.runs))

    def __iter__(self) -> Iterator[range]:
        """At least one run, even if empty, so that a reader learns the shapes of what it reads."""
        return iter(self.runs or [range(0)])

    def __or__(self, other: "Ranges") -> "Ranges":
        return Ranges.from_runs(self.runs + other.runs)

    def __and__(self, other: "Ranges") -> "Ranges":
        return Ranges.from_runs(
            range(max(a.start, b.start), min(a.stop, b.stop)) for a in self for b in other
        )

    def __sub__(self, other: "Ranges") -> "Ranges":
        starts = [0, *(run.stop for run in other)]
        stops = [*(run.start for run in other), max(run.stop for run in self)]
        return self & Ranges.from_runs(map(range, starts, stops))

    def __getitem__(self, rows: slice) -> "Ranges":
        start, stop, _ = rows.indices(len(self))
        return Ranges.from_runs(
            run[max(0, start - row) : max(0, stop - row)] for run, row in self.with_rows()
        )

    def with_rows(self) -> Iterator[tuple[range, int]]:
        """Each run, and the row of its first node."""
        row = 0
        for run in self:
            yield run, row
            row += len(run)

    def row(self, node: int) -> int:
        """How many of these nodes come before this one."""
        return len(self & Ranges.between(0, node))

    @property
    def key(self) -> str:
        return hashlib.sha256(repr(self.runs).encode()).hexdigest()[:12]


def even_shares(nodes: range, workers_per_machine: Sequence[int]) -> list[Ranges]:
    """One run for each machine, in order, and in proportion to its workers."""
    total = sum(workers_per_machine)
    bounds = [
        nodes.start + len(nodes) * workers // total for workers in accumulate(workers_per_machine, initial=0)
    ]
    return [Ranges.between(start, stop) for start, stop in pairwise(bounds)]


def best_places(
    shares: Sequence[Ranges], held: Sequence[Ranges], workers_per_machine: Sequence[int]
) -> list[int]:
    """Give each machine the share that leaves least to build. Only machines with equal workers trade."""
    from scipy.optimize import linear_sum_assignment

    kept = np.array([[len(own & share) for share in shares] for own in held], float)
    kept += np.eye(len(shares)) / (2 * len(shares))  # a tie moves nobody
    kept[np.not_equal.outer(workers_per_machine, workers_per_machine)] = -np.inf
    return linear_sum_assignment(kept, maximize=True)[1].tolist()


def keeping_held(shares: Sequence[Ranges], held: Sequence[Ranges]) -> list[Ranges]:
    """Shares of the same sizes, in which each machine keeps what it holds. The rest is shared out."""
    everything = Ranges.from_runs(run for share in shares for run in share)
    free = everything
    owned = [Ranges()] * len(shares)
    held_of_share = [own & share for own, share in zip(held, shares, strict=True)]
    for wishes in (held_of_share, held, shares, [everything] * len(shares)):
        for machine, wish in enumerate(wishes):
            taken = (wish & free)[: len(shares[machine]) - len(owned[machine])]
            owned[machine] |= taken
            free -= taken
    return owned
