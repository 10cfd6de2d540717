"""Loops compiled by numba, for the CPU. Their equivalents in torch are beside their callers."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from dist_gnn.kernels.hashing import FIRST, SECOND

_AHEAD = 16  # how many steps early a loop asks for the memory that it will read at random


@intrinsic
def _prefetch(_: Any, address: Any) -> Any:
    """Ask the processor for a cache line, without waiting for it."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, integer = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, integer, integer, integer])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        builder.call(function, [builder.inttoptr(arguments[0], pointer), *map(integer, (0, 3, 1))])

    return types.void(types.int64), emit


@intrinsic
def _copy(_: Any, destination: Any, source: Any, size: Any) -> Any:
    """Copy `size` bytes from one address to another."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointers = (builder.inttoptr(address, ir.IntType(8).as_pointer()) for address in arguments[:2])
        cgutils.raw_memcpy(builder, *pointers, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


@njit(cache=True, nogil=True)
def copy_rows(table: int, table_rows: int, row_bytes: int, index: np.ndarray, out: int) -> None:
    """Copy the rows at `index` of a contiguous table to `out`. Both are given as addresses."""
    for i in range(len(index)):
        if not 0 <= index[i] < table_rows:
            raise IndexError("The table has no such row.")
        later = table + np.int64(index[min(i + _AHEAD, len(index) - 1)]) * row_bytes
        for offset in range(0, min(512, row_bytes) + 63, 64):
            _prefetch(later + offset)
        _copy(out + i * row_bytes, table + np.int64(index[i]) * row_bytes, row_bytes)


@njit(inline="always")
def _first_slot(node: int, bits: int) -> np.int64:
    """A node's hash. Eight consecutive nodes share a cache line, as a community is numbered together."""
    group = (node >> 3) + (np.int64(node) >> 32) * 1000003
    return (((group * 2654435761) & 0xFFFFFFFF) >> (35 - bits) << 3) | (node & 7)


@njit(cache=True, nogil=True)
def _hashed(nodes: np.ndarray) -> tuple[np.ndarray, int]:
    """Each node's slot in a hash table, and the number of slots, which does not grow with the graph."""
    bits = 4
    while (1 << bits) < 1.3 * len(nodes):
        bits += 1
    table = np.full(1 << bits, -1, nodes.dtype)
    slots = np.empty_like(nodes)
    for i in range(len(nodes)):
        later = _first_slot(nodes[min(i + _AHEAD, len(nodes) - 1)], bits)
        _prefetch(np.int64(table.ctypes.data) + later * table.itemsize)
        slot = _first_slot(nodes[i], bits)
        # One test for "holds another node": a test for "is empty" would be hard to predict.
        while min(np.uint64(table[slot] ^ nodes[i]), np.uint64(table[slot] + 1)):
            slot = (slot + 9) & ((1 << bits) - 1)
        table[slot] = nodes[i]
        slots[i] = slot
    return slots, len(table)


@njit(
    [f"Tuple(({t}[::1], int32[::1]))({t}[::1], {t}[::1])" for t in ("int32", "int64")], cache=True, nogil=True
)
def relabel(first: np.ndarray, rest: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct nodes in order of appearance, and the place among them of each node of `rest`."""
    nodes = np.concatenate((first, rest))
    highest = np.uint64(0)
    for i in range(len(nodes)):
        highest = max(highest, np.uint64(nodes[i]))
    # If a slot for every node takes no more room than a hash table, the nodes need no hashing.
    slots, size = (nodes, np.int64(highest) + 1) if highest < np.uint64(4 * len(nodes)) else _hashed(nodes)
    place_by_slot = np.full(size, len(nodes), np.int32)
    places = np.empty(len(nodes), np.int32)
    count = 0
    for i in range(len(nodes)):  # no branch: the next new node overwrites a repeated one
        slot = np.uint64(slots[i])
        places[i] = place_by_slot[slot] = min(place_by_slot[slot], count)
        nodes[np.uint64(count)] = nodes[i]
        count += places[i] == count
    return nodes[:count], places[len(first) :]


@njit(inline="always")
def _mix(value: np.uint32) -> np.uint32:
    """MurmurHash3's finaliser, which spreads each bit over all 32."""
    value = np.uint32((value ^ (value >> np.uint32(16))) * np.uint32(0x85EBCA6B))
    value = np.uint32((value ^ (value >> np.uint32(13))) * np.uint32(0xC2B2AE35))
    return np.uint32(value ^ (value >> np.uint32(16)))


@njit(inline="always")
def _scale_bits(bits: int, scale: np.float32, shift: int) -> np.uint32:
    """Multiply a float, given as its bits, by `scale`. With a `shift` of 16, the float is a bf16."""
    value = np.float32(np.uint32(np.uint32(bits) << np.uint32(shift)).view(np.float32) * scale).view(
        np.uint32
    )
    return np.uint32(np.uint32(value + np.uint32((1 << shift) >> 1)) >> np.uint32(shift))


@njit(inline="always")
def _relu_dropout(bits: Any, out: Any, scale: Any, threshold: Any, step: Any, start: Any) -> None:
    shift = 32 - 8 * bits.itemsize
    for i in range(len(bits)):
        keep = _mix(np.uint32(np.uint32(i) * step + start)) >= threshold
        value = _scale_bits(bits[i], scale, shift)
        out[i] = value if keep & (bits[i] > 0) else np.uint32(0)


@njit(cache=True, nogil=True)
def relu_dropout(
    bits: np.ndarray,
    out: np.ndarray,
    scale: np.float32,
    threshold: np.uint32,
    step: np.uint32,
    start: np.uint32,
) -> None:
    """dropout(relu(x)) on floats viewed as integers. `out` may be `bits`.

    Value i is dropped if the hash of i * step + start is below `threshold`.
    """
    if bits.ctypes.data == out.ctypes.data:  # arrays that overlap would keep the loop from being vectorised
        _relu_dropout(out, out, scale, threshold, step, start)
    else:
        _relu_dropout(bits, out, scale, threshold, step, start)


@njit(cache=True, nogil=True)
def draw_lowest(
    starts: np.ndarray, totals: np.ndarray, indices: np.ndarray, fanout: int, seed: int
) -> np.ndarray:
    """LABOR sampling: the places of the `fanout` sources with the lowest hashes in each span."""
    drawn = np.empty(np.minimum(totals, fanout).sum(), np.int64)
    count = 0
    lowest = np.empty(min(fanout, totals.max()), np.int64)  # ascending: a hash, then a place in the row
    for row in range(len(starts)):
        held = 0
        for place in range(totals[row]):
            value = _scramble(np.int64(indices[starts[row] + place]) + seed) << 32 | place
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


@njit(inline="always")
def _fraction(counter: np.uint64) -> float:
    """A random number in [0, 1), from the SplitMix64 generator."""
    value = counter * np.uint64(0x9E3779B97F4A7C15)
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(value >> np.uint64(11)) * 2.0**-53


@njit(cache=True, nogil=True)
def draw_uniformly(starts: np.ndarray, totals: np.ndarray, fanout: int, seed: int) -> np.ndarray:
    """The places of up to `fanout` edges of each span, by Floyd's algorithm."""
    edges = np.empty(np.minimum(totals, fanout).sum(), starts.dtype)
    is_drawn = np.zeros(totals.max() // 8 + 1, np.uint8)  # a bit for each edge of the current span
    done = 0
    for row in range(len(starts)):
        first = done
        for top in range(max(totals[row] - fanout, 0), totals[row]):
            pick = np.int64(_fraction(np.uint64(seed << 32) + np.uint64(done)) * (top + 1))
            pick += (top - pick) * (is_drawn[pick >> 3] >> (pick & 7) & 1)
            is_drawn[pick >> 3] |= 1 << (pick & 7)
            edges[done] = starts[row] + pick
            done += 1
        for place in range(first, done):
            is_drawn[(edges[place] - starts[row]) >> 3] = 0
    return edges


@njit(cache=True, nogil=True)
def ends_until(times: np.ndarray, starts: np.ndarray, stops: np.ndarray, until: np.ndarray) -> np.ndarray:
    """For each span, the place after its last entry whose time is at most `until`, by binary search."""
    ends = starts.copy()
    sizes = stops - starts
    for first in range(0, len(ends), 64):  # searches take each step together, so their cache misses overlap
        last = min(first + 64, len(ends))
        while sizes[first:last].max():
            for row in range(first, last):
                if sizes[row]:
                    half = sizes[row] >> 1
                    is_past = times[ends[row] + half] <= until[row]
                    ends[row] += is_past * (sizes[row] - half)  # a branch here could not be predicted
                    sizes[row] = half
    return ends


@njit(cache=True, nogil=True)
def find_entries(
    indices: np.ndarray, starts: np.ndarray, stops: np.ndarray, indptr: np.ndarray, wanted: np.ndarray
) -> np.ndarray:
    """The places in each span of `indices` that hold one of that span's sorted `wanted` values."""
    places = []
    for span in range(len(starts)):
        span_wanted = wanted[indptr[span] : indptr[span + 1]]
        for place in range(starts[span], stops[span]):
            value = indices[place]
            if span_wanted[0] <= value <= span_wanted[-1] and (
                len(span_wanted) == 1 or span_wanted[np.searchsorted(span_wanted, value)] == value
            ):
                places.append(place)
    return np.array(places, np.int64)


@njit(cache=True, nogil=True)
def added_spans(
    numbers: np.ndarray, indptr: np.ndarray, nodes: np.ndarray, edge_types: np.ndarray, type_bits: int
) -> tuple[np.ndarray, np.ndarray]:
    """Where each span's added edges start and stop, as in `added_edges.added_spans`."""
    starts, stops = np.empty(len(nodes), np.int64), np.empty(len(nodes), np.int64)
    for span in range(len(nodes)):
        wanted = np.int64(nodes[span]) << type_bits | (edge_types[span] if len(edge_types) else 0)
        row = np.searchsorted(numbers, wanted)
        starts[span], stops[span] = indptr[row], indptr[row + (numbers[row] == wanted)]
    return starts, stops


@njit(inline="always")
def _scramble(value: int) -> int:
    """`hashing.scramble` for one value."""
    value = value * FIRST
    value = (value ^ ((value >> 32) & 0xFFFFFFFF)) * SECOND
    return (value >> 33) & 0x7FFFFFFF


@njit(cache=True, nogil=True)
def mixed_draw(
    old_drawn: np.ndarray,
    old_totals: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    nodes: np.ndarray,
    first_new: int,
    fanout: int,
    seed: int,
    latest: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The fields of `Mixed`, for a draw over old and added edges. See `added_edges.mixed_draw`.

    `old_drawn` is the number of old edges that were drawn from each span.
    """
    totals = (old_totals + stops - starts).astype(np.int32)
    most_added = stops - starts if fanout < 0 else np.minimum(stops - starts, fanout)
    all_old_drawn = old_drawn.sum()
    counts = np.empty(len(old_drawn), np.int32)
    added_places = np.empty(most_added.sum(), np.int64)
    order = np.empty(all_old_drawn + len(added_places), np.int64)
    old_done = added_done = done = 0
    for span in range(len(old_drawn)):
        added_total = stops[span] - starts[span]
        old_kept, added_drawn, skipped, random = np.int64(old_drawn[span]), most_added[span], 0, 0
        is_sampled = added_total > 0 and fanout >= 0 and not latest
        if is_sampled:
            random = _scramble((np.int64(nodes[span]) if nodes[span] < first_new else -1) - (seed << 31) - 1)
            count = min(totals[span], fanout)
            added_drawn = (count * added_total + random % totals[span]) // totals[span]
            random = _scramble(random)
            old_kept = count - added_drawn
            skipped = random % old_drawn[span] if old_kept < old_drawn[span] else 0
        for step in range(old_kept):
            order[done + step] = (
                old_done + skipped + step - (old_drawn[span] if skipped + step >= old_drawn[span] else 0)
            )
        for step in range(added_drawn):
            added_places[added_done + step] = starts[span] + (
                (step * added_total + random % added_total) // added_drawn
                if is_sampled
                else added_total - added_drawn + step
            )
            order[done + old_kept + step] = all_old_drawn + added_done + step
        counts[span] = old_kept + added_drawn
        old_done += old_drawn[span]
        added_done += added_drawn
        done += old_kept + added_drawn
    return added_places[:added_done], order[:done], counts, totals


@njit(cache=True, nogil=True)
def draw_repeatably(
    starts: np.ndarray, totals: np.ndarray, nodes: np.ndarray, fanout: int, seed: int
) -> np.ndarray:
    """Up to `fanout` evenly spaced places of each span. The offset depends on the node and the seed."""
    edges = np.empty(np.minimum(totals, fanout).sum(), np.int64)
    done = 0
    for row in range(len(starts)):
        count = min(totals[row], fanout)
        random = _scramble(np.int64(nodes[row]) + (seed << 31))
        for step in range(count):
            edges[done + step] = starts[row] + (step * np.int64(totals[row]) + random % totals[row]) // count
        done += count
    return edges


@njit(cache=True, nogil=True, fastmath=True)
def sum_rows(
    table: np.ndarray,
    first: int,
    indptr: np.ndarray,
    indices: np.ndarray,
    weights: np.ndarray,
    normalises: bool,
    steps: np.ndarray,
    out: np.ndarray,
    first_out: int,
) -> None:
    """A weighted sum of the table's rows for each row of a CSC matrix, written into `out`.

    It reads `len(steps)` columns from column `first` on. It writes their sums from column `first_out` on,
    each multiplied by its entry in `steps`.
    Empty `weights` stand for ones. With `normalises`, each row is first scaled to unit length.
    """
    width = len(steps)
    start = np.int64(table.ctypes.data) + first * table.itemsize
    for row in range(len(indptr) - 1):
        total = out[row, first_out : first_out + width]
        total[:] = 0
        for edge in range(indptr[row], indptr[row + 1]):
            later = start + np.int64(indices[min(edge + _AHEAD, len(indices) - 1)]) * table.strides[0]
            for offset in range(0, min(256, width * table.itemsize) + 63, 64):
                _prefetch(later + offset)
            values = table[indices[edge], first : first + width]
            weight = weights[edge] if len(weights) else np.float32(1)
            if normalises:
                squares = np.float32(0)
                for column in range(width):
                    squares += np.float32(values[column]) * np.float32(values[column])
                weight /= max(np.sqrt(squares), np.float32(1))
            for column in range(width):
                total[column] += weight * np.float32(values[column])
        for column in range(width):
            total[column] *= steps[column]


@njit(cache=True, nogil=True)
def transposed(
    indptr: np.ndarray, indices: np.ndarray, weights: np.ndarray, factors: np.ndarray, columns: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The `indptr`, indices and values of a sparse matrix's transpose, by a counting sort.

    A value is its row's factor times its weight. Empty `weights` stand for ones.
    """
    starts = np.zeros(columns + 2, indptr.dtype)
    for column in indices:
        starts[column + 2] += 1
    for column in range(columns):
        starts[column + 2] += starts[column + 1]
    rows, values = np.empty_like(indices), np.empty(len(indices), np.float32)
    for row in range(len(indptr) - 1):
        for entry in range(indptr[row], indptr[row + 1]):
            place = indices[entry] + 1
            rows[starts[place]] = row
            values[starts[place]] = factors[row] * weights[entry] if len(weights) else factors[row]
            starts[place] += 1
    return starts[:-1], rows, values


@njit(cache=True, nogil=True)
def text_entries(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rows of word counts as a sparse matrix with rows of unit length: `indptr`, columns and values."""
    size = np.count_nonzero(counts)
    indptr = np.zeros(len(counts) + 1, np.int32)
    places, values = np.empty(size + 1, np.int32), np.empty(size + 1, np.float32)
    done = 0
    for row in range(len(counts)):
        for place in range(counts.shape[1]):  # no branch: the next entry overwrites a zero
            places[done] = place
            done += counts[row, place] > 0
        squares = 0.0
        for entry in range(indptr[row], done):
            values[entry] = counts[row, places[entry]]
            squares += values[entry] ** 2
        values[indptr[row] : done] /= np.float32(np.sqrt(squares))
        indptr[row + 1] = done
    return indptr, places[:size], values[:size]


@njit(cache=True, nogil=True, fastmath=True)
def scatter_rows(
    indptr: np.ndarray, places: np.ndarray, values: np.ndarray, rows: np.ndarray, out: np.ndarray
) -> None:
    """Adds the transposed sparse matrix times `rows` to `out`."""
    for row in range(len(indptr) - 1):
        source = rows[row]
        for entry in range(indptr[row], indptr[row + 1]):
            total, value = out[places[entry]], values[entry]
            for column in range(len(source)):
                total[column] += value * source[column]
