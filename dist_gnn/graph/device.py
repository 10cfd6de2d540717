"""A shard on a GPU: all of it where it fits, and otherwise its structure and its hottest features."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from dist_gnn.graph.interface import Neighbours, Rows, StateTable
from dist_gnn.graph.local import LocalGraph, shared
from dist_gnn.kernels.relabel import distinct
from dist_gnn.kernels.sample import Draw
from dist_gnn.store.scratch import Scratch
from dist_gnn.store.shard import Shard

_SHARE_OF_FREE = 0.7  # the rest is for batches and activations
_UPLOAD_VALUES = 1 << 24


def room_on(device: torch.device) -> float:
    return _SHARE_OF_FREE * torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else float("inf")


class FeatureTable:
    """The `hot` rows stay on the device, or all of them. Others come through pinned memory when read."""

    def __init__(self, table: Tensor, device: torch.device, hot: Tensor | None) -> None:
        self._host, self._slots = table, None
        if hot is None:
            self._resident = table.to(device)
            return
        self._resident = table.new_zeros(
            len(hot) + 1, table.shape[1], device=device
        )  # slot 0 is for cold rows
        step = max(1, _UPLOAD_VALUES // table.shape[1])
        for start in range(0, len(hot), step):
            self._resident[1 + start : 1 + start + step] = table.index_select(0, hot[start : start + step])
        slots = torch.zeros(len(table), dtype=torch.int32)
        slots[hot] = torch.arange(1, len(hot) + 1, dtype=torch.int32)
        self._slots = slots.to(device)

    def read(self, rows: Tensor, degrees: Tensor) -> Rows:
        if self._slots is None:
            return Rows((self._resident, degrees), rows, gathered=False)
        rows, index = distinct(rows)
        slots = self._slots.index_select(0, rows)
        cold = (slots == 0).nonzero()[:, 0]
        wanted, features = rows[cold].cpu(), self._resident.index_select(0, slots)
        staged = torch.empty(len(cold), features.shape[1], pin_memory=features.is_cuda)
        torch.index_select(self._host, 0, wanted, out=staged)
        features.index_copy_(0, cold, staged.to(features.device, non_blocking=True))
        return Rows((features, degrees.index_select(0, rows)), index, gathered=True)


class DeviceGraph:
    remote_bytes = 0

    def __init__(self, structure: LocalGraph, features: FeatureTable, device: torch.device) -> None:
        self.size, self.training, self.device = structure.size, structure.training, device
        self._structure, self._features, self._degrees = structure, features, structure.degrees.to(device)

    def neighbours(self, nodes: Tensor, draw: Draw) -> Neighbours:
        return self._structure.neighbours(nodes.to(self._structure.device), draw).to(self.device)

    def read(self, nodes: Tensor, state: StateTable | None = None) -> Rows:
        assert state is None, "whole-graph prediction keeps its state on the host"
        return self._features.read(nodes - self._structure.shard.nodes.start, self._degrees)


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
        """Structure goes first. `share` overrides what free memory allows; `heat` ranks the shard's rows."""
        arrays, room = {name: shared(array) for name, array in shard.arrays.items()}, room_on(device)
        features = arrays.pop("features")
        size = sum(array.nbytes for array in arrays.values())
        structure = {name: array.to(device) for name, array in arrays.items()} if size <= room else {}
        room -= size * bool(structure)
        share = min(1.0, room / max(1, features.nbytes)) if share is None else share
        hot = (
            None
            if share == 1
            else heat().topk(int(share * len(features)), sorted=False).indices.sort().values
        )
        return cls(
            shard,
            scratch,
            device,
            structure,
            FeatureTable(features, device, hot),
            share,
            room - share * features.nbytes,
        )

    def view(self, training: bool) -> DeviceGraph:
        return DeviceGraph(
            LocalGraph(self.shard, self.scratch, training, self.structure), self.features, self.device
        )
