"""From seeds to a mini-batch."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dist_gnn.graph.batch import MiniBatch
from dist_gnn.graph.interface import Graph
from dist_gnn.kernels.block import Block
from dist_gnn.kernels.relabel import distinct, relabel
from dist_gnn.kernels.sample import COUNT, Draw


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

    def sample(self, wanted: Tensor, seed: int, max_edges: int | None = None) -> MiniBatch:
        """The batch that computes these nodes, on the graph's device."""
        started = time.perf_counter()
        # Numbered on the host, where they come from: on a GPU that would wait for their count.
        seeds, places = (found.to(self.graph.device, non_blocking=True) for found in distinct(wanted))
        nodes, blocks, edges = seeds, list[Block](), 0
        for hop, fanout in enumerate(self.fanouts):
            draw = Draw(fanout, derive_seed(seed, hop), self.labor, self.steady)
            if max_edges is not None:
                edges += int(draw.counts(self.graph.neighbours(nodes, COUNT).totals).sum())
                if edges > max_edges:
                    raise TooManyEdges(max_edges)
            found = self.graph.neighbours(nodes, draw)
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
        return MiniBatch(
            seeds, places, blocks, features, degrees, sampled - started, time.perf_counter() - sampled
        )
