"""Two machines against one: throughput, traffic, the cache, disk and memory."""

import json
import shutil
import statistics
import subprocess
import time
from contextlib import suppress

import psutil
import torch
from network import isolate, machines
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

from dist_gnn.config import build_config
from dist_gnn.kernels.sample import Draw
from dist_gnn.store.scratch import Scratch
from dist_gnn.training.cache import SamplingLoad, visit_rates
from dist_gnn.training.plan import make_plan
from dist_gnn.workers.hosting import host_shard
from dist_gnn.workers.worker import Worker


def training(graph, settings):
    config = SETTINGS | {"graph": graph, "output": WORK / "run", "cluster.workers": 2, "train.epochs": 6}
    return calling("train", config | settings, overwrite=True)


def throughput():
    def epoch(network, settings):
        """Medians, after one epoch to warm up."""
        result = json.loads(measured(*training(stored(tables()), settings), env=network.environment)[2])
        return {
            name: statistics.median(e[name] for e in result["epochs"][1:]) for name in result["epochs"][0]
        }

    with machines(1) as network:
        found = {"two workers, one machine": epoch(network, {})}
    with machines(2) as network:
        found["two machines, no cache"] = epoch(network, {"sampling.cache": 0})
        found["two machines"] = epoch(network, {})
        network.limit("1gbit")
        found["two machines, 1 Gbit/s"] = epoch(network, {})
    with machines(0) as network:
        network.start(0)
        found["one worker, one core"] = epoch(network, {"cluster.workers": 1})
    heading("layout", "seconds an epoch", "throughput", "waiting", "remote MB")
    for name, entry in found.items():
        share = found["two workers, one machine"]["train_seconds"] / entry["train_seconds"]
        times = f"{entry['train_seconds']:.2f}", f"{share:.0%}", f"{entry['waiting_seconds']:.2f}"
        row(name, *times, f"{entry['remote_bytes'] / 1e6:.0f}")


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
        graph, half = hosted.graph(hosted.shard_spec.view), hosted.shard.graph_nodes // 2
        spread = torch.randperm(half)[:10_000]
        bunched = (500 * torch.randperm(half // 500)[:20, None] + torch.arange(500)).view(-1)
        heading("training nodes", "rows cut", "by the best static cache", "share of its saving")
        for name, seeds in {"spread": spread.int(), "bunched": bunched.int()}.items():
            expected = visit_rates(
                graph, SamplingLoad(seeds, 512 / len(seeds), SETTINGS["sampling.fanouts"]), half
            )
            counted, real = accesses(graph, seeds, 600), accesses(graph, seeds, 100)[half:]
            ours, best = (
                real[rates[half:].topk(half // 5).indices].sum() / real.sum() for rates in (expected, counted)
            )
            row(name, f"{1 / (1 - ours):.2f}×", f"{1 / (1 - best):.2f}×", f"{ours / best:.1%}")


def footprint():
    graph, peak = stored(large_tables()[1]), 0
    heading("machines", "GB on each disk", "over a lone machine's", "a worker's peak private GB")
    for count in (1, 2):
        folders = [WORK / f"machine-{node}" for node in range(count)]
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
        with machines(count) as network:
            driver = subprocess.Popen(
                training(graph, {"train.epochs": 1}), env=network.environment, stdout=subprocess.DEVNULL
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
    run_sections(throughput, cache, footprint)
