"""What `tune` tries: changes to the best settings so far, the most promising first."""

from collections.abc import Collection, Iterator
from typing import Any

from dist_gnn.config import Config, fanouts_for, flatten
from dist_gnn.models import model_hops
from dist_gnn.store.manifest import Manifest
from dist_gnn.tasks import task_type

Settings = dict[str, Any]

_SMALL_EDGES = 500_000  # a step of a deep stack reads about the whole graph
_MOST_HOPS = 4  # on any other graph
_RESIDUAL = {
    "model.residual": "identity",
    "model.layer_norm": True,
    "model.dense_layers": 1,
    "train.averaging": 0.99,
}


def _inputs(config: Config, graph: Manifest) -> dict[str, tuple[str, Any]]:
    """The inputs that this graph and task can have: each one's setting, and the value that turns it on."""
    has_edge_features = any(relation.roles.features for relation in graph.relations)
    inputs: dict[str, tuple[str, Any]] = {}
    if task_type(config.task).takes_labels and not graph.time:
        inputs["known labels"] = "model.label_inputs", True
    if has_edge_features and config.model.name == "graphsage":
        inputs["edge features"] = "model.edge_inputs", True
    if graph.time:
        inputs["windows"] = "model.windows", config.model.windows or "auto"
    inputs["degrees"] = "model.degree_inputs", config.model.degree_inputs or "scaled"
    inputs["ids"] = "model.embeddings", config.model.embeddings or True
    return inputs


def _is_small(graph: Manifest) -> bool:
    """Whether a deep stack is affordable. With time, examples share no neighbours, so it never is."""
    return graph.edges <= _SMALL_EDGES and not graph.time


def recipes(config: Config, graph: Manifest) -> Iterator[tuple[str, Settings]]:
    """Settings that are good together. A deep stack, for one, often gains only with known labels."""
    inputs = dict(setting for name, setting in _inputs(config, graph).items() if name != "ids")
    if config.model.format:
        yield "more inputs", inputs
        return
    if graph.time:
        yield "residual layers, more inputs", _RESIDUAL | inputs
        return
    size = {"model.layers": 3, "model.hidden": 128, "model.dropout": 0.5, "sampling.fanouts": [10, 5, 5]}
    restraint = {"model.input_dropout": 0.2, "train.weight_decay": 0.0005, "train.batch_size": 512}
    yield "3 residual layers, more inputs", _RESIDUAL | inputs | size | restraint
    if _is_small(graph):
        size = {"model.layers": 8, "model.hidden": 32, "model.dropout": 0.0, "sampling.fanouts": -1}
        yield "8 residual layers, more inputs", _RESIDUAL | inputs | size | {"train.batch_size": 1024}


def steps(config: Config, graph: Manifest) -> Iterator[tuple[str, Settings]]:
    """Changes of one setting each."""
    model, train = config.model, config.train
    now = flatten(config.model_dump())
    for name, (key, value) in _inputs(config, graph).items():
        if now[key]:
            yield f"no {name}", {key: False}
        else:
            yield name, {key: value}
    fanouts = fanouts_for(model_hops(config), config.sampling.fanouts, "sampling.fanouts")
    has_room = (
        _is_small(graph) or model_hops(config.changed({"model.layers": model.layers + 1})) <= _MOST_HOPS
    )
    more_layers = max(1, model.layers // 2) if has_room else 0
    values = [
        ("train.averaging", train.averaging or 0.99),
        ("model.hidden", min(2 * model.hidden, max(512, model.hidden))),
        ("model.dropout", round(min(0.7, model.dropout + 0.2), 2)),
        ("train.lr", float(f"{train.lr / 3:.1g}")),
        ("model.layers", model.layers + more_layers),
        ("model.input_dropout", 0.0 if model.input_dropout else 0.3),
        (
            "sampling.fanouts",
            [fanout if fanout < 0 else min(2 * fanout, max(25, fanout)) for fanout in fanouts],
        ),
        ("train.weight_decay", 0.0 if train.weight_decay == 0.0005 else 0.0005),
        ("model.dropout", round(max(0.0, model.dropout - 0.2), 2)),
        ("model.layers", max(1, model.layers - 1)),
        ("model.residual", False if model.residual else "identity"),
        ("model.layer_norm", not model.layer_norm),
        ("model.dense_layers", 0 if model.dense_layers else 1),
        ("train.batch_size", max(train.batch_size // 2, min(128, train.batch_size))),
        ("model.hidden", max(model.hidden // 2, min(16, model.hidden))),
        ("train.lr", min(2 * train.lr, max(0.02, train.lr))),
    ]
    if model.name == "graphsage":
        values.append(("model.aggregator", "max" if model.aggregator == "mean" else "mean"))
    for key, value in values:
        if _may_change(config, key):
            yield f"{key}={value}", {key: value}


def _may_change(config: Config, key: str) -> bool:
    """Whether a step may change this setting. The shape of a user's whole model is left to its user."""
    if key == "train.weight_decay":
        return "weight_decay" not in config.train.optimizer_args
    return not (config.model.format and key.startswith("model."))


def applied(config: Config, change: Settings, fixed: Collection[str]) -> Config:
    """The config with the change, except for `fixed` keys. Lists of fanouts follow the number of hops."""
    config = config.changed({key: value for key, value in change.items() if key not in fixed})
    hops, now = model_hops(config), flatten(config.model_dump())
    for key in {"sampling.fanouts", "sampling.eval_fanouts"} - set(fixed):
        if now[key] is not None or key == "sampling.fanouts":
            fanouts = now[key] if isinstance(now[key], list) else fanouts_for(hops, now[key], key)
            padded = fanouts + fanouts[-1:] * hops  # the last fanout repeats
            config = config.changed({key: padded[:hops]})
    fanouts_for(hops, config.sampling.fanouts, "sampling.fanouts")  # fixed ones may not fit
    return config
