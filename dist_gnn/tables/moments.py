"""Columns' means and standard deviations, from rows that come in any number of batches."""

import numpy as np


class Moments:
    def __init__(self, width: int) -> None:
        self.count, self.mean, self._squares = np.zeros((3, width))

    @classmethod
    def of(cls, values: np.ndarray) -> "Moments":
        """(rows, width), with NaN for a gap."""
        moments = cls(values.shape[1])
        moments.count += np.isfinite(values).sum(axis=0)
        moments.mean += np.nansum(values, axis=0) / np.maximum(moments.count, 1)
        moments._squares += np.nansum((values - moments.mean) ** 2, axis=0)
        return moments

    def absorb(self, other: "Moments") -> None:
        """Chan's update: no large sums cancel."""
        share = other.count / np.maximum(self.count + other.count, 1)
        self._squares += other._squares + (other.mean - self.mean) ** 2 * self.count * share
        self.mean += (other.mean - self.mean) * share
        self.count += other.count

    @property
    def spread(self) -> np.ndarray:
        return np.sqrt(self._squares / np.maximum(self.count, 1))
