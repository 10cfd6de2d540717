"""The whole graph, seen from one of several machines."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dist_gnn.graph.device import DeviceGraph
from dist_gnn.graph.interface import Neighbours, Rows, StateTable
from dist_gnn.graph.local import LocalGraph, shared
from dist_gnn.graph.peer import Answer, NeighbourRequest, Peer, RowRequest
from dist_gnn.kernels.relabel import distinct
from dist_gnn.kernels.sample import Draw


@dataclass(frozen=True)
class Cache:
    """Copies of other machines' features and degrees. It holds no edges, so it cannot change a sample."""

    rows: Tensor  # (graph nodes,) each node's row in the cache, or -1
    read: Callable[[Tensor], Rows]  # by those rows


def _grouped(holders: Tensor, count: int) -> tuple[tuple[Tensor, ...], Tensor]:
    """The places of each holder's nodes; and for each node, where it stands when those are joined."""
    order = holders.argsort(stable=True)
    places = torch.empty_like(order, dtype=torch.int32)
    places[order] = torch.arange(len(order), dtype=torch.int32, device=order.device)
    return order.split(torch.bincount(holders, minlength=count).tolist()), places


class RemoteGraph:
    """Asks every peer at once, and does its own share while they answer."""

    def __init__(
        self,
        local: LocalGraph | DeviceGraph,
        machine: int,
        starts: Sequence[int],
        peers: Sequence[Peer],
        cache: Cache | None = None,
    ) -> None:
        self.size, self.device, self.remote_bytes = local.size, local.device, 0
        self._local, self._machine, self._peers, self._cache = local, machine, peers, cache
        self._starts = torch.tensor(starts[1:], dtype=torch.int32, device=self.device)

    def _owners(self, nodes: Tensor) -> Tensor:
        return torch.bucketize(nodes, self._starts, right=True, out_int32=True).short()  # short sorts fastest

    def _collect(self, wait: Callable[[], Answer]) -> list[Any]:
        answer = wait()
        self.remote_bytes += sum(array.nbytes for array in answer if array is not None)
        return [None if array is None else shared(array).to(self.device) for array in answer]

    def _others(self, shares: Sequence[Tensor]) -> list[int]:
        return [
            machine
            for machine in range(len(self._peers))
            if machine != self._machine and len(shares[machine])
        ]

    def neighbours(self, nodes: Tensor, draw: Draw) -> Neighbours:
        groups, places = _grouped(self._owners(nodes), len(self._peers))
        shares = [nodes.index_select(0, group) for group in groups]
        waits = {
            m: self._peers[m].ask(
                NeighbourRequest(self._local.training, shares[m].cpu().numpy(), draw.reseeded(m))
            )
            for m in self._others(shares)
        }
        pieces = {self._machine: self._local.neighbours(shares[self._machine], draw.reseeded(self._machine))}
        if not waits:
            return pieces[self._machine]
        pieces |= {machine: Neighbours(*self._collect(wait)) for machine, wait in waits.items()}
        return Neighbours.join([pieces[machine] for machine in sorted(pieces)]).take(places)

    def read(self, nodes: Tensor, state: StateTable | None = None) -> Rows:
        nodes, index = distinct(nodes)
        holders, cached = self._owners(nodes), len(self._peers)
        cache = self._cache if state is None else None
        if cache is not None:
            holders.masked_fill_(cache.rows.index_select(0, nodes) >= 0, cached)
        groups, places = _grouped(holders, cached + 1)
        shares = [nodes.index_select(0, group) for group in groups]
        waits = {
            m: self._peers[m].ask(RowRequest(self._local.training, shares[m].cpu().numpy(), state))
            for m in self._others(shares)
        }
        near = {self._machine: self._local.read(shares[self._machine], state)}
        if cache is not None:
            near[cached] = cache.read(cache.rows.index_select(0, shares[cached]))
        tables = tuple(table.new_empty(len(nodes), *table.shape[1:]) for table in near[self._machine].tables)
        slices = list(zip(*(table.split([len(share) for share in shares]) for table in tables), strict=True))
        for holder, rows in near.items():
            for table, target in zip(rows.tables, slices[holder], strict=True):
                torch.index_select(table, 0, rows.index, out=target)
        for machine, wait in waits.items():
            for values, target in zip(self._collect(wait), slices[machine], strict=True):
                target.copy_(values)
        return Rows(tables, places.index_select(0, index), gathered=True)
