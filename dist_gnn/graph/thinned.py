"""A graph in which some edges carry no messages."""

from collections.abc import Callable

import torch
from torch import Tensor

from dist_gnn.graph.interface import Graph, Neighbours, NodeTable, Rows
from dist_gnn.kernels.sample import Draw
from dist_gnn.kernels.segments import offsets, owners


class ThinnedGraph:
    """Muted edges count as not drawn: degrees stay whole, and sums are scaled up to make up for them."""

    def __init__(self, base: Graph, is_muted: Callable[[Tensor, Tensor], Tensor]) -> None:
        self.size = base.size
        self.device = base.device
        self._base = base
        self._is_muted = is_muted

    def neighbours(self, nodes: Tensor, draw: Draw) -> Neighbours:
        found = self._base.neighbours(nodes, draw)
        rows = owners(offsets(found.counts), len(found.sources))
        kept = (~self._is_muted(found.sources, nodes[rows])).nonzero()[:, 0]
        return found.keeping(kept, torch.bincount(rows[kept], minlength=len(nodes)).int())

    def degrees(self, nodes: Tensor) -> Tensor:
        return self._base.degrees(nodes)

    def read(self, table: NodeTable, nodes: Tensor) -> Rows:
        return self._base.read(table, nodes)
