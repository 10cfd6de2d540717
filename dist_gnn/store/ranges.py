"""Sets of nodes that are a few runs of consecutive numbers."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Ranges:
    """A node's row is its place among them all, in ascending order."""

    runs: tuple[range, ...] = ()  # ascending, not empty, and not touching

    @classmethod
    def of(cls, runs: Iterable[range]) -> "Ranges":
        merged = list[range]()
        for run in sorted(filter(None, runs), key=lambda run: run.start):
            if merged and run.start <= merged[-1].stop:
                merged[-1] = range(merged[-1].start, max(merged[-1].stop, run.stop))
            else:
                merged.append(run)
        return cls(tuple(merged))

    @classmethod
    def between(cls, start: int, stop: int) -> "Ranges":
        return cls.of([range(start, stop)])

    def __len__(self) -> int:
        return sum(map(len, self.runs))

    def __iter__(self) -> Iterator[range]:
        """At least one run, even if empty, so that a reader learns the shapes of what it reads."""
        return iter(self.runs or [range(0)])

    def __or__(self, other: "Ranges") -> "Ranges":
        return Ranges.of(self.runs + other.runs)

    def __and__(self, other: "Ranges") -> "Ranges":
        return Ranges.of(range(max(a.start, b.start), min(a.stop, b.stop)) for a in self for b in other)

    def __sub__(self, other: "Ranges") -> "Ranges":
        starts = [0, *(run.stop for run in other)]
        stops = [*(run.start for run in other), max(run.stop for run in self)]
        return self & Ranges.of(map(range, starts, stops))

    def __getitem__(self, rows: slice) -> "Ranges":
        start, stop, _ = rows.indices(len(self))
        return Ranges.of(run[max(0, start - row) : max(0, stop - row)] for run, row in self.with_rows())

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
