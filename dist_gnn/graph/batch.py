"""What sampling hands to a model."""

from dataclasses import dataclass

from torch import Tensor

from dist_gnn.kernels.block import Block
from dist_gnn.kernels.records import Tensors
from dist_gnn.kernels.typed import TypedRows


@dataclass(frozen=True)
class MiniBatch(Tensors):
    seeds: Tensor  # the nodes that were asked for, without repeats
    places: Tensor  # for each node that was asked for, its place among the seeds
    blocks: list[Block]  # outermost first; the last one ends at the seeds
    sources: Tensor  # the nodes of the first block's sources; of its destinations, if it reads a whole table
    features: Tensor | TypedRows  # a row for each source of the first block
    degrees: Tensor  # of those sources; empty if the model does not read them
    sampling_seconds: float
    fetching_seconds: float

    @property
    def edges(self) -> int:
        return sum(len(block.indices) for block in self.blocks)
