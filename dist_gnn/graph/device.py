"""A shard on a GPU: all of it where it fits, and otherwise its edges and its hottest rows."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from dist_gnn.graph.interface import NodeRows, NodeTable, RowSource
from dist_gnn.graph.local import LocalRows, nodes_in, shared
from dist_gnn.kernels.node_set import NodeSet
from dist_gnn.kernels.relabel import distinct

_SHARE_OF_FREE = 0.7  # the rest is for batches and activations
_UPLOAD_VALUES = 1 << 24


def room_on(device: torch.device) -> float:
    return _SHARE_OF_FREE * torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else float("inf")


@dataclass(frozen=True)
class _Resident:
    values: Tensor  # the last row stands for all cold ones
    slots: NodeSet | None  # None if every node is here

    @classmethod
    def upload(
        cls, host: RowSource, table: NodeTable, hot: Tensor, graph_size: int, device: torch.device
    ) -> "_Resident":
        like = host.read(table, hot[:0]).table
        width = like.shape[1]
        values = torch.zeros(len(hot) + 1, width, dtype=like.dtype, device=device)
        step = max(1, _UPLOAD_VALUES // width)
        for nodes, rows in zip(hot.split(step), values[:-1].split(step), strict=True):
            rows.copy_(host.read(table, nodes).as_stored())
        return cls(values, NodeSet.from_nodes(hot, graph_size).to(device) if len(hot) < graph_size else None)


class DeviceRows:
    """Each table's `hot` rows stay on the device. Others come through pinned memory when read."""

    def __init__(
        self, host: RowSource, hot: dict[NodeTable, Tensor], graph_size: int, device: torch.device
    ) -> None:
        self._host = host
        self._device = device
        self._resident = {
            table: _Resident.upload(host, table, own, graph_size, device) for table, own in hot.items()
        }

    def _uploaded(self, table: NodeTable, nodes: Tensor) -> Tensor:
        rows = self._host.read(table, nodes.cpu())
        shape = (len(nodes), rows.table.shape[1])
        staged = torch.empty(shape, dtype=rows.table.dtype, pin_memory=self._device.type == "cuda")
        return torch.index_select(rows.table, 0, rows.index, out=staged).to(self._device, non_blocking=True)

    def read(self, table: NodeTable, nodes: Tensor) -> NodeRows:
        resident = self._resident.get(table)
        if resident and resident.slots is None:
            return NodeRows(resident.values, nodes)
        nodes, index = distinct(nodes)
        if not resident or resident.slots is None:
            return NodeRows(self._uploaded(table, nodes), index)
        slots = resident.slots.places(nodes, absent=len(resident.values) - 1)
        cold = (slots == len(resident.values) - 1).nonzero()[:, 0]
        values = resident.values.index_select(0, slots)
        return NodeRows(values.index_copy_(0, cold, self._uploaded(table, nodes[cold])), index)


@dataclass(frozen=True)
class Placement:
    device: torch.device
    edges: dict[str, Tensor]  # empty if they stay on the host
    rows: DeviceRows
    share: float  # of the machine's rows, on the device

    @classmethod
    def choose(
        cls,
        local: LocalRows,
        host: RowSource,
        table: NodeTable,
        cached: Tensor,
        device: torch.device,
        share: float | None,
        heat: Callable[[], Tensor],
    ) -> "Placement":
        """The edges go to the device first, then the own rows that `heat` ranks highest, then the `cached`.

        `share` says how many of the own rows; by default, as many as fit.
        """
        shard = local.shard
        room = room_on(device)
        edges = {}
        if shard.training_edges.size <= room:
            edges = {name: shared(array).to(device) for name, array in shard.training_edges.arrays.items()}
            room -= shard.training_edges.size
        hot = nodes_in(shard.nodes)
        rows_that_fit = room / local.row_bytes(table)
        if share is None:
            share = min(1.0, rows_that_fit / max(1, len(hot)))
        if share < 1:
            hot = hot[heat().topk(int(share * len(hot)), sorted=False).indices]
        elif len(hot) + len(cached) <= rows_that_fit:
            hot = torch.cat([hot, cached])
        rows = DeviceRows(host, local.by_table(table, hot.sort().values), shard.graph_size, device)
        return cls(device, edges, rows, share)
