"""A graph in which some edges carry no messages."""

from collections.abc import Callable

import torch
from torch import Tensor

from dist_gnn.graph.interface import Graph, Neighbours, Rows, StateTable
from dist_gnn.kernels.sample import Draw
from dist_gnn.kernels.segments import offsets, owners


class ThinnedGraph:
    """The edges count as not drawn: degrees stay whole, and sums are scaled to make up for them."""

    def __init__(self, base: Graph, is_silent: Callable[[Tensor, Tensor], Tensor]) -> None:
        self.size, self.device = base.size, base.device
        self._base, self._is_silent = base, is_silent

    @property
    def remote_bytes(self) -> int:
        return self._base.remote_bytes

    def neighbours(self, nodes: Tensor, draw: Draw) -> Neighbours:
        found = self._base.neighbours(nodes, draw)
        rows = owners(offsets(found.counts), len(found.sources))
        kept = (~self._is_silent(found.sources, nodes[rows])).nonzero()[:, 0]
        return found.keeping(kept, torch.bincount(rows[kept], minlength=len(nodes)).int())

    def read(self, nodes: Tensor, state: StateTable | None = None) -> Rows:
        return self._base.read(nodes, state)
