"""A block of several edge types, taken apart: a term for each type of edge and each type of node."""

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


class RelationBlock(NamedTuple):
    src: int
    dst: int
    edge_type: int | None  # None: each node's one edge comes from itself


@dataclass(frozen=True)
class RelationBlocks:
    """A block's terms, sorted by source type. Each term has a row for each destination of its type."""

    terms: list[RelationBlock]  # without those that have no rows
    sizes: list[int]
    places: Tensor  # each destination's row, once the rows of all types are concatenated
    _stacked: Block
    _edges: Tensor  # each stacked edge's place in the original block
    _bounds: list[int]  # where each term's edges start and stop

    @classmethod
    def from_block(cls, block: Block, metagraph: Metagraph, index: Tensor | None) -> "RelationBlocks":
        """Split a block into terms. `index`, if given, maps each source row to its row in a table."""
        device = block.indices.device
        steps = torch.arange(block.size, dtype=torch.int32, device=device)
        types = block.spans.types if block.spans else torch.zeros_like(steps)
        firsts = block.spans.firsts if block.spans else steps.long()
        counts = block.spans.counts if block.spans else block.counts
        of_type, places = by_type(types, metagraph.node_types)
        rows = {
            RelationBlock(dst, dst, None): len(counts) + own for dst, own in enumerate(of_type) if len(own)
        }
        for dst, incoming in enumerate(metagraph.incoming):
            for slot, of in enumerate(incoming if len(of_type[dst]) else ()):
                rows[RelationBlock(metagraph.edge_types[of].src, dst, of)] = firsts[of_type[dst]] + slot
        terms = sorted(rows, key=lambda term: term.src)
        sizes = [len(rows[term]) for term in terms]

        chosen = torch.cat([rows[term] for term in terms])
        counts = torch.cat([counts, torch.ones_like(steps)])
        edges = spans(offsets(counts).index_select(0, chosen), counts.index_select(0, chosen))
        indptr = offsets(counts.index_select(0, chosen)).int()
        indices = torch.cat([block.indices, steps if block.own_rows is None else block.own_rows])
        indices = indices.index_select(0, edges)
        indices = indices if index is None else index.index_select(0, indices)
        weights = block.weights
        if weights is not None:
            weights = torch.cat([weights, weights.new_ones(block.size)]).index_select(0, edges)
        nothing = block.degrees[:0]
        stacked = Block(indptr, indices, nothing, nothing, weights)
        bounds = torch.stack([indptr[row] for row in accumulate(sizes, initial=0)]).tolist()
        return cls(terms, sizes, places, stacked, edges, bounds)

    def block(self, numbers: Sequence[int]) -> Block:
        """The block of some consecutive terms. It has no degrees, so use it only for means and maxima."""
        first = numbers[0]
        stop = numbers[-1] + 1
        edges = slice(self._bounds[first], self._bounds[stop])
        whole = self._stacked
        return replace(
            whole,
            indptr=whole.indptr[sum(self.sizes[:first]) : sum(self.sizes[:stop]) + 1] - edges.start,
            indices=whole.indices[edges],
            weights=None if whole.weights is None else whole.weights[edges],
        )

    def edges(self, number: int) -> Tensor:
        """The places of a term's edges in the original block."""
        return self._edges[self._bounds[number] : self._bounds[number + 1]]
