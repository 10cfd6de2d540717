"""PyG's own models, trained by one loop over our loader and over PyG's. Words on the command line pick sets.

Set PYG_PYTHON to an environment with pyg-lib: see docs/internals/loader.md.
"""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from step import TUNED
from workload import WORK, datasets, heading, result_of, row, run_sections, stored

import dist_gnn

LOOP = Path(__file__).with_name("pyg_loop.py")
SEEDS = int(os.environ.get("SEEDS", 5))


def save_for_pyg(path, nodes, **edges):
    """PyG gets the tables themselves, and nothing that dist-gnn made of them."""
    masks = {f"{split}_mask": (nodes.split == split).to_numpy() for split in ("train", "test")}
    np.savez(path, x=np.stack(nodes.features).astype(np.float32), y=nodes.label.to_numpy(), **masks, **edges)
    return path


def compare(graph, arrays, names):
    if not (peer := os.environ.get("PYG_PYTHON")):
        sys.exit("Set PYG_PYTHON to the Python of an environment with pyg-lib: see docs/internals/loader.md.")
    loops = [
        subprocess.Popen(
            [python, LOOP, json.dumps([library, str(graph), str(arrays), names, SEEDS])],
            stdout=subprocess.PIPE,
            env=os.environ | TUNED | {"OMP_NUM_THREADS": "1"},
        )
        for library, python in (("dist-gnn", sys.executable), ("pyg", peer))
    ]
    ours, theirs = map(result_of, loops)

    def mean(scores, sign=""):
        return f"{statistics.mean(scores):{sign}.1f} ± {statistics.stdev(scores) / SEEDS**0.5:.1f}"

    heading(arrays.stem, "over our loader", "over PyG's", "gap")
    for name in names:
        row(name, mean(ours[name]), mean(theirs[name]), mean(np.subtract(ours[name], theirs[name]), "+"))


def photo():
    folder = datasets() / "amazon-photo"
    graph = stored(folder)
    nodes, edges = (pd.read_parquet(folder / f"{name}.parquet") for name in ("nodes", "edges"))
    ends = np.stack([pd.Index(nodes.id).get_indexer(edges[end]) for end in ("src", "dst")])
    compare(graph, save_for_pyg(WORK / "amazon-photo.npz", nodes, edges=ends), ["GraphSAGE", "GAT", "PNA"])


def acm():
    folder, graph = datasets() / "acm", WORK / "acm-graph"
    dist_gnn.partition(schema=folder / "graph.yaml", out=graph, overwrite=True)
    papers, ends = pd.read_parquet(folder / "paper.parquet"), {}
    for name in ("author", "subject"):
        edges = pd.read_parquet(folder / f"{name}s.parquet")
        ends[name] = np.stack([pd.Index(papers.id).get_indexer(edges.paper), pd.factorize(edges[name])[0]])
    compare(graph, save_for_pyg(WORK / "acm.npz", papers, **ends), ["to_hetero"])


if __name__ == "__main__":
    run_sections(photo, acm)
