"""A shard on a GPU: all of it where it fits, and otherwise its structure and its hottest features."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from dist_gnn.graph.interface import FEATURES, Neighbours, NodeTable, Rows
from dist_gnn.graph.local import LocalGraph, shared
from dist_gnn.kernels.relabel import distinct
from dist_gnn.kernels.sample import Draw
from dist_gnn.store.scratch import Scratch
from dist_gnn.store.shard import Shard
from dist_gnn.store.view import View

_SHARE_OF_FREE = 0.7  # the rest is for batches and activations
_UPLOAD_VALUES = 1 << 24


def room_on(device: torch.device) -> float:
    return _SHARE_OF_FREE * torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else float("inf")


class FeatureTable:
    """The `hot` rows stay on the device, or all of them. Others come through pinned memory when read."""

    def __init__(self, table: Tensor, device: torch.device, hot: Tensor | None) -> None:
        self._host = table
        self._slots = None
        if hot is None:
            self._resident = table.to(device)
            return
        # Slot 0 stands for every row that is not hot.
        self._resident = table.new_zeros(len(hot) + 1, table.shape[1], device=device)
        step = max(1, _UPLOAD_VALUES // table.shape[1])
        for start in range(0, len(hot), step):
            self._resident[1 + start : 1 + start + step] = table.index_select(0, hot[start : start + step])
        slots = torch.zeros(len(table), dtype=torch.int32)
        slots[hot] = torch.arange(1, len(hot) + 1, dtype=torch.int32)
        self._slots = slots.to(device)

    def read(self, rows: Tensor) -> Rows:
        if self._slots is None:
            return Rows(self._resident, rows)
        rows, index = distinct(rows)
        slots = self._slots.index_select(0, rows)
        cold = (slots == 0).nonzero()[:, 0]
        wanted = rows[cold].cpu()
        features = self._resident.index_select(0, slots)
        staged = torch.empty(len(cold), features.shape[1], pin_memory=features.is_cuda)
        torch.index_select(self._host, 0, wanted, out=staged)
        features.index_copy_(0, cold, staged.to(features.device, non_blocking=True))
        return Rows(features, index)


class DeviceGraph:
    def __init__(self, structure: LocalGraph, features: FeatureTable, device: torch.device) -> None:
        self.size = structure.size
        self.device = device
        self._structure = structure
        self._features = features

    def neighbours(self, nodes: Tensor, draw: Draw) -> Neighbours:
        return self._structure.neighbours(nodes.to(self._structure.device), draw).to(self.device)

    def degrees(self, nodes: Tensor) -> Tensor:
        return self._structure.degrees(nodes.to(self._structure.device)).to(self.device)

    def read(self, table: NodeTable, nodes: Tensor) -> Rows:
        if table == FEATURES:
            return self._features.read(nodes - self._structure.shard.nodes.start)
        values = self._structure.read(table, nodes.cpu()).values()
        return Rows(values.to(self.device), torch.arange(len(nodes), dtype=torch.int32, device=self.device))


@dataclass(frozen=True)
class Placement:
    shard: Shard
    scratch: Scratch
    device: torch.device
    structure: dict[str, Tensor]  # empty if it stays on the host
    features: FeatureTable
    share: float  # of the features, on the device
    room: float  # bytes still free for others

    @classmethod
    def choose(
        cls,
        shard: Shard,
        scratch: Scratch,
        device: torch.device,
        share: float | None,
        heat: Callable[[], Tensor],
    ) -> "Placement":
        """The edges go to the device first, and then the features that `heat` ranks highest.

        `share` says how many of those; by default, as many as fit.
        """
        arrays = {name: shared(array) for name, array in shard.arrays.items()}
        features = arrays.pop("features")
        room = room_on(device)
        structure = {}
        if (size := sum(array.nbytes for array in arrays.values())) <= room:
            structure = {name: array.to(device) for name, array in arrays.items()}
            room -= size
        if share is None:
            share = min(1.0, room / max(1, features.nbytes))
        hot = None
        if share < 1:
            hot = heat().topk(int(share * len(features)), sorted=False).indices.sort().values
        table = FeatureTable(features, device, hot)
        return cls(shard, scratch, device, structure, table, share, room - share * features.nbytes)

    def graph(self, view: View) -> DeviceGraph:
        structure = LocalGraph(self.shard, self.scratch, view, self.structure)
        return DeviceGraph(structure, self.features, self.device)
