"""A training step, sampling included, against its peers. Contenders take turns; each reports its median."""

import argparse
import json
import os
import statistics
import sys
from functools import partial

from workload import PEERS, SETTINGS, WORK, arrays, calling, heading, measured, row, stored, tables

TUNED = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34), "MALLOC_ARENA_MAX": "1"}


def epochs(graph, settings):
    """All but the first, which warms up."""
    config = {"graph": graph, "output": WORK / "run", "train.epochs": 2} | SETTINGS | settings
    return json.loads(measured(*calling("train", config, overwrite=True))[2])["epochs"][1:]


def ours(graph, settings):
    """Per 1,024 seeds: an epoch's last step is smaller."""
    examples = sum(
        part["training_nodes"] for part in json.loads((graph / "manifest.json").read_text())["parts"]
    )
    return statistics.mean(epoch["train_seconds"] for epoch in epochs(graph, settings)) * 1024 / examples


def peer(python, name, graph, environment):
    return float(measured(python, PEERS, name, arrays(graph), env=os.environ | environment)[2])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphbolt", metavar="PYTHON", help="the Python of an environment with DGL 2.3")
    parser.add_argument("--rounds", type=int, default=3)
    arguments, graph = parser.parse_args(), stored(tables())
    contenders = {
        "GraphSAGE": partial(ours, graph, {}),
        "DGL NeighborSampler": partial(peer, sys.executable, "neighbor_sampler", graph, {}),
    }
    if arguments.graphbolt:
        contenders["DGL GraphBolt, tuned"] = partial(peer, arguments.graphbolt, "graphbolt", graph, TUNED)
    rounds = [{name: run() for name, run in contenders.items()} for _ in range(arguments.rounds)]
    seconds = {name: statistics.median(found[name] for found in rounds) for name in contenders}
    heading("", "ms a step", "over our GraphSAGE")
    for name, taken in seconds.items():
        row(name, f"{1000 * taken:.0f}", f"{taken / seconds['GraphSAGE']:.2f}")


if __name__ == "__main__":
    main()
