"""A worker's place in a job."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import psutil
import torch

from dist_gnn.errors import UserError
from dist_gnn.graph.peer import Address
from dist_gnn.store.scratch import Scratch
from dist_gnn.store.shard import Shard
from dist_gnn.workers.group import Group


def local_device(gpus: int | str) -> torch.device:
    """The device of a job that runs in this process."""
    if gpus == 1 and not torch.cuda.is_available():
        raise UserError("cluster.gpus is 1, but torch finds no GPU here. Set cluster.gpus=0, or auto.")
    if gpus == 0 or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


@dataclass(frozen=True)
class Worker:
    """The defaults describe a lone process."""

    scratch: Scratch
    device: torch.device
    send: Callable[[object], None] = lambda _: None  # to whoever started the job
    group: Group = field(default_factory=Group)
    workers_per_machine: Sequence[int] = (1,)
    machine: int = 0
    local_rank: int = 0  # among its machine's workers
    serve: Callable[[Shard, Scratch], Address] | None = None  # hands a shard to this worker's shard server
    memory: int = field(default_factory=lambda: psutil.virtual_memory().total)  # the machine's, in bytes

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

    def span(self, count: int) -> range:
        """This worker's even share of so many things."""
        return range(count * self.position // self.group.size, count * (self.position + 1) // self.group.size)
