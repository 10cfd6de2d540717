"""The examples that a user asks a loader for: a split, all nodes, or some ids."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dist_gnn.errors import UserError, suggestion
from dist_gnn.loader.examples.examples import Examples
from dist_gnn.loader.examples.target import TargetedGraph
from dist_gnn.own_loop.encoding import Encoding
from dist_gnn.prediction.requests import RawRequest, RequestReader
from dist_gnn.tables.schema.definition import NO_SPLIT, SPLITS, TRAIN
from dist_gnn.tasks.task import Task

log = logging.getLogger("dist_gnn")

_ACCEPTED = "A loader takes a split's name, 'all' or a list of ids"


def as_labels(targets: Tensor) -> Tensor:
    """Targets as torch's losses take them. Several classes an example become a row of 0.0 and 1.0."""
    return targets.float() if targets.dtype == torch.bool else targets


def no_labels(like: Tensor, count: int) -> Tensor:
    """`count` rows that stand for no label: -1 among class numbers, and otherwise NaN."""
    return like.new_full((count, *like.shape[1:]), torch.nan if like.is_floating_point() else -1)


def _identities(examples: Examples, with_times: bool) -> np.ndarray:
    """Each example's node and time as one complex number, which NumPy sorts by node and then by time."""
    identities = examples.nodes.numpy().astype(np.complex128)
    if with_times and examples.times is not None:
        identities.imag = examples.times.numpy()
    return identities


def _with_labels(task: Task, stored: TargetedGraph, examples: Examples) -> Examples:
    """Give each example the label that is stored for its node. A label with a time must match that too."""
    with_times = task.objective.labels.has_times
    identities = _identities(examples, with_times)
    order = identities.argsort()
    identities = identities[order]
    targets = no_labels(as_labels(task.examples(stored, range(0), []).targets), len(examples))
    for chunk in task.stored_examples(stored, range(stored.manifest.size)):
        labelled = task.labelled(chunk, [NO_SPLIT, *range(len(SPLITS))])
        wanted = _identities(labelled, with_times)
        places = identities.searchsorted(wanted).clip(max=len(identities) - 1)
        are_asked = identities[places] == wanted
        targets[order[places[are_asked]]] = as_labels(labelled.targets[are_asked])
    return replace(examples, targets=targets)


def _split(encoding: Encoding, stored: TargetedGraph, name: str) -> Examples:
    model_spec = encoding.model_spec
    if not encoding.has_labels:
        raise UserError(
            f"{stored.location} has no training labels, so it has no {name!r} examples. Ask for 'all' or a "
            "list of ids, or give open_graph a table of labels as {'labels': TABLE}."
        )
    task = model_spec.task()
    split = SPLITS.index(name)
    splits = task.training_splits if split == TRAIN else [split]
    examples = task.examples(stored, range(stored.manifest.size), splits)
    if not len(examples):
        raise UserError(f"{stored.location} has no labelled node in the split {name!r}.")
    if split == TRAIN and not model_spec.labels.has_times:
        return examples.at(model_spec.fitted_until)
    return examples


def _all_nodes(task: Task, stored: TargetedGraph) -> Examples:
    """The examples that `predict` covers if it is given no ids."""
    stored = stored.with_target(labels=None)
    chunks = task.everything(stored, range(stored.manifest.size), per_node=False)
    if stored.manifest.time:
        latest = task.default_time(stored)
        at = None if task.has_own_times(stored) else latest
        chunks = (chunk.predicted_at(at, latest) for chunk in chunks)
    return Examples.join([chunk.passing(stored).examples for chunk in chunks])


def _named_nodes(encoding: Encoding, stored: TargetedGraph, ids: Any) -> Examples:
    """The examples that `predict` makes of these ids, in their order."""
    if ids is None or isinstance(ids, int | set):
        raise UserError(f"{_ACCEPTED}, not {type(ids).__name__}.")
    if getattr(ids, "dtype", None) in (torch.bool, np.dtype(bool)):
        raise UserError("A loader takes ids, not a mask. Give the ids of the nodes that the mask selects.")
    view = encoding.model_spec.task().prediction_view
    reader = RequestReader(encoding.model_spec, replace(encoding.shard_spec, stored=stored), view)
    request = reader.read(RawRequest(ids=ids))
    for warning in request.warnings:
        log.warning("%s", warning)
    assert request.keyed
    _, firsts, counts = np.unique(
        _identities(request.keyed.examples, with_times=True), return_index=True, return_counts=True
    )
    if len(repeated := firsts[counts > 1]):
        key = request.keyed.keys["id"][repeated[0]].as_py()
        raise UserError(f"The id {key!r} is listed twice, but a batch holds each seed once. List it once.")
    return request.keyed.examples


def seed_examples(encoding: Encoding, stored: TargetedGraph, seeds: Any) -> Examples:
    """The examples of all machines, so that any rank can work out every step without asking the others."""
    task = encoding.model_spec.task()
    if isinstance(seeds, str) and seeds in SPLITS:
        return _split(encoding, stored, seeds)
    if not isinstance(seeds, str):
        examples = _named_nodes(encoding, stored, seeds)
    elif seeds == "all":
        examples = _all_nodes(task, stored)
    else:
        raise UserError(f"{_ACCEPTED}, not {seeds!r}. {suggestion(seeds, [*SPLITS, 'all'])}")
    return _with_labels(task, stored, examples) if encoding.has_labels and len(examples) else examples
