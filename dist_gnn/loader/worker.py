"""A worker's place in a job."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from dist_gnn.errors import UserError
from dist_gnn.failures import Failure
from dist_gnn.files.scratch import Scratch
from dist_gnn.loader.remote.server import Address
from dist_gnn.loader.shard.shard import Shard

T = TypeVar("T")


class Group:
    """The workers of a job, and the collective operations among them.

    `host` and `device` are torch's process groups for CPU and GPU tensors. Without them, there is one worker.
    """

    def __init__(self, host: Any = None, device: Any = None) -> None:
        self._host = host
        self._device = device
        self.rank = 0 if host is None else dist.get_rank(host)
        self.size = 1 if host is None else dist.get_world_size(host)
        self.waiting_seconds = 0.0  # spent in `sum` so far

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum the tensor over all workers, in place."""
        if self.size > 1:
            started = time.perf_counter()
            dist.all_reduce(tensor, group=self._device if tensor.is_cuda else self._host)
            self.waiting_seconds += time.perf_counter() - started
        return tensor

    def total(self, count: int) -> int:
        """The sum of all workers' counts."""
        return int(count if self.size == 1 else self.sum(torch.tensor(int(count))))

    def any(self, holds: bool) -> bool:
        return self.total(holds) > 0

    def barrier(self) -> None:
        """Wait for all workers. This is safe as a process's last act, which a sum is not.

        After a sum, gloo's thread frees the Python tensor. If Python is exiting by then, the process aborts.
        """
        if self.size > 1:
            self._host.barrier().wait()

    def gather(self, value: T) -> list[T]:
        """Each worker's value, by rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._host)
        return values

    def gather_rows(self, rows: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        """All workers' rows, on their device. `sizes` says how many each has."""
        padded = torch.cat([rows, rows.new_zeros(max(sizes) - len(rows), *rows.shape[1:])])
        gathered = [torch.empty_like(padded) for _ in sizes]
        if len(padded):
            dist.all_gather(gathered, padded, group=self._device if rows.is_cuda else self._host)
        return [worker_rows[:size] for worker_rows, size in zip(gathered, sizes, strict=True)]

    @contextmanager
    def together(self) -> Iterator[None]:
        """Wait for all workers at the end of the `with` block.

        One worker's `UserError` becomes everyone's, so none is left waiting.
        """
        problem = None
        try:
            yield
        except UserError as error:
            problem = error
        if problem := next((error for error in self.gather(problem) if error), None):
            raise problem


def local_device(gpus: int | str) -> torch.device:
    """The device of a job that runs in this process."""
    if gpus == 1 and not torch.cuda.is_available():
        raise UserError("cluster.gpus is 1, but torch finds no GPU here. Set cluster.gpus=0, or auto.")
    if gpus == 0 or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


@dataclass(frozen=True)
class Worker:
    """One process of a job, and how it reaches the others. The defaults describe a lone process."""

    scratch: Scratch
    device: torch.device
    send: Callable[[object], None] = lambda _: None  # to whoever started the job
    group: Group = field(default_factory=Group)
    workers_per_machine: Sequence[int] = (1,)
    machine: int = 0
    local_rank: int = 0  # among its machine's workers
    serve: Callable[[Shard, Scratch], Address] | None = None  # hands a shard to this worker's shard server
    memory: int = field(default_factory=lambda: psutil.virtual_memory().total)  # the machine's, in bytes
    failures: Sequence[Failure] = ()  # the failures that ended the job's earlier starts

    @classmethod
    def in_group(cls, group: Group, host: str, scratch: Scratch, device: torch.device) -> "Worker":
        """This process's place among the group's. Every worker calls this.

        Workers with the same `host` and scratch folder are one machine, and share a shard.
        With several machines, the caller must also set `serve`.
        """
        here = host, str(scratch.root)
        places = group.gather(here)
        machines = sorted(set(places))
        return cls(
            scratch,
            device,
            group=group,
            workers_per_machine=[places.count(machine) for machine in machines],
            machine=machines.index(here),
            local_rank=places[: group.rank].count(here),
        )

    @property
    def machines(self) -> int:
        return len(self.workers_per_machine)

    @property
    def layout(self) -> str:
        return f"{self.group.size} worker(s) on {self.machines} machine(s), on {self.device.type.upper()}"

    @property
    def position(self) -> int:
        """The worker's number in the order of the machines. Ranks may be in another order."""
        return sum(self.workers_per_machine[: self.machine]) + self.local_rank

    def share(self, count: int) -> range:
        """This worker's even share of `range(count)`."""
        return range(count * self.position // self.group.size, count * (self.position + 1) // self.group.size)
