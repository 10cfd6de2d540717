"""Deciding, before any worker starts, whether `train` begins, resumes or replaces a run."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import Tensor

from dist_gnn.config import Config
from dist_gnn.errors import UserError
from dist_gnn.files import Location
from dist_gnn.files.successor import SUCCESSOR
from dist_gnn.models import build_model
from dist_gnn.models.layer import Shape
from dist_gnn.pool import Pool, Threads
from dist_gnn.run.folder import RESULT, RunFolder
from dist_gnn.run.model_spec import ModelSpec
from dist_gnn.run.output import Output
from dist_gnn.run.progress import Progress
from dist_gnn.run.saved import WEIGHTS, SavedModel
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.scratch import Scratch
from dist_gnn.store.shard_spec import ShardSpec
from dist_gnn.training.specs import new_model_spec, resolved, resumed_model_spec, targeted
from dist_gnn.training.transfer import inherited_weights

log = logging.getLogger("dist_gnn")


@dataclass(frozen=True)
class Plan:
    model_spec: ModelSpec
    shard_spec: ShardSpec
    output: Output
    first_weights: dict[str, Tensor] = field(default_factory=dict)  # from `train.init_from`

    def finished_result(self) -> dict[str, Any] | None:
        """The run's result, if this config leaves nothing more to do."""
        folder = self.output.folder
        result = folder.read(RESULT) if self.output.resumes else {}
        if not result or not (folder.location / WEIGHTS).exists():
            return None
        progress = Progress(epochs=result["epochs"], best_epoch=result["best_epoch"])
        return result if progress.reason_to_stop(self.model_spec.config.train) else None


def make_plan(given: Config, overwrite: bool, workers: Callable[[], Pool] = lambda: Threads(1)) -> Plan:
    """`workers` gives a pool, if fitting the encoder needs one."""
    config = resolved(given)
    location = Location(given.output)
    graph = partial(StoredGraph, Location(given.graph), Scratch(config.cluster.scratch))
    latest = graph()

    def plan(model_spec: ModelSpec, stored: StoredGraph, output: Output) -> Plan:
        return Plan(model_spec, model_spec.shard_spec(stored, model_spec.task().training_view), output)

    def resumed(run: Location, replaces: bool) -> Plan:
        """On the version that it began on."""
        began_on = min(ModelSpec.read(run).graph_version, latest.manifest.latest.number)
        try:
            stored = graph(began_on)
        except UserError as error:
            raise UserError(
                f"{run} cannot go on: {error} Give it as train.init_from, with another output."
            ) from None
        if began_on < latest.manifest.latest.number:
            log.info(
                "%s stays on version %d of its graph. train.init_from starts on the latest.", run, began_on
            )
        stored = targeted(stored, given)
        return plan(resumed_model_spec(run, config, stored), stored, Output(location, replaces, resumes=True))

    for layer in build_model(config.model, Shape(1, 1)).stack:
        layer.check(latest.manifest)
    RunFolder(location).check_usable()
    has_work = RunFolder(location).has_work()
    if not overwrite and RunFolder(location / SUCCESSOR).has_work():  # an --overwrite was interrupted
        with suppress(UserError):  # other settings mean the run that it was to replace
            return resumed(location / SUCCESSOR, replaces=True)
    if has_work and not overwrite:
        return resumed(location, replaces=False)
    stored = targeted(latest, given)
    source = SavedModel.read(Location(given.train.init_from)) if given.train.init_from else None
    model_spec = new_model_spec(config, stored, source, workers)
    weights = inherited_weights(source, model_spec) if source else {}
    output = Output(location, replaces=has_work, resumes=False)
    return replace(plan(model_spec, stored, output), first_weights=weights)
