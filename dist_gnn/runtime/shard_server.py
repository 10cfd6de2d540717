"""The process in which a worker's shard server runs, so that serving never holds up that worker's Python."""

from collections.abc import Callable

import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from dist_gnn.graph.peer import Address
from dist_gnn.graph.server import ShardServer
from dist_gnn.kernels.allocator import keep_freed_memory
from dist_gnn.kernels.backend import uses_dgl
from dist_gnn.store.scratch import Scratch
from dist_gnn.store.shard import Shard


@ray.remote(num_cpus=0)
class ShardActor:
    def __init__(self) -> None:
        keep_freed_memory()
        torch.set_num_threads(1)
        self._server = ShardServer(ray.util.get_node_ip_address())

    def open(self, shard: Shard, scratch: Scratch) -> Address:
        if not shard.has_all_edges:
            uses_dgl(torch.device("cpu"))  # import it before anyone waits for a draw
        return self._server.open(shard, scratch)


def start_server() -> Callable[[Shard, Scratch], Address]:
    """On this machine. It dies with the worker that starts it."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    actor = ShardActor.options(scheduling_strategy=here).remote()  # type: ignore[attr-defined]
    return lambda shard, scratch: ray.get(actor.open.remote(shard, scratch))
