"""Two machines against one: throughput, the data path's cost, the cache, disk and memory."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from unittest import mock

import psutil
import torch
from network import LocalCluster, isolate, machines
from prediction import post, requests, serving, trained
from workload import (
    SETTINGS,
    WORK,
    calling,
    heading,
    large_tables,
    measured,
    private_bytes,
    row,
    run_sections,
    stored,
    tables,
)

import dist_gnn
from dist_gnn.config import build_config
from dist_gnn.files.scratch import Scratch
from dist_gnn.kernels.backend import import_dgl
from dist_gnn.kernels.sampling.neighbours import Draw
from dist_gnn.loader.hosting import host_shard
from dist_gnn.loader.remote.cache import SamplingLoad, visit_rates
from dist_gnn.loader.worker import Worker
from dist_gnn.runtime import runner
from dist_gnn.runtime.ray_internals import forget_token
from dist_gnn.training.planning.plan import make_plan
from dist_gnn.training.setup import set_up

ROUNDS = int(os.environ.get("ROUNDS", 5))
FANOUTS = {"15/10/5": {}, "15/10/-1": {"sampling.exact_outer": True}}
PRODUCTS = """
import sys, time, torch
from dist_gnn.kernels.hardware import keep_freed_memory
from dist_gnn.kernels.linear import linear
torch.set_num_threads(1)
keep_freed_memory()
x, w, count = torch.randn(20_000, 200), torch.randn(256, 200), 0
time.sleep(max(0, float(sys.argv[1]) - time.time()))
while time.time() < float(sys.argv[1]) + 8:
    linear(x, w).T @ x
    count += 1
print(count / (time.time() - float(sys.argv[1])))
"""


def config_for(graph, *layers):
    config = SETTINGS | {"graph": str(graph), "output": str(WORK / "run"), "cluster.workers": 2}
    for layer in layers:
        config |= layer
    return config


def epochs(network, contenders, count, checkout=None):
    words = (
        sys.executable,
        Path(checkout or Path(__file__).parents[1], "benchmarks/epochs.py"),
        json.dumps(contenders),
        count,
    )
    return json.loads(measured(*words, env=network.environment)[2])


def products(cores):
    """Matrix products a second, by one process on each of so many cores."""
    words = [sys.executable, "-c", PRODUCTS, str(time.time() + 6)]
    started = [
        subprocess.Popen(["taskset", "-c", str(core), *words], stdout=subprocess.PIPE)
        for core in sorted(os.sched_getaffinity(0))[:cores]
    ]
    return sum(float(process.communicate()[0]) for process in started)


def throughput():
    """The layouts take epochs in turn. A ratio is the median of those of each round."""
    graph = stored(tables())
    contenders = {
        f"{fanouts} | {layout}": (config_for(graph, settings), layout)
        for fanouts, settings in FANOUTS.items()
        for layout in ("one core", "two machines", "one shard", "slow link")
    }
    with machines(2) as network, network.slow_link("1gbit", 0.002):
        found = epochs(network, contenders, ROUNDS)

    def speed(name, over):
        others = found[f"{name.split(' | ')[0]} | {over}"]
        ratios = [other["seconds"] / own["seconds"] for own, other in zip(found[name], others, strict=True)]
        return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"

    heading("fanouts", "layout", "seconds an epoch", "over one core", "over one shard", "remote MB an epoch")
    for name, each in found.items():
        seconds = statistics.median(epoch["seconds"] for epoch in each)
        remote = each[0]["remote_bytes"] / 1e6
        row(name, f"{seconds:.1f}", speed(name, "one core"), speed(name, "one shard"), f"{remote:.0f}")
    gain = statistics.median(products(2) / products(1) for _ in range(3))
    print(f"\nIn plain products, two cores give {gain:.2f}× one.")


def data_path():
    """CPU time of all processes, with a model that does nothing. `BASELINE` may name another checkout."""
    cpu, remote = {}, {}
    graph = stored(tables(), checkout=os.environ.get("BASELINE"))
    divided = {"15/10/5, edges divided": {"cluster.replicate_edges": False}}
    narrow = {f"{name}, 8 bits": each | {"model.feature_bits": 8} for name, each in FANOUTS.items()}
    turns = [({}, FANOUTS | divided), ({}, narrow)]  # a job's shard servers serve one table of features
    if baseline := os.environ.get("BASELINE"):
        turns.insert(0, ({"PYTHONPATH": baseline}, {"the baseline, 15/10/5": {}}))
    for variables, settings in turns:
        with mock.patch.dict(os.environ, variables), chdir(WORK), machines(2) as network:
            contenders = {name: (config_for(graph, each), "idle") for name, each in settings.items()}
            for name, found in epochs(network, contenders, ROUNDS, variables.get("PYTHONPATH")).items():
                cpu[name] = statistics.median(epoch["cpu"] for epoch in found)
                remote[name] = found[0]["remote_bytes"]
    heading("", "CPU ms a batch", "over the first row", "remote MB an epoch")
    for name, taken in cpu.items():
        row(
            name,
            f"{1000 * taken:.0f}",
            f"{taken / next(iter(cpu.values())):.2f}",
            f"{remote[name] / 1e6:.0f}",
        )


def _bytes_read(plan, is_restart, worker):
    """By each worker while it sets up, as Linux counts them. Sockets and mapped files do not count."""
    for module in ("dist_gnn.kernels.compiled", "scipy.optimize", "torch._dynamo", "pandas"):
        import_module(module)
    import_dgl()
    before = psutil.Process().io_counters().read_chars
    with set_up(plan, worker, is_restart=is_restart):
        return worker.group.gather(psutil.Process().io_counters().read_chars - before)


def loss():
    """One of three machines is killed, and the two others set up as a restarted run does."""
    graph = stored(tables())
    share = sum(file.stat().st_size for file in graph.glob("*/part-*/*")) / 3
    heading("edges", "MB read by all three at first", "MB read after the loss", "over a third of the graph")
    for replicates in (True, False):
        with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
            cluster, read = LocalCluster(Path(folder)), []
            try:
                for node in range(3):
                    cluster.start_node(node)
                for workers in (3, 2):
                    settings = {"cluster.workers": workers, "cluster.replicate_edges": replicates}
                    config = build_config(config_for(graph, settings))
                    with mock.patch.dict(os.environ, cluster.environment()), runner(config.cluster) as run:
                        read.append(
                            sum(run(partial(_bytes_read, make_plan(config, True), workers == 2), None))
                        )
                    cluster.kill_node(2)
                    time.sleep(20 * (workers == 3))  # until Ray has noticed
            finally:
                cluster.stop()
                forget_token()
        edges = "replicated" if replicates else "divided"
        row(edges, f"{read[0] / 1e6:.0f}", f"{read[1] / 1e6:.0f}", f"{read[1] / share:.2f}×")


def accesses(graph, seeds, steps):
    """How many of so many batches of one machine read each node's features."""
    counts = torch.zeros(graph.size)
    for _ in range(steps):
        nodes = seeds[torch.randperm(len(seeds))[:512]]
        for fanout in SETTINGS["sampling.fanouts"]:
            nodes = torch.cat(
                [nodes, graph.neighbours(nodes, Draw(fanout, int(torch.randint(2**31, ())))).sources]
            ).unique()
        counts[nodes] += 1
    return counts


def cache():
    """The best static cache is found by counting 600 batches; both are judged on 100 others."""
    plan = make_plan(build_config(SETTINGS, {"graph": stored(tables()), "output": WORK / "unused"}), False)
    torch.manual_seed(0)
    with host_shard(plan.shard_spec, Worker(Scratch(), torch.device("cpu"))) as hosted:
        graph, half = hosted.graph(hosted.shard_spec.view), hosted.shard.graph_size // 2
        spread = torch.randperm(half)[:10_000]
        bunched = (500 * torch.randperm(half // 500)[:20, None] + torch.arange(500)).view(-1)
        heading("training nodes", "rows cut", "by the best static cache", "share of its saving")
        for name, seeds in {"spread": spread.int(), "bunched": bunched.int()}.items():
            load = SamplingLoad(seeds, 512 / len(seeds), SETTINGS["sampling.fanouts"])
            nodes, rates = visit_rates(graph, load, half, graph.size)
            expected = torch.zeros(graph.size).index_add_(0, nodes, rates)
            counted, real = accesses(graph, seeds, 600), accesses(graph, seeds, 100)[half:]
            ours, best = (
                real[rates[half:].topk(half // 5).indices].sum() / real.sum() for rates in (expected, counted)
            )
            row(name, f"{1 / (1 - ours):.2f}×", f"{1 / (1 - best):.2f}×", f"{ours / best:.1%}")


def shards():
    """A new node over HTTP, from one replica and from two shards. Both pass Ray Serve's proxy."""
    run = trained(tables(), 2)
    asked = requests(tables(), 600)
    predictor = dist_gnn.load(run)
    expected = [predictor.predict(**each).scores[0] for each in asked]
    folders = [WORK / f"machine-{node}" for node in range(2)]
    heading("", "MB on the fuller disk", "median ms", "largest difference from `predict`")
    for flag in ("--workers=1", "--shards=2") * 2:
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
        with machines(2) as network, serving(run, flag, env=network.environment) as (_, connect):
            with connect() as connection:
                while post(connection, json.dumps(asked[0]))[0] != 200:
                    time.sleep(0.5)
                seconds, gap = [], 0
                for body, scores in zip(map(json.dumps, asked), expected, strict=True):
                    started = time.perf_counter()
                    answer = post(connection, body)[1]
                    seconds.append(time.perf_counter() - started)
                    gap = max(gap, abs(json.loads(answer)["predictions"][0]["scores"] - scores).max())
            disk = max(sum(file.stat().st_size for file in folder.rglob("*")) for folder in folders)
        row(flag, f"{disk / 1e6:.0f}", f"{1000 * statistics.median(seconds[100:]):.1f}", f"{gap:.0e}")


def footprint():
    graph, peak = stored(large_tables()[1]), 0
    heading("machines", "GB on each disk", "over a lone machine's", "a worker's peak private GB")
    for count in (1, 2):
        folders = [WORK / f"machine-{node}" for node in range(count)]
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
        with machines(count) as network:
            driver = subprocess.Popen(
                calling("train", config_for(graph, {"train.epochs": 1}), overwrite=True),
                env=network.environment,
                stdout=subprocess.DEVNULL,
            )
            while driver.poll() is None:
                for process in network.titled("RayTrainWorker"):
                    with suppress(OSError, psutil.Error):
                        peak = max(peak, private_bytes(process))
                time.sleep(0.2)
            assert driver.returncode == 0
        disk = max(sum(file.stat().st_size for file in folder.rglob("*")) for folder in folders)
        if count == 1:
            lone = disk
        row(count, f"{disk / 1e9:.2f}", f"{disk / lone:.2f}", f"{peak / 1e9:.2f}")
        peak = 0
    for folder in folders:
        shutil.rmtree(folder)


if __name__ == "__main__":
    isolate()
    run_sections(throughput, data_path, loss, cache, shards, footprint)
