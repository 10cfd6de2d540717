"""The actor that serves a machine's shard to the other machines."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from dist_gnn.graph.peer import Answer, Peer, Request, ShardServer
from dist_gnn.kernels.allocator import keep_freed_memory
from dist_gnn.kernels.backend import uses_dgl
from dist_gnn.store.scratch import Scratch
from dist_gnn.store.shard import Shard
from dist_gnn.workers.group import Group

_ANSWER_SECONDS = 50


@ray.remote(num_cpus=0, enable_task_events=False)
class ShardActor:
    def __init__(self) -> None:
        keep_freed_memory()
        torch.set_num_threads(1)
        uses_dgl(torch.device("cpu"))  # import it while the shard is being built

    def open(self, folder: Path, nodes: range, graph_nodes: int, scratch: Scratch) -> None:
        self._server = ShardServer(Shard.at(folder, nodes, graph_nodes), scratch)

    def answer(self, request: Request) -> Answer:
        return self._server.answer(request)


@dataclass(frozen=True)
class ActorPeer:
    actor: Any

    def ask(self, request: Request) -> Callable[[], Answer]:
        """A dead or silent server raises, which makes Ray Train start the workers again."""
        answer = self.actor.answer.remote(request)

        def wait() -> Answer:
            try:
                return ray.get(answer, timeout=_ANSWER_SECONDS)
            except TimeoutError as error:  # an OSError, which would pass for a fault of the disk
                raise RuntimeError(f"A shard server gave no answer in {_ANSWER_SECONDS} s.") from error

        return wait


def start_server() -> Any:
    """On this machine. It dies with the worker that starts it."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return ShardActor.options(scheduling_strategy=here).remote()  # type: ignore[attr-defined]


def connect(actor: Any | None, machine: int, group: Group, shard: Shard, scratch: Scratch) -> list[Peer]:
    """`actor` is given by one worker of each machine, if there are several machines."""
    if actor is not None:
        ray.get(actor.open.remote(shard.folder, shard.nodes, shard.graph_nodes, scratch))
    offers = group.gather(actor and (machine, ray.cloudpickle.dumps(actor)))
    return [ActorPeer(ray.cloudpickle.loads(handle)) for _, handle in sorted(filter(None, offers))]
