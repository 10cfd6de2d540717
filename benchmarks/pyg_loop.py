"""One training loop for PyG's models, over either loader, for `own_models.py`. Prints one JSON value.

Only `our_loaders` imports dist-gnn, so that an environment with pyg-lib can run this file.
"""

import itertools
import json
import sys
from contextlib import contextmanager

import numpy as np
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn import GAT, PNA, GraphSAGE, Sequential, to_hetero
from torch_geometric.transforms import ToUndirected
from torch_geometric.utils import degree

FANOUTS = [10, 5]
BATCH_SIZE = 512
EPOCHS = 8
HIDDEN = 32
TARGET = "paper"  # in the graph with types


@contextmanager
def our_loaders(graph, _, seed):
    import dist_gnn

    with dist_gnn.open_graph(graph, {"train.inductive": True}) as opened:
        yield [
            opened.loader(split, FANOUTS, BATCH_SIZE, format="pyg", seed=seed) for split in ("train", "test")
        ]


@contextmanager
def pyg_loaders(_, data, seed):
    """As with our loader, training sees no node of the validation or test split."""
    is_typed = isinstance(data, HeteroData)
    nodes = data[TARGET] if is_typed else data
    seen = data.subgraph({TARGET: nodes.train_mask} if is_typed else nodes.train_mask)
    training, test = ((TARGET, None), (TARGET, nodes.test_mask)) if is_typed else (None, nodes.test_mask)
    yield [
        NeighborLoader(seen, FANOUTS, training, batch_size=BATCH_SIZE, shuffle=True),
        NeighborLoader(data, FANOUTS, test, batch_size=BATCH_SIZE),
    ]


def build(name, data):
    nodes = data[TARGET] if name == "to_hetero" else data
    shape = {"hidden_channels": HIDDEN, "num_layers": len(FANOUTS), "out_channels": int(nodes.y.max()) + 1}
    if name == "to_hetero":
        model = to_hetero(GraphSAGE((-1, -1), **shape), data.metadata())
        model(data.x_dict, data.edge_index_dict)  # draws the weights, whose widths were left open
        return model
    if name == "GraphSAGE":
        return GraphSAGE(data.num_features, **shape)
    if name == "GAT":
        return GAT(data.num_features, heads=4, **shape)
    degrees = degree(data.edge_index[1], dtype=torch.long).clamp(max=max(FANOUTS)).bincount()
    scalers = ["identity", "amplification", "attenuation"]
    pna = PNA(HIDDEN, aggregators=["mean", "min", "max", "std"], scalers=scalers, deg=degrees, **shape)
    # PNA multiplies every edge by a matrix as wide as its input, so a linear layer narrows that first.
    layers = [(torch.nn.Linear(data.num_features, HIDDEN), "x -> x"), (pna, "x, edge_index -> x")]
    return Sequential("x, edge_index", layers)


def outputs_and_labels(model, batch):
    nodes = batch if isinstance(batch, Data) else batch[TARGET]
    # Whether each word occurs, less the row's mean. Without this, many seeds learn little over either loader.
    words = nodes.x.sign()
    nodes.x = words.sub_(words.mean(1, keepdim=True))
    if isinstance(batch, Data):
        outputs = model(batch.x, batch.edge_index)
    else:
        outputs = model(batch.x_dict, batch.edge_index_dict)[TARGET]
    return outputs[: nodes.batch_size], nodes.y[: nodes.batch_size]


def accuracy(model, training, test):
    """The test accuracy after the last epoch."""
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * len(training))
    for _ in range(EPOCHS):
        for batch in training:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(*outputs_and_labels(model, batch)).backward()
            optimizer.step()
            schedule.step()
    model.eval()
    with torch.no_grad():
        outputs, labels = map(
            torch.cat, zip(*(outputs_and_labels(model, batch) for batch in test), strict=True)
        )
    return 100 * float((outputs.argmax(1) == labels).double().mean())


def read(path):
    """The graph as PyG's users would build it from the tables, with each edge in both directions."""
    arrays = {name: torch.from_numpy(array) for name, array in np.load(path).items()}
    nodes = {name: arrays.pop(name) for name in ("x", "y", "train_mask", "test_mask")}
    if "edges" in arrays:
        return ToUndirected()(Data(edge_index=arrays["edges"], **nodes))
    data = HeteroData({TARGET: nodes})
    for name, ends in arrays.items():
        data[name].x = torch.ones(int(ends[1].max()) + 1, 1)
        data[TARGET, f"has_{name}", name].edge_index = ends
    return ToUndirected()(data)


def main(library, graph, path, names, seeds):
    data, loaders = read(path), our_loaders if library == "dist-gnn" else pyg_loaders
    scores = {name: [] for name in names}
    for name, seed in itertools.product(names, range(seeds)):
        torch.manual_seed(seed)
        model = build(name, data)
        with loaders(graph, data, seed) as (training, test):
            scores[name].append(accuracy(model, training, test))
    return scores


if __name__ == "__main__":
    print(json.dumps(main(*json.loads(sys.argv[1]))))
