"""DGL doing the benchmarks' jobs in the ways that its own guides show. Prints one JSON value.

This file imports nothing of dist-gnn, so that another environment's DGL can run it.
"""

import itertools
import json
import os
import sys
import tempfile
import time
import types

os.environ["DGLBACKEND"] = "pytorch"
if sys.argv[1] != "graphbolt":  # its binary loads only under the torch that it was built for
    sys.modules["dgl.graphbolt"] = types.ModuleType("dgl.graphbolt")

import dgl
import numpy as np
import torch
from torch.nn import functional

FANOUTS = [5, 10, 15]  # DGL lists them from the input inward


def graphsage(inputs):
    widths = [inputs, 256, 256, 47]
    return torch.nn.ModuleList(dgl.nn.SAGEConv(widths[i], widths[i + 1], "mean") for i in range(3))


def load(path):
    data = {name: torch.from_numpy(array) for name, array in np.load(path).items()}
    return data, graphsage(data["features"].shape[1])


def whole_graph(data):
    return dgl.graph(("csc", (data["indptr"], data["indices"], [])))


def steps(layers, batches):
    """Train, and yield the time after each step."""
    optimizer = torch.optim.Adam(layers.parameters(), 0.01)
    for blocks, h, labels in batches:
        for layer, block in zip(layers, blocks, strict=True):
            h = layer(block, h)
            h = h if layer is layers[-1] else functional.dropout(h.relu(), 0.5)
        optimizer.zero_grad()
        functional.cross_entropy(h, labels).backward()
        optimizer.step()
        yield time.perf_counter()


def mean_step_seconds(layers, batches, warm=3, timed=12):
    moments = list(itertools.islice(steps(layers, batches), warm + timed))
    return np.diff(moments[warm - 1 :]).mean()


def sampled_batches(graph, data, epochs=1):
    sampler = dgl.dataloading.NeighborSampler(FANOUTS)
    loader = dgl.dataloading.DataLoader(graph, data["train"], sampler, batch_size=1024, shuffle=True)
    for _ in range(epochs):
        yield from ((blocks, data["features"][i], data["labels"][o]) for i, o, blocks in loader)


def neighbor_sampler(path):
    data, layers = load(path)
    return mean_step_seconds(layers, sampled_batches(whole_graph(data), data))


class Relational(torch.nn.Module):
    """A `HeteroGraphConv` of `SAGEConv`, with ReLU and dropout between layers."""

    def __init__(self, edge_types, widths, layers):
        super().__init__()
        self.layers = torch.nn.ModuleList()
        for outputs in [256] * (layers - 1) + [47]:
            convs = {
                name: dgl.nn.SAGEConv((widths[src], widths[dst]), outputs, "mean")
                for src, name, dst in edge_types
            }
            self.layers.append(dgl.nn.HeteroGraphConv(convs, aggregate="sum"))
            widths = dict.fromkeys(widths, outputs)

    def forward(self, blocks, h):
        for layer, block in zip(self.layers, blocks, strict=True):
            h = layer(block, h)
            if layer is not self.layers[-1]:
                h = {name: functional.dropout(rows.relu(), 0.5) for name, rows in h.items()}
        return h["user"]


def hetero(path, *fanouts):
    data = {name: torch.from_numpy(array) for name, array in np.load(path).items()}
    features = {name.split()[1]: values for name, values in data.items() if name.startswith("x ")}
    edges = {tuple(name.split()[1:]): tuple(ends) for name, ends in data.items() if name.startswith("edges ")}
    graph = dgl.heterograph(edges, {name: len(values) for name, values in features.items()}).formats("csc")
    model = Relational(edges, {name: values.shape[1] for name, values in features.items()}, len(fanouts))
    sampler = dgl.dataloading.NeighborSampler([int(fanout) for fanout in reversed(fanouts)])
    loader = dgl.dataloading.DataLoader(
        graph, {"user": data["train"]}, sampler, batch_size=1024, shuffle=True, drop_last=True
    )
    batches = (
        (
            [blocks],
            {name: features[name][nodes] for name, nodes in inputs.items()},
            data["labels"][seeds["user"]],
        )
        for inputs, seeds, blocks in loader
    )
    return mean_step_seconds(torch.nn.ModuleList([model]), batches, warm=2, timed=7)


def graphbolt(path):
    from dgl import graphbolt as gb

    data, layers = load(path)
    graph = gb.fused_csc_sampling_graph(data["indptr"].int(), data["indices"].int())
    store = gb.BasicFeatureStore({("node", None, "x"): gb.TorchBasedFeature(data["features"])})
    items = gb.ItemSet((data["train"].int(), data["labels"][data["train"]]), names=("seeds", "labels"))
    pipe = (
        gb.ItemSampler(items, 1024, shuffle=True).sample_neighbor(graph, FANOUTS).fetch_feature(store, ["x"])
    )
    return mean_step_seconds(
        layers, ((b.blocks, b.node_features["x"], b.labels) for b in gb.DataLoader(pipe))
    )


@torch.no_grad()
def layer_by_layer(graph, layers, h):
    sampler = dgl.dataloading.MultiLayerFullNeighborSampler(1)
    loader = dgl.dataloading.DataLoader(graph, torch.arange(len(h)), sampler, batch_size=4096)
    for layer in layers:
        out = torch.empty(len(h), layer.fc_self.out_features)
        for inputs, outputs, (block,) in loader:
            values = layer(block, h[inputs])
            out[outputs[0] : outputs[-1] + 1] = values if layer is layers[-1] else values.relu()
        h = out
    return h


def inference(path):
    data, layers = load(path)
    graph, started = whole_graph(data), time.perf_counter()
    layer_by_layer(graph, layers, data["features"])
    return time.perf_counter() - started


def from_parquet(folder):
    import pyarrow.parquet as pq

    nodes, edges = (pq.read_table(f"{folder}/{name}.parquet") for name in ("nodes", "edges"))
    ids = nodes["id"].to_numpy()
    rows = np.empty(ids.max() + 1, np.int64)
    rows[ids] = np.arange(len(ids))
    ends = tuple(torch.from_numpy(rows[edges[end].to_numpy()]) for end in ("src", "dst"))
    return dgl.to_bidirected(dgl.remove_self_loop(dgl.graph(ends, num_nodes=len(ids)))), nodes


def features_of(nodes):
    return torch.tensor(nodes["features"].combine_chunks().flatten().to_numpy()).view(len(nodes), -1)


def whole_job(folder, epochs, out):
    """From the tables to a file of predictions, with no partitions. Returns the stages' seconds."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    moments = [time.perf_counter()]
    graph, nodes = from_parquet(folder)
    graph = graph.formats("csc")
    train = torch.from_numpy(np.flatnonzero(nodes["split"].to_pandas() == "train"))
    data = {"features": features_of(nodes), "labels": torch.tensor(nodes["label"].to_numpy()), "train": train}
    layers = graphsage(data["features"].shape[1])
    for name, weight in layers.named_parameters():  # as ours start; DGL's own start learns far more slowly
        if name.endswith("weight"):
            bound = (2 * weight.shape[1]) ** -0.5
            torch.nn.init.uniform_(weight, -bound, bound)
    moments.append(time.perf_counter())
    moments.append(max(steps(layers, sampled_batches(graph, data, int(epochs)))))
    scores = layer_by_layer(graph, layers, data["features"]).softmax(1)
    columns = {f"score_{number}": column for number, column in enumerate(scores.T.contiguous().numpy())}
    pq.write_table(pa.table({"id": nodes["id"], "label": scores.argmax(1).numpy()} | columns), out)
    return np.diff([*moments, time.perf_counter()]).tolist()


def partition(folder):
    graph, nodes = from_parquet(folder)
    graph.ndata["x"] = features_of(nodes)
    graph.ndata["label"] = torch.tensor(nodes["label"].to_numpy())
    del nodes
    with tempfile.TemporaryDirectory() as out:
        dgl.distributed.partition_graph(graph, "benchmark", 8, out)


def metis_cut(folder):
    graph, _ = from_parquet(folder)
    parts, (sources, destinations) = dgl.metis_partition_assignment(graph, 8), graph.edges()
    return float((parts[sources] != parts[destinations]).double().mean())


print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
