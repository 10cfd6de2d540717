"""The distinct values of a column, gathered a chunk at a time in bounded memory."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

SAMPLE_SIZE = 1000


class DistinctValues:
    """A sample of a column's distinct values as text, and the smallest `max_hashes` of their hashes.

    With `max_hashes` None, all hashes are kept. With 0, nothing is hashed or counted.
    """

    def __init__(self, max_hashes: int | None) -> None:
        self._max_hashes = max_hashes
        self.sample = set[str]()  # every value, unless there are over SAMPLE_SIZE
        self.hashes = np.empty(0, np.uint64)  # sorted

    @property
    def count(self) -> int:
        """The number of distinct values. From `max_hashes` on, it is estimated from the hashes' density."""
        if self._max_hashes and len(self.hashes) == self._max_hashes:
            return int(self._max_hashes * 2.0**64 / float(self.hashes[-1]))
        return len(self.hashes)

    def add(self, distinct: pa.Array) -> None:
        """Adds one chunk's distinct values, which are text and not null."""
        if len(self.sample) < SAMPLE_SIZE:
            self._add_to_sample(distinct[:SAMPLE_SIZE].to_pylist())
        if self._max_hashes != 0:
            from pandas.util import hash_array  # pandas is slow to import

            self._add_hashes(hash_array(distinct.to_numpy(zero_copy_only=False), categorize=False))

    def absorb(self, other: "DistinctValues") -> None:
        """Adds the values that `other` has gathered from other rows."""
        self._add_to_sample(sorted(other.sample))
        self._add_hashes(other.hashes)

    def share_in(self, other: "DistinctValues") -> float:
        """The share of these values that `other` has too. Both must keep all their hashes."""
        return float(np.isin(self.hashes, other.hashes).mean()) if len(self.hashes) else 0.0

    def _add_to_sample(self, values: Iterable[str]) -> None:
        for value in values:
            if len(self.sample) == SAMPLE_SIZE:
                break
            self.sample.add(value)

    def _add_hashes(self, hashes: np.ndarray) -> None:
        smallest = np.sort(hashes)[: self._max_hashes]
        self.hashes = np.union1d(self.hashes, smallest)[: self._max_hashes]
