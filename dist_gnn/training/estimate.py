"""A dry run: real workers on real shards take a few steps, and keep nothing but the shards."""

import statistics
import time
from contextlib import ExitStack
from itertools import count
from typing import Any

import psutil
import torch

from dist_gnn.kernels.allocator import keep_freed_memory
from dist_gnn.training.feed import Feed
from dist_gnn.training.learner import Learner
from dist_gnn.training.plan import Plan
from dist_gnn.workers.hosting import host_shard
from dist_gnn.workers.worker import Worker

_WARMING_STEPS, _TIMED_STEPS, _TIMED_SECONDS = 4, 12, 2


def estimate(plan: Plan, worker: Worker) -> dict[str, Any]:
    keep_freed_memory()
    with worker.group.together():
        plan.check_reachable()
    with host_shard(plan.shard_spec, worker) as hosted, ExitStack() as stack, torch.random.fork_rng([]):
        learner = Learner(plan.model_spec, hosted)
        feed = Feed(plan.model_spec.config, learner.network, hosted, stack)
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
        shard = max(worker.group.gather(sum(array.nbytes for array in hosted.shard.arrays.values())))
    cached = plan.model_spec.config.sampling.cache * (len(worker.workers_per_machine) > 1)
    return {
        "workers": worker.group.size,
        "machines": len(worker.workers_per_machine),
        "steps": schedule.steps,
        "train_seconds": statistics.median(whole for _, whole in timings),
        "disk_bytes": int(shard * (1 + min(cached, len(worker.workers_per_machine) - 1))),
        "memory_bytes": private * max(worker.workers_per_machine),
    } | ({"gpu_bytes": torch.cuda.max_memory_reserved(worker.device)} if worker.device.type == "cuda" else {})
