"""Where a job runs. Only this package imports Ray, and only once workers are asked for."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from dist_gnn.config import ClusterConfig
from dist_gnn.errors import Outage, UserError
from dist_gnn.failures import Failure
from dist_gnn.files import Location
from dist_gnn.pool import Pool, Threads

log = logging.getLogger("dist_gnn")


def refuse_uploaded_folder(output: Location) -> None:
    """Refuse an output inside the copy of the working directory that `ray job submit` later deletes."""
    if output.is_local and "/runtime_resources/working_dir_files/" in output.uri:
        raise UserError(
            f"The output {output} lies in the job's uploaded working directory, and would be lost with it. "
            "Give a path that all machines share, or a URI such as s3://bucket/run."
        )


@contextmanager
def task_pool(cluster: ClusterConfig, threads: int, module: str) -> Iterator[Pool]:
    """A pool of the cluster's workers, each with a CPU. With no workers, a pool of `threads` threads.

    The workers import `module` at once, while the caller prepares their tasks.
    """
    if cluster.workers == 0:
        yield Threads(threads)
        return
    from dist_gnn.runtime.tasks import ray_pool

    with ray_pool(cluster, module) as pool:
        yield pool


@contextmanager
def runner(cluster: ClusterConfig) -> Iterator[Callable[..., Any]]:
    """Gives `run(job, receive)`, which calls `job(worker)` on each worker. `receive` gets what they send."""
    if cluster.workers != 0:
        from dist_gnn.runtime.workers.launch import cluster_runner

        with cluster_runner(cluster) as run:
            yield run
        return
    import torch

    from dist_gnn.files.scratch import Scratch
    from dist_gnn.loader.worker import Worker, local_device

    device = local_device(cluster.gpus)
    scratch = Scratch(cluster.scratch)
    threads = torch.get_num_threads()
    torch.set_num_threads(threads if cluster.cpus == "auto" else cluster.cpus)

    def run_here(job: Callable[[Worker], Any], receive: Callable[[Any], None]) -> Any:
        failures = list[Failure]()
        while True:
            try:
                return job(Worker(scratch, device, receive, failures=failures))
            except Outage as outage:
                if len(failures) == cluster.max_failures:
                    raise
                failures.append(Failure.from_error(outage))
                log.warning("%s Starting again.", outage)

    try:
        yield run_here
    finally:
        torch.set_num_threads(threads)


def has_cluster() -> bool:
    """Whether this process has joined a Ray cluster, or `RAY_ADDRESS` names one. Does not import Ray."""
    is_joined = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return is_joined or os.environ.get("RAY_ADDRESS", "") not in ("", "local")
