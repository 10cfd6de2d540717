"""What `check` runs on the workers: each code path of training, compared with the CPU's results."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dist_gnn.config import build_config
from dist_gnn.events import listening
from dist_gnn.files.scratch import Scratch
from dist_gnn.kernels.hardware import has_bf16
from dist_gnn.kernels.sampling.neighbours import Draw, draw_edges
from dist_gnn.kernels.sampling.relabel import relabel
from dist_gnn.kernels.segments import offsets
from dist_gnn.loader.gpu.pool import can_pool, on_this_machine
from dist_gnn.loader.worker import Worker
from dist_gnn.training import loop
from dist_gnn.training.planning.plan import make_plan

Facts = dict[str, Any]

_EXACTLY = {"model.hidden": 32, "model.dropout": 0, "train.batch_size": 10**6, "train.epochs": 4}
_SAMPLING_ALL = {"sampling.fanouts": 10**6}  # unlike -1, this precomputes nothing
_RUNS: dict[str, Facts] = {
    "precomputed rows": {"sampling.fanouts": -1},
    "8-bit rows from the GPUs and the host": _SAMPLING_ALL | {"model.feature_bits": 8},
    "GCN": _SAMPLING_ALL | {"model.name": "gcn"},
    "bf16": _SAMPLING_ALL | {"train.precision": "bf16"},
}
_TOLERANCES = {"bf16": 0.05}
TOLERANCE = 1e-3  # how far a loss may differ from the CPU's, because GPUs add in another order
_SHARE_ON_A_GPU = 0.1
_NODES = 200_000
_FANOUT = 10


@contextmanager
def quietly() -> Iterator[None]:
    """Hide the trial's logs and progress, which users could take for those of their own graph."""
    log = logging.getLogger("dist_gnn")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with listening(lambda _: None):
            yield
    finally:
        log.setLevel(level)


def pack(graph: Path) -> dict[str, bytes]:
    """A stored graph's files. They travel with the job, so the trial needs no shared storage."""
    return {str(path.relative_to(graph)): path.read_bytes() for path in graph.rglob("*") if path.is_file()}


def _losses(files: dict[str, bytes], worker: Worker, is_reference: bool) -> dict[str, list[float]]:
    """The epochs' losses of each of `_RUNS` on a packed graph. Every worker calls this."""
    losses = {}
    with worker.scratch.temporary() as folder, quietly():
        with worker.scratch.reporting():
            for name, content in files.items():
                (folder / "graph" / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / "graph" / name).write_bytes(content)
        # A machine's workers share its shard, so they all take its first worker's folder for that.
        scratch = Scratch(on_this_machine(folder, worker)[0] / "scratch")
        for number, (name, settings) in enumerate(_RUNS.items()):
            if is_reference:
                settings = settings | {"train.precision": "fp32"}
            elif name == "bf16" and worker.group.any(not has_bf16(worker.device)):
                continue
            elif "model.feature_bits" in settings:
                settings = settings | {"cluster.gpu_features": _SHARE_ON_A_GPU}
            places = {"graph": folder / "graph", "output": folder / f"run-{number}"}
            plan = make_plan(build_config(_EXACTLY, settings, places), False)
            with plan.output.claimed(plan.model_spec) as run:
                result = loop.train(plan, run, replace(worker, scratch=scratch))
            losses[name] = [entry["loss"] for entry in result["epochs"]]
    return losses


def _random_graph() -> tuple[Tensor, Tensor, Tensor]:
    """A CSC matrix, and some of its rows."""
    random = torch.Generator().manual_seed(0)
    indptr = offsets(torch.randint(40, (_NODES,), generator=random)).int()
    indices = torch.randint(_NODES, (int(indptr[-1]),), generator=random).int()
    return indptr, indices, torch.randperm(_NODES, generator=random)[: _NODES // 4].int()


def _is_uniform(edges: Tensor, indptr: Tensor, rows: Tensor) -> bool:
    """Whether each row got the right number of edges, all from that row, none twice, and evenly spread."""
    totals = indptr.diff()[rows]
    counts = totals.clamp(max=_FANOUT)
    if not len(edges.unique()) == len(edges) == counts.sum():
        return False
    places = (edges - indptr[rows].repeat_interleave(counts) + 0.5) / totals.repeat_interleave(counts)
    return bool(places.min() > 0 and places.max() < 1 and (places.mean() - 0.5).abs() < 0.01)


def _labor_edges(indptr: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
    return draw_edges(indptr, indices, rows, Draw(_FANOUT, labor=True))[0]


def _repeatable_edges(indptr: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
    return draw_edges(indptr, indices, rows, Draw(_FANOUT, repeatable=True), rows)[0]


def _renumbered(indptr: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
    return torch.cat(relabel(rows, indices[:_NODES]))


def _wrong_kernels(device: torch.device) -> list[str]:
    """The names of the sampling kernels that are wrong on the device. The trial's training skips them."""
    on_host = _random_graph()
    on_device = [tensor.to(device) for tensor in on_host]
    kernels = {
        "LABOR": _labor_edges,
        "repeatable sampling": _repeatable_edges,
        "numbering nodes": _renumbered,
    }
    wrong = [
        name
        for name, kernel in kernels.items()
        if not torch.equal(kernel(*on_device).cpu().long(), kernel(*on_host).long())
    ]
    edges = draw_edges(on_device[0], on_device[1], on_device[2], Draw(_FANOUT))[0].cpu()
    if not _is_uniform(edges, on_host[0], on_host[2]):
        wrong.append("uniform sampling")
    return wrong


def _rates(worker: Worker) -> Facts:
    """The edges and bytes that this worker handles in a second, while all other workers are busy too."""
    device = worker.device

    def per_second(work: Callable[[], Tensor]) -> float:
        """How many values `work` returns in a second, at the best of five tries."""
        seconds = []
        for _ in range(5):
            worker.group.barrier()
            started = time.perf_counter()
            result = work()
            result.view(-1)[:1].cpu()  # waits for a GPU
            seconds.append(time.perf_counter() - started)
        return result.numel() / min(seconds)

    indptr, indices, rows = (tensor.to(device) for tensor in _random_graph())
    on_host = torch.rand(_NODES, 100)
    table, host_rows = on_host.to(device), rows.cpu()
    staged = torch.empty(len(rows), 100, pin_memory=device.type == "cuda")
    gradients = torch.zeros(1 << 21, device=device)

    def sample() -> Tensor:
        return relabel(rows, indices.index_select(0, draw_edges(indptr, indices, rows, Draw(_FANOUT))[0]))[1]

    def upload() -> Tensor:
        return torch.index_select(on_host, 0, host_rows, out=staged).to(device, non_blocking=True)

    rates = {
        "sampled_edges": per_second(sample),
        "gathered_bytes": 4 * per_second(lambda: table.index_select(0, rows)),
    }
    if worker.group.any(device.type == "cuda"):
        rates["uploaded_bytes"] = 4 * per_second(upload)
    if worker.group.size > 1:
        rates["all_reduced_bytes"] = 4 * per_second(lambda: worker.group.sum(gradients))
    return rates


def reference(files: dict[str, bytes], worker: Worker) -> dict[str, list[float]]:
    """The losses of one CPU process, in fp32 and without a device."""
    return _losses(files, worker, is_reference=True)


def differences(losses: dict[str, list[float]], expected: dict[str, list[float]]) -> Facts:
    """The largest difference from the expected losses in fp32, and the runs that differ too much."""
    by_run = {name: float(np.abs(np.subtract(losses[name], expected[name])).max()) for name in losses}
    return {
        "loss_difference": float(np.max([by_run[name] for name in by_run if name not in _TOLERANCES])),
        "wrong": [
            f"training with {name}, by {difference:.2g}"
            for name, difference in by_run.items()
            if not difference <= _TOLERANCES.get(name, TOLERANCE)  # true of NaN too
        ],
    }


def trial(files: dict[str, bytes], expected: dict[str, list[float]], worker: Worker) -> Facts:
    """Trains and samples on the workers, and reports what is `wrong`. Every worker calls this.

    The `rates` are per second, on the slowest worker.
    """
    group = worker.group
    losses = _losses(files, worker, is_reference=False)
    compared = differences(losses, expected)
    kernels = {name for names in group.gather(_wrong_kernels(worker.device)) for name in names}
    rates = group.gather(_rates(worker))
    return {
        "workers": group.size,
        "machines": worker.machines,
        "device": worker.device.type,
        "tried": list(losses),
        "pools_gpus": not group.any(not can_pool(worker)),
        "loss_difference": compared["loss_difference"],
        "wrong": compared["wrong"] + sorted(kernels),
        "rates": {name: min(by_name[name] for by_name in rates) for name in rates[0]},
    }
