"""Today's code against another checkout's, such as the last release: `RELEASE=../old python release.py`.

The two take turns. Each partitions and trains for itself, so each uses its own formats.
"""

import json
import os
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
from prediction import post, requests, serving
from step import ALLOCATOR, medians
from workload import SETTINGS, WORK, calling, heading, measured, row, run_sections, tables

CHECKOUTS = {"today": Path(__file__).parents[1], "release": Path(os.environ["RELEASE"]).absolute()}


def options(side):
    variables = {"PYTHONPATH": str(CHECKOUTS[side]), "DIST_GNN_SCRATCH": str(WORK / side / "scratch")}
    return {"cwd": WORK, "env": os.environ | variables}


def partition(side):
    given = tables() / "nodes.parquet", tables() / "edges.parquet", WORK / side / "graph"
    return measured(*calling("partition", *given, overwrite=True), **options(side))[0]


def train(side, name, settings):
    """The seconds of the last epoch."""
    if not (WORK / side / "graph").exists():
        partition(side)
    config = SETTINGS | {"graph": WORK / side / "graph", "output": WORK / side / name} | settings
    own = options(side)
    result = measured(*calling("train", config, overwrite=True), **own | {"env": own["env"] | ALLOCATOR})[2]
    return json.loads(result)["epochs"][-1]["train_seconds"]


def run_of(side):
    if not (WORK / side / "run").exists():
        train(side, "run", {"model.layers": 2, "sampling.fanouts": 3, "train.epochs": 1})
    return WORK / side / "run"


def compare(name, seconds):
    row(name, *(f"{seconds[side]:.2f}" for side in CHECKOUTS), f"{seconds['today'] / seconds['release']:.2f}")


def commands():
    heading("seconds", *CHECKOUTS, "ratio")
    for name, run in {
        "partition": partition,
        "an epoch": lambda side: train(side, "steps", {"train.epochs": 2}),
        "predict every node": lambda side: measured(
            *calling("predict", run_of(side), WORK / "all.parquet"), **options(side)
        )[0],
    }.items():
        compare(name, medians({side: partial(run, side) for side in CHECKOUTS}))


def http():
    """The median of 900 new nodes, each with 19 edges, after 100 others. The servers take turns."""
    heading("ms", *CHECKOUTS, "ratio")
    bodies = list(map(json.dumps, requests(tables(), 1000)))
    for fanouts in (-1, 10):
        seconds = {side: [] for side in CHECKOUTS}
        with ExitStack() as stack:
            servers = {
                side: stack.enter_context(serving(run_of(side), f"--fanouts={fanouts}", **options(side)))
                for side in CHECKOUTS
            }
            connections = {side: stack.enter_context(connect()) for side, (_, connect) in servers.items()}
            for start in range(0, len(bodies), 50):
                for side, connection in connections.items():
                    for body in bodies[start : start + 50]:
                        started = time.perf_counter()
                        status, _ = post(connection, body)
                        seconds[side].append(time.perf_counter() - started)
                        if status != 200:
                            sys.exit(f"{side} answered {status}")
        compare(
            f"a new node, --fanouts {fanouts}",
            {side: 1000 * np.median(own[100:]) for side, own in seconds.items()},
        )


if __name__ == "__main__":
    run_sections(commands, http)
