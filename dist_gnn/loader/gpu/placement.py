"""A shard on a machine's GPUs: all of it where it fits, and otherwise its edges and its hottest rows.

The very hottest rows are on every GPU. The next are pooled: each is on one GPU, and the others read it there.
The rest come from the host, through pinned memory.

Only a plain graph without times has its edges on a GPU. Spans, times and windows take hundreds of small steps
for a batch, each of which would be a launch, and many of which would wait for the last one's size.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dist_gnn.kernels.paging import page_in_run
from dist_gnn.kernels.records import by_type, to_device
from dist_gnn.kernels.sampling.node_set import NodeSet
from dist_gnn.kernels.sampling.relabel import distinct
from dist_gnn.loader.gpu.pool import can_pool, exchanged, on_this_machine
from dist_gnn.loader.shard.local import LocalRows, nodes_in, shared
from dist_gnn.loader.sources import NodeRows, NodeTable, RowSource
from dist_gnn.loader.worker import Worker

_SHARE_OF_FREE = 0.7  # the rest is for batches and activations
_LEAST_REPLICATED = 0.05  # of a GPU's room for rows
_UPLOAD_VALUES = 1 << 24


def room_on(device: torch.device) -> float:
    return _SHARE_OF_FREE * torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else float("inf")


def divided(rows: int, room: int, gpus: int) -> tuple[int, int]:
    """How many rows are on every GPU, and how many are pooled, if each GPU has `room` for so many."""
    if rows <= room or gpus == 1:
        return min(rows, room), 0
    replicated = max(int(_LEAST_REPLICATED * room), (gpus * room - rows) // (gpus - 1))
    return replicated, min(rows - replicated, gpus * (room - replicated))


def _copied(host: RowSource, table: NodeTable, nodes: Tensor, device: torch.device) -> Tensor:
    """These nodes' rows on the device. One more row follows, since CUDA shares no empty tensor."""
    like = host.read(table, nodes[:0]).table
    values = torch.zeros(len(nodes) + 1, like.shape[1], dtype=like.dtype, device=device)
    step = max(1, _UPLOAD_VALUES // like.shape[1])
    for chunk, rows in zip(nodes.split(step), values[:-1].split(step), strict=True):
        rows.copy_(host.read(table, chunk).values())
    return values


class _Tier(NamedTuple):
    nodes: NodeSet | None  # None if it has every node of the graph
    pieces: Sequence[Tensor]  # the rows of its nodes are dealt out to these in turn


class DeviceRows:
    def __init__(
        self,
        host: RowSource,
        tiers: dict[NodeTable, list[_Tier]],
        device: torch.device,
        sampling: torch.device,
        is_whole: bool,
    ) -> None:
        """The rows are on `device`. Nodes are looked up on `sampling`, which has the edges.

        `is_whole` says that each table's first piece has all its rows.
        """
        self._is_whole = is_whole
        self._sampling = sampling
        self._host = host
        self._tiers = tiers
        self._device = device

    def _uploaded(self, table: NodeTable, nodes: Tensor) -> Tensor:
        rows = self._host.read(table, nodes.cpu())
        shape = (len(nodes), rows.table.shape[1])
        staged = torch.empty(shape, dtype=rows.table.dtype, pin_memory=self._device.type == "cuda")
        return torch.index_select(rows.table, 0, rows.index, out=staged).to(self._device, non_blocking=True)

    def read(self, table: NodeTable, nodes: Tensor) -> NodeRows:
        tiers = self._tiers.get(table, [])
        if tiers and self._is_whole:
            held, (piece,) = tiers[0]
            return NodeRows(piece, nodes if held is None else held.places(to_device(nodes, self._sampling)))
        nodes, index = distinct(to_device(nodes, self._sampling))
        if not tiers:
            return NodeRows(self._uploaded(table, nodes), index)
        pieces = list[Tensor]()
        holders, rows = torch.zeros_like(nodes), nodes  # 0 is the host, and the pieces count from 1
        for held, own in tiers:
            places = nodes if held is None else held.places(nodes)
            holders = torch.where(places < 0, holders, 1 + len(pieces) + places % len(own))
            rows = torch.where(places < 0, rows, places // len(own))
            pieces += own
        (cold, *shares), order = by_type(holders, 1 + len(pieces))
        values = pieces[0].new_empty(len(nodes), pieces[0].shape[1])
        staged, *targets = values.split([len(share) for share in (cold, *shares)])
        for piece, share, target in zip(pieces, shares, targets, strict=True):
            torch.index_select(piece, 0, to_device(rows.index_select(0, share), self._device), out=target)
        if len(cold):
            staged.copy_(self._uploaded(table, nodes.index_select(0, cold)))
        return NodeRows(values, order.int().index_select(0, index))


@dataclass(frozen=True)
class Placement:
    device: torch.device
    edges: dict[str, Tensor]  # empty if they stay on the host
    rows: DeviceRows
    replicated: int  # rows on each of the machine's GPUs
    pooled: int  # rows on one of them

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
        """The edges go to a device first, then the own rows that `heat` ranks highest, then the `cached`.

        `share` says how many of the own rows a device holds; by default, as many as fit.
        `beside_edges` counts the bytes of whatever else goes where the edges go.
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
            edges = {name: page_in_run(shared(array)).to(device) for name, array in arrays.items()}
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
            everywhere, in_pool = (
                local.by_table(table, nodes.sort().values)
                for nodes in (hot[:replicated], hot[replicated : replicated + pooled])
            )
            in_pool = in_pool if pooled else {}
            pieces = [_copied(host, *each, device) for each in everywhere.items()]
            own = [
                _copied(host, each, nodes[worker.local_rank :: gpus], device)
                for each, nodes in in_pool.items()
            ]

        sampling = device if edges else torch.device("cpu")
        is_whole = replicated == shard.graph_size

        def tier(nodes: Tensor, pieces: Sequence[Tensor]) -> _Tier:
            if is_whole and len(nodes) == shard.graph_size:
                return _Tier(None, pieces)
            return _Tier(NodeSet.from_nodes(nodes, shard.graph_size).to(sampling), pieces)

        tiers = {
            each: [tier(everywhere[each], [piece])] for each, piece in zip(everywhere, pieces, strict=True)
        }
        for each, pool in zip(in_pool, exchanged(own, worker), strict=True):
            tiers[each].append(tier(in_pool[each], pool))
        return cls(device, edges, DeviceRows(host, tiers, device, sampling, is_whole), replicated, pooled)
