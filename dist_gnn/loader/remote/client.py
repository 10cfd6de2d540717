"""The whole graph's edges and rows, seen from one of several machines."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dist_gnn.kernels.paging import page_in
from dist_gnn.kernels.sampling.neighbours import COUNT, Draw
from dist_gnn.kernels.sampling.node_set import NodeSet
from dist_gnn.kernels.sampling.relabel import distinct
from dist_gnn.loader.remote.server import Peer
from dist_gnn.loader.shard.local import LocalEdges, LocalRows, OpenTables, shared
from dist_gnn.loader.shard.ranges import Ranges
from dist_gnn.loader.shard.region import Region
from dist_gnn.loader.shard.shard import Shard
from dist_gnn.loader.sources import Neighbours, NodeRows, NodeTable

_SPARE_GRAPHS = 64  # address space for fetched rows, in multiples of the graph's number of nodes


@dataclass(frozen=True)
class Cache:
    """Copies of a table's hottest rows, side by side. It holds no edges, so it cannot change a sample."""

    path: Path
    nodes: Tensor  # the node of each row
    rows: NodeSet  # finds a node's row
    has_own_rows: bool = False  # whether it has rows of this machine's nodes too


class Traffic:
    """Counts the bytes that a worker fetches from other machines."""

    def __init__(self) -> None:
        self._bytes = 0
        self._lock = threading.Lock()

    def add(self, count: int) -> None:
        with self._lock:
            self._bytes += count

    def take(self) -> int:
        """The bytes since the last call."""
        taken = self._bytes
        self.add(-taken)
        return taken


class Machines:
    """Which machine owns each node, and the connections to the other machines."""

    def __init__(self, here: int, owned: Sequence[Ranges], peers: Mapping[int, Peer]) -> None:
        self.here = here  # this machine's number
        self.peers = peers  # all other machines
        self.traffic = Traffic()
        self._count = len(owned)
        starts = []
        for machine, nodes in enumerate(owned):
            starts += [(node_range.start, machine) for node_range in nodes.ranges]
        starts.sort()
        self._starts = torch.tensor([start for start, _ in starts[1:]], dtype=torch.int32)
        self._owners = torch.tensor([machine for _, machine in starts], dtype=torch.int16)  # sorts fastest

    def owners(self, nodes: Tensor) -> Tensor:
        """Each node's machine. A request's new nodes belong to the machine that owns the last stored node."""
        starts = self._starts.to(nodes.device, non_blocking=True)
        owners = self._owners.to(nodes.device, non_blocking=True)
        return owners.index_select(0, torch.bucketize(nodes, starts, right=True, out_int32=True))

    def shares(self, nodes: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
        """Each machine's nodes, and the place of each node when those lists are joined."""
        owners = self.owners(nodes)
        order = owners.argsort(stable=True)
        places = torch.empty_like(order, dtype=torch.int32)
        places[order] = torch.arange(len(order), dtype=torch.int32, device=order.device)
        counts = torch.bincount(owners, minlength=self._count).tolist()
        return nodes.index_select(0, order).split(counts), places


class RemoteEdges:
    """An `EdgeSource` for the whole graph. It asks all peers, and draws its share while they answer."""

    def __init__(self, local: LocalEdges, machines: Machines) -> None:
        self.size = local.size
        self.device = local.device
        self.metagraph = local.metagraph
        self._local = local
        self._machines = machines

    @property
    def largest_span(self) -> int:
        return max([self._local.largest_span, *(peer.largest_span for peer in self._machines.peers.values())])

    def types(self, nodes: Tensor) -> Tensor:
        return self._local.types(nodes)

    def neighbours(
        self, nodes: Tensor, draw: Draw, edge_types: Tensor | None, until: Tensor | None = None
    ) -> Neighbours:
        here = self._machines.here
        shares, places = self._machines.shares(nodes)
        spans = [{"nodes": share} for share in shares]
        for name, values in {"edge_types": edge_types, "until": until}.items():
            if values is not None:
                in_order = values.new_empty(len(values)).index_copy_(0, places.long(), values)
                for span_arrays, share in zip(
                    spans, in_order.split([len(share) for share in shares]), strict=True
                ):
                    span_arrays[name] = share
        waits = {
            machine: peer.neighbours(
                {name: values.cpu().numpy() for name, values in spans[machine].items()},
                draw.reseeded(machine),
                self._local.hides_nodes,
            )
            for machine, peer in self._machines.peers.items()
            if len(shares[machine])
        }
        details = spans[here].get("edge_types"), spans[here].get("until")
        answers = {here: self._local.neighbours(shares[here], draw.reseeded(here), *details)}
        if not waits:
            return answers[here]
        for machine, wait in waits.items():
            arrays = wait()
            self._machines.traffic.add(sum(array.nbytes for array in arrays.values()))
            fields: dict[str, Any] = {name: shared(array) for name, array in arrays.items()}
            answers[machine] = Neighbours(**fields).to(self.device)
        return Neighbours.join([answers[machine] for machine in sorted(answers)]).take(places)

    def degrees(self, nodes: Tensor) -> Tensor:
        return self.neighbours(nodes, COUNT, None).degrees


def are_remote(shard: Shard, nodes: Tensor) -> Tensor:
    """For each node, whether another machine owns it."""
    is_remote = torch.ones(len(nodes), dtype=torch.bool)
    for node_range in shard.nodes.ranges:
        is_outside = nodes < node_range.start
        if node_range.stop < shard.graph_size:  # the last range goes on into a request's nodes
            is_outside |= nodes >= node_range.stop
        is_remote &= is_outside
    return is_remote


class RemoteRows:
    """All machines' rows, on the host. Own and cached rows stay in their files, and others are fetched."""

    def __init__(self, local: LocalRows, machines: Machines, caches: Mapping[NodeTable, Cache]) -> None:
        self._caches = caches
        self._local = local
        self._machines = machines
        self._regions = OpenTables[Region]()

    def _region(self, table: NodeTable) -> Region:
        """One table of this machine's rows, then the cached rows, then room for fetched ones."""
        files = self._local.files_of(table)
        if table in self._caches:
            files.append(self._caches[table].path)
        spare_rows = _SPARE_GRAPHS * max(self._local.shard.graph_size, 1 << 16)
        local_rows = self._local.values(table).numpy()
        return Region(files, local_rows.shape[1], spare_rows, local_rows.dtype)

    def read(self, table: NodeTable, nodes: Tensor) -> NodeRows:
        region = self._regions.get(table, self._region)
        index = self._local.rows_of(table, nodes)
        misses = are_remote(self._local.shard, nodes).nonzero()[:, 0]
        if cache := self._caches.get(table):
            cache_start = region.starts[-2]
            cached = cache.rows.places(nodes.index_select(0, misses))
            if cache.has_own_rows:
                places = cache.rows.places(nodes)
                index = torch.where(places < 0, index, places + cache_start)
            index.index_copy_(0, misses, cached + cache_start)
            misses = misses[cached < 0]
        wanted, repeats = distinct(nodes.index_select(0, misses))
        shares, places = self._machines.shares(wanted)
        values, spare = region.lend(len(wanted))
        fetched = values[spare.start : spare.stop]
        targets = fetched.split([len(share) for share in shares])
        waits = [
            peer.rows(table, shares[machine].numpy(), into=targets[machine].numpy())
            for machine, peer in self._machines.peers.items()
            if len(shares[machine])
        ]
        index.index_copy_(0, misses, places.index_select(0, repeats) + spare.start)
        for wait in waits:
            wait()
        page_in(values, index)
        self._machines.traffic.add(fetched.nbytes)
        return NodeRows(values, index)
