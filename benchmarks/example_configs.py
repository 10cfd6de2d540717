"""The example configs as they are, on public graphs: the test scores of three seeds."""

import sys
from pathlib import Path

import pyarrow.parquet as pq
from workload import WORK, datasets, heading, row, stored

import dist_gnn

AUC = ["train.metric=roc_auc"]
RUNS = [  # the config, the set, further settings and the reference
    ("gcn", "cora", [], 78.8),
    ("graphsage", "cora", [], 76.7),
    ("gcn", "citeseer", [], 71.5),
    ("graphsage", "citeseer", [], 70.6),
    ("gcn", "minesweeper", AUC, 71.2),
    ("graphsage", "minesweeper", AUC, 89.2),
    ("gcn", "amazon-photo", [], 93.1),
    ("gcn", "facebook", [], 94.3),
    ("gcn", "twitch-engb", AUC, 64.3),
    ("gcn", "chameleon", ["task=node_regression"], 65.4),
    ("graphsage", "chameleon", ["task=node_regression"], 66.6),
    ("featureless", "facebook-bare", [], 92.3),
    ("featureless", "acm", [], 87.5),
]


def graph_of(name):
    graph = WORK / name
    if (graph / "manifest.json").exists():
        return graph
    if name == "facebook-bare":
        nodes = pq.read_table(datasets() / "facebook/nodes.parquet", columns=["id", "label", "split"])
        dist_gnn.partition(nodes, datasets() / "facebook/edges.parquet", graph)
    elif name == "wordnet":
        tables = (datasets() / f"wordnet/{table}.parquet" for table in ("nodes", "edges"))
        dist_gnn.partition(*tables, graph, text="words,gloss")
    elif (schema := datasets() / name / "graph.yaml").exists():
        dist_gnn.partition(schema=schema, out=graph)
    else:
        return stored(datasets() / name)
    return graph


def score(config, name, settings, seed):
    run = WORK / f"example-{config}-{name}"
    words = [f"graph={graph_of(name)}", f"output={run}", f"seed={seed}", "cluster.workers=0"]
    words += settings
    result = dist_gnn.train(Path(__file__).parents[1] / f"configs/{config}.yaml", *words, overwrite=True)
    if name == "twitch-engb":
        result["test"] = dist_gnn.evaluate(run, graph=graph_of("twitch-ptbr"), split="all")["score"]
    return f"{100 * result['test']:.1f}"


if __name__ == "__main__":
    heading("config", "set", "seeds 0, 1, 2", "reference")
    for config, name, settings, reference in RUNS:
        if name in sys.argv[1:] or not sys.argv[1:]:
            row(config, name, ", ".join(score(config, name, settings, seed) for seed in range(3)), reference)
