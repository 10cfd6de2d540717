"""The shipped configs against boosted trees and tuned GNNs, with no setting chosen by hand."""

import os
import statistics
import time
from pathlib import Path

from workload import WORK, datasets, heading, row, run_sections

import dist_gnn

CONFIGS = Path(__file__).parents[1] / "configs"
MINUTES = float(os.environ.get("MINUTES", 30))
TASKS = [  # the labels, their type, the task, and the score of trees on columns that were made for it
    ("journey/household-lapses.parquet", "household", "node_classification", 82.7),
    ("journey/household-spend.parquet", "household", "node_regression", 53.4),
    ("baseball/player-retires.parquet", "player", "node_classification", 80.3),
    ("baseball/player-home-runs.parquet", "player", "node_regression", 65.8),
    ("f1/driver-dnf.csv", "driver", "node_classification", 83.3),
]


def stored(name, **arguments):
    graph = WORK / f"unaided-{name}"
    if not (graph / "manifest.json").exists():
        dist_gnn.partition(out=graph, **arguments)
    return graph


def events():
    heading("task", "temporal.yaml", "reference trees", "trees", "linear", "seconds")
    for labels, target, task, reference in TASKS:
        name, run = labels.split("/")[0], WORK / "unaided-events"
        graph = stored(name, schema=datasets() / name / "graph.yaml", add_unknown=name == "journey")
        words = [f"graph={graph}", f"target={target}", f"task={task}", f"labels={datasets() / labels}"]
        words += [f"output={run}", "cluster.workers=0"]
        scores, seconds = [], []
        for seed in range(3):
            started = time.perf_counter()
            scores.append(
                100
                * dist_gnn.train(CONFIGS / "temporal.yaml", *words, f"seed={seed}", overwrite=True)["test"]
            )
            seconds.append(time.perf_counter() - started)
        baselines = dist_gnn.evaluate(run, baselines=True)["baselines"]
        own = f"{statistics.mean(scores):.1f} ± {statistics.stdev(scores):.1f}"
        row(
            Path(labels).stem,
            own,
            reference,
            *(f"{100 * baselines[each]:.1f}" for each in ("trees", "linear")),
            round(max(seconds)),
        )


def tuned(name, *fixed, **arguments):
    tables = {table: datasets() / f"{name}/{table}.parquet" for table in ("nodes", "edges")}
    run = WORK / f"tuned-{name}"
    words = [f"graph={stored(name, **tables, **arguments)}", f"output={run}", *fixed]
    started = time.perf_counter()
    result = dist_gnn.tune(CONFIGS / "graphsage.yaml", *words, minutes=MINUTES, overwrite=True)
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


def minesweeper():
    tuned("minesweeper", "train.inductive=false")


if __name__ == "__main__":
    run_sections(events, wordnet, photo, minesweeper)
