"""From seeds to a mini-batch."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from dist_gnn.graph.interface import Graph
from dist_gnn.kernels.block import Block
from dist_gnn.kernels.relabel import relabel


class TooManyEdges(Exception):
    """A neighbourhood is larger than the caller allows."""


def derive_seed(*parts: int) -> int:
    return int(np.random.SeedSequence([len(parts), *parts]).generate_state(1)[0])


@dataclass(frozen=True)
class MiniBatch:
    blocks: list[Block]  # outermost first; its sources are the rows of the two tables below
    features: Tensor
    degrees: Tensor
    sampling_seconds: float
    fetching_seconds: float

    @property
    def edges(self) -> int:
        return sum(len(block.indices) for block in self.blocks)

    def to(self, device: torch.device) -> "MiniBatch":
        if device == self.features.device:
            return self
        blocks = [block.to(device) for block in self.blocks]
        return replace(
            self, blocks=blocks, features=self.features.to(device), degrees=self.degrees.to(device)
        )


@dataclass(frozen=True)
class Sampler:
    graph: Graph
    fanouts: Sequence[int]  # from the seeds outward
    reads_table: bool  # whether the outermost hop may aggregate straight from a shard's features

    def sample(self, seeds: Tensor, seed: int, max_edges: int | None = None) -> MiniBatch:
        """The batch that computes `seeds`, which do not repeat."""
        started = time.perf_counter()
        nodes, blocks, edges = seeds, list[Block](), 0
        for hop, fanout in enumerate(self.fanouts):
            if max_edges is not None:
                totals = self.graph.neighbours(nodes, 0).totals
                edges += int((totals if fanout < 0 else totals.clamp(max=fanout)).sum())
                if edges > max_edges:
                    raise TooManyEdges
            found = self.graph.neighbours(nodes, fanout, derive_seed(seed, hop))
            if hop < len(self.fanouts) - 1:  # the outermost hop, by far the largest, is not renumbered
                nodes, indices = relabel(nodes, found.sources)
                blocks.insert(0, found.block(indices))
        sampled = time.perf_counter()
        if self.fanouts:
            rows = self.graph.read(torch.cat([nodes, found.sources]))
            rows = rows if self.reads_table else rows.narrowed()
            blocks.insert(0, found.block(rows.index[len(nodes) :], rows.index[: len(nodes)]))
            features, degrees = rows.tables
        else:
            rows = self.graph.read(nodes)
            features, degrees = rows.values(0), rows.values(1)
        return MiniBatch(blocks, features, degrees, sampled - started, time.perf_counter() - sampled)
