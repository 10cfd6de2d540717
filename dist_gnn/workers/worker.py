"""A worker's place in a job."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import torch

from dist_gnn.errors import UserError
from dist_gnn.graph.peer import Peer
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
    connect: Callable[[Shard, Scratch], Sequence[Peer]] = lambda *_: []
    """Serves this machine's shard, and gives a peer for each machine."""

    @property
    def machines(self) -> int:
        return len(self.workers_per_machine)

    @property
    def layout(self) -> str:
        return f"{self.group.size} worker(s) on {self.machines} machine(s), on {self.device.type.upper()}"

    @property
    def position(self) -> int:
        """The worker's number in the order of the nodes that they hold. Ranks may be in another order."""
        return sum(self.workers_per_machine[: self.machine]) + self.local_rank

    def _boundary(self, nodes: int, position: int) -> int:
        return nodes * position // self.group.size

    def span(self, nodes: int) -> range:
        """This worker's share of the nodes, all on its own machine."""
        return range(self._boundary(nodes, self.position), self._boundary(nodes, self.position + 1))

    def machine_bounds(self, nodes: int) -> list[int]:
        return [
            self._boundary(nodes, position) for position in accumulate(self.workers_per_machine, initial=0)
        ]
