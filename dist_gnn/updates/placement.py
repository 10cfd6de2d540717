"""A part for each new node: that of most of its neighbours."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from dist_gnn.updates.roster import Roster

_ROUNDS = 10


def _winners(votes: sparse.csr_array) -> np.ndarray:
    """Each row's column with the most. SciPy's `argmax` loops over the rows in Python."""
    entries = votes.tocoo()
    order = np.lexsort([-entries.col, entries.data])
    winners = np.zeros(votes.shape[0], np.int64)
    winners[entries.row[order]] = entries.col[order]
    return winners


def place_new_nodes(roster: Roster, pairs: np.ndarray, sizes: list[int]) -> np.ndarray:
    """`pairs` are the update's edges. Groups with no way to a stored node fill the smallest parts."""
    count = roster.size - roster.first_new
    if not count:
        return np.empty(0, np.int64)
    ends = np.stack([pairs >> 32, pairs & 0xFFFFFFFF])
    ends = np.concatenate([ends, ends[::-1]], axis=1)
    rows, others = ends[:, ends[0] >= roster.first_new]
    rows = rows - roster.first_new
    is_stored = others < roster.first_new

    def matrix(rows: np.ndarray, columns: np.ndarray, width: int) -> sparse.csr_array:
        return sparse.csr_array((np.ones(len(rows)), (rows, columns)), (count, width))

    of_stored = matrix(rows[is_stored], roster.numbering.parts[others[is_stored]], len(sizes))
    among_new = matrix(rows[~is_stored], others[~is_stored] - roster.first_new, count)
    _, groups = connected_components(among_new, directed=False)
    votes = matrix(groups, np.arange(count), count) @ of_stored  # of whole groups, to begin with
    of_groups = _winners(votes)
    group_sizes = np.bincount(groups)
    loads = np.array(sizes)
    for group in np.flatnonzero(np.diff(votes.indptr)[: len(group_sizes)] == 0):
        of_groups[group] = loads.argmin()
        loads[of_groups[group]] += group_sizes[group]
    parts = of_groups[groups]
    for turn in range(_ROUNDS):  # half of them move at a time, or neighbours would swap for ever
        chosen = matrix(np.arange(count), parts, len(sizes))
        votes = of_stored + among_new @ chosen + chosen / 2
        parts[turn % 2 :: 2] = _winners(votes)[turn % 2 :: 2]
    return parts
