"""Gilmer et al., "Neural Message Passing for Quantum Chemistry", 2017.

    h′_v = U(h_v, Σ_u w_vu M(h_v, h_u, x_vu))
    M = ReLU(A h_v + B h_u + C x_vu + c),   U = W [h_v ‖ m] + b

h is (nodes, inputs), x is (edges, edge features), messages are `hidden` wide and h′ is (nodes, outputs).
"""

import torch
from torch import Tensor

from dist_gnn.config import ModelConfig
from dist_gnn.kernels.block import Block
from dist_gnn.kernels.linear import Linear
from dist_gnn.loader.features.quantiles import BinEdges, shifted
from dist_gnn.models.bins import BinnedLinear
from dist_gnn.models.layer import Layer, Sent, Shape, State


class MPNN(Layer):
    reads_edges = True

    def __init__(self, shape: Shape, config: ModelConfig) -> None:
        super().__init__(shape, config)
        self.destination = Linear(shape.inputs, config.hidden)
        self.source = Linear(shape.inputs, config.hidden, bias=False)
        bins = BinEdges()
        for columns, relation_bins in zip(shape.edge_columns, shape.edge_bins, strict=False):
            bins |= shifted(relation_bins, columns.start)
        self.edge = BinnedLinear(shape.edges, config.hidden, bins, bias=False) if shape.edges else None
        self.update = Linear(shape.inputs + config.hidden, shape.outputs)

    def send(self, hop: int, state: State, degrees: Tensor, dense: bool) -> Sent:
        return Sent(self.source(state["h"]), state)

    def receive(self, hop: int, block: Block, sent: Sent) -> State:
        h = sent.kept["h"]
        messages = torch.add(*block.ends(sent.message, self.destination(h)))
        if self.edge is not None:
            messages = messages + self.edge(block.edge_features)
        return {"h": self.update(torch.cat([h, block.by_edge.sum(messages.relu())], 1))}
