"""GraphSAGE with a weight for each edge type r: R-GCN (Schlichtkrull et al., "Modeling Relational Data with
Graph Convolutional Networks", 2018).

    h′_v = W_type(v) h_v + b_type(v) + Σ_r W_r aggregate(h_u for u in N_r(v))

With `model.edge_inputs`, an edge type whose edges have features x also adds

    V_r mean(ReLU(P_r h_u + Q_r x_uv + c_r) for u in N_r(v))

With time, x ends with the edge's age.
Each node type has one `linears` entry, on [h_v ‖ each r's aggregate ‖ each r's mean], in the order of r.
h is (nodes, inputs), though in the first layer each type has its own width. h′ is (nodes, outputs).
"""

from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from dist_gnn.config import ModelConfig
from dist_gnn.kernels.block import Block
from dist_gnn.kernels.linear import Linear, linear_of_parts
from dist_gnn.kernels.records import Tensors, TypedRows
from dist_gnn.kernels.relation_blocks import BlockType, RelationBlocks
from dist_gnn.kernels.sampling.relabel import distinct
from dist_gnn.loader.features.quantiles import BinEdges
from dist_gnn.models.bins import BinnedLinear
from dist_gnn.models.layer import Layer, Sent, Shape, State
from dist_gnn.models.layers.graphsage import Sequences
from dist_gnn.tables.schema.definition import Metagraph

_ROOT, _AGGREGATES, _MESSAGES = range(3)  # the sections of the input of a `linears` entry, in order


@dataclass(frozen=True)
class _BlockGroup(Tensors):
    """Consecutive relation blocks that one call of a kernel aggregates. They read the same table.

    A relation block is the part of a layer's block that has one edge type, or one node type's self-loops.
    """

    types: list[BlockType]
    sizes: list[int]  # each relation block's number of rows
    block: Block  # the relation blocks, joined
    rows: Tensor | None = None  # the table's rows that `block` reads, if it reads a copy of only those
    edges: Tensor | None = None  # the edges' places in the layer's whole block

    def compact(self) -> "_BlockGroup":
        """The same group, reading a copy of only the rows that it needs."""
        rows, indices = distinct(self.block.indices)
        return replace(self, block=replace(self.block, indices=indices), rows=rows)

    def sources(self, table: Tensor) -> Tensor:
        """The matrix that `block.indices` points into."""
        return table if self.rows is None else table.index_select(0, self.rows)


@dataclass(frozen=True)
class _SplitBlock(Tensors):
    """A layer's block, split into the groups that `RelationalSAGE.receive` computes."""

    aggregated: list[_BlockGroup]
    with_edge_features: list[_BlockGroup]  # one for each edge type that has `_EdgeMessages`
    places: Tensor  # each destination's row, once the rows of all node types are concatenated


class _EdgeMessages(nn.Module):
    """mean(ReLU(P h_u + Q x_uv + c) for u in N(v)) for one edge type, as (destinations, width)."""

    def __init__(self, inputs: int, columns: range, bins: BinEdges, is_timed: bool, width: int) -> None:
        super().__init__()
        self.source = Linear(inputs, width, bias=False)
        self.edge = BinnedLinear(len(columns) + 1 if is_timed else len(columns), width, bins)
        self.columns = slice(columns.start, columns.stop)

    def forward(self, block: Block, h: Tensor, features: Tensor) -> Tensor:
        messages = self.source(h).index_select(0, block.indices) + self.edge(features)
        return block.by_edge.mean(messages.relu())


class RelationalSAGE(Layer):
    reads_table = True

    def __init__(self, shape: Shape, config: ModelConfig) -> None:
        super().__init__(shape, config)
        self.metagraph = metagraph = shape.metagraph or Metagraph()
        self.aggregator = config.aggregator
        inputs = shape.type_inputs or [shape.inputs] * metagraph.node_types
        widths = list(inputs)  # of the input of each node type's `linears` entry
        self.learned = nn.ModuleList()  # each edge type's aggregator, if that has weights
        self.edge_messages = nn.ModuleDict()
        for number, edge_type in enumerate(metagraph.edge_types):
            source_width = inputs[edge_type.src]
            width = source_width
            if self.aggregator in ("pool", "lstm"):
                width = min(source_width, config.hidden)
                aggregator_class = Linear if self.aggregator == "pool" else nn.LSTM
                self.learned.append(aggregator_class(source_width, width))
            if config.edge_inputs and shape.edges and (columns := shape.edge_columns[edge_type.relation]):
                bins = shape.edge_bins[edge_type.relation] if shape.edge_bins else {}
                messages = _EdgeMessages(source_width, columns, bins, shape.is_timed, config.hidden)
                self.edge_messages[str(number)] = messages
                width += config.hidden
            widths[edge_type.dst] += width
        self.linears = nn.ModuleList(Linear(width, shape.outputs) for width in widths)

    def _group(self, blocks: RelationBlocks, numbers: list[int]) -> _BlockGroup:
        """The relation blocks with these numbers, in the form that the aggregator needs."""
        block = blocks.joined(numbers)
        types = [blocks.types[number] for number in numbers]
        group = _BlockGroup(types, [blocks.sizes[number] for number in numbers], block)
        if types[0].edge_type is None or not self.learned:
            return group
        if self.aggregator == "lstm":
            return replace(group, block=replace(block, prepared=Sequences.from_block(block)))
        return group.compact()

    def prepare(self, block: Block, index: Tensor | None) -> _SplitBlock | None:
        """The block, split by edge type. None if it has no destinations.

        Relation blocks that read the same table share a kernel, so that the table's gradient is made once.
        """
        if not block.size:
            return None
        blocks = RelationBlocks.from_block(block, self.metagraph, index)

        def group_key(number: int) -> int:
            if self.learned:  # each edge type has its own aggregator
                return number
            if index is None:  # all node types are in one table
                return 0
            return blocks.types[number].src

        groups = groupby(range(len(blocks.types)), group_key)
        aggregated = [self._group(blocks, list(numbers)) for _, numbers in groups]
        with_edge_features = []
        for number, block_type in enumerate(blocks.types):
            if str(block_type.edge_type) in self.edge_messages and block.edge_features is not None:
                group = _BlockGroup(
                    [block_type], [blocks.sizes[number]], blocks.joined([number]), edges=blocks.edges(number)
                )
                with_edge_features.append(group.compact())
        return _SplitBlock(aggregated, with_edge_features, blocks.places)

    def _aggregate(self, group: _BlockGroup, table: Tensor) -> Tensor:
        """An aggregate for each row of the group. A self-loop's aggregate is the node's own row."""
        edge_type = group.types[0].edge_type
        if edge_type is None or not self.learned:
            return group.block.max(table) if self.aggregator == "max" else group.block.mean(table)
        learned: Any = self.learned[edge_type]
        if self.aggregator == "lstm":
            return group.block.prepared.last_output(learned, table)
        return group.block.max(learned(group.sources(table)).relu())

    def receive(self, hop: int, block: Block, sent: Sent) -> State:
        h: Tensor | TypedRows = sent.message
        tables = h.tables if isinstance(h, TypedRows) else [h] * self.metagraph.node_types
        split = block.prepared or self.prepare(block, h.index if isinstance(h, TypedRows) else None)
        if split is None:
            return {"h": tables[0].new_zeros(0, self.shape.outputs)}
        columns = {}  # keyed by (node type, section, edge type), which sorts them as `linears` reads them
        for group in split.aggregated:
            aggregates = self._aggregate(group, tables[group.types[0].src]).split(group.sizes)
            for (_, dst, edge_type), rows in zip(group.types, aggregates, strict=True):
                section = _ROOT if edge_type is None else _AGGREGATES
                columns[dst, section, edge_type] = rows
        for group in split.with_edge_features:
            src, dst, edge_type = group.types[0]
            messages: Any = self.edge_messages[str(edge_type)]
            features = block.edge_features[group.edges, messages.columns]  # type: ignore[index]
            if block.ages is not None:
                features = torch.cat([features, block.ages[group.edges, None]], 1)
            columns[dst, _MESSAGES, edge_type] = messages(group.block, group.sources(tables[src]), features)
        outputs = []
        for dst, keys in groupby(sorted(columns), lambda key: key[0]):
            outputs.append(linear_of_parts(self.linears[dst], [columns[key] for key in keys]))
        if len(outputs) == 1:
            return {"h": outputs[0]}
        return {"h": torch.cat(outputs).index_select(0, split.places)}
