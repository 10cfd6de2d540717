"""New edges, merged as `partition` merges stored ones."""

import numpy as np
import torch

from dist_gnn.graph.extended import Additions
from dist_gnn.store.manifest import Manifest


def merged(
    node_features: np.ndarray, ends: np.ndarray, weights: np.ndarray, features: np.ndarray, graph: Manifest
) -> Additions:
    """`ends` is (2, edges): sources, then destinations."""
    rows = np.flatnonzero(ends[0] != ends[1])
    pairs = ends[1, rows] << 32 | ends[0, rows]
    if not graph.directed:
        pairs = np.concatenate([pairs, ends[0, rows] << 32 | ends[1, rows]])
        rows = np.tile(rows, 2)
    order = np.lexsort([*-features[rows].T[::-1], pairs])  # of repeats, the greatest features come first
    rows = rows[order]
    pairs, starts = np.unique(pairs[order], return_index=True)
    weights = (np.add if graph.merge == "sum" else np.maximum).reduceat(weights[rows], starts)
    return Additions(
        features=torch.from_numpy(node_features),
        destinations=torch.from_numpy(pairs >> 32).int(),
        sources=torch.from_numpy(pairs & 0xFFFFFFFF).int(),
        weights=None if (weights == 1).all() else torch.from_numpy(weights),
        edge_features=torch.from_numpy(features[rows[starts]]) if features.shape[1] else None,
    )
