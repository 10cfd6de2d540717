"""Trying a cluster."""

import logging
import os
from contextlib import ExitStack
from functools import partial
from typing import Any

from dist_gnn.api import PathLike, cluster_of
from dist_gnn.api.graphs import generate, partition
from dist_gnn.errors import UserError

log = logging.getLogger("dist_gnn")


def _small_graph() -> dict[str, bytes]:
    """The files of a small stored graph, by name, to send to the workers."""
    from dist_gnn.files.scratch import Scratch
    from dist_gnn.reports.trial import pack, quietly

    with Scratch().temporary() as folder, quietly():
        generate(2000, folder, features=16, classes=4, community_size=100)
        partition(folder / "nodes.parquet", folder / "edges.parquet", folder / "graph", parts=1)
        return pack(folder / "graph")


def check(
    *,
    graph: PathLike | None = None,
    output: PathLike | None = None,
    workers: int | None = None,
    wait: float | None = None,
) -> dict[str, Any]:
    """Say whether a cluster is ready, or what to fix.

    Example: dist-gnn check --graph s3://bucket/graph --output s3://bucket/run

    Workers train on a small graph in several ways, and their results must match those of one CPU process.
    The workers also measure how fast they sample, gather rows and sum gradients.
    Returns the `machines`, the results of that `trial`, any `warnings`, and the `problems` to fix.

    Args:
        graph: A stored graph that every machine must read.
        output: A folder or URI that every machine must write to.
        workers: How many workers to try; by default one for each GPU, or else machine. 0 needs no Ray.
        wait: Seconds to wait for room on the cluster; 900 by default.
    """
    from dist_gnn.config import ClusterConfig
    from dist_gnn.files import Location
    from dist_gnn.reports.readiness import describe_machine, marked_places, problems, warnings
    from dist_gnn.reports.trial import reference
    from dist_gnn.reports.trial import trial as job
    from dist_gnn.runtime import refuse_uploaded_folder, runner

    cluster_of(workers or 0, wait)
    graph_at, output_at = (None if path is None else Location(path) for path in (graph, output))
    if output_at:
        refuse_uploaded_folder(output_at)
    with marked_places(graph_at, output_at) as places, ExitStack() as stack:
        files = _small_graph()
        with runner(ClusterConfig(workers=0, gpus=0)) as start:
            expected = start(partial(reference, files), lambda _: None)
        if workers != 0:
            from dist_gnn.runtime.capacity import workers_to_cover_cluster
            from dist_gnn.runtime.machine_checks import check_machines
            from dist_gnn.runtime.session import ray_session

            stack.enter_context(ray_session(workers or 1))
            workers = workers or workers_to_cover_cluster()
            log.info("Training a small graph on %d worker(s).", workers)
        trial = None
        failures = []
        try:
            with runner(cluster_of(workers, wait)) as start:
                trial = start(partial(job, files, expected), lambda _: None)
        except (UserError, RuntimeError) as error:  # the machines may show why
            failures = [str(error)]
        # After the trial, as that is what makes an autoscaler start machines.
        describe = partial(describe_machine, places)
        if workers:
            machines = check_machines(describe)
        else:
            machines = [{"address": "local", "cpus": os.cpu_count()} | describe()]
    return {
        "machines": machines,
        "trial": trial,
        "warnings": warnings(machines),
        "problems": failures + problems(machines, trial),
    }
