"""The `ModelSpec` of a run: fitted to the graph for a new run, and checked against it for a resumed one."""

from collections.abc import Callable

from dist_gnn.config import Config, build_config, fanouts_for, flatten
from dist_gnn.errors import UserError
from dist_gnn.files import Location
from dist_gnn.models import build_model, layer_type
from dist_gnn.models.layer import Shape
from dist_gnn.pool import Pool
from dist_gnn.run.model_spec import ModelSpec
from dist_gnn.run.saved import SavedModel
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.view import View
from dist_gnn.tasks import task_type
from dist_gnn.tasks.objectives.objective import Labels
from dist_gnn.training.fitting import fit_encoder

# The graph is compared by content, and a copied run has another output.
_MAY_CHANGE = ("cluster.", "sampling.cache", "train.epochs", "train.patience", "graph", "output")


def resolved(config: Config) -> Config:
    """The config with its default fanouts filled in, and with absolute paths that hold no secret."""
    hops = build_model(config.model, Shape(1, 1)).hops
    settings = flatten(config.model_dump())
    for key in ("graph", "output", "train.init_from"):
        settings[key] = settings[key] and str(Location(settings[key]))
    if config.cluster.scratch and not config.cluster.scratch.startswith("~"):  # each machine has its own home
        settings["cluster.scratch"] = str(Location(config.cluster.scratch))
    settings["sampling.fanouts"] = fanouts_for(hops, config.sampling.fanouts, "sampling.fanouts")
    if (given := config.sampling.eval_fanouts) is not None:
        settings["sampling.eval_fanouts"] = fanouts_for(hops, given, "sampling.eval_fanouts")
    return build_config(settings)


def _with_metric(config: Config, labels: Labels) -> Config:
    metric = task_type(config.task)(config, labels, 0).metric
    return build_config(config.model_dump(), {"train.metric": metric})


def new_model_spec(
    config: Config, stored: StoredGraph, source: SavedModel | None, workers: Callable[[], Pool]
) -> ModelSpec:
    task = task_type(config.task)
    layer = layer_type(config.model.name)
    labels = task.survey(stored)
    view = task(config, labels, 0).training_view
    if layer.tied_to_graph and (view != View() or source):
        raise UserError(
            f"{config.model.name} is built from the whole graph's eigenvectors, so nothing can be hidden "
            "from it or carried over. Set train.inductive=false and leave train.init_from out, "
            "or use chebnet."
        )
    reads_edges = config.model.edge_features and (layer.reads_edges or task.reads_edges)
    return ModelSpec(
        config=_with_metric(config, labels),
        fingerprint=stored.manifest.fingerprint,
        labels=labels,
        encoder=source.model_spec.encoder if source else fit_encoder(stored, view, workers),
        edge_width=stored.manifest.edge_width if reads_edges else 0,
    )


def resumed_model_spec(output: Location, config: Config, stored: StoredGraph) -> ModelSpec:
    model_spec = ModelSpec.read(output)
    config = _with_metric(config, model_spec.labels)
    before = flatten(model_spec.config.model_dump())
    now = flatten(config.model_dump())
    remedy = "Choose another output, or replace the run with --overwrite."
    if changed := [key for key in now if now[key] != before[key] and not key.startswith(_MAY_CHANGE)]:
        changes = "; ".join(f"{key} was {before[key]!r} and is now {now[key]!r}" for key in changed)
        raise UserError(f"{output} holds a run with other settings: {changes}. {remedy}")
    if model_spec.fingerprint != stored.manifest.fingerprint:
        raise UserError(f"The graph {stored.location} has changed since {output} was trained on it. {remedy}")
    return model_spec.model_copy(update={"config": config})
