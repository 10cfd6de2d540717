"""Why a destination was recommended to a source: the pair's own history, and what moved its two vectors."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from dist_gnn.errors import UserError, shown
from dist_gnn.loader.examples.examples import Examples
from dist_gnn.loader.examples.interactions import destination_type, target_interactions
from dist_gnn.loader.examples.queries.query import MAX_TOP
from dist_gnn.prediction.explain import neighbourhood, strongest_inputs
from dist_gnn.prediction.inference import Inference
from dist_gnn.prediction.requests import Request
from dist_gnn.run.spec import ModelSpec
from dist_gnn.store.indexes.keys import key_index
from dist_gnn.tables.cells.times import time_text
from dist_gnn.tables.cells.values import keys_like
from dist_gnn.tasks.pairs import PairTask


def _history(inference: Inference, pair: Examples) -> dict[str, Any]:
    """How often the pair has interacted so far, and when first and last."""
    stored = inference.hosted.shard_spec.stored
    if pair.times is None:
        return {}
    source, destination = pair.nodes.numpy()
    past = target_interactions(stored).read(
        np.array([source]), inference.recommending.new_edges(), pair.times.numpy()
    )
    times = past["times"][past["destinations"] == destination]
    ends = {"first": times.min(), "last": times.max()} if len(times) else {}
    return {
        "history": {"count": len(times)}
        | {end: time_text(time, stored.manifest.time) for end, time in ends.items()}
    }


def explain_pair(
    inference: Inference, model_spec: ModelSpec, request: Request, destination: int | str | None, count: int
) -> dict[str, Any]:
    """Explain one destination of the request's last source. The default is the best one."""
    assert request.keyed is not None
    stored, task, source = inference.hosted.shard_spec.stored, inference.network.task, request.keyed[-1:]
    with inference.answers(
        replace(request, keyed=source, top=1 if destination is None else MAX_TOP)
    ) as tables:
        ranking = pa.concat_tables(tables)["dst"].combine_chunks()
    if destination is None and not len(ranking):
        raise UserError("Nothing is left to recommend to this node.")
    index = key_index(stored, destination_type(stored))
    key = ranking[:1] if destination is None else keys_like(pa.array([str(destination)]), index.type)
    if (node := index.find(key))[0] < 0:
        raise UserError(f"The destination {shown(destination)} is not in the graph.")
    pair = replace(Examples.from_columns(source.examples.nodes.numpy(), node), times=source.examples.times)
    # A ranking counts the interactions at its own time too, whereas a pair counts only earlier ones.
    later = None if pair.times is None else pair.times.nextafter(pair.times + torch.inf)
    device = inference.hosted.worker.device
    with_history = inference.recommending.with_history(replace(pair, times=later)).to(device)
    batch = neighbourhood(inference, pair)
    z = inference.network.model(batch.to(device)).outputs
    logit, product = float(task(z, with_history)), float(PairTask.forward(task, z, with_history))  # type: ignore[arg-type]
    return {
        "id": source.keys["id"][0].as_py(),
        "destination": key[0].as_py(),
        "rank": ranking.index(key[0]).as_py() + 1 or None,
        "score": float(torch.tensor(logit).double().sigmoid()),
        **_history(inference, pair),
        "history_effect": logit - product,
        **strongest_inputs(
            inference, model_spec, request, batch, lambda z: task(z, with_history).sum(), count
        ),
    }
