"""Times a few epochs on the cluster, for `machines.py`. It takes a JSON list of configs, and prints one line.

Real workers take real steps, and nothing is validated or saved. With `idle`, the model does nothing.
"""

import json
import statistics
import sys
import time
from contextlib import suppress
from functools import partial
from itertools import pairwise

import psutil

from dist_gnn.config import build_config
from dist_gnn.events import Advanced, announce
from dist_gnn.runtime import runner
from dist_gnn.training.plan import make_plan
from dist_gnn.training.setup import set_up


def job(plans, idle, worker):
    def mark(*what):
        worker.group.barrier()
        if worker.group.rank == 0:
            worker.send((*what, time.perf_counter()))

    for number, plan in enumerate(plans):
        with set_up(plan, worker) as parts:
            for epoch in range(plan.model_spec.config.train.epochs):
                parts.hosted.machines.traffic.take()
                schedule, steps = parts.feed.epoch(epoch)
                for done, step in enumerate(steps):
                    worker.group.barrier() if idle else parts.learner.step(step)
                    announce(Advanced("epoch", done, schedule.steps))
                mark(number, schedule.steps, worker.group.total(parts.hosted.machines.traffic.take()))


def cpu_seconds(processes):
    found = {}
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found[process.pid] = sum(process.cpu_times()[:2])
    return found


def main(configs, idle):
    plans = [make_plan(build_config(config), overwrite=True) for config in configs]
    marks, everyone = [[] for _ in plans], []

    def receive(message):
        number, steps, remote_bytes, moment = message
        if not marks[number]:  # the benchmark's children are Ray's nodes, and this driver
            everyone[:] = psutil.Process().parent().children(recursive=True)
        marks[number].append((moment, cpu_seconds(everyone), steps, remote_bytes))

    with runner(plans[0].model_spec.config.cluster) as run:
        run(partial(job, plans, idle), receive)
    results = []
    for (began, before, steps, remote_bytes), *rest in marks:  # the first epoch warms up
        after = rest[-1][1]
        cpu = sum(after[pid] - before[pid] for pid in after if pid in before)
        moments = [began, *(mark[0] for mark in rest)]
        seconds = statistics.median(b - a for a, b in pairwise(moments))
        results.append({"seconds": seconds, "cpu": cpu / len(rest) / steps, "remote_bytes": remote_bytes})
    print(json.dumps(results))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2:] == ["idle"])
