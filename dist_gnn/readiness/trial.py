"""A small exact training run, whose losses are the same on any workers."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from dist_gnn.config import build_config
from dist_gnn.events import listening
from dist_gnn.store.scratch import Scratch
from dist_gnn.training import loop
from dist_gnn.training.plan import make_plan
from dist_gnn.workers.worker import Worker

TOLERANCE = 1e-3  # of a loss; GPUs add in another order

_SETTINGS = {
    "model.hidden": 32,
    "model.dropout": 0,
    "sampling.fanouts": -1,
    "train.batch_size": 10**6,
    "train.epochs": 5,
}


@contextmanager
def quietly() -> Iterator[None]:
    """The small graph's progress would read as if it were the user's."""
    log = logging.getLogger("dist_gnn")
    level = log.level
    log.setLevel(logging.WARNING)
    try:
        with listening(lambda _: None):
            yield
    finally:
        log.setLevel(level)


def pack(graph: Path) -> dict[str, bytes]:
    """A stored graph's files. They travel with the job, so the trial needs no shared storage."""
    return {str(path.relative_to(graph)): path.read_bytes() for path in graph.rglob("*") if path.is_file()}


def train_packed(files: dict[str, bytes], worker: Worker) -> dict[str, Any]:
    """Every worker calls this. It leaves nothing in the scratch folder, and evicts no shard from it."""
    with worker.scratch.temporary() as folder, quietly():
        with worker.scratch.reporting():
            for name, content in files.items():
                (folder / "graph" / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / "graph" / name).write_bytes(content)
        # A machine's workers share its shard, so they all take its first worker's folder for that.
        first = dict(worker.group.gather(((worker.machine, worker.local_rank), folder)))[worker.machine, 0]
        plan = make_plan(
            build_config(_SETTINGS, {"graph": folder / "graph", "output": folder / "run"}), False
        )
        with plan.output.claimed(plan.model_spec) as run:
            result = loop.train(plan, run, replace(worker, scratch=Scratch(first / "scratch")))
    return {
        "workers": result["workers"],
        "machines": result["machines"],
        "device": worker.device.type,
        "losses": [entry["loss"] for entry in result["epochs"]],
    }
