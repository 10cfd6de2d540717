"""Scores the baselines that suit a task, and says whether the run's model beats them."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dist_gnn.loader.examples.examples import Examples
from dist_gnn.prediction.inference import Inference
from dist_gnn.prediction.scoring import ScoredModel, score
from dist_gnn.reports.baselines.linear import fitted_linear_model
from dist_gnn.reports.baselines.sampling import split_share
from dist_gnn.reports.baselines.trees import fitted_trees
from dist_gnn.reports.baselines.votes import Predict, label_propagation, neighbour_vote
from dist_gnn.reports.verdict import BEATS, difference, outcomes_in_words, verdict
from dist_gnn.tables.schema.definition import TRAIN
from dist_gnn.tasks.metrics.intervals import MODEL

_CHUNK_NODES = 2048
_TITLES = {
    "linear": "a linear model on the features alone",
    "neighbours": "a vote of the neighbours' training labels",
    "propagation": "label propagation",
    "trees": "boosted trees",
    "popularity": "popularity",
    "history": "each source's own recent destinations",
}


def _fitted_baselines(inference: Inference) -> dict[str, ScoredModel]:
    """The baselines that suit the task, by name. There are none without training examples."""
    task = inference.network.task
    if task.takes_lists:  # `score` already gives this task's baselines, with the model's scores
        return {}
    train = split_share(inference, TRAIN)
    if not inference.hosted.worker.group.total(len(train)):
        return {}
    if task.trains_on == "links":
        from dist_gnn.reports.baselines.links import link_baselines

        return link_baselines(inference, train)
    baselines = {
        "linear": ScoredModel(fitted_linear_model(inference, train).outputs),
        "neighbours": ScoredModel(neighbour_vote(inference, train)),
    }
    if task.takes_labels:
        if not task.objective.labels.has_times and (propagation := label_propagation(inference, train)):
            baselines["propagation"] = ScoredModel(propagation)
        if trees := fitted_trees(inference, train):
            baselines["trees"] = ScoredModel(trees.outputs)
    return baselines


def _in_chunks(predict: Predict, examples: Examples) -> Tensor:
    return torch.cat([predict(examples[rows]) for rows in examples.slices(_CHUNK_NODES)])


def beside_baselines(
    inference: Inference, examples: Examples, splits: Collection[int], model_scores: dict[str, Any]
) -> dict[str, Any]:
    """`baselines`, their `differences`, `beats_baselines` and a `verdict`. Every worker calls this.

    `model_scores` must have `estimates`.
    """
    estimates = {}
    for name, baseline in _fitted_baselines(inference).items():
        chunked = replace(baseline, outputs=partial(_in_chunks, baseline.outputs))
        estimates[name] = score(inference, chunked, examples, splits, brief=True, interval=True)["estimates"][
            MODEL
        ]
    estimates |= model_scores["estimates"]
    metric, model = model_scores["metric"], estimates.pop(MODEL)
    differences = {
        name: difference(metric, model, other) for name, other in estimates.items() if other.score is not None
    }
    if model.score is None or not differences:
        nothing = "There are no baselines: they need the graph's training examples, and a score to compare."
        return {"baselines": {}, "beats_baselines": None, "verdict": nothing, "differences": {}}
    beats_all = all(row["outcome"] == BEATS for row in differences.values())
    outcomes = outcomes_in_words({_TITLES[name]: row for name, row in differences.items()})
    return {
        "verdict": verdict(metric, model.score, "beats every baseline" if beats_all else outcomes),
        "baselines": {name: row["score"] for name, row in differences.items()},
        "beats_baselines": beats_all,
        "differences": differences,
    }
