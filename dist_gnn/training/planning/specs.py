"""The `ModelSpec` of a run: fitted to the graph for a new run, and checked against it for a resumed one."""

import logging
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from dist_gnn.config import Config, build_config, fanouts_for, flatten
from dist_gnn.errors import UserError, listed
from dist_gnn.files import Location
from dist_gnn.loader.examples.inductive import kept_edges, thin_graph_warnings, with_enough_edges
from dist_gnn.loader.examples.labels import read_labels
from dist_gnn.loader.examples.queries.labels import log_labels
from dist_gnn.loader.examples.queries.splits import split_bounds
from dist_gnn.loader.examples.queries.target import read_query, with_query
from dist_gnn.loader.examples.splits import hidden_nodes, visible_edges
from dist_gnn.loader.examples.target import GivenLabels, TargetedGraph, View
from dist_gnn.loader.examples.time_splits import examples_have_times, overlap_warnings, with_time_splits
from dist_gnn.loader.features.encoder import Encoder
from dist_gnn.loader.features.fitting import Fitter
from dist_gnn.loader.inputs import fit_inputs
from dist_gnn.loader.inputs.input import TrainingData
from dist_gnn.models import layer_type, model_hops
from dist_gnn.pool import Pool
from dist_gnn.run.compatibility import check_graph
from dist_gnn.run.provenance import check_code
from dist_gnn.run.saved import SavedModel
from dist_gnn.run.spec import ModelSpec, messages_read_edges
from dist_gnn.store.history import revision_times
from dist_gnn.store.indexes.node_arrays import node_times
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.time_spread import TimeSpread
from dist_gnn.store.times import latest_time
from dist_gnn.tables.cells.times import time_text
from dist_gnn.tables.schema.definition import TRAIN, RelationShape, Schema
from dist_gnn.tasks import task_type
from dist_gnn.tasks.data_checks import (
    data_warnings,
    sampled_ranges,
    unlearnable_warnings,
)
from dist_gnn.tasks.equal_labels import equal_label_warnings
from dist_gnn.tasks.objectives.objective import Labels
from dist_gnn.tasks.task import Task
from dist_gnn.training.planning.scopes import check_scopes

log = logging.getLogger("dist_gnn")

# A resumed run may change these. Graph and labels are compared by content; a copied run has a new output.
_MAY_CHANGE = ("cluster.", "sampling.cache", "train.epochs", "train.patience", "graph", "labels", "output")
_EARLIEST = -sys.float_info.max  # stands for no time at all, because JSON cannot hold an infinity


def resolved(config: Config) -> Config:
    """The config with its default fanouts filled in, and with absolute paths that hold no secret."""
    hops = model_hops(config)
    settings = flatten(config.model_dump())
    for key in ("graph", "output", "labels", "train.init_from"):
        settings[key] = settings[key] and str(Location(settings[key]))
    if config.cluster.scratch and not config.cluster.scratch.startswith("~"):  # each machine has its own home
        settings["cluster.scratch"] = str(Location(config.cluster.scratch))
    settings["sampling.fanouts"] = fanouts_for(hops, config.sampling.fanouts, "sampling.fanouts")
    if (given := config.sampling.eval_fanouts) is not None:
        settings["sampling.eval_fanouts"] = fanouts_for(hops, given, "sampling.eval_fanouts")
    return build_config(settings)


def _with_metric(config: Config, labels: Labels) -> Config:
    metric = task_type(config.task)(config, labels).metric
    return config.changed({"train.metric": metric})


def with_query_read(config: Config, stored: StoredGraph) -> Config:
    """The config with the `task` and `target` that its query stands for."""
    if config.query is None:
        return config
    query = read_query(config.query, stored)
    meant = {"task": query.task, "target": stored.manifest.type_names[query.entity], "labels": None}
    if query.ranking and config.task == "link_prediction":  # so that one config serves both
        config = config.model_copy(update={"task": query.task})
    for key, value in meant.items():
        if getattr(config, key) not in (value, Config.model_fields[key].default):
            raise UserError(
                f"The query replaces `{key}`, which is {getattr(config, key)!r}. Remove that setting."
            )
    return config.model_copy(update=meant)


def targeted(stored: StoredGraph, config: Config, with_weights: bool = True) -> TargetedGraph:
    """The graph with the target, the labels and the splits that the config asks for."""
    if config.query is not None:
        return with_query(stored, config.query, config.train.every, config.train.split_times)
    task = task_type(config.task)
    stored = TargetedGraph(stored, task.target(config.target, stored.manifest))
    if config.labels is not None and not (task.takes_labels or task.takes_lists):
        raise UserError(
            f"`labels` is for tasks on nodes. For {config.task}, partition the labels with the graph."
        )
    if config.labels is not None:
        labels = read_labels(config.labels, stored, task.takes_lists, with_weights)
        stored = stored.with_target(labels=labels)
    return with_time_splits(stored, task.trains_on, config.train.split_times)


def _labels_fingerprint(stored: TargetedGraph) -> str | None:
    return stored.target.labels.fingerprint if isinstance(stored.target.labels, GivenLabels) else None


def _relations_read(config: Config, stored: TargetedGraph) -> list[int]:
    """The relations whose edge features the model or the task reads. Warns of features that go unread."""
    model = config.model
    relations = stored.manifest.relations
    featured = [number for number, relation in enumerate(relations) if relation.roles.features]
    if model.edge_inputs and not featured and not model.format:
        raise UserError(
            f"model.edge_inputs is on, but the edges of {stored.location} have no features. "
            "Partition the graph with --edge-features, or `features` in the schema."
        )
    if messages_read_edges(model):
        return featured
    is_classified = task_type(config.task).reads_edges and model.edge_features
    read = [number for number in featured if is_classified and number == stored.target.relation]
    ignored = [
        feature.name
        for number in featured
        if number not in read
        for feature in relations[number].roles.features
    ]
    if ignored and model.edge_features and not (model.windows and stored.manifest.time):
        remedy = "graphsage reads them with model.edge_inputs=true"
        if model.format:
            remedy = (
                "A model gets them if its `forward` names edge_attr. PyG's own need edge_dim='@edge_inputs'"
            )
        log.warning("This model ignores the edges' columns %s. %s.", listed(ignored), remedy)
    return read


def _check_inputs(model_spec: ModelSpec, stored: TargetedGraph) -> None:
    """Refuse extra inputs that the model cannot take, and warn if nothing tells the nodes apart."""
    model = model_spec.config.model
    if model_spec.inputs and layer_type(model.name).tied_to_graph:
        raise UserError(f"{model.name} takes no ids, labels or degrees as inputs. Use chebnet.")
    if not (model_spec.inputs or any(table.roles.features for table in stored.manifest.node_types)):
        log.warning(
            "The nodes have no features, so this model can hardly tell them apart. configs/featureless.yaml "
            "learns from their ids, degrees and known labels."
        )


def _check_whole_graph(config: Config, view: View) -> None:
    """Refuse a model that is tied to its graph, unless it sees all of it and starts afresh."""
    if not layer_type(config.model.name).tied_to_graph:
        return
    if view.hides_nodes:
        reason = "no held-out node can be hidden from it. Set train.inductive=false, or use chebnet"
    elif view != View():
        reason = (
            f"no edge can be hidden from it. {config.task} must hide the edges that it scores: use chebnet"
        )
    elif config.train.init_from:
        reason = "it cannot start from another run. Leave train.init_from out, or use chebnet"
    else:
        return
    raise UserError(f"{config.model.name} is built from the whole graph's eigenvectors, so {reason}.")


def _check_time(config: Config, stored: TargetedGraph, has_times: bool) -> list[str]:
    """Refuse settings that do not fit the graph's times. Returns warnings of leaks from the future."""
    if not stored.manifest.time:
        if isinstance(stored.target.labels, GivenLabels) and stored.target.labels.has_unread_times:
            raise UserError(
                f"{config.labels} has times, but {stored.location} has none, "
                "so each example would see its future. "
                "Partition the graph with --time-column, --edge-time-column "
                "or `time`. Or drop the labels' column 'time'."
            )
        if config.sampling.method == "latest":
            raise UserError(
                f"sampling.method=latest needs times, and {stored.location} has none. "
                "Partition it with --time-column or --edge-time-column, or `time` in the schema."
            )
        return []
    if config.model.label_inputs:
        raise UserError(
            "model.label_inputs would leak in a graph with time: a label may describe the days after its "
            "own time. Set model.label_inputs=false."
        )
    if not has_times:
        log.warning("The examples have no times, so each sees the graph up to its latest row.")
    elif bounds := stored.target.split_times:
        texts = (time_text(time, stored.manifest.time) for time in bounds)
        log.info("Validation begins at %s, and the test at %s.", *texts)
    else:
        return overlap_warnings(stored, task_type(config.task).trains_on == "nodes", "the examples")[1]
    return []


def _visible_times(stored: TargetedGraph, view: View) -> Iterator[np.ndarray]:
    """The times of all nodes, revisions and edges that the view shows, in chunks."""
    visible = ~hidden_nodes(stored, view)
    yield node_times(stored)[visible]
    yield from (times[visible[nodes]] for nodes, times in revision_times(stored))
    for edge_type in range(len(stored.manifest.edge_types)):
        for rows in visible_edges(stored, view, [], range(len(visible)), edge_type):
            yield rows["since"].to_numpy()[visible[rows["src"].to_numpy()] & visible[rows["dst"].to_numpy()]]


def last_training_time(task: Task, stored: TargetedGraph) -> float | None:
    """The latest time that training sees: the last training example's, or else the last visible row's."""
    if not stored.manifest.time:
        return None
    if task.objective.labels.has_times:
        parts = [*stored.manifest.parts, stored.manifest.new_nodes]
        times_by_part = (task.examples(stored, part, [TRAIN]).times for part in parts)
        spread = TimeSpread.from_times(
            stored.manifest.time, (times.numpy() for times in times_by_part if times is not None)
        )
        _, last_without_strays = spread.usual
        return max(_EARLIEST, last_without_strays)
    latest = latest_time(stored)  # rows that are dated after it are in the future
    chunks = _visible_times(stored, task.training_view)
    return max(float(times.max(initial=_EARLIEST, where=times <= latest)) for times in chunks)


def fitted_encoding(
    config: Config,
    stored: TargetedGraph,
    view: View,
    labels: Labels,
    source: ModelSpec | None,
    workers: Callable[[], Pool],
) -> dict[str, Any]:
    """The spec's `encoders`, `edge_encoders` and `inputs`: taken from `source`, or fitted to the view."""
    manifest = stored.manifest
    fitter = Fitter(stored, view, workers, config.model.number_bins)
    relations_read = _relations_read(config, stored)
    if source:
        encoders = list(source.encoders.values())
    else:
        node_types = range(len(manifest.node_types))
        encoders = [fitter.type_encoder(node_type, config.model.feature_bits) for node_type in node_types]
    edge_encoders: list[Encoder | None] = [None] * len(manifest.relations)
    for relation in relations_read:
        inherited = source.edge_encoders[relation] if source else None
        edge_encoders[relation] = inherited or fitter.relation_encoder(relation)
    # All models but GraphSAGE merge a relation's two directions, so they cannot tell a link from its reverse.
    is_blind_to_direction = stored.target_relation.direction == "both" and config.model.name != "graphsage"
    predicts_directed_links = task_type(config.task).trains_on == "links" and labels.directed
    data = TrainingData(
        config.model,
        stored,
        view,
        encoders,
        fitter.relation_encoder,
        label_width=labels.input_width,
        scores_pairs=labels.scores_pairs,
        needs_direction=predicts_directed_links and is_blind_to_direction,
    )
    return {
        "encoders": dict(zip(manifest.type_names, encoders, strict=True)),
        "edge_encoders": edge_encoders,
        "inputs": fit_inputs(data, source.inputs if source else None),
    }


def new_model_spec(
    given: Config, stored: TargetedGraph, source: SavedModel | None, workers: Callable[[], Pool]
) -> ModelSpec:
    """Check a new run's settings against its graph, and fit its encoding. `source` is `train.init_from`."""
    config = resolved(given)
    task = task_type(config.task)
    if config.query:
        log_labels(stored)
    has_times = examples_have_times(stored, task.trains_on)
    warnings = _check_time(config, stored, has_times)
    labels = task.summarise_labels(stored).model_copy(update={"has_times": has_times})
    warnings += equal_label_warnings(task, stored)
    labels = task(config, labels).fitted_labels(stored)
    if source and labels.scores_pairs and source.model_spec.labels.scores_pairs:
        labels = labels.model_copy(update={"time_unit": source.model_spec.labels.time_unit})
    if source and source.model_spec.config.task == config.task and source.model_spec.labels.is_unscaled:
        labels = labels.unscaled()  # a model from a user's own loop predicts the labels themselves
    view = task(config, labels).training_view
    _check_whole_graph(config, view)
    check_scopes(given, task(config, labels), stored.manifest)
    if view.hides_held_out_nodes:
        is_auto = config.train.inductive == "auto"
        stored, kept = with_enough_edges(stored) if is_auto else (stored, kept_edges(stored))
        warnings += thin_graph_warnings(kept)
    warnings += unlearnable_warnings(labels.classes, labels.counts)
    warnings += data_warnings(stored, sampled_ranges(stored), task.takes_labels)
    if source and source.model_spec.config.train.refit:
        warnings.append(
            f"With train.refit, {source.run} was trained on its held-out labels too. "
            "If this run holds out the same labels, its scores will flatter the model."
        )
    for warning in warnings:
        log.warning("%s", warning)
    view = replace(view, until=last_training_time(task(config, labels), stored))
    if source:
        check_graph(source.model_spec, stored)
    encoding = fitted_encoding(config, stored, view, labels, source.model_spec if source else None, workers)
    manifest = stored.manifest
    model_spec = ModelSpec(
        **encoding,
        config=_with_metric(config, labels),
        fingerprint=manifest.fingerprint,
        graph_version=manifest.latest.number,
        labels=labels,
        labels_fingerprint=_labels_fingerprint(stored),
        relations=[RelationShape(**dict(relation)) for relation in manifest.relations],
        target_type=stored.target.node_type,
        target_relation=stored.target.relation,
        tables=Schema(**dict(manifest)),
        split_times=stored.target.split_times,
        query_splits=split_bounds(stored),
        held_out_up_to=stored.target.held_out_up_to,
        fitted_until=view.until,
        warnings=warnings,
    )
    _check_inputs(model_spec, stored)
    return model_spec


def resumed_model_spec(
    output: Location, model_spec: ModelSpec, config: Config, stored: TargetedGraph
) -> ModelSpec:
    """The stored spec with this config. Refuses another graph, other labels, and most changed settings."""
    config = _with_metric(config, model_spec.labels)
    before = flatten(model_spec.config.model_dump())
    for key, values in model_spec.also_resumed_by.items():
        if flatten(config.model_dump())[key] in values:
            config = config.changed({key: before[key]})
    now = flatten(config.model_dump())
    remedy = "Choose another output, or replace the run with --overwrite."
    if changed := [key for key in now if now[key] != before[key] and not key.startswith(_MAY_CHANGE)]:
        changes = "; ".join(f"{key} was {before[key]!r} and is now {now[key]!r}" for key in changed)
        raise UserError(f"{output} holds a run with other settings: {changes}. {remedy}")
    if model_spec.fingerprint != stored.manifest.fingerprint:
        raise UserError(f"The graph {stored.location} has changed since {output} was trained on it. {remedy}")
    if not model_spec.has_labels_of(stored):
        raise UserError(f"The `labels` have changed since {output} was trained on them. {remedy}")
    check_code(model_spec, output)
    return model_spec.model_copy(update={"config": config})
