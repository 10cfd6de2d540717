"""Test scores on public graphs, as means of three seeds. Words on the command line pick rows."""

import os
import statistics
import sys

import numpy as np
import pandas as pd
from workload import WORK, datasets, heading, row, stored

import dist_gnn
from dist_gnn.config import AUTO_KEYS, DEFAULTS

# As the references were trained: PyTorch Geometric 2.8, full batch.
REFERENCE_SETTINGS = {key: DEFAULTS[key] for key in AUTO_KEYS} | {
    "model.hidden": 64,
    "sampling.fanouts": -1,
    "train.batch_size": 10**6,
    "train.epochs": 200,
    "train.weight_decay": 5e-4,
    "cluster.workers": 0,
}
REFERENCES = {  # transductive, inductive
    ("cora", "gcn"): (81.1, 78.8),
    ("cora", "graphsage"): (80.0, 76.7),
    ("cora", "chebnet"): (80.0, 74.9),
    ("citeseer", "gcn"): (71.7, 71.5),
    ("citeseer", "graphsage"): (70.4, 70.6),
    ("amazon-photo", "gcn"): (93.4, 93.1),
    ("amazon-photo", "graphsage"): (93.4,),
    ("facebook", "gcn"): (95.1, 94.3),
}


OTHER_MODELS = [
    "gin",
    "monet",
    "mpnn",
    "spatial",
    "nn4g",
    "dcnn",
    "dgc",
    "polynomial",
    "fixed_point",
    "spectral",
]
TRANSDUCTIVE = {"train.inductive": False}
KIPF = {"model.name": "gcn", "model.hidden": 16, "model.input_dropout": 0.5}
GAT = {
    "model.name": "gat",
    "model.heads": 8,
    "model.dropout": 0.6,
    "model.input_dropout": 0.6,
    "train.lr": 0.005,
    "train.epochs": 500,
    "train.patience": 100,
}
DEEP = {"model.layers": 5, "model.residual": True, "model.layer_norm": True, "model.dropout": 0.2}
DEEP |= {"train.metric": "roc_auc", "train.weight_decay": 0, "train.lr": 0.003}
LINKS = {
    "task": "link_prediction",
    "model.name": "gcn",
    "model.hidden": 128,
    "model.dropout": 0,
    "train.weight_decay": 0,
}
MUTAG = {
    "model.name": "gin",
    "model.layers": 3,
    "model.dropout": 0,
    "train.lr": 0.003,
    "train.weight_decay": 0,
}
MOLECULES = {"train.batch_size": 32, "train.epochs": 100}  # as in its config
SAMPLED = {"sampling.fanouts": [10, 5], "train.batch_size": 512, "train.epochs": 15}


def graph_of(name):
    if name == "random":  # nothing to learn, so only a leak could score
        random = np.random.default_rng(0)
        nodes = pd.DataFrame({"id": range(3000), "features": list(random.normal(size=(3000, 32)))})
        edges = pd.DataFrame(random.integers(3000, size=(15_000, 2)), columns=["src", "dst"])
        dist_gnn.partition(nodes, edges, WORK / name, overwrite=True)
        return WORK / name
    graphs = datasets() / name / "graphs.parquet"
    return stored(datasets() / name, graphs=graphs if graphs.exists() else None)


def test_scores(name, settings, seed):
    """What `evaluate` gives, on `name`'s test split or on all of a second graph."""
    own, *other = map(graph_of, name.split(" → "))
    config = {"graph": own, "output": WORK / f"accuracy-{os.getpid()}", "seed": seed}
    dist_gnn.train(config | REFERENCE_SETTINGS | settings, overwrite=True)
    return dist_gnn.evaluate(config["output"], **{"graph": other[0], "split": "all"} if other else {})


def rows():
    """A set, a title, settings and a reference. Without one, a classifier's is the majority class."""
    for (name, model), references in REFERENCES.items():
        for inductive, reference in zip((False, True), references, strict=False):
            settings = {"model.name": model, "train.inductive": inductive}
            yield name, f"{model}, {'inductive' if inductive else 'transductive'}", settings, reference
    yield "cora", "gcn, as Kipf and Welling", KIPF | TRANSDUCTIVE, 81.5
    yield "cora", "features only", {"model.name": "chebnet", "model.order": 0} | TRANSDUCTIVE, ""
    yield "cora", "gat, as its paper", GAT | TRANSDUCTIVE, 81
    for model in OTHER_MODELS:
        yield (
            "cora",
            model,
            {"model.name": model, "model.heads": 2} | TRANSDUCTIVE,
            "",
        )
    for method in ("neighbour", "labor"):
        yield "amazon-photo", f"graphsage, sampled by {method}", SAMPLED | {"sampling.method": method}, ""
    yield "twitch-engb → twitch-ptbr", "gcn", {"model.name": "gcn", "train.metric": "roc_auc"}, 64.3
    for model, reference in {"gcn": 89.75, "graphsage": 93.51}.items():
        yield "minesweeper", f"residual {model}", DEEP | TRANSDUCTIVE | {"model.name": model}, reference
    for model, reference in {"gcn": 65.4, "graphsage": 66.6}.items():
        yield "chameleon", f"{model}, inductive", {"task": "node_regression", "model.name": model}, reference
    yield "cora", "links", LINKS, 90
    yield "random", "links", LINKS, 50
    yield (
        "mutag",
        "molecules",
        MUTAG | {"task": "graph_classification", "model.readout": "sum"} | MOLECULES,
        None,
    )
    yield "mutag", "bonds", MUTAG | {"task": "edge_classification", "model.edge_features": False}, None


def main():
    heading("set", "model", "metric", "score", "spread", "reference")
    for name, title, settings, reference in rows():
        if not sys.argv[1:] or any(word in f"{name} {title}" for word in sys.argv[1:]):
            found = [test_scores(name, settings, seed) for seed in range(3)]
            metric = found[0]["metric"]
            scores = [100 * each[metric] for each in found]
            reference = (
                f"{100 * found[0]['majority_baseline']:.1f} (majority)" if reference is None else reference
            )
            row(
                name,
                title,
                metric,
                f"{statistics.mean(scores):.1f}",
                f"{statistics.stdev(scores):.1f}",
                reference,
            )


if __name__ == "__main__":
    main()
