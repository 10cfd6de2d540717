"""Choosing parts: METIS on the graph of communities, then moves that cut less or balance better."""

import numpy as np
import pymetis
from numba import njit
from scipy import sparse

from dist_gnn.ingest.adjacency import Adjacency
from dist_gnn.ingest.communities import contract

# How far a part's nodes, edges and training nodes may stray from the mean before that is penalised,
# and how much each excess counts.
_SLACK = np.array([0.03, 0.15, 0.10])
_IMPORTANCE = np.array([30.0, 1.0, 1.0])


def community_limit(nodes: int, parts: int) -> int:
    """Small enough that METIS can balance the parts with whole communities."""
    return max(1, min(nodes // (parts * 64), 20_000))


@njit(inline="always")
def _strain(loads: np.ndarray, part: int, load: np.ndarray, sign: float, means: np.ndarray) -> float:
    """How much worse a part's balance gets by taking (+1) or losing (-1) a load."""
    change = 0.0
    for kind in range(3):
        # Only nodes have a lower bound: a part that is light on the rest slows nobody.
        before = loads[part, kind] - means[kind]
        after = loads[part, kind] + sign * load[kind] - means[kind]
        if kind == 0:
            before = abs(before)
            after = abs(after)
        free = max(_SLACK[kind] * means[kind], 0.5)
        change += (
            _IMPORTANCE[kind] * (max(after - free, 0) ** 2 - max(before - free, 0) ** 2) / means[kind] ** 2
        )
    return change


@njit(cache=True, nogil=True)
def _sweep(
    indptr: np.ndarray,
    indices: np.ndarray,
    weights: np.ndarray,
    sizes: np.ndarray,
    parts: np.ndarray,
    loads: np.ndarray,
    price: float,
) -> float:
    """Make every move that lowers cut + price × strain, and return the gain. No weights means ones."""
    means = np.maximum(loads.sum(axis=0) / len(loads), 1.0)
    ties = np.zeros(len(loads))
    total = 0.0
    for vertex in range(len(parts)):
        ties[:] = 0
        for edge in range(indptr[vertex], indptr[vertex + 1]):
            ties[parts[indices[edge]]] += weights[edge] if len(weights) else 1
        own = best = parts[vertex]
        leaving = -ties[own] - price * _strain(loads, own, sizes[vertex], -1.0, means)
        most = 1e-9
        for part in range(len(loads) if loads[own, 0] > sizes[vertex, 0] else 0):
            if part != own and (ties[part] > 0 or leaving > 0):
                gain = leaving + ties[part] - price * _strain(loads, part, sizes[vertex], 1.0, means)
                if gain > most:
                    best = part
                    most = gain
        if best != own:
            loads[own] -= sizes[vertex]
            loads[best] += sizes[vertex]
            parts[vertex] = best
            total += most
    return total


def _sums(groups: np.ndarray, sizes: np.ndarray, count: int) -> np.ndarray:
    return np.stack([np.bincount(groups, column, count) for column in sizes.T], axis=1)


def choose_parts(
    adjacency: Adjacency, communities: np.ndarray, training: np.ndarray, count: int, keep_whole: bool
) -> np.ndarray:
    """Each node's part. With `keep_whole`, no community is split."""
    if count == 1:
        return np.zeros(len(communities), np.int32)
    sizes = np.ones((len(communities), 3), np.int32)
    sizes[:, 1] = np.diff(adjacency.indptr)
    sizes[:, 2] = training
    coarse, share = contract(adjacency, communities)
    coarse_sizes = _sums(communities, sizes, coarse.shape[0])
    edges_a_part = max(len(adjacency.indices), len(communities)) / count

    def attempt(seed: int) -> tuple[float, np.ndarray]:
        parts = _metis(coarse, coarse_sizes[:, 0], count, seed)
        loads = _sums(parts, coarse_sizes, count)
        for price in np.geomspace(0.01, 10, 12) * edges_a_part * share:  # cheap moves first
            _sweep(coarse.indptr, coarse.indices, coarse.data, coarse_sizes, parts, loads, price)
        return coarse.data[np.repeat(parts, np.diff(coarse.indptr)) != parts[coarse.indices]].sum(), parts

    tries = int(np.clip(2_000_000 // (coarse.nnz + 1), 1, 12))
    parts = min(map(attempt, range(tries)), key=lambda tried: tried[0])[1][communities]
    loads = _sums(parts, sizes, count)
    ones = np.empty(0, np.int32)
    for price in [] if keep_whole else np.geomspace(1, 100, 10) * edges_a_part:
        gain = _sweep(adjacency.indptr, adjacency.indices, ones, sizes, parts, loads, price)
        if gain < 2e-4 * len(adjacency.indices) and (loads <= loads.mean(axis=0) * (1 + 1.3 * _SLACK)).all():
            break
    return parts


def _metis(graph: sparse.csr_matrix, sizes: np.ndarray, count: int, seed: int) -> np.ndarray:
    if len(sizes) < 4 * count or graph.nnz == 0:  # too little for METIS, which would complain on stdout
        return ((np.cumsum(sizes) - sizes) * count // sizes.sum()).astype(np.int32)
    _, parts = pymetis.part_graph(
        count,
        pymetis.CSRAdjacency(graph.indptr.astype(np.int64), graph.indices.astype(np.int64)),
        vweights=sizes.astype(np.int64),
        eweights=graph.data.astype(np.int64),
        recursive=False,
        options=pymetis.Options(seed=seed),
    )
    return np.array(parts, np.int32)
