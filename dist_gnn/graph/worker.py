"""A worker's place in a job, and its way to the graph."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import accumulate

import torch

from dist_gnn.errors import UserError
from dist_gnn.graph.device import Placement
from dist_gnn.graph.group import Group
from dist_gnn.graph.interface import Graph
from dist_gnn.graph.local import LocalGraph
from dist_gnn.graph.peer import Peer
from dist_gnn.graph.remote import Cache, RemoteGraph
from dist_gnn.store.scratch import Scratch
from dist_gnn.store.shard import Shard, ShardSpec, open_shard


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
    teams: Sequence[int] = (1,)  # the number of workers on each machine
    machine: int = 0
    seat: int = 0  # among its machine's workers
    connect: Callable[[Shard, Scratch], Sequence[Peer]] = lambda *_: []
    """Serves this machine's shard, and gives a peer for each machine."""

    @property
    def position(self) -> int:
        """Unlike the rank, this follows the order of nodes."""
        return sum(self.teams[: self.machine]) + self.seat

    def _boundary(self, nodes: int, position: int) -> int:
        return nodes * position // self.group.size

    def span(self, nodes: int) -> range:
        """This worker's share of the nodes, all on its own machine."""
        return range(self._boundary(nodes, self.position), self._boundary(nodes, self.position + 1))

    def machine_bounds(self, nodes: int) -> list[int]:
        return [self._boundary(nodes, position) for position in accumulate(self.teams, initial=0)]


@dataclass(frozen=True)
class Mounted:
    worker: Worker
    spec: ShardSpec
    shard: Shard
    peers: Sequence[Peer]

    def local(self, training: bool = False) -> LocalGraph:
        return LocalGraph(self.shard, self.worker.scratch, training)

    def view(self, training: bool, cache: Cache | None = None, placed: Placement | None = None) -> Graph:
        """The graph as training sees it, or all of it."""
        local = self.local(training) if placed is None else placed.view(training)
        if len(self.worker.teams) == 1:
            return local
        starts = self.worker.machine_bounds(self.shard.graph_nodes)[:-1]
        return RemoteGraph(local, self.worker.machine, starts, self.peers, cache)


@contextmanager
def mount(spec: ShardSpec, worker: Worker) -> Iterator[Mounted]:
    """Every worker calls this. Each machine maps its own share and serves it to the others."""
    bounds = worker.machine_bounds(spec.stored.manifest.nodes)
    with ExitStack() as stack:
        with worker.group.together():
            nodes = range(bounds[worker.machine], bounds[worker.machine + 1])
            shard = stack.enter_context(open_shard(spec, nodes, worker.scratch))
        try:
            yield Mounted(worker, spec, shard, worker.connect(shard, worker.scratch))
        except torch.cuda.OutOfMemoryError as error:
            raise UserError(
                "The GPU ran out of memory. Lower train.batch_size, sampling.fanouts, cluster.gpu_features "
                "or model.hidden, or set train.precision=bf16. In prediction, give --fanouts."
            ) from error
        worker.group.gather(None)  # others may still be asking
