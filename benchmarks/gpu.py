"""Epochs on one GPU. `RELEASE` names another checkout, which then takes the same epochs."""

import json
import os
import statistics
import sys
import time
from pathlib import Path

import pyarrow.parquet as pq
import torch
import yaml
from workload import SETTINGS, WORK, datasets, heading, measured, row, run_sections, running, stored, tables

import dist_gnn
from dist_gnn.config import build_config
from dist_gnn.files.scratch import Scratch
from dist_gnn.loader.worker import Worker, local_device
from dist_gnn.training.planning.plan import make_plan
from dist_gnn.training.setup import set_up

CONFIGS = Path(__file__).absolute().parents[1] / "configs"
EPOCHS = 3
NEXT_WEEK = "PREDICT LIST_DISTINCT(purchase.product_id, 0, 7, days) RANK TOP 10 FOR EACH household"


def parts_for(settings):
    plan = make_plan(build_config(settings, {"output": WORK / "unused"}), overwrite=False)
    return set_up(plan, Worker(Scratch(), local_device("auto")))


def take_epoch(parts, epoch, most_steps=None):
    """Returns its seconds and its steps."""
    started = time.perf_counter()
    steps = 0
    for step in parts.feed.epoch(epoch, stop=most_steps)[1]:
        parts.learner.step(step)
        steps += 1
    parts.learner.take_loss()  # waits for the GPU
    return time.perf_counter() - started, steps


def median_epoch(settings, most_steps):
    with parts_for(settings) as parts:
        epochs = [take_epoch(parts, epoch, most_steps) for epoch in range(1 + EPOCHS)][1:]
    return statistics.median(seconds for seconds, _ in epochs), epochs[0][1]


def compare(cases, most_steps=None):
    """Each checkout takes all cases in a process of its own."""
    checkouts = {"today": None} | ({"release": os.environ["RELEASE"]} if "RELEASE" in os.environ else {})
    words = (
        sys.executable,
        Path(__file__).absolute(),
        json.dumps([list(cases.values()), most_steps], default=str),
    )
    results = [json.loads(measured(*words, **running(checkout))[2]) for checkout in checkouts.values()]
    heading("", "steps", *(f"{name}, {unit}" for name in checkouts for unit in ("s", "ms a step")))
    for name, *epochs in zip(cases, *results, strict=True):
        cells = [(f"{seconds:.2f}", f"{1000 * seconds / steps:.1f}") for seconds, steps in epochs]
        row(name, epochs[0][1], *(cell for pair in cells for cell in pair))


def product_cases():
    """A graph of ogbn-products' size: 2.45M nodes, 76M edge rows and 197,000 training nodes."""
    base = SETTINGS | {"graph": stored(tables(2_450_000, 31, 100, 0.0804))}
    return {
        "GraphSAGE": base,
        "GraphSAGE, 15/10/-1": base | {"sampling.exact_outer": True},
        "GraphSAGE, bf16, 8 bits": base | {"train.precision": "bf16", "model.feature_bits": 8},
        "GraphSAGE, a quarter of the rows on the GPU": base | {"cluster.gpu_features": 0.25},
        "GCN": base | {"model.name": "gcn"},
        "ChebNet of order 1": base | {"model.name": "chebnet", "model.order": 1},
    }


def journey_cases():
    folder = datasets() / "journey"
    graph = WORK / "journey"
    if not (graph / "manifest.json").exists():
        dist_gnn.partition(schema=folder / "graph.yaml", out=graph, add_unknown=True)
    lapses = {"target": "household", "labels": folder / "household-lapses.parquet"}
    questions = {"relational": lapses, "temporal": lapses, "recommendation": {"query": NEXT_WEEK}}
    return {
        f"{name}.yaml": yaml.safe_load((CONFIGS / f"{name}.yaml").read_text()) | question | {"graph": graph}
        for name, question in questions.items()
    }


def typed_cases():
    """600,000 nodes, whose 12M edges are dealt out to two relations."""
    folder = tables(600_000, 20, 100, 0.1)
    graph = folder / "typed"
    if not (graph / "manifest.json").exists():
        edges = pq.read_table(folder / "edges.parquet")
        halves = {"first": edges[: len(edges) // 2], "second": edges[len(edges) // 2 :]}
        ends = {"src": {"src": "node"}, "dst": {"dst": "node"}}
        schema = {
            "nodes": {"node": {"table": folder / "nodes.parquet"}},
            "edges": {name: ends | {"table": half} for name, half in halves.items()},
        }
        dist_gnn.partition(schema=schema, out=graph)
    return {"two relations": SETTINGS | {"graph": graph, "model.layers": 2, "sampling.fanouts": [10, 5]}}


def products():
    compare(product_cases())


def types():
    compare(journey_cases() | typed_cases(), most_steps=30)


if __name__ == "__main__":
    if sys.argv[1:2] and sys.argv[1].startswith("["):
        cases, most_steps = json.loads(sys.argv[1])
        print(json.dumps([median_epoch(settings, most_steps) for settings in cases]))
    elif torch.cuda.is_available():
        run_sections(products, types)
    else:
        sys.exit("There is no GPU here.")
