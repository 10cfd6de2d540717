"""What sampling hands to a model."""

from dataclasses import dataclass

from torch import Tensor

from dist_gnn.kernels.block import Block
from dist_gnn.kernels.records import Tensors


@dataclass(frozen=True)
class MiniBatch(Tensors):
    seeds: Tensor  # without repeats: the innermost block's destinations
    places: Tensor  # among the seeds, of each node that was asked for
    blocks: list[Block]  # outermost first; its sources are the rows of the two tables below
    features: Tensor
    degrees: Tensor
    sampling_seconds: float
    fetching_seconds: float

    @property
    def edges(self) -> int:
        return sum(len(block.indices) for block in self.blocks)
