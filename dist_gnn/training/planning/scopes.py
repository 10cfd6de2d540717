"""Which runs each setting applies to. A setting that a run would not use is logged, or refused.

One config often serves several models or tasks, so an unused setting is usually only logged. It is refused if
the user would otherwise trust a model that lacks what they asked for.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from dist_gnn.config import DEFAULTS, Config, flatten
from dist_gnn.errors import UserError
from dist_gnn.models import LAYERS, build_model, layer_type, model_hops
from dist_gnn.models.layer import Shape
from dist_gnn.models.stack import Model
from dist_gnn.store.manifest import Manifest
from dist_gnn.tasks.objectives.classes import Classes
from dist_gnn.tasks.task import Task

log = logging.getLogger("dist_gnn")


@dataclass(frozen=True)
class Run:
    config: Config
    task: Task
    graph: Manifest

    @cached_property
    def model(self) -> Model:
        return build_model(self.config.model, Shape(1, 1))

    def is_one_of(self, *names: str) -> bool:
        """Whether the model has one of these names. A user's model always counts: it gets all settings."""
        return self.config.model.name in names or self.config.model.name not in LAYERS

    @property
    def has_hidden_layers(self) -> bool:
        return not self.config.model.format and len(self.model.stack) > 1


@dataclass(frozen=True)
class Scope:
    """Some settings, separated by spaces, and the test of whether a run uses them."""

    keys: str
    meant_for: str
    holds: Callable[[Run], object]
    is_refused: bool = False


def _models(keys: str, *names: str) -> Scope:
    return Scope(keys, " or ".join(names), lambda run: run.is_one_of(*names))


SCOPES = [
    _models("model.aggregator", "graphsage"),
    _models("model.norm", "gcn", "spatial"),
    _models("model.order", "chebnet", "polynomial", "dcnn", "dgc"),
    _models("model.lambda_max", "chebnet"),
    _models("model.heads", "gat", "monet"),
    _models("model.tolerance model.max_hops", "fixed_point"),
    _models("model.eigenvectors", "spectral"),
    Scope(
        "model.layers", "models other than fixed_point", lambda run: run.config.model.name != "fixed_point"
    ),
    Scope("model.layer_norm", "models of several layers", lambda run: run.has_hidden_layers),
    Scope(
        "model.dropout",
        "models of several layers",
        lambda run: run.has_hidden_layers or run.is_one_of("gat") or not run.config.model.dropout,
    ),
    Scope(
        "model.edge_inputs",
        "graphsage",
        lambda run: run.config.model.name == "graphsage" or layer_type(run.config.model.name).reads_edges,
        is_refused=True,
    ),
    Scope(
        "model.embedding_width model.max_embeddings",
        "runs with model.embeddings",
        lambda run: run.config.model.embeddings,
    ),
    Scope("model.label_inputs", "tasks on nodes", lambda run: run.task.takes_labels, is_refused=True),
    Scope("model.windows", "graphs with time", lambda run: run.graph.time),
    Scope("model.repeats", "link prediction and rankings", lambda run: run.task.recommends),
    Scope("model.readout", "tasks on graphs", lambda run: run.task.trains_on == "graphs"),
    Scope("model.clusters", "the embedding task", lambda run: run.config.task == "embedding"),
    Scope(
        "sampling.fanouts sampling.eval_fanouts sampling.method",
        "models that sample neighbours",
        lambda run: model_hops(run.config),
    ),
    Scope(
        "train.class_weights",
        "classification",
        lambda run: isinstance(run.task.objective, Classes),
        is_refused=True,
    ),
    Scope("train.calibrate", "classification", lambda run: run.task.is_calibrated),
    Scope("train.threshold", "labels of two classes", lambda run: run.task.has_threshold),
    Scope(
        "train.negatives train.link_loss",
        "link prediction, rankings and the embedding task",
        lambda run: run.task.trains_on == "links" or run.task.takes_lists,
    ),
    Scope(
        "train.inductive",
        "tasks on graphs, and on nodes whose examples have no times",
        lambda run: (
            run.task.trains_on == "graphs"
            or (run.task.takes_labels and not run.task.objective.labels.has_times)
        ),
    ),
    Scope("train.every", "runs with a `query`", lambda run: run.config.query, is_refused=True),
]


def check_scopes(given: Config, task: Task, graph: Manifest) -> None:
    run = Run(given, task, graph)
    settings = flatten(given.model_dump())
    for scope in SCOPES:
        for key in scope.keys.split():
            if settings[key] == DEFAULTS[key] or scope.holds(run):
                continue
            if scope.is_refused:
                raise UserError(
                    f"{key} is for {scope.meant_for}, so this run cannot use it. Remove the setting. "
                    f"The run is {task.config.task} with {task.config.model.name}."
                )
            level = logging.INFO if settings[key] == "auto" else logging.WARNING  # `auto` asks for nothing
            log.log(level, "%s has no effect on this run. It is for %s.", key, scope.meant_for)
