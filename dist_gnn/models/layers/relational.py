"""GraphSAGE with a weight for each edge type r: R-GCN (Schlichtkrull et al., "Modeling Relational Data with
Graph Convolutional Networks", 2018).

    h′_v = W_type(v) h_v + b_type(v) + Σ_r W_r aggregate(h_u for u in N_r(v))

With `model.edge_inputs`, an edge type whose edges have features x also adds

    V_r mean(ReLU(P_r h_u + Q_r x_uv + c_r) for u in N_r(v))

With time, x ends with the edge's age.
Each node type has one `linears` entry, on [h_v ‖ each r's aggregate ‖ each r's mean], in the order of r.
In the first layer, each type's h has a width of its own. h′ is (nodes, outputs).
"""

from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from dist_gnn.config import ModelConfig
from dist_gnn.kernels.block import Block
from dist_gnn.kernels.linear import Linear
from dist_gnn.kernels.records import Tensors, TypedRows
from dist_gnn.kernels.sampling.relabel import distinct
from dist_gnn.kernels.terms import RelationBlock, RelationBlocks
from dist_gnn.models.layer import Layer, Sent, Shape, State
from dist_gnn.models.layers.graphsage import Sequences
from dist_gnn.tables.schema.definition import Metagraph


@dataclass(frozen=True)
class _Part(Tensors):
    """Some consecutive terms of a block."""

    terms: list[RelationBlock]
    sizes: list[int]
    block: Block
    rows: Tensor | None = None  # of the table, if the block reads only a copy of these
    edges: Tensor | None = None  # their places in the whole block

    def compact(self) -> "_Part":
        rows, indices = distinct(self.block.indices)
        return replace(self, block=replace(self.block, indices=indices), rows=rows)

    def read(self, table: Tensor) -> Tensor:
        return table if self.rows is None else table.index_select(0, self.rows)


@dataclass(frozen=True)
class _Parts(Tensors):
    aggregated: list[_Part]
    messaged: list[_Part]  # the terms whose edges have features
    places: Tensor  # as in `RelationBlocks`


class _EdgeMessages(nn.Module):
    def __init__(self, inputs: int, columns: range, is_timed: bool, width: int) -> None:
        super().__init__()
        self.source = Linear(inputs, width, bias=False)
        self.edge = Linear(len(columns) + is_timed, width)
        self.columns = slice(columns.start, columns.stop)

    def forward(self, block: Block, h: Tensor, features: Tensor) -> Tensor:
        return block.by_edge.mean(
            (self.source(h).index_select(0, block.indices) + self.edge(features)).relu()
        )


class RelationalSAGE(Layer):
    reads_table = True

    def __init__(self, shape: Shape, config: ModelConfig) -> None:
        super().__init__(shape, config)
        self.metagraph = metagraph = shape.metagraph or Metagraph()
        self.aggregator = config.aggregator
        inputs = shape.type_inputs or [shape.inputs] * metagraph.node_types
        widths = list(inputs)
        self.learned = nn.ModuleList()
        self.edge_messages = nn.ModuleDict()
        for of, edge_type in enumerate(metagraph.edge_types):
            width = inputs[edge_type.src]
            if self.aggregator in ("pool", "lstm"):
                width = min(width, config.hidden)
                self.learned.append(
                    (Linear if self.aggregator == "pool" else nn.LSTM)(inputs[edge_type.src], width)
                )
            if config.edge_inputs and shape.edges and (columns := shape.edge_columns[edge_type.relation]):
                self.edge_messages[str(of)] = _EdgeMessages(
                    inputs[edge_type.src], columns, shape.is_timed, config.hidden
                )
                width += config.hidden
            widths[edge_type.dst] += width
        self.linears = nn.ModuleList(Linear(width, shape.outputs) for width in widths)

    def _part(self, terms: RelationBlocks, numbers: list[int]) -> _Part:
        """The terms whose aggregates one kernel makes."""
        block = terms.block(numbers)
        own = [terms.terms[number] for number in numbers]
        part = _Part(own, [terms.sizes[number] for number in numbers], block)
        if own[0].edge_type is None or not self.learned:
            return part
        if self.aggregator == "lstm":
            return replace(part, block=replace(block, prepared=Sequences.from_block(block)))
        return part.compact()

    def prepare(self, block: Block, index: Tensor | None) -> _Parts | None:
        """RelationBlocks on the same table share a kernel, so the table's gradient is made once."""
        if not block.size:
            return None
        terms = RelationBlocks.from_block(block, self.metagraph, index)

        def kernel(number: int) -> int:
            return number if self.learned else 0 if index is None else terms.terms[number].src

        groups = groupby(range(len(terms.terms)), kernel)
        aggregated = [self._part(terms, list(numbers)) for _, numbers in groups]
        messaged = [
            _Part([term], [terms.sizes[number]], terms.block([number]), edges=terms.edges(number)).compact()
            for number, term in enumerate(terms.terms)
            if str(term.edge_type) in self.edge_messages and block.edge_features is not None
        ]
        return _Parts(aggregated, messaged, terms.places)

    def _aggregate(self, part: _Part, table: Tensor) -> Tensor:
        of = part.terms[0].edge_type
        if of is None or not self.learned:
            return part.block.max(table) if self.aggregator == "max" else part.block.mean(table)
        learned: Any = self.learned[of]
        if self.aggregator == "lstm":
            return part.block.prepared.last_output(learned, table)
        return part.block.max(learned(part.read(table)).relu())

    def receive(self, hop: int, block: Block, sent: Sent) -> State:
        h: Tensor | TypedRows = sent.message
        tables = h.tables if isinstance(h, TypedRows) else [h] * self.metagraph.node_types
        parts = block.prepared or self.prepare(block, h.index if isinstance(h, TypedRows) else None)
        if parts is None:
            return {"h": tables[0].new_zeros(0, self.shape.outputs)}
        columns = {}  # by their node type, and their order in its `linears` entry
        for part in parts.aggregated:
            aggregates = self._aggregate(part, tables[part.terms[0].src]).split(part.sizes)
            for (_, dst, of), rows in zip(part.terms, aggregates, strict=True):
                columns[dst, 0, -1 if of is None else of] = rows
        for part in parts.messaged:
            ((src, dst, of),) = part.terms
            messages: Any = self.edge_messages[str(of)]
            features = block.edge_features[part.edges, messages.columns]  # type: ignore[index]
            if block.ages is not None:
                features = torch.cat([features, block.ages[part.edges, None]], 1)
            columns[dst, 1, of] = messages(part.block, part.read(tables[src]), features)
        outputs = [
            self.linears[dst](torch.cat([columns[key] for key in keys], 1))
            for dst, keys in groupby(sorted(columns), lambda key: key[0])
        ]
        return {"h": outputs[0] if len(outputs) == 1 else torch.cat(outputs).index_select(0, parts.places)}
