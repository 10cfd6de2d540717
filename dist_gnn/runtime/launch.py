"""Running a job on a cluster's workers."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from dist_gnn.config import ClusterConfig
from dist_gnn.errors import UserError
from dist_gnn.graph.worker import Worker
from dist_gnn.runtime.capacity import Demand
from dist_gnn.runtime.session import ray_session
from dist_gnn.runtime.supervisor import ENVIRONMENT, Finished, Supervisor

log = logging.getLogger("dist_gnn")

REPLACEMENT_SECONDS = 180  # for a fixed cluster to get a lost machine back
_QUIET_SECONDS = 60


class _Watch:
    """Tells the user why nothing happens, and gives up on a cluster that stays too small."""

    def __init__(self, demand: Demand) -> None:
        self._demand, self._checked, self._short_since = demand, time.monotonic(), 0.0
        self.started, self._launched = False, time.monotonic()

    def check(self) -> None:
        now = time.monotonic()
        if now - self._checked < 5:
            return
        self._checked = now
        if not self.started and now - self._launched > _QUIET_SECONDS:
            self._launched = now
            log.info(
                "Still starting. Free on the cluster: %g CPUs, %g GPUs.",
                *(ray.available_resources().get(name, 0) for name in ("CPU", "GPU")),
            )
        if (shortfall := self._demand.shortfall()) is None:
            self._short_since = 0.0
        elif not self._short_since:
            self._short_since = now
            log.warning(
                "A machine was lost, and too few are left. Waiting %d s for another.", REPLACEMENT_SECONDS
            )
        elif now - self._short_since > REPLACEMENT_SECONDS:
            raise UserError(
                f"{shortfall}\nTraining resumes with the same command; [min, max] workers would carry on."
            )


def _run(
    cluster: ClusterConfig, demand: Demand, job: Callable[[Worker], Any], receive: Callable[[Any], None]
) -> Any:
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    supervisor = Supervisor.options(scheduling_strategy=here, runtime_env={"env_vars": ENVIRONMENT}).remote()  # type: ignore[attr-defined]
    try:
        fitting = supervisor.fit.remote([ray.put(ray.cloudpickle.dumps(job))], cluster, demand)
        watch = _Watch(demand)
        while True:
            for message in ray.get(supervisor.collect.remote(1.0)):
                watch.started = True
                if isinstance(message, logging.LogRecord):
                    if log.isEnabledFor(message.levelno):
                        log.handle(message)
                elif not isinstance(message, Finished):
                    receive(message)
                elif message.error is None:
                    return message.result
                elif isinstance(message.error, UserError):
                    raise message.error
                else:
                    raise RuntimeError(
                        f"The workers failed more often than cluster.max_failures allows.\n{message.error}"
                    )
            ray.get(ray.wait([fitting], timeout=0)[0])  # raises if the supervisor itself failed
            watch.check()
    finally:
        ray.kill(supervisor)


@contextmanager
def cluster_runner(cluster: ClusterConfig) -> Iterator[Callable[..., Any]]:
    """Checks that the cluster is large enough, and gives a function that runs a job on it."""
    with ray_session(cluster.workers if isinstance(cluster.workers, int) else cluster.workers[0]):
        demand = Demand.of(cluster)
        if shortfall := demand.shortfall():
            raise shortfall
        yield partial(_run, cluster, demand)
