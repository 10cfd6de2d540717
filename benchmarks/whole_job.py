"""From the benchmark graph's Parquet tables to a file of predictions for every node, beside DGL."""

import json
import os
import shutil
import sys

import pandas as pd
from step import FASTEST, TUNED
from workload import PEERS, SETTINGS, WORK, calling, heading, measured, row, tables

from dist_gnn.runtime.workers.supervisor import ALLOCATOR

EPOCHS = 5
JOB = WORK / "whole-job"
OUT = JOB / "predictions.parquet"


def ours(settings):
    """Three commands, each in a fresh process. Nothing is kept from an earlier job."""
    shutil.rmtree(JOB, ignore_errors=True)
    config = {"graph": JOB / "graph", "output": JOB / "run", "train.epochs": EPOCHS} | SETTINGS | settings
    config["sampling.eval_fanouts"] = 5  # enough for validation to choose a good epoch
    commands = [
        calling("partition", tables() / "nodes.parquet", tables() / "edges.parquet", JOB / "graph"),
        calling("train", config),
        calling("predict", JOB / "run", out=OUT),
    ]
    environment = os.environ | ALLOCATOR | {"DIST_GNN_SCRATCH": str(JOB / "scratch")}
    stages = [measured(*command, env=environment)[0] for command in commands]
    return sum(stages), stages


def dgl(environment):
    JOB.mkdir(exist_ok=True)
    words = sys.executable, PEERS, "whole_job", tables(), EPOCHS, OUT
    seconds, _, stages = measured(*words, env=os.environ | environment)
    return seconds, json.loads(stages)


def test_accuracy():
    nodes = pd.read_parquet(tables() / "nodes.parquet", columns=["id", "label", "split"]).query(
        "split == 'test'"
    )
    joined = nodes.merge(pd.read_parquet(OUT, columns=["id", "label"]), on="id", validate="1:1")
    assert len(joined) == len(nodes)
    return (joined.label_x == joined.label_y).mean()


if __name__ == "__main__":
    jobs = {
        "DGL": lambda: dgl({}),
        "DGL, allocator tuned": lambda: dgl(TUNED),
        "dist-gnn": lambda: ours({}),
        "dist-gnn, 8 bits, LABOR, 10/5/-1": lambda: ours(FASTEST),
    }
    heading("job", "the graph, s", "training, s", "predicting, s", "in all, s", "test accuracy")
    for name, job in jobs.items():
        seconds, stages = job()
        row(name, *(f"{taken:.1f}" for taken in (*stages, seconds)), f"{100 * test_accuracy():.2f}")
