"""A shard on a machine's GPUs: all of it where it fits, and otherwise its edges and its hottest rows.

A row is hot if sampling reads it often. The very hottest rows are replicated on every GPU.
The next hottest are pooled: each is on one GPU, and the other GPUs read it there.
The rest come from the host, through pinned memory.

Only a plain graph without times has its edges on a GPU. Spans, times and windows take hundreds of small steps
for a batch. On a GPU each would be a kernel launch, and many would wait for the size of the previous result.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dist_gnn.kernels.paging import page_in_range
from dist_gnn.kernels.records import by_type, to_device
from dist_gnn.kernels.sampling.node_set import NodeSet
from dist_gnn.kernels.sampling.relabel import distinct
from dist_gnn.loader.gpu.pool import can_pool, exchanged, on_this_machine
from dist_gnn.loader.shard.local import LocalRows, nodes_in, shared
from dist_gnn.loader.sources import NodeRows, NodeTable, RowSource
from dist_gnn.loader.worker import Worker

_SHARE_OF_FREE = 0.7  # the rest is for batches and activations
_LEAST_REPLICATED = 0.05  # the smallest share of a GPU's room for rows that goes to replicated rows
_UPLOAD_VALUES = 1 << 24


def room_on(device: torch.device) -> float:
    """The bytes of the device's memory that a shard may take."""
    return _SHARE_OF_FREE * torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else float("inf")


def divided(rows: int, room: int, gpus: int) -> tuple[int, int]:
    """The numbers of replicated rows and of pooled rows, if each GPU can hold `room` rows."""
    if rows <= room or gpus == 1:
        return min(rows, room), 0
    replicated = max(int(_LEAST_REPLICATED * room), (gpus * room - rows) // (gpus - 1))
    return replicated, min(rows - replicated, gpus * (room - replicated))


def _copied(host: RowSource, table: NodeTable, nodes: Tensor, device: torch.device) -> Tensor:
    """These nodes' rows on the device. A spare row follows, because CUDA cannot share an empty tensor."""
    like = host.read(table, nodes[:0]).table
    values = torch.zeros(len(nodes) + 1, like.shape[1], dtype=like.dtype, device=device)
    step = max(1, _UPLOAD_VALUES // like.shape[1])
    for chunk, rows in zip(nodes.split(step), values[:-1].split(step), strict=True):
        rows.copy_(host.read(table, chunk).values())
    return values


class _Tier(NamedTuple):
    """Some rows of a table that are on GPUs: either the replicated rows, or the pooled ones."""

    nodes: NodeSet | None  # None if the tier has every node of the graph
    shares: Sequence[Tensor]  # one for each GPU; the rows are dealt out to them in turn


class DeviceRows:
    """A `RowSource` that reads each row from the GPU that has it, or else from the host."""

    def __init__(
        self,
        host: RowSource,
        tiers: dict[NodeTable, list[_Tier]],
        device: torch.device,
        sampling: torch.device,
        is_whole: bool,
    ) -> None:
        """The rows are on `device`. Nodes are looked up on `sampling`, the device that has the edges.

        `is_whole` says that each table's first tier has all its rows.
        """
        self._is_whole = is_whole
        self._sampling = sampling
        self._host = host
        self._tiers = tiers
        self._device = device

    def _uploaded(self, table: NodeTable, nodes: Tensor) -> Tensor:
        """These nodes' rows, copied from the host through pinned memory."""
        rows = self._host.read(table, nodes.cpu())
        shape = (len(nodes), rows.table.shape[1])
        staged = torch.empty(shape, dtype=rows.table.dtype, pin_memory=self._device.type == "cuda")
        return torch.index_select(rows.table, 0, rows.index, out=staged).to(self._device, non_blocking=True)

    def read(self, table: NodeTable, nodes: Tensor) -> NodeRows:
        tiers = self._tiers.get(table, [])
        if tiers and self._is_whole:
            held, (values,) = tiers[0]
            return NodeRows(values, nodes if held is None else held.places(to_device(nodes, self._sampling)))
        nodes, index = distinct(to_device(nodes, self._sampling))
        if not tiers:
            return NodeRows(self._uploaded(table, nodes), index)
        # Find each node's holder, and its row there. Holder 0 is the host, and the shares count from 1.
        shares = list[Tensor]()
        holders, rows = torch.zeros_like(nodes), nodes
        for tier in tiers:
            places = nodes if tier.nodes is None else tier.nodes.places(nodes)
            holders = torch.where(places < 0, holders, 1 + len(shares) + places % len(tier.shares))
            rows = torch.where(places < 0, rows, places // len(tier.shares))
            shares += tier.shares
        (on_host, *on_gpus), order = by_type(holders, 1 + len(shares))
        values = shares[0].new_empty(len(nodes), shares[0].shape[1])
        host_target, *targets = values.split([len(group) for group in (on_host, *on_gpus)])
        for share, group, target in zip(shares, on_gpus, targets, strict=True):
            torch.index_select(share, 0, to_device(rows.index_select(0, group), self._device), out=target)
        if len(on_host):
            host_target.copy_(self._uploaded(table, nodes.index_select(0, on_host)))
        return NodeRows(values, order.int().index_select(0, index))


@dataclass(frozen=True)
class Placement:
    """The part of a shard that is on a worker's device."""

    device: torch.device
    edges: dict[str, Tensor]  # empty if they stay on the host
    rows: DeviceRows
    replicated: int  # the number of rows that are on every GPU of the machine
    pooled: int  # the number of rows that are on only one GPU

    @classmethod
    def choose(
        cls,
        worker: Worker,
        local: LocalRows,
        host: RowSource,
        table: NodeTable,
        cached: Tensor,
        share: float | None,
        heat: Callable[[], Tensor],
        beside_edges: int = 0,
    ) -> "Placement":
        """Fill the device: first the edges, then the shard's rows by falling `heat`, then the `cached` rows.

        `share` is the fraction of the shard's rows that a device holds; by default, as many as fit.
        `heat` returns how often each of the shard's rows is expected to be read.
        `beside_edges` is the number of bytes of other arrays that must be on the same device as the edges.
        Every worker calls this.
        """
        shard = local.shard
        device = worker.device
        gpus = worker.workers_per_machine[worker.machine] if can_pool(worker) else 1
        room = min(on_this_machine(room_on(device), worker))
        edges = {}
        arrays = shard.training_edges.arrays
        needed = shard.training_edges.size + beside_edges
        if needed <= room and shard.metagraph.is_plain and "times" not in arrays:
            edges = {name: page_in_range(shared(array)).to(device) for name, array in arrays.items()}
            room -= needed
        hot = nodes_in(shard.nodes)
        fitting = int(min(room / local.row_bytes(table), len(hot) + len(cached)))
        if share is not None:
            fitting = int(share * len(hot)) if share < 1 else max(fitting, len(hot))
        replicated, pooled = divided(len(hot) + len(cached), fitting, gpus)
        with worker.group.together():
            if replicated < len(hot):
                hot = hot[heat().argsort(descending=True, stable=True)]
            hot = torch.cat([hot, cached])
            replicated_nodes = local.by_table(table, hot[:replicated].sort().values)
            pooled_nodes = {}
            if pooled:
                pooled_nodes = local.by_table(table, hot[replicated : replicated + pooled].sort().values)
            replicas = {
                typed: _copied(host, typed, nodes, device) for typed, nodes in replicated_nodes.items()
            }
            pool_shares = [
                _copied(host, typed, nodes[worker.local_rank :: gpus], device)
                for typed, nodes in pooled_nodes.items()
            ]

        sampling = device if edges else torch.device("cpu")
        is_whole = replicated == shard.graph_size

        def tier(nodes: Tensor, shares: Sequence[Tensor]) -> _Tier:
            if is_whole and len(nodes) == shard.graph_size:
                return _Tier(None, shares)
            return _Tier(NodeSet.from_nodes(nodes, shard.graph_size).to(sampling), shares)

        tiers = {typed: [tier(nodes, [replicas[typed]])] for typed, nodes in replicated_nodes.items()}
        for typed, shares in zip(pooled_nodes, exchanged(pool_shares, worker), strict=True):
            tiers[typed].append(tier(pooled_nodes[typed], shares))
        return cls(device, edges, DeviceRows(host, tiers, device, sampling, is_whole), replicated, pooled)
