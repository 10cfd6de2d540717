"""Narrow rows: accuracy at 8 bits, and the room that categories and text take."""

import json
import shutil
import statistics
from pathlib import Path

import numpy as np
import pandas as pd
from example_configs import AUC, graph_of
from step import FASTEST
from workload import SETTINGS, WORK, calling, datasets, heading, measured, row, run_sections

import dist_gnn

CONFIGS = Path(__file__).absolute().parents[1] / "configs"
SETS = {"cora": [], "citeseer": [], "amazon-photo": [], "facebook": [], "minesweeper": AUC}
SETS |= {"twitch-engb": AUC, "chameleon": ["task=node_regression"]}


def size(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def accuracy():
    """`graphsage.yaml`, as means of three seeds."""
    variants = {"32 bits": [], "8 bits": ["model.feature_bits=8"]}

    def score(name, settings, seed):
        words = [f"graph={graph_of(name)}", f"output={WORK / 'narrow'}", f"seed={seed}", "cluster.workers=0"]
        return dist_gnn.train(CONFIGS / "graphsage.yaml", *words, *settings, overwrite=True)["test"]

    heading("set", *variants)
    for name, own in SETS.items():
        scores = (
            statistics.mean(score(name, own + each, seed) for seed in range(3)) for each in variants.values()
        )
        row(name, *(f"{100 * each:.1f}" for each in scores))


def fastest():
    """The benchmark model against the fastest row of `step.py`, for 10 epochs, as means of three seeds."""

    def scores(name, settings):
        config = SETTINGS | {"graph": graph_of(name), "output": WORK / "fastest", "train.epochs": 10}
        config |= {"sampling.eval_fanouts": None, "train.lr": 0.003} | settings
        runs = [dist_gnn.train(config | {"seed": seed}, overwrite=True) for seed in range(3)]
        return ", ".join(
            f"{100 * statistics.mean(run[split] for run in runs):.1f}" for split in ("val", "test")
        )

    heading("val, test", "15/10/5", "8 bits, LABOR, 10/5/-1")
    for name in ("amazon-photo", "facebook"):
        row(name, scores(name, {}), scores(name, FASTEST))


def _trained(graph, config, *settings):
    """The seconds, the peak resident bytes with mapped pages, the scratch folder's bytes and the result."""
    scratch = WORK / "narrow-scratch"
    shutil.rmtree(scratch, ignore_errors=True)
    words = [f"graph={graph}", f"output={WORK / 'narrow'}", f"cluster.scratch={scratch}", "cluster.workers=0"]
    seconds, peak, result = measured(
        *calling("train", CONFIGS / config, *words, *settings, overwrite=True), memory="VmRSS"
    )
    return seconds, peak, size(scratch), json.loads(result)


def text():
    graph = WORK / "wordnet-whole"
    tables = (datasets() / f"wordnet/{name}.parquet" for name in ("nodes", "edges"))
    dist_gnn.partition(*tables, graph, text="words,gloss", overwrite=True)
    heading("wordnet", "minutes", "peak GB, with mapped pages", "scratch GB", "test")
    for config in ("chebnet.yaml", "graphsage.yaml", "gcn.yaml"):
        seconds, peak, scratch, result = _trained(graph, config)
        row(
            config,
            f"{seconds / 60:.1f}",
            f"{peak / 1e9:.2f}",
            f"{scratch / 1e9:.2f}",
            f"{100 * result['test']:.1f}",
        )


def categories():
    """10,000 nodes with eight columns of 1,000 categories, and 100,000 edge rows."""
    random, count = np.random.default_rng(0), 10_000
    kinds = {f"c{n}": np.char.add("v", random.integers(1000, size=count).astype(str)) for n in range(8)}
    nodes = pd.DataFrame({"id": range(count), "label": random.integers(2, size=count)} | kinds)
    edges = pd.DataFrame(random.integers(count, size=(10 * count, 2)), columns=["src", "dst"])
    graph = WORK / "categories"
    dist_gnn.partition(nodes, edges, graph, categorical=list(kinds), overwrite=True)
    scratch = _trained(graph, "graphsage.yaml", "train.epochs=1")[2]
    heading("stored graph, MB", "scratch folder, MB", "ratio")
    row(f"{size(graph) / 1e6:.2f}", f"{scratch / 1e6:.2f}", f"{scratch / size(graph):.1f}")


if __name__ == "__main__":
    run_sections(accuracy, fastest, text, categories)
