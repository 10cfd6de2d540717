"""A query's aggregate functions. Each reduces a stream of values to one number for each example."""

from collections.abc import Iterable

import numpy as np

from dist_gnn.store.indexes.far_sums import FarSums, far_digits, near
from dist_gnn.store.sorted_arrays import NONE, timed_keys, union

Values = Iterable[tuple[np.ndarray, np.ndarray]]
"""Chunks of two equally long arrays: the row of each value's example, and the values.

No chunk is empty, and no value is null.
"""


def _rounded(sums: np.ndarray, magnitudes: np.ndarray) -> np.ndarray:
    """Drops the digits that depend on the order of adding, so that 0.1 + 0.2 is 0.3."""
    scale = 10 ** (12 - np.ceil(np.log10(magnitudes.clip(min=1e-200))))
    return np.where(sums == sums.round(), sums, (sums * scale).round() / scale)


def _sums_and_counts(chunks: Values, examples: int) -> tuple[np.ndarray, np.ndarray]:
    counts, sums, magnitudes = np.zeros((3, examples))
    far = FarSums(examples)
    for rows, values in chunks:
        cells, places, digits = far_digits(values)
        far.add(rows[cells], places, digits)
        values = near(values)
        np.add.at(counts, rows, 1)
        np.add.at(sums, rows, values)
        np.add.at(magnitudes, rows, np.abs(values))
    sums = far.plus(sums)
    return _rounded(sums, np.maximum(magnitudes, np.abs(sums))), counts


def _distinct_counts(chunks: Values, entities: np.ndarray, is_sorted: bool) -> np.ndarray:
    """Each example's number of distinct values.

    If the chunks come in the order of the entities, only the last entity's values are held in memory.
    """
    counts = np.zeros(len(entities))
    distinct = timed_keys(NONE, 0)  # pairs of an example's row and a value
    waiting = list[np.ndarray]()
    waiting_pairs = 0
    for rows, values in chunks:
        waiting.append(timed_keys(rows, values))
        waiting_pairs += len(rows)
        if waiting_pairs < len(distinct):  # sorting all pairs for each chunk would take quadratic time
            continue
        distinct = union(distinct, *waiting)
        waiting, waiting_pairs = [], 0
        if is_sorted:
            first_unfinished = entities.searchsorted(entities[rows[-1]])
            finished = distinct.real.searchsorted(first_unfinished)
            np.add.at(counts, distinct[:finished].real.astype(int), 1)
            distinct = distinct[finished:]
    np.add.at(counts, union(distinct, *waiting).real.astype(int), 1)
    return counts


def aggregated(function: str, chunks: Values, entities: np.ndarray, is_sorted: bool) -> np.ndarray:
    """Each example's value of an aggregate function. `entities` has each example's node, ascending.

    `is_sorted` says whether the chunks come in the order of the entities.
    """
    if function == "count_distinct":
        return _distinct_counts(chunks, entities, is_sorted)
    if function in ("sum", "avg"):
        sums, counts = _sums_and_counts(chunks, len(entities))
        return sums if function == "sum" else sums / np.where(counts, counts, np.nan)
    if function in ("min", "max"):
        extremes = np.full(len(entities), np.nan)
        keep_extreme = np.fmin if function == "min" else np.fmax
        for rows, values in chunks:
            keep_extreme.at(extremes, rows, values)
        return extremes
    counts = np.zeros(len(entities))
    for rows, _ in chunks:
        np.add.at(counts, rows, 1)
    return counts
