"""What one machine has, and what it can reach."""

import platform
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import torch

from dist_gnn.errors import UserError
from dist_gnn.files import Location
from dist_gnn.files.scratch import Scratch
from dist_gnn.files.snapshot import check_probe, probing
from dist_gnn.kernels.backend import dgl_is_cuda_build
from dist_gnn.store.reader import StoredGraph

_PACKAGES = ("dist-gnn", "torch", "dgl", "ray", "pyarrow", "numpy")
_SHARED = "Give a path that all machines share, or a URI such as s3://bucket/folder."

Facts = dict[str, Any]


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


def _package_version(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def _probe_scratch() -> dict[str, Any]:
    scratch = Scratch()
    with scratch.temporary() as folder, scratch.reporting():
        (folder / "probe").write_bytes(b"probe")
    return {"folder": str(scratch.root), "free_bytes": shutil.disk_usage(scratch.root).free}


def _probe_graph(location: Location, fingerprint: str | None) -> str:
    if not location.exists():
        raise UserError(f"The graph {location} is not there. {_SHARED}")
    if StoredGraph(location).manifest.fingerprint != fingerprint:
        raise UserError(f"The graph {location} differs from the one that the driver sees. {_SHARED}")
    return "readable"


def _probe_output(marker: Location) -> str:
    check_probe(marker)
    return "writable"


def describe_machine(places: Places) -> dict[str, Any]:
    """Describe the machine that this runs on. The result's `problems` say what to fix there."""
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    facts: dict[str, Any] = {
        "versions": {"python": platform.python_version()}
        | {name: _package_version(name) for name in _PACKAGES},
        "gpus": gpus,
        "dgl_cuda": dgl_is_cuda_build(),
    }
    problems = []
    probes: dict[str, Callable[[], Any]] = {"scratch": _probe_scratch}
    if graph := places.graph:
        probes["graph"] = lambda: _probe_graph(graph, places.fingerprint)
    if marker := places.marker:
        probes["output"] = lambda: _probe_output(marker)
    for name, probe in probes.items():
        try:
            facts[name] = probe()
        except UserError as error:
            facts[name] = None
            problems.append(str(error))
    return facts | {"problems": problems}


def problems(machines: list[Facts], trial: Facts | None) -> list[str]:
    """Everything that would stop a job, from the machines' descriptions and the trial's result."""
    lines = [f"{machine['address']}: {problem}" for machine in machines for problem in machine["problems"]]
    if trial and trial["wrong"]:
        lines.append(
            f"The workers' results differ from one CPU process's in: {'; '.join(trial['wrong'])}. "
            "Give all machines the same versions. On GPUs, try DIST_GNN_KERNELS=torch and NCCL_P2P_DISABLE=1."
        )
    return lines


def warnings(machines: list[Facts]) -> list[str]:
    """What does not stop a job, but may slow or surprise it."""
    described = [machine for machine in machines if "versions" in machine]
    if not described:
        return []
    lines = [
        f"{machine['address']} has GPUs but no CUDA build of DGL for its torch, so torch's kernels run."
        for machine in described
        if machine["gpus"] and not machine["dgl_cuda"]
    ]
    for package in described[0]["versions"]:
        where = {machine["versions"][package]: machine["address"] for machine in described}
        if len(where) > 1:
            versions = ", ".join(f"{version} on {address}" for version, address in where.items())
            lines.append(f"The machines have different versions of {package}: {versions}.")
    return lines
