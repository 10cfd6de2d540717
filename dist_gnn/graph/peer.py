"""What machines ask of each other, and how a shard answers."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cache, partial
from typing import Protocol

import numpy as np

from dist_gnn.graph.interface import NodeTable
from dist_gnn.graph.local import LocalGraph, shared
from dist_gnn.kernels.sample import Draw
from dist_gnn.store.scratch import Scratch
from dist_gnn.store.shard import Shard
from dist_gnn.store.view import View

Answer = list[np.ndarray | None]  # NumPy arrays cross Ray's object store without a copy


@dataclass(frozen=True)
class Request:
    view: View
    nodes: np.ndarray
    wanted: Draw | NodeTable  # their neighbours, or their rows


class Peer(Protocol):
    def ask(self, request: Request) -> Callable[[], Answer]:
        """Sends the request at once. The function that it returns waits for the answer."""


class ShardServer:
    def __init__(self, shard: Shard, scratch: Scratch) -> None:
        self._graph_of = cache(partial(LocalGraph, shard, scratch))

    def answer(self, request: Request) -> Answer:
        graph = self._graph_of(request.view)
        nodes = shared(request.nodes)
        if isinstance(request.wanted, NodeTable):
            return [graph.read(request.wanted, nodes).values().numpy()]
        found = graph.neighbours(nodes, request.wanted)
        tensors = [getattr(found, field.name) for field in fields(found)]
        return [None if tensor is None else tensor.numpy() for tensor in tensors]
