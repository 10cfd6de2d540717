"""A machine's shard, open and served to the others: a worker's way to the whole graph."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch

from dist_gnn.errors import UserError
from dist_gnn.graph.device import Placement
from dist_gnn.graph.interface import Graph
from dist_gnn.graph.local import LocalGraph
from dist_gnn.graph.peer import Peer
from dist_gnn.graph.remote import Cache, RemoteGraph
from dist_gnn.store.shard import Shard, ShardSpec, open_shard
from dist_gnn.workers.worker import Worker


@dataclass(frozen=True)
class HostedShard:
    worker: Worker
    shard_spec: ShardSpec
    shard: Shard
    peers: Sequence[Peer]

    def local(self, training: bool = False) -> LocalGraph:
        return LocalGraph(self.shard, self.worker.scratch, training)

    def view(self, training: bool, cache: Cache | None = None, placed: Placement | None = None) -> Graph:
        """The graph as training sees it, or all of it."""
        local = self.local(training) if placed is None else placed.view(training)
        if len(self.worker.workers_per_machine) == 1:
            return local
        starts = self.worker.machine_bounds(self.shard.graph_nodes)[:-1]
        return RemoteGraph(local, self.worker.machine, starts, self.peers, cache)


@contextmanager
def host_shard(spec: ShardSpec, worker: Worker) -> Iterator[HostedShard]:
    """Every worker calls this. Each machine maps its own share and serves it to the others."""
    bounds = worker.machine_bounds(spec.stored.manifest.nodes)
    with ExitStack() as stack:
        with worker.group.together():
            nodes = range(bounds[worker.machine], bounds[worker.machine + 1])
            shard = stack.enter_context(open_shard(spec, nodes, worker.scratch))
        try:
            yield HostedShard(worker, spec, shard, worker.connect(shard, worker.scratch))
        except torch.cuda.OutOfMemoryError as error:
            raise UserError(
                "The GPU ran out of memory. Lower train.batch_size, sampling.fanouts, cluster.gpu_features "
                "or model.hidden, or set train.precision=bf16. In prediction, give --fanouts."
            ) from error
        worker.group.gather(None)  # others may still be asking
