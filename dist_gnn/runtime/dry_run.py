"""Where a dry run takes its steps: on the run's own workers, or here for a cluster that does not exist."""

import logging
import math
import os
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from dist_gnn import runtime
from dist_gnn.config import ClusterConfig, Config
from dist_gnn.files.snapshot import probing
from dist_gnn.run.folder import RunFolder
from dist_gnn.runtime.training import planned
from dist_gnn.training.estimate import estimate
from dist_gnn.training.planning.footprint import Footprint
from dist_gnn.training.planning.plan import Plan

log = logging.getLogger("dist_gnn")

_MOST_STARTED = 4  # more workers might fit this machine's cores, but not its memory
_FIGURES = ("steps", "step_seconds", "train_seconds", "disk_bytes", "memory_bytes", "gpu_bytes")
_FIGURES_OF_TIERS = ("edges_on", "edge_bytes", "row_bytes")


def _starts_here(cluster: ClusterConfig) -> bool:
    """Whether a dry run should start these workers on this machine."""
    most = cluster.worker_range[1]
    if cluster.gpus != 0 and torch.cuda.device_count() >= most:
        return True
    has_cores = cluster.cpus in ("auto", 1) or most * int(cluster.cpus) <= (os.cpu_count() or 1)
    return cluster.gpus != 1 and most <= _MOST_STARTED and has_cores


def _measured(plan: Plan) -> tuple[dict[str, Any], Footprint]:
    output = plan.output.location
    RunFolder(output).check_store()
    with runtime.runner(plan.model_spec.config.cluster) as start, probing(output) as probe:
        return start(partial(estimate, plan, probe), print)


def _labelled(report: dict[str, Any], estimated: list[str]) -> dict[str, Any]:
    measured = [name for name in (*_FIGURES, *_FIGURES_OF_TIERS) if name in report and name not in estimated]
    return report | {"measured": measured} | ({"estimated": estimated} if estimated else {})


def _without_cluster(config: Config, overwrite: bool) -> dict[str, Any]:
    """This process stands in for one of the workers, and takes that worker's share of each batch."""
    cluster = config.cluster
    workers = cluster.worker_range[0]  # of an elastic run's sizes, the least gives a machine the most
    here: dict[str, Any] = {"cluster.workers": 0}
    if cluster.gpus == 1:
        here["cluster.gpus"] = "auto"
    if cluster.cpus != "auto":
        here["cluster.cpus"] = min(cluster.cpus, os.cpu_count() or 1)
    log.info("There is no cluster, so this process stands in for one of %d workers.", workers)
    plan = planned(config.changed(here), overwrite)
    config = plan.model_spec.config
    share = math.ceil(config.train.batch_size / workers)
    found, footprint = _measured(
        replace(plan, model_spec=plan.model_spec.changed({"train.batch_size": share}))
    )
    if cluster.gpus == 1 and "gpu_bytes" not in found:
        log.warning("This machine has no GPU, so the times are a CPU's, and GPU memory is not estimated.")
    steps = max(1, math.ceil(footprint.examples / config.train.batch_size))
    step_seconds = found["train_seconds"] / found["steps"]
    report = {
        "workers": workers,
        "machines": workers,
        "steps": steps,
        "step_seconds": step_seconds,
        "train_seconds": steps * step_seconds,
    }
    report |= {name: value for name, value in found.items() if name not in report}
    report |= footprint.on_busiest_machine(config, workers, 1)
    report["layouts"] = footprint.layouts(config, workers)
    estimated = ["train_seconds", "disk_bytes", "memory_bytes", "edge_bytes", "row_bytes", "layouts"]
    return _labelled(report, estimated)


def costs(config: Config, overwrite: bool) -> dict[str, Any]:
    """What the run would take, and which of those figures are `measured` and which `estimated`."""
    is_private = config.cluster.workers != 0 and not runtime.has_cluster()
    if is_private and not _starts_here(config.cluster):
        return _without_cluster(config, overwrite)
    plan = planned(config, overwrite)
    report, footprint = _measured(plan)
    if is_private and report["workers"] > 1:
        report["layouts"] = footprint.layouts(plan.model_spec.config, report["workers"])
    return _labelled(report, ["layouts"] if "layouts" in report else [])
