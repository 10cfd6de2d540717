"""A machine's shard, open and served to the others: a worker's way to the whole graph."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import torch

from dist_gnn.errors import UserError
from dist_gnn.graph.device import DeviceGraph, Placement
from dist_gnn.graph.interface import Graph
from dist_gnn.graph.local import LocalGraph
from dist_gnn.graph.remote import Cache, Machines, RemoteGraph, Traffic
from dist_gnn.graph.thinned import ThinnedGraph
from dist_gnn.store.shard import Shard, ShardSpec, open_shard
from dist_gnn.store.view import View
from dist_gnn.workers.worker import Worker


@dataclass(frozen=True)
class HostedShard:
    worker: Worker
    shard_spec: ShardSpec
    shard: Shard
    machines: Machines
    placement: Placement | None = None  # if the shard is on a device
    cache: Cache | None = None

    def graph(self, view: View) -> Graph:
        """All machines' shards together. `ShardSpec.view` says which views they serve."""
        if view.muted_edges is not None:
            return ThinnedGraph(self.graph(replace(view, muted_edges=None)), view.muted_edges)
        assert view in (self.shard_spec.view, self.shard_spec.view.with_all_nodes()), "not this shard's view"
        local: LocalGraph | DeviceGraph
        if self.placement is None:
            local = LocalGraph(self.shard, self.worker.scratch, view)
        else:
            local = self.placement.graph(view)
        return local if self.worker.machines == 1 else RemoteGraph(local, view, self.machines, self.cache)


@contextmanager
def host_shard(spec: ShardSpec, worker: Worker) -> Iterator[HostedShard]:
    """Every worker calls this. Each machine maps its own share and serves it to the others."""
    bounds = worker.machine_bounds(spec.stored.manifest.nodes)
    with ExitStack() as stack:
        with worker.group.together():
            nodes = range(bounds[worker.machine], bounds[worker.machine + 1])
            shard = stack.enter_context(open_shard(spec, nodes, worker.scratch))
        machines = Machines(worker.machine, bounds[:-1], worker.connect(shard, worker.scratch), Traffic())
        try:
            yield HostedShard(worker, spec, shard, machines)
        except torch.cuda.OutOfMemoryError as error:
            raise UserError(
                "The GPU ran out of memory. Lower train.batch_size, sampling.fanouts, cluster.gpu_features "
                "or model.hidden, or set train.precision=bf16. In prediction, give --fanouts."
            ) from error
        worker.group.barrier()  # others may still be asking
