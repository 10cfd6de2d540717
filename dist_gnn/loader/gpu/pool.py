"""Letting the workers of a machine read each other's GPU memory, through CUDA's handles between processes."""

import inspect
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.multiprocessing import reductions

from dist_gnn.loader.worker import Worker

T = TypeVar("T")


def on_this_machine(value: T, worker: Worker) -> list[T]:
    """The values of this machine's workers, by their local rank. Every worker calls this."""
    values = dict(worker.group.gather(((worker.machine, worker.local_rank), value)))
    return [values[worker.machine, rank] for rank in range(worker.workers_per_machine[worker.machine])]


def _opened(handle: tuple[Any, Any], device: torch.device) -> Tensor:
    """Another worker's tensor, opened on this worker's GPU, so that reading needs no second CUDA context."""
    rebuild, arguments = handle
    named = inspect.signature(rebuild).bind(*arguments).arguments
    return rebuild(**named | {"storage_device": device.index})


def exchanged(tensors: list[Tensor], worker: Worker) -> list[list[Tensor]]:
    """For each tensor, its counterparts on all the machine's workers, by rank. Every worker calls this.

    A worker must keep its own tensors for as long as the others read them.
    """
    if tensors:
        torch.cuda.synchronize(worker.device)
    handles = on_this_machine([reductions.reduce_tensor(tensor) for tensor in tensors], worker)
    return [
        [
            tensor if rank == worker.local_rank else _opened(worker_handles[place], worker.device)
            for rank, worker_handles in enumerate(handles)
        ]
        for place, tensor in enumerate(tensors)
    ]


def can_pool(worker: Worker) -> bool:
    """Tests whether this machine's GPUs can read each other's memory. Every worker calls this."""
    device = worker.device
    gpus = on_this_machine(device.index if device.type == "cuda" else None, worker)
    has_links = len(gpus) > 1 and None not in gpus
    has_links = has_links and all(
        gpu == device.index or torch.cuda.can_device_access_peer(device.index, gpu) for gpu in gpus
    )
    handle = None
    if all(on_this_machine(has_links, worker)):
        probe = torch.full((1 << 16,), worker.local_rank + 1, device=device)
        torch.cuda.synchronize(device)
        with suppress(RuntimeError):  # some containers and allocators share no memory
            handle = reductions.reduce_tensor(probe)
    handles = on_this_machine(handle, worker)
    reads_right = False
    with suppress(RuntimeError):
        reads_right = all(
            shared is not None and (rank == worker.local_rank or (_opened(shared, device) == rank + 1).all())
            for rank, shared in enumerate(handles)
        )
    return all(on_this_machine(reads_right, worker))
