"""A dry run: real workers on real shards take a few steps, and keep nothing but the shards."""

import statistics
import time
from itertools import count
from typing import Any

import psutil
import torch

from dist_gnn.files import Location
from dist_gnn.files.snapshot import check_probe
from dist_gnn.loader.remote.cache import cached_counts
from dist_gnn.loader.schedule import Schedule
from dist_gnn.loader.sources import FEATURES
from dist_gnn.loader.worker import Worker
from dist_gnn.training.planning.footprint import Footprint
from dist_gnn.training.planning.plan import Plan
from dist_gnn.training.setup import TrainingParts, set_up

_WARMING_STEPS = 4
_TIMED_STEPS = 12
_TIMED_SECONDS = 2


def _try_epoch(parts: TrainingParts, epoch: int, stop: int) -> tuple[Schedule, float]:
    """Take an epoch's first `stop` steps. Returns the whole epoch's schedule and estimated time."""
    started = time.perf_counter()
    schedule, steps = parts.feed.epoch(epoch, stop=stop)
    examples = 0
    for step in steps:
        parts.learner.step(step)
        examples += step.total
    parts.learner.take_loss()  # waits for a GPU
    return schedule, (time.perf_counter() - started) * schedule.total / max(1, examples)


def _footprint(parts: TrainingParts, examples: int, worker_bytes: int) -> Footprint:
    hosted, feed = parts.hosted, parts.feed
    tables = {FEATURES, feed.training.table, feed.scoring.table}
    return Footprint(
        nodes=len(hosted.shard.nodes),
        examples=examples,
        edge_bytes=sum(edges.size for edges in {hosted.shard.edges, hosted.shard.training_edges}),
        table_bytes=sum(map(hosted.local.size, tables)),
        row_bytes=hosted.local.row_bytes(feed.training.table),
        worker_bytes=worker_bytes,
    )


def _disk_bytes(parts: TrainingParts, footprint: Footprint) -> int:
    cached = cached_counts(parts.hosted, parts.feed.training.table, parts.network.task.config.sampling.cache)
    return footprint.edge_bytes + footprint.table_bytes + sum(cached) * footprint.row_bytes


def _tiers(parts: TrainingParts) -> dict[str, Any]:
    """Where this machine's steps find the edges, and how many bytes of rows they find in each tier."""
    hosted = parts.feed.hosted
    table = parts.feed.training.table
    placement = hosted.placement
    local = len(hosted.shard.nodes)
    remote, hot = cached_counts(hosted, table, parts.network.task.config.sampling.cache)
    rows = {"each_gpu": placement.replicated, "pooled_gpus": placement.pooled} if placement else {}
    rows["memory"] = max(0, (hot or local) + remote - sum(rows.values()))
    rows["disk"] = local + remote - sum(rows.values())
    rows["other_machines"] = hosted.shard.graph_size - local - remote
    return {
        "edges_on": "each_gpu" if placement and placement.edges else "host",
        "edge_bytes": hosted.shard.training_edges.size,
        "row_bytes": {tier: count * hosted.local.row_bytes(table) for tier, count in rows.items()},
    }


def estimate(plan: Plan, probe: Location, worker: Worker) -> tuple[dict[str, Any], Footprint]:
    """The time, disk and memory that the planned run takes on these workers. Every worker calls this."""
    group = worker.group
    with group.together():
        check_probe(probe)
    with set_up(plan, worker) as parts:
        _try_epoch(parts, 0, _WARMING_STEPS)
        started = time.perf_counter()
        timings = []
        for epoch in count(1):
            schedule, seconds = _try_epoch(parts, epoch, _TIMED_STEPS)
            timings.append(seconds)
            if group.any(time.perf_counter() - started > _TIMED_SECONDS):
                break
        memory = psutil.Process().memory_info()
        private = max(group.gather(memory.rss - getattr(memory, "shared", 0)))
        footprint = _footprint(parts, schedule.total, private)
        disk = max(group.gather(_disk_bytes(parts, footprint)))
        tiers = _tiers(parts)
    report = {
        "workers": group.size,
        "machines": worker.machines,
        "steps": schedule.steps,
        "train_seconds": statistics.median(timings),
        "disk_bytes": disk,
        "memory_bytes": private * max(worker.workers_per_machine),
        **tiers,
    }
    if worker.device.type == "cuda":
        report["gpu_bytes"] = torch.cuda.max_memory_reserved(worker.device)
    return report, footprint
