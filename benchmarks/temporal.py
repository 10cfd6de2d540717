"""What time costs a sampler, and a step on journey. PYG_PYTHON names an environment with `pyg-lib`."""

import os
import statistics
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from step import TUNED, epoch_seconds, medians
from workload import SETTINGS, WORK, datasets, heading, measured, row, run_sections, stored, tables

import dist_gnn
from dist_gnn.config import AUTO_KEYS, DEFAULTS, build_config
from dist_gnn.files.scratch import Scratch
from dist_gnn.loader.worker import Worker
from dist_gnn.training.planning.plan import make_plan
from dist_gnn.training.setup import set_up

ROUNDS = 3
UNAIDED = {key: DEFAULTS[key] for key in AUTO_KEYS if key not in SETTINGS}  # so no windows and no bins


def with_times(source, name):
    """Random times on the edges, and a table of labels with random times."""
    graph = WORK / name
    random = np.random.default_rng(0)
    if not (graph / "manifest.json").exists():
        edges = pq.read_table(source / "edges.parquet")
        edges = edges.append_column("time", pa.array(random.uniform(0, 1000, len(edges))))
        dist_gnn.partition(source / "nodes.parquet", edges, graph, edge_time_column="time")
        labels = pq.read_table(source / "nodes.parquet", columns=["id", "label", "split"]).drop_null()
        times = pa.array(random.uniform(0, 1000, len(labels)))
        pq.write_table(labels.append_column("time", times), graph.with_suffix(".parquet"))
    return {"graph": graph, "labels": graph.with_suffix(".parquet")}


def batches(settings):
    """Of the first epoch: each one's seconds of sampling and fetching, and its edges."""
    plan = make_plan(build_config(UNAIDED, SETTINGS, settings, {"output": WORK / "unused"}), overwrite=False)
    with set_up(plan, Worker(Scratch(), torch.device("cpu"))) as parts:
        found = [step.batch for step in parts.feed.epoch(1, stop=12)[1]]
    return [(batch.sampling_seconds + batch.fetching_seconds, batch.edges) for batch in found[2:]]


def sampling():
    timed = with_times(tables(), "timed")
    contenders = {
        "without time": {"graph": stored(tables())},
        "with time": timed,
        "with time, `latest`": timed | {"sampling.method": "latest"},
    }
    found = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, settings in contenders.items():
            found[name] += batches(settings)
    costs = {
        name: statistics.median(1e9 * taken / edges for taken, edges in own) for name, own in found.items()
    }
    heading("the benchmark graph", "edges a batch", "ns an edge", "ratio")
    for name, cost in costs.items():
        edges = statistics.median(edges for _, edges in found[name])
        row(name, f"{edges:,.0f}", f"{cost:.0f}", f"{cost / costs['without time']:.2f}")


def hub():
    """All examples are leaves of a star. Each reaches the hub at its own time, and draws ten of its edges."""
    heading("a hub's edges", "ms a batch of 1,024")
    for size in (20_000, 1_000_000):
        graph = WORK / f"star-{size}"
        leaves = np.arange(1, size + 1)
        nodes = {"id": np.arange(size + 1), "x": np.ones(size + 1), "time": np.arange(size + 1)}
        nodes["label"] = pa.array(nodes["id"] % 2, mask=nodes["id"] % (size // 20_000) != 0)
        edges = pa.table({"src": leaves, "dst": 0 * leaves})
        dist_gnn.partition(pa.table(nodes), edges, graph, time_column="time", parts=1, overwrite=True)
        found = batches({"graph": graph, "model.layers": 2, "sampling.fanouts": 10})
        row(f"{size:,}", f"{1000 * statistics.median(taken for taken, _ in found):.1f}")


def journey():
    """A typed and timed step beside PyG's, for the same model."""
    folder, graph = datasets() / "journey", WORK / "journey"
    if not (graph / "manifest.json").exists():
        dist_gnn.partition(schema=folder / "graph.yaml", out=graph, add_unknown=True)
    labels = folder / "household-lapses.parquet"
    steps = pq.read_table(labels, filters=[("split", "=", "train")]).num_rows / 1024

    def ours(fanouts):
        settings = {"target": "household", "labels": labels, "sampling.fanouts": fanouts}
        return epoch_seconds(graph, UNAIDED | settings | {"model.layers": len(fanouts)}) / steps

    def pyg(fanouts):
        words = os.environ["PYG_PYTHON"], Path(__file__).with_name("pyg_temporal.py"), folder, *fanouts
        return float(measured(*words, env=os.environ | TUNED)[2])

    heading("fanouts, for each relation", "dist-gnn, ms", "PyG, ms", "speed")
    for fanouts in ([15, 10], [15, 10, 5]):
        seconds = medians({"ours": partial(ours, fanouts), "PyG": partial(pyg, fanouts)})
        times = (f"{1000 * taken:,.0f}" for taken in seconds.values())
        row("/".join(map(str, fanouts)), *times, f"{seconds['PyG'] / seconds['ours']:.2f}×")


if __name__ == "__main__":
    run_sections(sampling, hub, journey)
