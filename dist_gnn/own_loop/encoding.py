"""What `open_graph` opens: a graph with its target, and the encoding of its features and labels."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from dist_gnn.config import DEFAULTS, Config, build_config, flatten
from dist_gnn.errors import UserError
from dist_gnn.files import Location
from dist_gnn.files.scratch import Scratch
from dist_gnn.loader.examples.target import TargetedGraph, View
from dist_gnn.loader.shard.spec import ShardSpec
from dist_gnn.pool import Pool, Threads
from dist_gnn.run.folder import MODEL_JSON, RunFolder, read_run
from dist_gnn.run.saved import SavedModel
from dist_gnn.run.spec import ModelSpec
from dist_gnn.store.reader import StoredGraph
from dist_gnn.tables.schema.definition import TRAIN, RelationShape, Schema
from dist_gnn.tasks import task_type
from dist_gnn.tasks.objectives.objective import Labels
from dist_gnn.tasks.task import labelled_rows
from dist_gnn.training.planning.specs import fitted_encoding, new_model_spec, targeted, with_query_read

INPUT_SETTINGS = ("model.feature_bits", "model.label_inputs", "model.degree_inputs", "model.windows")
"""The settings of `model` that decide the nodes' input columns. The others describe a model."""
_FREE_WITH_RUN = ("graph", "sampling.cache", "cluster.")  # these leave a run's inputs as they are


@dataclass(frozen=True)
class Encoding:
    model_spec: ModelSpec  # its model is a stand-in, unless it is a run's
    shard_spec: ShardSpec
    config: Config  # the user's settings, which give the defaults of `loader` and `save`

    @property
    def has_labels(self) -> bool:
        return self.model_spec.labels.examples > 0


def _threads() -> Pool:
    return Threads(torch.get_num_threads())


def _check_supported(config: Config) -> None:
    if not task_type(config.task).takes_labels:
        raise UserError(
            f"open_graph covers tasks on nodes, and this task is {config.task}. Use `dist-gnn train` for it."
        )
    if config.model.embeddings:
        raise UserError(
            "model.embeddings are weights of dist-gnn's own models, so a loader cannot give them. "
            "Leave the setting out, and look up a torch.nn.Embedding by the batch's node numbers."
        )


def _with_stand_in_model(config: Config, stored: StoredGraph) -> Config:
    """The config with a built-in model that reads every input, in place of the user's model."""
    settings = {
        key: default
        for key, default in DEFAULTS.items()
        if key.startswith("model.") and key not in INPUT_SETTINGS
    }
    has_edge_features = any(relation.roles.features for relation in stored.manifest.relations)
    return config.changed(
        settings
        | {
            "model.edge_features": config.model.edge_features,
            "model.edge_inputs": config.model.edge_features and has_edge_features,
            "sampling.fanouts": None,
            "sampling.eval_fanouts": None,
        }
    )


def _unlabelled_spec(config: Config, stored: TargetedGraph) -> ModelSpec:
    """The spec of a graph without training labels. Nothing is held out, so all rows fit the encoding."""
    if config.model.label_inputs:
        raise UserError(f"model.label_inputs needs training labels, and {stored.location} has none.")
    manifest = stored.manifest
    return ModelSpec(
        **fitted_encoding(config, stored, View(), Labels(), None, _threads),
        config=config.changed({"train.inductive": False}),
        fingerprint=manifest.fingerprint,
        labels=Labels(),
        relations=[RelationShape(**dict(relation)) for relation in manifest.relations],
        target_type=stored.target.node_type,
        tables=Schema(**dict(manifest)),
    )


def _graph_encoding(location: Location, settings: Mapping[str, Any]) -> Encoding:
    config = build_config({"output": "-"}, settings, {"graph": str(location)})
    latest = StoredGraph(location, Scratch(config.cluster.scratch))
    config = with_query_read(config, latest)
    _check_supported(config)
    if config.train.refit:
        raise UserError(
            "train.refit is for `dist-gnn train`. To train on all labels in your own loop, "
            "set train.inductive=false, and give `loader` their ids."
        )
    stored = targeted(latest, config)
    stand_in = _with_stand_in_model(config, stored)
    chunks = task_type(config.task).unit.stored_examples(stored, range(stored.manifest.size))
    if any(len(labelled_rows(chunk, [TRAIN])) for chunk in chunks):
        source = SavedModel.read(Location(config.train.init_from)) if config.train.init_from else None
        model_spec = new_model_spec(stand_in, stored, source, _threads)
        # The user's model learns a regression's labels as they are, and so its outputs need no scaling back.
        labels = model_spec.labels.unscaled()
        model_spec = model_spec.model_copy(update={"labels": labels})
    else:
        model_spec = _unlabelled_spec(stand_in, stored)
    return Encoding(model_spec, model_spec.shard_spec(stored, model_spec.task().training_view), config)


def _run_encoding(run: Location, settings: Mapping[str, Any]) -> Encoding:
    saved = SavedModel(run, read_run(run, ModelSpec.read), {})
    config = saved.model_spec.config.changed({"cluster.scratch": None, **settings})
    before, now = flatten(saved.model_spec.config.model_dump()), flatten(config.model_dump())
    if fixed := [key for key in now if now[key] != before[key] and not key.startswith(_FREE_WITH_RUN)]:
        raise UserError(
            f"{run} is a run, and has its own {fixed[0]}. Leave that setting out, or open the graph instead."
        )
    _check_supported(config)
    latest = saved.graph(settings.get("graph")).using(Scratch(config.cluster.scratch))
    saved.check(latest)
    labels = config.labels and saved.located(config.labels).uri
    config = config.changed({"graph": str(latest.location), "labels": labels})
    stored = targeted(latest, config, saved.model_spec.labels.reads_weights)
    model_spec = saved.model_spec.model_copy(update={"config": config})
    return Encoding(model_spec, model_spec.shard_spec(stored, model_spec.task().training_view), config)


def read_encoding(location: Location, settings: Mapping[str, Any]) -> Encoding:
    """The encoding that the run at `location` has, or one that is fitted to the graph there."""
    is_run = (location / MODEL_JSON).exists() or (location / RunFolder.POINTER).exists()
    return _run_encoding(location, settings) if is_run else _graph_encoding(location, settings)
