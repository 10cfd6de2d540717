"""A graph on which only known labels help, and a search that has few things to try."""

import numpy as np
import pandas as pd

import dist_gnn
from tests.support.runs import SMALL

CONFIG = SMALL | {"train.epochs": 12, "train.lr": 0.05}
FIXED = [
    *(f"model.{word}" for word in ["hidden=8", "layers=1", "dropout=0", "input_dropout=0", "residual=false"]),
    *(
        f"model.{word}"
        for word in ["layer_norm=false", "dense_layers=0", "aggregator=mean", "embeddings=false"]
    ),
    *(f"train.{word}" for word in ["lr=0.05", "averaging=0", "weight_decay=0", "batch_size=64"]),
    "sampling.fanouts=-1",
]


def clubs(path, flips_test_labels=False):
    """Two clubs whose members know only each other. The features are noise."""
    random = np.random.default_rng(0)
    nodes = pd.DataFrame({"id": range(300), "x": random.normal(size=300), "label": np.arange(300) % 2})
    nodes["split"] = np.resize(["train", "train", "train", "val", "test"], 300)
    nodes["label"] ^= flips_test_labels & (nodes.split == "test")
    src = random.integers(300, size=1500)
    edges = pd.DataFrame({"src": src, "dst": (src + 2 * random.integers(1, 150, size=1500)) % 300})
    dist_gnn.partition(nodes, edges, path)
    return path
