"""Joining ids through their codes: hashes of a fixed width, however long the ids are.

An integer id's code has 64 bits, and no other integer shares it. A text id's code has 128 bits: among two
billion ids, the chance of any collision is about 1 in 10^20. A node's `position` is its place in the order of
the codes. All stages before the final numbering use positions, so the order of the input's rows cannot change
the graph.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numba import njit

from dist_gnn.store.indexes.hashes import codes_of
from dist_gnn.store.partition.spill import Spill
from dist_gnn.tables.cells.values import keys_like
from dist_gnn.tables.rows import find_loosely

_BLOCK = 1024  # look-ups at a time, so that their cache misses overlap


@njit(inline="always")
def _slot(code: np.uint64, slots: int) -> np.int64:
    return np.int64((code >> np.uint64(32)) * np.uint64(slots) >> np.uint64(32))


@njit(cache=True, nogil=True)
def _directory(codes: np.ndarray) -> np.ndarray:
    """Cuts the space of codes into one equal range per node, and returns the first position in each range."""
    starts = np.zeros(len(codes) + 1, np.int32)
    for position in range(len(codes)):
        starts[_slot(codes[position, 0], len(codes)) + 1] += 1
    for slot in range(len(codes)):
        starts[slot + 1] += starts[slot]
    return starts


@njit(cache=True, nogil=True)
def _find(codes: np.ndarray, directory: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    positions = np.empty(len(wanted), np.int32)
    seen = np.empty(_BLOCK, np.uint64)
    last = len(codes) - 1
    for start in range(0, len(wanted), _BLOCK):
        stop = min(start + _BLOCK, len(wanted))
        for row in range(start, stop):
            positions[row] = min(directory[_slot(wanted[row, 0], len(codes))], last)
        for row in range(start, stop):
            seen[row - start] = codes[positions[row], 0]
        for row in range(start, stop):
            code = wanted[row, 0]
            position = min(positions[row] + (seen[row - start] < code), last)
            position = min(
                position + (codes[position, 0] < code), last
            )  # most are found by now, without a branch
            while position < last and (
                codes[position, 0] < code
                or (codes[position, 0] == code and codes[position, -1] < wanted[row, -1])
            ):
                position += 1
            positions[row] = (
                position if codes[position, 0] == code and codes[position, -1] == wanted[row, -1] else -1
            )
    return positions


@dataclass(frozen=True)
class PositionIndex:
    """Looks up the positions of one type's ids, in memory-mapped files of sorted codes.

    A node takes 12 bytes, or 20 if ids are text. It takes 4 more if the graph has several types.
    """

    spill: Spill
    node_type: int = 0
    is_only_type: bool = True  # if so, a code's place among the sorted codes is its node's position

    def save(self, codes: np.ndarray, positions: np.ndarray) -> None:
        self.spill.save(f"join-codes-{self.node_type}", codes)
        self.spill.save(f"join-directory-{self.node_type}", _directory(codes))
        if not self.is_only_type:
            self.spill.save(f"join-positions-{self.node_type}", np.append(positions, np.int32(-1)))

    def named(self, keys: pa.Array, key_type: pa.DataType) -> np.ndarray:
        """The position of each id that an edge or a link names, or -1."""
        return find_loosely(lambda wanted: self.find(keys_like(wanted, key_type)), keys)

    def find(self, keys: pa.Array) -> np.ndarray:
        """The position of each key, or -1. The keys have the nodes' type, and may be null."""
        wanted = codes_of(keys)
        codes = self.spill.mapped(f"join-codes-{self.node_type}", np.uint64).reshape(-1, wanted.shape[1])
        if not len(codes):
            return np.full(len(keys), -1, np.int32)
        places = _find(codes, self.spill.mapped(f"join-directory-{self.node_type}", np.int32), wanted)
        if keys.null_count:
            places[np.asarray(keys.is_null())] = -1
        if self.is_only_type:
            return places
        return self.spill.mapped(f"join-positions-{self.node_type}", np.int32)[places]
