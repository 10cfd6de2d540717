"""From seeds to a mini-batch."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dist_gnn.graph.batch import MiniBatch
from dist_gnn.graph.interface import FEATURES, NodeTable
from dist_gnn.graph.whole import Graph
from dist_gnn.kernels.block import Block
from dist_gnn.kernels.relabel import distinct, relabel
from dist_gnn.kernels.sample import Draw


class TooManyEdges(Exception):
    """A neighbourhood is larger than the caller allows."""


def derive_seed(*parts: int) -> int:
    return int(np.random.SeedSequence([len(parts), *parts]).generate_state(1)[0])


@dataclass(frozen=True)
class Sampler:
    graph: Graph
    fanouts: Sequence[int]  # from the seeds outward
    reads_table: bool  # whether the outermost hop may aggregate straight from a shard's features
    labor: bool = False
    steady: bool = False  # as in `Draw`
    table: NodeTable = FEATURES
    reads_degrees: bool = True  # of the outermost nodes, which may take a round trip

    def sample(self, wanted: Tensor, seed: int, max_edges: int | None = None) -> MiniBatch:
        """The batch that computes these nodes, on the graph's device."""
        started = time.perf_counter()
        # Repeats are removed on the host: on a GPU, that would wait for their count.
        seeds, places = (found.to(self.graph.device, non_blocking=True) for found in distinct(wanted))
        nodes = seeds
        blocks = list[Block]()
        edges = 0
        for hop, fanout in enumerate(self.fanouts):
            draw = Draw(fanout, derive_seed(seed, hop), self.labor, self.steady)
            if max_edges is not None:
                edges += self.graph.drawn_edges(nodes, draw)
                if edges > max_edges:
                    raise TooManyEdges(max_edges)
            found = self.graph.neighbours(nodes, draw)
            # The outermost hop is by far the largest, so it is not renumbered unless the model needs that.
            if hop < len(self.fanouts) - 1 or not self.reads_table:
                nodes, indices = relabel(nodes, found.sources)
                blocks.insert(0, found.block(indices))
        sampled = time.perf_counter()
        if self.reads_table:
            block, features = self.graph.block_on_table(self.table, nodes, found)
            blocks.insert(0, block)
        else:
            features = self.graph.inputs(self.table, nodes)
        degrees = (
            self.graph.degrees(nodes)
            if self.reads_degrees and not self.reads_table
            else torch.empty(0, device=self.graph.device)
        )
        fetched = time.perf_counter()
        return MiniBatch(
            seeds, places, blocks, nodes, features, degrees, sampled - started, fetched - sampled
        )
