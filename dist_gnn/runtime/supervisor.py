"""The actor that runs Ray Train and relays the workers' messages to the driver.

It owns Train's controller, which owns the workers, so killing it ends the whole job. Neither it nor
the controller imports torch: the job passes through both as bytes.
"""

import queue
import tempfile
from dataclasses import dataclass
from typing import Any

import ray

from dist_gnn.config import ClusterConfig
from dist_gnn.errors import Outage
from dist_gnn.runtime.capacity import ResourceRequest

# Allocator settings that complete `keep_freed_memory`. glibc reads them only when a process starts.
ALLOCATOR = {
    # Ray trains on a thread that would keep its own arena, and so map every large block afresh.
    "MALLOC_ARENA_MAX": "1",
    # The slivers cut off an aligned block stay in these caches, and keep freed blocks from merging.
    # One entry stays: DGL allocates for each row that it samples, and its threads would queue for the arena.
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=1:glibc.malloc.mxfast=0",
}


@dataclass(frozen=True)
class Finished:
    """The last message: what the job returned, or else why it did not."""

    result: Any = None
    error: Exception | None = None


ENVIRONMENT = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_WORKER_HEALTH_CHECK_TIMEOUT_S": "40",  # a machine that vanishes closes no socket
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "15",  # then it counts the machines again, and retries
    "RAY_TRAIN_METRICS_ENABLED": "0",
}


def _work(arguments: dict[str, Any]) -> None:
    from dist_gnn.runtime.worker import work

    work(**arguments)


def failure_config(cluster: ClusterConfig) -> Any:
    """Restart freely after a machine is drained, unless `max_failures` is 0, which forbids all restarts."""
    from ray.train import FailureConfig

    return FailureConfig(cluster.max_failures, max_preemption_failures=-1 if cluster.max_failures else 0)


@ray.remote(num_cpus=0, max_concurrency=256)
class Supervisor:
    def __init__(self) -> None:
        self._messages = queue.Queue[Any](16)  # a full queue holds back workers that send predictions

    def post(self, message: object) -> None:
        self._messages.put(message)

    def collect(self, seconds: float) -> list[object]:
        try:
            first = self._messages.get(timeout=seconds)
        except queue.Empty:
            return []
        return [first, *(self._messages.get() for _ in range(self._messages.qsize()))]

    def fit(self, job: list[Any], cluster: ClusterConfig, request: ResourceRequest) -> None:
        from ray.train import RunConfig, ScalingConfig, TrainingFailedError
        from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

        from dist_gnn.runtime.backend import SharedGpus

        supervisor = ray.get_runtime_context().current_actor
        with tempfile.TemporaryDirectory() as unused:  # checkpoints are ours, and go straight to the output
            trainer = DataParallelTrainer(
                _work,
                train_loop_config={"job": job[0], "cluster": cluster, "supervisor": supervisor},
                backend_config=SharedGpus(),
                scaling_config=ScalingConfig(
                    num_workers=request.most
                    if request.least == request.most
                    else (request.least, request.most),
                    use_gpu=request.uses_gpus,
                    resources_per_worker=request.resources,
                    # GPUs on one machine share a shard and a fast link. CPU workers gain cores by spreading.
                    placement_strategy="PACK" if request.uses_gpus else "SPREAD",
                ),
                run_config=RunConfig(
                    storage_path=unused,
                    failure_config=failure_config(cluster),
                    worker_runtime_env={"env_vars": ALLOCATOR},
                ),
            )
            try:
                trainer.fit()
            except TrainingFailedError as error:
                causes = getattr(error, "worker_failures", {}).values()
                outages = [cause for cause in causes if isinstance(cause, Outage)]
                self.post(Finished(error=outages[0] if outages else RuntimeError(str(error))))
