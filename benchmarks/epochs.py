"""Contenders take epochs in turn, in one job on two machines. `machines.py` runs this as that job's driver.

Real workers take real steps, and nothing is validated or saved. It prints each contender's epochs, as JSON.
"""

import json
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

import psutil

from dist_gnn.config import build_config
from dist_gnn.events import Advanced, announce
from dist_gnn.files.scratch import Scratch
from dist_gnn.loader.worker import Worker
from dist_gnn.runtime import runner
from dist_gnn.training.planning.plan import make_plan
from dist_gnn.training.setup import set_up


def in_layout(worker, layout):
    """None for a worker that sits this one out."""
    both = Scratch(worker.scratch.root.resolve().parent / "scratch")
    if layout == "one core":
        return None if worker.machine else Worker(both, worker.device, worker.send)
    if layout == "one shard":
        return replace(worker, scratch=both, workers_per_machine=(2,), machine=0, local_rank=worker.machine)
    return worker


def route(worker, verb):
    """Through the link that `Machines.slow_link` has made."""
    own = worker.machine
    subprocess.run(
        f"ip route {verb} 10.77.0.{2 - own} dev slow{own} src 10.77.0.{own + 1}".split(), check=True
    )


def take_epoch(parts, epoch, is_idle):
    parts.hosted.machines.traffic.take()
    schedule, steps = parts.feed.epoch(epoch)
    for done, step in enumerate(steps):
        if is_idle:
            parts.hosted.worker.group.barrier()
        else:
            parts.learner.step(step)
        announce(Advanced("epoch", done, schedule.steps))
    return schedule.steps, parts.hosted.machines.traffic.take()


def job(contenders, epochs, worker):
    """A shard server serves the shard that was set up last, so contenders with divided edges come last."""

    def mark(*what):
        worker.group.barrier()
        if worker.group.rank == 0:
            worker.send((time.perf_counter(), *what))

    with ExitStack() as stack:
        parts = {}
        for name, (plan, layout) in contenders.items():
            if acting := in_layout(worker, layout):
                parts[name] = stack.enter_context(set_up(plan, acting))
        for epoch in range(epochs):
            for name, (_, layout) in contenders.items():
                if layout == "slow link":
                    route(worker, "add")
                mark(None, 0, 0)
                steps, fetched = take_epoch(parts[name], epoch, layout == "idle") if name in parts else (0, 0)
                mark(name, max(worker.group.gather(steps)), worker.group.total(fetched))
                if layout == "slow link":
                    route(worker, "delete")


def cpu_seconds(processes):
    found = {}
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found[process.pid] = sum(process.cpu_times()[:2])
    return found


def main(given, epochs):
    contenders = {
        name: (make_plan(build_config(config), True), layout) for name, (config, layout) in given.items()
    }
    everyone, marks, results = [], [], defaultdict(list)

    def receive(message):
        moment, name, steps, fetched = message
        if not marks:  # the benchmark's children are Ray's nodes, and this driver
            everyone.extend(psutil.Process().parent().children(recursive=True))
        marks.append((moment, cpu_seconds(everyone)))
        if name:
            (began, before), (_, after) = marks[-2:]
            cpu = sum(after[pid] - before[pid] for pid in after)
            results[name].append({"seconds": moment - began, "cpu": cpu / steps, "remote_bytes": fetched})

    with runner(next(iter(contenders.values()))[0].model_spec.config.cluster) as run:
        run(partial(job, contenders, 1 + epochs), receive)
    print(json.dumps({name: found[1:] for name, found in results.items()}))  # the first warms up


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), int(sys.argv[2]))
