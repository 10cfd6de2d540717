"""PyG's step on journey: temporal sampling by `pyg-lib`, and a GraphSAGE with a weight for each relation.

Prints the seconds of a step with the best number of loader workers. Imports nothing of dist-gnn.
"""

import sys
import time

import numpy as np
import pandas as pd
import torch
from torch.nn import functional
from torch_geometric.data import HeteroData
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn import HeteroConv, SAGEConv
from torch_geometric.utils import trim_to_layer

HIDDEN = 256


def seconds_of(times):
    return torch.tensor(times.astype("datetime64[s]").astype("int64").to_numpy())


def journey(folder):
    """The graph, and the training examples' households, times and labels."""
    purchases = pd.read_parquet(f"{folder}/transactions.parquet")
    numbers = purchases[["quantity", "sales_value", "retail_disc", "coupon_disc"]]
    data = HeteroData()
    data["purchase"].x = torch.tensor(((numbers - numbers.mean()) / numbers.std()).to_numpy(np.float32))
    data["purchase"].time = seconds_of(purchases.transaction_timestamp)
    products = pd.read_parquet(f"{folder}/products.parquet").set_index("product_id")
    households = pd.read_parquet(f"{folder}/demographics.parquet").set_index("household_id")
    tables = {"product": products[["department", "brand", "product_category"]], "household": households}
    ids = {name: table.index.union(purchases[f"{name}_id"].unique()) for name, table in tables.items()}
    for name, table in tables.items():
        data[name].x = torch.tensor(
            pd.get_dummies(table.reindex(ids[name])).to_numpy(np.float32)
        ).contiguous()
        ends = torch.tensor(
            np.stack([np.arange(len(purchases)), ids[name].get_indexer(purchases[f"{name}_id"])])
        )
        data["purchase", "to", name].edge_index = ends
        data[name, "to", "purchase"].edge_index = ends.flip(0)
    data["purchase"].x = data["purchase"].x.contiguous()
    examples = pd.read_parquet(f"{folder}/household-lapses.parquet").query("split == 'train'")
    nodes = torch.tensor(ids["household"].get_indexer(examples.id))
    return data, nodes, seconds_of(examples.time), torch.tensor(examples.label.to_numpy(np.int64))


def layer(data, inputs, outputs):
    """One root weight for each node type, as ours has. The last layer computes only households."""
    convs, has_root = {}, set()
    for src, name, dst in data.edge_types:
        if outputs == HIDDEN or dst == "household":
            is_first = dst not in has_root
            has_root.add(dst)
            convs[src, name, dst] = SAGEConv((inputs[src], inputs[dst]), outputs, root_weight=is_first)
    return HeteroConv(convs)


def step_seconds(data, nodes, times, labels, fanouts, workers):
    widths = [data.num_node_features] + [dict.fromkeys(data.node_types, HIDDEN)] * (len(fanouts) - 1)
    layers = torch.nn.ModuleList(
        layer(data, inputs, HIDDEN if number < len(fanouts) else 2) for number, inputs in enumerate(widths, 1)
    )
    optimizer, moments = torch.optim.Adam(layers.parameters(), 0.01), []
    options = {"batch_size": 1024, "shuffle": True, "drop_last": True, "num_workers": workers}
    for batch in NeighborLoader(data, fanouts, ("household", nodes), times, time_attr="time", **options):
        h, edges = batch.x_dict, batch.edge_index_dict
        sampled = batch.num_sampled_nodes_dict, batch.num_sampled_edges_dict
        for number, convs in enumerate(layers):
            h, edges, _ = trim_to_layer(number, *sampled, h, edges)
            h = convs(h, edges)
            if convs is not layers[-1]:
                h = {name: functional.dropout(rows.relu_(), 0.5) for name, rows in h.items()}
        seeds = batch["household"]
        optimizer.zero_grad()
        functional.cross_entropy(h["household"][: seeds.batch_size], labels[seeds.input_id]).backward()
        optimizer.step()
        moments.append(time.perf_counter())
        if len(moments) == 11:
            break
    return np.diff(moments[2:]).mean()


if __name__ == "__main__":
    workload, fanouts = journey(sys.argv[1]), list(map(int, sys.argv[2:]))
    print(min(step_seconds(*workload, fanouts, workers) for workers in (0, 1)))
