"""An index that does approximate maximum inner product search. FAISS does the work."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from dist_gnn.errors import optional

_SAMPLE = 1 << 13  # vectors that the codes are fitted to
_CHUNK_VECTORS = 1 << 16
_SURPLUS = 400  # a shortlist for K results has 2 K + this many entries


class VectorIndex:
    """Quantises vectors to 4 bits a dimension. A search scans them all, so they need not form clusters."""

    def __init__(self, keys: Tensor, read_vectors: Callable[[Tensor], Tensor]) -> None:
        faiss = optional("faiss", "index", "--approximate")
        self._keys = keys.numpy()
        self._index = None
        if len(keys) <= 2 * _SURPLUS:  # every shortlist would hold all keys, so no index is needed
            return
        sample = read_vectors(keys[:: max(1, len(keys) // _SAMPLE)]).cpu()
        # Vectors lose least by quantisation once they are centred and rotated onto their principal axes.
        # Neither step changes a ranking.
        mean = sample.mean(0)
        self._axes = torch.linalg.eigh((sample - mean).T @ (sample - mean)).eigenvectors
        width = len(mean)
        self._index = faiss.IndexPQFastScan(width, width, 4, faiss.METRIC_INNER_PRODUCT)
        self._index.train(((sample - mean) @ self._axes).numpy())
        for chunk in keys.split(_CHUNK_VECTORS):
            self._index.add(((read_vectors(chunk).cpu() - mean) @ self._axes).numpy())

    def shortlist(self, query: Tensor, count: int) -> np.ndarray:
        """Keys among which the best `count` are likely to be."""
        size = 2 * count + _SURPLUS
        if self._index is None or size >= len(self._keys):
            return self._keys
        rows = self._index.search((query.cpu()[None] @ self._axes).numpy(), size)[1][0]
        return self._keys[rows[rows >= 0]]
