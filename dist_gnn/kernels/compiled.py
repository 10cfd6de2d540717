"""Loops compiled by numba, for the CPU. Each has a torch form beside its caller."""

import numpy as np
from numba import njit

from dist_gnn.kernels.hashing import FIRST, SECOND


@njit(
    [f"Tuple(({t}[::1], int32[::1]))({t}[::1], {t}[::1])" for t in ("int32", "int64")], cache=True, nogil=True
)
def relabel(first: np.ndarray, rest: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # A hash table sized by the hop, so that the cost does not grow with the graph.
    total = len(first) + len(rest)
    bits = 4
    while (1 << bits) < 1.3 * total:
        bits += 1
    table = np.full((1 << bits, 2), -1, rest.dtype)
    nodes = np.empty(total, rest.dtype)
    places = np.empty(total, np.int32)
    count = 0
    for i in range(total):
        node = first[i] if i < len(first) else rest[i - len(first)]
        # Runs of eight nodes share a cache line: a community's nodes are numbered together.
        run = (node >> 3) + (np.int64(node) >> 32) * 1000003
        slot = (((run * 2654435761) & 0xFFFFFFFF) >> (35 - bits) << 3) | (node & 7)
        while table[slot, 0] != node and table[slot, 0] != -1:
            slot = (slot + 9) & ((1 << bits) - 1)
        if table[slot, 0] == -1:
            table[slot, 0] = node
            table[slot, 1] = count
            nodes[count] = node
            count += 1
        places[i] = table[slot, 1]
    return nodes[:count], places[len(first) :]


@njit(inline="always")
def _mix(value: np.uint32) -> np.uint32:
    value = np.uint32((value ^ (value >> np.uint32(16))) * np.uint32(0x85EBCA6B))
    value = np.uint32((value ^ (value >> np.uint32(13))) * np.uint32(0xC2B2AE35))
    return np.uint32(value ^ (value >> np.uint32(16)))


@njit(inline="always")
def _times(bits: int, scale: np.float32, shift: int) -> np.uint32:
    """Floats travel as integers here, so that bf16, the upper half of a float32, works too."""
    value = np.float32(np.uint32(np.uint32(bits) << np.uint32(shift)).view(np.float32) * scale).view(
        np.uint32
    )
    return np.uint32(np.uint32(value + np.uint32((1 << shift) >> 1)) >> np.uint32(shift))


@njit(cache=True, nogil=True)
def relu_dropout(
    bits: np.ndarray, scale: np.float32, threshold: np.uint32, step: np.uint32, start: np.uint32
) -> None:
    shift = 32 - 8 * bits.itemsize
    for i in range(len(bits)):
        keep = _mix(np.uint32(np.uint32(i) * step + start)) >= threshold
        value = _times(bits[i], scale, shift)
        bits[i] = value if keep & (bits[i] > 0) else np.uint32(0)


@njit(cache=True, nogil=True)
def draw_lowest(
    starts: np.ndarray, totals: np.ndarray, indices: np.ndarray, fanout: int, seed: int
) -> np.ndarray:
    drawn = np.empty(np.minimum(totals, fanout).sum(), np.int64)
    count = 0
    lowest = np.empty(min(fanout, totals.max()), np.int64)  # ascending: a hash, then a place in the row
    for row in range(len(starts)):
        held = 0
        for place in range(totals[row]):
            value = (np.int64(indices[starts[row] + place]) + seed) * FIRST  # `scramble`, for one value
            value = (value ^ ((value >> 32) & 0xFFFFFFFF)) * SECOND
            value = ((value >> 33) & 0x7FFFFFFF) << 32 | place
            if held < fanout or value < lowest[held - 1]:
                held = min(held + 1, fanout)
                slot = held - 1
                while slot and lowest[slot - 1] > value:
                    lowest[slot] = lowest[slot - 1]
                    slot -= 1
                lowest[slot] = value
        for slot in range(held):
            drawn[count] = starts[row] + (lowest[slot] & 0xFFFFFFFF)
            count += 1
    return drawn


@njit(cache=True, nogil=True)
def ends_until(times: np.ndarray, starts: np.ndarray, stops: np.ndarray, until: np.ndarray) -> np.ndarray:
    ends = starts.copy()
    sizes = stops - starts
    for first in range(0, len(ends), 64):  # searches take each step together, so their cache misses overlap
        last = min(first + 64, len(ends))
        while sizes[first:last].max():
            for row in range(first, last):
                if sizes[row]:
                    half = sizes[row] >> 1
                    is_past = times[ends[row] + half] <= until[row]
                    ends[row] += is_past * (sizes[row] - half)
                    sizes[row] = half
    return ends


@njit(cache=True, nogil=True)
def find_entries(
    indices: np.ndarray, starts: np.ndarray, stops: np.ndarray, indptr: np.ndarray, wanted: np.ndarray
) -> np.ndarray:
    """The places in each span of `indices` that hold one of that span's sorted `wanted` values."""
    found = []
    for span in range(len(starts)):
        own = wanted[indptr[span] : indptr[span + 1]]
        for place in range(starts[span], stops[span]):
            value = indices[place]
            if own[0] <= value <= own[-1] and (len(own) == 1 or own[np.searchsorted(own, value)] == value):
                found.append(place)
    return np.array(found, np.int64)
