"""Histograms, and the population stability index between two of them.

    index = Σ (now - then) · ln(now / then), over the shares of the bins

A column may have several components, such as the numbers of a list. Each has a histogram of its own.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

_BINS = 10
_CATEGORIES = 20  # rarer categories share a bin
_PRIOR = 0.5  # rows that are added to each bin in use, so that an empty one has a logarithm


class Values(NamedTuple):
    """Some rows of one column."""

    numbers: np.ndarray  # (rows, components) float32; or for a category (rows, 1) integers, -1 if unknown
    nodes: np.ndarray  # (rows, 2): two nodes that each row depends on

    @property
    def independent(self) -> float:
        """How many independent rows these are worth (Kish's formula), since a node may occur in many."""
        repeats = (np.unique(column, return_counts=True)[1] for column in self.nodes.T)
        return min(len(self.nodes) ** 2 / float(np.square(counts).sum()) for counts in repeats)


def _deciles(numbers: np.ndarray) -> np.ndarray:
    """The cuts of each component. A value that fills two deciles gets a bin to itself."""
    cuts = np.sort(numbers.T, axis=1)[:, np.arange(1, _BINS) * len(numbers) // _BINS]
    repeats = cuts[:, 1:] == cuts[:, :-1]
    begins_repeat = np.pad(repeats, ((0, 0), (0, 1))) & ~np.pad(repeats, ((0, 0), (1, 0)))
    return np.where(begins_repeat, np.nextafter(cuts, np.float32(-np.inf)), cuts)


@dataclass(frozen=True)
class Histogram:
    cuts: np.ndarray  # (components, bins - 1): each bin's largest number; or the categories that have a bin
    shares: np.ndarray  # (components, bins)
    rows: float  # `Values.independent`

    @classmethod
    def fitted(cls, values: Values) -> "Histogram":
        if values.numbers.dtype.kind == "f":
            cuts = _deciles(values.numbers)
        else:
            codes, counts = np.unique(values.numbers, return_counts=True)
            cuts = np.union1d(codes[np.argsort(-counts, kind="stable")[:_CATEGORIES]], [-1])[None]
        return cls(cuts, np.empty(0), 0).of(values)

    def of(self, values: Values) -> "Histogram":
        """Other values in the same bins."""
        numbers = values.numbers
        if self.cuts.dtype.kind == "f":
            up_to = np.stack([(numbers <= cut).sum(0) for cut in np.ascontiguousarray(self.cuts.T)], 1)
            counts = np.diff(up_to, prepend=0, append=len(numbers))
        else:
            named = (numbers == self.cuts).sum(0)
            counts = np.append(named, len(numbers) - named.sum())[None]
        return Histogram(self.cuts, (counts / len(numbers)).astype(np.float32), values.independent)

    def mixed(self, other: "Histogram", share: float) -> "Histogram":
        """The histogram of rows of which this share is like `other`'s."""
        rows = 1 / ((1 - share) ** 2 / self.rows + share**2 / other.rows)
        return replace(self, shares=(1 - share) * self.shares + share * other.shares, rows=rows)


def indexes(then: Histogram, now: Histogram) -> np.ndarray:
    """The population stability index of each component."""
    is_used = then.shares + now.shares > 0
    counts = (each.shares.astype(float) * each.rows + _PRIOR * is_used for each in (then, now))
    old, new = (np.where(is_used, each / each.sum(1, keepdims=True), 1) for each in counts)
    return ((new - old) * np.log(new / old)).sum(1)


def chances(then: Histogram, now: Histogram) -> np.ndarray:
    """For each component, how often two samples of one distribution differ so much (the G-test)."""
    from scipy.special import chdtrc, rel_entr

    old, new = then.shares.astype(float), now.shares.astype(float)
    both = (old * then.rows + new * now.rows) / (then.rows + now.rows)
    statistic = 2 * (then.rows * rel_entr(old, both) + now.rows * rel_entr(new, both)).sum(1)
    return chdtrc(np.maximum((both > 0).sum(1) - 1, 1), statistic.clip(0))
