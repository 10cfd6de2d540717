"""The whole graph, seen from one of several machines."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dist_gnn.graph.device import DeviceGraph
from dist_gnn.graph.interface import FEATURES, Neighbours, NodeTable, Rows
from dist_gnn.graph.local import LocalGraph, shared
from dist_gnn.graph.peer import Answer, Peer, Request
from dist_gnn.kernels.relabel import distinct
from dist_gnn.kernels.sample import COUNT, Draw
from dist_gnn.store.view import View


@dataclass(frozen=True)
class Cache:
    """Copies of other machines' features. It holds no edges, so it cannot change a sample."""

    rows: Tensor  # (graph nodes,) each node's row in the cache, or -1
    read: Callable[[Tensor], Rows]  # by those rows


class Traffic:
    """Counts the bytes that a worker fetches from other machines."""

    def __init__(self) -> None:
        self._bytes = 0

    def add(self, answer: Answer) -> None:
        self._bytes += sum(array.nbytes for array in answer if array is not None)

    def take(self) -> int:
        """The bytes since the last call."""
        taken = self._bytes
        self._bytes -= taken
        return taken


@dataclass(frozen=True)
class Machines:
    own: int
    starts: Sequence[int]  # each machine's first node
    peers: Sequence[Peer]
    traffic: Traffic


def _grouped(nodes: Tensor, holders: Tensor, count: int) -> tuple[tuple[Tensor, ...], Tensor]:
    """Each holder's nodes, and the place of each node when those lists are joined."""
    order = holders.argsort(stable=True)
    places = torch.empty_like(order, dtype=torch.int32)
    places[order] = torch.arange(len(order), dtype=torch.int32, device=order.device)
    return nodes.index_select(0, order).split(torch.bincount(holders, minlength=count).tolist()), places


class RemoteGraph:
    """Asks every peer at once, and does its own share while they answer."""

    def __init__(
        self, local: LocalGraph | DeviceGraph, view: View, machines: Machines, cache: Cache | None = None
    ) -> None:
        self.size = local.size
        self.device = local.device
        self._local = local
        self._view = view
        self._machines = machines
        self._cache = cache
        self._starts = torch.tensor(machines.starts[1:], dtype=torch.int32, device=self.device)

    def _owners(self, nodes: Tensor) -> Tensor:
        return torch.bucketize(nodes, self._starts, right=True, out_int32=True).short()  # short sorts fastest

    def _ask(
        self, shares: Sequence[Tensor], wanted: Callable[[int], Draw | NodeTable]
    ) -> dict[int, Callable[[], Answer]]:
        return {
            machine: peer.ask(Request(self._view, shares[machine].cpu().numpy(), wanted(machine)))
            for machine, peer in enumerate(self._machines.peers)
            if machine != self._machines.own and len(shares[machine])
        }

    def _collect(self, wait: Callable[[], Answer]) -> list[Any]:
        answer = wait()
        self._machines.traffic.add(answer)
        return [None if array is None else shared(array).to(self.device) for array in answer]

    def neighbours(self, nodes: Tensor, draw: Draw) -> Neighbours:
        own = self._machines.own
        shares, places = _grouped(nodes, self._owners(nodes), len(self._machines.peers))
        waits = self._ask(shares, draw.reseeded)
        pieces = {own: self._local.neighbours(shares[own], draw.reseeded(own))}
        if not waits:
            return pieces[own]
        pieces |= {machine: Neighbours(*self._collect(wait)) for machine, wait in waits.items()}
        return Neighbours.join([pieces[machine] for machine in sorted(pieces)]).take(places)

    def degrees(self, nodes: Tensor) -> Tensor:
        return self.neighbours(nodes, COUNT).degrees

    def read(self, table: NodeTable, nodes: Tensor) -> Rows:
        own = self._machines.own
        in_cache = len(self._machines.peers)  # the cache counts as one holder more
        cache = self._cache if table == FEATURES else None
        nodes, index = distinct(nodes)
        holders = self._owners(nodes)
        if cache is not None:
            holders.masked_fill_(cache.rows.index_select(0, nodes) >= 0, in_cache)
        shares, places = _grouped(nodes, holders, in_cache + 1)
        waits = self._ask(shares, lambda _: table)
        near = {own: self._local.read(table, shares[own])}
        if cache is not None:
            near[in_cache] = cache.read(cache.rows.index_select(0, shares[in_cache]))
        values = near[own].table.new_empty(len(nodes), near[own].table.shape[1])
        targets = values.split([len(share) for share in shares])
        for holder, rows in near.items():
            torch.index_select(rows.table, 0, rows.index, out=targets[holder])
        for machine, wait in waits.items():
            targets[machine].copy_(*self._collect(wait))
        return Rows(values, places.index_select(0, index))
