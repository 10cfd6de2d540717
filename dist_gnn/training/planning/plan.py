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
from dist_gnn.files.output_folder import Listing
from dist_gnn.files.scratch import Scratch
from dist_gnn.loader.examples.target import TargetedGraph
from dist_gnn.loader.shard.spec import ShardSpec
from dist_gnn.models import build_model
from dist_gnn.models.layer import Shape
from dist_gnn.pool import Pool, Threads
from dist_gnn.run.folder import RESULT, WEIGHTS, RunFiles, RunFolder
from dist_gnn.run.provenance import with_provenance
from dist_gnn.run.saved import SavedModel
from dist_gnn.run.spec import ModelSpec
from dist_gnn.store.reader import StoredGraph
from dist_gnn.training.planning.limits import check_limits, check_size
from dist_gnn.training.planning.recipe import as_before, with_choices
from dist_gnn.training.planning.specs import (
    new_model_spec,
    resolved,
    resumed_model_spec,
    targeted,
    with_query_read,
)
from dist_gnn.training.planning.transfer import inherited_weights
from dist_gnn.training.recording.checkpoints import latest_checkpoint
from dist_gnn.training.recording.output import RunOutput
from dist_gnn.training.recording.progress import Progress

log = logging.getLogger("dist_gnn")


@dataclass(frozen=True)
class Plan:
    model_spec: ModelSpec
    shard_spec: ShardSpec
    output: RunOutput
    first_weights: dict[str, Tensor] = field(default_factory=dict)  # from `train.init_from`

    finished_result: dict[str, Any] | None = None  # if this config leaves nothing more to do
    stopped: str | None = None  # why training ended, if the config is only a record of that


def _finished_result(files: RunFiles, config: Config) -> dict[str, Any] | None:
    result = files.parsed(RESULT)
    if not result or WEIGHTS not in files:
        return None
    progress = Progress(epochs=result["epochs"], best_epoch=result["best_epoch"])
    return result if progress.reason_to_stop(config.train) else None


def make_plan(given: Config, overwrite: bool, workers: Callable[[], Pool] = lambda: Threads(1)) -> Plan:
    """Plan a new or a resumed run. `workers` is called only if fitting the encoders needs a pool."""
    check_limits(given)
    location = Location(given.output)
    graph = partial(StoredGraph, Location(given.graph), Scratch(given.cluster.scratch))
    latest = graph()
    given = with_query_read(given, latest)

    def plan(model_spec: ModelSpec, stored: TargetedGraph, output: RunOutput) -> Plan:
        first = model_spec.before_refit()
        return Plan(model_spec, first.shard_spec(stored, first.task().training_view), output)

    def resumed(listing: Listing, replaces: bool) -> Plan:
        """Plan to resume a run, on the version of the graph that the run began on."""
        files = RunFiles(location, listing.successor if replaces else listing.files)
        before = ModelSpec.read(files)
        began_on = min(before.graph_version, latest.manifest.latest.number)
        try:
            stored = graph(began_on)
        except UserError as error:
            raise UserError(
                f"{location} cannot go on: {error} "
                "To start from its model, give the run as train.init_from, with another output."
            ) from None
        if began_on < latest.manifest.latest.number:
            log.info(
                "%s stays on version %d of its graph. train.init_from starts on the latest.",
                location,
                began_on,
            )
        config = resolved(as_before(given, before.config))
        stored = targeted(stored, config, before.labels.reads_weights)
        model_spec = resumed_model_spec(location, before, config, stored)
        result = None if replaces else _finished_result(files, model_spec.config)
        if not result and not latest_checkpoint(files):
            raise UserError(
                f"The checkpoints of {location} are gone, so the run cannot go on. "
                "To start from its model, give the run as train.init_from, with another output."
            )
        return replace(
            plan(model_spec, stored, RunOutput(location, listing, replaces, resumes=True)),
            finished_result=result,
        )

    def resumed_or_fresh(listing: Listing) -> Plan | RunOutput:
        has_work = RunFiles(location, listing.files).has_work
        if not overwrite and RunFiles(location, listing.successor).has_work:  # an --overwrite was interrupted
            with suppress(UserError):  # if its settings differ, try the run that it was to replace
                return resumed(listing, replaces=True)
        if has_work and not overwrite:
            return resumed(listing, replaces=False)
        return RunOutput(location, listing, replaces=has_work, resumes=False)

    if not given.model.format:
        for layer in build_model(given.model, Shape(1, 1)).stack:
            layer.check(latest.manifest)
    RunFolder(location).check_usable()
    if isinstance(output := RunFolder(location).read(resumed_or_fresh), Plan):
        return output
    source = SavedModel.read(Location(given.train.init_from)) if given.train.init_from else None
    config, stored = with_choices(given, latest, source.model_spec if source else None)
    model_spec = new_model_spec(config.changed({"train.refit": False}), stored, source, workers)
    model_spec = with_provenance(model_spec.changed({"train.refit": config.train.refit}))
    check_size(model_spec)
    weights = inherited_weights(source, model_spec) if source else {}
    return replace(plan(model_spec, stored, output), first_weights=weights)
