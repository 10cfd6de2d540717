"""Measuring what training looked like, so that later drift can be seen. Only a sample is read."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from dist_gnn.loader.examples.examples import Examples
from dist_gnn.loader.graph import Graph
from dist_gnn.loader.hosting import HostedShard
from dist_gnn.prediction.drift.histograms import Values
from dist_gnn.prediction.drift.measuring import (
    SCORES,
    Measured,
    ends_of,
    learns_links,
    measure,
    never_failing,
    sample_size,
    score_numbers,
    some_rows,
)
from dist_gnn.prediction.drift.reference import Reference
from dist_gnn.prediction.scoring import ScoredModel
from dist_gnn.run.spec import ModelSpec
from dist_gnn.tasks.task import Task

_SCORED = 1000  # of the validation examples, and of the training examples


class SampleScores(NamedTuple):
    held_out: Measured
    fitted: Measured


def _sample(chunks: Iterable[Examples], size: int) -> Examples:
    """About `size` of these examples."""
    chunks = list(chunks)
    share = size / max(1, sum(map(len, chunks)))
    taken = [
        chunk[torch.from_numpy(some_rows(len(chunk), int(np.ceil(share * len(chunk)))))] for chunk in chunks
    ]
    return Examples.join(taken or [Examples.from_columns(np.empty(0))])


def _distinct_sources(train: list[Examples], graph: Graph, node_type: int, size: int) -> Examples:
    """Nodes of one type that have a training link. Each counts once, however many links it has."""
    is_linked = np.zeros(graph.size, bool)
    for examples in train:
        is_linked[examples.nodes.numpy()] = True
    nodes = torch.from_numpy(np.flatnonzero(is_linked)).int()
    nodes = nodes[graph.types(nodes.to(graph.device)).cpu() == node_type]
    times = [float(each.times.max()) for each in train if each.times is not None and len(each)]
    return Examples.from_columns(nodes[some_rows(len(nodes), size)]).at(max(times, default=None))


class Distributions:
    """Every worker calls the same methods, in the same order."""

    def __init__(
        self, model_spec: ModelSpec, hosted: HostedShard, task: Task, train: Iterable[Examples]
    ) -> None:
        """`train` has the training examples of this machine."""
        self._model_spec = model_spec
        self._task = task
        self._worker = worker = hosted.worker
        self._graph = hosted.graph(task.scoring_view)
        size = sample_size(model_spec) // worker.machines
        if learns_links(model_spec):
            sample = _distinct_sources(list(train), self._graph, model_spec.target_type, size)
        else:
            sample = _sample(train, size)
        self._train = sample[worker.local_rank :: worker.workers_per_machine[worker.machine]]
        self._scored = 0 if learns_links(model_spec) else max(1, _SCORED // worker.group.size)

    @property
    def to_score(self) -> list[Examples]:
        """The training examples whose outputs `scores` needs."""
        return [_sample([self._train], self._scored)] if self._scored else []

    def scores(self, model: ScoredModel, examples: list[Examples]) -> Measured:
        """The model's predictions for a sample of these examples."""
        with never_failing():
            if self._scored and len(sample := _sample(examples, self._scored)):
                predictions = self._task.objective.predictions(model.outputs(sample).float())
                numbers = score_numbers(predictions, np.arange(len(sample)))
                return Measured({SCORES: Values(numbers, ends_of(sample))})
        return Measured()

    def encoded(self, scores: SampleScores) -> bytes | None:
        """The run's file, on the first worker."""
        own = Measured()
        with never_failing():
            own = Measured(measure(self._model_spec, self._graph, self._train) | scores.held_out.values)
        train, fitted = zip(*self._worker.group.gather((own, scores.fitted)), strict=True)
        with never_failing():
            if self._worker.group.rank == 0:
                fitted_scores = Measured.join(fitted).values.get(SCORES)
                return Reference.fitted(self._model_spec, Measured.join(train), fitted_scores).encoded()
        return None
