"""From seeds to a mini-batch."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from dist_gnn.kernels.block import Block
from dist_gnn.kernels.records import Tensors, TypedRows, to_device
from dist_gnn.kernels.sampling.neighbours import Draw
from dist_gnn.kernels.sampling.relabel import distinct, relabel
from dist_gnn.loader.graph import Graph, Inputs
from dist_gnn.loader.sources import FEATURES, NodeTable


@dataclass(frozen=True)
class MiniBatch(Tensors):
    seeds: Tensor  # the nodes that were asked for, without repeats
    places: Tensor  # for each node that was asked for, its place among the seeds
    blocks: list[Block]  # outermost first; the last one ends at the seeds
    sources: Tensor  # the nodes of the first block's sources; of its destinations, if it reads a whole table
    features: Inputs  # a row for each source of the first block
    degrees: Tensor  # of those sources; empty if the model does not read them
    sampling_seconds: float
    fetching_seconds: float

    @property
    def edges(self) -> int:
        return sum(len(block.indices) for block in self.blocks)

    @property
    def size(self) -> int:
        """At most about how many bytes it takes. A table that it reads may be its own, or a whole shard."""
        rows = self.features
        tables = (
            rows.tables if isinstance(rows, TypedRows) else [rows if isinstance(rows, Tensor) else rows.table]
        )
        read = len(self.sources) + (len(self.blocks[0].indices) if self.blocks else 0)
        of_edges = sum(block.edge_features.nbytes for block in self.blocks if block.edge_features is not None)
        return sum(table[:read].nbytes for table in tables) + 16 * (self.edges + read + 1) + of_edges


class TooManyEdges(Exception):
    """A neighbourhood is larger than the caller allows."""


@lru_cache(64)  # prediction always asks for the same
def derive_seed(*parts: int) -> int:
    return int(np.random.SeedSequence([len(parts), *parts]).generate_state(1)[0])


@dataclass(frozen=True)
class Sampler:
    graph: Graph
    fanouts: Sequence[int]  # from the seeds outward
    reads_table: bool  # whether the outermost hop may aggregate straight from a shard's features
    labor: bool = False
    repeatable: bool = False  # as in `Draw`
    table: NodeTable = FEATURES
    reads_degrees: bool = True  # of the outermost nodes, which may take a round trip
    prepare: Callable[[MiniBatch], MiniBatch] = lambda batch: batch  # a model's own work on the structure

    def sample(
        self, wanted: Tensor, seed: int, max_edges: int | None = None, times: Tensor | None = None
    ) -> MiniBatch:
        """The batch that computes these nodes, each as of its time, on the graph's device.

        Its structure is built where the edges are. If that is the host, no hop waits for a GPU.
        """
        device = self.graph.edges.device
        if device != self.graph.device:
            on_host = replace(self, graph=replace(self.graph, device=device))
            return on_host.sample(wanted, seed, max_edges, times).to(self.graph.device)
        started = time.perf_counter()
        moments = None
        if self.graph.clock and self.graph.at is None:
            # One node at two times is two nodes of the batch. The upper half of its key names the time.
            moments, slots = (torch.empty(0).double() if times is None else times).unique(return_inverse=True)
            wanted = slots << 32 | wanted

        def as_of(keys: Tensor) -> tuple[Graph, Tensor]:
            return self.graph.as_of(None if moments is None else moments[keys >> 32]), keys.int()

        # Repeats are removed on the host: on a GPU, that would wait for their count.
        keys, places = (to_device(found, device) for found in distinct(wanted))
        graph, seeds = as_of(keys)
        nodes = seeds
        blocks = list[Block]()
        edges = 0
        for hop, fanout in enumerate(self.fanouts):
            draw = Draw(fanout, derive_seed(seed, hop), self.labor, self.repeatable)
            if max_edges is not None and graph.draws_over(max_edges - edges, nodes, draw):
                raise TooManyEdges(max_edges)
            found = graph.neighbours(nodes, draw)
            edges += found.sources.shape[0]
            # The outermost hop is by far the largest, so it is not renumbered unless the model needs that.
            if hop < len(self.fanouts) - 1 or not self.reads_table:
                sources = found.sources
                if moments is not None:
                    sources = sources | (keys - nodes).repeat_interleave(
                        found.counts, output_size=len(sources)
                    )
                keys, indices = relabel(keys, sources)
                graph, nodes = as_of(keys)
                blocks.insert(0, found.block(indices))
        sampled = time.perf_counter()
        if self.reads_table:
            block, features = self.graph.block_on_table(self.table, nodes, found)
            blocks.insert(0, block)
        else:
            features = graph.inputs(self.table, nodes)
        reads_degrees = self.reads_degrees and not self.reads_table
        degrees = graph.degrees(nodes) if reads_degrees else torch.empty(0, device=device)
        fetched = time.perf_counter()
        return self.prepare(
            MiniBatch(seeds, places, blocks, nodes, features, degrees, sampled - started, fetched - sampled)
        )
