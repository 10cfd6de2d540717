"""The one function that scores a model. Training, `evaluate`, `report` and the baselines all call it."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from dist_gnn.loader.examples.examples import Examples
from dist_gnn.prediction.entities import entity_hashes
from dist_gnn.prediction.inference import Inference
from dist_gnn.tasks.metrics.intervals import MODEL, Estimate


@dataclass(frozen=True)
class ScoredModel:
    """What `score` needs of a model, be that a run's network or a baseline."""

    outputs: Callable[[Examples], Tensor]
    """A row for each example, as the task's head gives."""
    scorer_at: Callable[[float | None], AbstractContextManager[Any]] | None = None
    """For a metric that ranks all destinations: the model as of a time, as a recommender's `Scorer`."""


@contextmanager
def scored_network(inference: Inference, examples: Examples) -> Iterator[ScoredModel]:
    """The inference's network, ready to be scored on any of these examples. Every worker calls this."""
    if inference.network.task.ranks_all_destinations:
        recommending = inference.recommending
        with recommending.outputs_for_scoring(examples) as outputs:
            yield ScoredModel(
                partial(inference.example_outputs, outputs), partial(recommending.scorer_at, outputs)
            )
    else:
        with inference.computed(examples.nodes, examples.times) as outputs:
            yield ScoredModel(partial(inference.example_outputs, outputs))


def score(
    inference: Inference,
    model: ScoredModel,
    examples: Examples,
    splits: Collection[int],
    *,
    brief: bool = False,
    ranking_baselines: bool = False,
    most_sources: int | None = None,
    interval: bool = False,
) -> dict[str, Any]:
    """The model's `metric`, `score`, `count` and other figures, over all workers. Every worker calls this.

    Args:
        examples: This worker's share of the examples of the `splits`.
        brief: Leave out the figures that `score` does not need.
        ranking_baselines: If the metric ranks all destinations, add `baselines`: popularity and history.
        most_sources: If the metric ranks all destinations, rank only a sample of about this many sources.
        interval: Add the score's `interval`, and `estimates` of the model and of any ranking baselines.
    """
    task, group = inference.network.task, inference.hosted.worker.group
    scores: dict[str, Any] = {"metric": task.metric, "score": None}
    if interval:
        scores |= {"interval": None, "estimates": {MODEL: Estimate(None)}}
    scores["count"] = group.total(len(examples))
    # Link prediction also has sampled negatives, so its full report adds the metrics on those negatives.
    # A task with lists of destinations has no sampled negatives, so it only ranks all destinations.
    only_ranks = task.ranks_all_destinations and (brief or task.takes_lists)
    if scores["count"] and not only_ranks:
        outputs = model.outputs(examples)
        figures = task.scores(outputs, examples, group, brief)
        scores |= {"score": figures.get(task.metric)} | figures
        if interval:
            entities = entity_hashes(inference, examples)
            scores["estimates"][MODEL] = task.estimate(scores["score"], outputs, examples, entities, group)
    if task.ranks_all_destinations:
        assert model.scorer_at
        ranking = inference.recommending.full_ranking(examples, splits, most_sources)
        scores |= ranking.scores(model.scorer_at, brief, ranking_baselines, interval)
    if interval:
        scores["interval"] = scores["estimates"][MODEL].interval
    return scores
