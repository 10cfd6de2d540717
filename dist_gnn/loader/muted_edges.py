"""An `EdgeSource` in which some edges are muted, so that they carry no messages."""

from collections.abc import Callable

from torch import Tensor

from dist_gnn.kernels.sampling.neighbours import Draw
from dist_gnn.kernels.segments import offsets, owners
from dist_gnn.loader.sources import EdgeSource, Neighbours


class MutedEdges:
    """Muted edges count as not drawn: degrees stay whole, and sums are scaled up to make up for them."""

    def __init__(self, base: EdgeSource, relation: int, is_muted: Callable[[Tensor, Tensor], Tensor]) -> None:
        self.size = base.size
        self.device = base.device
        self.metagraph = base.metagraph
        self._base = base
        self._edge_types = base.metagraph.edge_types_of(relation)
        self._is_muted = is_muted

    @property
    def largest_span(self) -> int:
        return self._base.largest_span

    def types(self, nodes: Tensor) -> Tensor:
        return self._base.types(nodes)

    def neighbours(
        self, nodes: Tensor, draw: Draw, edge_types: Tensor | None, until: Tensor | None = None
    ) -> Neighbours:
        drawn = self._base.neighbours(nodes, draw, edge_types, until)
        rows = owners(offsets(drawn.counts), len(drawn.sources))
        is_muted = self._is_muted(drawn.sources, nodes[rows])
        if edge_types is not None:
            is_muted &= ((edge_types >= self._edge_types[0]) & (edge_types <= self._edge_types[-1]))[rows]
        counts = drawn.counts.index_add(0, rows, is_muted.int(), alpha=-1)
        return drawn.keeping((~is_muted).nonzero()[:, 0], counts)

    def degrees(self, nodes: Tensor) -> Tensor:
        return self._base.degrees(nodes)
