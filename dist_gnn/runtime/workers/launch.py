"""Running a job on a cluster's workers."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from dist_gnn.config import ClusterConfig
from dist_gnn.events import Advanced, announce
from dist_gnn.failures import Failure
from dist_gnn.loader.worker import Worker
from dist_gnn.runtime.capacity import ResourceRequest
from dist_gnn.runtime.session import ray_session
from dist_gnn.runtime.waiting import PlacementWatch
from dist_gnn.runtime.workers.supervisor import ENVIRONMENT, Finished, Supervisor

log = logging.getLogger("dist_gnn")


def _run(
    cluster: ClusterConfig,
    watch: PlacementWatch,
    job: Callable[[Worker], Any],
    receive: Callable[[Any], None],
) -> Any:
    """Run the job on the workers, relay their messages, and return the job's result."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    supervisor = Supervisor.options(scheduling_strategy=here, runtime_env={"env_vars": ENVIRONMENT}).remote()  # type: ignore[attr-defined]
    try:
        fitting = supervisor.fit.remote([ray.put(ray.cloudpickle.dumps(job))], cluster, watch.request)
        while True:
            for message in ray.get(supervisor.collect.remote(1.0)):
                if isinstance(message, logging.LogRecord):
                    if log.isEnabledFor(message.levelno):
                        log.handle(message)
                elif isinstance(message, Advanced):
                    announce(message)
                elif isinstance(message, Failure):
                    log.warning("The workers start again. %s", message)
                elif not isinstance(message, Finished):
                    receive(message)
                elif message.error is None:
                    return message.result
                else:
                    raise message.error
            ray.get(ray.wait([fitting], timeout=0)[0])  # raises if the supervisor itself failed
            watch.check()
    finally:
        ray.kill(supervisor)


@contextmanager
def cluster_runner(cluster: ClusterConfig) -> Iterator[Callable[..., Any]]:
    """Checks that the cluster can hold the workers, and gives a function that runs a job on it."""
    with ray_session(cluster.worker_range[0]):
        yield partial(
            _run, cluster, PlacementWatch(ResourceRequest.for_cluster(cluster), cluster.wait_seconds)
        )
