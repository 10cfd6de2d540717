"""`train` and `tune` with no config, against boosted trees and tuned GNNs."""

import os
import statistics
import time
from pathlib import Path

import bank
import columns as column_sets
import numpy as np
from example_configs import graph_of
from workload import WORK, datasets, heading, row, run_sections

import dist_gnn

MINUTES = float(os.environ.get("MINUTES", 30))
QUESTIONS = {  # the labels, and their type
    "journey/household-lapses.parquet": "household",
    "journey/household-spend.parquet": "household",
    "baseball/player-retires.parquet": "player",
    "baseball/player-home-runs.parquet": "player",
    "f1/driver-dnf.csv": "driver",
    "bank/labels.parquet": "account",
}
VECTORS = ["cora", "citeseer", "amazon-photo", "facebook", "facebook-bare", "chameleon", "minesweeper"]
VECTORS += ["twitch-engb", "acm", "imdb", "wordnet"]


def picked(names):
    """Those of the names that hold a word of `SETS`, if it is set."""
    return [name for name in names if any(word in name for word in os.environ.get("SETS", "").split(","))]


def stored(name, **arguments):
    graph = WORK / f"unaided-{name}"
    if not (graph / "manifest.json").exists():
        dist_gnn.partition(out=graph, **arguments)
    return graph


def trained(name, graph, **question):
    """The last run, and the cells of three seeds: the validation and test scores, and the most seconds."""
    run, results, seconds = WORK / f"unaided-run-{name}", [], []
    for seed in range(3):
        started = time.perf_counter()
        results.append(
            dist_gnn.train({"graph": graph, "output": run, "seed": seed} | question, overwrite=True)
        )
        seconds.append(time.perf_counter() - started)
    val, test = ([100 * result[split] for result in results] for split in ("val", "test"))
    spread = f"{statistics.mean(test):.2f} ± {statistics.stdev(test):.2f}"
    return run, [f"{statistics.mean(val):.2f}", spread, round(max(seconds))]


def trees_baseline(run):
    return f"{100 * dist_gnn.evaluate(run, baselines=True)['baselines']['trees']:.2f}"


def columns():
    heading("set", "val", "test", "seconds", "reference trees", "the trees baseline")
    for name in picked(["houses", "delays", "teams", "players", "twitch"]):
        nodes, edges = (
            getattr(column_sets, name)() if hasattr(column_sets, name) else column_sets.published(name)
        )
        run, cells = trained(name, stored(name, nodes=nodes, edges=edges))
        row(name, *cells, f"{100 * column_sets.trees(nodes, edges)[1]:.2f}", trees_baseline(run))


def events():
    heading("question", "val", "test", "seconds", "the trees baseline")
    for labels in picked(QUESTIONS):
        name = labels.split("/")[0]
        folder = WORK if name == "bank" else datasets()
        if name == "bank":
            bank.write(folder / name)
        graph = stored(name, schema=folder / name / "graph.yaml", add_unknown=name == "journey")
        run, cells = trained(Path(labels).stem, graph, target=QUESTIONS[labels], labels=folder / labels)
        row(labels, *cells, trees_baseline(run))


def vectors():
    heading("set", "val", "test", "seconds")
    for name in picked(VECTORS):
        row(name, *trained(name, graph_of(name))[1])


def tuned(name, *fixed, **arguments):
    tables = {table: datasets() / f"{name}/{table}.parquet" for table in ("nodes", "edges")}
    run = WORK / f"tuned-{name}"
    words = [f"graph={stored(name, **tables, **arguments)}", f"output={run}", *fixed]
    started = time.perf_counter()
    result = dist_gnn.tune(*words, minutes=MINUTES, overwrite=True)
    minutes = (time.perf_counter() - started) / 60
    baselines = dist_gnn.evaluate(run, baselines=True)["baselines"]
    scores = [
        result["trials"][0]["val"],
        result["val"],
        result["test"],
        baselines["trees"],
        baselines["propagation"],
    ]
    heading("set", "val as given", "val", "test", "trees", "propagation", "trials", "minutes", "what helped")
    helped = "; ".join(each["change"] for each in result["helped"][1:])
    row(name, *(f"{100 * score:.1f}" for score in scores), len(result["trials"]), f"{minutes:.1f}", helped)


def wordnet():
    tuned("wordnet", text="words,gloss", edge_features="pointer", direction="both")


def photo():
    tuned("amazon-photo", "train.inductive=false")


def photo_splits():
    """How much of amazon-photo's score is its split: the default model, transductively, on other splits."""
    nodes, edges = column_sets.published("amazon-photo")
    heading("split", "val", "test")
    for seed in range(9):
        splits = np.random.default_rng(seed).permutation(nodes.split) if seed else nodes.split
        graph = stored(f"photo-{seed}", nodes=nodes.assign(split=splits), edges=edges)
        run = {"graph": graph, "output": WORK / "unaided-run-photo", "train.inductive": False}
        result = dist_gnn.train(run, overwrite=True)
        row(seed or "as given", *(f"{100 * result[split]:.1f}" for split in ("val", "test")))


def minesweeper():
    tuned("minesweeper", "train.inductive=false")


if __name__ == "__main__":
    run_sections(columns, events, vectors, wordnet, photo, photo_splits, minesweeper)
