"""A `Pool` of Ray tasks, on CPUs that are reserved across the cluster's machines."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from dist_gnn.config import ClusterConfig
from dist_gnn.errors import Outage, UserError
from dist_gnn.pool import Item, Result
from dist_gnn.runtime.capacity import ResourceRequest
from dist_gnn.runtime.session import ray_session
from dist_gnn.runtime.waiting import PlacementWatch

_RETRIES = 5  # of a task whose worker was lost
_QUEUED = 4  # tasks for each worker, so that none waits for the driver


@ray.remote(num_cpus=1, max_retries=_RETRIES)
def _task(function: Callable[[Item], Result], item: Item) -> Result | UserError | Outage:
    try:
        return function(item)
    except (UserError, Outage) as error:
        return error


@dataclass(frozen=True)
class _RayPool:
    size: int
    task: Any
    watch: PlacementWatch

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
        results: list[Any] = []
        running: list[Any] = []
        try:
            for place in range(len(items)):
                while True:
                    for item in items[len(results) : len(results) + _QUEUED * self.size - len(running)]:
                        results.append(self.task.remote(function, item))
                        running.append(results[-1])
                    if results[place] not in running:
                        break
                    done, running = ray.wait(running, timeout=1)
                    if not done:
                        self.watch.check()
                yield _fetched(results[place])
                results[place] = None
        finally:
            for task in running:
                ray.cancel(task, force=True)
            ray.wait(running, num_returns=len(running), timeout=10)  # or they might write after the clean-up


def _fetched(task: Any) -> Any:
    try:
        result = ray.get(task)
    except (
        ray.exceptions.WorkerCrashedError,
        ray.exceptions.NodeDiedError,
        ray.exceptions.OutOfMemoryError,
    ) as error:
        raise Outage(
            f"A task lost its worker {_RETRIES + 1} times: {str(error).splitlines()[0]} "
            "If it ran out of memory, lower --memory or --workers."
        ) from error
    if isinstance(result, UserError | Outage):
        raise result
    return result


@contextmanager
def ray_pool(cluster: ClusterConfig) -> Iterator[_RayPool]:
    """Work begins once all the CPUs are there, and goes on for as long as one is left."""
    size = cluster.workers if isinstance(cluster.workers, int) else cluster.workers[0]
    with ray_session(size, may_use_gpus=False):
        watch = PlacementWatch(ResourceRequest(size, size, {"CPU": 1}), cluster.wait_seconds, enough=1)
        group = ray.util.placement_group([{"CPU": 1}] * size, "SPREAD")
        try:
            yield _RayPool(
                size, _task.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group)), watch
            )
        finally:
            ray.util.remove_placement_group(group)
