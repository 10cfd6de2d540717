"""Everything that can be checked before training starts."""

import logging
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from dist_gnn.config import Config, build_config, fanouts_for, flatten
from dist_gnn.errors import Outage, UserError
from dist_gnn.files import Location
from dist_gnn.files.successor import SUCCESSOR, promote
from dist_gnn.models import build_model, layer_type
from dist_gnn.models.layer import Shape
from dist_gnn.run import folder as files
from dist_gnn.run.checkpoints import latest_checkpoint
from dist_gnn.run.folder import RunFolder
from dist_gnn.run.model_spec import MODEL_JSON, ModelSpec
from dist_gnn.run.progress import Progress
from dist_gnn.run.saved import WEIGHTS, SavedModel
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.shard import ShardSpec
from dist_gnn.store.splits import Hidden, held_out_nodes
from dist_gnn.tables.encoder import Encoder
from dist_gnn.tasks import task_type
from dist_gnn.tasks.objectives.objective import Labels

log = logging.getLogger("dist_gnn")

# The graph is compared by content, and a copied run has another output.
_MAY_CHANGE = ("cluster.", "sampling.cache", "train.epochs", "train.patience", "graph", "output")


@dataclass(frozen=True)
class Plan:
    model_spec: ModelSpec
    shard_spec: ShardSpec
    output: Location
    replaces: bool  # an earlier run, which stays whole until this one has finished
    resumes: bool
    first_weights: dict[str, Tensor]  # from `train.init_from`
    launch: str = field(default_factory=lambda: files.LAUNCH + uuid.uuid4().hex)  # workers look for this file

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.output / SUCCESSOR if self.replaces else self.output)

    def finished_result(self) -> dict[str, Any] | None:
        """The run's result, if this config leaves nothing more to do."""
        result = self.folder.read(files.RESULT) if self.resumes else {}
        if not result or not (self.folder.location / WEIGHTS).exists():
            return None
        progress = Progress(epochs=result["epochs"], best_epoch=result["best_epoch"])
        return result if progress.is_finished(self.model_spec.config.train) else None

    def open_folder(self) -> None:
        """The first change to the output."""
        location = self.folder.location
        if self.resumes and not latest_checkpoint(self.folder.checkpoints):
            raise UserError(
                f"{self.folder.checkpoints} is gone, so the run cannot go on. "
                "Give it as train.init_from, with another output."
            )
        launches = [name for name in self.output.files(recursive=False) if name.startswith(files.LAUNCH)]
        self.output.remove_files(set(launches) - {self.launch})
        location.remove_files([files.RESULT] if self.resumes else self.folder.own_files())
        if self.replaces:
            log.info("The run in %s stays as it is until this one has finished.", self.output)
        self.model_spec.write(location)
        self.folder.write_config(self.model_spec.config)

    def close_folder(self) -> None:
        """Once the run has finished."""
        if self.replaces:
            promote(self.output, MODEL_JSON, RunFolder(self.output).own_files())

    @contextmanager
    def launched(self) -> Iterator[None]:
        is_new = not self.output.exists()
        (self.output / self.launch).write(b"")
        try:
            yield
        finally:
            with suppress(UserError, Outage):
                (self.output / self.launch).remove()
                if is_new:
                    self.output.remove_if_empty()

    def check_reachable(self) -> None:
        """On a worker: is this the folder that the driver wrote to, and is it still ours?"""
        if not (self.output / self.launch).exists():
            raise UserError(
                f"Not every machine can reach the output {self.output}, or another `train` has taken it "
                "over. Give each run its own folder on a shared file system, or a URI such as s3://bucket/run."
            )


def _resolved(config: Config) -> Config:
    """With the default fanouts, and with absolute paths that hold no secret."""
    hops = build_model(config.model, Shape(1, 1)).hops
    settings = flatten(config.model_dump())
    for key in ("graph", "output", "train.init_from"):
        settings[key] = settings[key] and str(Location(settings[key]))
    if config.cluster.scratch and not config.cluster.scratch.startswith("~"):  # each machine has its own home
        settings["cluster.scratch"] = str(Location(config.cluster.scratch))
    for key in ["sampling.fanouts", *["sampling.eval_fanouts"] * (config.sampling.eval_fanouts is not None)]:
        settings[key] = fanouts_for(hops, settings[key], key)
    return build_config(settings)


def _fit_encoder(stored: StoredGraph, hidden: Hidden) -> Encoder:
    features, held_out = stored.manifest.node_roles.features, held_out_nodes(stored, hidden)
    batches = stored.scan("nodes", [feature.stored_name for feature in features if not feature.as_is])
    return Encoder.fit(features, (batch.filter(~held_out[batch["node"].to_numpy()]) for batch in batches))


def _with_metric(config: Config, labels: Labels) -> Config:
    metric = task_type(config.task)(config, labels, 0).metric
    return build_config(config.model_dump(), {"train.metric": metric})


def _new_card(config: Config, stored: StoredGraph, source: SavedModel | None) -> ModelSpec:
    task, layer = task_type(config.task), layer_type(config.model.name)
    labels = task.survey(stored)
    hidden = task(config, labels, 0).hidden()
    if layer.tied_to_graph and (hidden != "nothing" or source):
        raise UserError(
            f"{config.model.name} is built from the whole graph's eigenvectors, so nothing can be hidden "
            "from it "
            "or carried over. Set train.inductive=false and leave train.init_from out, or use chebnet."
        )
    return ModelSpec(
        config=_with_metric(config, labels),
        fingerprint=stored.manifest.fingerprint,
        labels=labels,
        encoder=source.model_spec.encoder if source else _fit_encoder(stored, hidden),
        edge_width=stored.manifest.edge_width
        * (config.model.edge_features and (layer.reads_edges or task.reads_edges)),
    )


def _resumed_card(output: Location, config: Config, stored: StoredGraph) -> ModelSpec:
    model_spec = ModelSpec.read(output)
    config = _with_metric(config, model_spec.labels)
    before, now = flatten(model_spec.config.model_dump()), flatten(config.model_dump())
    remedy = "Choose another output, or replace the run with --overwrite."
    if changed := [key for key in now if now[key] != before[key] and not key.startswith(_MAY_CHANGE)]:
        changes = "; ".join(f"{key} was {before[key]!r} and is now {now[key]!r}" for key in changed)
        raise UserError(f"{output} holds a run with other settings: {changes}. {remedy}")
    if model_spec.fingerprint != stored.manifest.fingerprint:
        raise UserError(f"The graph {stored.location} has changed since {output} was trained on it. {remedy}")
    return model_spec.model_copy(update={"config": config})


def _inherited_weights(source: SavedModel, model_spec: ModelSpec) -> dict[str, Tensor]:
    theirs, ours = (
        c.config.model.model_dump(exclude={"dropout", "input_dropout"})
        for c in (source.model_spec, model_spec)
    )
    if differing := [f"model.{key}={theirs[key]}" for key in ours if ours[key] != theirs[key]]:
        raise UserError(f"train.init_from needs the same model as {source.run}. Set {' '.join(differing)}.")
    if (source.model_spec.config.task, source.model_spec.labels.classes, source.model_spec.edge_width) == (
        model_spec.config.task,
        model_spec.labels.classes,
        model_spec.edge_width,
    ):
        return source.weights
    log.warning(
        "The task or the classes differ from those of %s, so the last layer starts afresh.", source.run
    )
    network = model_spec.build()
    last, fresh = len(network.model.stack) - 1, network.state_dict()
    return {
        name: tensor
        for name, tensor in source.weights.items()
        if not name.startswith(("task.", f"model.layers.{last}.", f"model.joints.{last}."))
        if name in fresh and tensor.shape == fresh[name].shape
    }


def make_plan(given: Config, overwrite: bool) -> Plan:
    config = _resolved(given)
    stored, output = StoredGraph(Location(given.graph)), Location(given.output)
    for layer in build_model(config.model, Shape(1, 1)).stack:
        layer.check(stored.manifest)
    RunFolder(output).check_usable()
    has_work = RunFolder(output).has_work()
    if not overwrite and RunFolder(output / SUCCESSOR).has_work():  # an --overwrite was interrupted
        with suppress(UserError):  # other settings mean the run that it was to replace
            model_spec = _resumed_card(output / SUCCESSOR, config, stored)
            return Plan(
                model_spec,
                model_spec.shard_spec(stored),
                output,
                replaces=True,
                resumes=True,
                first_weights={},
            )
    if has_work and not overwrite:
        model_spec = _resumed_card(output, config, stored)
        return Plan(
            model_spec, model_spec.shard_spec(stored), output, replaces=False, resumes=True, first_weights={}
        )
    source = SavedModel.read(Location(given.train.init_from)) if given.train.init_from else None
    model_spec = _new_card(config, stored, source)
    weights = _inherited_weights(source, model_spec) if source else {}
    return Plan(
        model_spec,
        model_spec.shard_spec(stored),
        output,
        replaces=has_work,
        resumes=False,
        first_weights=weights,
    )
