"""A graph made of edges and rows, each of which may lie on this machine, on others or on a device."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from dist_gnn.graph.interface import Neighbours, NodeTable, Rows
from dist_gnn.kernels.sample import Draw

_HOST = torch.device("cpu")


class EdgeSource(Protocol):
    size: int
    device: torch.device

    def neighbours(self, nodes: Tensor, draw: Draw) -> Neighbours: ...
    def degrees(self, nodes: Tensor) -> Tensor: ...


class RowSource(Protocol):
    def read(self, table: NodeTable, nodes: Tensor) -> Rows: ...


@dataclass(frozen=True)
class JoinedGraph:
    edges: EdgeSource
    rows: RowSource
    device: torch.device = _HOST  # the rows'; the edges may have stayed on the host

    @property
    def size(self) -> int:
        return self.edges.size

    def neighbours(self, nodes: Tensor, draw: Draw) -> Neighbours:
        return self.edges.neighbours(nodes.to(self.edges.device), draw).to(self.device)

    def degrees(self, nodes: Tensor) -> Tensor:
        return self.edges.degrees(nodes.to(self.edges.device)).to(self.device)

    def read(self, table: NodeTable, nodes: Tensor) -> Rows:
        return self.rows.read(table, nodes)
