"""Planning a run and training it, in this process or on a cluster, as its config says."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import pyarrow as pa

from dist_gnn import runtime
from dist_gnn.config import Config
from dist_gnn.files import Location
from dist_gnn.run.folder import RunFolder
from dist_gnn.training import loop
from dist_gnn.training.planning.plan import Plan, make_plan
from dist_gnn.training.recording.checkpoints import Checkpoint, encoded


def planned(config: Config, overwrite: bool) -> Plan:
    """The run's plan. The cluster's workers are started only if fitting the encoders needs them."""
    runtime.refuse_uploaded_folder(Location(config.output))
    with ExitStack() as stack:
        pool = runtime.task_pool(config.cluster, pa.cpu_count(), "dist_gnn.loader.features.fitting")
        return make_plan(config, overwrite, partial(stack.enter_context, pool))


def run_plan(
    plan: Plan, on_epoch: Callable[[dict[str, Any]], None] | None = None, checkpoint: Checkpoint | None = None
) -> dict[str, Any]:
    """Train, and return the result. A new run may start from another run's `checkpoint`."""
    RunFolder(plan.output.location).check_store()
    with runtime.runner(plan.model_spec.config.cluster) as start, plan.output.claimed(plan.model_spec) as run:
        if checkpoint:
            run.commit(dict([encoded(checkpoint)]))
        return start(partial(loop.train, plan, run), on_epoch or (lambda _: None))
