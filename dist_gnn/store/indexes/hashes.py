"""Compiled hashing and searching of ids.

Do not change the hashes: the edge splits of stored graphs were derived from them.
"""

import numpy as np
import pyarrow as pa
from numba import njit

from dist_gnn.tables.schema.definition import EDGE_SPLITS


@njit(inline="always")
def mix(value: np.uint64) -> np.uint64:
    """SplitMix64's finaliser. It is one to one, and each input bit affects every output bit."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@njit(cache=True, nogil=True)
def _integer_codes(keys: np.ndarray) -> np.ndarray:
    codes = np.empty((len(keys), 1), np.uint64)
    for row in range(len(keys)):
        codes[row, 0] = mix(np.uint64(keys[row]))
    return codes


@njit(cache=True, nogil=True)
def _text_codes(offsets: np.ndarray, letters: np.ndarray) -> np.ndarray:
    codes = np.empty((len(offsets) - 1, 2), np.uint64)
    for row in range(len(codes)):
        stop = offsets[row + 1]
        first = mix(np.uint64(stop - offsets[row]))
        second = ~first
        for start in range(offsets[row], stop, 8):
            word = np.uint64(0)
            for place in range(start, min(start + 8, stop)):
                word = word << np.uint64(8) | np.uint64(letters[place])
            first = mix(first ^ word)
            second = mix(second + first) ^ word
        codes[row, 0] = mix(first + second)
        codes[row, 1] = second
    return codes


def _read_only(buffer: pa.Buffer | None, dtype: type) -> np.ndarray:
    size = np.dtype(dtype).itemsize
    values: np.ndarray = np.frombuffer(buffer or b"", dtype, (buffer.size if buffer else 0) // size)
    values.flags.writeable = False
    return values


def codes_of(keys: pa.Array) -> np.ndarray:
    """Each key's hash, or "code": a row of one uint64 for an integer key, and of two for a text key."""
    start, stop = keys.offset, keys.offset + len(keys)
    if pa.types.is_integer(keys.type):
        return _integer_codes(_read_only(keys.buffers()[1], np.int64)[start:stop])
    _, offsets, letters = keys.buffers()
    return _text_codes(_read_only(offsets, np.int32)[start : stop + 1], _read_only(letters, np.uint8))


_HASHED_SPLITS = np.array(EDGE_SPLITS, np.int8)


@njit(cache=True, nogil=True)
def hashed_edge_splits(sources: np.ndarray, destinations: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Each edge's split, 80/10/10 by its ends' hashes. An edge and its reverse get the same split."""
    splits = np.empty(len(sources), np.int8)
    for edge in range(len(splits)):
        one = np.uint64(hashes[sources[edge]])
        other = np.uint64(hashes[destinations[edge]])
        pair = min(one, other) << np.uint64(32) | max(one, other)
        splits[edge] = _HASHED_SPLITS[mix(pair) % np.uint64(10)]
    return splits


@njit(inline="always")
def _compared(one: np.ndarray, other: np.ndarray) -> int:
    for place in range(min(len(one), len(other))):
        if one[place] != other[place]:
            return -1 if one[place] < other[place] else 1
    return len(one) - len(other)


@njit(cache=True, nogil=True)
def search_texts(
    offsets: np.ndarray, letters: np.ndarray, wanted_offsets: np.ndarray, wanted_letters: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each wanted text's insertion point among the sorted texts, and whether it is among them."""
    places = np.zeros(len(wanted_offsets) - 1, np.int64)
    is_there = np.zeros(len(places), np.bool_)
    for row in range(len(places)):
        wanted = wanted_letters[wanted_offsets[row] : wanted_offsets[row + 1]]
        stop = len(offsets) - 1
        while places[row] < stop:
            middle = (places[row] + stop) // 2
            order = _compared(letters[offsets[middle] : offsets[middle + 1]], wanted)
            is_there[row] |= order == 0
            if order < 0:
                places[row] = middle + 1
            else:
                stop = middle
    return places, is_there
