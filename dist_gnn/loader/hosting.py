"""A machine's shard, open and served to the others: a worker's way to the whole graph."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from dist_gnn.errors import UserError
from dist_gnn.loader.examples.target import View
from dist_gnn.loader.features.history import History
from dist_gnn.loader.gpu.placement import Placement
from dist_gnn.loader.graph import Graph
from dist_gnn.loader.inputs.clock import Clock
from dist_gnn.loader.inputs.extras import ExtraInputs
from dist_gnn.loader.inputs.windows.sums import Windows
from dist_gnn.loader.muted_edges import ThinnedEdges
from dist_gnn.loader.overlay import AddedEdges, OverlayEdges
from dist_gnn.loader.remote.client import Machines, RemoteEdges, RemoteRows
from dist_gnn.loader.remote.server import Peer
from dist_gnn.loader.shard.builder import held_nodes, open_shard
from dist_gnn.loader.shard.local import LocalEdges, LocalRows, shared
from dist_gnn.loader.shard.ranges import Ranges, best_places, even_shares, keeping_held
from dist_gnn.loader.shard.shard import Shard
from dist_gnn.loader.shard.spec import ShardSpec
from dist_gnn.loader.sources import EdgeSource, RowSource
from dist_gnn.loader.worker import Worker

# The most that all edges may take of a machine. What is free varies, so a restart would choose otherwise.
_EDGES_SHARE_OF_MEMORY = 0.25
_EDGES_SHARE_OF_DISK = 0.1
_EXACT_SCORING = (
    "Prediction and the final scores take all neighbours. To take fewer, give `predict` --fanouts, or in a "
    "graph with times train with sampling.method=latest."
)


@dataclass(frozen=True)
class HostedShard:
    worker: Worker  # with the machines numbered by their shares
    shard_spec: ShardSpec
    machines: Machines
    local: LocalRows
    rows: RowSource  # all machines', on the host
    placement: Placement | None = None  # if the shard is on a device
    extras: ExtraInputs | None = None  # on that device, if the edges are
    clock: Clock | None = None
    histories: Sequence[History | None] = ()
    windows: Mapping[bool, Windows] = field(default_factory=dict)  # by whether the view hides nodes

    @property
    def shard(self) -> Shard:
        return self.local.shard

    @property
    def share(self) -> Ranges:
        """This worker's share of its machine's nodes."""
        nodes = self.shard.nodes
        rank = self.worker.local_rank
        workers = self.worker.workers_per_machine[self.worker.machine]
        return nodes[len(nodes) * rank // workers : len(nodes) * (rank + 1) // workers]

    def graph(self, view: View) -> Graph:
        """The whole graph, from all machines' shards. `ShardSpec.view` says which views they serve."""
        spec = self.shard_spec
        served = [spec.view.with_all_nodes(), *[spec.view] * spec.hides_nodes]
        assert replace(view, muted_edges=None) in served, "not this shard's view"
        placement = self.placement
        is_placed = self.shard.edges_for(view.hides_nodes) is self.shard.training_edges
        local = LocalEdges(self.shard, view.hides_nodes, placement.edges if placement and is_placed else None)
        edges: EdgeSource = local if self.shard.has_all_edges else RemoteEdges(local, self.machines)
        if changes := self.shard.changed_edges.get(view.hides_nodes):
            added = AddedEdges(
                **{name: shared(array) for name, array in changes.arrays.items() if name != "removed"}
            )
            edges = OverlayEdges(edges, added.to(edges.device), self.clock and self.clock.hashes)
        if view.muted_edges is not None:
            edges = ThinnedEdges(edges, self.shard_spec.stored.target.relation, view.muted_edges)
        graph = Graph(edges, self.rows, spec.formats)
        graph = replace(graph, rows=placement.rows, device=placement.device) if placement else graph
        return replace(
            graph,
            extras=self.extras and replace(self.extras, salt=view.salt),
            clock=self.clock and replace(self.clock, is_strict=view.hides_simultaneous_edges),
            histories=self.histories,
            windows=self.windows.get(view.hides_nodes and spec.hides_nodes),
        )


def _divide(spec: ShardSpec, worker: Worker, keeps_held: bool) -> tuple[Worker, list[Ranges]]:
    """The worker with its machine's new number, and each machine's nodes."""
    with worker.group.together():
        own = held_nodes(spec, worker.scratch) if worker.machines > 1 else Ranges()
    reports = dict(worker.group.gather((worker.machine, own)))
    held = [reports[machine] for machine in range(worker.machines)]
    manifest = spec.stored.manifest
    shares = even_shares(range(manifest.base.size), worker.workers_per_machine)
    if any(held):
        places = best_places(shares, held, worker.workers_per_machine)
        worker = replace(worker, machine=places[worker.machine])
        held = [held[places.index(place)] for place in range(worker.machines)]
        shares = keeping_held(shares, held) if keeps_held else shares
    new = even_shares(manifest.new_nodes, worker.workers_per_machine)
    return worker, [old | own for old, own in zip(shares, new, strict=True)]


def _all_edges_fit(spec: ShardSpec, worker: Worker) -> bool:
    disk = shutil.disk_usage(worker.scratch.root).total
    room = min(_EDGES_SHARE_OF_MEMORY * worker.memory, _EDGES_SHARE_OF_DISK * disk)
    return spec.base.edges_size(spec.base.all_nodes) <= room


def _peers(worker: Worker, shard: Shard) -> dict[int, Peer]:
    """Each worker has a shard server, and asks one server of each other machine."""
    if worker.machines == 1:
        return {}
    assert worker.serve is not None
    own = (worker.machine, worker.local_rank), worker.serve(shard, worker.scratch)
    addresses = dict(worker.group.gather(own))
    return {
        machine: Peer(partial(addresses.get, (machine, worker.position % workers)))
        for machine, workers in enumerate(worker.workers_per_machine)
        if machine != worker.machine
    }


@contextmanager
def host_shard(
    spec: ShardSpec, worker: Worker, replicates_edges: bool = False, keeps_held: bool = False
) -> Iterator[HostedShard]:
    """Every worker calls this. Each machine maps its own share and serves it to the others.

    `replicates_edges` puts all edges on each machine, if they fit on every one.
    With `keeps_held`, the shares follow what earlier shards hold, and not the layout alone.
    """
    spec = replace(spec, stored=spec.stored.using(worker.scratch))
    worker, owned = _divide(spec, worker, keeps_held)
    all_edges = replicates_edges and not worker.group.any(not _all_edges_fit(spec, worker))
    with ExitStack() as stack:
        with worker.group.together():
            shard = stack.enter_context(open_shard(spec, owned[worker.machine], worker.scratch, all_edges))
        peers = {
            machine: stack.enter_context(closing(peer)) for machine, peer in _peers(worker, shard).items()
        }
        machines = Machines(worker.machine, owned, peers)
        local = LocalRows(shard, worker.scratch)
        try:
            yield HostedShard(
                worker, spec, machines, local, RemoteRows(local, machines, {}) if peers else local
            )
        except torch.cuda.OutOfMemoryError as error:
            raise UserError(
                "The GPU ran out of memory. Lower train.batch_size, sampling.fanouts, cluster.gpu_features "
                "or model.hidden. " + _EXACT_SCORING
            ) from error
        except (MemoryError, RuntimeError) as error:
            if not isinstance(error, MemoryError) and "can't allocate memory" not in str(error):
                raise
            raise UserError(
                "A worker ran out of memory. Lower train.batch_size, train.negatives, sampling.fanouts or "
                "model.hidden. " + _EXACT_SCORING
            ) from error
        worker.group.barrier()  # others may still be asking
