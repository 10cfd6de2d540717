"""The values of the settings that are `auto`. docs/reference/training.md states each rule."""

import logging
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from dist_gnn.config import AUTO_KEYS, Config, as_words, flatten
from dist_gnn.loader.examples.target import TargetedGraph
from dist_gnn.models import model_hops
from dist_gnn.run.spec import ModelSpec
from dist_gnn.store.reader import StoredGraph
from dist_gnn.tasks import task_type
from dist_gnn.tasks.objectives.classes import Classes
from dist_gnn.training.planning.questions import task_by_place, task_by_values, training_labels
from dist_gnn.training.planning.specs import targeted

log = logging.getLogger("dist_gnn")

Settings = dict[str, Any]

_UNTIL_CONVERGED = {"train.epochs": 1000, "train.patience": "auto", "train.schedule": "plateau"}
_RESIDUAL = {"model.residual": "identity", "model.layer_norm": True, "model.dense_layers": 1}
_FORMULA_KEYS = (
    *_RESIDUAL,
    *("model.layers", "model.readout", "model.embeddings", "model.label_inputs", "model.degree_inputs"),
)


@dataclass(frozen=True)
class Data:
    """What the rules ask about a run's graph."""

    stored: TargetedGraph
    task: str

    @cached_property
    def examples(self) -> int:
        return sum(map(len, training_labels(self.stored, self.task)))

    @property
    def has_numbers(self) -> bool:
        tables = self.stored.manifest.tables
        return any(feature.kind == "number" for table in tables for feature in table.roles.features)


def _for_nodes(data: Data) -> Settings:
    return {}


def _for_nodes_in_time(data: Data) -> Settings:
    return {}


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
    "ranking": _RECOMMENDER,
}


def _recipe(config: Config, stored: TargetedGraph) -> Settings:
    """Our best settings for this task on this graph."""
    task, data, has_time = task_type(config.task), Data(stored, config.task), stored.manifest.time
    recipe: Settings = _UNTIL_CONVERGED | {"train.metric": "auto"}
    if config.model.format:  # a user's module gets the same inputs and steps as in the user's own loop
        return recipe
    recipe |= {"model.name": "graphsage", "train.calibrate": task.objective_type is Classes}
    if has_time:
        recipe["model.windows"] = "auto"
    if task.takes_labels:
        return recipe | (_for_nodes_in_time if has_time else _for_nodes)(data)
    is_recommender = config.task == "link_prediction" and config.train.link_loss == "ranking"
    return recipe | (_RECOMMENDER if is_recommender else _BY_TASK[config.task])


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
    if given.keys() & {"model.name", "model.aggregator", "model.edge_inputs"}:  # it gets that model's formula
        keys |= {"model.name", *_FORMULA_KEYS}
    if "sampling.fanouts" in given:
        keys.add("sampling.exact_outer")
    if isinstance(config.sampling.fanouts, list):
        keys.add("model.layers")
    if given.keys() & {"train.optimizer", "train.optimizer_args"}:
        keys.add("train.weight_decay")
    if config.train.schedule == "cosine":  # it needs a fixed end
        keys |= set(_UNTIL_CONVERGED)
    return keys


def as_before(given: Config, before: Config) -> Config:
    """The config of a resumed run. A setting that is `auto` keeps the value that the run began with."""
    values = flatten(before.model_dump())
    return _filled(given, {key: value for key, value in values.items() if not key.startswith("cluster.")})


def with_choices(given: Config, graph: StoredGraph, source: ModelSpec | None) -> tuple[Config, TargetedGraph]:
    """A new run's config with no setting left to `auto`, and its target. `source` is `train.init_from`."""
    config = _filled(given, {"task": task_by_place(given, graph.manifest)})
    stored = targeted(graph, config)
    if "task" not in given.given:
        config = config.changed({"task": task_by_values(stored, config.task)})
    recipe = {key: value for key, value in _recipe(config, stored).items() if key not in _overruled(config)}
    if source:  # the weights fit only their own model
        values = flatten(source.config.model_dump())
        recipe |= {key: value for key, value in values.items() if key.startswith(("model.", "sampling."))}
    config = _filled(config, recipe)
    if chosen := {key: value for key, value in config.given.items() if key not in given.given}:
        log.info("Chose %s", as_words(chosen))
    return config.changed(config.model_dump()), stored
