"""What each Ray Train worker runs: it joins the other workers, and then runs the job."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import psutil
import ray
import ray.train
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from dist_gnn.config import ClusterConfig
from dist_gnn.errors import Outage, UserError
from dist_gnn.events import Advanced, listening
from dist_gnn.failures import Failure, WorkersFailed
from dist_gnn.files.scratch import Scratch
from dist_gnn.kernels.backend import uses_dgl
from dist_gnn.kernels.hardware import keep_freed_memory
from dist_gnn.loader.remote.server import Address, ShardServer
from dist_gnn.loader.shard.shard import Shard
from dist_gnn.loader.worker import Worker
from dist_gnn.runtime.capacity import has_gpu
from dist_gnn.runtime.ray_internals import usable_memory
from dist_gnn.runtime.workers.process_group import join_group
from dist_gnn.runtime.workers.supervisor import Finished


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
    """Start a shard server on this machine. The server dies with the worker that starts it."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    actor = ShardActor.options(scheduling_strategy=here).remote()  # type: ignore[attr-defined]
    return lambda shard, scratch: ray.get(actor.open.remote(shard, scratch))


_PROGRESS_SECONDS = 0.2


class _DriverChannel:
    """Sends messages to the driver, in order."""

    def __init__(self, supervisor: Any) -> None:
        self._supervisor = supervisor
        self._in_flight: list[Any] = []
        self._advanced_at = 0.0

    def send(self, message: object) -> None:
        ray.get(self._in_flight)
        ray.get(self._supervisor.post.remote(message))

    def advance(self, event: Advanced) -> None:
        """Report progress without waiting. The event is dropped if the previous report is still in flight."""
        if time.monotonic() - self._advanced_at >= _PROGRESS_SECONDS:
            self._advanced_at = time.monotonic()
            if not ray.wait(self._in_flight, timeout=0)[1]:
                self._in_flight = [self._supervisor.post.remote(event)]


class _Relay(logging.Handler):
    """Sends log records to the driver."""

    def __init__(self, send: Callable[[object], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send(record)


def _device() -> torch.device:
    if not has_gpu():
        return torch.device("cpu")
    from ray.train.torch import get_device

    torch.cuda.set_device(get_device())
    return get_device()


def _threads(cluster: ClusterConfig, local_workers: int) -> int:
    """The threads of one worker: `cluster.cpus`, or else an even share of its machine's cores."""
    if cluster.cpus != "auto":
        return cluster.cpus
    here = ray.get_runtime_context().get_node_id()
    offered = next(node["Resources"]["CPU"] for node in ray.nodes() if node["NodeID"] == here)
    allowed = len(psutil.Process().cpu_affinity()) if hasattr(psutil.Process, "cpu_affinity") else offered
    return max(1, int(min(offered, allowed)) // local_workers)


def _join_workers(cluster: ClusterConfig, send: Callable[[object], None]) -> Worker:
    """Join the process group, and find out which workers share this machine."""
    device = _device()
    host = f"{ray.util.get_node_ip_address()} {ray.get_runtime_context().get_node_id()}"
    worker = Worker.in_group(join_group(device), host, Scratch(cluster.scratch), device)
    torch.set_num_threads(_threads(cluster, worker.workers_per_machine[worker.machine]))
    serve = start_server() if worker.machines > 1 else None
    return replace(worker, send=send, serve=serve, memory=usable_memory())


def work(job: Any, cluster: ClusterConfig, supervisor: Any) -> None:
    """Run the job on this worker. The first worker sends the logs and the result to the driver."""
    post = _DriverChannel(supervisor)
    try:
        worker = replace(_join_workers(cluster, post.send), failures=ray.get(supervisor.failures.remote()))
        is_first = worker.group.rank == 0
        log = logging.getLogger("dist_gnn")
        log.propagate = False
        log.setLevel(logging.INFO)
        log.addHandler(_Relay(post.send) if is_first else logging.NullHandler())
        with listening(post.advance if is_first else lambda _: None):
            result = ray.cloudpickle.loads(ray.get(job))(worker)
        if is_first:
            post.send(Finished(result))
    except UserError as error:  # starting again would not help
        post.send(Finished(error=error))
    except (Exception, SystemExit) as error:
        where = f"worker {ray.train.get_context().get_world_rank()}, on {ray.util.get_node_ip_address()}"
        outage = error if isinstance(error, Outage) else None
        raise WorkersFailed(Failure.from_error(error, where), outage=outage) from error
