"""What both formats need to know of a graph, and of a batch's types."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dist_gnn.kernels.block import Block
from dist_gnn.kernels.records import TypedRows, by_type
from dist_gnn.kernels.segments import offsets, spans
from dist_gnn.tables.schema.definition import Metagraph, RelationShape, metagraph_of

EdgeName = tuple[str, str, str]  # the source's type, the relation and the destination's type


@dataclass(frozen=True)
class Layout:
    """A graph's types, under the names that a user's model knows them by."""

    node_types: Sequence[str]
    relations: Sequence[RelationShape]
    is_weighted: Sequence[bool]  # by relation
    edge_columns: Sequence[range]  # by relation: its columns of a block's edge features

    @property
    def metagraph(self) -> Metagraph:
        return metagraph_of(self.node_types, self.relations)

    @property
    def is_typed(self) -> bool:
        """Whether batches keep the types apart. The two directions of a graph's only relation are joined."""
        return len(self.node_types) > 1 or len(self.relations) > 1

    @property
    def edge_types(self) -> list[EdgeName]:
        """Each edge type's name. A reversed type starts with `rev_`, as in PyG."""
        names = []
        for edge_type in self.metagraph.edge_types:
            # Both libraries make module names of these, so a link's `order.buyer` becomes `order_buyer`.
            relation = re.sub(r"\W", "_", self.relations[edge_type.relation].name)
            if edge_type.is_reversed:
                relation = f"rev_{relation}"
            names.append((self.node_types[edge_type.src], relation, self.node_types[edge_type.dst]))
        return names

    @property
    def edge_widths(self) -> int | dict[EdgeName, int]:
        """The width of the edges' features. If batches have types, it is a mapping by edge type."""
        widths = [len(self.edge_columns[edge_type.relation]) for edge_type in self.metagraph.edge_types]
        return dict(zip(self.edge_types, widths, strict=True)) if self.is_typed else widths[0]

    def edge_values(self, block: Block, relation: int, edges: Tensor | slice) -> dict[str, Tensor]:
        """The `weight`, `features` and `age` of some of a block's edges, as far as the relation has them."""
        values = {}
        if block.weights is not None and self.is_weighted[relation]:
            values["weight"] = block.weights[edges]
        if block.edge_features is not None and (columns := self.edge_columns[relation]):
            values["features"] = block.edge_features[edges, columns.start : columns.stop]
        if block.ages is not None:
            values["age"] = block.ages[edges]
        return values


def typed_rows(features: Tensor | TypedRows) -> TypedRows:
    """A batch's features with a table for each node type, even if there is only one type."""
    if isinstance(features, TypedRows):
        return features
    index = torch.arange(len(features), device=features.device)
    return TypedRows([features], torch.zeros_like(index), index)


def edge_types_in(block: Block) -> Tensor:
    """The type of each of a block's edges, in a graph of several edge types."""
    assert block.spans is not None
    return block.spans.edge_types.repeat_interleave(block.spans.counts, output_size=len(block.indices))


def places_by_type(rows: TypedRows) -> Sequence[Tensor]:
    """For each node type, the places of its nodes among all of the batch's, in ascending order."""
    return by_type(rows.types, len(rows.tables))[0]


def typed_edges(
    block: Block, edge_type: int, rows: TypedRows, first_destination: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """A block's edges of one type: their places, and their sources' and destinations' numbers in their types.

    The block's destinations are the nodes of `rows` from `first_destination` on.
    """
    assert block.spans is not None
    chosen = (block.spans.edge_types == edge_type).nonzero()[:, 0]
    counts = block.spans.counts.index_select(0, chosen)
    edges = spans(offsets(block.spans.counts).index_select(0, chosen), counts)
    sources = rows.index.index_select(0, block.indices.index_select(0, edges))
    destinations = rows.index[first_destination:].index_select(0, block.spans.owners.index_select(0, chosen))
    return edges, sources.long(), destinations.long().repeat_interleave(counts, output_size=len(edges))
