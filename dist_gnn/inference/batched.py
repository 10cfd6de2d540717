"""The outputs of some nodes, from one mini-batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dist_gnn.graph.batch import MiniBatch
from dist_gnn.graph.whole import Graph
from dist_gnn.models.stack import Model, NodeOutputs
from dist_gnn.sampling.sampler import Sampler

MAX_EDGES = 2_000_000
_MAX_FEATURE_VALUES = 1 << 28


@dataclass(frozen=True)
class Batched:
    """It asks nothing of other workers. A batch of over `max_edges` raises `TooManyEdges`."""

    model: Model
    graph: Graph
    fanouts: Sequence[int]
    device: torch.device
    embeddings: bool = False

    @property
    def max_edges(self) -> int:
        rows = _MAX_FEATURE_VALUES // self.model.input_width
        return MAX_EDGES if self.graph.size <= rows else min(MAX_EDGES, rows)

    def sample(self, nodes: Tensor, times: Tensor | None = None, is_bounded: bool = True) -> MiniBatch:
        reads_table = self.model.reads_table and self.device.type == "cpu"  # no table is uploaded whole
        sampler = Sampler(
            self.graph, self.fanouts, reads_table, steady=True, reads_degrees=self.model.reads_degrees
        )
        return sampler.sample(nodes, 0, self.max_edges if is_bounded else None, times)

    @torch.no_grad()
    def outputs_of(self, nodes: Tensor, times: Tensor | None = None, is_bounded: bool = True) -> NodeOutputs:
        batch = self.sample(nodes, times, is_bounded)
        return self.model(
            batch if self.graph.device == self.device else batch.to(self.device), self.embeddings
        )
