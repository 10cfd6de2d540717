"""Models as users of PyG and DGL write them."""

import dgl.nn
import torch
from torch import nn
from torch_geometric.nn import GATConv, GraphConv, SAGEConv, to_hetero
from torch_geometric.utils import scatter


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


class _AnyGraph(nn.Module):
    """GraphSAGE with weights for each edge type, on a graph with or without types."""

    def __init__(self, inputs, metadata, outputs, num_layers):
        super().__init__()
        self.is_typed = isinstance(inputs, dict)
        widths = inputs if self.is_typed else {"": inputs}
        self.edge_types = metadata[1] if self.is_typed else [("", "", "")]
        self.linears = nn.ModuleDict()
        for layer in range(num_layers):
            width = outputs if layer == num_layers - 1 else 4
            for name, size in widths.items():
                self.linears[f"{layer} root {name}"] = nn.Linear(size, width)
            for src, relation, _ in self.edge_types:
                self.linears[f"{layer} {relation}"] = nn.Linear(widths[src], width, bias=False)
            widths = dict.fromkeys(widths, width)
        self.layers = num_layers

    def layer(self, layer, x, sizes, edges):
        """`edges` has each edge type's sources, destinations and weights."""
        x = {name: rows.tanh() for name, rows in x.items()} if layer else x
        out = {name: self.linears[f"{layer} root {name}"](rows[: sizes[name]]) for name, rows in x.items()}
        for (src, relation, dst), (sources, destinations, weights) in edges.items():
            messages = self.linears[f"{layer} {relation}"](x[src])[sources]
            messages = messages if weights is None else messages * weights[:, None].to(messages.dtype)
            out[dst] = out[dst] + scatter(messages, destinations.long(), 0, sizes[dst], "mean")
        return out


class AnyPyg(_AnyGraph):
    def forward(self, x, edge_index, edge_weight=None):
        if not self.is_typed:
            x, edge_index, edge_weight = {"": x}, {("", "", ""): edge_index}, {("", "", ""): edge_weight}
        edges = {name: (*ends, (edge_weight or {}).get(name)) for name, ends in edge_index.items()}
        for layer in range(self.layers):
            x = self.layer(layer, x, {name: len(rows) for name, rows in x.items()}, edges)
        return x if self.is_typed else x[""]


class AnyDgl(_AnyGraph):
    def forward(self, blocks, x):
        x = x if self.is_typed else {"": x}
        for layer, block in enumerate(blocks):
            edges = {}
            for name in self.edge_types:
                edge_type = name if self.is_typed else None
                edges[name] = (
                    *block.edges(etype=edge_type),
                    block.edges[edge_type].data.get("weight") if edge_type else block.edata.get("weight"),
                )
            x = self.layer(layer, x, {name: block.num_dst_nodes(name or None) for name in x}, edges)
        return x if self.is_typed else x[""]
