"""GraphSAGE with a weight for each edge type r: R-GCN (Schlichtkrull et al., "Modeling Relational Data with
Graph Convolutional Networks", 2018).

    h′_v = W_type(v) h_v + b_type(v) + Σ_r W_r aggregate(h_u for u in N_r(v))

With `model.edge_inputs`, an edge type whose edges have features x also adds

    V_r mean(ReLU(P_r h_u + Q_r x_uv + c_r) for u in N_r(v))

With time, x ends with the edge's age.
Each node type has one `linears` entry, on [h_v ‖ each r's aggregate ‖ each r's mean], in the order of r.
In the first layer, each type's h has a width of its own. h′ is (nodes, outputs).
"""

from dataclasses import replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from dist_gnn.config import ModelConfig
from dist_gnn.kernels.block import Block
from dist_gnn.kernels.linear import Linear
from dist_gnn.kernels.records import TypedRows
from dist_gnn.kernels.relabel import distinct
from dist_gnn.kernels.terms import Terms
from dist_gnn.models.graphsage import last_output
from dist_gnn.models.layer import Layer, Sent, Shape, State
from dist_gnn.tables.schema import Metagraph


def _compact(block: Block, table: Tensor) -> tuple[Block, Tensor]:
    """The block and the table, cut down to the rows that the block reads."""
    rows, indices = distinct(block.indices)
    return replace(block, indices=indices), table.index_select(0, rows)


class _EdgeMessages(nn.Module):
    def __init__(self, inputs: int, columns: range, is_timed: bool, width: int) -> None:
        super().__init__()
        self.source = Linear(inputs, width, bias=False)
        self.edge = Linear(len(columns) + is_timed, width)
        self.columns = slice(columns.start, columns.stop)

    def forward(self, block: Block, table: Tensor, features: Tensor) -> Tensor:
        block, h = _compact(block, table)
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

    def _aggregate(self, of: int | None, block: Block, table: Tensor) -> Tensor:
        if of is None or not self.learned:
            return block.max(table) if self.aggregator == "max" else block.mean(table)
        learned: Any = self.learned[of]
        if self.aggregator == "lstm":
            return last_output(learned, block, table)
        block, h = _compact(block, table)
        return block.max(learned(h).relu())

    def _aggregates(self, terms: Terms, tables: list[Tensor]) -> list[Tensor]:
        """Each term's aggregate. Terms on the same table share a kernel, so its gradient is made once."""

        def kernel(number: int) -> int:
            return number if self.learned else id(tables[terms.terms[number].src])

        found = list[Tensor]()
        for _, group in groupby(range(len(terms.terms)), kernel):
            numbers = list(group)
            src, _, of = terms.terms[numbers[0]]
            rows = self._aggregate(of, terms.block(numbers), tables[src])
            found += rows.split([terms.sizes[number] for number in numbers])
        return found

    def receive(self, hop: int, block: Block, sent: Sent) -> State:
        h: Tensor | TypedRows = sent.message
        tables = h.tables if isinstance(h, TypedRows) else [h] * self.metagraph.node_types
        if not block.size:
            return {"h": tables[0].new_zeros(0, self.shape.outputs)}
        terms = Terms.from_block(block, self.metagraph, h.index if isinstance(h, TypedRows) else None)
        columns = {}  # by their node type, and their order in its `linears` entry
        for number, rows in enumerate(self._aggregates(terms, tables)):
            src, dst, of = terms.terms[number]
            columns[dst, 0, -1 if of is None else of] = rows
            if of is not None and str(of) in self.edge_messages and block.edge_features is not None:
                messages = self.edge_messages[str(of)]
                features = block.edge_features[terms.edges(number), messages.columns]  # type: ignore[index]
                if block.ages is not None:
                    features = torch.cat([features, block.ages[terms.edges(number), None]], 1)
                columns[dst, 1, of] = messages(terms.block([number]), tables[src], features)
        outputs = [
            self.linears[dst](torch.cat([columns[key] for key in keys], 1))
            for dst, keys in groupby(sorted(columns), lambda key: key[0])
        ]
        return {"h": outputs[0] if len(outputs) == 1 else torch.cat(outputs).index_select(0, terms.places)}
