"""The actor that runs Ray Train and relays the workers' messages to the driver.

It owns Train's controller, which owns the workers, so killing it ends the whole job. Neither it nor
the controller imports torch: the job passes through both as bytes.
"""

import gc
import queue
import tempfile
from dataclasses import dataclass, replace
from typing import Any

import ray

from dist_gnn.config import ClusterConfig
from dist_gnn.failures import Failure, WorkersFailed
from dist_gnn.runtime import ray_internals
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
    gc.set_threshold(*gc.get_threshold()[:2], 1000)  # full collections would slow the imports, as in `cli`
    from dist_gnn.runtime.workers.worker import work

    work(**arguments)


def failure_config(cluster: ClusterConfig) -> Any:
    """Restart freely after a machine is drained, unless `max_failures` is 0, which forbids all restarts."""
    from ray.train import FailureConfig

    return FailureConfig(cluster.max_failures, max_preemption_failures=-1 if cluster.max_failures else 0)


def _worker_errors(error: Exception) -> dict[int, Exception]:
    return getattr(error, "worker_failures", {})


def _failure(error: Exception | None) -> Failure:
    """Why Train ended the workers. A lost worker is the cause, or else the first worker to raise."""
    from ray.train.v2.api.exceptions import PreemptionError

    if error is None:
        return Failure("The cluster has room for another number of workers.")
    if isinstance(error, PreemptionError):
        return Failure("A machine was preempted or drained.", str(error))
    errors = _worker_errors(error)
    lost, raised = [], []
    for rank, worker_error in errors.items():
        if isinstance(worker_error, WorkersFailed):
            raised.append(worker_error.failure)
        else:
            cause = f"Worker {rank} was lost: it was killed, or its machine is gone."
            lost.append(Failure(cause, str(worker_error)))
    raised.sort(key=lambda failure: failure.time)
    first, *others = (lost + raised) or [Failure.from_error(error)]
    return replace(first, traceback="\nAlso: ".join([first.traceback, *(other.cause for other in others)]))


def _last_error(error: Exception, cluster: ClusterConfig) -> Exception:
    """The error that the driver raises once no restart is left."""
    for worker_error in _worker_errors(error).values():
        if isinstance(worker_error, WorkersFailed) and worker_error.outage:
            return worker_error.outage
    allowed = f"{cluster.max_failures} restart(s) allowed"
    return WorkersFailed(_failure(error), f"The workers failed, with {allowed}.")


@ray.remote(num_cpus=0, max_concurrency=256)
class Supervisor:
    def __init__(self) -> None:
        self._messages = queue.Queue[Any](16)  # a full queue holds back workers that send predictions
        self._failures = list[Failure]()

    def restarting(self, error: Exception | None) -> None:
        self._failures.append(_failure(error))
        self.post(self._failures[-1])

    def failures(self) -> list[Failure]:
        return self._failures

    def post(self, message: object) -> None:
        self._messages.put(message)

    def collect(self, seconds: float) -> list[object]:
        """The messages that are waiting. If there are none, wait up to `seconds` for one."""
        try:
            first = self._messages.get(timeout=seconds)
        except queue.Empty:
            return []
        return [first, *(self._messages.get() for _ in range(self._messages.qsize()))]

    def fit(self, job: list[Any], cluster: ClusterConfig, request: ResourceRequest) -> None:
        """Run the job under Ray Train. `job` holds one object reference, so that Ray does not fetch it."""
        from ray.train import RunConfig, ScalingConfig, TrainingFailedError
        from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

        from dist_gnn.runtime.workers.backend import SharedGpus

        supervisor = ray.get_runtime_context().current_actor
        workers = request.most if request.least == request.most else (request.least, request.most)
        with tempfile.TemporaryDirectory() as unused:  # checkpoints are ours, and go straight to the output
            trainer = DataParallelTrainer(
                _work,
                train_loop_config={"job": job[0], "cluster": cluster, "supervisor": supervisor},
                backend_config=SharedGpus(),
                scaling_config=ScalingConfig(
                    num_workers=workers,
                    use_gpu=request.uses_gpus,
                    resources_per_worker=request.resources,
                    # GPUs on one machine share a shard and a fast link. CPU workers gain cores by spreading.
                    placement_strategy="PACK" if request.uses_gpus else "SPREAD",
                ),
                run_config=RunConfig(
                    storage_path=unused,
                    failure_config=failure_config(cluster),
                    callbacks=[
                        ray_internals.on_restart(lambda why: ray.get(supervisor.restarting.remote(why)))
                    ],
                    worker_runtime_env={"env_vars": ALLOCATOR},
                ),
            )
            try:
                trainer.fit()
            except TrainingFailedError as error:
                self.post(Finished(error=_last_error(error, cluster)))
