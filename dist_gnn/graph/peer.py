"""What machines ask of each other, and how a shard answers."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Protocol

import numpy as np

from dist_gnn.graph.interface import StateTable
from dist_gnn.graph.local import LocalGraph, shared
from dist_gnn.kernels.sample import Draw
from dist_gnn.store.scratch import Scratch
from dist_gnn.store.shard import Shard

Answer = list[np.ndarray | None]  # NumPy arrays cross Ray's object store without a copy


@dataclass(frozen=True)
class NeighbourRequest:
    training: bool
    nodes: np.ndarray
    draw: Draw


@dataclass(frozen=True)
class RowRequest:
    training: bool
    nodes: np.ndarray
    state: StateTable | None


class Peer(Protocol):
    def ask(self, request: NeighbourRequest | RowRequest) -> Callable[[], Answer]:
        """Send the request at once. The function returned waits for its answer."""


class ShardServer:
    def __init__(self, shard: Shard, scratch: Scratch) -> None:
        self._views = {training: LocalGraph(shard, scratch, training) for training in (False, True)}

    def answer(self, request: NeighbourRequest | RowRequest) -> Answer:
        graph, nodes = self._views[request.training], shared(request.nodes)
        if isinstance(request, NeighbourRequest):
            found = graph.neighbours(nodes, request.draw)
            tensors = [getattr(found, field.name) for field in fields(found)]
            return [None if tensor is None else tensor.numpy() for tensor in tensors]
        rows = graph.read(nodes, request.state)
        return [rows.values(table).numpy() for table in range(len(rows.tables))]
