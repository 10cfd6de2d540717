"""A training step, sampling included. Set GRAPHBOLT_PYTHON to an environment with DGL 2.3 for its row."""

import json
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import pairwise

import torch
from workload import (
    PEERS,
    SETTINGS,
    WORK,
    arrays,
    calling,
    heading,
    large_tables,
    measured,
    row,
    run_sections,
    stored,
    tables,
)

from dist_gnn.config import build_config
from dist_gnn.files import Location
from dist_gnn.files.scratch import Scratch
from dist_gnn.kernels.hardware import keep_freed_memory, limit_threads
from dist_gnn.kernels.product import product
from dist_gnn.loader.worker import Worker
from dist_gnn.runtime.workers.supervisor import ALLOCATOR
from dist_gnn.store.reader import StoredGraph
from dist_gnn.training.planning.plan import make_plan
from dist_gnn.training.setup import set_up

ROUNDS = 3
TUNED = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**34), "MALLOC_ARENA_MAX": "1"}
CHEBNET = {"model.name": "chebnet", "model.order": 1}  # three hops, as the others take
TWO_CHEBNET = {"model.name": "chebnet", "model.layers": 2, "sampling.fanouts": [15, 10, 5, 5]}
NARROW = {"model.feature_bits": 8}
LABOR = {"sampling.method": "labor"}
OUTER = {"sampling.exact_outer": True}
FASTEST = NARROW | LABOR | OUTER | {"sampling.fanouts": [10, 5, 5]}


def epoch_seconds(graph, settings):
    """Of the last epoch; the first warms up. In one process, with the variables that Ray workers get."""
    config = {"graph": graph, "output": WORK / "run", "train.epochs": 2} | SETTINGS | settings
    result = measured(*calling("train", config, overwrite=True), env=os.environ | ALLOCATOR)[2]
    return json.loads(result)["epochs"][-1]["train_seconds"]


def ours(graph, settings):
    """Per 1,024 seeds: an epoch's last step is smaller."""
    return epoch_seconds(graph, settings) * 1024 / StoredGraph(Location(graph)).manifest.latest.training_nodes


def peer(python, name, graph, environment):
    return float(measured(python, PEERS, name, arrays(graph), env=os.environ | environment)[2])


@contextmanager
def batches(graph):
    plan = make_plan(build_config(SETTINGS, {"graph": graph, "output": WORK / "unused"}), False)
    with set_up(plan, Worker(Scratch(), torch.device("cpu"))) as parts:
        yield [step.batch for step in parts.feed.epoch(1, stop=5)[1]]


def products(graph, dtype, transposed=False):
    """GraphSAGE's products for a real batch, forward and backward, each by its quickest route.

    With `transposed`, the inputs' transposes come free, so oneDNN may compute the weights' gradients too.
    """
    with batches(graph) as (batch, *_):
        sizes = [block.size for block in batch.blocks]
    keep_freed_memory()
    total, onednn = 0, product if dtype == torch.float32 else torch.nn.functional.linear
    for size, (before, after) in zip(sizes, pairwise([100, 256, 256, 47]), strict=True):
        x, w, g = (
            torch.randn(shape, dtype=dtype)
            for shape in [(size, 2 * before), (after, 2 * before), (size, after)]
        )
        routes = [
            [partial(onednn, x, w), partial(torch.mm, x, w.T)],
            [partial(torch.mm, x.T, g), partial(torch.mm, g.T, x)],
        ]
        routes += [[partial(onednn, g, w.T.contiguous()), partial(torch.mm, g, w)]] * (before != 100)
        routes[1] += [partial(onednn, x.T.contiguous(), g.T)] * transposed
        total += sum(
            min(statistics.median(timed(route) for _ in range(7)) for route in pair) for pair in routes
        )
    return total


def timed(call):
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def medians(contenders):
    """They take turns, so that a noisy minute falls on all."""
    rounds = [{name: run() for name, run in contenders.items()} for _ in range(ROUNDS)]
    print(
        *(f"{name}: {[round(found[name], 3) for found in rounds]}" for name in contenders),
        file=sys.stderr,
        sep="\n",
    )
    return {name: statistics.median(found[name] for found in rounds) for name in contenders}


def peers():
    graph = stored(tables())
    contenders = {
        "GraphSAGE": partial(ours, graph, {}),
        "GraphSAGE, 8 bits, LABOR, 15/10/-1": partial(ours, graph, NARROW | LABOR | OUTER),
        "GraphSAGE, 8 bits, LABOR, 10/5/-1": partial(ours, graph, FASTEST),
        "GCN": partial(ours, graph, {"model.name": "gcn"}),
        "ChebNet": partial(ours, graph, CHEBNET),
        "GraphSAGE's products alone": partial(products, graph, torch.float32),
        "the same with free transposes": partial(products, graph, torch.float32, True),
        "DGL NeighborSampler": partial(peer, sys.executable, "neighbor_sampler", graph, {}),
    }
    if python := os.environ.get("GRAPHBOLT_PYTHON"):
        contenders["DGL GraphBolt, tuned"] = partial(peer, python, "graphbolt", graph, TUNED)
    if torch.cpu._is_avx512_bf16_supported():
        contenders["GraphSAGE, bf16"] = partial(ours, graph, {"train.precision": "bf16"})
        contenders["GraphSAGE, bf16, 15/10/-1"] = partial(ours, graph, {"train.precision": "bf16"} | OUTER)
        contenders["its products alone, bf16"] = partial(products, graph, torch.bfloat16)
    seconds = medians(contenders)
    others = [name for name in seconds if name.startswith("DGL")]
    heading("fanouts 15/10/5, unless named", "ms a step", *(f"speed over {name}" for name in others))
    for name, taken in seconds.items():
        row(name, f"{1000 * taken:.0f}", *(f"{seconds[other] / taken:.2f}×" for other in others))


def threads():
    """Sampling alone, of 60 batches, as the lanes of a worker take them."""
    keep_freed_memory()
    plan = make_plan(build_config(SETTINGS, {"graph": stored(tables()), "output": WORK / "unused"}), False)
    with set_up(plan, Worker(Scratch(), torch.device("cpu"))) as parts:
        sampler = parts.feed.training.sampler(parts.hosted.graph(plan.shard_spec.view))
        seeds = torch.randperm(sampler.graph.size).int().split(1024)

        def sampling(count):
            with ThreadPoolExecutor(count, initializer=limit_threads) as pool:
                return (
                    timed(lambda: list(pool.map(lambda n: sampler.sample(seeds[n], n).edges, range(60)))) / 60
                )

        seconds = medians({count: partial(sampling, count) for count in (1, 2)})
    heading("threads", "ms a batch", "speed")
    for count, taken in seconds.items():
        row(count, f"{1000 * taken:.1f}", f"{seconds[1] / taken:.2f}×")


def chebnet():
    """Two layers of order 2."""
    graph = stored(tables())
    seconds = medians(
        {
            "15/10/5/5": partial(ours, graph, TWO_CHEBNET),
            "15/10/-1/-1": partial(ours, graph, TWO_CHEBNET | OUTER),
        }
    )
    heading("fanouts", "ms a step", "speed")
    for name, taken in seconds.items():
        row(name, f"{1000 * taken:.0f}", f"{seconds['15/10/5/5'] / taken:.2f}×")


def growth():
    graphs = [stored(source) for source in large_tables()]
    seconds, first = medians({graph: partial(ours, graph, {}) for graph in graphs}), None
    heading("graph", "ms a step", "distinct nodes", "µs a node", "over the tenth")
    for graph in graphs:
        with batches(graph) as found:
            nodes = statistics.mean(
                len(torch.cat([b.blocks[0].indices, b.blocks[0].own_rows]).unique()) for b in found
            )
        first = first or seconds[graph] / nodes
        each = seconds[graph] / nodes
        row(
            graph.parent.name,
            f"{1000 * seconds[graph]:.0f}",
            f"{nodes:,.0f}",
            f"{1e6 * each:.2f}",
            f"{each / first:.2f}",
        )


if __name__ == "__main__":
    run_sections(peers, threads, chebnet, growth)
