"""A block of several edge types, split into one block for each edge type.

Each node type also gets a block of self-loops, so that one kernel can gather the destinations' own rows
together with their neighbours' means.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from dist_gnn.kernels.block import Block
from dist_gnn.kernels.records import by_type
from dist_gnn.kernels.segments import offsets, spans
from dist_gnn.tables.schema.definition import Metagraph


class BlockType(NamedTuple):
    """The node types that one relation block joins, and its edge type."""

    src: int
    dst: int
    edge_type: int | None  # None for a node type's self-loops


@dataclass(frozen=True)
class RelationBlocks:
    """One block for each `BlockType`, sorted by source type, and numbered in that order.

    Each has a row for every destination of its type. A type without destinations has no blocks.
    """

    types: list[BlockType]
    sizes: list[int]  # the number of rows in each block
    places: Tensor  # each destination's row, once the rows of all node types are concatenated
    _stacked: Block  # all the blocks, one below another
    _edges: Tensor  # each stacked edge's place in the original block
    _bounds: list[int]  # where each block's edges start and stop in `_stacked`

    @classmethod
    def from_block(cls, block: Block, metagraph: Metagraph, index: Tensor | None) -> "RelationBlocks":
        """Split a block by edge type. `index`, if given, maps each source to its row in its type's table."""
        destinations = torch.arange(block.size, dtype=torch.int32, device=block.indices.device)
        if block.spans:
            node_types, first_spans, counts = block.spans.types, block.spans.firsts, block.spans.counts
        else:  # a plain graph has one span for each node
            node_types, first_spans, counts = (
                torch.zeros_like(destinations),
                destinations.long(),
                block.counts,
            )
        nodes_by_type, places = by_type(node_types, metagraph.node_types)

        # Each self-loop counts as a span of one edge. Those spans are numbered after the real ones.
        present = {dst: nodes for dst, nodes in enumerate(nodes_by_type) if len(nodes)}
        span_numbers = {BlockType(dst, dst, None): len(counts) + nodes for dst, nodes in present.items()}
        for dst, nodes in present.items():
            for slot, edge_type in enumerate(metagraph.incoming[dst]):
                src = metagraph.edge_types[edge_type].src
                span_numbers[BlockType(src, dst, edge_type)] = first_spans[nodes] + slot
        types = sorted(span_numbers, key=lambda block_type: block_type.src)
        sizes = [len(span_numbers[block_type]) for block_type in types]

        span_order = torch.cat([span_numbers[block_type] for block_type in types])
        counts = torch.cat([counts, torch.ones_like(destinations)])
        edges = spans(offsets(counts).index_select(0, span_order), counts.index_select(0, span_order))
        indptr = offsets(counts.index_select(0, span_order)).int()
        loop_sources = destinations if block.own_rows is None else block.own_rows
        indices = torch.cat([block.indices, loop_sources]).index_select(0, edges)
        if index is not None:
            indices = index.index_select(0, indices)
        weights = block.weights
        if weights is not None:
            weights = torch.cat([weights, weights.new_ones(block.size)]).index_select(0, edges)
        no_degrees = block.degrees[:0]
        stacked = Block(indptr, indices, no_degrees, no_degrees, weights)
        bounds = torch.stack([indptr[row] for row in accumulate(sizes, initial=0)]).tolist()
        return cls(types, sizes, places, stacked, edges, bounds)

    def joined(self, numbers: Sequence[int]) -> Block:
        """The blocks with these consecutive numbers, as one block. It has no degrees, so it cannot `sum`."""
        first = numbers[0]
        stop = numbers[-1] + 1
        edges = slice(self._bounds[first], self._bounds[stop])
        stacked = self._stacked
        return replace(
            stacked,
            indptr=stacked.indptr[sum(self.sizes[:first]) : sum(self.sizes[:stop]) + 1] - edges.start,
            indices=stacked.indices[edges],
            weights=None if stacked.weights is None else stacked.weights[edges],
        )

    def edges(self, number: int) -> Tensor:
        """The places of one relation block's edges in the original block."""
        return self._edges[self._bounds[number] : self._bounds[number + 1]]
