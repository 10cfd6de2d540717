"""A dry run: real workers on real shards take a few steps, and keep nothing but the shards."""

import statistics
import time
from contextlib import ExitStack
from itertools import count
from typing import Any

import psutil
import torch

from dist_gnn.graph.worker import Worker, mount
from dist_gnn.kernels.allocator import keep_freed_memory
from dist_gnn.training.feed import Feed
from dist_gnn.training.learner import Learner
from dist_gnn.training.plan import Plan

_WARMING_STEPS, _TIMED_STEPS, _TIMED_SECONDS = 4, 12, 2


def estimate(plan: Plan, worker: Worker) -> dict[str, Any]:
    keep_freed_memory()
    with worker.group.together():
        plan.check_reachable()
    with mount(plan.spec, worker) as mounted, ExitStack() as stack, torch.random.fork_rng([]):
        learner = Learner(plan.card, mounted)
        feed = Feed(plan.card.config, learner.network, mounted, stack)
        learner.begin(plan.first_weights)
        timings: list[tuple[float, float]] = []
        for epoch in count(0):
            started = time.perf_counter()
            schedule, steps = feed.epoch(epoch, stop=_TIMED_STEPS if epoch else _WARMING_STEPS)
            taken = [(step.total, learner.step(step)) for step in steps]
            float(taken[-1][1])  # waits for a GPU
            seconds = time.perf_counter() - started
            timings += (
                [(seconds, seconds * schedule.total / sum(total for total, _ in taken))] if epoch else []
            )
            if any(worker.group.gather(sum(seconds for seconds, _ in timings) > _TIMED_SECONDS)):
                break
        memory = psutil.Process().memory_info()
        private = max(worker.group.gather(memory.rss - getattr(memory, "shared", 0)))
        shard = max(worker.group.gather(sum(array.nbytes for array in mounted.shard.arrays.values())))
    cached = plan.card.config.sampling.cache * (len(worker.teams) > 1)
    return {
        "workers": worker.group.size,
        "machines": len(worker.teams),
        "steps": schedule.steps,
        "train_seconds": statistics.median(whole for _, whole in timings),
        "disk_bytes": int(shard * (1 + min(cached, len(worker.teams) - 1))),
        "memory_bytes": private * max(worker.teams),
    } | ({"gpu_bytes": torch.cuda.max_memory_reserved(worker.device)} if worker.device.type == "cuda" else {})
