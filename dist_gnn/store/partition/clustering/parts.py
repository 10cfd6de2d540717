"""Choosing parts: METIS on the graph of communities, then moves that cut fewer edges or balance better.

A part's load is three counts: its nodes, its edges and its training nodes. A vertex's ties are its numbers of
edges to each part. The price is the weight of imbalance, relative to cut edges.
"""

from collections.abc import Iterable

import numpy as np
from numba import njit
from scipy import sparse

from dist_gnn.store.partition.clustering.adjacency import Adjacency, PositionRange
from dist_gnn.store.partition.clustering.communities import contract
from dist_gnn.store.partition.clustering.metis import metis
from dist_gnn.store.partition.spill import Spill
from dist_gnn.store.partition.stages import Stages
from dist_gnn.tables.schema.definition import TRAIN

# For a part's nodes, edges and training nodes: how far the count may differ from the mean without a penalty,
# and the weight of that penalty.
_SLACK = np.array([0.03, 0.15, 0.10])
_IMPORTANCE = np.array([30.0, 1.0, 1.0])


def community_limit(nodes: int, parts: int) -> int:
    """The most nodes in a community: few enough that METIS can balance the parts with whole communities."""
    return max(1, min(nodes // (parts * 64), 20_000))


@njit(inline="always")
def _imbalance_change(
    loads: np.ndarray, part: int, load: np.ndarray, sign: float, means: np.ndarray
) -> float:
    """How much worse a part's balance gets by taking (+1) or losing (-1) a load."""
    change = 0.0
    for kind in range(3):
        # Only nodes have a lower bound: a part with few edges or training nodes slows no worker.
        before = loads[part, kind] - means[kind]
        after = loads[part, kind] + sign * load[kind] - means[kind]
        if kind == 0:
            before = abs(before)
            after = abs(after)
        tolerance = max(_SLACK[kind] * means[kind], 0.5)
        change += (
            _IMPORTANCE[kind]
            * (max(after - tolerance, 0) ** 2 - max(before - tolerance, 0) ** 2)
            / means[kind] ** 2
        )
    return change


@njit(inline="always")
def _best_move(
    ties: np.ndarray, current: int, load: np.ndarray, loads: np.ndarray, means: np.ndarray, price: float
) -> tuple[int, float]:
    """The part to which moving a vertex lowers cut + price × imbalance most, and by how much."""
    best = current
    best_gain = 1e-9
    leaving = -ties[current] - price * _imbalance_change(loads, current, load, -1.0, means)
    if loads[current, 0] <= load[0]:  # the move would leave its part empty
        return best, best_gain
    for part in range(len(loads)):
        if part != current and (ties[part] > 0 or leaving > 0):
            gain = leaving + ties[part] - price * _imbalance_change(loads, part, load, 1.0, means)
            if gain > best_gain:
                best = part
                best_gain = gain
    return best, best_gain


@njit(cache=True, nogil=True)
def _sweep(
    indptr: np.ndarray,
    indices: np.ndarray,
    weights: np.ndarray,
    parts_of_indices: np.ndarray,
    order: np.ndarray,
    sizes: np.ndarray,
    parts: np.ndarray,
    loads: np.ndarray,
    price: float,
) -> float:
    """Make each vertex's best move, in this order, and return the gain."""
    means = np.maximum(loads.sum(axis=0) / len(loads), 1.0)
    ties = np.zeros(len(loads))
    total = 0.0
    for vertex in order:
        ties[:] = 0
        for edge in range(indptr[vertex], indptr[vertex + 1]):
            ties[parts_of_indices[indices[edge]]] += weights[edge]
        current = parts[vertex]
        best, gain = _best_move(ties, current, sizes[vertex], loads, means, price)
        if best != current:
            for kind in range(3):
                loads[current, kind] -= sizes[vertex, kind]
                loads[best, kind] += sizes[vertex, kind]
            parts[vertex] = best
            total += gain
    return total


@njit(cache=True, nogil=True)
def _movers(
    indptr: np.ndarray,
    neighbours: np.ndarray,
    first: int,
    training: np.ndarray,
    parts: np.ndarray,
    loads: np.ndarray,
    price: float,
) -> tuple[np.ndarray, np.ndarray]:
    """The nodes that would gain by moving, and their ties.

    A mover's row has its position, its number of ties, and how many more edges its move would cut.
    A tie's row has a part, and the number of the mover's edges to that part.
    """
    means = np.maximum(loads.sum(axis=0) / len(loads), 1.0)
    neighbour_parts = np.empty(len(neighbours), np.int16)
    for edge in range(len(neighbours)):  # a loop of its own, so that these cache misses overlap
        neighbour_parts[edge] = parts[neighbours[edge]]
    movers = np.empty((len(training), 3), np.int32)
    all_ties = np.empty((len(neighbours), 2), np.int32)  # most of these two arrays is never touched
    ties = np.zeros(len(loads), np.int32)
    load = np.ones(3)
    count = 0
    used = 0
    for row in range(len(training)):
        ties[:] = 0
        for edge in range(indptr[row], indptr[row + 1]):
            ties[neighbour_parts[edge]] += 1
        load[1] = indptr[row + 1] - indptr[row]
        load[2] = training[row]
        current = parts[first + row]
        best, _ = _best_move(ties, current, load, loads, means, price)
        if best != current:
            before = used
            for part in range(len(ties)):
                if ties[part]:
                    all_ties[used, 0] = part
                    all_ties[used, 1] = ties[part]
                    used += 1
            movers[count, 0] = first + row
            movers[count, 1] = used - before
            movers[count, 2] = ties[current] - ties[best]
            count += 1
    return movers[:count].copy(), all_ties[:used].copy()


def _range_movers(
    spill: Spill, state: str, loads: np.ndarray, price: float, positions: PositionRange
) -> tuple[np.ndarray, np.ndarray]:
    training = spill.load("splits", np.int8, positions.start, positions.stop) == TRAIN
    return _movers(
        *positions.rows(spill), positions.start, training, spill.mapped(state, np.int16), loads.copy(), price
    )


def _sums(groups: np.ndarray, columns: Iterable[np.ndarray | None], count: int) -> np.ndarray:
    """Each group's sums of nodes, edges and training nodes. A column that is None counts 1 for each row."""
    return np.stack([np.bincount(groups, column, count) for column in columns], axis=1).astype(float)


def _place_communities(stages: Stages, adjacency: Adjacency, sizes: np.ndarray, count: int) -> np.ndarray:
    coarse, share = contract(stages, adjacency, len(sizes))
    edges_per_part = max(adjacency.entries, adjacency.nodes) / count
    arrays = coarse.indptr.astype(np.int64), coarse.indices.astype(np.int32), coarse.data
    order = np.arange(len(sizes))

    def improved(guess: np.ndarray) -> tuple[float, np.ndarray]:
        parts = guess.astype(np.int16)
        loads = _sums(parts, sizes.T, count)
        for price in np.geomspace(0.01, 10, 12) * edges_per_part * share:  # cheap moves first
            _sweep(*arrays, parts, order, sizes, parts, loads, price)
        return coarse.data[np.repeat(parts, np.diff(coarse.indptr)) != parts[coarse.indices]].sum(), parts

    return min(map(improved, _first_guesses(coarse, sizes[:, 0], count)), key=lambda tried: tried[0])[1]


def _move_nodes(
    stages: Stages,
    adjacency: Adjacency,
    degrees: np.ndarray,
    training: np.ndarray,
    parts: np.ndarray,
    count: int,
) -> None:
    """Refines `parts` in place.

    Tasks find the nodes to move. The driver moves them, starting with those that save the most cut edges.
    """
    loads = _sums(parts, [None, degrees, training], count)
    edges_per_part = max(adjacency.entries, adjacency.nodes) / count
    every_part = np.arange(count, dtype=np.int16)
    for sweep, price in enumerate(np.geomspace(1, 100, 10) * edges_per_part):
        gain = 0.0
        for turn, ranges in enumerate(adjacency.turns()):
            name = f"moving-{sweep}-{turn}"
            stages.spill.save(name, parts)
            proposals = stages.map(_range_movers, ranges, name, loads, price)
            movers, ties = map(np.concatenate, zip(*proposals, strict=True))
            stages.spill.remove([name])
            positions, lengths, extra_cuts = movers.T
            sizes = np.column_stack([np.ones(len(positions)), degrees[positions], training[positions]])
            indptr = np.append(0, lengths.cumsum())
            order = extra_cuts.argsort(kind="stable")
            mover_parts = parts[positions]
            gain += _sweep(indptr, *ties.T.copy(), every_part, order, sizes, mover_parts, loads, price)
            parts[positions] = mover_parts
        if gain < 2e-4 * adjacency.entries and (loads <= loads.mean(axis=0) * (1 + 1.3 * _SLACK)).all():
            break


def choose_parts(stages: Stages, adjacency: Adjacency, count: int, keep_whole: bool) -> np.ndarray:
    """Each position's part. With `keep_whole`, no community is split."""
    if count == 1:
        return np.zeros(adjacency.nodes, np.int16)
    communities = stages.spill.load("communities", np.int32)
    degrees = adjacency.degrees(stages.spill)
    training = stages.spill.load("splits", np.int8) == TRAIN
    sizes = _sums(communities, [None, degrees, training], 0)
    parts = _place_communities(stages, adjacency, sizes, count)[communities]
    if not keep_whole:
        _move_nodes(stages, adjacency, degrees, training, parts, count)
    return parts


def _first_guesses(graph: sparse.csr_matrix, sizes: np.ndarray, count: int) -> np.ndarray:
    """Starting assignments of communities to parts, one in each row."""
    if len(sizes) < 4 * count or graph.nnz == 0:  # too small a graph for METIS
        return ((np.cumsum(sizes) - sizes) * count // sizes.sum())[None]
    tries = int(np.clip(2_000_000 // graph.nnz, 1, 12))
    arrays = [array.astype(np.int64) for array in (graph.indptr, graph.indices, graph.data, sizes)]
    return np.frombuffer(metis(arrays, count, tries), np.int64).reshape(tries, -1)
