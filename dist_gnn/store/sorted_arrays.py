"""Searching sorted NumPy arrays."""

import numpy as np

NONE = np.empty(0, np.int64)
LOW_HALF = 0xFFFFFFFF


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The numbers from each start up to start + count, joined into one array."""
    stops = counts.cumsum()
    return np.arange(stops[-1] if len(stops) else 0) + (starts - stops + counts).repeat(counts)


def running_sums(owners: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """Each owner's cumulative sums, in float64.

    Each owner's sums start from 0, so another owner's large terms cannot reduce their precision.
    """
    if not len(terms):
        return np.empty(terms.shape)
    import pandas as pd

    sums = pd.DataFrame(terms, dtype=np.float64).groupby(owners).cumsum()
    return sums.to_numpy(np.float64).reshape(terms.shape)


def among(values: np.ndarray, known: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Whether each value is among the sorted `known` ones, and where."""
    if not len(known):
        return np.zeros(len(values), bool), np.zeros(len(values), int)
    places = np.searchsorted(known, values).clip(max=len(known) - 1)
    return known[places] == values, places


def sorted_among(values: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Whether each of many sorted values is among the few sorted `known` ones."""
    is_known = np.zeros(len(values), bool)
    if len(values):
        near = known[np.searchsorted(known, values[0]) : np.searchsorted(known, values[-1], side="right")]
        starts = np.searchsorted(values, near)
        counts = np.searchsorted(values, near, side="right") - starts
        is_known[ranges(starts, counts)] = True
    return is_known


def last_of_each(values: np.ndarray) -> np.ndarray:
    """The last place of each distinct value, in the order of the values."""
    return len(values) - 1 - np.unique(values[::-1], return_index=True)[1]


def union(*values: np.ndarray) -> np.ndarray:
    """The distinct values of these arrays, sorted. `np.union1d` hashes, which is slower on many values."""
    joined = np.concatenate(values)
    return joined[last_of_each(joined)]


def reversed_pairs(pairs: np.ndarray) -> np.ndarray:
    """The pairs of the reverse edges. A pair is `dst << 32 | src`, so pairs sort as the files' rows do."""
    return (pairs & LOW_HALF) << 32 | pairs >> 32


def timed_keys(nodes: np.ndarray, times: np.ndarray | float) -> np.ndarray:
    """Keys that sort by node and then by time. They are complex numbers, which NumPy sorts that way."""
    keys = nodes.astype(np.complex128)
    keys.imag = times
    return keys


def latest_by(
    keys: np.ndarray, nodes: np.ndarray, times: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray]:
    """Whether each node has a key at or before its time, and the place of its last such key.

    `keys` are sorted `timed_keys`.
    """
    places = keys.searchsorted(timed_keys(nodes, times), side="right") - 1
    if not len(keys):
        return np.zeros(len(nodes), bool), places
    return (places >= 0) & (keys[places].real == nodes), places
