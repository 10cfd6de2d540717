"""Test scores on public graphs, as means of three seeds. Words on the command line pick rows."""

import statistics
import sys

from workload import WORK, datasets, heading, row, stored

import dist_gnn

# As the references were trained: PyTorch Geometric 2.8, full batch.
REFERENCE_SETTINGS = {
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


def test_score(name, settings, seed):
    config = {"graph": stored(datasets() / name), "output": WORK / "accuracy", "seed": seed}
    return dist_gnn.train(config | REFERENCE_SETTINGS | settings, overwrite=True)["test"]


def rows():
    for (name, model), references in REFERENCES.items():
        for inductive, reference in zip((False, True), references, strict=False):
            settings = {"model.name": model, "train.inductive": inductive}
            yield name, f"{model}, {'inductive' if inductive else 'transductive'}", settings, reference


def main():
    heading("set", "model", "score", "spread", "reference")
    for name, title, settings, reference in rows():
        if all(word in f"{name} {title}" for word in sys.argv[1:]):
            scores = [100 * test_score(name, settings, seed) for seed in range(3)]
            row(name, title, f"{statistics.mean(scores):.1f}", f"{statistics.stdev(scores):.1f}", reference)


if __name__ == "__main__":
    main()
