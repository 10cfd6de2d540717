"""A machine's shard, open and served to the others: a worker's way to the whole graph."""

import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from dist_gnn.loader.clock import Clock
from dist_gnn.loader.examples.target import View
from dist_gnn.loader.features.history import History
from dist_gnn.loader.gpu.placement import Placement
from dist_gnn.loader.graph import Graph
from dist_gnn.loader.inputs.input import InputReader, Reach
from dist_gnn.loader.muted_edges import MutedEdges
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

# All edges are replicated only if they fit in these shares of a machine's total memory and disk. Free space
# is not used, because it varies, and a restart might then decide differently.
_EDGES_SHARE_OF_MEMORY = 0.25
_EDGES_SHARE_OF_DISK = 0.1


@dataclass(frozen=True)
class HostedShard:
    """What a worker holds of a graph: its machine's shard, and connections to the other machines."""

    worker: Worker  # with the machines numbered by their shares
    shard_spec: ShardSpec
    machines: Machines
    local: LocalRows
    rows: RowSource  # reads any machine's rows into host memory
    placement: Placement | None = None  # if the shard is on a device
    # On the placement's device if the edges are there, otherwise on the host.
    extras: Sequence[InputReader] = ()
    extras_read: Collection[Reach] = ()  # each extra input's `Input.reads`
    clock: Clock | None = None
    histories: Sequence[History | None] = ()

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

    @property
    def views(self) -> list[View]:
        """The views that the shard serves: one with all nodes, and the training view if it hides nodes."""
        spec = self.shard_spec
        with_all_nodes = spec.view.with_all_nodes()
        return [with_all_nodes, spec.view] if spec.hides_nodes else [with_all_nodes]

    def graph(self, view: View) -> Graph:
        """The whole graph as one of `views` shows it, from all machines' shards."""
        assert replace(view, muted_edges=None) in self.views, "not this shard's view"
        graph = Graph(
            self._edges(view),
            self.rows,
            self.shard_spec.formats,
            extras=[extra.for_view(view) for extra in self.extras],
            clock=self.clock and replace(self.clock, is_strict=view.hides_simultaneous_edges),
            histories=self.histories,
        )
        if self.placement:
            graph = replace(graph, rows=self.placement.rows, device=self.placement.device)
        return graph

    def _edges(self, view: View) -> EdgeSource:
        """This machine's edges, wrapped in turn for other machines, for updates and for muting."""
        shard = self.shard
        device_edges = None
        if self.placement and shard.edges_for(view.hides_nodes) is shard.training_edges:
            device_edges = self.placement.edges
        local = LocalEdges(shard, view.hides_nodes, device_edges)
        edges: EdgeSource = local if shard.has_all_edges else RemoteEdges(local, self.machines)
        if changes := shard.changed_edges.get(view.hides_nodes):
            arrays = {name: shared(array) for name, array in changes.arrays.items() if name != "removed"}
            edges = OverlayEdges(
                edges, AddedEdges(**arrays).to(edges.device), self.clock and self.clock.hashes
            )
        if view.muted_edges is not None:
            edges = MutedEdges(edges, self.shard_spec.stored.target.relation, view.muted_edges)
        return edges


def _divide(spec: ShardSpec, worker: Worker, keeps_held: bool) -> tuple[Worker, list[Ranges]]:
    """Divide the nodes among the machines. Returns the worker with its machine renumbered, and the shares.

    A machine takes the number of the share that overlaps most with the shards that it already has.
    """
    with worker.group.together():
        held_here = held_nodes(spec, worker.scratch) if worker.machines > 1 else Ranges()
    reports = dict(worker.group.gather((worker.machine, held_here)))
    held = [reports[machine] for machine in range(worker.machines)]
    manifest = spec.stored.manifest
    shares = even_shares(range(manifest.base.size), worker.workers_per_machine)
    if any(held):
        places = best_places(shares, held, worker.workers_per_machine)
        worker = replace(worker, machine=places[worker.machine])
        held = [held[places.index(place)] for place in range(worker.machines)]
        shares = keeping_held(shares, held) if keeps_held else shares
    new = even_shares(manifest.new_nodes, worker.workers_per_machine)
    return worker, [base | added for base, added in zip(shares, new, strict=True)]


def _all_edges_fit(spec: ShardSpec, worker: Worker) -> bool:
    disk = shutil.disk_usage(worker.scratch.root).total
    room = min(_EDGES_SHARE_OF_MEMORY * worker.memory, _EDGES_SHARE_OF_DISK * disk)
    return spec.base.edges_size(spec.base.all_nodes) <= room


def _peers(worker: Worker, shard: Shard) -> dict[int, Peer]:
    """Each worker has a shard server, and asks one server of each other machine."""
    if worker.machines == 1:
        return {}
    assert worker.serve is not None
    address = worker.serve(shard, worker.scratch)
    addresses = dict(worker.group.gather(((worker.machine, worker.local_rank), address)))
    return {
        machine: Peer(partial(addresses.get, (machine, worker.position % workers)))
        for machine, workers in enumerate(worker.workers_per_machine)
        if machine != worker.machine
    }


@contextmanager
def host_shard(
    spec: ShardSpec, worker: Worker, replicates_edges: bool = False, keeps_held: bool = False
) -> Iterator[HostedShard]:
    """Map this machine's share of the graph, and serve it to the other machines. Every worker calls this.

    `replicates_edges` puts all edges on each machine, if they fit on every one.
    With `keeps_held`, a machine keeps the nodes that its earlier shards hold, even if the shares are uneven.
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
        rows = RemoteRows(local, machines, {}) if peers else local
        yield HostedShard(worker, spec, machines, local, rows)
        worker.group.barrier()  # other workers may still be reading from this one
