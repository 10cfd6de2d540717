"""Runs a tiny job of each common kind, so that an image ships with numba's kernels compiled."""

import os
import tempfile

import numpy as np
import pandas as pd

import dist_gnn

TRAINING = {"output": "run", "train.epochs": 1, "cluster.workers": 0, "cluster.gpus": 0}
VARIANTS = [
    {},
    {"model.name": "gcn", "sampling.exact_outer": False, "model.number_bins": False},
    {"model.name": "graphsage", "model.feature_bits": 8, "sampling.method": "labor"},
]


def run_jobs(nodes: pd.DataFrame, edges: pd.DataFrame, variants: list[dict], **options: str) -> None:
    dist_gnn.partition(nodes, edges, "graph", parts=2, overwrite=True, **options)
    for variant in variants:
        dist_gnn.train(TRAINING | {"graph": "graph"} | variant, overwrite=True)
        dist_gnn.predict("run", out="all.parquet")
        dist_gnn.predict("run", ids=list(nodes.id[:50]), fanouts=2, out="some.parquet")


with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    os.environ["DIST_GNN_SCRATCH"] = f"{folder}/scratch"
    dist_gnn.generate(20_000, "data", new_nodes=100)
    nodes, edges = (pd.read_parquet(f"data/{name}.parquet") for name in ("nodes", "edges"))
    run_jobs(nodes, edges, VARIANTS)
    dist_gnn.predict("run", nodes="data/new_nodes.parquet", edges="data/new_edges.parquet", out="new.parquet")
    nodes = nodes.assign(id="n" + nodes.id.astype(str), time=np.arange(len(nodes)), words="some words")
    run_jobs(nodes, "n" + edges.astype(str), VARIANTS[:1], time_column="time", text="words")
