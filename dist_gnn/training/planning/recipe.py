"""The values of the settings that are `auto`. docs/reference/defaults.md states each rule."""

import logging
from collections.abc import Sequence
from typing import Any

from dist_gnn.config import AUTO_KEYS, Config, as_words, flatten
from dist_gnn.loader.examples.target import TargetedGraph
from dist_gnn.models import build_model, model_hops
from dist_gnn.models.layer import Shape
from dist_gnn.run.spec import ModelSpec
from dist_gnn.store.manifest import Manifest
from dist_gnn.store.reader import StoredGraph
from dist_gnn.tables.schema.definition import Feature, NodeType, Relation
from dist_gnn.tasks import task_type
from dist_gnn.tasks.objectives.classes import Classes
from dist_gnn.training.planning.questions import task_by_place, task_by_values, training_labels
from dist_gnn.training.planning.specs import targeted

log = logging.getLogger("dist_gnn")

Settings = dict[str, Any]

_WIDE = 32  # lists and texts with this many inputs in all make a node's features a vector
_FEW_EXAMPLES = 1000
_MANY_EXAMPLES = 100_000

_UNTIL_CONVERGED = {"train.epochs": 1000, "train.patience": "auto", "train.schedule": "plateau"}
_RESIDUAL = {"model.residual": "identity", "model.layer_norm": True, "model.dense_layers": 1}
_FORMULA_KEYS = {*_RESIDUAL, "model.embeddings", "model.label_inputs", "model.degree_inputs"}

_PLAIN = {"model.hidden": 128, "train.weight_decay": "auto"}
_WITHOUT_FEATURES = _PLAIN | {
    "model.embeddings": True,
    "model.label_inputs": True,
    "model.degree_inputs": True,
}
_ON_VECTORS = _PLAIN | {"train.lr": 0.005, "train.averaging": 0.99}
# Known labels would help some graphs. But a training node's prediction would then read its own label.
_ON_COLUMNS = _RESIDUAL | {
    "model.hidden": 128,
    "model.dropout": 0.2,
    "model.degree_inputs": "scaled",
    "train.lr": 0.002,
    "train.averaging": 0.99,
    "train.weight_decay": "auto",
}
_IN_TIME = {
    "model.hidden": 64,
    "model.dropout": 0.3,
    "model.input_dropout": 0.2,
    "model.dense_layers": 1,
    "sampling.method": "latest",
    "sampling.fanouts": [10, 3],
    "train.batch_size": 512,
    "train.lr": 0.005,
    "train.averaging": 0.99,
    "train.weight_decay": "auto",
}
_ON_GRAPHS = {
    "model.hidden": 64,
    "model.layers": 3,
    "model.dropout": 0.0,
    "sampling.fanouts": -1,
    "train.batch_size": 32,
    "train.lr": 0.003,
}
_RECOMMENDER = {
    "model.hidden": 64,
    "model.layers": 1,
    "model.dropout": 0.0,
    "model.embeddings": "auto",
    "model.degree_inputs": True,
    "sampling.fanouts": 20,
    "train.link_loss": "ranking",
    "train.negatives": 1000,
    "train.lr": 0.02,
    "train.averaging": 0.99,
    "train.schedule": "constant",  # with averaged weights, it does better than `plateau`
    "train.weight_decay": 0.0005,
}
_BY_TASK: dict[str, Settings] = {
    "edge_classification": {
        "model.name": "mpnn",
        "model.hidden": 64,
        "model.dropout": 0.0,
        "train.lr": 0.003,
    },
    "embedding": {"model.hidden": 64, "model.dropout": 0.0, "train.negatives": 5},
    "graph_classification": _ON_GRAPHS | {"model.name": "gin", "model.readout": "sum"},
    "graph_regression": _ON_GRAPHS | {"model.name": "mpnn"},
    "link_prediction": {"model.name": "gcn", "model.hidden": 128, "model.dropout": 0.0},
}


def _features(tables: Sequence[NodeType | Relation]) -> list[Feature]:
    return [feature for table in tables for feature in table.roles.features]


def _for_nodes(stored: TargetedGraph, task: str) -> Settings:
    """The recipe for a task on nodes, by the graph's times, its kinds of columns and its size."""
    features = _features(stored.manifest.node_types)
    if stored.manifest.time:
        return _IN_TIME
    if not features:
        return _WITHOUT_FEATURES
    examples = sum(map(len, training_labels(stored, task)))
    has_many = examples >= _MANY_EXAMPLES
    if sum(feature.width for feature in features if feature.kind in ("list", "text")) < _WIDE:
        return _ON_COLUMNS | {"train.batch_size": 1024 if has_many else 256}
    if examples < _FEW_EXAMPLES and stored.manifest.metagraph.is_plain:
        return _PLAIN | {"model.name": "gcn"}
    return _ON_VECTORS | {"train.batch_size": 1024 if has_many else 512}


def _recipe(config: Config, stored: TargetedGraph) -> Settings:
    """Our best settings for this task on this graph."""
    task, graph = task_type(config.task), stored.manifest
    recipe: Settings = _UNTIL_CONVERGED | {"train.metric": "auto"}
    if config.model.format:  # a user's module gets the same inputs and steps as in the user's own loop
        return recipe
    recipe |= {"model.name": "graphsage", "train.calibrate": task.objective_type is Classes}
    if graph.time:
        recipe["model.windows"] = "auto"
    if config.task == "ranking" or (config.task, config.train.link_loss) == ("link_prediction", "ranking"):
        return recipe | _RECOMMENDER
    has_numbers = any(feature.kind == "number" for feature in _features(graph.tables))
    if task.trains_on != "links" and (has_numbers or graph.time):
        recipe["model.number_bins"] = 8 if graph.time else 128  # windows are hundreds of numbers
    return recipe | (_for_nodes(stored, config.task) if task.takes_labels else _BY_TASK[config.task])


def _can_precompute(config: Config, graph: Manifest) -> bool:
    """Whether the first layer of a task on nodes aggregates the stored features as they are."""
    model = config.model
    has_more_inputs = model.number_bins or model.embeddings or model.label_inputs or model.degree_inputs
    if has_more_inputs or model.format or graph.time or not graph.metagraph.is_plain:
        return False
    return task_type(config.task).takes_labels and build_model(model, Shape(1, 1)).precomputable_hops > 0


def _filled(config: Config, values: Settings) -> Config:
    """The config with these values for the settings that it leaves to `auto`, where they fit the others."""
    given = config.given
    values = {key: value for key, value in values.items() if key in AUTO_KEYS and key not in given}
    fanouts = values.pop("sampling.fanouts", None)
    config = config.changed(values)
    if isinstance(fanouts, list) and not config.model.format:
        fanouts = (fanouts + fanouts[-1:] * (hops := model_hops(config)))[:hops]
    return config if fanouts is None else config.changed({"sampling.fanouts": fanouts})


def _overruled(config: Config) -> set[str]:
    """The settings of the recipe that would undo what the config asks for."""
    given, keys = config.given, set[str]()
    if "model.name" in given:  # it gets that model's formula
        keys |= {*_FORMULA_KEYS, "model.layers"}
    if config.sampling.exact_outer or config.model.name == "spectral":  # both aggregate the stored features
        keys |= {*_FORMULA_KEYS, "model.number_bins"}
    if config.model.aggregator != "mean" or config.model.edge_inputs:  # the default model has these
        keys.add("model.name")
    if given.keys() & {"train.optimizer", "train.optimizer_args"}:
        keys.add("train.weight_decay")
    if config.train.schedule == "cosine":  # it needs a fixed end
        keys |= set(_UNTIL_CONVERGED)
    return keys


def as_before(given: Config, before: Config) -> Config:
    """The config of a resumed run. A setting that is `auto` keeps the value that the run began with."""
    values = flatten(before.model_dump(exclude={"cluster"}))
    if given.given.get("task", before.task) != before.task:  # so that the refusal is about the task
        del values["train.metric"]
    return _filled(given, values)


def _layers_by_fanouts(config: Config) -> Settings:
    """A layer for each fanout, if the config lists several."""
    for fanouts in (config.sampling.fanouts, config.sampling.eval_fanouts):
        if isinstance(fanouts, list) and len(fanouts) > 1:
            return {"model.layers": len(fanouts)}
    return {}


def _with_model_of(config: Config, source: Config) -> Config:
    """The config with the source's model, since the weights fit no other, and with its way of sampling."""
    values = flatten(source.model_dump(include={"model", "sampling"}))
    model = {key: value for key, value in values.items() if key.startswith("model.")}
    if config.given.get("model.name", source.model.name) == source.model.name:
        config = config.changed(model | config.given)
    return _filled(config, values)


def with_choices(given: Config, graph: StoredGraph, source: ModelSpec | None) -> tuple[Config, TargetedGraph]:
    """A new run's config with no setting left to `auto`, and its target. `source` is `train.init_from`."""
    config = _filled(given, {"task": task_by_place(given, graph.manifest)})
    stored = targeted(graph, config)
    if "task" not in given.given:
        config = config.changed({"task": task_by_values(config, stored, source.config if source else None)})
    recipe = _recipe(config, stored) | _layers_by_fanouts(config)
    for key in _overruled(config):
        recipe.pop(key, None)
    if source:
        config = _with_model_of(config, source.config)
    config = _filled(config, recipe)
    if "sampling.fanouts" not in config.given and _can_precompute(config, graph.manifest):
        config = _filled(config, {"sampling.exact_outer": True})
    if chosen := {key: value for key, value in config.given.items() if key not in given.given}:
        log.info("Chose %s", as_words(chosen))
    return config.changed(config.model_dump()), stored
