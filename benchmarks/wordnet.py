"""The main job on wordnet, where a tenth of the nodes are for training: the shipped configs, unchanged.

1,000 test nodes stay out of the graph, and are then scored as new nodes.
"""

import sys
import time
from pathlib import Path

import pandas as pd
from workload import WORK, datasets, heading, row

import dist_gnn

NEW_NODES = 1000


def tables():
    """The stored nodes and edges, and the new ones."""
    nodes, edges = (pd.read_parquet(datasets() / f"wordnet/{name}.parquet") for name in ("nodes", "edges"))
    is_new = nodes.id.isin(nodes[nodes.split == "test"].id.sample(NEW_NODES, random_state=0))
    touches_new = edges.src.isin(nodes.id[is_new]) | edges.dst.isin(nodes.id[is_new])
    return (nodes[~is_new], edges[~touches_new]), (nodes[is_new], edges[touches_new])


if __name__ == "__main__":
    stored, (nodes, edges) = tables()
    graph = WORK / "wordnet"
    dist_gnn.partition(*stored, graph, text="words,gloss", overwrite=True)
    heading("config", "val", "test", "test nodes", "new nodes", "epochs", "minutes")
    for name in sys.argv[1:] or ("graphsage", "gcn", "chebnet"):
        started = time.perf_counter()
        run = WORK / f"wordnet-{name}"
        config = Path(__file__).parents[1] / f"configs/{name}.yaml"
        result = dist_gnn.train(config, f"graph={graph}", f"output={run}", overwrite=True)
        minutes = (time.perf_counter() - started) / 60
        scores = [result["val"], result["test"], dist_gnn.evaluate(run, nodes=nodes, edges=edges)["score"]]
        val, test, new = (f"{100 * score:.1f}" for score in scores)
        row(name, val, test, result["scored"]["test"], new, len(result["epochs"]), f"{minutes:.1f}")
