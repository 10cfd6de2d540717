"""What moved one node's prediction, by integrated gradients (Sundararajan, Taly and Yan, 2017).

The inputs of all nodes in its neighbourhood are scaled up together from zero, while the edges stay fixed.
An input's effect is its value times its mean gradient on the way. The effects add up to the output's change.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from dist_gnn.errors import UserError
from dist_gnn.kernels.narrow import widened
from dist_gnn.kernels.records import TypedRows
from dist_gnn.loader.examples.examples import Examples
from dist_gnn.loader.formats.layout import typed_rows
from dist_gnn.loader.graph import Graph
from dist_gnn.loader.sampler import MiniBatch, Sampler, TooManyEdges
from dist_gnn.models import layer_type
from dist_gnn.models.bins import along_chords
from dist_gnn.prediction.inference import Inference
from dist_gnn.prediction.requests import Request
from dist_gnn.run.spec import ModelSpec
from dist_gnn.store.indexes.keys import key_reader
from dist_gnn.tables.cells.times import time_text
from dist_gnn.tables.cells.values import as_integers
from dist_gnn.tables.schema.definition import NO_TIME
from dist_gnn.tasks import task_type
from dist_gnn.tasks.task import Task

_STEPS = 24


def _explained_direction(task: Task, outputs: Tensor) -> Tensor:
    """Weights for the outputs, whose weighted sum is what gets explained.

    That is the predicted number, or the predicted class's logit less the mean logit of the other classes.
    """
    labels = task.objective.labels
    if task.has_threshold:
        chosen = (outputs / task.temperature).softmax(0)[1] >= task.threshold
    else:
        chosen = outputs.argmax()
    direction = (torch.arange(len(outputs), device=outputs.device) == chosen).float()
    if len(outputs) > 1 and not labels.several:
        direction -= (1 - direction) / (len(outputs) - 1)
    return direction * (labels.spread / task.temperature)


@torch.enable_grad()
def _effects(inference: Inference, batch: MiniBatch, explained: Callable[[Tensor], Tensor]) -> TypedRows:
    """The effect of each input of the batch's nodes on a number that follows from the seeds' outputs."""
    model = inference.network.model
    inputs = model.embedded(widened(batch.features))
    rows = typed_rows(inputs)
    sums = [torch.zeros_like(table) for table in rows.tables]
    for step in range(_STEPS):
        tables = [(table * (step + 0.5) / _STEPS).requires_grad_() for table in rows.tables]
        grown = replace(rows, tables=tables) if isinstance(inputs, TypedRows) else tables[0]
        # cuDNN's LSTM has no gradients in eval mode.
        with torch.backends.cudnn.flags(enabled=False), along_chords(model.type_maps, rows.tables):
            explained(model.from_inputs(grown, batch).outputs).backward()
        for total, table in zip(sums, tables, strict=True):
            total += 0 if table.grad is None else table.grad
    effects = [total * table / _STEPS for total, table in zip(sums, rows.tables, strict=True)]
    return replace(rows, tables=effects).to(torch.device("cpu"))


def _column_names(model_spec: ModelSpec, node_type: int) -> Iterator[str]:
    """A name for each of a type's inputs. The items of a list have their own names."""
    features = list(model_spec.encoders.values())[node_type].features
    lists = {feature.name: feature.width for feature in features if feature.kind == "list"}
    for name, width in model_spec.input_columns(node_type):
        yield from (f"{name}[{place}]" if place < lists.get(name, 0) else name for place in range(width))


def _seed_values(
    inference: Inference, model_spec: ModelSpec, batch: MiniBatch, at: Tensor | None
) -> dict[str, Any]:
    """The explained node's values in the user's terms, by the names of its columns."""
    node_type, graph = model_spec.target_type, inference.graph
    rows = typed_rows(widened(batch.features))
    inputs = rows.tables[node_type][rows.index[0]].cpu().numpy()
    encoder = list(model_spec.encoders.values())[node_type]
    values = {
        column.feature.name: column.decoded(inputs[place.start : place.stop])
        for column, place in encoder.places()
    }
    for extra in graph.extras:
        values |= extra.explained_values(graph.as_of(at), node_type, batch.seeds[:1])
    return values


def _time_of(graph: Graph, node: int) -> dict[str, str | None]:
    if graph.clock is None:
        return {}
    time = graph.clock.node_times[np.array([node])][0]
    return {"time": time_text(time, graph.clock.kind) if time > NO_TIME else None}


def _key_of(inference: Inference, request: Request, node_type: int, node: int) -> int | str:
    stored = inference.hosted.shard_spec.stored
    if request.additions is None or node < stored.manifest.size:
        return key_reader(stored, node_type)(pa.array([node]))[0].as_py()
    keys, nodes = request.additions.keys[node_type]
    key = keys.filter(nodes == node)
    is_integer = stored.manifest.node_types[node_type].key_type == "integer"
    number = as_integers(key)[0].as_py() if is_integer else None
    return key[0].as_py() if number is None else number


def _strongest(effects: dict[Any, float], count: int) -> list[tuple[Any, float]]:
    return sorted((pair for pair in effects.items() if pair[1]), key=lambda pair: -abs(pair[1]))[:count]


def check_explainable(model_spec: ModelSpec, count: int) -> None:
    config = model_spec.config
    task = task_type(config.task)
    if not (task.takes_labels or task.recommends) or layer_type(config.model.name).tied_to_graph:
        raise UserError(
            "explain is for node classification, regression and recommendations, with any model but "
            f"spectral. This run is {config.task} with {config.model.name}."
        )
    if count < 1:
        raise UserError(f"--top is {count}. Give 1 or more.")


def neighbourhood(inference: Inference, examples: Examples) -> MiniBatch:
    """The batch that computes one example's nodes, with a copy of every input."""
    sampler = Sampler(
        inference.graph,
        inference.fanouts,
        reads_table=False,
        repeatable=True,
        expands_once=inference.network.model.expands_once,
    )
    try:
        return sampler.sample(examples.nodes, 0, inference.batched.max_edges, examples.node_times)
    except TooManyEdges as limit:
        raise UserError(f"This node's neighbourhood has over {limit} edges. Give --fanouts.") from None


def explain(inference: Inference, model_spec: ModelSpec, request: Request, count: int) -> dict[str, Any]:
    """Explain the request's last example."""
    assert request.keyed is not None
    keyed, task = request.keyed[-1:], inference.network.task
    batch = neighbourhood(inference, keyed.examples)
    outputs = inference.network.model(batch.to(inference.hosted.worker.device))
    direction = _explained_direction(task, outputs.outputs[0])
    reasons = strongest_inputs(inference, model_spec, request, batch, lambda z: z[0] @ direction, count)
    prediction = task.prediction_table(keyed, outputs, False).to_pylist()[0]
    return prediction | {"classes": model_spec.labels.classes} | reasons


def strongest_inputs(
    inference: Inference,
    model_spec: ModelSpec,
    request: Request,
    batch: MiniBatch,
    explained: Callable[[Tensor], Tensor],
    count: int,
) -> dict[str, Any]:
    """The first seed's effect on the `explained` number, and the strongest neighbours and columns."""
    assert request.keyed is not None
    effects = _effects(inference, batch.to(inference.hosted.worker.device), explained)
    type_names = list(model_spec.encoders)
    node_effects = defaultdict[tuple[int, int], float](float)
    column_effects = defaultdict[tuple[str, str], float](float)
    hops = dict[int, int]()
    sizes = [block.size for block in reversed(batch.blocks)]  # the number of nodes within each number of hops
    if inference.network.model.expands_once:
        sizes = list(accumulate(sizes))
    sizes.append(len(batch.sources))
    for node_type, table in enumerate(effects.tables):
        places = (effects.types == node_type).nonzero()[:, 0]
        table = table[effects.index[places]]
        for place, node, effect in zip(
            places.tolist(), batch.sources[places].tolist(), table.sum(1).tolist(), strict=True
        ):
            node_effects[node_type, node] += effect
            hops.setdefault(node, int(np.searchsorted(sizes, place, side="right")))
        neighbours_name = "neighbours" if len(type_names) == 1 else type_names[node_type]
        names = list(_column_names(model_spec, node_type))
        for whose, rows in {"own": places == 0, neighbours_name: places > 0}.items():
            for name, effect in zip(names, table[rows].sum(0).tolist(), strict=True):
                column_effects[name, whose] += effect
    own_effect = node_effects.pop((model_spec.target_type, int(batch.seeds[0])))
    values = _seed_values(inference, model_spec, batch, request.keyed[-1:].examples.times)
    return {
        "own_effect": own_effect,
        "neighbours": [
            {
                "id": _key_of(inference, request, node_type, node),
                "type": type_names[node_type],
                **_time_of(inference.graph, node),
                "hops": hops[node],
                "effect": effect,
            }
            for (node_type, node), effect in _strongest(node_effects, count)
        ],
        "columns": [
            {
                "column": name,
                "of": whose,
                "value": values.get(name) if whose == "own" else None,
                "effect": effect,
            }
            for (name, whose), effect in _strongest(column_effects, count)
        ],
    }
