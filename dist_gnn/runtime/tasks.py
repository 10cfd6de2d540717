"""A `Pool` of Ray actors, with a CPU each, spread over the cluster's machines.

Plain Ray tasks would queue on the driver's machine while others idle, and start new processes as they go.
"""

import heapq
import logging
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from importlib import import_module
from typing import Any

import ray
from ray.exceptions import ObjectLostError, OutOfMemoryError, RayActorError

from dist_gnn.config import ClusterConfig
from dist_gnn.errors import Outage, UserError
from dist_gnn.pool import Item, Result
from dist_gnn.runtime.capacity import ResourceRequest, hide_others_gpus
from dist_gnn.runtime.session import ray_session
from dist_gnn.runtime.waiting import PlacementWatch

log = logging.getLogger("dist_gnn")

_ATTEMPTS = 4  # the most times that one task is run
_LOST = (RayActorError, OutOfMemoryError, ObjectLostError)


@ray.remote(num_cpus=1, max_restarts=-1, scheduling_strategy="SPREAD")
class TaskWorker:
    @ray.method(max_task_retries=-1)
    def prepare(self, module: str) -> None:
        """Import `module`. The call returns only once the worker is placed and alive."""
        hide_others_gpus()
        import_module(module)

    def run(self, function: Callable[[Item], Result], item: Item) -> Result | UserError | Outage:
        try:
            return function(item)
        except (UserError, Outage) as error:
            return error


class _RayPool:
    """Gives each task to the next free worker. Work goes on as long as any worker is alive."""

    def __init__(self, size: int, wait_seconds: float | None, module: str) -> None:
        self.size = size
        self._module = module
        self._watch = PlacementWatch(ResourceRequest(size, size, {"CPU": 1}), wait_seconds, self._has_worker)
        self._workers = [TaskWorker.remote() for _ in range(size)]  # type: ignore[attr-defined]
        self._preparing = {worker.prepare.remote(module): worker for worker in self._workers}
        self._idle: list[Any] = []
        self._running: dict[Any, tuple[Any, int]] = {}  # for each call: its worker, and its item's index

    def _has_worker(self) -> bool:
        return len(self._preparing) < self.size

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> Generator[Result, None, None]:
        """Yield `function(item)` for each item, in order. A task whose worker is lost is run again."""
        waiting = list(range(len(items)))  # a heap of item indices, so that a lost task runs next
        results: dict[int, Result | UserError | Outage] = {}
        losses = Counter[int]()
        try:
            for next_index in range(len(items)):
                while True:
                    while waiting and self._idle:
                        worker = self._idle.pop()
                        index = heapq.heappop(waiting)
                        self._running[worker.run.remote(function, items[index])] = worker, index
                    if next_index in results:
                        break
                    for index, error in self._collect(results).items():
                        losses[index] += 1
                        _report_loss(losses[index], error)
                        heapq.heappush(waiting, index)
                if isinstance(result := results.pop(next_index), UserError | Outage):
                    raise result
                yield result
        finally:
            if self._running:
                self.close()

    def _collect(self, results: dict[int, Any]) -> dict[int, Exception]:
        """Wait up to a second, and put finished tasks in `results`. Returns lost tasks' errors, by index."""
        self._watch.check()
        lost = {}
        for call in ray.wait([*self._running, *self._preparing], timeout=1)[0]:
            if call in self._preparing:
                worker = self._preparing.pop(call)
                try:
                    ray.get(call)
                    self._idle.append(worker)
                except _LOST:
                    self._preparing[worker.prepare.remote(self._module)] = worker
                continue
            worker, index = self._running.pop(call)
            try:
                results[index] = ray.get(call)
                self._idle.append(worker)
            except _LOST as error:
                lost[index] = error
                self._preparing[worker.prepare.remote(self._module)] = worker
        return lost

    def close(self) -> None:
        for worker in self._workers:
            ray.kill(worker)
        if self._running:
            ray.wait(list(self._running), num_returns=len(self._running), timeout=10)
            self._running.clear()


def _report_loss(attempts: int, error: Exception) -> None:
    if attempts == _ATTEMPTS:
        raise Outage(
            f"A task lost its worker {attempts} times. If it ran out of memory, lower --memory or --workers."
            f"\n{error}"
        )
    log.warning("A worker was lost. Its task is run again. %s", error)


@contextmanager
def ray_pool(cluster: ClusterConfig, module: str) -> Iterator[_RayPool]:
    size = cluster.worker_range[0]
    with ray_session(size, may_use_gpus=False), closing(_RayPool(size, cluster.wait_seconds, module)) as pool:
        yield pool
