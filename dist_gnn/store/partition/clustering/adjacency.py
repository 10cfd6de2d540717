"""The graph's symmetric adjacency matrix, in CSR form, for choosing parts.

Its rows and columns are nodes' positions (see `reading/codes.py`). An entry is one neighbour in one row. All
buckets share one `indptr` file, and each bucket has its own file of neighbours.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from dist_gnn.store.partition.spill import Spill

TURNS = 4


@dataclass(frozen=True)
class PositionRange:
    """Consecutive positions of one bucket."""

    bucket: int
    offset: int  # the number of entries in all earlier buckets
    start: int
    stop: int

    def rows(self, spill: Spill) -> tuple[np.ndarray, np.ndarray]:
        """The positions' rows as CSR: `indptr`, from 0, and each row's neighbours in ascending order."""
        indptr = spill.load("indptr", np.int64, self.start, self.stop + 1) - self.offset
        neighbours = spill.load(f"neighbours-{self.bucket}", np.int32, indptr[0], indptr[-1])
        return indptr - indptr[0], neighbours


@dataclass(frozen=True)
class Adjacency:
    cuts: list[int]  # bucket b holds the positions from cuts[b] up to cuts[b + 1]
    offsets: list[int]  # the number of entries before each cut

    @property
    def nodes(self) -> int:
        return self.cuts[-1]

    @property
    def entries(self) -> int:
        return self.offsets[-1]

    def degrees(self, spill: Spill) -> np.ndarray:
        return np.diff(spill.load("indptr", np.int64))

    def ranges(self, start: int, stop: int) -> list[PositionRange]:
        """The positions from `start` up to `stop`, as one range for each bucket that has any."""
        return [
            PositionRange(bucket, self.offsets[bucket], max(start, first), min(stop, last))
            for bucket, (first, last) in enumerate(pairwise(self.cuts))
            if max(start, first) < min(stop, last)
        ]

    def turns(self) -> list[list[PositionRange]]:
        """Divides the positions into turns, whose bounds depend only on the number of nodes.

        A turn's nodes choose their moves simultaneously, given the assignment after the earlier turns. So any
        number of tasks may share a turn, with the same result. If all nodes were in one turn, neighbours
        would swap places for ever.
        """
        bounds = sorted({self.nodes * turn // TURNS for turn in range(TURNS + 1)})
        return [self.ranges(start, stop) for start, stop in pairwise(bounds)]
