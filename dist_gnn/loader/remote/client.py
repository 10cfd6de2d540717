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

_SPARE_GRAPHS = 64  # so many reads of every remote node may be in use at once


@dataclass(frozen=True)
class Cache:
    """Copies of a table's hottest rows, side by side. It holds no edges, so it cannot change a sample."""

    path: Path
    nodes: Tensor  # of its rows
    rows: NodeSet  # finds them
    has_own_rows: bool = False  # besides other machines'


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
    def __init__(self, own: int, owned: Sequence[Ranges], peers: Mapping[int, Peer]) -> None:
        self.own = own
        self.peers = peers  # all other machines
        self.traffic = Traffic()
        self._count = len(owned)
        runs = sorted((run.start, machine) for machine, nodes in enumerate(owned) for run in nodes.runs)
        self._starts = torch.tensor([start for start, _ in runs[1:]], dtype=torch.int32)
        self._owners = torch.tensor([machine for _, machine in runs], dtype=torch.int16)  # sorts fastest

    def shares(self, nodes: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
        """Each machine's nodes, and the place of each node when those lists are joined.

        A request's nodes belong to whoever has the last stored one.
        """
        starts, owners = (each.to(nodes.device, non_blocking=True) for each in (self._starts, self._owners))
        owners = owners.index_select(0, torch.bucketize(nodes, starts, right=True, out_int32=True))
        order = owners.argsort(stable=True)
        places = torch.empty_like(order, dtype=torch.int32)
        places[order] = torch.arange(len(order), dtype=torch.int32, device=order.device)
        counts = torch.bincount(owners, minlength=self._count).tolist()
        return nodes.index_select(0, order).split(counts), places


class RemoteEdges:
    """Asks every peer at once, and does its own share while they answer."""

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
        own = self._machines.own
        shares, places = self._machines.shares(nodes)
        spans = [{"nodes": share} for share in shares]
        for name, values in {"edge_types": edge_types, "until": until}.items():
            if values is not None:
                in_order = values.new_empty(len(values)).index_copy_(0, places.long(), values)
                for asked, share in zip(spans, in_order.split([len(share) for share in shares]), strict=True):
                    asked[name] = share
        waits = {
            machine: peer.neighbours(
                {name: values.cpu().numpy() for name, values in spans[machine].items()},
                draw.reseeded(machine),
                self._local.hides_nodes,
            )
            for machine, peer in self._machines.peers.items()
            if len(shares[machine])
        }
        details = spans[own].get("edge_types"), spans[own].get("until")
        pieces = {own: self._local.neighbours(shares[own], draw.reseeded(own), *details)}
        if not waits:
            return pieces[own]
        for machine, wait in waits.items():
            arrays = wait()
            self._machines.traffic.add(sum(array.nbytes for array in arrays.values()))
            fields: dict[str, Any] = {name: shared(array) for name, array in arrays.items()}
            pieces[machine] = Neighbours(**fields).to(self.device)
        return Neighbours.join([pieces[machine] for machine in sorted(pieces)]).take(places)

    def degrees(self, nodes: Tensor) -> Tensor:
        return self.neighbours(nodes, COUNT, None).degrees


def are_remote(shard: Shard, nodes: Tensor) -> Tensor:
    is_remote = torch.ones(len(nodes), dtype=torch.bool)
    for run in shard.nodes.runs:
        is_outside = nodes < run.start
        if run.stop < shard.graph_size:  # the last run goes on into a request's nodes
            is_outside |= nodes >= run.stop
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
        files = [*self._local.files_of(table), *([self._caches[table].path] if table in self._caches else [])]
        spare_rows = _SPARE_GRAPHS * max(self._local.shard.graph_size, 1 << 16)
        own = self._local.values(table).numpy()
        return Region(files, own.shape[1], spare_rows, own.dtype)

    def read(self, table: NodeTable, nodes: Tensor) -> NodeRows:
        region = self._regions.get(table, self._region)
        index = self._local.rows_of(table, nodes)
        misses = are_remote(self._local.shard, nodes).nonzero()[:, 0]
        if cache := self._caches.get(table):
            cached = cache.rows.places(nodes.index_select(0, misses))
            if cache.has_own_rows:
                places = cache.rows.places(nodes)
                index = torch.where(places < 0, index, places + region.starts[-2])
            index.index_copy_(0, misses, cached + region.starts[-2])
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
