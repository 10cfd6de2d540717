"""Finding nodes in a sorted list of them, with two look-ups and about a byte for each node of the graph."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dist_gnn.kernels.records import Tensors

_BLOCK_BITS = 7


@dataclass(frozen=True)
class NodeSet(Tensors):
    starts: Tensor  # int32: for each block of 128 node numbers, where its nodes start in the list
    offsets: Tensor  # int8: each node's place relative to its block's start, or -1

    @classmethod
    def from_nodes(cls, nodes: Tensor, graph_size: int) -> "NodeSet":
        """The set of these nodes, which must be sorted and distinct."""
        starts = torch.searchsorted(
            nodes, torch.arange(0, graph_size, 1 << _BLOCK_BITS).int(), out_int32=True
        )
        offsets = torch.full((graph_size,), -1, dtype=torch.int8)
        offsets[nodes] = (torch.arange(len(nodes), dtype=torch.int32) - starts[nodes >> _BLOCK_BITS]).char()
        return cls(starts, offsets)

    def places(self, nodes: Tensor, absent: int = -1) -> Tensor:
        """Each node's place in the sorted list, or `absent` if the list lacks the node."""
        offsets = self.offsets.index_select(0, nodes)
        return (
            self.starts.index_select(0, nodes >> _BLOCK_BITS).add_(offsets).masked_fill_(offsets < 0, absent)
        )
