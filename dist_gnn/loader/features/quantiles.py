"""The quantiles of number columns, which are the edges of `model.number_bins`."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

BinEdges = dict[int, list[float]]
"""For some input columns, by their place in a row: the edges of their bins, ascending.

An edge is listed twice if it is a common value, which gets a vector of its own.
"""

_SAMPLED_ROWS = 50_000
_COMMON_ROWS = 250  # with fewer, a value's own vector would learn mostly noise
_NARROWEST = 1e-5  # a bin's width, where inputs are about 1 in size; any narrower holds only rounding errors


def bin_edges(inputs: np.ndarray, bins: int) -> list[float]:
    """The distinct quantiles of one input column. Empty if there are two or fewer, which need no bins."""
    if not len(inputs):
        return []
    inputs = np.sort(inputs.astype(np.float32))
    edges = np.quantile(inputs, np.linspace(0, 1, bins + 1), method="nearest")
    edges = edges[np.diff(edges, prepend=-np.inf) > _NARROWEST]
    rows = inputs.searchsorted(edges, "right") - inputs.searchsorted(edges)
    return edges.repeat(1 + (rows >= _COMMON_ROWS)).tolist() if len(edges) > 2 else []


def shifted(bins: BinEdges, start: int) -> BinEdges:
    """The same bins, in a row that has `start` other columns first."""
    return {start + column: edges for column, edges in bins.items()}


class Sample(NamedTuple):
    """Rows of numbers, with a hash for each row."""

    hashes: np.ndarray
    numbers: np.ndarray


def sampled(chunks: Iterable[Sample], width: int) -> Sample:
    """The rows with the lowest hashes. The order of the rows and the size of the chunks do not matter."""
    sample = Sample(np.empty(0, np.int64), np.empty((0, width)))
    for chunk in chunks:
        hashes, numbers = map(np.concatenate, zip(sample, chunk, strict=True))
        last = min(len(hashes), _SAMPLED_ROWS) - 1
        is_kept = hashes <= np.partition(hashes, last)[last] if len(hashes) else slice(None)
        sample = Sample(hashes[is_kept], numbers[is_kept])
    return sample
