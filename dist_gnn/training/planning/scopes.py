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
from dist_gnn.tasks.objectives.ranking import Ranking
from dist_gnn.tasks.task import Task
from dist_gnn.training.planning.rehearsal import rehearse

log = logging.getLogger("dist_gnn")


@dataclass(frozen=True)
class Run:
    config: Config
    task: Task
    graph: Manifest

    @cached_property
    def model(self) -> Model:
        return build_model(self.config.model, Shape(1, 1))

    @property
    def is_whole_model(self) -> bool:
        """Whether the model is a user's module in a `model.format`, which takes only `model.args`."""
        return self.config.model.format is not None

    def is_one_of(self, *names: str) -> bool:
        """Whether the model has one of these names. A user's stack always counts: it gets all settings."""
        return self.config.model.name in names or self.config.model.name not in LAYERS

    @property
    def has_hidden_layers(self) -> bool:
        return len(self.model.stack) > 1


@dataclass(frozen=True)
class Scope:
    """Some settings, separated by spaces, and the test of whether a run uses them."""

    keys: str
    meant_for: str
    holds: Callable[[Run], object]
    is_refused: bool = False


def _models(keys: str, *names: str) -> Scope:
    return Scope(keys, " or ".join(names), lambda run: run.is_one_of(*names))


_LAYER_KEYS = (
    "model.layers model.dropout model.input_dropout model.residual model.gate model.layer_norm "
    "model.dense_layers model.edge_inputs model.aggregator model.norm model.order model.lambda_max "
    "model.heads model.tolerance model.max_hops model.eigenvectors"
)
_NOT_WHOLE = "models without model.format; this one takes model.args"

# A setting is reported once, by the first of its scopes that does not hold.
SCOPES = [
    Scope("model.edge_weights", "PyG models", lambda run: run.config.model.format == "pyg", is_refused=True),
    Scope("model.args", "a model with model.format", lambda run: run.is_whole_model, is_refused=True),
    Scope(
        "model.format",
        "a model.name of the form module:Class",
        lambda run: ":" in run.config.model.name,
        is_refused=True,
    ),
    Scope(_LAYER_KEYS, _NOT_WHOLE, lambda run: not run.is_whole_model),
    # In any task that is not on nodes, it is also the width of the model's outputs.
    Scope("model.hidden", _NOT_WHOLE, lambda run: not (run.is_whole_model and run.task.takes_labels)),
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
    Scope(
        "train.class_weights",
        "the built-in loss, if an example has several labels",
        lambda run: not (run.config.train.loss and run.task.objective.labels.several),
        is_refused=True,
    ),
    Scope(
        "train.loss",
        "classification and regression",
        lambda run: not isinstance(run.task.objective, Ranking),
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
    """Log or refuse the settings that this run cannot use. That includes a user's code that fails."""
    run = Run(given, task, graph)
    settings = {key: value for key, value in flatten(given.model_dump()).items() if value != DEFAULTS[key]}
    for scope in SCOPES:
        for key in scope.keys.split():
            if key not in settings or scope.holds(run):
                continue
            if scope.is_refused:
                raise UserError(
                    f"{key} is for {scope.meant_for}, so this run cannot use it. Remove the setting. "
                    f"The run is {task.config.task} with {task.config.model.name}."
                )
            level = logging.INFO if settings.pop(key) == "auto" else logging.WARNING  # it asks for nothing
            log.log(level, "%s has no effect on this run. It is for %s.", key, scope.meant_for)
    rehearse(task)
