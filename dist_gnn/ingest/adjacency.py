"""The merged edges as symmetric rows in a file, for the partitioner to sweep."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
from duckdb import DuckDBPyConnection
from numba import njit

from dist_gnn.store.arrays import mapped


@dataclass(frozen=True)
class Adjacency:
    """A row's neighbours come in no fixed order, and no result may depend on it."""

    indptr: np.ndarray
    indices: np.ndarray


def windows(indptr: np.ndarray, size: int) -> list[tuple[int, int]]:
    """Ranges of rows with about `size` entries each."""
    cuts = np.searchsorted(indptr, np.arange(size, indptr[-1], size))
    return list(pairwise(np.unique([0, *cuts, len(indptr) - 1]).tolist()))


@njit(cache=True, nogil=True)
def _count(ends: np.ndarray, counts: np.ndarray) -> None:
    for node in ends:
        counts[node] += 1


@njit(cache=True, nogil=True)
def _scatter(rows: np.ndarray, entries: np.ndarray, first: int, cursors: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(rows)):
        row = rows[i] - first
        if 0 <= row < len(cursors):
            out[cursors[row]] = entries[i]
            cursors[row] += 1


def _pairs(database: DuckDBPyConnection) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for batch in database.sql("SELECT a, b FROM edges").to_arrow_reader(1 << 20):
        a = batch["a"].to_numpy()
        b = batch["b"].to_numpy()
        yield from ((a, b), (b, a))


def build_adjacency(database: DuckDBPyConnection, nodes: int, folder: Path, memory: int) -> Adjacency:
    """Fills `memory` bytes of rows a pass, so that the file is written in order."""
    indptr = np.zeros(nodes + 1, np.int64)
    for rows, _ in _pairs(database):
        _count(rows, indptr[1:])
    np.cumsum(indptr, out=indptr)
    with open(folder / "adjacency", "wb") as file:
        for first, last in windows(indptr, memory // 4):
            cursors = indptr[first:last] - indptr[first]
            window = np.empty(indptr[last] - indptr[first], np.int32)
            for rows, entries in _pairs(database):
                _scatter(rows, entries, first, cursors, window)
            file.write(window.data)
            del window
    return Adjacency(indptr, mapped(folder / "adjacency", np.int32))
