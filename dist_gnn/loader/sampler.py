"""From seed nodes, whose outputs are wanted, to a mini-batch."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from dist_gnn.kernels.block import Block
from dist_gnn.kernels.buffers import Buffers
from dist_gnn.kernels.records import Tensors, TypedRows, to_device
from dist_gnn.kernels.row_format import RowFormat
from dist_gnn.kernels.sampling.neighbours import Draw
from dist_gnn.kernels.sampling.relabel import distinct, relabel
from dist_gnn.loader.graph import Graph, Inputs
from dist_gnn.loader.sources import FEATURES, NodeTable, feature_tables


@dataclass(frozen=True)
class MiniBatch(Tensors):
    seeds: Tensor  # the nodes that were asked for, without repeats
    places: Tensor  # for each node that was asked for, its place among the seeds
    blocks: list[Block]  # outermost first; the last one ends at the seeds
    # The first block's source nodes, or its destination nodes if the block reads a whole `NodeTable`.
    sources: Tensor
    features: Inputs  # a row for each source of the first block
    degrees: Tensor  # the degree of each of `sources`; empty if the model does not read degrees
    sampling_seconds: float
    fetching_seconds: float

    @property
    def edges(self) -> int:
        return sum(len(block.indices) for block in self.blocks)

    @property
    def size(self) -> int:
        """A rough upper bound on the batch's bytes. In a shard's table, only the rows read are counted."""
        features = self.features
        if isinstance(features, TypedRows):
            tables = features.tables
        else:
            tables = [features if isinstance(features, Tensor) else features.table]
        rows_read = len(self.sources) + (len(self.blocks[0].indices) if self.blocks else 0)
        row_bytes = sum(table[:rows_read].nbytes for table in tables)
        edge_bytes = sum(
            block.edge_features.nbytes for block in self.blocks if block.edge_features is not None
        )
        return row_bytes + edge_bytes + 16 * (self.edges + rows_read + 1)


class TooManyEdges(Exception):
    """A neighbourhood is larger than the caller allows."""


@lru_cache(64)  # prediction derives the same random seeds again and again
def derive_seed(*parts: int) -> int:
    """A random seed that follows from several numbers, such as the run's seed, the epoch and the step."""
    return int(np.random.SeedSequence([len(parts), *parts]).generate_state(1)[0])


@dataclass(frozen=True)
class Sampler:
    graph: Graph
    fanouts: Sequence[int]  # from the seeds outward
    reads_table: bool  # whether the outermost hop aggregates straight from `table`, with no copy of its rows
    labor: bool = False  # `labor` and `repeatable` are passed to `Draw`, which explains them
    repeatable: bool = False
    table: NodeTable = FEATURES
    reads_degrees: bool = True  # whether to fetch the outermost nodes' degrees, which may take a round trip
    prepare: Callable[[MiniBatch], MiniBatch] = lambda batch: batch  # a model's own work on the structure
    expands_once: bool = False
    """Whether to sample as PyG does: each hop draws only for the nodes that the hop before it added.
    A block's destinations are then those nodes, and its indices count among all of the batch's nodes."""
    is_compiled: bool = False  # passed to `Draw`

    def sample(
        self, wanted: Tensor, seed: int, max_edges: int | None = None, times: Tensor | None = None
    ) -> MiniBatch:
        """The batch that computes the `wanted` nodes, each as of its time, on the graph's device.

        The blocks are built where the edges are. If that is the host, no hop waits for a GPU.
        """
        device = self.graph.edges.device
        if device != self.graph.device:
            on_host = replace(self, graph=replace(self.graph, device=device))
            return on_host.sample(wanted, seed, max_edges, times).to(self.graph.device)
        started = time.perf_counter()
        # One node at two times is two nodes of the batch. So in a graph with time, the batch numbers
        # 64-bit entries: the node in the lower half, and its place among `moments` in the upper half.
        moments = None
        if self.graph.clock and self.graph.at is None:
            moments, slots = (torch.empty(0).double() if times is None else times).unique(return_inverse=True)
            wanted = slots << 32 | wanted

        def graph_and_nodes(entries: Tensor) -> tuple[Graph, Tensor]:
            return self.graph.as_of(None if moments is None else moments[entries >> 32]), entries.int()

        # Repeats are removed on the host: on a GPU, that would wait for the number of distinct nodes.
        entries, places = (to_device(tensor, device) for tensor in distinct(wanted))
        graph, seeds = graph_and_nodes(entries)
        nodes = seeds
        expanded = entries  # the entries of `nodes`, whose neighbours the next hop draws
        blocks = list[Block]()
        edge_count = 0
        for hop, fanout in enumerate(self.fanouts):
            draw = Draw(
                fanout, derive_seed(seed, hop), self.labor, self.repeatable, is_compiled=self.is_compiled
            )
            if max_edges is not None and graph.draws_over(max_edges - edge_count, nodes, draw):
                raise TooManyEdges(max_edges)
            neighbours = graph.neighbours(nodes, draw)
            edge_count += neighbours.sources.shape[0]
            if self.reads_table and hop == len(self.fanouts) - 1:
                break  # the outermost hop is by far the largest, and its block can do without renumbering
            sources = neighbours.sources
            if moments is not None:  # a source is read at the time of its destination
                upper_halves = (expanded - nodes).repeat_interleave(
                    neighbours.counts, output_size=len(sources)
                )
                sources = sources | upper_halves
            known = len(entries)
            entries, indices = relabel(entries, sources)
            is_last = hop == len(self.fanouts) - 1
            expanded = entries[known:] if self.expands_once and not is_last else entries
            graph, nodes = graph_and_nodes(expanded)
            blocks.insert(0, neighbours.block(indices))
        sampled = time.perf_counter()
        if self.reads_table:
            block, features = self.graph.block_on_table(self.table, nodes, neighbours)
            blocks.insert(0, block)
        else:
            features = graph.inputs(self.table, nodes)
        reads_degrees = self.reads_degrees and not self.reads_table
        degrees = graph.degrees(nodes) if reads_degrees else torch.empty(0, device=device)
        fetched = time.perf_counter()
        return self.prepare(
            MiniBatch(seeds, places, blocks, nodes, features, degrees, sampled - started, fetched - sampled)
        )


@dataclass(frozen=True)
class Sampling:
    """How to sample, apart from the graph to sample from. The fields are those of `Sampler`."""

    fanouts: Sequence[int]
    table: NodeTable = FEATURES
    reads_table: bool = False
    reads_degrees: bool = False
    prepare: Callable[[MiniBatch], MiniBatch] = lambda batch: batch
    row_format: RowFormat | None = None  # the format of `table`, if that is a precomputed first layer
    labor: bool = False
    expands_once: bool = False
    is_compiled: bool = False

    def sampler(self, graph: Graph) -> Sampler:
        if self.row_format and self.row_format.is_narrow:
            graph = replace(graph, formats={self.table: self.row_format})
        sampler = Sampler(
            replace(graph, buffers={table: Buffers() for table in feature_tables(graph.edges.metagraph)}),
            self.fanouts,
            self.reads_table,
            self.labor,
            table=self.table,
            reads_degrees=self.reads_degrees,
            expands_once=self.expands_once,
            is_compiled=self.is_compiled,
        )
        # On a GPU, `prepare` runs while prefetching, so that the step never waits for a result's size. A CPU
        # has no such waits, and its step has more cores than prefetching has, so the step calls `prepare`.
        return replace(sampler, prepare=self.prepare) if graph.device.type == "cuda" else sampler
