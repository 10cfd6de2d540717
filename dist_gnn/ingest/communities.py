"""Finding communities by label propagation with a size limit (Meyerhenke, Sanders and Schulz, 2014)."""

import numpy as np
from numba import njit
from scipy import sparse

from dist_gnn.ingest.adjacency import Adjacency

_SWEEPS = 10
_SAMPLED_EDGES = 2_000_000


@njit(inline="always")
def _scramble(a: int, b: int) -> np.uint64:
    value = (np.uint64(a) << np.uint64(32) | np.uint64(b)) * np.uint64(0x9E3779B97F4A7C15)
    return ((value ^ (value >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)) >> np.uint64(33)


@njit(cache=True, nogil=True)
def _sweep(indptr: np.ndarray, indices: np.ndarray, labels: np.ndarray, sizes: np.ndarray, limit: int) -> int:
    """Move each node to the commonest label around it that has room. Returns the number of moves."""
    votes = np.zeros(len(labels), np.int32)
    around = np.empty(np.diff(indptr).max(), np.int32)
    moves = 0
    for node in range(len(labels)):
        degree = indptr[node + 1] - indptr[node]
        for i in range(degree):  # apart from the counting, so that these cache misses overlap
            around[i] = labels[indices[indptr[node] + i]]
        for i in range(degree):
            votes[around[i]] += 1
        own = best = labels[node]
        most = votes[own]
        for i in range(degree):
            label = around[i]
            count = votes[label]
            votes[label] = 0
            if count and count >= most and label != own and sizes[label] < limit:
                # Ties go to the larger community, which gathers it in fewer sweeps.
                order = (sizes[label], _scramble(label, 0), label) > (sizes[best], _scramble(best, 0), best)
                if count > most or order:
                    best = label
                    most = count
        if best != own:
            sizes[own] -= 1
            sizes[best] += 1
            labels[node] = best
            moves += 1
    return moves


def find_communities(adjacency: Adjacency, limit: int) -> np.ndarray:
    """Each node's community, numbered from 0, with at most `limit` nodes in each."""
    nodes = len(adjacency.indptr) - 1
    labels = np.arange(nodes, dtype=np.int32)
    sizes = np.ones(nodes, np.int32)
    for _ in range(_SWEEPS if limit > 1 else 0):
        if _sweep(adjacency.indptr, adjacency.indices, labels, sizes, limit) < 0.02 * nodes:
            break
    lonely = np.flatnonzero(np.diff(adjacency.indptr) == 0)  # bundled, or METIS would get a vertex for each
    labels[lonely] = lonely[np.arange(len(lonely)) // limit * limit]
    used = np.zeros(nodes, bool)
    used[labels] = True
    return (np.cumsum(used, dtype=np.int32) - 1)[labels]


@njit(cache=True, nogil=True)
def _crossing(
    indptr: np.ndarray, indices: np.ndarray, labels: np.ndarray, share: float, out: np.ndarray
) -> int:
    count = 0
    for node in range(len(labels)):
        for other in indices[indptr[node] : indptr[node + 1]]:
            if other < node and labels[other] != labels[node] and _scramble(node, other) <= share * 2**31:
                if count < len(out):
                    out[count, 0] = labels[node]
                    out[count, 1] = labels[other]
                count += 1
    return count


def contract(adjacency: Adjacency, labels: np.ndarray) -> tuple[sparse.csr_matrix, float]:
    """The graph of communities, from a bounded sample of the edges between them; and that sample's share."""
    arrays = (adjacency.indptr, adjacency.indices, labels)
    count = int(labels.max()) + 1
    crossing = _crossing(*arrays, 1.0, np.empty((0, 2), np.int32))
    share = min(1.0, max(_SAMPLED_EDGES, 8 * count) / max(crossing, 1))
    ends = np.empty((min(crossing, int(1.1 * share * crossing)), 2), np.int32)
    ends = ends[: _crossing(*arrays, share, ends)]
    half = sparse.csr_matrix((np.ones(len(ends), np.int32), (ends[:, 0], ends[:, 1])), (count, count))
    return (half + half.T).sorted_indices(), share
