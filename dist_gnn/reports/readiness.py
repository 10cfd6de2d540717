"""What one machine has, and what it can reach."""

import logging
import platform
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dist_gnn.config import build_config
from dist_gnn.errors import UserError
from dist_gnn.events import listening
from dist_gnn.files import Location
from dist_gnn.files.snapshot import check_probe, probing
from dist_gnn.graph.worker import Worker
from dist_gnn.kernels.backend import dgl_is_cuda_build
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.scratch import Scratch
from dist_gnn.training import loop
from dist_gnn.training.plan import make_plan

_PACKAGES = ("dist-gnn", "torch", "dgl", "ray", "pyarrow", "numpy")
_SHARED = "Give a path that all machines share, or a URI such as s3://bucket/folder."


@dataclass(frozen=True)
class Places:
    """What every machine must reach, as the driver found it."""

    graph: Location | None
    fingerprint: str | None
    marker: Location | None  # a file that the driver wrote in the output


@contextmanager
def marked_places(graph: Location | None, output: Location | None) -> Iterator[Places]:
    """Yield the `Places` that every machine must reach. The marker is removed from the output afterwards."""
    fingerprint = StoredGraph(graph).manifest.fingerprint if graph else None
    if output is None:
        yield Places(graph, fingerprint, None)
        return
    with probing(output) as marker:
        yield Places(graph, fingerprint, marker)


def _version(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def _scratch() -> dict[str, Any]:
    scratch = Scratch()
    with scratch.temporary() as folder, scratch.reporting():
        (folder / "probe").write_bytes(b"probe")
    return {"folder": str(scratch.root), "free_bytes": shutil.disk_usage(scratch.root).free}


def _graph(location: Location, fingerprint: str | None) -> str:
    if not location.exists():
        raise UserError(f"The graph {location} is not there. {_SHARED}")
    if StoredGraph(location).manifest.fingerprint != fingerprint:
        raise UserError(f"The graph {location} differs from the one that the driver sees. {_SHARED}")
    return "readable"


def _output(marker: Location) -> str:
    check_probe(marker)
    return "writable"


def describe_machine(places: Places) -> dict[str, Any]:
    """Describe the machine that this runs on. The result's `problems` say what to fix there."""
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    facts: dict[str, Any] = {
        "versions": {"python": platform.python_version()} | {name: _version(name) for name in _PACKAGES},
        "gpus": gpus,
        "dgl_cuda": dgl_is_cuda_build(),
    }
    problems = []
    probes: dict[str, Callable[[], Any]] = {"scratch": _scratch}
    if graph := places.graph:
        probes["graph"] = lambda: _graph(graph, places.fingerprint)
    if marker := places.marker:
        probes["output"] = lambda: _output(marker)
    for name, probe in probes.items():
        try:
            facts[name] = probe()
        except UserError as error:
            facts[name] = None
            problems.append(str(error))
    return facts | {"problems": problems}


TOLERANCE = 1e-3  # of a loss; GPUs add in another order

_SETTINGS = {
    "model.hidden": 32,
    "model.dropout": 0,
    "sampling.fanouts": -1,
    "train.batch_size": 10**6,
    "train.epochs": 5,
}


@contextmanager
def quietly() -> Iterator[None]:
    """Hide the trial's logs and progress, which users could take for those of their own graph."""
    log = logging.getLogger("dist_gnn")
    level = log.level
    log.setLevel(logging.WARNING)
    try:
        with listening(lambda _: None):
            yield
    finally:
        log.setLevel(level)


def pack(graph: Path) -> dict[str, bytes]:
    """A stored graph's files. They travel with the job, so the trial needs no shared storage."""
    return {str(path.relative_to(graph)): path.read_bytes() for path in graph.rglob("*") if path.is_file()}


def train_packed(files: dict[str, bytes], worker: Worker) -> dict[str, Any]:
    """Train the trial on a packed graph, leaving the scratch folder as it was. Every worker calls this."""
    with worker.scratch.temporary() as folder, quietly():
        with worker.scratch.reporting():
            for name, content in files.items():
                (folder / "graph" / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / "graph" / name).write_bytes(content)
        # A machine's workers share its shard, so they all take its first worker's folder for that.
        first = dict(worker.group.gather(((worker.machine, worker.local_rank), folder)))[worker.machine, 0]
        plan = make_plan(
            build_config(_SETTINGS, {"graph": folder / "graph", "output": folder / "run"}), False
        )
        with plan.output.claimed(plan.model_spec) as run:
            result = loop.train(plan, run, replace(worker, scratch=Scratch(first / "scratch")))
    return {
        "workers": result["workers"],
        "machines": result["machines"],
        "device": worker.device.type,
        "losses": [entry["loss"] for entry in result["epochs"]],
    }


Facts = dict[str, Any]


def compared(trial: Facts, alone: Facts) -> Facts:
    """The trial, with the largest gap between its losses and those of one CPU process."""
    gap = float(np.abs(np.subtract(trial["losses"], alone["losses"])).max())
    return {name: trial[name] for name in ("workers", "machines", "device")} | {"loss_difference": gap}


def problems(machines: list[Facts], trial: Facts | None) -> list[str]:
    found = [f"{machine['address']}: {problem}" for machine in machines for problem in machine["problems"]]
    if trial and not trial["loss_difference"] <= TOLERANCE:  # true of NaN too
        found.append(
            f"The workers' losses differ from one CPU process's by {trial['loss_difference']:.2g}. "
            "Give all machines the same versions. On GPUs, try DIST_GNN_KERNELS=torch and NCCL_P2P_DISABLE=1."
        )
    return found


def warnings(machines: list[Facts]) -> list[str]:
    """What does not stop a job, but may slow or surprise it."""
    described = [machine for machine in machines if "versions" in machine]
    found = [
        f"{machine['address']} has GPUs but no CUDA build of DGL, so torch's kernels are used there."
        for machine in described
        if machine["gpus"] and not machine["dgl_cuda"]
    ]
    for package in described[0]["versions"] if described else ():
        where = {machine["versions"][package]: machine["address"] for machine in described}
        if len(where) > 1:
            versions = ", ".join(f"{version} on {address}" for version, address in where.items())
            found.append(f"The machines have different versions of {package}: {versions}.")
    return found
