"""A value for each of some nodes, looked up by binary search."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from dist_gnn.kernels.records import Tensors


@dataclass(frozen=True)
class NodeValues(Tensors):
    nodes: Tensor  # ascending; it and `values` end with an entry that stands for all other nodes
    values: Tensor

    @classmethod
    def from_nodes(cls, nodes: Tensor, values: Tensor) -> Self:
        nodes, order = nodes.int().sort()
        last_node = torch.tensor([2**31 - 1], dtype=torch.int32)
        last_value = values.new_zeros(1, *values.shape[1:])
        return cls(torch.cat([nodes, last_node]), torch.cat([values[order], last_value]))

    def find(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """These nodes' values, and whether each node has one."""
        rows = torch.searchsorted(self.nodes, nodes.contiguous())
        return self.values[rows], self.nodes[rows] == nodes
