"""Finding communities by label propagation with a size limit (Meyerhenke, Sanders and Schulz, 2014)."""

import numpy as np
from numba import njit
from scipy import sparse

from dist_gnn.store.indexes.hashes import mix
from dist_gnn.store.partition.clustering.adjacency import Adjacency, PositionRange
from dist_gnn.store.partition.spill import Spill
from dist_gnn.store.partition.stages import Stages

_SWEEPS = 10
_VOTERS = 32  # only so many of a node's neighbours vote. Positions are random, so the first are a fair sample
_BLOCK = 64  # nodes whose voters' labels are fetched together, so that the cache misses overlap
_SAMPLED_EDGES = 2_000_000
_PROBED_NODES = 50_000


@njit(cache=True, nogil=True)
def _propose_labels(
    indptr: np.ndarray, neighbours: np.ndarray, first: int, labels: np.ndarray, sizes: np.ndarray, limit: int
) -> np.ndarray:
    """For each node, the commonest label among its neighbours whose community has room."""
    proposals = labels[first : first + len(indptr) - 1].copy()
    voter_labels = np.empty((_BLOCK, _VOTERS), np.int32)
    slots = np.empty(_VOTERS, np.int64)
    slot_labels = np.full(1024, -1, np.int32)  # a hash table of labels, and their votes
    votes = np.zeros(1024, np.int32)
    for start in range(0, len(proposals), _BLOCK):
        stop = min(start + _BLOCK, len(proposals))
        for row in range(start, stop):
            for i in range(min(indptr[row + 1] - indptr[row], _VOTERS)):
                voter_labels[row - start, i] = labels[neighbours[indptr[row] + i]]
        for row in range(start, stop):
            current = best = proposals[row]
            most_votes = 0
            distinct = 0
            for i in range(min(indptr[row + 1] - indptr[row], _VOTERS)):
                label = voter_labels[row - start, i]
                slot = label & 1023
                while (slot_labels[slot] != label) & (slot_labels[slot] != -1):
                    slot = (slot + 1) & 1023
                slots[distinct] = slot
                distinct += slot_labels[slot] == -1
                slot_labels[slot] = label
                votes[slot] += 1
                most_votes += label == current
            for slot in slots[:distinct]:
                label = slot_labels[slot]
                count = votes[slot]
                slot_labels[slot] = -1
                votes[slot] = 0
                if count < most_votes or label == current or sizes[label] >= limit:
                    continue
                # Ties go to the larger community, so that the labels settle in fewer sweeps.
                if count > most_votes or (sizes[label], -label) > (sizes[best], -best):
                    best = label
                    most_votes = count
            proposals[row] = best
    return proposals


def _propose_for_range(spill: Spill, state: str, limit: int, positions: PositionRange) -> np.ndarray:
    labels, sizes = spill.mapped(state, np.int32).reshape(2, -1)
    return _propose_labels(*positions.rows(spill), positions.start, labels, sizes, limit)


@njit(cache=True, nogil=True)
def _apply_proposals(proposals: np.ndarray, labels: np.ndarray, sizes: np.ndarray, limit: int) -> int:
    """Moves nodes to their proposed communities in order, while those have room. Returns how many moved."""
    moves = 0
    for row, proposal in enumerate(proposals):
        if proposal != labels[row] and sizes[proposal] < limit:
            sizes[labels[row]] -= 1
            sizes[proposal] += 1
            labels[row] = proposal
            moves += 1
    return moves


def find_communities(stages: Stages, adjacency: Adjacency, limit: int) -> None:
    """Saves each position's community, numbered from 0, with at most `limit` nodes in each."""
    spill = stages.spill
    nodes = adjacency.nodes
    state = np.ones((2, nodes), np.int32)
    labels, sizes = state
    labels[:] = np.arange(nodes, dtype=np.int32)
    sweeps = _SWEEPS if limit > 1 else 0
    for sweep in range(sweeps):
        moves = 0
        for turn, ranges in enumerate(adjacency.turns()):
            name = f"labels-{sweep}-{turn}"
            spill.save(name, state)
            for positions, proposals in zip(
                ranges, stages.map(_propose_for_range, ranges, name, limit), strict=True
            ):
                moves += _apply_proposals(proposals, labels[positions.start : positions.stop], sizes, limit)
            spill.remove([name])
        if moves < 0.02 * nodes:
            break
    # these are grouped, or METIS would get a vertex for each isolated node
    isolated = np.flatnonzero(adjacency.degrees(spill) == 0)
    labels[isolated] = isolated[np.arange(len(isolated)) // limit * limit]
    used = np.zeros(nodes, bool)
    used[labels] = True
    spill.save("communities", (np.cumsum(used, dtype=np.int32) - 1)[labels])


@njit(cache=True, nogil=True)
def _crossings(
    indptr: np.ndarray, neighbours: np.ndarray, first: int, labels: np.ndarray, share: float
) -> np.ndarray:
    """Samples a `share` of the edges between communities. Returns their ends' communities, as (edges, 2)."""
    ends = np.empty((len(neighbours) + 1, 2), np.int32)  # most of it is never touched
    threshold = np.uint64(share * 2**32)
    count = 0
    for row in range(len(indptr) - 1):
        node = first + row
        for other in neighbours[indptr[row] : indptr[row + 1]]:
            is_chosen_end = (node + other) & 1 == (other < node)  # so that each edge counts once
            if is_chosen_end & (mix(np.uint64(node << 32 | other)) >> np.uint64(32) < threshold):
                ends[count, 0] = labels[node]
                ends[count, 1] = labels[other]
                count += labels[node] != labels[other]
    return ends[:count].copy()


def _range_crossings(spill: Spill, share: float, positions: PositionRange) -> np.ndarray:
    return _crossings(*positions.rows(spill), positions.start, spill.mapped("communities", np.int32), share)


def contract(stages: Stages, adjacency: Adjacency, count: int) -> tuple[sparse.csr_matrix, float]:
    """The weighted graph of communities, from a sample of their edges, and the fraction that was sampled."""
    probed = min(_PROBED_NODES, adjacency.nodes)
    probed_crossings = sum(map(len, stages.map(_range_crossings, adjacency.ranges(0, probed), 1.0)))
    crossings = probed_crossings * adjacency.nodes / probed
    share = min(1.0, max(_SAMPLED_EDGES, 8 * count) / max(crossings, 1))
    ends = np.concatenate(list(stages.map(_range_crossings, adjacency.ranges(0, adjacency.nodes), share)))
    half = sparse.csr_matrix((np.ones(len(ends), np.int32), (ends[:, 0], ends[:, 1])), (count, count))
    return (half + half.T).sorted_indices(), share
