"""Models as users of PyG and DGL write them."""

import dgl.nn
import torch
from torch import nn
from torch_geometric.nn import GATConv, GraphConv, SAGEConv, to_hetero


class Normed(nn.Module):
    """It has buffers, takes edge weights, and has a parameter that is never used."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.first, self.norm, self.second = GraphConv(inputs, 6), nn.BatchNorm1d(6), GraphConv(6, outputs)
        self.unused = nn.Linear(2, 2)

    def forward(self, x, edge_index, edge_weight=None):
        return self.second(self.norm(self.first(x, edge_index, edge_weight)).tanh(), edge_index, edge_weight)


class WithEdges(nn.Module):
    def __init__(self, inputs, edge_inputs, outputs):
        super().__init__()
        self.layer = GATConv(inputs, outputs, edge_dim=edge_inputs, add_self_loops=False)

    def forward(self, x, edge_index, edge_attr):
        return self.layer(x, edge_index, edge_attr)


class _Lazy(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.first, self.second = SAGEConv((-1, -1), 6), SAGEConv((-1, -1), outputs)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).tanh(), edge_index)


class Hetero(nn.Module):
    def __init__(self, metadata, outputs):
        super().__init__()
        self.layers = to_hetero(_Lazy(outputs), metadata)

    def forward(self, x_dict, edge_index_dict):
        return self.layers(x_dict, edge_index_dict)


class Blocks(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.first, self.second = dgl.nn.SAGEConv(inputs, 6, "mean"), dgl.nn.SAGEConv(6, outputs, "mean")

    def forward(self, blocks, x):
        return self.second(blocks[1], torch.tanh(self.first(blocks[0], x)))


class TypedBlocks(nn.Module):
    def __init__(self, inputs, metadata, outputs):
        super().__init__()
        convolutions = {
            name: dgl.nn.SAGEConv((inputs[src], inputs[dst]), outputs, "mean")
            for src, name, dst in metadata[1]
        }
        self.layer = dgl.nn.HeteroGraphConv(convolutions)

    def forward(self, blocks, x):
        return self.layer(blocks[0], x)
